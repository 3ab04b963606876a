"""What a compiled program relies on, read from the headers' debug information and the library."""

import re
import subprocess
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

# The library makes these, and says that it may add fields. Others grow if they begin with `size`.
MADE_BY_THE_LIBRARY = {"kvf_notification", "kvf_memory", "kvf_direct_batch"}
NUMERIC_MACRO = re.compile(r"^#define (KVF_\w+) [(\d]", re.MULTILINE)
FUNCTION = re.compile(r"^KVF_API [^(;]*?(kvf_\w+)\(", re.MULTILINE)


def describe(headers, library):
    return {"symbols": symbols_of(library), **declarations_of(sorted(headers.glob("*.h")))}


def symbols_of(library):
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    return dict(re.findall(r" T (\w+)@@(\S+)", listing))


def declarations_of(headers):
    text = "".join(header.read_text() for header in headers)
    lines = [f'#include "{header}"' for header in headers]
    lines += [f"__typeof__({name}) *function_{name};" for name in FUNCTION.findall(text)]
    lines += [f"enum {{ macro_{name} = {name} }};" for name in NUMERIC_MACRO.findall(text)]
    flags = ["-g", "-fno-eliminate-unused-debug-types", f"-I{headers[0].parents[1]}"]
    found = {"functions": {}, "constants": {}, "fields": {}, "sizes": {}}
    with tempfile.NamedTemporaryFile(suffix=".o") as compiled:
        command = ["gcc", *flags, "-c", "-x", "c", "-o", compiled.name, "-"]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)
        with Path(compiled.name).open("rb") as file:
            for entry in next(ELFFile(file).get_dwarf_info().iter_CUs()).iter_DIEs():
                take_entry(entry, found)
    return found


def take_entry(entry, found):
    name = name_of(entry)
    if entry.tag == "DW_TAG_variable" and name.startswith("function_"):
        found["functions"][name.removeprefix("function_")] = spell(type_of(type_of(entry)))
    elif entry.tag == "DW_TAG_enumerator" and "KVF_" in name:
        found["constants"][name.removeprefix("macro_")] = value_of(entry, "const_value")
    elif entry.tag == "DW_TAG_structure_type" and name.startswith("kvf_") and entry.has_children:
        found["sizes"][name] = value_of(entry, "byte_size")
        for field in entry.iter_children():
            place = [value_of(field, "data_member_location"), spell(type_of(field))]
            found["fields"][f"{name}.{name_of(field)}"] = place


def value_of(entry, attribute):
    found = entry.attributes.get(f"DW_AT_{attribute}")
    return found and found.value


def name_of(entry):
    return (value_of(entry, "name") or b"").decode()


def type_of(entry):
    return entry.get_DIE_from_attribute("DW_AT_type") if value_of(entry, "type") else None


def spell(entry):
    """Reads from right to left, as in `char const*`."""
    if entry is None:
        return "void"
    inner = type_of(entry)
    match entry.tag:
        case "DW_TAG_pointer_type":
            return f"{spell(inner)}*"
        case "DW_TAG_const_type":
            return f"{spell(inner)} const"
        case "DW_TAG_array_type":
            return f"{spell(inner)}[{value_of(next(entry.iter_children()), 'upper_bound') + 1}]"
        case "DW_TAG_subroutine_type":
            parameters = [
                spell(type_of(child)) if child.tag == "DW_TAG_formal_parameter" else "..."
                for child in entry.iter_children()
            ]
            return f"{spell(inner)}({', '.join(parameters)})"
    return name_of(entry)


def breaks(old, new):
    """Yields what a program that was built against `old` could trip over."""
    for part in ("symbols", "functions", "constants", "fields"):
        for name, was in old[part].items():
            if new[part].get(name) != was:
                yield f"{name} was {was}, and is {new[part].get(name, 'gone')}"

    newest = max(new["symbols"].values(), key=lambda name: [*map(int, re.findall(r"\d+", name))])
    for name, version in new["symbols"].items():
        if name not in old["symbols"] and version != newest and version in old["symbols"].values():
            yield f"{name} was added to {version}, which is closed"

    for name, size in old["sizes"].items():
        may_grow = name in MADE_BY_THE_LIBRARY or old["fields"].get(f"{name}.size", [None])[0] == 0
        if new["sizes"].get(name, size) != size and not may_grow:
            yield f"struct {name} had {size} bytes, and has {new['sizes'][name]}"

    # An older caller's padding holds anything.
    for name, (offset, _) in new["fields"].items():
        struct = name.partition(".")[0]
        is_in_padding = name not in old["fields"] and offset < old["sizes"].get(struct, 0)
        if is_in_padding and struct not in MADE_BY_THE_LIBRARY:
            yield f"{name} lies within the {old['sizes'][struct]} bytes that older programs pass"
