"""Turns a plain wheel into the release wheel, which carries its UCX, rdma-core and aws-c-auth.

Usage: bundle.py PLAIN_WHEEL CONDA_PREFIX OUTPUT_FOLDER

auditwheel cannot do this alone. It misses what is loaded by dlopen, and it renames only files,
so the symbols of another UCX or libibverbs that was loaded globally would take the place of ours.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZipFile

import elf
from conda_prefix import Package, Prefix

UCX_MODULES = [
    "ucm_cuda",
    "uct_cma",
    "uct_cuda",
    "uct_ib",
    "uct_ib_efa",
    "uct_ib_mlx5",
    "uct_ib_mlx5_gda",
    "uct_rdmacm",
]
STORAGE_PLUGINS = ["posix", "gds", "gds_mt", "obj"]
# Left to the host, and needed only by parts that are loaded on demand. CUDA must match its driver,
# and libcurl brings the host's certificates and security updates.
HOST_LIBRARIES = ["libcuda.so.*", "libcudart.so.*", "libnvidia-ml.so.*", "libcurl.so.*"]
# The plain backend uses whichever UCX the user chooses.
CHOSEN_UCX = "libuc[pst].so.0"
# UCX looks the first up by name.
KEPT_SYMBOLS = {"ucs_module_global_init", "_init", "_fini"}


def private_name(soname: str) -> str:
    """UCX looks for modules that end as its own file does, from the first dot."""
    return soname.replace(".", ".kvferry.", 1)


def with_dependencies(roots: list[Path], prefix: Prefix) -> set[Path]:
    found: set[Path] = set()
    waiting = list(roots)
    while waiting:
        if (library := waiting.pop()) not in found:
            found.add(library)
            waiting += filter(None, map(prefix.find, elf.needed(library)))
    return found


class Bundle:
    """Private copies of a prefix's libraries, which share no name or symbol with the originals."""

    def __init__(self, originals: set[Path], prefix: Prefix, root: Path, work: Path) -> None:
        self.copies: dict[str, Path] = {}
        for original in sorted(originals):
            soname = elf.soname(original)
            folder = root / ("lib/ucx" if original.parent.name == "ucx" else "lib")
            folder.mkdir(parents=True, exist_ok=True)
            copy = self.copies[soname] = folder / private_name(soname)
            subprocess.run(["strip", "--strip-debug", "-o", copy, original], check=True)
            prefix.forget(copy)

        symbols = set().union(*map(elf.exported_symbols, originals)) - KEPT_SYMBOLS
        self._renames = work / "symbols"
        self._renames.write_text("".join(f"{name} kvferry_{name}\n" for name in sorted(symbols)))
        for copy in self.copies.values():
            elf.patch(copy, "--set-soname", copy.name)
            self.bind(copy)

    def bind(self, library: Path) -> None:
        """Makes a library use the copies in place of the originals."""
        folders = {library.parent}
        for name in elf.needed(library):
            if copy := self.copies.get(name):
                elf.patch(library, "--replace-needed", name, copy.name)
                folders.add(copy.parent)
        elf.patch(library, "--rename-dynamic-symbols", self._renames)
        relative = sorted(os.path.relpath(folder, library.parent) for folder in folders)
        elf.patch(library, "--set-rpath", ":".join(f"$ORIGIN/{path}" for path in relative))


def add_libraries(tree: Path, prefix: Prefix, work: Path) -> set[Package]:
    package, root = tree / "kvferry", tree / "kvferry.libs"
    # The plain backend stays for KVFERRY_UCX; src/backends/ucx/loader.c chooses between the two.
    plain, bundled = package / "libkvferry_ucx.so", package / "libkvferry_ucx_bundled.so"
    elf.patch(plain, "--set-rpath", "$ORIGIN")
    shutil.copy(plain, bundled)
    elf.patch(bundled, "--set-soname", bundled.name)
    ours = [bundled, package / "libkvferry_etcd.so", package / "libkvferry_bench_json.so"]
    ours += [package / f"libkvferry_plugin_{name}.so" for name in STORAGE_PLUGINS]
    # Only this program loads the bundled s2n and libcrypto, so they never meet the application's.
    ours.append(package / "kvferry-aws-credentials")

    modules = [(prefix.root / f"lib/ucx/lib{name}.so").resolve(strict=True) for name in UCX_MODULES]
    providers = prefix.verbs_providers()
    originals = with_dependencies(ours + modules + providers, prefix) - set(ours)
    bundle = Bundle(originals, prefix, root, work)
    for library in ours:
        bundle.bind(library)

    # libibverbs reads its driver configuration from one fixed path, and only for a NIC that no
    # provider has claimed. Providers register when they are loaded, so the verbs module loads them.
    verbs = bundle.copies["libuct_ib.so.0"]
    for provider in providers:
        elf.patch(verbs, "--add-needed", private_name(elf.soname(provider)))

    # UCX finds its tuning for each processor relative to its library.
    shutil.copytree(prefix.root / "etc/ucx", root / "etc/ucx")
    inlined = prefix.root / "include/xxhash.h"
    return {prefix.owner(original) for original in (*originals, inlined)}


def amend_metadata(tree: Path, packages: set[Package]) -> None:
    (info,) = tree.glob("*.dist-info")
    licences = info / "licenses"
    for package in packages:
        package.copy_terms(licences / package.name)

    head, separator, description = (info / "METADATA").read_text().partition("\n\n")
    lines = []
    for line in head.splitlines():
        if line.startswith("License-Expression:"):
            lines.append(" AND ".join([line, *sorted({package.licence for package in packages})]))
        elif not line.startswith(("Requires-Dist: libucx", "License-File:")):
            lines.append(line)
    files = sorted(path for path in licences.rglob("*") if path.is_file())
    lines += [f"License-File: {file.relative_to(licences)}" for file in files]
    (info / "METADATA").write_text("\n".join(lines) + (separator or "\n") + description)


def run_module(*arguments: str | Path) -> None:
    result = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"{arguments[0]} failed:\n{result.stdout}{result.stderr}")


def libraries_in(wheel: Path) -> set[str]:
    with ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".so" in name}


def audit(wheel: Path, folder: Path) -> Path:
    """Gives the wheel the oldest manylinux tag that its symbols allow."""
    exclusions = [f"--exclude={pattern}" for pattern in [*HOST_LIBRARIES, CHOSEN_UCX]]
    run_module("auditwheel", "repair", *exclusions, "--wheel-dir", folder, wheel)
    (tagged,) = folder.iterdir()
    if strays := libraries_in(tagged) - libraries_in(wheel):
        raise SystemExit(f"these came from this machine, without a licence: {sorted(strays)}")
    return tagged


def main(plain: Path, conda_prefix: Path, output: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        run_module("wheel", "unpack", "--dest", work, plain)
        (tree,) = work.iterdir()
        amend_metadata(tree, add_libraries(tree, Prefix(conda_prefix), work))
        run_module("wheel", "pack", "--dest-dir", work, tree)
        tagged = audit(work / plain.name, work / "tagged")
        output.mkdir(parents=True, exist_ok=True)
        print(shutil.move(tagged, output / tagged.name))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        raise SystemExit(__doc__)
    main(*map(Path, sys.argv[1:]))
