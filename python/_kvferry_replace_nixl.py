"""Makes `import nixl` load kvferry where KVFERRY_REPLACE_NIXL says so.

It owns none of NIXL's files, so installing or pinning NIXL cannot undo it. Its .pth file runs it
in every Python that starts with the variable set, so it imports little.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_PACKAGES = ("nixl", "nixl_cu12", "nixl_cu13", "nixl_rocm")


def _is_wanted() -> bool:
    value = os.environ.get("KVFERRY_REPLACE_NIXL", "")
    word = value.strip().lower()
    if word in ("y", "yes", "on", "1", "true", "enable"):
        return True
    if word in ("", "n", "no", "off", "0", "false", "disable"):
        return False
    # Clients take an ImportError for a missing NIXL, and hide its text.
    raise ValueError(f"KVFERRY_REPLACE_NIXL is {value!r}, but takes a boolean, such as 1 or 0")


def _replace(package: str) -> None:
    from kvferry.nixl._alias import replace

    replace(package)


def _load_c_wrapper() -> None:
    import ctypes

    ctypes.CDLL(os.path.join(os.path.dirname(__file__), "kvferry/capi/libnixl_capi.so"))


def _load_cpp_library() -> None:
    from kvferry.nixl._alias import load_cpp_library

    load_cpp_library("kvbm")


# Rust extensions that find NIXL by a library's name, which the loader takes from those loaded.
_BEFORE_IMPORT = {"dynamo._core": _load_c_wrapper, "kvbm._core": _load_cpp_library}


class Importer:
    @classmethod
    def find_spec(
        cls, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name in _BEFORE_IMPORT and _is_wanted():
            _BEFORE_IMPORT[name]()
        if name not in _PACKAGES or not _is_wanted():
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, cls, origin=__file__, is_package=True)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: "ModuleSpec") -> None:
        # Once the package is in sys.modules, other threads do not wait for its submodules.
        _replace(spec.name)

    @staticmethod
    def exec_module(module: "ModuleType") -> None:
        _replace(module.__name__)


sys.meta_path.insert(0, Importer)
