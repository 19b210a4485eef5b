"""The program that the conformance suite runs: our pool and login, with a person who agrees to everything."""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

import httpx2

from chainstay.clients.mcp.endpoint import Endpoint, OAuthSettings
from chainstay.clients.mcp.oauth import login
from chainstay.clients.mcp.pool import Pool
from chainstay.errors import LoginNeededError, QuestionError
from tests.support.oauth_server import visit

LOGINS = 3


def settings(url, scenario, context):
    if not scenario.startswith("auth/"):
        return None
    if scenario == "auth/basic-cimd":  # Its server does not send `iss`, so a user would have to name the issuer.
        metadata = httpx2.get(httpx2.URL(url).join("/.well-known/oauth-protected-resource/mcp")).json()
        document = "https://conformance-test.local/client-metadata.json"
        return OAuthSettings(client_metadata_url=document, issuer=metadata["authorization_servers"][0])
    return OAuthSettings(
        client_id=context.get("client_id"),
        client_secret=context.get("client_secret"),
        private_key=context.get("private_key_pem"),
        grant="client_credentials" if "client-credentials" in scenario else "authorization_code",
    )


async def call_every_tool(pool, endpoint):
    session = await pool.session(endpoint)
    for name in await session.tools():
        arguments = {"a": 2, "b": 3} if name == "add_numbers" else {}
        try:
            await session.call_tool(name, arguments)
        except QuestionError as question:
            await session.call_tool(name, arguments, resume=(question.state, {"action": "accept", "content": {}}))


async def main(url, home):
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    endpoint = Endpoint(
        "suite", "streamable_http", url, oauth=settings(url, os.environ["MCP_CONFORMANCE_SCENARIO"], context)
    )
    pool = Pool(home, lambda server, secret: None)
    try:
        for _ in range(LOGINS):
            try:
                return await call_every_tool(pool, endpoint)
            except LoginNeededError:
                await login(endpoint, home, visit)
    finally:
        await pool.close()


with tempfile.TemporaryDirectory() as directory:
    asyncio.run(main(sys.argv[1], Path(directory)))
