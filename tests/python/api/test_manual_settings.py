"""The manual's tables of settings and options agree with the library's."""

import ctypes
import re
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path

import pytest

import kvferry

DOCS = Path(__file__).parents[3] / "docs"
LIBRARY = ctypes.CDLL(str(Path(kvferry._core.__file__).with_name("libkvferry.so.0")))

# The pages and headings under which each backend's options stand. None is the whole page.
WORKERS = ("backends.md", "Workers")
OPTION_TABLES = {
    "TCP": [WORKERS, ("backends.md", "TCP")],
    "UCX": [WORKERS, ("backends.md", "UCX")],
    "SPRAY": [WORKERS, ("spray.md", None)],
    "LIBFABRIC": [WORKERS, ("libfabric.md", "Options")],
    "POSIX": [("storage.md", "POSIX")],
    "GDS": [("storage.md", "GDS and GDS_MT")],
    "GDS_MT": [("storage.md", "GDS and GDS_MT")],
    "OBJ": [("storage.md", "OBJ")],
}
SPELLINGS = {"true": "yes", "false": "no", "8 mib": str(8 << 20), "16 mib": str(16 << 20)}


class OptionInfo(ctypes.Structure):
    _fields_ = [
        ("size", ctypes.c_uint32),
        *((name, ctypes.c_char_p) for name in ("name", "default", "accepts", "help")),
    ]


def library_settings():
    found = {}
    info = OptionInfo(size=ctypes.sizeof(OptionInfo))
    while LIBRARY.kvf_setting_describe(ctypes.c_size_t(len(found)), ctypes.byref(info)) == 0:
        found[info.name.decode()] = info.default.decode()
    return found


def table_rows(page, heading=None):
    """Yields the first column's title, a name in that column, and its default as written."""
    text = (DOCS / page).read_text()
    if heading:
        text = re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", text, re.MULTILINE | re.DOTALL)[1]
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        head, _, *rows = ([cell.strip() for cell in r.split("|")[1:-1]] for r in table.splitlines())
        if head[1] not in ("Default", "Else"):
            continue
        for first, default, *_ in rows:
            names = re.findall(r"`([^`]+)`", first)
            defaults = default.split(", ")
            if len(defaults) != len(names):
                defaults = [default] * len(names)
            for name, one in zip(names, defaults, strict=True):
                yield head[0], name, one


def plain(default):
    text = default.strip("`").lower()
    return SPELLINGS.get(text, text)


def wrong_defaults(documented, declared):
    """Prose is not compared, nor is an empty or zero default, which the library works out."""
    return {
        name: (default, documented[name])
        for name, default in declared.items()
        if plain(default) not in ("", "0")
        and not any(" " in plain(one) for one in documented[name])
        and {plain(default)} != set(map(plain, documented[name]))
    }


def test_the_tables_of_settings():
    declared = library_settings()
    documented = defaultdict(list)
    for page in DOCS.glob("*.md"):
        for title, name, default in table_rows(page.name):
            prefix = re.fullmatch(r"`(\w+_)`…", title)
            is_ours = name.startswith(("KVFERRY_", "NIXL_")) and page.name != "development.md"
            if prefix or is_ours or page.name == "settings.md":
                documented[prefix[1] + name if prefix else name] += [default] if default else []
    patterns = {name for name in documented if "*" in name or "<" in name}
    assert set(documented) - patterns == set(declared)
    assert not wrong_defaults(documented, declared)

    overview = [name for _, name, _ in table_rows("settings.md")]
    assert not [name for name in declared if not any(fnmatch(name, one) for one in overview)]


@pytest.mark.parametrize("name", OPTION_TABLES)
def test_the_tables_of_options(name):
    backends = {one.name: one for one in kvferry.backends() if not one.unavailable}
    if name not in backends:
        pytest.skip(f"this build has no {name}")
    declared = {option.name: option.default for option in backends[name].options}
    documented = defaultdict(list)
    for page, heading in OPTION_TABLES[name]:
        for title, option, default in table_rows(page, heading):
            if title == "Option":
                documented[option] += [default] if default else []
    sharing = [
        one for key, one in backends.items() if OPTION_TABLES.get(key) == OPTION_TABLES[name]
    ]
    assert set(documented) == {option.name for one in sharing for option in one.options}
    stated = {option: default for option, default in declared.items() if documented[option]}
    assert not wrong_defaults(documented, stated)


def test_every_backend_has_a_table_of_options():
    assert {backend.name for backend in kvferry.backends()} <= set(OPTION_TABLES)
