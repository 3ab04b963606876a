"""Moves KV caches between processes and hosts. `kvferry.nixl` offers NIXL's interface instead."""

import atexit

from kvferry import _core
from kvferry._agent import Agent, Notification, Port
from kvferry._allocation import allocate
from kvferry._backends import Backend, BackendOption, backends, get_include
from kvferry._blocks import Blocks
from kvferry._errors import (
    BackendError,
    BusyError,
    CanceledError,
    ClosedError,
    DisconnectedError,
    Error,
    InvalidError,
    LimitError,
    MismatchError,
    NotFoundError,
    StalledError,
    UnsupportedError,
)
from kvferry._prepared import PreparedList
from kvferry._registration import Registration
from kvferry._request import Priority, Report, Request
from kvferry._storage import Stored, StoredInfo
from kvferry._streams import NO_WAIT

__all__ = [
    "NO_WAIT",
    "Agent",
    "Backend",
    "BackendError",
    "BackendOption",
    "Blocks",
    "BusyError",
    "CanceledError",
    "ClosedError",
    "DisconnectedError",
    "Error",
    "InvalidError",
    "LimitError",
    "MismatchError",
    "NotFoundError",
    "Notification",
    "Port",
    "PreparedList",
    "Priority",
    "Registration",
    "Report",
    "Request",
    "StalledError",
    "Stored",
    "StoredInfo",
    "UnsupportedError",
    "allocate",
    "backends",
    "get_include",
]

__version__ = _core.VERSION

# Progress threads must stop before the interpreter frees the buffers that peers write to.
atexit.register(_core.close_all)
