"""Lists the backends of this installation, and locates the headers for building another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from kvferry import _core

Item = TypeVar("Item")


@dataclass(frozen=True)
class BackendOption:
    name: str
    default: str
    accepts: str
    help: str


@dataclass(frozen=True)
class Backend:
    name: str
    summary: str
    version: str
    unavailable: str | None
    """Why the backend cannot be used here, or None if it can."""
    options: tuple[BackendOption, ...]


def until_none(item_at: Callable[[int], Item | None]) -> Iterator[Item]:
    """Walks one of the library's listings, which count from zero."""
    index = 0
    while (item := item_at(index)) is not None:
        yield item
        index += 1


def options_of(backend: str) -> tuple[BackendOption, ...]:
    rows = until_none(partial(_core.backend_option, backend))
    return tuple(BackendOption(*row) for row in rows)


def backends() -> list[Backend]:
    """Every backend that kvferry knows, those that cannot be used here included."""
    return [
        Backend(name, summary, version, unavailable, options_of(name))
        for name, summary, version, unavailable, *_ in until_none(_core.backend_describe)
    ]


def get_include() -> str:
    """The folder for a C compiler's `-I`. `libkvferry.so.0` lies in its parent."""
    return str(Path(_core.__file__).with_name("include"))
