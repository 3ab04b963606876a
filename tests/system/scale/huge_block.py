"""One descriptor of over 4 GiB, in little memory: only its two ends have pages of their own."""

import ctypes
import mmap
import os

import numpy as np

import kvferry
from benchmarks.scale.hosts import expect_equal, finish, open_agent

END_WORDS = 1 << 18
TILE_BYTES = 2 << 20
TILES = 2048  # 4 GiB, so an offset cut to 32 bits takes the last end to the first
MAP_FIXED = 0x10


def huge_words():
    """Between its ends, one tile repeats."""
    words = np.frombuffer(mmap.mmap(-1, TILES * TILE_BYTES + 8 * END_WORDS), np.uint64)
    place = ctypes.CDLL(None).mmap
    place.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    place.restype = ctypes.c_void_p
    tile = os.memfd_create("tile")
    os.ftruncate(tile, TILE_BYTES)
    access, flags = (
        mmap.PROT_READ | mmap.PROT_WRITE,
        mmap.MAP_SHARED | MAP_FIXED | mmap.MAP_POPULATE,
    )
    for i in range(1, TILES):
        address = words.ctypes.data + i * TILE_BYTES
        assert place(address, TILE_BYTES, access, flags, tile, 0) == address
    return words


def move(route, operation):
    """Returns the request's bytes and descriptors."""
    first, last = np.arange(2 * END_WORDS, dtype=np.uint64).reshape(2, -1) + 1
    destination = huge_words()
    destination[END_WORDS : 2 * END_WORDS] = 1
    with open_agent("near", route) as near, open_agent("far", route) as far:
        if route == "posix":
            file = os.memfd_create("sparse")
            os.pwrite(file, first, 0)
            os.pwrite(file, last, destination.nbytes - last.nbytes)
            ours, peer = destination, near.name
            theirs = near.register_file(file).blocks(destination.nbytes)
        else:
            source = huge_words()
            source[:END_WORDS], source[-END_WORDS:] = first, last
            ours, other = (source, destination) if operation == "write" else (destination, source)
            far.register(other)
            peer, theirs = near.add_peer(far.metadata()), kvferry.Blocks.of(other)
        near.register(ours)
        request = getattr(near, operation)(ours, peer, theirs)
        finish(request, route)
        expect_equal(destination[:END_WORDS], first)
        expect_equal(destination[END_WORDS : 2 * END_WORDS], 0)
        expect_equal(destination[-END_WORDS:], last)
        return request.report().nbytes, request.report().descriptors
