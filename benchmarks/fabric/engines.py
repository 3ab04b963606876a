"""The libraries and backends that are compared."""

import os

from benchmarks.runner.suite import Engine


def _spray(controller: str) -> Engine:
    options = {"interfaces": "eth0", "cc": controller}
    return Engine(f"SPRAY, {controller}", backend="SPRAY", options=options)


ENGINES = {
    "nixl": Engine("NIXL on UCX", "nixl"),
    "ucx": Engine("kvferry on UCX"),
    "tcp": Engine(
        "TCP, 16 streams", backend="TCP", options={"interfaces": "eth0", "streams": "16"}
    ),
    "swift": _spray("swift"),
    "timely": _spray("timely"),
    "eqds": _spray("eqds"),
    "xdp": Engine(
        "SPRAY, swift, AF_XDP", backend="SPRAY", options={"interfaces": "eth0", "wire": "xdp"}
    ),
}
# Others build the fabric in a user namespace, where XDP is not allowed.
USABLE = [name for name in ENGINES if name != "xdp" or os.geteuid() == 0]
