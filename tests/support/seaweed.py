"""A SeaweedFS server on loopback, which checks signatures.

As a program it runs a command with the server in the AWS variables: seaweed.py COMMAND...
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

WEED = Path(__file__).resolve().parents[2] / "build/seaweedfs/bin/weed"
ACCESS_KEY, SECRET_KEY = "kvferrytests", "s3cret/Of+The=Tests0123456789"
BUCKET = "cache"
TIMEOUT_S = 60

_PR_SET_PDEATHSIG = 1
_PORT_FLAGS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def reserve_port(stack):
    """Bound but not listening: no connection can start from it, and a server can still have it."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


class Seaweed:
    """With a certificate and its key it serves TLS too, at `tls_port`."""

    def __init__(self, certificate=None, key=None):
        if not WEED.exists():
            raise FileNotFoundError(f"{WEED} is missing: make build/seaweedfs/.installed")
        self._folder = tempfile.TemporaryDirectory(prefix="seaweed")
        folder = Path(self._folder.name)
        self._holders = contextlib.ExitStack()
        *numbers, self.tls_port = (reserve_port(self._holders) for _ in range(len(_PORT_FLAGS) + 1))
        self._ports = dict(zip(_PORT_FLAGS, numbers, strict=True))
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"

        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "tests", "credentials": keys, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = self._ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 4096,
            "volume.max": 32,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.domainName": "localhost",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        if certificate:
            flags |= {
                "s3.port.https": self.tls_port,
                "s3.cert.file": certificate,
                "s3.key.file": key,
            }
        self._log = folder / "log"
        libc = ctypes.CDLL(None)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())],
                cwd=folder,
                env={"HOME": folder, "TMPDIR": folder, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
                stdout=log,
                stderr=log,
                preexec_fn=lambda: libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        try:
            self._await_bucket()
        except BaseException:
            self.close()
            raise

    def _await_bucket(self):
        """A bucket is a folder of the filer's, and a file put there too early waits ten seconds."""
        status = f"http://127.0.0.1:{self._ports['master.port']}/dir/status"
        url = f"http://127.0.0.1:{self._ports['filer.port']}/buckets/{BUCKET}/ready"
        deadline = time.monotonic() + TIMEOUT_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                socket.create_connection(("127.0.0.1", self.port), timeout=5).close()
                with _direct.open(status, timeout=5) as answer:
                    has_volume_server = b'"Url"' in answer.read()
                if has_volume_server:
                    _direct.open(urllib.request.Request(url, b".", method="PUT"), timeout=5).close()
                    return
            time.sleep(0.05)
        raise RuntimeError(f"SeaweedFS did not start:\n{self._log.read_text()[-4000:]}")

    @property
    def options(self):
        return {
            "endpoint_override": self.endpoint,
            "bucket": BUCKET,
            "access_key": ACCESS_KEY,
            "secret_key": SECRET_KEY,
        }

    @property
    def variables(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_BUCKET": BUCKET,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        }

    def close(self):
        self._process.kill()
        self._process.wait()
        self._holders.close()
        self._folder.cleanup()
        # It makes these whatever it is told.
        for port in self._ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def without_aws_settings():
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "KVFERRY_OBJ_"))
    } | {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}


if __name__ == "__main__":
    with Seaweed() as server:
        sys.exit(subprocess.call(sys.argv[1:], env=without_aws_settings() | server.variables))
