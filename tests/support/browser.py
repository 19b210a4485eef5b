"""Headless Chromium, which can reach nothing but loopback."""

import os
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
_NAMES = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
_MISSING = "The browser tests need Chromium or Chrome. Put it on PATH, or name it in CHAINSTAY_TEST_CHROMIUM."
_OFFLINE = ["--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def find():
    return next(filter(None, map(shutil.which, (os.environ.get("CHAINSTAY_TEST_CHROMIUM", ""), *_NAMES))), None)


def install():
    """From Debian's packages, where that needs no password, and otherwise Playwright's own build."""
    if not find() and os.geteuid() == 0 and shutil.which("apt-get"):
        env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(["apt-get", "update", "-qq"], env=env, check=True)
        subprocess.run(["apt-get", "install", "-qq", "--no-install-recommends", "chromium"], env=env, check=True)
    if (
        not find()
        and subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=False).returncode
    ):
        print(f"{_MISSING} Until then they fail.", file=sys.stderr)


@asynccontextmanager
async def chromium():
    """Gives a function that opens an address as a new visitor. No page may throw or break its security policy."""
    faults = []
    async with async_playwright() as playwright:
        program = find() or playwright.chromium.executable_path
        assert shutil.which(program), _MISSING
        browser = await playwright.chromium.launch(executable_path=program, args=_OFFLINE)

        async def visit(address, **device):
            page = await (await browser.new_context(**device)).new_page()
            page.set_default_timeout(60_000)
            page.on("pageerror", lambda error: faults.append(error.message))
            page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
            await page.goto(address)
            return page

        try:
            yield visit
        finally:
            await browser.close()
    assert faults == []
