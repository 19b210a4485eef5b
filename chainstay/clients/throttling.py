"""Waits out Temporal's throttling. The SDK gives a request up after ten seconds of it."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from temporalio.plugin import SimplePlugin
from temporalio.service import ConnectConfig, RPCError, RPCStatusCode, ServiceClient

log = logging.getLogger(__name__)


def is_throttled(error: RPCError) -> bool:
    """gRPC gives a message that is too large the same status, and that does not pass."""
    return error.status == RPCStatusCode.RESOURCE_EXHAUSTED and "larger than max" not in error.message


class PatientPlugin(SimplePlugin):
    """Has a client send a throttled request again for as long as it takes, unless the request has a timeout."""

    def __init__(self) -> None:
        super().__init__("chainstay.patient")

    async def connect_service_client(
        self, config: ConnectConfig, next: Callable[[ConnectConfig], Awaitable[ServiceClient]]
    ) -> ServiceClient:
        return _PatientService(await next(config))


class _PatientService(ServiceClient):
    """A request keeps its id when it is sent again, so Temporal acts on it once."""

    def __init__(self, inner: ServiceClient) -> None:
        super().__init__(inner.config)
        self._inner = inner

    @property
    def worker_service_client(self) -> Any:
        return self._inner.worker_service_client

    def update_rpc_metadata(self, metadata: Mapping[str, str | bytes]) -> None:
        self._inner.update_rpc_metadata(metadata)

    def update_api_key(self, api_key: str | None) -> None:
        self._inner.update_api_key(api_key)

    async def _rpc_call(self, rpc: str, req: Any, resp_type: Any, **options: Any) -> Any:
        while True:
            try:
                return await self._inner._rpc_call(rpc, req, resp_type, **options)
            except RPCError as error:
                if options["timeout"] or not is_throttled(error):
                    raise
                log.warning("Temporal is throttling requests, so this takes longer: %s", error.message)
            await asyncio.sleep(random.uniform(0.5, 1.5))
