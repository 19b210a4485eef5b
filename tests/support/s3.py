"""A real S3-compatible server: conda-forge's SeaweedFS, on loopback."""

import json
import subprocess
import time
from contextlib import closing, suppress
from http.client import HTTPConnection

from chainstay.dev_server.binary import find_program
from tests.support.servers import free_port

BUCKET = "chainstay"
_PARTS = ("master", "volume", "filer", "s3")


class S3:
    """`env` holds the standard AWS variables that reach it."""

    def __init__(self, directory):
        self._directory = directory
        names = [f"{part}.{port}" for part in _PARTS for port in ("port", "port.grpc")]
        self._ports = {name: free_port() for name in names}
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "made-up-id",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "AWS_REGION": "us-east-1",
        }

    def __enter__(self):
        keys = {"accessKey": self.env["AWS_ACCESS_KEY_ID"], "secretKey": self.env["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self._directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [find_program("weed", "seaweedfs >=4.18,<5", print), "server", "-dir=.", "-s3", "-s3.config=s3.json"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        command += ["-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=0"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        command += [f"-{name}={port}" for name, port in self._ports.items()]
        log = self._directory / "weed.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(command, cwd=self._directory, stdout=output, stderr=output)
        deadline = time.monotonic() + 90
        while not self._is_usable():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.__exit__()
                raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()}")
            time.sleep(0.1)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _is_usable(self):
        # A file put through the filer makes the bucket. A new master holds the first write back for 15 s.
        return self._ask("s3", "GET", "/") and b'"size"' in self._ask("filer", "PUT", f"/buckets/{BUCKET}/up", b"up")

    def _ask(self, part, method, path, body=None):
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", self._ports[f"{part}.port"], timeout=30)) as http:
            http.request(method, path, body)
            return http.getresponse().read()
        return b""
