"""Keeps a buffer's bytes where they are, so that no peer writes to freed memory."""

import contextlib
import weakref
from typing import Any

import numpy as np

from kvferry._memory import Row, is_tensor
from kvferry._tensors import pin_storage


def pin(buffer: Any, row: Row) -> list[object]:
    """While the result lives so do the bytes, and calls that would move or free them raise.

    A view does not always protect what it was made from, so this follows it to the bytes' owner.
    """
    held: list[object] = []
    while buffer is not None:
        if is_tensor(buffer):
            # Not the tensor itself, which set_() or `tensor.data = ...` parts from its bytes.
            return [*held, pin_storage(buffer.untyped_storage(), row)]
        held.append(buffer)
        if isinstance(buffer, np.ndarray):
            # resize() refuses an array that has a weak reference, even with refcheck=False.
            held.append(weakref.ref(buffer))
            buffer = buffer.base
            continue
        # An export stops a bytearray from being resized, and an mmap from being closed.
        with contextlib.suppress(TypeError, BufferError):
            held.append(memoryview(buffer))
        if isinstance(buffer, memoryview):
            buffer = buffer.obj
        else:  # as_strided() puts an object of its own between two arrays.
            buffer = getattr(buffer, "base", None) if len(held) > 1 else None
    return held
