"""A pool far larger than the cache, and the check of what arrived in it."""

import importlib
import mmap

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

# A prime above the number of blocks, so that no two blocks of a source hold the same bytes.
PERIOD = 4_194_301


def _in_small_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


class Pool:
    def __init__(self, size: int, is_allocated: bool = False) -> None:
        # Other libraries' interpreters have no kvferry.
        make = importlib.import_module("kvferry").allocate if is_allocated else _in_small_pages
        self._memory = memoryview(make(size))
        self._bytes = np.frombuffer(self._memory, np.uint8)
        self._tape = 2 * np.random.default_rng(0).integers(1, 256, PERIOD, np.uint8).tobytes()
        self.address, self.size = self._bytes.ctypes.data, size
        self.clear()

    def clear(self) -> None:
        self._bytes.fill(0)
        self._is_filled = False

    def fill(self) -> None:
        """Makes it a source, in which no byte is zero."""
        if not self._is_filled:
            for start in range(0, self.size, PERIOD):
                length = min(PERIOD, self.size - start)
                self._memory[start : start + length] = self._tape[:length]
        self._is_filled = True

    def holds_only(self, starts: Numbers, sources: Numbers, lengths: Numbers) -> bool:
        """Whether these blocks of a source, and nothing else, came since it was cleared."""
        places = zip(starts.tolist(), (sources % PERIOD).tolist(), lengths.tolist(), strict=True)
        return all(
            self._memory[start : start + length].tobytes() == self._tape[source : source + length]
            for start, source, length in places
        ) and np.count_nonzero(self._bytes) == int(lengths.sum())
