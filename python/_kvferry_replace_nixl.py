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


class Importer:
    @classmethod
    def find_spec(
        cls, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name not in _PACKAGES or not _is_wanted():
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, cls, origin=__file__, is_package=True)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: "ModuleSpec") -> None:
        return None

    @staticmethod
    def exec_module(module: "ModuleType") -> None:
        from kvferry.nixl._alias import replace

        replace(module.__name__)


sys.meta_path.insert(0, Importer)
