"""NIXL's high-level interface."""

from kvferry.nixl import _bindings as nixlBind
from kvferry.nixl._agent import nixl_agent
from kvferry.nixl._config import nixl_agent_config, nixl_thread_sync_t
from kvferry.nixl._enums import DEFAULT_COMM_PORT
from kvferry.nixl._handles import nixl_backend_handle, nixl_prepped_dlist_handle, nixl_xfer_handle
from kvferry.nixl.logging import logger

__all__ = [
    "DEFAULT_COMM_PORT",
    "logger",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]
