"""Stops torch from moving a registered tensor's bytes.

A reference to a storage keeps it alive, but torch still frees its bytes to resize it, and to move
it to shared memory, which putting a tensor on a multiprocessing queue does.
"""

import ctypes
import functools
import os
import sys
import threading
import weakref
from typing import Any, NoReturn

from kvferry._errors import InvalidError, UnsupportedError
from kvferry._memory import Row

# Less than any version's StorageImpl, and enough to hold its `resizable` flag.
_HEAD_BYTES = 64

# Reentrant, because the collector may finalize a pin at any point.
_lock = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


class _Pin:
    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def __del__(self) -> None:
        # If Ctrl-C cuts this short, the storage only stays protected.
        with _lock:
            guard = vars(self._storage).get("_kvferry_guard")
            if guard is not None:
                guard.pins.discard(self)
                if not any(guard.pins):
                    guard.remove(self._storage)


class _Guard:
    """What all the pins of one storage, by any agent, have changed in it."""

    def __init__(self, storage: Any) -> None:
        self.pins: weakref.WeakSet[_Pin] = weakref.WeakSet()
        self._was_resizable = storage.resizable()
        self._refused = _moving_methods(storage)

    def install(self, storage: Any) -> None:
        vars(storage).update(dict.fromkeys(self._refused, _refuse_sharing))
        if storage.resizable():
            _resizable_flag(storage).value = False

    def remove(self, storage: Any) -> None:
        for name in ("_kvferry_guard", *self._refused):
            vars(storage).pop(name, None)
        if self._was_resizable and not _may_have_array(storage):
            _resizable_flag(storage).value = True


def pin_storage(storage: Any, row: Row) -> object:
    """While the result lives, so does the storage, and resizing or sharing it raises."""
    if not hasattr(storage, "_cdata") or storage.device.type not in ("cpu", "cuda"):
        return storage
    with _lock:
        pin = _Pin(storage)
        guard = vars(storage).setdefault("_kvferry_guard", _Guard(storage))
        guard.pins.add(pin)
        guard.install(storage)
    if storage.device.type == "cpu":
        _await_sharing(storage)
    address, length, _ = row
    if length and not 0 <= address - storage.data_ptr() <= storage.nbytes() - length:
        raise InvalidError(f"the storage of the tensor at {address:#x} has moved or shrunk")
    return pin


def _refuse_sharing() -> NoReturn:
    raise RuntimeError(
        "the tensor is registered with kvferry, and moving it to shared memory would free the "
        "bytes that peers use; call share_memory_() before registering it, or send a clone()"
    )


def _moving_methods(storage: Any) -> tuple[str, ...]:
    """Each of torch's two ways of sharing moves a CPU storage, unless it is shared that way."""
    if storage.device.type != "cpu":
        return ()
    if not storage.is_shared():
        return "_share_fd_cpu_", "_share_filename_cpu_"
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return ("_share_fd_cpu_",)
    return ("_share_filename_cpu_",)


def _await_sharing(storage: Any) -> None:
    """Queue.put() shares in another thread, which may be moving the storage just now."""
    # Not by torch's own wrapper, whose global lock Ctrl-C could leave held.
    sharing = sys.modules["torch"].storage._share_memory_map.get(storage._cdata)
    if sharing is not None:
        with sharing:
            pass


def _may_have_array(storage: Any) -> bool:
    """numpy() clears the flag for good, to protect an array that has a tensor of its own."""
    users = sys.modules["torch"]._C._storage_Use_Count(storage._cdata)
    return bool(storage.device.type == "cpu" and users > 2)  # `storage` and one tensor


def _resizable_flag(storage: Any) -> ctypes.c_bool:
    return ctypes.c_bool.from_address(storage._cdata + _flag_offset())


@functools.cache
def _flag_offset() -> int:
    """Python's only way to clear the flag is numpy(), which is final and refuses GPU tensors.

    So this sees which byte that call clears in a spare storage, and checks that it is the flag.
    """
    torch = sys.modules["torch"]
    spare = torch.empty(1, dtype=torch.uint8, device="cpu")
    storage = spare.untyped_storage()
    before = ctypes.string_at(storage._cdata, _HEAD_BYTES)
    spare.numpy()
    after = ctypes.string_at(storage._cdata, _HEAD_BYTES)
    cleared = [at for at in range(_HEAD_BYTES) if (before[at], after[at]) == (1, 0)]
    if len(cleared) == 1 and not storage.resizable():
        ctypes.c_bool.from_address(storage._cdata + cleared[0]).value = True
        if storage.resizable():
            return cleared[0]
    raise UnsupportedError(
        f"kvferry cannot stop torch {torch.__version__} from resizing a registered tensor"
    )
