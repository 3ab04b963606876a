"""Lets kvferry.nixl answer to NIXL's import names. Only the distribution in compat/nixl asks."""

import functools
import sys
from pathlib import Path

import kvferry.nixl
from kvferry import _core
from kvferry.nixl.logging import logger

_PACKAGES = ("nixl", "nixl_cu12", "nixl_cu13")
_SUBMODULES = ("_api", "_bindings", "_utils", "logging")


def alias(package: str) -> None:
    """Replaces the module that is being imported under that name."""
    for submodule in _SUBMODULES:
        sys.modules[f"{package}.{submodule}"] = getattr(kvferry.nixl, submodule)
    sys.modules[package] = kvferry.nixl
    _mention_real_nixl()


def real_nixl() -> Path | None:
    """The folder of NVIDIA's package, found without importing it."""
    folders = (Path(entry, package) for entry in sys.path for package in _PACKAGES)
    return next((folder for folder in folders if any(folder.glob("_bindings*.so"))), None)


@functools.cache
def _mention_real_nixl() -> None:
    if folder := real_nixl():
        logger.warning(
            "kvferry %s is in use instead of the NIXL in %s. Uninstall nixl-cu12 and nixl-cu13 to "
            "end this message, or run 'pip install --force-reinstall nixl' to go back to NIXL.",
            _core.VERSION,
            folder,
        )
