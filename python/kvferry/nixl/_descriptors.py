"""NIXL's descriptor lists, stored as the packed rows that the library reads."""

import operator
import struct
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from kvferry import _core
from kvferry.nixl._enums import nixl_mem_t
from kvferry.nixl._errors import error, nixlMismatchError, nixlNotFoundError

XferDesc: TypeAlias = tuple[int, int, int]
RegDesc: TypeAlias = tuple[int, int, int, str | bytes]
Desc = TypeVar("Desc", XferDesc, RegDesc)

_ROW = struct.Struct("=3Q")
# The state of a list: this header, the rows, and for registrations each meta's length and bytes.
_HEADER = struct.Struct("<4sBBQ")  # magic, items in a descriptor, memory type, descriptors
_MAGIC = b"kvD1"


def checked_array(descs: NDArray[Any]) -> NDArray[Any]:
    if descs.dtype not in (np.int64, np.uint64):
        raise ValueError(f"descriptors must be int64 or uint64, not {descs.dtype}")
    if not descs.flags.c_contiguous:
        raise ValueError("an array of descriptors must be contiguous in C order")
    return descs if descs.flags.aligned else descs.copy()


def _meta_bytes(meta: object) -> bytes:
    if not isinstance(meta, str | bytes):
        raise TypeError(f"a descriptor's meta must be str or bytes, not {type(meta).__name__}")
    return meta.encode() if isinstance(meta, str) else meta


def _unpack(rows: bytearray, metas: list[bytes], position: int) -> tuple[Any, ...]:
    return (*_ROW.unpack_from(rows, position * _ROW.size), *metas[position : position + 1])


class _DescList(Generic[Desc]):
    _WIDTH: ClassVar[int]

    def __init__(
        self,
        type: nixl_mem_t,
        descs: Sequence[Desc] | NDArray[Any] | int = 0,
        *,
        init_size: int | None = None,
    ) -> None:
        self._type = nixl_mem_t(type)
        self._metas: list[bytes] = []  # Stays empty in a transfer list.
        if isinstance(descs, int):
            self._rows = bytearray((descs if init_size is None else init_size) * _ROW.size)
        elif isinstance(descs, np.ndarray):
            if descs.ndim != 2 or descs.shape[1] != 3:
                raise ValueError(f"an array of descriptors must be N x 3, not {descs.shape}")
            self._rows = bytearray(checked_array(descs).data)
        else:
            self._rows, self._metas = self._pack(descs)
        if self._WIDTH == 4 and not self._metas:
            self._metas = [b""] * self.descCount()

    def _pack(self, descs: Sequence[Any]) -> tuple[bytearray, list[bytes]]:
        try:
            rows = _core.pack_rows(descs, self._WIDTH, 3)
        except OverflowError as cause:
            raise RuntimeError(str(cause)) from None  # The class that NIXL raises.
        return rows, [_meta_bytes(desc[3]) for desc in descs] if self._WIDTH == 4 else []

    def _position(self, index: int) -> int:
        position, count = operator.index(index), self.descCount()
        if not -count <= position < count:
            raise IndexError(f"index {position} is out of range for {count} descriptors")
        return position % count

    def _replace(self, start: int, stop: int, descs: Sequence[Desc]) -> None:
        rows, metas = self._pack(descs)
        self._rows[start * _ROW.size : stop * _ROW.size] = rows
        self._metas[start:stop] = metas

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._rows) // _ROW.size

    def isEmpty(self) -> bool:
        return not self._rows

    def addDesc(self, desc: Desc) -> None:
        self._replace(self.descCount(), self.descCount(), [desc])

    def append(self, desc: Desc) -> None:
        self.addDesc(desc)

    def remDesc(self, index: int) -> None:
        position = self._position(index)
        self._replace(position, position + 1, [])

    def index(self, desc: Desc) -> int:
        wanted = _unpack(*self._pack([desc]), 0)
        for position, candidate in enumerate(self):
            if candidate == wanted:
                return position
        raise error(nixlNotFoundError, f"the list does not hold {desc}")

    def clear(self) -> None:
        self._replace(0, self.descCount(), [])

    def print(self) -> None:
        print(self, *self, sep="\n")

    def __getitem__(self, index: int) -> Desc:
        return cast(Desc, _unpack(self._rows, self._metas, self._position(index)))

    def __setitem__(self, index: int, desc: Desc) -> None:
        position = self._position(index)
        self._replace(position, position + 1, [desc])

    def __iter__(self) -> Iterator[Desc]:
        return (self[position] for position in range(self.descCount()))

    def __len__(self) -> int:
        return self.descCount()

    def __bool__(self) -> bool:
        # Clients test results for truth to tell a list, an empty one too, from None.
        return True

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _DescList) or other._WIDTH != self._WIDTH:
            return NotImplemented
        return (self._type, self._rows, self._metas) == (other._type, other._rows, other._metas)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.descCount()} in {self._type.name}>"

    def __getstate__(self) -> bytes:
        words = np.frombuffer(self._rows, np.uint64).astype("<u8", copy=False)
        lengths = np.array([len(meta) for meta in self._metas], "<u8")
        header = _HEADER.pack(_MAGIC, self._WIDTH, self._type, self.descCount())
        return b"".join([header, words.tobytes(), lengths.tobytes(), *self._metas])

    def __setstate__(self, state: bytes) -> None:
        try:
            self._load(state)
        except (struct.error, ValueError, OverflowError) as cause:
            raise error(nixlMismatchError, f"the descriptor list is damaged: {cause}") from None

    def _load(self, state: bytes) -> None:
        magic, width, mem_type, count = _HEADER.unpack_from(state)
        if (magic, width) != (_MAGIC, self._WIDTH):
            raise ValueError("it is of another kind or version")
        end = _HEADER.size + count * width * 8
        if end > len(state):
            raise ValueError(f"it is too short for {count} descriptors")
        words = np.frombuffer(state, "<u8", count * width, _HEADER.size)
        self._type = nixl_mem_t(mem_type)
        self._rows = bytearray(words[: count * 3].astype(np.uint64).data)
        self._metas = []
        for length in words[count * 3 :].tolist():
            self._metas.append(state[end : end + length])
            end += length
        if end != len(state):
            raise ValueError(f"it has {len(state)} bytes instead of {end}")


class nixlXferDList(_DescList[XferDesc]):
    """Descriptors `(address, length, device)` of one memory type."""

    _WIDTH = 3


class nixlRegDList(_DescList[RegDesc]):
    """Descriptors `(address, length, device, meta)` of one memory type."""

    _WIDTH = 4

    def trim(self) -> nixlXferDList:
        trimmed = nixlXferDList(self._type)
        trimmed._rows = self._rows.copy()
        return trimmed


def list_from_state(state: bytes) -> nixlXferDList | nixlRegDList:
    is_registration = state.startswith(_MAGIC + bytes([nixlRegDList._WIDTH]))
    descs = (nixlRegDList if is_registration else nixlXferDList)(nixl_mem_t.DRAM_SEG)
    descs.__setstate__(state)
    return descs
