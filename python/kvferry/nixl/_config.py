"""An agent's settings."""

from collections.abc import Sequence
from enum import Enum

from kvferry.nixl import _enums
from kvferry.nixl._enums import DEFAULT_COMM_PORT
from kvferry.nixl._lowlevel import nixlAgentConfig

DEFAULT_BACKENDS = ("UCX",)


class nixl_thread_sync_t(Enum):
    NIXL_THREAD_SYNC_NONE = _enums.nixl_thread_sync_t.NIXL_THREAD_SYNC_NONE
    NIXL_THREAD_SYNC_STRICT = _enums.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
    NIXL_THREAD_SYNC_RW = _enums.nixl_thread_sync_t.NIXL_THREAD_SYNC_RW
    NIXL_THREAD_SYNC_DEFAULT = _enums.nixl_thread_sync_t.NIXL_THREAD_SYNC_DEFAULT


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


def low_level_config(config: nixl_agent_config) -> nixlAgentConfig:
    usual = nixl_thread_sync_t.NIXL_THREAD_SYNC_NONE
    if config.enable_listen:
        usual = nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
    return nixlAgentConfig(
        useProgThread=config.enable_pthread,
        useListenThread=config.enable_listen,
        listenPort=config.port,
        syncMode=(config.sync_mode or usual).value,
        captureTelemetry=config.capture_telemetry,
    )
