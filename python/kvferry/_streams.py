"""Posts a request behind work that is queued on a GPU."""

import operator
from typing import Any

from kvferry import _core
from kvferry._errors import InvalidError

# The null, legacy and per-thread streams have these handles on every GPU.
_DEFAULT_STREAMS = (0, 1, 2)


def post_after(xfer: _core.Xfer, after: Any) -> None:
    if hasattr(after, "cuda_event"):
        _post_after_event(xfer, after)
        return
    stream = _stream_handle(after)
    if stream in _DEFAULT_STREAMS and hasattr(after, "record_event"):
        # Only torch knows which GPU's default stream this is.
        _post_after_event(xfer, after.record_event())
    else:
        xfer.post_after(False, stream)


def _post_after_event(xfer: _core.Xfer, event: Any) -> None:
    handle = _checked(event.cuda_event)
    if not handle:
        raise InvalidError("the event has not been recorded, so there is nothing to wait for")
    xfer.post_after(True, handle)


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "cuda_stream"):
        return _checked(stream.cuda_stream)
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError(f"after must be a CUDA stream or event, not {type(stream).__name__}")
    version, handle = stream.__cuda_stream__()
    if version != 0:
        raise InvalidError(f"version {version} of __cuda_stream__ is unknown")
    return _checked(handle)


def _checked(handle: Any) -> int:
    number = operator.index(handle)
    if number >> 64:
        raise InvalidError(f"{number} is no handle of a CUDA stream or event")
    return number
