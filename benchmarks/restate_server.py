"""Restate's server, from npm, on loopback and without telemetry."""

import asyncio
import os
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from hypercorn.asyncio import serve
from hypercorn.config import Config

from tests.support import npm
from tests.support.project import until
from tests.support.servers import free_port

VERSION = "1.8.1"
_CACHE = Path(__file__).with_name(".restate_cache") / VERSION
_BINARY = "node_modules/@restatedev/restate-server-*/bin/restate-server"


def _binary():
    if not any(_CACHE.glob(_BINARY)):
        npm.install()
        package = f"@restatedev/restate-server@{VERSION}"
        # Its only install script reports the download.
        subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", _CACHE, package], check=True)
    return next(_CACHE.glob(_BINARY))


@asynccontextmanager
async def serving(app, directory, log):
    """Serves `app` in this process, as the other contenders' workers are. Gives a function that invokes a handler."""
    node, ingress, admin, own = (free_port() for _ in range(4))
    settings = {
        "BIND_IP": "127.0.0.1",
        "ADVERTISED_HOST": "127.0.0.1",
        "LISTEN_MODE": "tcp",
        "DISABLE_TELEMETRY": "true",
        "DEFAULT_NUM_PARTITIONS": 2,
        "BIND_PORT": node,
        "INGRESS__BIND_PORT": ingress,
        "ADMIN__BIND_PORT": admin,
        "LOG_FILTER": "error",
    }
    env = os.environ | {f"RESTATE_{name}": str(value) for name, value in settings.items()}
    config = Config.from_mapping(
        bind=[f"127.0.0.1:{own}"], loglevel="ERROR", h2_max_concurrent_streams=1000, keep_alive_max_requests=2**31
    )
    server, stop = subprocess.Popen([_binary()], cwd=directory, env=env, stdout=log, stderr=log), asyncio.Event()
    handlers = asyncio.create_task(serve(app, config, shutdown_trigger=stop.wait))
    try:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as http:

            async def post(port, path, body):
                async with http.post(f"http://127.0.0.1:{port}/{path}", json=body) as response:
                    return await response.json()

            async def registered():
                assert server.poll() is None, "Restate has ended."
                try:
                    return await post(admin, "deployments", {"uri": f"http://127.0.0.1:{own}"})
                except aiohttp.ClientError:
                    return None

            await until(registered)
            yield lambda handler, body: post(ingress, handler, body)
    finally:
        server.kill()
        server.wait()
        stop.set()
        await handlers
