"""Files and objects, as the remote side of an agent's requests to itself."""

import itertools
import operator
import os
import threading
from dataclasses import dataclass
from typing import Literal, Protocol, Self, TypeAlias

from kvferry import _core
from kvferry._blocks import MEMORY_TYPES, Blocks
from kvferry._errors import InvalidError


class HasFileno(Protocol):
    def fileno(self) -> int: ...


Name: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
FileMode: TypeAlias = Literal["read", "write", "create"]
StorageType: TypeAlias = Literal["FILE", "OBJ"]

_ACCESS = {"read": b"ro", "write": b"rw", "create": b"rw,create"}
# Ids start above every file descriptor, since an open file's id is its descriptor.
_ids = itertools.count(1 << 32)


@dataclass(frozen=True)
class StoredInfo:
    nbytes: int
    modified: int
    """Seconds since 1970."""


class Stored:
    """Made by `Agent.register_file()` and `register_object()`. Dropping it leaves it registered."""

    def __init__(self, core: _core.Agent, mem_type: StorageType, id: int, name: bytes) -> None:
        self._core, self._mem_type, self._id = core, mem_type, id
        self._rows = _core.pack_rows([(0, 0, id)], 3, 3)
        self._lock = threading.Lock()
        core.register(MEMORY_TYPES[mem_type], self._rows, None, (name,))
        self._is_registered = True

    @property
    def id(self) -> int:
        """The `device` of its blocks, for Blocks that span several files or objects."""
        return self._id

    def blocks(self, block_bytes: int, count: int = 1, *, offset: int = 0) -> Blocks:
        """`count` blocks that follow each other from `offset`."""
        return Blocks([(offset, block_bytes, self._id, block_bytes, count)], self._mem_type)

    def close(self) -> None:
        """Deregisters, and closes a file that was named by its path. It may raise BusyError."""
        with self._lock:
            if self._is_registered and not self._core.closed:
                self._core.deregister(MEMORY_TYPES[self._mem_type], self._rows)
            self._is_registered = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def stored_file(
    core: _core.Agent, file: Name | int | HasFileno, mode: FileMode | None, direct: bool, sync: bool
) -> Stored:
    if isinstance(file, str | bytes | os.PathLike):
        if (access := _ACCESS.get(mode or "read")) is None:
            raise InvalidError(f"mode must be 'read', 'write' or 'create', not {mode!r}")
        flags = access + b",direct" * direct + b",sync" * sync
        return Stored(core, "FILE", next(_ids), flags + b":" + os.fsencode(file))
    if mode or direct or sync:
        raise InvalidError("mode, direct and sync are for a path; an open file has its own flags")
    descriptor = file.fileno() if hasattr(file, "fileno") else operator.index(file)
    if descriptor < 0:
        raise InvalidError(f"{descriptor} is no file descriptor")
    return Stored(core, "FILE", descriptor, b"")


def stored_object(core: _core.Agent, key: str | bytes) -> Stored:
    if not key:
        raise InvalidError("an object's key cannot be empty")
    return Stored(core, "OBJ", next(_ids), _key_bytes(key))


def query(
    core: _core.Agent, mem_type: StorageType, names: tuple[Name, ...]
) -> list[StoredInfo | None]:
    if mem_type not in ("FILE", "OBJ"):
        raise InvalidError(f"mem_type must be 'FILE' or 'OBJ', not {mem_type!r}")
    # With the prefix, a path that itself begins like one is still taken as it is.
    encoded = tuple(
        b"ro:" + os.fsencode(name) if mem_type == "FILE" else _key_bytes(os.fspath(name))
        for name in names
    )
    answers = core.query(MEMORY_TYPES[mem_type], encoded, None)
    return [answer and StoredInfo(*answer[:2]) for answer in answers]


def _key_bytes(key: str | bytes) -> bytes:
    if not isinstance(key, str | bytes):
        raise TypeError(f"a key must be str or bytes, not {type(key).__name__}")
    return key.encode(errors="surrogateescape") if isinstance(key, str) else key
