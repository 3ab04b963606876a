"""The agent: a named endpoint with registered memory and peers."""

import math
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self, TypeAlias

from kvferry import _core
from kvferry._backends import until_none
from kvferry._blocks import Blocks, is_strided, one_block, plain_rows
from kvferry._errors import InvalidError, make_error
from kvferry._gpu_buffers import BuffersBehind, RegisteredGpuBuffers
from kvferry._prepared import PreparedList
from kvferry._registration import Registration, select
from kvferry._request import Priority, Request
from kvferry._storage import (
    FileMode,
    HasFileno,
    Name,
    StorageType,
    Stored,
    StoredInfo,
    query,
    stored_file,
    stored_object,
)
from kvferry._watcher import Watcher

BackendChoice: TypeAlias = Iterable[str] | Mapping[str, Mapping[str, str | int]]
Address: TypeAlias = tuple[str, int]

_STORE: Address = ("", 0)


@dataclass(frozen=True)
class Notification:
    sender: str
    message: bytes


@dataclass(frozen=True)
class Port:
    number: int
    protocol: str
    """Either "tcp" or "udp"."""
    address: str


class Agent:
    """Any thread may call any method. Peers are served in the background, with no call from us.

    `backends` holds names, or maps names to options; the default is UCX, where it is installed,
    and TCP. `stall_timeout` is the seconds for which a peer may make no progress before its
    requests fail: by default KVFERRY_STALL_TIMEOUT_MS or 30, and `math.inf` for no limit.

    `listen` is a port, or an address and a port, at which peers can `fetch()` and `publish()`.
    A port alone serves only this host, unless KVFERRY_SECRET or KVFERRY_LISTEN_ADDRESS is set.
    With an address and no secret, whoever reaches it can read and write the registered memory.
    `telemetry` turns on the exporter that the NIXL_TELEMETRY_* settings choose.
    """

    def __init__(
        self,
        name: str,
        *,
        backends: BackendChoice | None = None,
        stall_timeout: float | None = None,
        listen: int | Address | None = None,
        telemetry: bool = False,
    ) -> None:
        chosen = {} if backends is None else _options_by_backend(backends)
        self._name = name
        self._core = _core.Agent(
            name, make_error, backends is None, _stall_ms(stall_timeout), telemetry
        )
        self._listen_port: int | None = None
        self._has_exchange = False
        self._exchange_lock = threading.Lock()
        self._watcher = Watcher(self._core)
        self._gpu_buffers = RegisteredGpuBuffers()
        try:
            for backend, options in chosen.items():
                self._core.add_backend(backend, options)
            if listen is not None:
                address, port = ("", listen) if isinstance(listen, int) else listen
                self._listen_port = self._core.exchange_start(True, address, port)
                self._has_exchange = True
        except BaseException:
            self._core.close()
            raise

    @property
    def name(self) -> str:
        return self._name

    @property
    def backends(self) -> tuple[str, ...]:
        return tuple(until_none(self._core.backend))

    @property
    def ports(self) -> tuple[Port, ...]:
        """Where the backends listen, with an entry for each address of a port."""
        return tuple(Port(*row) for row in until_none(self._core.port))

    @property
    def listen_port(self) -> int | None:
        """With `listen=0`, the free port that was chosen."""
        return self._listen_port

    def register(self, *buffers: object, read_only: bool = False) -> Registration:
        """Opens arrays, tensors or buffers to requests, ours and our peers', and keeps them alive.

        They may be on the host or on a GPU. Peers learn of them from the next `metadata()`.
        With `read_only` no request may write them, ours or a peer's, and they may be read-only.
        Until they are deregistered, calls that would move or free their bytes raise.
        """
        return Registration(self._core, buffers, read_only, self._gpu_buffers)

    def register_file(
        self,
        file: Name | int | HasFileno,
        mode: FileMode | None = None,
        *,
        direct: bool = False,
        sync: bool = False,
    ) -> Stored:
        """Opens a file or block device to requests whose peer is this agent's own name.

        A path is opened to "read", which is the default, to "write" as well, or to "create" if it
        is missing; `direct` and `sync` add O_DIRECT and O_SYNC. An open file or a descriptor
        stays the caller's, who keeps it open. It needs the backend POSIX, GDS or GDS_MT.
        """
        return stored_file(self._core, file, mode, direct, sync)

    def register_object(self, key: str | bytes) -> Stored:
        """As `register_file()`, for the backend OBJ. The object need not exist yet."""
        return stored_object(self._core, key)

    def query(self, mem_type: StorageType, *names: Name) -> list[StoredInfo | None]:
        """Looks up paths ("FILE") or keys ("OBJ"), and gives None for each that does not exist."""
        return query(self._core, mem_type, names)

    def metadata(self, *only: Registration) -> bytes:
        """What a peer needs for `add_peer()`. Whoever holds it can read and write the memory.

        It lists all registered memory, or only the given registrations.
        """
        return self._core.export_metadata(*select(only), True, None)

    def add_peer(self, metadata: bytes) -> str:
        """Adds or updates a peer, and returns its name. The first request connects."""
        return self._core.add_peer(metadata)

    def remove_peer(self, peer: str) -> None:
        """Forgets the peer, and fails our running requests to it.

        What it has in flight to us lands afterwards only if it is still alive.
        """
        self._core.remove_peer(peer)

    def revoke_peer(self, peer: str, timeout: float | None = 2.0) -> None:
        """Fails the peer's requests to us, and refuses it until `admit_peer()`.

        Afterwards none of its writes can land. BusyError: it is refused, but can still reach our
        memory through hardware, and did not let go within `timeout` seconds. Call again.
        """
        self._core.revoke_peer(peer, timeout)

    def admit_peer(self, peer: str) -> None:
        """Lets a revoked peer connect again."""
        self._core.admit_peer(peer)

    def publish(self, *only: Registration, at: Address | None = None, label: str = "") -> None:
        """Hands `metadata(*only)` to the agent that listens `at` an address, or else to the store.

        The store is the etcd or TCPStore that NIXL's settings name. There, `only` needs a label.
        """
        what = (*select(only), True, None)
        self._exchange().exchange_send(*_destination(at), label, what)

    def fetch(
        self, peer: str, *, at: Address | None = None, label: str = "", timeout: float | None = None
    ) -> None:
        """Adds a peer from its listener or the store, and keeps trying until it appears there.

        `timeout` is in seconds, and `math.inf` for no limit. The default is
        KVFERRY_FETCH_TIMEOUT_MS, or else 5, or a TCPStore's own setting.
        """
        self._exchange().exchange_fetch(peer, *_destination(at), label, _fetch_ms(timeout))
        self._core.exchange_wait(peer, None)

    def withdraw(self, *, at: Address | None = None) -> None:
        """Undoes `publish()`: the listening agent, or those that used the store, remove us."""
        self._exchange().exchange_invalidate(*_destination(at))

    def _exchange(self) -> _core.Agent:
        # The exchange starts on first use, so that an agent without a store does not need one.
        with self._exchange_lock:
            if not self._has_exchange:
                self._core.exchange_start(False, "", 0)
                self._has_exchange = True
        return self._core

    def prepare(self, blocks: Blocks, *, peer: str | None = None) -> PreparedList:
        """Checks blocks once: our own for the local side of requests, or else those of `peer`."""
        _require_blocks("blocks", blocks)
        prepared = self._core.prepare(peer, blocks._type, blocks.rows, is_strided(blocks))
        is_ours = blocks._type == _core.VRAM and peer in (None, self._name)
        return PreparedList(prepared, self._watcher, self._behind(blocks) if is_ours else ())

    def _behind(self, blocks: Blocks) -> tuple[BuffersBehind, ...]:
        return self._gpu_buffers.behind(blocks.rows, blocks._gpu_buffers)

    def read(
        self,
        local: object,
        peer: str,
        remote: Blocks,
        *,
        notify: bytes = b"",
        backend: str | None = None,
        after: object = None,
        deadline: float | None = None,
        priority: Priority = "normal",
    ) -> Request:
        """Starts copying each of the peer's `remote` blocks to the `local` one in its position.

        `local` is Blocks, or a buffer that counts as one block. The peer receives `notify`,
        unless it is empty, once all the data has arrived.
        The copy waits for the work that is queued on the streams of our GPU buffers, or else on
        `after`: a CUDA stream, an event, or NO_WAIT. The call itself does not wait.
        A request that has not ended `deadline` seconds after its post fails with StalledError.
        `priority` sets its share of a connection or storage backend that other requests use too.
        """
        return self._start(
            _core.READ, local, peer, remote, notify, backend, after, deadline, priority
        )

    def write(
        self,
        local: object,
        peer: str,
        remote: Blocks,
        *,
        notify: bytes = b"",
        backend: str | None = None,
        after: object = None,
        deadline: float | None = None,
        priority: Priority = "normal",
    ) -> Request:
        """As `read()`, in the other direction."""
        return self._start(
            _core.WRITE, local, peer, remote, notify, backend, after, deadline, priority
        )

    def _start(
        self,
        op: int,
        local: object,
        peer: str,
        remote: Blocks,
        notify: bytes,
        backend: str | None,
        after: object,
        deadline: float | None,
        priority: Priority,
    ) -> Request:
        _require_blocks("remote", remote)
        near = local if isinstance(local, Blocks) else one_block(local, is_written=op == _core.READ)
        ours, theirs = plain_rows(near), plain_rows(remote)
        xfer = self._core.create_xfer(
            op, near._type, ours, peer, remote._type, theirs, notify, backend, False, priority
        )
        gpu_buffers = self._behind(near) if near._type == _core.VRAM else ()
        if remote._type == _core.VRAM and peer == self._name:
            gpu_buffers += self._behind(remote)
        return Request(xfer, self._watcher, after, deadline, gpu_buffers)

    def notify(self, peer: str, message: bytes) -> None:
        """Queues a message. Those from one thread to one peer keep their order."""
        self._core.send(peer, message, None)

    def flush_notifications(self, peer: str | None = None, timeout: float | None = None) -> bool:
        """Waits until the notifications that were sent so far, to `peer` or to any, are confirmed.

        False: the timeout came first. DisconnectedError: some were lost since the last call.
        """
        return self._core.flush(peer, timeout)

    @property
    def lost_notifications(self) -> int:
        """How many were tried for the stall timeout, or until closing, and never confirmed."""
        return self._core.lost_notifications

    def receive(self, timeout: float | None = None) -> Notification | None:
        """Takes the oldest notification, or gives None if none came within `timeout` seconds."""
        received = self._core.receive(timeout)
        return None if received is None else Notification(*received[:2])

    def close(self) -> None:
        """Ends all requests and deregisters all memory. It also happens at interpreter exit."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<kvferry.Agent {self._name!r}>"


def _destination(at: Address | None) -> Address:
    if at is None:
        return _STORE
    if not isinstance(at, tuple) or len(at) != 2:
        raise TypeError(f"at must be a tuple of host and port, not {at!r}")
    if not at[0]:
        raise InvalidError("the host is empty; at=None chooses the store")
    return at


def _require_blocks(argument: str, value: object) -> None:
    if not isinstance(value, Blocks):
        raise TypeError(f"{argument} must be Blocks, not {type(value).__name__}; see Blocks.of()")


def _options_by_backend(backends: BackendChoice) -> dict[str, tuple[tuple[str, str], ...]]:
    if isinstance(backends, str):
        raise TypeError(f"backends must be a list of names, such as [{backends!r}]")
    options = backends if isinstance(backends, Mapping) else {name: {} for name in backends}
    if not options:
        raise InvalidError("backends is empty; None chooses the default")
    return {
        backend: tuple((name, str(value)) for name, value in values.items())
        for backend, values in options.items()
    }


def _fetch_ms(seconds: float | None) -> int | None:
    if seconds is None:
        return None
    if not seconds >= 0:
        raise ValueError(f"timeout must be None or at least 0, not {seconds!r}")
    return math.ceil(seconds * 1000) if seconds * 1000 < 2**63 else -1


def _stall_ms(seconds: float | None) -> int:
    if seconds is None:
        return 0
    if not seconds > 0:
        raise InvalidError(f"stall_timeout must be above 0, not {seconds}")
    return -1 if seconds == math.inf else math.ceil(seconds * 1000)
