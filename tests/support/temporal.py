"""A real Temporal server, tuned as the embedded one is."""

import subprocess
import time

from chainstay.dev_server.binary import temporal_binary
from chainstay.dev_server.embedded import server_arguments
from tests.support.servers import free_port


class Temporal:
    """It keeps its port and its database through `kill` and `start`."""

    def __init__(self, directory):
        self.binary = str(temporal_binary(print))
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._database = directory / "temporal.db"
        self.process = None

    def start(self):
        command = [self.binary, *server_arguments(self._database, self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        deadline = time.monotonic() + 60
        while self.cli("workflow", "count").returncode:
            assert self.process.poll() is None and time.monotonic() < deadline, "Temporal did not start"
            time.sleep(0.1)
        return self

    def cli(self, *arguments):
        """Runs the stock Temporal CLI against this server."""
        return subprocess.run([self.binary, *arguments, "--address", self.address], capture_output=True, text=True)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
