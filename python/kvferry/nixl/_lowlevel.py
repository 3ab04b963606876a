"""NIXL's low-level agent. The calls that every request makes are in its base class, in C."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from kvferry import _core
from kvferry._backends import options_of
from kvferry._errors import InvalidError
from kvferry._memory import Row
from kvferry._request import Report, report_of
from kvferry._tensors import pin_storage
from kvferry.nixl._descriptors import checked_array, nixlRegDList, nixlRemoteDList, nixlXferDList
from kvferry.nixl._enums import (
    DEFAULT_COMM_PORT,
    nixl_cost_t,
    nixl_mem_t,
    nixl_status_t,
    nixl_thread_sync_t,
)
from kvferry.nixl._errors import (
    NIXL_ERRORS,
    error,
    make_error,
    nixlBackendError,
    nixlInvalidParamError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    not_supported,
    require,
)
from kvferry.nixl._inbox import Inbox
from kvferry.nixl._plugins import BACKEND_ALIASES, available, mem_types_of, why_unavailable
from kvferry.nixl._telemetry import microseconds, nixlXferTelemetry, telemetry_of
from kvferry.nixl.logging import logger

Text: TypeAlias = str | bytes
Params: TypeAlias = tuple[dict[str, str], list[str]]
Notifications: TypeAlias = dict[str, list[bytes]]

_SUCCESS = nixl_status_t.NIXL_SUCCESS
_STORAGE = (nixl_mem_t.BLK_SEG, nixl_mem_t.OBJ_SEG, nixl_mem_t.FILE_SEG)
_ALL_MEMORY = (_core.DRAM, None, True, None)

# Shared by all agents, so that one agent's handle is never mistaken for another's.
_backend_handles = itertools.count(1)


@dataclass
class nixlAgentConfig:
    """Only the listener's fields and `captureTelemetry` matter. An agent always has progress
    threads, which sleep until there is work, and is always thread-safe."""

    useProgThread: bool = False
    useListenThread: bool = False
    listenPort: int = DEFAULT_COMM_PORT
    syncMode: nixl_thread_sync_t = nixl_thread_sync_t.NIXL_THREAD_SYNC_DEFAULT
    numWorkers: int = 1
    pthrDelay: int = 0
    lthrDelay: int = 100_000
    captureTelemetry: bool = False
    etcdWatchTimeout: timedelta = timedelta(seconds=5)


class nixlAgent(_core.HandleTable):
    def __init__(self, name: Text, config: nixlAgentConfig, /) -> None:
        require("config", config, nixlAgentConfig)
        if not name:
            raise ValueError("an agent needs a name")
        self._core, self._listen_port = _start(name, config)
        super().__init__(self._core, _SUCCESS, nixl_status_t.NIXL_IN_PROG)
        self._name = as_bytes(name)
        # NIXL_TELEMETRY_ENABLE=n stops the exporters, but not a client that asked for its figures.
        self._has_telemetry = config.captureTelemetry or self._core.telemetry
        self._inbox = Inbox(self._core)
        self._backends: dict[int, tuple[str, dict[str, str]]] = {}
        self._reaches_peers = False

    # Backends

    def getAvailPlugins(self) -> list[str]:
        return available()

    def getPluginParams(self, name: str, /) -> Params:
        if name not in self.getAvailPlugins():
            raise error(nixlNotFoundError, f"the backend {name} {why_unavailable(name)}")
        return {option.name: option.default for option in options_of(name)}, mem_types_of(name)

    def getBackendParams(self, backend: int, /) -> Params:
        name, params = self._backend(backend)
        return dict(params), mem_types_of(name)

    def createBackend(self, name: str, params: Mapping[str, str], /) -> int:
        """Parameters that the backend does not have are accepted, and tuning values out of range
        are clamped, each with a warning."""
        params = dict(params)
        for key, value in params.items():
            if not isinstance(key, str) or not isinstance(value, str):
                raise TypeError(f"backend parameters must be strings, not {key!r}: {value!r}")
        known = {option.name for option in options_of(name)}
        self._core.add_backend(name, tuple(item for item in params.items() if item[0] in known))
        if ignored := [key for key, value in params.items() if key not in known and value]:
            logger.warning("the backend %s has no parameter %s", name, ", ".join(ignored))
        handle = next(_backend_handles)
        self._backends = {**self._backends, handle: (BACKEND_ALIASES.get(name, name), params)}
        self._reaches_peers |= not any(kind.name in mem_types_of(name) for kind in _STORAGE)
        return handle

    def _backend(self, handle: int) -> tuple[str, dict[str, str]]:
        require("a backend's handle", handle, int)
        if handle not in self._backends:
            raise error(nixlInvalidParamError, f"{handle} is none of this agent's backends")
        return self._backends[handle]

    def _names(self, backends: Sequence[int]) -> list[str]:
        return [self._backend(handle)[0] for handle in backends]

    def _joined(self, backends: Sequence[int]) -> str | None:
        return ",".join(self._names(backends)) if backends else None

    # Registration

    def registerMem(self, descs: nixlRegDList, backends: Sequence[int] = ()) -> nixl_status_t:
        require("descs", descs, nixlRegDList)
        names = tuple(descs._metas) if descs._type in _STORAGE else ()
        owners = tuple(_owner(descs, desc[:3]) for desc in descs) if descs._storages else None
        self._core.register(descs._type, descs._rows, self._joined(backends), names, False, owners)
        return _SUCCESS

    def deregisterMem(self, descs: nixlRegDList, backends: Sequence[int] = ()) -> nixl_status_t:
        """Takes the memory from every backend, so that no peer can reach it afterwards.

        While a peer keeps GPU memory mapped it raises RepostActive, and nothing changes.
        """
        require("descs", descs, nixlRegDList)
        self._names(backends)
        self._core.deregister(descs._type, descs._rows)
        return _SUCCESS

    def queryMem(self, descs: nixlRegDList, backend: int) -> list[dict[str, str] | None]:
        require("descs", descs, nixlRegDList)
        names, fields = descs._metas, ["size", "mtime", "mode"]
        if descs._type == nixl_mem_t.OBJ_SEG:
            names = [name or b"%d" % desc[2] for name, desc in zip(names, descs, strict=True)]
            fields.remove("mode")
        answers = self._core.query(descs._type, tuple(names), self._backend(backend)[0])
        return [answer and dict(zip(fields, map(str, answer), strict=False)) for answer in answers]

    # Metadata

    def getLocalMD(self) -> bytes:
        self._require_a_backend()
        return self._core.export_metadata(*_ALL_MEMORY)

    def getLocalPartialMD(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[int] = ()
    ) -> bytes:
        return self._core.export_metadata(*self._selection(descs, inc_conn_info, backends))

    def _selection(
        self, descs: nixlRegDList, with_addresses: bool, backends: Sequence[int]
    ) -> tuple[int, bytearray, bool, str | None]:
        require("descs", descs, nixlRegDList)
        self._require_a_backend()
        return descs._type, descs._rows, with_addresses or descs.isEmpty(), self._joined(backends)

    def _require_a_backend(self) -> None:
        if not self._reaches_peers:
            raise error(nixlInvalidParamError, "the agent has no backend for peers to reach")

    def loadRemoteMD(self, metadata: Text, /) -> bytes:
        return as_bytes(self._core.add_peer(as_bytes(metadata)))

    def invalidateRemoteMD(self, remote_agent: Text, /) -> nixl_status_t:
        if as_bytes(remote_agent) == self._name:
            return nixl_status_t.NIXL_ERR_INVALID_PARAM
        try:
            self._core.remove_peer(remote_agent)
        except (nixlNotFoundError, nixlInvalidParamError):
            return nixl_status_t.NIXL_ERR_NOT_FOUND
        return _SUCCESS

    def checkRemoteMD(self, remote_agent: Text, descs: nixlXferDList, /) -> nixl_status_t:
        require("descs", descs, nixlXferDList)
        try:
            covered = self._core.check_peer(remote_agent, descs._type, descs._rows)
        except nixlInvalidParamError:
            covered = False
        return _SUCCESS if covered else nixl_status_t.NIXL_ERR_NOT_FOUND

    def makeConnection(self, remote_agent: Text, backends: Sequence[int], /) -> nixl_status_t:
        self._core.connect(remote_agent, self._joined(backends))
        return _SUCCESS

    # Metadata through a listener, or without an address through the store

    def sendLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        self._require_a_backend()
        self._core.exchange_send(ip_addr, port, "", _ALL_MEMORY)

    def sendLocalPartialMD(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[int] = (),
        ip_addr: str = "",
        port: int = 0,
        label: str = "",
    ) -> None:
        what = self._selection(descs, inc_conn_info, backends)
        self._core.exchange_send(ip_addr, port, label, what)

    def fetchRemoteMD(
        self, remote_agent: Text, ip_addr: str = "", port: int = 0, label: str = ""
    ) -> None:
        self._core.exchange_fetch(remote_agent, ip_addr, port, label)

    def _fetch_failure(self, remote_agent: Text) -> Exception | None:
        """Gives each failure once."""
        try:
            if remote_agent:
                self._core.exchange_wait(remote_agent, 0)
        except NIXL_ERRORS as failure:
            return failure
        return None

    def invalidateLocalMD(self, ip_addr: str = "", port: int = 0) -> None:
        self._core.exchange_invalidate(ip_addr, port)

    # Requests

    @overload
    def prepXferDlist(self, descs: nixlXferDList, backend: Sequence[int] = ()) -> int: ...
    @overload
    def prepXferDlist(
        self, agent_name: Text, descs: nixlXferDList, backend: Sequence[int] = ()
    ) -> int: ...
    @overload
    def prepXferDlist(
        self,
        agent_name: Text,
        mem_type: nixl_mem_t,
        descs: NDArray[Any],
        backend: Sequence[int] = (),
    ) -> int: ...
    def prepXferDlist(self, *args: Any, **keywords: Any) -> int:
        """The agent name "", or none, makes it the local side. An array is N x 3 or N x 5."""
        if "agent_name" not in keywords and not (args and isinstance(args[0], str | bytes)):
            args = ("", *args)
        if "mem_type" in keywords or (len(args) > 1 and isinstance(args[1], nixl_mem_t)):
            return self._prepare_array(*args, **keywords)
        return self._prepare_list(*args, **keywords)

    def _prepare_list(
        self, agent_name: Text, descs: nixlXferDList, backend: Sequence[int] = ()
    ) -> int:
        require("descs", descs, nixlXferDList)
        names = self._joined(backend)
        return self._adopt(
            self._core.prepare(agent_name or None, descs._type, descs._rows, False, names)
        )

    def _prepare_array(
        self,
        agent_name: Text,
        mem_type: nixl_mem_t,
        descs: NDArray[Any],
        backend: Sequence[int] = (),
    ) -> int:
        require("descs", descs, np.ndarray)
        if descs.shape[1:] not in ((3,), (5,)):
            raise ValueError(f"an array of descriptors must be N x 3 or N x 5, not {descs.shape}")
        rows, strided, names = checked_array(descs), descs.shape[1] == 5, self._joined(backend)
        return self._adopt(self._core.prepare(agent_name or None, mem_type, rows, strided, names))

    def createXferReq(
        self,
        operation: int,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Text,
        notif_msg: Text = "",
        backend: Sequence[int] = (),
    ) -> int:
        if not (isinstance(local_descs, nixlXferDList) and isinstance(remote_descs, nixlXferDList)):
            require("local_descs", local_descs, nixlXferDList)
            require("remote_descs", remote_descs, nixlXferDList)
        xfer = self._core.create_xfer(
            operation,
            local_descs._type,
            local_descs._rows,
            remote_agent,
            remote_descs._type,
            remote_descs._rows,
            notif_msg,
            self._joined(backend) if backend else None,
            True,  # NIXL never merges here, and descCount shows it.
        )
        return self._adopt(xfer)

    def _warn_unpolled(self) -> None:
        logger.warning(
            "a running request was released without being polled, which cancelled it and its "
            "notification; call check_xfer_state() until it is DONE before releasing it"
        )

    def getXferTelemetry(self, reqh: int) -> nixlXferTelemetry:
        xfer = self._request(reqh)
        if not self._has_telemetry:
            raise error(nixlNoTelemetryError, "set capture_telemetry or NIXL_TELEMETRY_ENABLE")
        return telemetry_of(xfer)

    def _report(self, reqh: int) -> Report:
        return report_of(self._request(reqh))

    def _failures(self, reqh: int) -> dict[int, type[Exception]]:
        failures = self._request(reqh).failures()
        return {at: type(make_error(status, "")) for at, status in failures.items()}

    def estimateXferCost(self, req_handle: int) -> tuple[int, int, nixl_cost_t]:
        duration_ns, margin_ns = self._request(req_handle).estimate()
        method = nixl_cost_t.NIXL_COST_ANALYTICAL_BACKEND
        return microseconds(duration_ns), round(margin_ns / 1000), method

    def queryXferBackend(self, reqh: int, /) -> int:
        used = self._request(reqh).describe()["backend"]
        return next(handle for handle, (name, _) in self._backends.items() if name == used)

    def prepMemView(
        self, dlist: nixlXferDList | nixlRemoteDList, backends: Sequence[int] = ()
    ) -> NoReturn:
        raise not_supported("memory views for GPU kernels")

    def releaseMemView(self, mvh: int) -> NoReturn:
        raise not_supported("memory views for GPU kernels")

    # Notifications

    def genNotif(
        self, remote_agent: Text, msg: Text, backends: Sequence[int] = ()
    ) -> nixl_status_t:
        self._core.send(remote_agent, msg, self._joined(backends) if backends else None)
        return _SUCCESS

    def getNotifs(
        self, notif_map: Mapping[str, Sequence[bytes]], backends: Sequence[int] = ()
    ) -> Notifications:
        """A copy of `notif_map`, with what has arrived added to it."""
        if not self._reaches_peers:
            raise error(nixlBackendError, "the agent has no backend to carry notifications")
        merged = {sender: list(old) for sender, old in notif_map.items()} if notif_map else {}
        self._inbox.take(self._names(backends) if backends else (), merged)
        return merged


def _owner(descs: nixlRegDList, row: Row) -> object:
    reference = descs._storages.get(row)
    if reference is None or (storage := reference()) is None:
        return None
    try:
        return pin_storage(storage, row)
    except InvalidError as cause:
        raise error(nixlInvalidParamError, str(cause)) from None


def _start(name: Text, config: nixlAgentConfig) -> tuple[_core.Agent, int]:
    core = None
    try:
        core = _core.Agent(name, make_error, False, 0, config.captureTelemetry, True)
        port = config.listenPort if config.useListenThread else 0
        return core, core.exchange_start(config.useListenThread, "", port)
    except NIXL_ERRORS as cause:
        if core:
            core.close()
        raise RuntimeError(str(cause)) from None  # The class that NIXL's constructor raises.


def as_bytes(text: Text) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else text
