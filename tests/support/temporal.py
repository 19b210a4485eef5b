"""A real Temporal server, tuned as the embedded one is. With CHAINSTAY_TEST_STOCK_TEMPORAL=1 it is not tuned."""

import json
import os
import re
import subprocess
import time
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection

from chainstay.dev_server.binary import temporal_binary
from chainstay.dev_server.embedded import server_arguments
from tests.support.servers import free_port

STOCK = os.environ.get("CHAINSTAY_TEST_STOCK_TEMPORAL") == "1"
_SETTING = "--dynamic-config-value"


class Temporal:
    """It keeps its port and its database through `kill` and `start`. `settings` are further dynamic config."""

    def __init__(self, directory, settings=None):
        self.binary = str(temporal_binary(print))
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._metrics_port = free_port()
        self._database = directory / "temporal.db"
        self._settings = settings or {}
        self.process = None

    def start(self):
        self.process = subprocess.Popen(self._command(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        deadline = time.monotonic() + 60
        while self.cli("workflow", "count").returncode:
            assert self.process.poll() is None and time.monotonic() < deadline, "Temporal did not start"
            time.sleep(0.1)
        return self

    def cli(self, *arguments):
        """Runs the stock Temporal CLI against this server."""
        return subprocess.run([self.binary, *arguments, "--address", self.address], capture_output=True, text=True)

    def counted(self, metric, by):
        """One of the server's counters for the namespace `default`, summed by a label."""
        time.sleep(1.2)  # The server publishes them once a second.
        with closing(HTTPConnection("127.0.0.1", self._metrics_port, timeout=30)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        counts = Counter()
        for labels, value in re.findall(rf"^{metric}{{(.*)}} (\S+)$", text, re.MULTILINE):
            named = dict(re.findall(r'(\w+)="([^"]*)"', labels))
            if named.get("namespace") == "default" and named.get("service_name") == "frontend":
                counts[named[by]] += int(float(value))
        return counts

    def actions(self):
        """What Temporal Cloud bills for, by type."""
        return self.counted("action", "action_type")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _command(self):
        arguments = server_arguments(self._database, self.port)
        first = arguments.index(_SETTING)
        settings = {} if STOCK else dict(each.split("=", 1) for each in arguments[first + 1 :: 2])
        settings |= {key: json.dumps(value) for key, value in self._settings.items()}
        given = [word for key, value in settings.items() for word in (_SETTING, f"{key}={value}")]
        return [self.binary, *arguments[:first], "--metrics-port", str(self._metrics_port), *given]

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
