"""NIXL's high-level interface."""

from kvferry._core import nixl_prepped_dlist_handle, nixl_xfer_handle
from kvferry.nixl import _bindings as nixlBind
from kvferry.nixl._agent import nixl_agent
from kvferry.nixl._config import nixl_agent_config, nixl_thread_sync_t
from kvferry.nixl._enums import DEFAULT_COMM_PORT
from kvferry.nixl.logging import get_logger, logger

nixl_backend_handle = int

__all__ = [
    "DEFAULT_COMM_PORT",
    "get_logger",
    "logger",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]
