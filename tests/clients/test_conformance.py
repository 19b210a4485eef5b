"""The official client conformance suite, through our own pool and login. docs/oauth.md names the exception."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import npm

CORE = ["initialize", "tools_call", "sse-retry", "elicitation-sep1034-client-defaults"]
AUTH = [
    *(f"metadata-{each}" for each in ("default", "var1", "var2", "var3")),
    *(f"scope-{each}" for each in ("from-www-authenticate", "from-scopes-supported", "omitted-when-undefined")),
    *(f"token-endpoint-auth-{each}" for each in ("basic", "post", "none")),
    "scope-step-up",
    "scope-retry-limit",
    "basic-cimd",
    "pre-registration",
    "2025-03-26-oauth-metadata-backcompat",
    "2025-03-26-oauth-endpoint-fallback",
    "resource-mismatch",
    "offline-access-scope",
    "offline-access-not-supported",
    "client-credentials-jwt",
    "client-credentials-basic",
]


@pytest.mark.parametrize("scenario", CORE + [f"auth/{each}" for each in AUTH])
def test_scenario(scenario):
    client = f"{sys.executable} -m tests.support.conformance_client"
    command = npm.command("conformance", "client", "--command", client, "--scenario", scenario)
    suite = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    report = suite.stdout + suite.stderr
    assert suite.returncode == 0, report
    assert " 0 failed, 0 warnings" in report
