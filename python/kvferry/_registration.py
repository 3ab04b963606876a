"""Registered memory."""

import threading
from collections.abc import Sequence
from typing import Self

from kvferry import _core
from kvferry._errors import InvalidError
from kvferry._gpu_buffers import GpuBuffer, RegisteredGpuBuffers
from kvferry._memory import Row, memory_of
from kvferry._pins import pin


class Registration:
    """Made by `Agent.register()`. Dropping it leaves the memory registered."""

    def __init__(
        self,
        core: _core.Agent,
        buffers: Sequence[object],
        read_only: bool = False,
        gpu_buffers: RegisteredGpuBuffers | None = None,
    ) -> None:
        self._core = core
        self._rows_by_type: dict[int, list[Row]] = {}
        # This token tells the extension whether the rows are still registered. Our record could
        # be left wrong by Ctrl-C.
        self._token = object()
        self._lock = threading.RLock()
        owners_by_type: dict[int, list[object]] = {}
        for position, buffer in enumerate(buffers):
            memory = memory_of(buffer)
            if memory.read_only and not read_only:
                raise InvalidError(
                    f"buffer {position} is read-only, and peers may write to registered memory; "
                    "register it with read_only=True"
                )
            if memory.length:
                self._rows_by_type.setdefault(memory.mem_type, []).append(memory.row)
                owner = pin(buffer, memory.row)
                if gpu_buffers and memory.mem_type == _core.VRAM:
                    owner.append(on_gpu := GpuBuffer(buffer, memory.row))
                    gpu_buffers.add(on_gpu)
                owners_by_type.setdefault(memory.mem_type, []).append(owner)
        try:
            for mem_type, rows in sorted(self._rows_by_type.items()):
                owners = tuple(owners_by_type[mem_type])
                core.register(mem_type, _packed(rows), None, (), read_only, owners, self._token)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Deregisters. Afterwards neither a peer nor a request of ours touches the memory.

        After BusyError the buffers stay registered and alive, and it can be called again.
        """
        with self._lock:
            # GPU memory goes first, so that if it is busy everything stays registered.
            for mem_type in (_core.VRAM, _core.DRAM):
                if (rows := self._rows_by_type.get(mem_type)) and not self._core.closed:
                    self._core.deregister(mem_type, _packed(rows), self._token)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def select(only: Sequence[Registration]) -> tuple[int, bytearray | None]:
    """The memory type and the rows of partial metadata. Without registrations, None: all memory."""
    rows_by_type: dict[int, list[Row]] = {}
    for registration in only:
        if not isinstance(registration, Registration):
            raise TypeError(f"expected a Registration, not {type(registration).__name__}")
        for mem_type, rows in registration._rows_by_type.items():
            rows_by_type.setdefault(mem_type, []).extend(rows)
    if len(rows_by_type) > 1:
        raise InvalidError(
            "partial metadata cannot mix host and GPU memory; register and list them apart"
        )
    mem_type, rows = next(iter(rows_by_type.items()), (_core.DRAM, []))
    return mem_type, _packed(rows) if only else None


def _packed(rows: list[Row]) -> bytearray:
    return _core.pack_rows(rows, 3, 3)
