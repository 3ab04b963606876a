"""Raw host memory, as NIXL's examples and tests use it."""

import ctypes

__all__ = ["ba_buf", "free_passthru", "malloc_passthru", "verify_transfer"]

_ALIGNMENT = 4096

_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]
_libc.free.restype = None


def malloc_passthru(size: int) -> int:
    address = ctypes.c_void_p()
    if _libc.posix_memalign(ctypes.byref(address), _ALIGNMENT, _checked(size)) != 0:
        raise MemoryError(f"cannot allocate {size} bytes")
    return address.value or 0


def free_passthru(addr: int) -> None:
    _libc.free(int(addr))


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
