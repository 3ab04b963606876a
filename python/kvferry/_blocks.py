"""Describes blocks of memory, ours or a peer's."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvferry import _core
from kvferry._errors import InvalidError
from kvferry._gpu_buffers import GpuBuffer, Groups, groups_of
from kvferry._memory import Memory, memory_of

PLAIN_COLUMNS = 3
STRIDED_COLUMNS = 5

MemoryType: TypeAlias = Literal["DRAM", "VRAM", "FILE", "OBJ"]
MEMORY_TYPES: dict[MemoryType, int] = {
    "DRAM": _core.DRAM,
    "VRAM": _core.VRAM,
    "FILE": _core.FILE,
    "OBJ": _core.OBJECT,
}
_NAMES = {number: name for name, number in MEMORY_TYPES.items()}


class Blocks:
    """An ordered set of blocks. It owns no memory, and can be pickled and sent to a peer.

    A row is either one block, `(address, length, device)`, or `count` blocks whose starts lie
    `stride` bytes apart, `(address, length, device, stride, count)`.
    `device` is a CUDA tensor's index, and 0 for anything else. All blocks are of one `mem_type`.
    In a file or an object, `address` is the offset and `device` is `Stored.id`.
    A contiguous array of 64-bit integers is used without a copy.
    """

    __slots__ = ("_gpu_buffers", "_rows", "_type")

    def __init__(
        self,
        rows: NDArray[np.integer[Any]] | Sequence[Sequence[int]],
        mem_type: MemoryType = "DRAM",
    ) -> None:
        if mem_type not in MEMORY_TYPES:
            raise InvalidError(
                f"mem_type must be 'DRAM', 'VRAM', 'FILE' or 'OBJ', not {mem_type!r}"
            )
        self._type = MEMORY_TYPES[mem_type]
        # The source buffers, which may be views with another stream than the registered ones.
        self._gpu_buffers: Groups = {}
        self._rows = _from_array(rows) if isinstance(rows, np.ndarray) else _from_sequence(rows)

    @classmethod
    def of(cls, *buffers: object, block_bytes: int | None = None) -> Self:
        """One block for each buffer, or each buffer cut into blocks of `block_bytes`."""
        memories = [memory_of(buffer) for buffer in buffers]
        types = {memory.mem_type for memory in memories if memory.length}
        if len(types) > 1:
            raise InvalidError("Blocks cannot mix host and GPU memory; make one set for each")
        mem_type: MemoryType = "VRAM" if _core.VRAM in types else "DRAM"
        rows = [memory.row for memory in memories]
        if block_bytes is None:
            return cls(rows, mem_type)._made_of(buffers, memories)
        size = operator.index(block_bytes)
        if size <= 0:
            raise InvalidError(f"block_bytes must be above 0, not {size}")
        for position, (_, length, _) in enumerate(rows):
            if length % size:
                raise InvalidError(
                    f"buffer {position} has {length} bytes, which is no multiple of {size}"
                )
        return cls(
            [(at, size, device, size, length // size) for at, length, device in rows if length],
            mem_type,
        )._made_of(buffers, memories)

    def _made_of(self, buffers: Sequence[object], memories: Sequence[Memory]) -> Self:
        if self._type == _core.VRAM:
            self._gpu_buffers = groups_of(
                GpuBuffer(buffer, memory.row)
                for buffer, memory in zip(buffers, memories, strict=True)
                if memory.length
            )
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[NDArray[np.uint64], MemoryType]]:
        return type(self), (self._rows, self.mem_type)

    @property
    def mem_type(self) -> MemoryType:
        return _NAMES[self._type]

    @property
    def rows(self) -> NDArray[np.uint64]:
        """The N x 3 or N x 5 array, from which `Blocks(rows, mem_type)` makes the same blocks."""
        return self._rows

    def __len__(self) -> int:
        return sum(self._rows[:, 4].tolist()) if is_strided(self) else len(self._rows)

    def __repr__(self) -> str:
        return f"<kvferry.Blocks: {len(self)} in {len(self._rows)} rows of {self.mem_type}>"


def one_block(buffer: object, *, is_written: bool) -> Blocks:
    memory = memory_of(buffer)
    if memory.read_only and is_written:
        raise InvalidError("the local buffer is read-only, and a READ would write to it")
    blocks = Blocks([memory.row], _NAMES[memory.mem_type] if memory.length else "DRAM")
    return blocks._made_of((buffer,), (memory,))


def is_strided(blocks: Blocks) -> bool:
    return bool(blocks.rows.shape[1] == STRIDED_COLUMNS)


def plain_rows(blocks: Blocks) -> NDArray[np.uint64]:
    """One row for each block."""
    if not is_strided(blocks):
        return blocks.rows
    for row, (address, _, _, stride, count) in enumerate(blocks.rows.tolist()):
        if count == 0 or (address + stride * (count - 1)) >> 64:
            raise InvalidError(f"row {row} has no blocks, or runs past the end of memory")
    if sum(blocks.rows[:, 4].tolist()) >> 32:
        raise InvalidError("a one-off request cannot hold 2**32 blocks or more")
    counts = blocks.rows[:, 4].astype(np.int64)
    rows = np.repeat(blocks.rows[:, :3], counts, axis=0)
    positions = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    rows[:, 0] += positions.astype(np.uint64) * np.repeat(blocks.rows[:, 3], counts)
    return np.ascontiguousarray(rows)


def _from_array(rows: NDArray[Any]) -> NDArray[np.uint64]:
    if rows.ndim != 2 or rows.shape[1] not in (PLAIN_COLUMNS, STRIDED_COLUMNS):
        raise InvalidError(
            f"rows must be N x 3 or N x 5, not {rows.shape}; Blocks.of() describes a buffer"
        )
    if rows.dtype.kind not in "iu":
        raise InvalidError(f"rows must hold integers, not {rows.dtype}")
    if rows.dtype == np.int64:
        rows = rows.view(np.uint64)
    return np.require(rows, np.uint64, ["C", "A"])


def _from_sequence(rows: Sequence[Sequence[int]]) -> NDArray[np.uint64]:
    tuples = list(map(tuple, rows))
    width = len(tuples[0]) if tuples else PLAIN_COLUMNS
    if width not in (PLAIN_COLUMNS, STRIDED_COLUMNS):
        raise InvalidError(f"a row must have 3 or 5 items, not {width}")
    try:
        packed = _core.pack_rows(tuples, width, width)
    except (OverflowError, ValueError) as error:
        raise InvalidError(str(error)) from None
    return np.frombuffer(packed, np.uint64).reshape(-1, width)
