"""Received notifications, grouped by sender as NIXL returns them."""

import threading
from collections.abc import Sequence

from kvferry import _core


class Inbox:
    def __init__(self, core: _core.Agent) -> None:
        self._core = core
        # Those that came by other backends than a call asked for, by backend.
        self._passed_over: dict[str, list[tuple[str, bytes]]] = {}
        self._lock = threading.Lock()

    def take(self, backends: Sequence[str], taken: dict[str, list[bytes]]) -> None:
        """Adds everything that came by one of `backends`, or by any if there are none."""
        with self._lock:
            if self._passed_over:
                for backend in backends or list(self._passed_over):
                    for sender, message in self._passed_over.pop(backend, ()):
                        taken.setdefault(sender, []).append(message)
            for sender, message, backend in self._core.drain():
                if backends and backend not in backends:
                    self._passed_over.setdefault(backend, []).append((sender, message))
                else:
                    taken.setdefault(sender, []).append(message)
