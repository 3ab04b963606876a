"""The libraries that are compared, and their settings."""

from dataclasses import dataclass, replace

from benchmarks.runner.routes import ROUTES
from benchmarks.runner.suite import Engine


@dataclass(frozen=True)
class SpeedEngine(Engine):
    progress_threads: tuple[str, ...] = ("initiator", "target")
    pinned: bool = False
    """One core for each process."""
    max_blocks: int = 65536
    allocates: bool = False
    """Its pools come from `kvferry.allocate()`."""
    program: str = "limits"
    """That has a baseline's loop."""


def kvferry_on(label: str, route: str) -> SpeedEngine:
    return SpeedEngine(label, backend=ROUTES[route].backend, environment=ROUTES[route].environment)


_OVER_TCP = {"UCX_TLS": "tcp"}
_NIXL_BEST_ON_HOST = {
    "UCX_TLS": "posix,self",
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_MM_SEG_SIZE": "32896",
    "UCX_MM_FIFO_SIZE": "64",
}
_NIXL_BEST_OVER_TCP = _OVER_TCP | {"UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "256K"}
_MOONCAKE_BEST = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(2 << 20),
    "MC_TCP_LANES_PER_PEER": "4",
    # By default a batch of more than 2,048 blocks overflows its queues.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_LOG_LEVEL": "ERROR",
    "GLOG_minloglevel": "2",
}

ON_HOST = {
    "allocated": replace(kvferry_on("kvferry, allocated", "ucx-host"), allocates=True),
    "kvferry": kvferry_on("kvferry", "ucx-host"),
    "nixl": SpeedEngine("NIXL, defaults", "nixl"),
    "nixl-best": SpeedEngine(
        "NIXL at its best", "nixl", environment=_NIXL_BEST_ON_HOST, progress_threads=(), pinned=True
    ),
    "limit": SpeedEngine("Limit: a copy by two threads", "baseline", "copy"),
    "read-limit": SpeedEngine("Limit: one thread reading", "baseline", "read"),
}
OVER_TCP = {
    "kvferry": kvferry_on("kvferry, UCX backend", "ucx-tcp"),
    "kvferry-tcp": kvferry_on("kvferry, TCP backend", "tcp"),
    "nixl": SpeedEngine("NIXL, defaults", "nixl", environment=_OVER_TCP),
    "nixl-best": SpeedEngine(
        "NIXL at its best",
        "nixl",
        environment=_NIXL_BEST_OVER_TCP,
        progress_threads=("target",),
        pinned=True,
    ),
    # Mooncake waits one RTT for each block, so a full request of small ones would take seconds.
    "mooncake": SpeedEngine(
        "Mooncake", "mooncake", "tcp", environment=_MOONCAKE_BEST, max_blocks=4096
    ),
    "limit": SpeedEngine("Limit: a bare socket", "baseline", "socket"),
}
