"""A deployed worker as a process, with its log and its endpoints."""

import asyncio
import json
import re
import tempfile
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from tests.support.project import until


class Deployed:
    def __init__(self, project, *arguments, env=None):
        with tempfile.NamedTemporaryFile(dir=project.directory, suffix=".log", delete=False) as log:
            self.process = project.spawn("worker", *arguments, env=env, stdout=log, stderr=log)
        self.log = Path(log.name)

    def messages(self):
        return [json.loads(line)["message"] for line in self.log.read_text().split("\n")[:-1]]

    async def said(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, "\n".join(self.messages()))
            assert match or not ended, self.log.read_text()
            return match

        return await until(found)

    async def ready(self):
        self.address = (await self.said(r"is ready .* http://(\S+)"))[1]
        return self

    def get(self, path):
        with closing(HTTPConnection(self.address, timeout=30)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels, or None if there are none."""
        samples = re.findall(rf"^{name}{{(.*)}} (\S+)$", self.get("/metrics")[1], re.MULTILINE)
        wanted = {f'{label}="{value}"' for label, value in labels.items()}
        values = [float(value) for has, value in samples if wanted <= set(has.split(","))]
        return sum(values) if values else None

    async def exit_status(self):
        return await asyncio.to_thread(self.process.wait, 60)

    async def drain(self):
        self.process.terminate()
        assert await self.exit_status() == 0, self.log.read_text()
