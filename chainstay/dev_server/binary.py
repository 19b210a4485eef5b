"""Finds the `temporal` program, installing it once where the machine has none."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from chainstay.errors import ChainstayError

PACKAGE = "temporalio-cli >=1.7,<2"


def temporal_binary(say: Callable[[str], None]) -> Path:
    """`temporal` from PATH, or else conda-forge's build, kept in the user's cache folder."""
    try:
        return find_program("temporal", PACKAGE, say)
    except Exception as error:  # rattler's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise ChainstayError(
            "connection",
            f"Could not install Temporal from conda-forge into {_cache_folder() / 'bin'}: {cause}. Check the network "
            "and try again, put the `temporal` program on PATH, or set TEMPORAL_ADDRESS to a running server.",
        ) from error


def find_program(name: str, package: str, say: Callable[[str], None]) -> Path:
    """A program that is one self-contained file in its conda-forge package."""
    if found := shutil.which(name):
        return Path(found).absolute()
    binary = _cache_folder() / "bin" / name
    if not binary.exists():
        _install_once(binary, package, say)
    return binary


def _cache_folder() -> Path:
    if chosen := os.environ.get("CHAINSTAY_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "chainstay"


def _install_once(binary: Path, package: str, say: Callable[[str], None]) -> None:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    binary.parent.mkdir(parents=True, exist_ok=True)
    cache = binary.parent.parent
    with (cache / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if binary.exists():
            return
        say(f"Installing {binary.name} from conda-forge into {binary.parent} (only this once).")
        for interrupted in cache.glob("download-*"):
            shutil.rmtree(interrupted)
        # In a thread, because the caller may be inside an event loop already.
        with (
            tempfile.TemporaryDirectory(prefix="download-", dir=cache) as scratch,
            ThreadPoolExecutor() as pool,
        ):
            programs = pool.submit(asyncio.run, install_package(package, Path(scratch))).result()
            (programs / binary.name).rename(binary)


async def install_package(package: str, scratch: Path) -> Path:
    """Installs a conda-forge package under `scratch`, and returns the folder of its programs."""
    from rattler import Gateway, VirtualPackage, install, solve

    records = await solve(
        ["conda-forge"], [package], gateway=Gateway(scratch / "index"), virtual_packages=VirtualPackage.detect()
    )
    await install(records, scratch / "prefix", cache_dir=scratch / "packages", show_progress=False)
    return scratch / "prefix" / "bin"
