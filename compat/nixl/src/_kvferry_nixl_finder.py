"""Puts our nixl_cu12.py and nixl_cu13.py ahead of NIXL's packages of those names.

pip leaves those packages behind when it replaces `nixl`. Python would prefer them, and one
process could then use both libraries. kvferry_nixl.pth runs this at start-up, so it imports little.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in ("nixl_cu12", "nixl_cu13"):
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, os.path.join(os.path.dirname(__file__), f"{name}.py"))


sys.meta_path.insert(0, Finder)
