"""Sends one request to Claude. Retries and time limits are the caller's."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from chainstay.clients.claude.reply import Assembly, Json, Reply
from chainstay.errors import ChainstayError
from chainstay.exact_json import encode, parsed_or_text

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

__all__ = ["Account", "Claude", "Reply"]

CONNECTOR_BETA = "mcp-client-2026-09-15"


@dataclass(frozen=True)
class Account:
    """None leaves a setting to the Anthropic SDK's own environment variables."""

    api_key: str | None = field(default=None, repr=False)
    base_url: str | None = None


class Claude:
    def __init__(self) -> None:
        self._clients: dict[Account, AsyncAnthropic] = {}
        self._opening = asyncio.Lock()

    async def send(self, account: Account, request: Json, *, stream: bool, on_text: Callable[[str], None]) -> Reply:
        """Posts `request`, a body for the Messages API, and passes streamed text to `on_text` as it arrives."""
        client = await self.open(account)

        import anthropic

        from chainstay.clients.claude.failures import KEY_ADVICE, Attempt

        assembly = Assembly(on_text)
        attempt = Attempt(request, assembly.reply, client.base_url.netloc.decode(), client.api_key or client.auth_token)
        try:
            # Plain JSON in and out, so that blocks which the SDK does not know and long numbers come through untouched.
            answer: Any = await client.post(
                "/v1/messages",
                content=encode({**request, "stream": stream}).encode(),
                options={"headers": {"anthropic-beta": CONNECTOR_BETA} if request.get("mcp_servers") else {}},
                cast_to=object if stream else str,
                stream=stream,
                stream_cls=anthropic.AsyncStream[object],
            )
            if stream:
                async with answer:
                    async for event in answer:
                        assembly.add(event)
            elif isinstance(answer := parsed_or_text(answer), dict) and isinstance(answer.get("content"), list):
                assembly.reply.message.update(answer)
        except (anthropic.APIError, json.JSONDecodeError) as error:
            # With its stop reason the reply is complete, whatever happens to the connection afterwards.
            if not assembly.reply.stop_reason:
                # Not chained: the SDK's message may quote a token.
                raise attempt.failure(error) from None
        except UnicodeEncodeError:
            if assembly.started:  # then it came from `on_text`
                raise
            message = "The prompt or a tool's result holds half of a Unicode character, such as a cut emoji. Remove it."
            raise ChainstayError("invalid_input", message) from None
        except anthropic.AnthropicError as error:
            raise ChainstayError("auth", f"Could not get credentials for Claude: {error} {KEY_ADVICE}") from None
        if not assembly.started:
            raise attempt.not_claude()
        if not assembly.reply.stop_reason:
            raise attempt.unfinished(f"The reply from {attempt.host} ended before Claude had finished. Try again.")
        return assembly.whole()

    async def count_tokens(self, account: Account, request: Json) -> int | None:
        """The request's input tokens. None if the API does not say, as a gateway may not."""
        client = await self.open(account)

        import anthropic

        content = encode({name: value for name, value in request.items() if name != "max_tokens"}).encode()
        try:
            text = await client.post("/v1/messages/count_tokens", content=content, options={"timeout": 5}, cast_to=str)
        except anthropic.AnthropicError:
            return None
        count = answer.get("input_tokens") if isinstance(answer := parsed_or_text(text), dict) else None
        return count if isinstance(count, int) else None

    async def close(self) -> None:
        clients, self._clients = self._clients, {}
        for client in clients.values():
            await client.close()

    async def open(self, account: Account) -> "AsyncAnthropic":
        async with self._opening:
            if account not in self._clients:
                # Importing the SDK takes most of a second, which would hold up every heartbeat.
                self._clients[account] = await asyncio.to_thread(_open, account)
            return self._clients[account]


def _open(account: Account) -> "AsyncAnthropic":
    import anthropic
    import genai_prices.data  # noqa: F401  (Slow to import too, and needed for the first reply.)
    import httpx2

    from chainstay.clients.claude.failures import KEY_ADVICE
    from chainstay.clients.mcp.wire import Wire

    missing = ChainstayError("auth", f"There is no API key for Claude. {KEY_ADVICE}")
    bad_url = ChainstayError("invalid_input", "Claude's base URL is not valid. Write it as http(s)://host[:port].")
    if account.api_key is not None and not account.api_key.strip():
        raise missing
    try:
        client = anthropic.AsyncAnthropic(
            api_key=account.api_key,
            base_url=account.base_url,
            max_retries=0,
            timeout=None,
            # A redirect would hand the prompt and the MCP servers' tokens to an address that nobody chose.
            http_client=httpx2.AsyncClient(transport=Wire(), follow_redirects=False, timeout=None),
        )
    except anthropic.AnthropicError as error:
        raise ChainstayError("auth", f"Could not load credentials for Claude: {error} {KEY_ADVICE}") from None
    except httpx2.InvalidURL:
        raise bad_url from None
    if client.base_url.scheme not in ("http", "https") or not client.base_url.host:
        raise bad_url
    # A key read from a file often ends in a line break.
    client.api_key = client.api_key and client.api_key.strip()
    key = client.api_key or client.auth_token or ""
    if not key and client.credentials is None:
        raise missing
    if not (key.isascii() and key.isprintable()):
        raise ChainstayError("auth", "The API key for Claude holds a character that no key has. Copy it again.")
    return client
