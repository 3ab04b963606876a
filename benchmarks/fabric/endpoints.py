"""One agent of either library, with a registered pool. Waiting for it takes next to no CPU."""

import http.client
import importlib.util
import time
from dataclasses import dataclass
from typing import Any, Protocol
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from benchmarks.runner.nixl_api import rows_of
from benchmarks.runner.suite import Engine

BLOCK_BYTES = 32 << 10
METRICS_PORT = 9090
NIXL_BUILDS = ("nixl_cu12", "nixl_cu13")
NIXL_POLL_S = 0.0005
NIXL_IDLE_US = 100_000


@dataclass(frozen=True)
class PoolInfo:
    """What a peer must know to reach a pool."""

    name: str
    metadata: bytes
    address: int
    blocks: int

    def rows(self) -> NDArray[np.uint64]:
        return rows_of(self.address, BLOCK_BYTES * np.arange(self.blocks), BLOCK_BYTES)


@dataclass(frozen=True)
class Move:
    operation: str
    peer: str
    ours: list[int]
    theirs: list[int]
    priority: Any = "normal"
    """NIXL has none."""


class Endpoint(Protocol):
    info: PoolInfo

    def add_peer(self, peer: PoolInfo) -> None: ...

    def post(self, move: Move) -> Any: ...

    def finish(self, request: Any, deadline: float) -> float | None:
        """When the request ended by time.monotonic(), or None if it was running at the deadline."""

    def counters(self) -> dict[str, float]: ...


class KvferryEndpoint:
    def __init__(self, name: str, engine: Engine, pool: NDArray[Any]) -> None:
        # NIXL's interpreter has no kvferry.
        import kvferry

        self._blocks = kvferry.Blocks
        backends = {engine.backend: engine.options}
        self._agent = kvferry.Agent(name, backends=backends, telemetry=True)
        self._agent.register(pool)
        self.info = PoolInfo(name, self._agent.metadata(), pool.ctypes.data, len(pool))
        self._local = self._agent.prepare(self._blocks(self.info.rows()))
        self._remote: dict[str, kvferry.PreparedList] = {}

    def add_peer(self, peer: PoolInfo) -> None:
        name = self._agent.add_peer(peer.metadata)
        self._remote[name] = self._agent.prepare(self._blocks(peer.rows()), peer=name)

    def post(self, move: Move) -> Any:
        post = self._local.read if move.operation == "READ" else self._local.write
        return post(move.ours, self._remote[move.peer], move.theirs, priority=move.priority)

    def finish(self, request: Any, deadline: float) -> float | None:
        with request:
            try:
                request.wait(max(0, deadline - time.monotonic()))
            except TimeoutError:
                return None
            return time.monotonic()

    def counters(self) -> dict[str, float]:
        """The agent's Prometheus series, each summed over its labels."""
        connection = http.client.HTTPConnection("127.0.0.1", METRICS_PORT, timeout=10)
        connection.request("GET", "/metrics")
        totals: dict[str, float] = {}
        for line in connection.getresponse().read().decode().splitlines():
            if line and not line.startswith("#"):
                series, value = line.rsplit(" ", 1)
                name = series.partition("{")[0]
                totals[name] = totals.get(name, 0) + float(value)
        connection.close()
        return totals


class NixlEndpoint:
    def __init__(self, name: str, engine: Engine, pool: NDArray[Any]) -> None:
        # "import nixl" would insist on the build for torch's CUDA, though only host memory is used.
        builds = list(filter(importlib.util.find_spec, NIXL_BUILDS))
        if not builds:
            raise ImportError(f"--nixl has neither of {' and '.join(NIXL_BUILDS)}")
        api = importlib.import_module(f"{builds[0]}._api")
        bindings = api.nixlBind
        make_agent = bindings.nixlAgent

        # By default its progress thread spins, and would starve the cores that forward the packets.
        def make_sleeping_agent(name: str, config: Any) -> Any:
            config.pthrDelay = NIXL_IDLE_US
            return make_agent(name, config)

        with mock.patch.object(bindings, "nixlAgent", make_sleeping_agent):
            self._agent = api.nixl_agent(name, api.nixl_agent_config(backends=[engine.backend]))
        self._agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
        self.info = PoolInfo(name, self._agent.get_agent_metadata(), pool.ctypes.data, len(pool))
        self._local = self._agent.prep_xfer_dlist("", self.info.rows(), "DRAM")
        self._remote: dict[str, Any] = {}

    def add_peer(self, peer: PoolInfo) -> None:
        self._agent.add_remote_agent(peer.metadata)
        self._remote[peer.name] = self._agent.prep_xfer_dlist(peer.name, peer.rows(), "DRAM")

    def post(self, move: Move) -> Any:
        handle = self._agent.make_prepped_xfer(
            move.operation, self._local, move.ours, self._remote[move.peer], move.theirs
        )
        self._agent.transfer(handle)
        return handle

    def finish(self, request: Any, deadline: float) -> float | None:
        # NIXL has no blocking wait.
        while (state := self._agent.check_xfer_state(request)) == "PROC":
            if time.monotonic() > deadline:
                return None
            time.sleep(NIXL_POLL_S)
        end = time.monotonic()
        if state != "DONE":
            raise RuntimeError(f"NIXL's request ended as {state}")
        self._agent.release_xfer_handle(request)
        return end

    def counters(self) -> dict[str, float]:
        return {}


def open_endpoint(name: str, engine: Engine, pool: NDArray[Any]) -> Endpoint:
    """`pool` has one row of BLOCK_BYTES for each block."""
    return (NixlEndpoint if engine.library == "nixl" else KvferryEndpoint)(name, engine, pool)
