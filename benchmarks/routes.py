"""The routes that are measured, and the settings that select each."""

from dataclasses import dataclass

LOOPBACK = {"UCX_NET_DEVICES": "lo", "KVFERRY_TCP_INTERFACES": "lo", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Route:
    backend: str
    reported_as: str
    environment: dict[str, str]


ROUTES = {
    "host": Route("UCX", "shared_memory", {"KVFERRY_SAME_HOST": "1"}),
    "ucx-tcp": Route("UCX", "relay", {"KVFERRY_SAME_HOST": "0", "UCX_TLS": "tcp"}),
    "tcp": Route("TCP", "relay", {"KVFERRY_SAME_HOST": "0"}),
}
