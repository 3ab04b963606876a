"""Reads and edits the dynamic section of shared libraries."""

import subprocess
from pathlib import Path

from elftools.elf.elffile import ELFFile


def patch(library: Path, *arguments: str | Path) -> str:
    command = ["patchelf", *arguments, library]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def needed(library: Path) -> list[str]:
    return patch(library, "--print-needed").split()


def soname(library: Path) -> str:
    return patch(library, "--print-soname").strip() or library.name


def exported_symbols(library: Path) -> set[str]:
    with library.open("rb") as file:
        return {
            symbol.name
            for table in ELFFile(file).iter_sections("SHT_DYNSYM")
            for symbol in table.iter_symbols()
            # An absolute symbol is the name of a symbol version.
            if symbol["st_shndx"] not in ("SHN_UNDEF", "SHN_ABS")
            and symbol["st_info"]["type"] not in ("STT_NOTYPE", "STT_SECTION")
        }
