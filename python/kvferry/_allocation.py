"""Host memory that peers on the same host can map."""

import operator
import sys

from kvferry import _core
from kvferry._errors import InvalidError


def allocate(nbytes: int) -> memoryview:
    """Returns zeroed, writable memory, which `numpy.frombuffer` and `torch.frombuffer` wrap.

    Register all of it at once, and a request between two processes of one host copies it once
    instead of twice. It is freed with the last object that refers to it.
    """
    nbytes = operator.index(nbytes)
    if nbytes < 1:
        raise InvalidError(f"cannot allocate {nbytes} bytes")
    if nbytes > sys.maxsize:
        raise MemoryError(f"cannot allocate {nbytes} bytes")
    return memoryview(_core.allocate(nbytes))
