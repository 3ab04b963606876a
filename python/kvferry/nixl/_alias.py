"""Lets kvferry.nixl answer to NIXL's import names, for KVFERRY_REPLACE_NIXL and compat/nixl."""

import ctypes
import functools
import sys
from pathlib import Path

import kvferry.nixl
from kvferry import _core
from kvferry.nixl.logging import logger

_SUBMODULES = ("_api", "_bindings", "_utils", "logging")


def _rename(package: str) -> None:
    """Replaces the module that is being imported under that name."""
    for submodule in _SUBMODULES:
        sys.modules[f"{package}.{submodule}"] = getattr(kvferry.nixl, submodule)
    sys.modules[package] = kvferry.nixl


def replace(package: str) -> None:
    """For KVFERRY_REPLACE_NIXL."""
    # Dynamo's kvbm imports nixl so that its Rust side then finds this library by name.
    ctypes.CDLL(str(Path(_core.__file__).parent / "capi/libnixl_capi.so"))
    _rename(package)


def alias(package: str) -> None:
    """For compat/nixl."""
    _rename(package)
    _mention_real_nixl()


def real_nixl() -> Path | None:
    """The folder of NVIDIA's package, found without importing it."""
    found = (file for entry in sys.path for file in Path(entry).glob("nixl*/_bindings*.so"))
    return next((file.parent for file in found), None)


@functools.cache
def _mention_real_nixl() -> None:
    if folder := real_nixl():
        logger.warning(
            "kvferry %s is in use instead of the NIXL in %s. Set KVFERRY_REPLACE_NIXL=1 to end "
            "this message, or run 'pip install --force-reinstall nixl' to go back to NIXL.",
            _core.VERSION,
            folder,
        )
