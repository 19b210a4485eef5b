"""Keeps credentials out of what is stored or shown: the vault for those written in files, and redaction."""

import html
import os
import re
from base64 import b64encode
from collections.abc import Iterator
from copy import deepcopy
from functools import reduce
from operator import getitem
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from chainstay.errors import ChainstayError
from chainstay.json_values import digest, dumps
from chainstay.secrets.finding import find_credentials, is_secret_name, replace_credential, server_of
from chainstay.templates.sandbox import VARIABLE

REDACTED = "[redacted]"
SHORTEST = 6
"""Anything shorter turns up in ordinary data, which redaction would then corrupt."""
_SHORTENED = re.compile(r"… \([\d,]+ characters in all\)")


class Secrets:
    def __init__(self, vault: Path) -> None:
        self._vault = vault
        self._lifted: dict[str, str] = {}
        self._known: dict[str, bytes] = {}
        for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "TEMPORAL_API_KEY"):  # No file need name these.
            self.add(os.environ.get(name, ""))

    def add(self, secret: str) -> None:
        """Redacts this from now on, in the spellings that a server is likely to echo."""
        if len(secret) < SHORTEST or secret in self._known:
            return
        encoded = b64encode(secret.encode()).decode().rstrip("=")
        escaped = (quote(secret), quote(secret, safe=""), quote_plus(secret), unquote(secret), html.escape(secret))
        in_json = dumps(secret).decode()[1:-1]
        forms = {secret, encoded, *_inside_base64(secret), *escaped, in_json, in_json.replace("/", "\\/")}
        longest_first = sorted({*self._known, *forms}, key=len, reverse=True)
        self._known = {form: dumps(form)[1:-1] for form in longest_first}

    def learn(self, written: Any) -> None:
        """Adds the credentials that part of a file holds or names."""
        for _, secret in find_credentials(self._expanded(written)):
            if not VARIABLE.search(secret):
                self.add(secret)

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
            self.add(value)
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

    def redact(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, REDACTED)
        if match := _SHORTENED.search(text):  # A message may have been cut in the middle of one.
            head = text[: match.start()]
            if (cut := self.unfinished(head)) >= SHORTEST:
                return head[:-cut] + REDACTED + text[match.start() :]
        return text

    def clean(self, value: Any, content: bytes) -> Any:
        """A value without credentials. `content` is its JSON, in which one search rules them out."""
        return self._walk(value) if any(secret in content for secret in self._known.values()) else value

    def unfinished(self, text: str) -> int:
        """How many characters at the end of streamed text may be the start of a credential."""
        starts = (n for secret in self._known for n in range(1, len(secret)) if text.endswith(secret[:n]))
        return max(starts, default=0)

    def _walk(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.redact(key): self._walk(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._walk(item) for item in value]
        if isinstance(value, str):
            return self.redact(value)
        return REDACTED if isinstance(value, int) and str(value) in self._known else value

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


def _inside_base64(secret: str) -> Iterator[str]:
    """What is the same wherever it stands in a longer encoded text, such as a Basic header's `user:password`."""
    content = secret.encode()
    for skipped in range(3):
        whole = content[skipped:][: (len(content) - skipped) // 3 * 3]
        if len(whole) >= SHORTEST:
            yield b64encode(whole).decode()
