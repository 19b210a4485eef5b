"""Chainstay's own settings. Each is read from the variable CHAINSTAY_ and its name in capitals."""

import os
import re
import stat
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from chainstay.errors import ChainstayError

WEB_PORT = 8240
"""Where `chainstay ui` listens, unless told otherwise."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    home: Path = Field(default_factory=lambda: Path.home() / ".chainstay")
    """Holds all local state."""
    flows: Path = Path("flows")
    """The folder of flow files."""
    connections: Path = Path("connections.yaml")
    """The connections file."""
    data: Path = Path()
    """Where `read_table` and `write_table` work."""
    task_queue: str = "chainstay"
    """The deployed workers' task queue."""
    blobs: str | None = None
    """A folder or `s3://BUCKET/PREFIX` that every worker shares; by default a folder in the home."""
    encryption_key: str | None = Field(default=None, repr=False)
    """Keys separated by commas. The first encrypts, and any decrypts."""
    model: str | None = None
    """The Claude model for agent nodes that name another vendor's."""
    monitor: str = "0"
    """`PORT` or `HOST:PORT` for a worker's health and metrics; by default any free port on loopback."""
    log_format: Literal["text", "json"] | None = None
    """By default, text at a terminal and JSON otherwise."""
    web_token: str | None = Field(default=None, repr=False)
    """Signs an operator in to the console."""
    web_url: str | None = None
    """The console's address as other people reach it. Links begin with it."""
    hooks_url: str | None = None
    """Where senders reach webhooks and callbacks, if not at `web_url`."""
    web_hosts: str = ""
    """Further host names that the console answers to, separated by commas."""

    @field_validator("web_token")
    @classmethod
    def _strong(cls, token: str | None) -> str | None:
        if 0 < len(token := (token or "").strip()) < 16:  # Nothing slows down whoever guesses at it.
            raise PydanticCustomError("token", "use 16 characters or more, such as those of `openssl rand -hex 24`")
        return token or None

    @field_validator("web_url", "hooks_url")
    @classmethod
    def _origin(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"https?://(\[[0-9a-f:.]+\]|[\w.-]+)(:\d{1,5})?/?", url, re.IGNORECASE):
            raise PydanticCustomError("url", "give a scheme and a host with no path, such as https://flows.example.com")
        return url and url.rstrip("/").lower()

    @property
    def console_address(self) -> str:
        return self.web_url or f"http://127.0.0.1:{WEB_PORT}"

    @classmethod
    def load(cls, **given: Any) -> Self:
        """The environment's settings, overridden by those given that are not None."""
        found = {name: value for name in cls.model_fields if (value := os.environ.get(f"CHAINSTAY_{name.upper()}"))}
        try:
            return cls.model_validate(found | {name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            message = f"CHAINSTAY_{str(problem['loc'][0]).upper()}: {problem['msg']}."
            raise ChainstayError("invalid_input", message) from None

    def private_folder(self, name: str) -> Path:
        """A folder in the home that only its owner can enter."""
        home = self.home.expanduser().absolute()
        for folder in (home, home / name):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            found = folder.stat()
            # A folder that someone else owns, or a shared one such as /tmp, is not ours to close.
            if found.st_mode & 0o077 and found.st_uid == os.getuid() and not found.st_mode & stat.S_ISVTX:
                folder.chmod(0o700)
        return home / name


def load_env_file(connections: Path) -> bool:
    """Sets the variables of the `.env` beside the connections file, except those that are set. False if it has none."""
    path = connections.parent / ".env"
    if not path.is_file():  # A virtual environment may have that name.
        return False
    from dotenv import load_dotenv

    try:
        # Without interpolation, so that a `$` in a password stays as it is.
        return load_dotenv(path, interpolate=False, encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ChainstayError("invalid_input", f"{path} cannot be read: {cause}.") from None
