"""NIXL's Python interface, on kvferry. The names are NIXL's, spelling included."""

# ruff: noqa: F403, I001
from kvferry.nixl import _api as _api
from kvferry.nixl import _bindings as _bindings
from kvferry.nixl import _utils as _utils
from kvferry.nixl import logging as logging
from kvferry.nixl._bindings import *
from kvferry.nixl._utils import *
from kvferry.nixl.logging import *

# Imported last, because its nixl_thread_sync_t replaces the low-level one.
from kvferry.nixl._api import *  # type: ignore[assignment]
