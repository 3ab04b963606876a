"""Received notifications, grouped by sender as NIXL returns them."""

import threading
from collections.abc import Sequence

from kvferry import _core


class Inbox:
    def __init__(self, core: _core.Agent) -> None:
        self._core = core
        self._passed_over: list[tuple[str, bytes, str]] = []  # They came by other backends.
        self._lock = threading.Lock()

    def take(self, backends: Sequence[str], taken: dict[str, list[bytes]]) -> None:
        """Adds everything that came by one of `backends`, or by any if there are none."""
        with self._lock:
            arrived = self._core.drain()
            if self._passed_over:
                arrived, self._passed_over = [*self._passed_over, *arrived], []
            for sender, message, backend in arrived:
                if backends and backend not in backends:
                    self._passed_over.append((sender, message, backend))
                else:
                    taken.setdefault(sender, []).append(message)
