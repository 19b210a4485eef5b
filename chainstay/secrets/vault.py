"""The credentials that a worker or a flow knows, and the vault for those that are written in files."""

import os
import re
from copy import deepcopy
from functools import reduce
from operator import getitem
from pathlib import Path
from tempfile import NamedTemporaryFile
from threading import Lock
from typing import Any
from weakref import WeakSet

from chainstay.errors import ChainstayError
from chainstay.json_values import digest, dumps
from chainstay.secrets.finding import find_credentials, is_secret_name, replace_credential, server_of
from chainstay.secrets.redaction import Redactor
from chainstay.templates.render import texts
from chainstay.templates.sandbox import VARIABLE

_OWN_VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "TEMPORAL_API_KEY", "CHAINSTAY_WEB_TOKEN")
"""Credentials that no file need name."""


class Secrets(Redactor):
    """A worker's credentials, which its logs go by, or the part of them that belongs to one flow."""

    def __init__(self, vault: Path, worker: "Secrets | None" = None) -> None:
        super().__init__()
        self._vault = vault
        self._worker = worker
        self._lifted: dict[str, str] = worker._lifted if worker else {}
        self._learnt: set[str] = set()
        self._logins: dict[str, set[str]] = {}
        """A worker's tokens, by the address of their server."""
        self._servers: set[str] = set()
        """The addresses that a flow has used."""
        self._flows: WeakSet[Secrets] = WeakSet()
        self._lock = Lock()
        for name in _OWN_VARIABLES:
            self.keep(os.environ.get(name, ""))

    def for_flow(self) -> "Secrets":
        """A set that starts with none of the files' credentials, so that one flow's never touch another's data."""
        own = Secrets(self._vault, self)
        with self._lock:
            self._flows.add(own)
        return own

    def keep(self, secret: str) -> None:
        super().keep(secret)
        if self._worker:
            self._worker.keep(secret)

    def keep_login(self, server: str, token: str) -> None:
        """On the worker's set: keeps a token, which also holds for each flow that uses its server."""
        with self._lock:
            self._logins.setdefault(server, set()).add(token)
            for each in (self, *(flow for flow in self._flows if server in flow._servers)):
                each.keep(token)

    def use_login(self, server: str | None) -> None:
        """On a flow's set: keeps the tokens for this server, present and to come."""
        if self._worker and server and server not in self._servers:
            with self._worker._lock:
                self._servers.add(server)
                for token in self._worker._logins.get(server, ()):
                    self.keep(token)

    def learn(self, written: Any) -> None:
        """Keeps the credentials that part of a file holds or names."""
        if (seen := digest(dumps(expanded := self._expanded(written)))) not in self._learnt:
            for _, secret in find_credentials(expanded):
                if not VARIABLE.search(secret):
                    self.keep(secret)
            self._learnt.add(seen)

    def named_in(self, written: Any) -> bool:
        """Whether a `${NAME}` in these templates gives a credential."""
        values = (self._if_set(match) for _, text in texts(written) for match in VARIABLE.finditer(text))
        return any(self.redact(value) != value for value in values)

    def variable(self, name: str, default: str | None) -> str:
        """The value of a `${NAME}`."""
        if name.startswith("secret:"):
            value = VARIABLE.sub(lambda match: self.variable(*match.groups()), self._read(name.removeprefix("secret:")))
        elif (value := os.environ.get(name, "")) == "":
            if default is None and name not in os.environ:
                raise ChainstayError(
                    "invalid_flow",
                    f"The variable {name} is not set where the worker runs. Set it, or write ${{{name}:-default}}.",
                )
            return default or ""
        if name.startswith("secret:") or is_secret_name(name):
            self.keep(value)
        return value

    def lift(self, flow: dict[str, Any], file: str) -> dict[str, Any]:
        """Moves written credentials to the vault. A name comes from the place and the server, never from the value."""
        lifted = deepcopy(flow)
        counts: dict[tuple[Any, ...], int] = {}
        for keys, secret in find_credentials(flow):
            holder = reduce(getitem, keys[:-1], lifted)
            if re.fullmatch(r"(\$\{\w+(:-)?\})+", secret) or secret not in holder[keys[-1]]:
                continue
            counts[keys] = counts.get(keys, 0) + 1
            place = (flow["steps"][keys[1]]["id"], *keys[2:]) if keys[0] == "steps" else keys
            name = digest(dumps([file, place, counts[keys], server_of(flow, keys)]))
            self._write(name, secret)
            holder[keys[-1]] = replace_credential(holder[keys[-1]], secret, f"secret:{name}")
        return lifted

    def _expanded(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._expanded(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expanded(item) for item in value]
        return VARIABLE.sub(self._if_set, value) if isinstance(value, str) else value

    def _if_set(self, match: re.Match[str]) -> str:
        try:
            return self.variable(*match.groups())
        except ChainstayError:
            return match[0]  # The step that uses it will say so.

    def _write(self, name: str, secret: str) -> None:
        if self._lifted.get(name) != secret:
            with NamedTemporaryFile("wb", dir=self._vault, delete=False) as file:
                file.write(secret.encode())
            Path(file.name).replace(self._vault / name)
            self._lifted[name] = secret

    def _read(self, name: str) -> str:
        if name not in self._lifted:
            try:
                self._lifted[name] = (self._vault / name).read_bytes().decode()
            except FileNotFoundError:
                raise ChainstayError(
                    "auth",
                    "A credential written in the flow's file is not on this worker. Give every worker the file at the "
                    "same path, or write the credential as ${NAME}.",
                ) from None
        return self._lifted[name]
