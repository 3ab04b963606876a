"""NIXL's exceptions. The text is NIXL's constant followed by the reason."""

from kvferry import _core


class nixlNotPostedError(Exception):
    pass


class nixlInvalidParamError(Exception):
    pass


class nixlBackendError(Exception):
    pass


class nixlNotFoundError(Exception):
    pass


class nixlMismatchError(Exception):
    pass


class nixlNotAllowedError(Exception):
    pass


class nixlRepostActiveError(Exception):
    pass


class nixlUnknownError(Exception):
    pass


class nixlNotSupportedError(Exception):
    pass


class nixlRemoteDisconnectError(Exception):
    pass


class nixlCancelledError(Exception):
    pass


class nixlNoTelemetryError(Exception):
    pass


_CONSTANTS: dict[type[Exception], str] = {
    nixlNotPostedError: "NIXL_ERR_NOT_POSTED",
    nixlInvalidParamError: "NIXL_ERR_INVALID_PARAM",
    nixlBackendError: "NIXL_ERR_BACKEND",
    nixlNotFoundError: "NIXL_ERR_NOT_FOUND",
    nixlMismatchError: "NIXL_ERR_MISMATCH",
    nixlNotAllowedError: "NIXL_ERR_NOT_ALLOWED",
    nixlRepostActiveError: "NIXL_ERR_REPOST_ACTIVE",
    nixlUnknownError: "NIXL_ERR_UNKNOWN",
    nixlNotSupportedError: "NIXL_ERR_NOT_SUPPORTED",
    nixlRemoteDisconnectError: "NIXL_ERR_REMOTE_DISCONNECT",
    nixlCancelledError: "NIXL_ERR_CANCELED",
    nixlNoTelemetryError: "NIXL_ERR_NO_TELEMETRY",
}

NIXL_ERRORS = tuple(_CONSTANTS)

_CLASSES: dict[int, type[Exception]] = {
    _core.ERR_INVALID: nixlInvalidParamError,
    _core.ERR_NOT_FOUND: nixlNotFoundError,
    _core.ERR_MISMATCH: nixlMismatchError,
    _core.ERR_NOT_POSTED: nixlNotPostedError,
    _core.ERR_ACTIVE: nixlRepostActiveError,
    _core.ERR_UNSUPPORTED: nixlNotSupportedError,
    _core.ERR_BACKEND: nixlBackendError,
    _core.ERR_DISCONNECTED: nixlRemoteDisconnectError,
    _core.ERR_STALLED: nixlRemoteDisconnectError,
    _core.ERR_CANCELED: nixlCancelledError,
    _core.ERR_BUSY: nixlRepostActiveError,
    _core.ERR_LIMIT: nixlInvalidParamError,
    _core.ERR_NO_MEMORY: nixlBackendError,
    _core.ERR_CLOSED: nixlNotAllowedError,
    _core.ERR_NAME_TAKEN: nixlNotAllowedError,
}


def error(kind: type[Exception], reason: str) -> Exception:
    return kind(f"{_CONSTANTS[kind]}: {reason}")


def make_error(status: int, reason: str) -> Exception:
    return error(_CLASSES.get(status, nixlUnknownError), reason)


def not_supported(what: str) -> Exception:
    return error(nixlNotSupportedError, f"kvferry does not offer {what}")


def require(argument: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"{argument} must be a {kind.__name__}, not {type(value).__name__}"
        ) from None
