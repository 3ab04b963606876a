"""Raw host memory, as NIXL's examples and tests use it."""

import ctypes

from kvferry._allocation import allocate

__all__ = ["ba_buf", "free_passthru", "malloc_passthru", "verify_transfer"]

_libc = ctypes.CDLL(None)
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]

_allocations: dict[int, memoryview] = {}


def malloc_passthru(size: int) -> int:
    memory = allocate(max(_checked(size), 1))
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _allocations[address] = memory
    return address


def free_passthru(addr: int) -> None:
    if addr and _allocations.pop(int(addr), None) is None:
        raise ValueError(f"{addr:#x} is not from malloc_passthru, or is free already")


def ba_buf(addr: int, size: int) -> None:
    ctypes.memset(int(addr), 0xBA, _checked(size))


def verify_transfer(addr1: int, addr2: int, size: int) -> None:
    if _libc.memcmp(int(addr1), int(addr2), _checked(size)) != 0:
        raise AssertionError(f"the {size} bytes at {addr1:#x} and at {addr2:#x} differ")


def _checked(size: int) -> int:
    # ctypes would wrap a value that is out of range.
    if not 0 <= size < 1 << 63:
        raise ValueError(f"{size} is not a size")
    return size
