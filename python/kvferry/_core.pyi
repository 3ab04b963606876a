"""The C interface of kvferry.h, nearly one to one. Private: both public APIs stand on it.

Rows are contiguous 64-bit words, three to a descriptor or five to a strided one. `backends` is
a comma-separated list, or None for all. A timeout is in seconds, or None for no limit.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final, TypeAlias, TypedDict, final

from numpy.typing import NDArray

from kvferry.nixl._enums import nixl_status_t

_Rows: TypeAlias = bytes | bytearray | NDArray[Any]
_Name: TypeAlias = str | bytes
_Message: TypeAlias = str | bytes | bytearray | memoryview
_Selection: TypeAlias = tuple[int, _Rows | None, bool, str | None]
_Indices: TypeAlias = Sequence[int] | NDArray[Any]

VERSION: Final[str]
READ: Final[int]
WRITE: Final[int]
DRAM: Final[int]
VRAM: Final[int]
BLOCK: Final[int]
OBJECT: Final[int]
FILE: Final[int]
ERR_INVALID: Final[int]
ERR_NOT_FOUND: Final[int]
ERR_MISMATCH: Final[int]
ERR_NOT_POSTED: Final[int]
ERR_ACTIVE: Final[int]
ERR_UNSUPPORTED: Final[int]
ERR_BACKEND: Final[int]
ERR_DISCONNECTED: Final[int]
ERR_STALLED: Final[int]
ERR_CANCELED: Final[int]
ERR_BUSY: Final[int]
ERR_LIMIT: Final[int]
ERR_NO_MEMORY: Final[int]
ERR_CLOSED: Final[int]
ERR_NAME_TAKEN: Final[int]

def allocate(nbytes: int, /) -> Any: ...
def backend_describe(index: int, /) -> tuple[str, str, str, str | None, int, bool] | None:
    """Name, summary, version, why it is unavailable, memory types as a mask, and is_preferred."""

def backend_option(backend: str, index: int, /) -> tuple[str, str, str, str] | None:
    """Name, default, what it accepts, and help."""

def pack_rows(tuples: Sequence[Any], width: int, columns: int, /) -> bytearray:
    """Packs the first `columns` integers of tuples that each have `width` items."""

def close_all() -> None: ...

class _XferInfo(TypedDict):
    backend: str
    route: str
    route_reason: str
    nbytes: int
    descriptors: int
    operations: int
    start_ns: int
    post_ns: int
    transfer_ns: int
    fenced: bool

@final
class Xfer:
    """post(), test() and wait() give True when done, False while running, and raise on failure."""

    def post(self, message: _Message, /) -> bool:
        """A message that is not empty replaces the attached one."""

    def post_after_streams(self, streams: bytearray, /) -> bool: ...
    def post_after(self, is_event: bool, handle: int, /) -> bool:
        """Posts behind a CUDA event or stream."""

    def set_deadline(self, timeout_ms: int, /) -> None: ...
    def test(self) -> bool: ...
    def wait(self, timeout: float | None, /) -> bool: ...
    def watch(self, tag: int, /) -> None: ...
    def cancel(self) -> None: ...
    def describe(self) -> _XferInfo: ...
    def report(self) -> tuple[_XferInfo, dict[str, Any]]:
        """As describe(), and the phases and the bottleneck, which take longer to work out."""

    def estimate(self) -> tuple[int, int]:
        """The duration and its margin, in nanoseconds."""

    def failures(self) -> dict[int, int]:
        """By position, the status of each pair that failed."""

    def release(self) -> None: ...

@final
class List:
    def pick(
        self,
        op: int,
        local_indices: _Indices,
        remote: List,
        remote_indices: _Indices,
        message: _Message,
        backends: str | None,
        no_merge: bool,
        priority: str,
        /,
    ) -> Xfer: ...
    def length(self) -> int: ...
    def release(self) -> None: ...

@final
class Agent:
    def __new__(
        cls,
        name: _Name,
        make_error: Callable[[int, str], BaseException],
        default_backends: bool,
        stall_timeout_ms: int,
        telemetry: bool,
        clamps_options: bool = ...,
        /,
    ) -> Agent: ...
    @property
    def closed(self) -> bool: ...
    @property
    def telemetry(self) -> bool: ...
    def add_backend(self, backend: str, options: tuple[tuple[str, str], ...], /) -> None: ...
    def backend(self, index: int, /) -> str | None: ...
    def port(self, index: int, /) -> tuple[int, str, str] | None: ...
    def fileno(self) -> int: ...
    def take_ended(self) -> list[int]:
        """Clears the descriptor, and gives the tags of watched requests that have ended."""

    def close(self) -> None: ...
    def register(
        self,
        mem_type: int,
        rows: _Rows,
        backends: str | None,
        names: tuple[bytes, ...] = ...,
        read_only: bool = ...,
        owners: tuple[object, ...] | None = ...,
        token: object = ...,
        /,
    ) -> None:
        """Each row's owner lives until the row is deregistered with `token`, or the agent closes.

        It lives for good if a peer still has the memory mapped then.
        """

    def query(
        self, mem_type: int, names: tuple[bytes, ...], backends: str | None, /
    ) -> list[tuple[int, int, int] | None]:
        """Size, time of the last change, and mode."""

    def deregister(self, mem_type: int, rows: _Rows, token: object = ..., /) -> None:
        """With a token, does nothing unless the rows are still registered with it."""

    def export_metadata(
        self, mem_type: int, only: _Rows | None, with_addresses: bool, backends: str | None, /
    ) -> bytes: ...
    def add_peer(self, metadata: bytes | bytearray | memoryview, /) -> str: ...
    def remove_peer(self, peer: _Name, /) -> None: ...
    def revoke_peer(self, peer: _Name, timeout: float | None, /) -> None: ...
    def admit_peer(self, peer: _Name, /) -> None: ...
    def check_peer(self, peer: _Name, mem_type: int, rows: _Rows, /) -> bool: ...
    def connect(self, peer: _Name, backends: str | None, /) -> None: ...
    def exchange_start(self, listen: bool, address: str, port: int, /) -> int:
        """Comes once, before the calls below. Gives the listener's port, or 0."""

    def exchange_send(self, host: str, port: int, label: str, what: _Selection, /) -> None:
        """`what` holds the arguments of export_metadata()."""

    def exchange_fetch(
        self, peer: _Name, host: str, port: int, label: str, timeout_ms: int | None = None, /
    ) -> None: ...
    def exchange_wait(self, peer: _Name, timeout: float | None, /) -> bool: ...
    def exchange_invalidate(self, host: str, port: int, /) -> None: ...
    def prepare(
        self,
        peer: _Name | None,
        mem_type: int,
        rows: _Rows,
        strided: bool,
        backends: str | None = None,
        /,
    ) -> List:
        """`backends` serves for requests that name none."""

    def create_xfer(
        self,
        op: int,
        local_type: int,
        local: _Rows,
        peer: _Name,
        remote_type: int,
        remote: _Rows,
        message: _Message,
        backends: str | None,
        no_merge: bool,
        priority: str = "normal",
        /,
    ) -> Xfer: ...
    def send(self, peer: _Name, message: _Message, backends: str | None, /) -> None: ...
    def flush(self, peer: _Name | None, timeout: float | None, /) -> bool: ...
    @property
    def lost_notifications(self) -> int: ...
    def receive(self, timeout: float | None, /) -> tuple[str, bytes, str] | None:
        """Sender, message and backend."""

    def drain(self) -> Sequence[tuple[str, bytes, str]]: ...

