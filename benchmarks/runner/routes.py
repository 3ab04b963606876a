"""The routes that are measured, and the settings that select each."""

from dataclasses import dataclass

LOOPBACK = {
    "UCX_NET_DEVICES": "lo",
    "KVFERRY_TCP_INTERFACES": "lo",
    "KVFERRY_SPRAY_INTERFACES": "lo",
}


@dataclass(frozen=True)
class Route:
    backend: str
    reported_as: str
    environment: dict[str, str]

    def check(self, reported: str, reason: str) -> None:
        if reported != self.reported_as:
            raise RuntimeError(f"the route was {reported}, not {self.reported_as}: {reason}")


_SAME_HOST = {"KVFERRY_SAME_HOST": "1"}
_NETWORK = {"KVFERRY_SAME_HOST": "0", "UCX_TLS": "tcp"}

ROUTES = {
    "host": Route("TCP", "shared_memory", _SAME_HOST),
    "ucx-host": Route("UCX", "shared_memory", _SAME_HOST),
    "tcp": Route("TCP", "relay", _NETWORK),
    # Without RDMA, the UCX backend hands its frames to kvferry's TCP unless own_tcp is off.
    "ucx-tcp": Route("UCX", "relay", _NETWORK),
    "ucx": Route("UCX", "relay", _NETWORK | {"KVFERRY_UCX_OWN_TCP": "0"}),
    "spray": Route("SPRAY", "relay", _NETWORK | {"KVFERRY_SPRAY_WIRE": "udp"}),
    "libfabric": Route("LIBFABRIC", "relay", _NETWORK | {"KVFERRY_LIBFABRIC_PROVIDER": "tcp"}),
    "posix": Route("POSIX", "storage", {}),
}
