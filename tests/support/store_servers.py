"""A real etcd or TCPStore on loopback, for pytest and for the C tests.

Run as `store_servers.py KIND`, it prints the setting that names the server. It then takes the name
of a method from each line of its input, answers with a line, and stops when the input ends.
Run as `store_servers.py KIND COMMAND...`, it runs the command with that setting.
"""

import base64
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from datetime import timedelta
from pathlib import Path

ETCD = (
    os.environ.get("KVFERRY_TEST_ETCD") or Path(__file__).resolve().parents[2] / "build/etcd/etcd"
)
TIMEOUT_S = 120


def reserve_port():
    """A bound socket that does not listen. It keeps the port ours while its server is down."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Etcd:
    setting = "NIXL_ETCD_ENDPOINTS"

    def __init__(self):
        assert Path(ETCD).exists(), f"{ETCD} is missing; run `make build/etcd/.installed`"
        self.holders = [reserve_port(), reserve_port()]
        self.endpoint, self.peer_endpoint = (
            f"127.0.0.1:{holder.getsockname()[1]}" for holder in self.holders
        )
        self.folder = tempfile.TemporaryDirectory(prefix="kvferry-etcd-")
        self.generation = 0
        self.cluster = None
        self.tls = None  # an SSLContext, for a server that was launched with https
        self.process = None

    def launch(self, *flags, scheme="http"):
        url, peer_url = f"{scheme}://{self.endpoint}", f"http://{self.peer_endpoint}"
        command = [
            ETCD,
            f"--name={self.holders[0].getsockname()[1]}",
            f"--data-dir={self.folder.name}/{self.generation}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster={self.cluster or self.membership}",
            *flags,
        ]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    @property
    def log(self):
        return Path(self.folder.name, "log")

    @property
    def membership(self):
        return f"{self.holders[0].getsockname()[1]}=http://{self.peer_endpoint}"

    def start(self):
        if not self.process:
            self.launch()
        deadline = time.monotonic() + TIMEOUT_S
        while True:
            try:
                self.entries()
                return
            except OSError:
                alive = self.process.poll() is None and time.monotonic() < deadline
                assert alive, self.log.read_text()
                time.sleep(0.05)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None

    def wipe(self):
        self.generation += 1

    def close(self):
        self.stop()
        self.folder.cleanup()
        for holder in self.holders:
            holder.close()

    def call(self, path, **fields):
        request = {
            name: base64.b64encode(value).decode() if isinstance(value, bytes) else value
            for name, value in fields.items()
        }
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self.tls)
        opener = urllib.request.build_opener(*handlers)
        url = f"{'https' if self.tls else 'http'}://{self.endpoint}/v3/{path}"
        with opener.open(url, json.dumps(request).encode(), TIMEOUT_S) as answer:
            return json.load(answer)

    def entries(self):
        pairs = self.call("kv/range", key=b"\0", range_end=b"\0").get("kvs", [])
        return {
            base64.b64decode(pair["key"]).decode(): base64.b64decode(pair.get("value", ""))
            for pair in pairs
        }

    def key(self, agent, label="metadata"):
        return f"/nixl/agents//{agent}/{label}"

    def get(self, key):
        return self.entries().get(key)

    def put(self, key, value):
        self.call("kv/put", key=key.encode(), value=value)


class TcpStore:
    setting = "NIXL_TCPSTORE_ENDPOINT"

    def __init__(self, use_libuv=True):
        self.use_libuv = use_libuv
        self.holder = reserve_port()
        self.port = self.holder.getsockname()[1]
        self.endpoint = f"127.0.0.1:{self.port}"
        self.store = None

    def start(self):
        from torch.distributed import TCPStore

        # Left to itself, the store would listen on every interface.
        listening = socket.create_server(("127.0.0.1", self.port))
        self.store = TCPStore(
            "127.0.0.1",
            self.port,
            is_master=True,
            timeout=timedelta(seconds=TIMEOUT_S),
            wait_for_workers=False,
            master_listen_fd=listening.detach(),
            use_libuv=self.use_libuv,
        )

    def stop(self):
        self.store = None

    def wipe(self):
        """Stopping has already lost the data."""

    def close(self):
        self.stop()
        self.holder.close()

    def key(self, agent, label="metadata"):
        return f"nixl/agents/{label}/{agent}/NULL_AGENT"

    def get(self, key):
        return self.store.get(key) if self.store.check([key]) else None

    def put(self, key, value):
        self.store.set(key, value)


KINDS = {"etcd": Etcd, "tcpstore": TcpStore, "tcpstore_legacy": lambda: TcpStore(use_libuv=False)}


def main():
    server = KINDS[sys.argv[1]]()
    try:
        server.start()
        if command := sys.argv[2:]:
            sys.exit(subprocess.call(command, env=os.environ | {server.setting: server.endpoint}))
        print(f"{server.setting}={server.endpoint}", flush=True)
        for line in sys.stdin:
            getattr(server, line.strip())()
            print("done", flush=True)
    finally:
        server.close()


if __name__ == "__main__":
    main()
