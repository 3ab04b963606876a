"""NIXL's descriptor lists, stored as the packed rows that the library reads."""

import operator
import struct
import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from kvferry import _core
from kvferry.nixl import _state
from kvferry.nixl._enums import nixl_mem_t
from kvferry.nixl._errors import error, nixlMismatchError, nixlNotFoundError

XferDesc: TypeAlias = tuple[int, int, int]
RegDesc: TypeAlias = tuple[int, int, int, str | bytes]
RemoteDesc: TypeAlias = tuple[int, int, int, str]
Desc = TypeVar("Desc", XferDesc, RegDesc, RemoteDesc)

_ROW = struct.Struct("=3Q")
_PUBLIC_MODULE = "kvferry.nixl._bindings"  # Pickles name it, and they outlive a version.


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
        """Goes by address, length and device alone."""
        wanted = _ROW.unpack(self._pack([desc])[0])
        for position, candidate in enumerate(_ROW.iter_unpack(bytes(self._rows))):
            if candidate == wanted:
                return position
        raise error(nixlNotFoundError, f"the list does not hold {desc}")

    def clear(self) -> None:
        self._replace(0, self.descCount(), [])

    def print(self) -> None:
        print(self, *self, sep="\n")

    def __getitem__(self, index: int) -> Desc:
        position: int = self._position(index)
        row: tuple[int, ...] = _ROW.unpack_from(self._rows, position * _ROW.size)
        return cast(Desc, (*row, *self._metas[position : position + 1]))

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
        if not isinstance(other, _DescList) or type(other) is not type(self):
            return NotImplemented
        return (self._type, self._rows, self._metas) == (other._type, other._rows, other._metas)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.descCount()} in {self._type.name}>"

    def __getstate__(self) -> bytes:
        return _state.encode(self._type, self._rows, self._metas if self._WIDTH == 4 else None)

    def __setstate__(self, state: bytes) -> None:
        try:
            mem_type, rows, metas = _state.decode(state)
            if (metas is None) != (self._WIDTH == 3):
                raise ValueError("it is of the other kind")
            self._type, self._rows, self._metas = nixl_mem_t(mem_type), rows, metas or []
        except ValueError as cause:
            raise error(nixlMismatchError, f"the descriptor list is damaged: {cause}") from None


class nixlXferDList(_DescList[XferDesc]):
    """Descriptors `(address, length, device)` of one memory type."""

    __module__ = _PUBLIC_MODULE
    _WIDTH = 3


class nixlRegDList(_DescList[RegDesc]):
    """Descriptors `(address, length, device, meta)` of one memory type."""

    __module__ = _PUBLIC_MODULE
    _WIDTH = 4
    # For rows that were made from tensors: the storage, which registering pins.
    _storages: Mapping[XferDesc, weakref.ref[Any]] = MappingProxyType({})

    def trim(self) -> nixlXferDList:
        trimmed = nixlXferDList(self._type)
        trimmed._rows = self._rows.copy()
        return trimmed


class nixlRemoteDList(_DescList[RemoteDesc]):
    """Descriptors `(address, length, device, agent)` of one memory type."""

    __module__ = _PUBLIC_MODULE
    _WIDTH = 4

    def __getitem__(self, index: int) -> RemoteDesc:
        position = self._position(index)
        address, length, device, _ = super().__getitem__(position)
        return address, length, device, self._metas[position].decode(errors="surrogateescape")


def list_from_state(state: bytes) -> nixlXferDList | nixlRegDList:
    descs = (nixlRegDList if _state.is_registration(state) else nixlXferDList)(nixl_mem_t.DRAM_SEG)
    descs.__setstate__(state)
    return descs
