"""The figures of one request."""

import os
from dataclasses import dataclass

from kvferry import _core
from kvferry.nixl._errors import error, nixlInvalidParamError, nixlRepostActiveError

_YES = ("y", "yes", "on", "1", "true", "enable")
_NO = ("n", "no", "off", "0", "false", "disable")


@dataclass(frozen=True)
class nixlXferTelemetry:
    """Times are in microseconds. `route` and `routeReason` are kvferry's additions."""

    startTime: int
    postDuration: int
    xferDuration: int
    totalBytes: int
    descCount: int
    route: str
    routeReason: str


def telemetry_enabled(configured: bool) -> bool:
    setting = os.environ.get("NIXL_TELEMETRY_ENABLE", "")
    if not setting:
        return configured
    if setting.lower() not in _YES + _NO:
        raise error(nixlInvalidParamError, f"NIXL_TELEMETRY_ENABLE={setting} is neither yes nor no")
    return setting.lower() in _YES


def telemetry_of(xfer: _core.Xfer) -> nixlXferTelemetry:
    if not xfer.test():
        raise error(nixlRepostActiveError, "the request is still running, so it has no figures yet")
    info = xfer.describe()
    return nixlXferTelemetry(
        startTime=info["start_ns"] // 1000,
        postDuration=_duration_us(info["post_ns"]),
        xferDuration=_duration_us(max(info["transfer_ns"], info["post_ns"])),
        totalBytes=info["nbytes"],
        descCount=info["descriptors"],
        route=info["route"],
        routeReason=info["route_reason"],
    )


def _duration_us(nanoseconds: int) -> int:
    # Never zero, because clients divide by it.
    return max(1, round(nanoseconds / 1000))