class HandleTable:
    """The base of nixlAgent, whose `_joined()` and `_warn_unpolled()` it calls."""

    def __init__(self, core: Agent, done: nixl_status_t, running: nixl_status_t, /) -> None: ...
    def _adopt(self, entry: List | Xfer, /) -> int: ...
    def _request(self, reqh: int, /) -> Xfer: ...
    def makeXferReq(
        self,
        operation: int,
        local_side: int,
        local_indices: _Indices,
        remote_side: int,
        remote_indices: _Indices,
        notif_msg: _Message = "",
        backend: Sequence[int] = (),
        skip_desc_merg: bool = False,
    ) -> int: ...
    def postXferReq(self, reqh: int, notif_msg: _Message = "") -> nixl_status_t: ...
    def getXferStatus(self, reqh: int, /) -> nixl_status_t: ...
    def releaseXferReq(self, reqh: int, /) -> nixl_status_t: ...
    def releasedDlistH(self, handle: int, /) -> nixl_status_t: ...

class _Handle:
    _agent: Final[HandleTable]
    _handle: Final[int]
    _released: bool
    def __init__(self, agent: HandleTable, value: int) -> None: ...
    def release(self) -> None: ...

@final
class nixl_xfer_handle(_Handle): ...

@final
class nixl_prepped_dlist_handle(_Handle): ...
