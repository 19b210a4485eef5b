"""A loopback proxy that makes a server seem far away."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace


@asynccontextmanager
async def delaying_proxy(port):
    """Gives its `address`, and a `round_trip` in seconds that can be set at any time. It begins at 0."""
    proxy, connections = SimpleNamespace(round_trip=0.0), set()

    async def carry(reader, writer):
        on_the_way = asyncio.Queue()

        async def deliver():
            while (piece := await on_the_way.get())[1]:
                while time.monotonic() < piece[0] + proxy.round_trip / 2:
                    await asyncio.sleep(0.01)
                writer.write(piece[1])
            writer.close()

        async def take():
            with suppress(ConnectionError):
                while data := await reader.read(65536):
                    on_the_way.put_nowait((time.monotonic(), data))
            on_the_way.put_nowait((0, b""))

        try:
            await asyncio.gather(deliver(), take())
        finally:
            writer.close()

    async def join(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        connections.update(map(asyncio.create_task, (carry(reader, far_writer), carry(far_reader, writer))))

    server = await asyncio.start_server(join, "127.0.0.1", 0)
    proxy.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield proxy
    finally:
        server.close()
        for each in connections:
            each.cancel()
        await asyncio.gather(*connections, return_exceptions=True)
