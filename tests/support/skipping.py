"""Temporal's time-skipping test server. It listens on every interface, so it lives no longer than one test."""

import sysconfig
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from temporalio.testing import WorkflowEnvironment

from tests.support.project import Project
from tests.support.servers import free_port


@asynccontextmanager
async def skipping_project(directory):
    """A project with no worker yet. `await project.skip(timedelta(...))` moves Temporal's clock on."""
    binary, port = Path(sysconfig.get_path("scripts")) / "temporal-test-server", free_port()
    async with await WorkflowEnvironment.start_time_skipping(
        test_server_existing_path=str(binary), port=port
    ) as server:
        project = Project(directory, f"127.0.0.1:{port}")
        project.skip = server.sleep
        await project.connect()
        try:
            yield project
        finally:
            project.close()


@pytest.fixture
async def skipping(tmp_path):
    """The same with a worker. Import this fixture where it is used."""
    async with skipping_project(tmp_path) as project, project.worker():
        yield project
