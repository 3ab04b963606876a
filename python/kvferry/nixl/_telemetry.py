"""The figures of one request."""

from dataclasses import dataclass

from kvferry import _core
from kvferry.nixl._errors import error, nixlRepostActiveError


@dataclass(frozen=True)
class nixlXferTelemetry:
    """Times are in microseconds. `route` and `routeReason` are kvferry's additions."""

    startTime: int = 0
    postDuration: int = 0
    xferDuration: int = 0
    totalBytes: int = 0
    descCount: int = 0
    route: str = ""
    routeReason: str = ""


def telemetry_of(xfer: _core.Xfer) -> nixlXferTelemetry:
    if not xfer.test():
        raise error(nixlRepostActiveError, "the request is still running, so it has no figures yet")
    info = xfer.describe()
    return nixlXferTelemetry(
        startTime=info["start_ns"] // 1000,
        postDuration=microseconds(info["post_ns"]),
        xferDuration=microseconds(max(info["transfer_ns"], info["post_ns"])),
        totalBytes=info["nbytes"],
        descCount=info["descriptors"],
        route=info["route"],
        routeReason=info["route_reason"],
    )


def microseconds(nanoseconds: int) -> int:
    # Never zero, because clients divide by it.
    return max(1, round(nanoseconds / 1000))
