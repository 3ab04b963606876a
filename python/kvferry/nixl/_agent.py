"""NIXL's agent. Clients pass arguments by keyword, so their names are NIXL's too.

Clients also replace `agent`, and patch `_bindings.nixlAgent`, so everything goes through those.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kvferry._core import nixl_prepped_dlist_handle, nixl_xfer_handle
from kvferry._prepared import Indices
from kvferry._request import Report
from kvferry.nixl import _bindings
from kvferry.nixl._config import DEFAULT_BACKENDS, low_level_config, nixl_agent_config
from kvferry.nixl._descriptors import nixlRegDList, nixlRemoteDList, nixlXferDList
from kvferry.nixl._enums import DEFAULT_COMM_PORT, MEM_TYPES, OPERATIONS, nixl_mem_t, nixl_status_t
from kvferry.nixl._errors import require
from kvferry.nixl._inputs import list_or_none, mem_type_named, to_list
from kvferry.nixl._lowlevel import Notifications, Text, as_bytes
from kvferry.nixl._plugins import BACKEND_ALIASES, preferred, why_unavailable
from kvferry.nixl._serialization import deserialize, serialize
from kvferry.nixl._telemetry import nixlXferTelemetry
from kvferry.nixl.logging import logger

_LOCAL_SIDE = ("NIXL_INIT_AGENT", b"NIXL_INIT_AGENT")
_STATES = dict.fromkeys(nixl_status_t, "ERR") | {
    nixl_status_t.NIXL_SUCCESS: "DONE",
    nixl_status_t.NIXL_IN_PROG: "PROC",
}


class nixl_agent:
    def __init__(
        self,
        agent_name: Text,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        config = nixl_agent_config() if nixl_conf is None else nixl_conf
        require("nixl_conf", config, nixl_agent_config)
        self.agent = _bindings.nixlAgent(agent_name, low_level_config(config))
        self._notifs_lock = threading.RLock()

        self.name = agent_name
        self.notifs: Notifications = {}
        self.nixl_mems = dict(MEM_TYPES)
        self.nixl_ops = dict(OPERATIONS)
        self.backends: dict[str, int] = {}
        self.backend_mems: dict[str, list[str]] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.plugin_b_options: dict[str, dict[str, str]] = {}
        self.plugin_mem_types: dict[str, list[str]] = {}
        self._substitutes: dict[str, str] = {}
        self.plugin_list = self.agent.getAvailPlugins()
        for name in self.plugin_list:
            self._describe_plugin(name)
        if instantiate_all and nixl_conf is None:
            self._create_all_backends()
        else:
            self._create_configured_backends(list(config.backends), config.num_threads)

    @property
    def listen_port(self) -> int:
        """kvferry's addition: the listener's port, which `listen_port=0` leaves open. Else 0."""
        return self.agent._listen_port

    # Backends

    def _describe_plugin(self, name: str) -> None:
        if name in self.plugin_list and name not in self.plugin_b_options:
            options, mem_types = self.agent.getPluginParams(name)
            self.plugin_b_options[name], self.plugin_mem_types[name] = options, mem_types

    def _create_all_backends(self) -> None:
        for name in self.plugin_list:
            if name not in BACKEND_ALIASES:
                self.create_backend(name)

    def _create_configured_backends(self, wanted: list[str], num_threads: int) -> None:
        if wanted == list(DEFAULT_BACKENDS):
            if "UCX" not in self.plugin_list:
                logger.warning("using the TCP backend, because UCX %s", why_unavailable("UCX"))
                wanted, self._substitutes = ["TCP"], {"UCX": "TCP"}
            for name in preferred():
                try:
                    self._create_with_threads(name, num_threads)
                except _bindings.nixlBackendError as error:
                    logger.warning("using no %s: %s", name, error)
        for name in wanted:
            if name not in self.plugin_list:
                logger.warning("skipping the backend %s, which %s", name, why_unavailable(name))
                continue
            self._create_with_threads(name, num_threads)

    def _create_with_threads(self, name: str, num_threads: int) -> None:
        option = "thread_count" if name == "GDS_MT" else "num_threads"
        has_threads = num_threads > 0 and option in self.plugin_b_options[name]
        self.create_backend(name, {option: str(num_threads)} if has_threads else {})

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        self._describe_plugin(backend)
        return self.plugin_mem_types.get(backend, [])

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        self._describe_plugin(backend)
        return dict(self.plugin_b_options.get(backend, {}))

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.backend_mems.get(self._serving(backend), [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        return dict(self.backend_options.get(self._serving(backend), {}))

    def create_backend(self, backend: str, initParams: Mapping[str, str] | None = None) -> None:
        handle = self.agent.createBackend(backend, initParams or {})
        options, mem_types = self.agent.getBackendParams(handle)
        self.backends[backend] = handle
        self.backend_options[backend], self.backend_mems[backend] = options, mem_types

    def _serving(self, backend: str) -> str:
        """Clients go on naming UCX after the agent has fallen back from it."""
        return self._substitutes.get(backend, backend)

    def _handles_of(self, backends: Sequence[str] | None) -> list[int]:
        if not backends:
            return []
        if isinstance(backends, str):
            raise TypeError(f"backends must be a list of names, such as [{backends!r}]")
        names = dict.fromkeys(map(self._serving, backends))
        for name in names:
            if name not in self.backends:
                raise KeyError(f"agent {self.name!r} has not created the backend {name!r}")
        return [self.backends[name] for name in names]

    # Descriptors

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList | None:
        return list_or_none(nixlRegDList, descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList | None:
        return list_or_none(nixlXferDList, descs, mem_type)

    def get_remote_descs(self, descs: Any, mem_type: str | None = None) -> nixlRemoteDList | None:
        return list_or_none(nixlRemoteDList, descs, mem_type)

    def get_serialized_descs(self, descs: nixlXferDList | nixlRegDList | None) -> bytes:
        return serialize(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> nixlXferDList | nixlRegDList | None:
        return deserialize(serialized_descs)

    # Registration

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        """Tensors, also those given to `get_reg_descs()`, stay until they are deregistered."""
        descs = to_list(nixlRegDList, reg_list, mem_type)
        self.agent.registerMem(descs, self._handles_of(backends))
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        handles = self._handles_of(backends)
        require("dereg_list", dereg_list, nixlRegDList)
        self.agent.deregisterMem(dereg_list, handles)

    def query_memory(
        self, reg_list: Any, backend: str, mem_type: str | None = None
    ) -> list[dict[str, str] | None]:
        backend = self._serving(backend)
        if backend not in self.backends:
            raise ValueError(f"agent {self.name!r} has not created the backend {backend!r}")
        descs = to_list(nixlRegDList, reg_list, mem_type)
        return self.agent.queryMem(descs, self.backends[backend])

    # Metadata

    def get_agent_metadata(self) -> bytes:
        return self.agent.getLocalMD()

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        return self.agent.getLocalPartialMD(descs, inc_conn_info, self._handles_of(backends))

    def add_remote_agent(self, metadata: bytes) -> bytes:
        return self.agent.loadRemoteMD(metadata)

    def remove_remote_agent(self, agent: Text) -> None:
        self.agent.invalidateRemoteMD(agent)

    def check_remote_metadata(self, agent: Text, descs: nixlXferDList | None = None) -> bool:
        """Raises the failure of an earlier `fetch_remote_metadata()`, once, in place of False."""
        wanted = nixlXferDList(nixl_mem_t.DRAM_SEG) if descs is None else descs
        covered = self.agent.checkRemoteMD(agent, wanted) == nixl_status_t.NIXL_SUCCESS
        failure = (
            self.agent._fetch_failure(agent) if hasattr(self.agent, "_fetch_failure") else None
        )
        if isinstance(failure, Exception):
            if not covered:
                raise failure
            logger.warning("going on with the metadata that is already known: %s", failure)
        return covered

    def make_connection(self, remote_agent: Text, backends: Sequence[str] = ()) -> None:
        self.agent.makeConnection(remote_agent, self._handles_of(backends))

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self.agent.sendLocalMD(ip_addr, port)

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[str] = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> None:
        handles = self._handles_of(backends)
        self.agent.sendLocalPartialMD(descs, inc_conn_info, handles, ip_addr, port, label)

    def fetch_remote_metadata(
        self, remote_agent: Text, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> None:
        self.agent.fetchRemoteMD(remote_agent, ip_addr, port, label)

    def invalidate_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> None:
        self.agent.invalidateLocalMD(ip_addr, port)

    # Requests. Handles are checked only once using them has failed, to keep the usual path short.

    def prep_xfer_dlist(
        self,
        agent_name: Text,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: Sequence[str] = (),
    ) -> nixl_prepped_dlist_handle:
        handles = self._handles_of(backends)
        if not isinstance(agent_name, str | bytes):
            raise TypeError(f"agent_name must be str or bytes, not {type(agent_name).__name__}")
        peer = "" if agent_name in _LOCAL_SIDE else agent_name
        width = xfer_list.shape[1:] if isinstance(xfer_list, np.ndarray) else None
        if width == (5,) and mem_type is None:
            raise ValueError("mem_type is needed for an N x 5 array")
        if width in ((3,), (5,)):
            number = self.agent.prepXferDlist(peer, mem_type_named(mem_type), xfer_list, handles)
        else:
            descs = to_list(nixlXferDList, xfer_list, mem_type)
            number = self.agent.prepXferDlist(peer, descs, handles)
        return nixl_prepped_dlist_handle(self.agent, number)

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Indices,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Indices,
        notif_msg: Text = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        agent = self.agent
        try:
            number = agent.makeXferReq(
                self.nixl_ops[operation],
                local_xfer_side._handle,
                local_indices,
                remote_xfer_side._handle,
                remote_indices,
                notif_msg,
                self._handles_of(backends) if backends else (),
                skip_desc_merge,
            )
        except AttributeError:
            require("local_xfer_side", local_xfer_side, nixl_prepped_dlist_handle)
            require("remote_xfer_side", remote_xfer_side, nixl_prepped_dlist_handle)
            raise
        return nixl_xfer_handle(agent, number)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Text,
        notif_msg: Text = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        agent = self.agent
        number = agent.createXferReq(
            self.nixl_ops[operation],
            local_descs,
            remote_descs,
            remote_agent,
            notif_msg,
            self._handles_of(backends) if backends else (),
        )
        return nixl_xfer_handle(agent, number)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: Text = b"") -> str:
        try:
            return _STATES[self.agent.postXferReq(handle._handle, notif_msg)]
        except AttributeError:
            require("handle", handle, nixl_xfer_handle)
            raise

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        try:
            return _STATES[self.agent.getXferStatus(handle._handle)]
        except AttributeError:
            require("handle", handle, nixl_xfer_handle)
            raise

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        try:
            handle.release()
        except AttributeError:
            require("handle", handle, nixl_xfer_handle)
            raise

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        require("handle", handle, nixl_prepped_dlist_handle)
        handle.release()

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        require("handle", handle, nixl_xfer_handle)
        used = self.agent.queryXferBackend(handle._handle)
        return {number: name for name, number in self.backends.items()}[used]

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        require("handle", handle, nixl_xfer_handle)
        return self.agent.getXferTelemetry(handle._handle)

    def get_xfer_report(self, handle: nixl_xfer_handle) -> Report:
        """kvferry's addition: bytes done, phases and bottleneck, also while the request runs."""
        require("handle", handle, nixl_xfer_handle)
        return self.agent._report(handle._handle)

    def get_xfer_failures(self, handle: nixl_xfer_handle) -> dict[int, type[Exception]]:
        """kvferry's addition: by position, the kind of error of each descriptor that failed.

        With storage the others have arrived, and nixlNotFoundError marks a miss.
        """
        require("handle", handle, nixl_xfer_handle)
        return self.agent._failures(handle._handle)

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle) -> tuple[int, int, str]:
        """The expected duration and its margin, in microseconds, and how they were found."""
        require("req_handle", req_handle, nixl_xfer_handle)
        duration, margin, method = self.agent.estimateXferCost(req_handle._handle)
        analytical = method == _bindings.NIXL_COST_ANALYTICAL_BACKEND
        return duration, margin, "ANALYTICAL_BACKEND" if analytical else "UNKNOWN"

    def prep_mem_view(
        self, dlist: nixlXferDList | nixlRemoteDList, *, backends: Sequence[str] | None = None
    ) -> int:
        return self.agent.prepMemView(dlist, self._handles_of(backends))

    def release_mem_view(self, mvh: int) -> None:
        self.agent.releaseMemView(mvh)

    # Notifications

    def send_notif(
        self, remote_agent_name: Text, notif_msg: Text, backend: str | None = None
    ) -> None:
        handles = () if backend is None else self._handles_of([backend])
        self.agent.genNotif(remote_agent_name, notif_msg, handles)

    def get_new_notifs(self, backends: Sequence[str] = ()) -> Notifications:
        return self.agent.getNotifs({}, self._handles_of(backends) if backends else ())

    def update_notifs(self, backends: Sequence[str] = ()) -> Notifications:
        with self._notifs_lock:
            for sender, messages in self.get_new_notifs(backends).items():
                # New objects, so that another thread can go on walking an earlier result.
                self.notifs = {**self.notifs, sender: self.notifs.get(sender, []) + messages}
            return self.notifs

    def check_remote_xfer_done(
        self,
        remote_agent_name: Text,
        lookup_tag: Text,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        sender, tag = _as_str(remote_agent_name), as_bytes(lookup_tag)
        with self._notifs_lock:
            messages = self.update_notifs(backends).get(sender, [])
            for position, message in enumerate(messages):
                if message.startswith(tag) if tag_is_prefix else tag in message:
                    self.notifs = {
                        **self.notifs,
                        sender: messages[:position] + messages[position + 1 :],
                    }
                    return True
        return False


def _as_str(text: Text) -> str:
    return text.decode(errors="surrogateescape") if isinstance(text, bytes) else text
