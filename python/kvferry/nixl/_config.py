"""An agent's settings."""

from collections.abc import Sequence
from enum import Enum

DEFAULT_COMM_PORT = 8888
DEFAULT_BACKENDS = ("UCX",)


class nixl_thread_sync_t(Enum):
    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = NIXL_THREAD_SYNC_NONE


class nixl_agent_config:
    """An agent always has progress threads and is always thread-safe, so it meets every value of
    `enable_prog_thread` and `sync_mode`."""

    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Sequence[str] = DEFAULT_BACKENDS,
        sync_mode: nixl_thread_sync_t | None = None,
    ) -> None:
        if sync_mode is not None and not isinstance(sync_mode, nixl_thread_sync_t):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t or None, not {sync_mode!r}")
        if isinstance(backends, str):
            raise TypeError(f"backends must be a list of names, such as [{backends!r}]")
        self.enable_pthread = enable_prog_thread
        self.enable_listen = enable_listen_thread
        self.port = listen_port
        self.capture_telemetry = capture_telemetry
        self.num_threads = num_threads
        self.backends = list(backends)
        self.sync_mode = sync_mode
