"""NIXL's Python interface, on kvferry. The names are NIXL's, spelling included."""

from kvferry.nixl._agent import nixl_agent
from kvferry.nixl._config import DEFAULT_COMM_PORT, nixl_agent_config, nixl_thread_sync_t
from kvferry.nixl._descriptors import nixlRegDList, nixlXferDList
from kvferry.nixl._enums import nixl_mem_t, nixl_xfer_op_t
from kvferry.nixl._errors import (
    nixlBackendError,
    nixlCancelledError,
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlNotSupportedError,
    nixlRemoteDisconnectError,
    nixlRepostActiveError,
    nixlUnknownError,
)
from kvferry.nixl._handles import nixl_backend_handle, nixl_prepped_dlist_handle, nixl_xfer_handle
from kvferry.nixl._telemetry import nixlXferTelemetry

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBackendError",
    "nixlCancelledError",
    "nixlInvalidParamError",
    "nixlMismatchError",
    "nixlNoTelemetryError",
    "nixlNotAllowedError",
    "nixlNotFoundError",
    "nixlNotPostedError",
    "nixlNotSupportedError",
    "nixlRegDList",
    "nixlRemoteDisconnectError",
    "nixlRepostActiveError",
    "nixlUnknownError",
    "nixlXferDList",
    "nixlXferTelemetry",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_mem_t",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
    "nixl_xfer_op_t",
]
