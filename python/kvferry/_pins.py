"""Keeps buffers alive while they are registered, so that no peer writes to freed memory."""

import threading
from collections.abc import Iterable, Sequence

from kvferry import _core
from kvferry._memory import Memory

# Reentrant, because dropping a buffer can run a finalizer that deregisters another.
_lock = threading.RLock()


def pin(core: _core.Agent, memories: Sequence[Memory]) -> None:
    with _lock:
        for address, length, owner in memories:
            core.pinned.setdefault((address, length), []).append(owner)


def unpin(core: _core.Agent, regions: Iterable[tuple[int, int]]) -> None:
    """Undoes one pin of each (address, length) that has any."""
    with _lock:
        for region in regions:
            owners = core.pinned.pop(region, [])
            if len(owners) > 1:
                core.pinned[region] = owners[1:]
