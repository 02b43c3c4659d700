"""An S3 server on loopback: SeaweedFS if `weed` is on PATH, else moto."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


# Chosen before any Ray starts, so that its workers inherit it.
_PORT = free_ports(1)[0]
S3_ENVIRONMENT = {
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_PORT}",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@dataclass(frozen=True)
class Bucket:
    fs: Any
    name: str
    endpoint: str

    @property
    def url(self):
        return f"s3://{self.name}"


@contextmanager
def s3_server(folder):
    """Serve from `folder` at the endpoint of S3_ENVIRONMENT, which is yielded."""
    endpoint = S3_ENVIRONMENT["AWS_ENDPOINT_URL"]
    log = folder / "server.log"
    command = _seaweedfs(folder) if shutil.which("weed") else _moto()
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, env=os.environ | S3_ENVIRONMENT, cwd=folder, stdout=output, stderr=output
        ) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not _answers(endpoint):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield endpoint
        finally:
            server.kill()


def _seaweedfs(folder):
    ports = ["s3.port.grpc"]
    ports += [f"{s}.port{kind}" for s in ("master", "volume", "filer") for kind in ("", ".grpc")]
    options = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 2000,  # each bucket takes a few
        "volume.preStopSeconds": 0,
        "s3": "true",
        "s3.port": _PORT,
        "s3.port.iceberg": 0,
        **dict(zip(ports, free_ports(len(ports)), strict=True)),
    }
    return ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]


def _moto():
    return [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(_PORT)]


def _answers(endpoint):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(endpoint, timeout=5)
    except urllib.error.HTTPError as refusal:
        return refusal.code < 500
    except OSError:
        return False
    return True
