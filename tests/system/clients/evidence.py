"""Shows which library carried a client's bytes, without touching the client."""

import struct
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

TIMEOUT_S = 120

_SHARED_OBJECTS = {"kvferry": "/site-packages/kvferry/", "nixl": "/libnixl.so"}
_RING_HEADER = struct.Struct("<Q32x")
_RING_EVENT = struct.Struct("<I4xQ")
_EVENT_NAMES = {0: "written", 1: "read"}


def eventually(condition, what, timeout_s=TIMEOUT_S):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up after {timeout_s} s of waiting for {what}")
        time.sleep(0.02)
    return result


def libraries_in(*pids):
    """The transfer libraries whose machine code these processes have loaded."""
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    return {name for name, path in _SHARED_OBJECTS.items() if path in maps}


class Counters:
    """The bytes that agents moved, from the telemetry files that both libraries write."""

    def __init__(self, directory, library):
        self._directory = directory
        self.library = library
        self.environment = {
            "NIXL_TELEMETRY_ENABLE": "y",
            "NIXL_TELEMETRY_DIR": str(directory),
            # Large enough never to wrap.
            "NIXL_TELEMETRY_BUFFER_SIZE": "65536",
        }

    @contextmanager
    def expect(self, *pids, read=0, written=0):
        """Checks that the library under test, and no other, moves exactly this much."""
        before = self._totals()

        def moved():
            total = Counter()
            for (_, direction), count in (self._totals() - before).items():
                total[direction] += count
            return total

        yield
        for pid in pids:
            assert libraries_in(pid) == {self.library}
        expected = Counter(read=read, written=written)
        eventually(lambda: moved().total() >= expected.total(), f"telemetry of {expected}")
        assert moved() == expected

    def _totals(self):
        totals = Counter()
        for path in self._directory.iterdir():
            ring = path.read_bytes()
            (count,) = _RING_HEADER.unpack_from(ring)
            events = ring[_RING_HEADER.size :][: count * _RING_EVENT.size]
            for kind, value in _RING_EVENT.iter_unpack(events):
                if kind in _EVENT_NAMES:
                    totals[path.name, _EVENT_NAMES[kind]] += value
        return totals
