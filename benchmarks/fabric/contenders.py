"""The libraries and backends that are compared."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Contender:
    label: str
    backend: str
    options: dict[str, str] = field(default_factory=dict)
    is_nixl: bool = False


def _spray(controller: str) -> Contender:
    return Contender(f"SPRAY, {controller}", "SPRAY", {"interfaces": "eth0", "cc": controller})


CONTENDERS = {
    "nixl": Contender("NIXL on UCX", "UCX", is_nixl=True),
    "ucx": Contender("kvferry on UCX", "UCX"),
    "tcp": Contender("TCP, 16 streams", "TCP", {"interfaces": "eth0", "streams": "16"}),
    "swift": _spray("swift"),
    "timely": _spray("timely"),
    "eqds": _spray("eqds"),
}
