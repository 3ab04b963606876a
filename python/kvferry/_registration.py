"""Registered memory."""

import threading
from collections.abc import Sequence
from typing import Self

from kvferry import _core
from kvferry._memory import host_memory
from kvferry._pins import pin, unpin


class Registration:
    """Made by `Agent.register()`. Dropping it leaves the memory registered."""

    def __init__(self, core: _core.Agent, buffers: Sequence[object]) -> None:
        memories = [memory for memory in map(host_memory, buffers) if memory.length]
        self._core = core
        self._regions = [(address, length) for address, length, _ in memories]
        self._rows = _core.pack_rows([(*region, 0) for region in self._regions], 3, 3)
        self._lock = threading.Lock()
        if memories:
            core.register(_core.DRAM, self._rows, None)
            pin(core, memories)

    def close(self) -> None:
        """Deregisters. Afterwards neither a peer nor a request of ours touches the memory."""
        with self._lock:
            if self._regions and not self._core.closed:
                self._core.deregister(_core.DRAM, self._rows)
                unpin(self._core, self._regions)
                self._regions = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
