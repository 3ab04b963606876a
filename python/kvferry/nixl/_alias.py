"""Lets kvferry.nixl answer to NIXL's import names, for KVFERRY_REPLACE_NIXL and compat/nixl."""

import ctypes
import functools
import sys
from pathlib import Path

import kvferry.nixl
from kvferry import _core
from kvferry.nixl.logging import logger

_SUBMODULES = ("_api", "_bindings", "_utils", "logging")


def replace(package: str) -> None:
    """Replaces the module that is being imported under that name."""
    # A thread that waits for this import is handed the module that it found.
    if (found := sys.modules.get(package, kvferry.nixl)) is not kvferry.nixl:
        vars(found)["__getattr__"] = functools.partial(getattr, kvferry.nixl)
    for submodule in _SUBMODULES:
        sys.modules[f"{package}.{submodule}"] = getattr(kvferry.nixl, submodule)
    sys.modules[package] = kvferry.nixl


def alias(package: str) -> None:
    """For compat/nixl."""
    replace(package)
    _mention_real_nixl()


def real_nixl(package: str = "nixl*") -> Path | None:
    """The extension in NVIDIA's package, found without importing it."""
    found = (file for entry in sys.path for file in Path(entry).glob(f"{package}/_bindings*.so"))
    return next(found, None)


def load_cpp_library(client: str) -> None:
    """For a client that links NVIDIA's libnixl.so, and counts on `import nixl` to load it."""
    cuda = getattr(sys.modules.get("torch.version"), "cuda", None) or ""
    if extension := real_nixl(f"nixl_cu{cuda.partition('.')[0]}") or real_nixl():
        ctypes.CDLL(str(extension))
        logger.warning("%s links NIXL's C++ library, so its own transfers stay on NIXL.", client)


@functools.cache
def _mention_real_nixl() -> None:
    if extension := real_nixl():
        logger.warning(
            "kvferry %s is in use instead of the NIXL in %s. Set KVFERRY_REPLACE_NIXL=1 to end "
            "this message, or run 'pip install --force-reinstall nixl' to go back to NIXL.",
            _core.VERSION,
            extension.parent,
        )
