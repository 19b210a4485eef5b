"""The Message Batches API. Retries are the caller's."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from chainstay.clients.claude.client import CONNECTOR_BETA
from chainstay.clients.claude.reply import Assembly, Json, Reply
from chainstay.errors import ChainstayError, NoAnswerError, NotRunError
from chainstay.exact_json import parsed_or_text

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

    from chainstay.clients.claude.failures import Attempt

MOST_REQUESTS = 100_000
MOST_BYTES = 64_000_000
"""The API takes 256 MB, but a batch is put together in memory."""
_PATH = "/v1/messages/batches"
_READ_SECONDS = 60.0


class BatchApi:
    """One account's batches, each as the API describes it."""

    def __init__(self, client: "AsyncAnthropic") -> None:
        self._client = client

    async def create(self, requests: list[bytes], *, connector: bool, timeout: float) -> Json:
        """Raises `NoAnswerError` unless it is certain whether the batch was created."""
        headers = {"anthropic-beta": CONNECTOR_BETA} if connector else {}
        content = b'{"requests":[%s]}' % b",".join(requests)
        async with self._translated(timeout):
            return self._batch(
                await self._client.post(_PATH, content=content, options={"headers": headers}, cast_to=str)
            )

    async def retrieve(self, batch_id: str) -> Json:
        async with self._translated(_READ_SECONDS):
            return self._batch(await self._client.get(_path_of(batch_id), cast_to=str))

    async def cancel(self, batch_id: str) -> None:
        async with self._translated(_READ_SECONDS):
            await self._client.post(f"{_path_of(batch_id)}/cancel", cast_to=str)

    async def created_since(self, since: float) -> list[Json]:
        found: list[Json] = []
        while True:  # The newest come first.
            query = {"limit": 100, **({"after_id": found[-1]["id"]} if found else {})}
            async with self._translated(_READ_SECONDS):
                page = parsed_or_text(await self._client.get(_PATH, options={"params": query}, cast_to=str))
                recent = [
                    each for each in page["data"] if datetime.fromisoformat(each["created_at"]).timestamp() >= since
                ]
            found += recent
            if not (recent and page.get("has_more")) or len(recent) < len(page["data"]):
                return found

    async def results(self, batch: Json) -> AsyncGenerator[bytes, None]:
        """The lines of an ended batch's results."""
        import httpx2

        base = self._client.base_url
        url = httpx2.URL(batch.get("results_url") or "")
        # The key goes to no other host, which behind a gateway would be Anthropic's own.
        path = (
            str(url) if (url.scheme, url.netloc) == (base.scheme, base.netloc) else f"{_path_of(batch['id'])}/results"
        )
        async with self._translated(None):
            response = await self._client.get(
                path,
                options={"headers": {"Accept": "application/binary"}, "timeout": _READ_SECONDS},
                cast_to=httpx2.Response,
                stream=True,
            )
            try:
                rest = b""
                async for piece in response.aiter_bytes():  # The library's lines would also end at U+2028.
                    *lines, rest = (rest + piece).split(b"\n")
                    for line in filter(bytes.strip, lines):
                        yield line
                if rest.strip():
                    yield rest
            finally:
                await response.aclose()

    def reply(self, request: Json, result: Json) -> Reply:
        """What one request's result says. Raises what the request would have raised by itself."""
        assembly = Assembly(lambda _: None)
        if result["type"] == "succeeded":
            assembly.reply.message.update(result["message"])
            return assembly.whole()
        if result["type"] == "errored":
            raise self._attempt(request).errored(result["error"].get("error") or result["error"])
        what = "expired" if result["type"] == "expired" else "was cancelled"
        raise NotRunError("timeout", f"The message batch {what} before Claude came to this request.")

    def _attempt(self, request: Json) -> "Attempt":
        from chainstay.clients.claude.failures import Attempt

        client = self._client
        return Attempt(
            request, Reply({"content": []}, []), client.base_url.netloc.decode(), client.api_key or client.auth_token
        )

    def _batch(self, text: str) -> Json:
        batch: Any = parsed_or_text(text)
        return {name: batch[name] for name in ("id", "processing_status")} | {"results_url": batch.get("results_url")}

    @asynccontextmanager
    async def _translated(self, timeout: float | None) -> AsyncIterator[None]:
        import anthropic
        import httpx2

        try:
            async with asyncio.timeout(timeout):
                yield
        except anthropic.APIError as error:
            failure = self._attempt({}).failure(error)
            status = (failure.details or {}).get("status")
            if status == 404:
                message = "Anthropic has no such message batch, or the account's `base_url` has no Message Batches API."
                raise ChainstayError("model_error", message) from None
            if failure.details and (status is None or (status >= 500 and status != 529)):
                raise NoAnswerError(failure.code, failure.message) from None
            raise failure from None
        except anthropic.AnthropicError as error:
            raise ChainstayError("auth", f"Could not get credentials for Claude: {error}") from None
        except (TimeoutError, httpx2.HTTPError):
            raise NoAnswerError("connection", "The Message Batches API's answer did not arrive whole.") from None
        except (KeyError, TypeError, ValueError):
            raise NoAnswerError("connection", self._attempt({}).not_claude().message) from None


def _path_of(batch_id: str) -> str:
    return f"{_PATH}/{quote(batch_id, safe='')}"
