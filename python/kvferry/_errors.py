"""The exceptions, and the status that each stands for."""

from kvferry import _core


class Error(Exception):
    """The base of kvferry's exceptions. The text says what failed and why."""


class InvalidError(Error, ValueError):
    """An argument makes no sense."""


class LimitError(InvalidError):
    """A name, message or blob is too long, or too much is queued for a peer."""


class MismatchError(Error):
    """A peer's metadata or messages are damaged, or of another version."""


class NotFoundError(Error, LookupError):
    """There is no such peer, backend or registered memory."""


class UnsupportedError(Error):
    """This build or backend cannot do that."""


class BackendError(Error):
    """A backend or the system failed, or refused an option."""


class DisconnectedError(Error, ConnectionError):
    """The peer is gone or cannot be reached."""


class StalledError(DisconnectedError):
    """The peer made no progress within the stall timeout, or the request's deadline passed."""


class CanceledError(Error):
    """The request was cancelled."""


class BusyError(Error):
    """The request is still running, or hardware still uses the memory. Try again."""


class ClosedError(Error):
    """The agent, list or request has been closed."""


_CLASSES: dict[int, type[Exception]] = {
    _core.ERR_INVALID: InvalidError,
    _core.ERR_NOT_FOUND: NotFoundError,
    _core.ERR_MISMATCH: MismatchError,
    _core.ERR_ACTIVE: BusyError,
    _core.ERR_UNSUPPORTED: UnsupportedError,
    _core.ERR_BACKEND: BackendError,
    _core.ERR_DISCONNECTED: DisconnectedError,
    _core.ERR_STALLED: StalledError,
    _core.ERR_CANCELED: CanceledError,
    _core.ERR_BUSY: BusyError,
    _core.ERR_LIMIT: LimitError,
    _core.ERR_NO_MEMORY: MemoryError,
    _core.ERR_CLOSED: ClosedError,
    _core.ERR_NAME_TAKEN: InvalidError,
}


def make_error(status: int, reason: str) -> Exception:
    return _CLASSES.get(status, Error)(reason)
