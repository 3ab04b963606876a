"""The C interface of kvferry.h, nearly one to one. Private: both public APIs stand on it.

Rows are contiguous 64-bit words, three to a descriptor or five to a strided one. `backends` is
a comma-separated list, or None for all. A timeout is in seconds, or None for no limit.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final, TypeAlias, TypedDict, final

from numpy.typing import NDArray

_Rows: TypeAlias = bytes | bytearray | NDArray[Any]
_Name: TypeAlias = str | bytes
_Message: TypeAlias = str | bytes | bytearray | memoryview
_Indices: TypeAlias = Sequence[int] | NDArray[Any]

VERSION: Final[str]
READ: Final[int]
WRITE: Final[int]
DRAM: Final[int]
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

def backend_describe(index: int, /) -> tuple[str, str, str, str | None, int] | None:
    """Name, summary, version, why it is unavailable, and the mask of memory types."""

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

    def test(self) -> bool: ...
    def wait(self, timeout: float | None, /) -> bool: ...
    def cancel(self) -> None: ...
    def describe(self) -> _XferInfo: ...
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
        /,
    ) -> Agent: ...
    @property
    def pinned(self) -> dict[tuple[int, int], list[object]]:
        """Whatever is in here lives until the agent has closed."""

    @property
    def closed(self) -> bool: ...
    def add_backend(self, backend: str, options: tuple[tuple[str, str], ...], /) -> None: ...
    def backend(self, index: int, /) -> str | None: ...
    def fileno(self) -> int: ...
    def progress(self) -> None: ...
    def close(self) -> None: ...
    def register(self, mem_type: int, rows: _Rows, backends: str | None, /) -> None: ...
    def deregister(self, mem_type: int, rows: _Rows, /) -> None: ...
    def export_metadata(
        self, mem_type: int, only: _Rows | None, with_addresses: bool, backends: str | None, /
    ) -> bytes: ...
    def add_peer(self, metadata: bytes | bytearray | memoryview, /) -> str: ...
    def remove_peer(self, peer: _Name, /) -> None: ...
    def check_peer(self, peer: _Name, mem_type: int, rows: _Rows, /) -> bool: ...
    def connect(self, peer: _Name, backends: str | None, /) -> None: ...
    def prepare(self, peer: _Name | None, mem_type: int, rows: _Rows, strided: bool, /) -> List: ...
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
        /,
    ) -> Xfer: ...
    def send(self, peer: _Name, message: _Message, backends: str | None, /) -> None: ...
    def receive(self, timeout: float | None, /) -> tuple[str, bytes, str] | None:
        """Sender, message and backend."""

    def drain(self) -> Sequence[tuple[str, bytes, str]]: ...
