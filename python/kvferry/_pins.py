"""Keeps buffers alive while they are registered, so that no peer writes to freed memory."""

import threading
from collections.abc import Iterable, Sequence

from kvferry import _core
from kvferry._memory import Memory, Row

# Reentrant, because dropping a buffer can run a finalizer that deregisters another.
_lock = threading.RLock()


def pin(core: _core.Agent, memories: Sequence[Memory]) -> None:
    with _lock:
        for memory in memories:
            core.pinned.setdefault((memory.mem_type, *memory.row), []).append(memory.owner)


def unpin(core: _core.Agent, mem_type: int, rows: Iterable[Row]) -> None:
    """Undoes one pin of each region that has any."""
    with _lock:
        for row in rows:
            owners = core.pinned.pop((mem_type, *row), [])
            if len(owners) > 1:
                core.pinned[mem_type, *row] = owners[1:]
