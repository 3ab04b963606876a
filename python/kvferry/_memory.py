"""Finds the bytes behind an array, a tensor or a buffer."""

import sys
from typing import Any, NamedTuple

import numpy as np

from kvferry._errors import InvalidError, UnsupportedError


class Memory(NamedTuple):
    address: int
    length: int
    owner: object
    """Keeps the bytes where they are for as long as it lives."""


def is_tensor(value: object) -> bool:
    # Importing torch takes seconds, and a caller that has a tensor has already done so.
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_class is not None and isinstance(value, tensor_class)


def is_dense(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided and tensor.is_contiguous()


def tensor_memory(tensor: Any) -> Memory:
    # The storage, because `tensor.data = ...` or set_() would leave the tensor without it.
    return Memory(tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage())


def host_memory(buffer: object) -> Memory:
    """Refuses whatever a peer's bytes could not safely be written to."""
    if is_tensor(buffer):
        return _of_tensor(buffer)
    if isinstance(buffer, np.ndarray):
        return _of_array(buffer)
    if hasattr(buffer, "__cuda_array_interface__"):
        raise UnsupportedError("the array is in GPU memory, and only host memory is supported")
    return _of_buffer(buffer)


def _of_tensor(tensor: Any) -> Memory:
    if tensor.device.type != "cpu":
        raise UnsupportedError(
            f"the tensor is on device '{tensor.device}', and only host memory is supported"
        )
    if not is_dense(tensor):
        raise InvalidError(f"the tensor of shape {tuple(tensor.shape)} is not contiguous")
    return tensor_memory(tensor)


def _of_array(array: np.ndarray[Any, Any]) -> Memory:
    if not array.flags.c_contiguous:
        raise InvalidError(f"the array of shape {array.shape} is not contiguous in C order")
    if not array.flags.writeable:
        raise InvalidError("the array is read-only, and peers may write to registered memory")
    if array.dtype.hasobject:
        raise InvalidError("the array holds Python objects, whose bytes mean nothing elsewhere")
    return Memory(array.ctypes.data, array.nbytes, array)


def _of_buffer(buffer: Any) -> Memory:
    kind = type(buffer).__name__
    try:
        view = memoryview(buffer)
    except TypeError:
        raise TypeError(f"expected an array, a tensor or a writable buffer, not {kind}") from None
    if not view.c_contiguous:
        raise InvalidError(f"the {kind} is not contiguous in C order")
    if view.readonly:
        raise InvalidError(f"the {kind} is read-only, and peers may write to registered memory")
    if view.format.lstrip("@=<>") == "O":
        raise InvalidError(f"the {kind} holds Python objects, whose bytes mean nothing elsewhere")
    # The view stops a bytearray from being resized and an mmap from being closed.
    return Memory(np.frombuffer(view, np.uint8).ctypes.data, view.nbytes, view)
