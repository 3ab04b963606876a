"""Reads libraries, and the terms that they come under, out of a conda environment."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Package:
    name: str
    licence: str
    unpacked: Path

    def copy_terms(self, folder: Path) -> None:
        """Copies the licences, and the recipe, which names the exact source."""
        info = self.unpacked / "info"
        if not (info / "licenses").is_dir():
            raise SystemExit(f"{info} has no licences; `make clean` and build again to fetch them")
        shutil.copytree(info / "licenses", folder)
        recipe = info / "recipe/meta.yaml"
        if not recipe.exists():
            recipe = info / "recipe/recipe.yaml"
        shutil.copyfile(recipe, folder / "conda-forge-recipe.yaml")


class Prefix:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._owners: dict[Path, Package] = {}
        for path in self.root.glob("conda-meta/*.json"):
            record = json.loads(path.read_text())
            package = Package(
                name=record["name"],
                licence=record["license"],
                unpacked=Path(record["extracted_package_dir"]),
            )
            self._owners |= {self.root / file: package for file in record["files"]}

    def owner(self, file: Path) -> Package:
        return self._owners[file]

    def find(self, soname: str) -> Path | None:
        candidates = (self.root / folder / soname for folder in ("lib", "lib/ucx"))
        return next((path.resolve() for path in candidates if path.exists()), None)

    def verbs_providers(self) -> list[Path]:
        """The libraries that rdma-core's driver configuration names."""
        providers = []
        for configuration in sorted(self.root.glob("etc/libibverbs.d/*.driver")):
            for driver in re.findall(r"^driver (\w+)", configuration.read_text(), re.MULTILINE):
                (library,) = self.root.glob(f"lib/libibverbs/lib{driver}-rdmav*.so")
                providers.append(library.resolve())
        if not providers:
            raise SystemExit(f"{self.root} has no verbs providers")
        return providers

    def forget(self, library: Path) -> None:
        """Rewrites the paths into this environment that conda compiled into a copied library.

        A user's machine lacks the environment, or worse, has someone else's files there.
        """
        root = bytes(self.root)

        def relocate(match: re.Match[bytes]) -> bytes:
            rest = match[1]
            path = rest if rest.startswith(b"/etc/") else b"/dev/null"
            return path.ljust(len(match[0]), b"\0")

        library.write_bytes(re.sub(re.escape(root) + rb"([^\0]*)", relocate, library.read_bytes()))
