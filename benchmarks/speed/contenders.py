"""Who is measured, and with which settings."""

from dataclasses import dataclass, field

from routes import ROUTES


@dataclass(frozen=True)
class Contender:
    label: str
    library: str
    """kvferry, nixl or mooncake; or limits, for a loop of limits.c that `backend` names."""
    backend: str = "UCX"
    environment: dict[str, str] = field(default_factory=dict)
    progress_threads: tuple[str, ...] = ("initiator", "target")
    pinned: bool = False
    """One core for each process."""
    most_blocks: int = 65536


_OVER_TCP = ROUTES["ucx-tcp"].environment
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
    "kvferry": Contender("kvferry", "kvferry", environment=ROUTES["host"].environment),
    "nixl": Contender("NIXL, defaults", "nixl"),
    "nixl-best": Contender("NIXL at its best", "nixl", "UCX", _NIXL_BEST_ON_HOST, (), pinned=True),
    "limit": Contender("Limit: a copy by two threads", "limits", "copy"),
    "read-limit": Contender("Limit: one thread reading", "limits", "read"),
}
OVER_TCP = {
    "kvferry": Contender("kvferry, UCX backend", "kvferry", "UCX", _OVER_TCP),
    "kvferry-tcp": Contender("kvferry, TCP backend", "kvferry", "TCP", ROUTES["tcp"].environment),
    "nixl": Contender("NIXL, defaults", "nixl", "UCX", _OVER_TCP),
    "nixl-best": Contender(
        "NIXL at its best", "nixl", "UCX", _NIXL_BEST_OVER_TCP, ("target",), pinned=True
    ),
    # It takes a round trip for each block, so a full request of small ones would take seconds.
    "mooncake": Contender("Mooncake", "mooncake", "tcp", _MOONCAKE_BEST, most_blocks=4096),
    "limit": Contender("Limit: a bare socket", "limits", "socket"),
}
