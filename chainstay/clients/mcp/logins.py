"""Keeping and renewing logins, in the SDK's owner-only SQLite file, which all processes with one home share."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from mcp.client.oauth import (
    AuthorizationRequiredError,
    Discovery,
    FileOAuthStore,
    OAuthError,
    OAuthSteps,
    StepContext,
    StoreKey,
    Tokens,
)

_SENT, _REUSABLE = "sent", "reusable"
_MARK_SECONDS = 24 * 60 * 60


class Logins(FileOAuthStore):
    """Tells `on_secret` of each token that it hands out or takes in."""

    def __init__(self, home: Path, on_secret: Callable[[str], None]) -> None:
        self.directory = home / "oauth"
        super().__init__(self.directory, encryption_key=None)
        self._on_secret = on_secret
        self._last: str | None = None

    async def get(self, key: StoreKey) -> str | None:
        value = await super().get(key)
        self._report(key, value)
        return value

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None) -> bool:
        self._report(key, value)
        return await super().compare_and_set(key, expected, value, ttl)

    async def put(self, key: StoreKey, value: str | None, ttl: int | None = None) -> None:
        while (old := await self.get(key)) != value and not await self.compare_and_set(key, old, value, ttl):
            pass

    def _report(self, key: StoreKey, value: str | None) -> None:
        if value and value != self._last and key.kind in ("tokens", "grant_tokens"):
            self._last = value
            tokens = json.loads(value).get("tokens") or {}
            client = tokens.get("client") or {}
            for secret in (tokens.get("access_token"), tokens.get("refresh_token"), client.get("client_secret")):
                if secret:
                    self._on_secret(secret)


class Steps(OAuthSteps):
    """The two steps of OAuth in which we differ from the SDK."""

    def __init__(self, logins: Logins) -> None:
        self._logins = logins

    async def discover(self, ctx: StepContext, /) -> Discovery:
        """A server of 2025-03-26 is its own issuer and may misname that, which is harmless if all is on its origin."""
        try:
            return await super().discover(ctx)
        except OAuthError as error:
            if error.reason != "issuer_mismatch":
                raise
            lenient = replace(ctx.settings, skip_issuer_metadata_validation=True)
            found = await super().discover(replace(ctx, settings=lenient))
            server = found.authorization_server
            urls = (ctx.server_url, server.issuer, server.token_endpoint, server.authorization_endpoint or "")
            if len({urlsplit(url)[:2] for url in urls}) > 1:
                raise
            return found

    async def refresh(self, ctx: StepContext, tokens: Tokens, /, **params: str | None) -> Tokens:
        """The SDK locks a refresh, but repeats one whose answer was lost. Servers take that for theft of the token."""
        key = StoreKey(kind="refresh", id=tokens.refresh_token or "")  # The store keeps only a digest of the id.
        if await self._logins.get(key) == _REUSABLE:
            return await super().refresh(ctx, tokens, **params)
        if not await self._logins.compare_and_set(key, None, _SENT, None):
            raise AuthorizationRequiredError("The answer to the last refresh was lost", reason="refresh_lost")
        try:
            renewed = await super().refresh(ctx, tokens, **params)
        except OAuthError as error:
            if _left_unused(error):
                await self._logins.put(key, None)
            raise
        if renewed.refresh_token == tokens.refresh_token:
            await self._logins.put(key, _REUSABLE)
        else:  # The mark must outlast the saving of the new token, but need not pile up.
            await self._logins.compare_and_set(key, _SENT, _SENT, _MARK_SECONDS)
        return renewed


def _left_unused(error: OAuthError) -> bool:
    if error.response is not None:
        return error.response.is_error and error.response.status_code != 504
    return isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
