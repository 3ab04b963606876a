"""NIXL's agent. Clients pass arguments by keyword, so their names are NIXL's too."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from kvferry import _core
from kvferry._backends import options_of, until_none
from kvferry._memory import tensor_memory
from kvferry._pins import register_pinned, unpin
from kvferry._prepared import Indices
from kvferry.nixl._config import DEFAULT_BACKENDS, DEFAULT_COMM_PORT, nixl_agent_config
from kvferry.nixl._descriptors import checked_array, nixlRegDList, nixlXferDList
from kvferry.nixl._enums import MEM_TYPES, OPERATIONS, nixl_mem_t
from kvferry.nixl._errors import (
    error,
    make_error,
    nixlInvalidParamError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    not_supported,
)
from kvferry.nixl._handles import nixl_prepped_dlist_handle, nixl_xfer_handle, require
from kvferry.nixl._inbox import Inbox
from kvferry.nixl._inputs import DescList, UnusableDescriptors, mem_type_named, tensors_in, to_list
from kvferry.nixl._serialization import deserialize, serialize
from kvferry.nixl._telemetry import nixlXferTelemetry, telemetry_enabled, telemetry_of
from kvferry.nixl.logging import logger

Text: TypeAlias = str | bytes

_LOCAL_SIDE = ("", "NIXL_INIT_AGENT", b"", b"NIXL_INIT_AGENT")
_EXCHANGE = "a metadata listener or store; pass get_agent_metadata() to add_remote_agent()"


class nixl_agent:
    def __init__(
        self,
        agent_name: Text,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        config = nixl_agent_config() if nixl_conf is None else nixl_conf
        require("nixl_conf", config, nixl_agent_config)
        if not agent_name:
            raise ValueError("an agent needs a name")
        if config.enable_listen:
            raise not_supported(_EXCHANGE)
        self._telemetry = telemetry_enabled(config.capture_telemetry)
        self._core = _core.Agent(agent_name, make_error, False, 0)
        self._inbox = Inbox(self._core)
        self._notifs_lock = threading.RLock()

        self.name = agent_name
        self.notifs: dict[str, list[bytes]] = {}
        self.nixl_mems = dict(MEM_TYPES)
        self.nixl_ops = dict(OPERATIONS)
        self.backends: dict[str, int] = {}
        self.backend_mems: dict[str, list[str]] = {}
        self.backend_options: dict[str, dict[str, str]] = {}
        self.plugin_mem_types = {
            name: [mem_type.name for mem_type in nixl_mem_t if mask >> mem_type & 1]
            for name, _, _, unavailable, mask in until_none(_core.backend_describe)
            if unavailable is None
        }
        self.plugin_list = list(self.plugin_mem_types)
        self.plugin_b_options = {
            name: {option.name: option.default for option in options_of(name)}
            for name in self.plugin_list
        }
        wanted = self.plugin_list if instantiate_all and nixl_conf is None else config.backends
        self._create_configured_backends(wanted, config.num_threads)

    # Backends

    def _create_configured_backends(self, wanted: list[str], num_threads: int) -> None:
        if wanted == list(DEFAULT_BACKENDS) and "UCX" not in self.plugin_list:
            logger.warning("using the TCP backend, because UCX %s", _why_unavailable("UCX"))
            wanted = ["TCP"]
        for name in wanted:
            if name not in self.plugin_list:
                logger.warning("skipping the backend %s, which %s", name, _why_unavailable(name))
            elif num_threads > 0 and "num_threads" in self.plugin_b_options[name]:
                self.create_backend(name, {"num_threads": str(num_threads)})
            else:
                self.create_backend(name)

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return self.plugin_mem_types.get(backend, [])

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return dict(self.plugin_b_options.get(backend, {}))

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.backend_mems.get(backend, [])

    def get_backend_params(self, backend: str) -> dict[str, str]:
        return dict(self.backend_options.get(backend, {}))

    def create_backend(self, backend: str, initParams: Mapping[str, str] | None = None) -> None:
        """Parameters that the backend does not have are accepted, with a warning."""
        params = dict(initParams or {})
        for key, value in params.items():
            if not isinstance(key, str) or not isinstance(value, str):
                raise TypeError(f"backend parameters must be strings, not {key!r}: {value!r}")
        known = {option.name for option in options_of(backend)}
        self._core.add_backend(backend, tuple(item for item in params.items() if item[0] in known))
        if ignored := [key for key, value in params.items() if key not in known and value]:
            logger.warning("the backend %s has no parameter %s", backend, ", ".join(ignored))
        self.backends[backend] = len(self.backends) + 1
        self.backend_mems[backend] = self.get_plugin_mem_types(backend)
        self.backend_options[backend] = params

    def _joined(self, backends: Sequence[str]) -> str | None:
        if not backends:
            return None
        if isinstance(backends, str):
            raise TypeError(f"backends must be a list of names, such as [{backends!r}]")
        for name in backends:
            if name not in self.backends:
                raise KeyError(f"agent {self.name!r} has not created the backend {name!r}")
        return ",".join(backends)

    # Descriptors

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList | None:
        return _list_or_none(nixlRegDList, descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList | None:
        return _list_or_none(nixlXferDList, descs, mem_type)

    def get_serialized_descs(self, descs: nixlXferDList | nixlRegDList) -> bytes:
        return serialize(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> nixlXferDList | nixlRegDList:
        return deserialize(serialized_descs)

    # Registration

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        """Tensors that are passed here are kept alive until they are deregistered."""
        descs = to_list(nixlRegDList, reg_list, mem_type)
        memories = [tensor_memory(tensor) for tensor in tensors_in(reg_list)]
        register_pinned(self._core, descs._type, descs._rows, self._joined(backends), memories)
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        """Takes the memory from every backend, so that no peer can reach it afterwards."""
        require("dereg_list", dereg_list, nixlRegDList)
        self._joined(backends)
        self._core.deregister(dereg_list._type, dereg_list._rows)
        if self._core.pinned:
            unpin(self._core, [desc[:2] for desc in dereg_list])

    # Metadata

    def get_agent_metadata(self) -> bytes:
        if not self.backends:
            raise error(nixlInvalidParamError, "the agent has no backend for peers to reach")
        return self._core.export_metadata(_core.DRAM, None, True, None)

    def get_partial_agent_metadata(
        self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()
    ) -> bytes:
        require("descs", descs, nixlRegDList)
        with_addresses = inc_conn_info or descs.isEmpty()
        return self._core.export_metadata(
            descs._type, descs._rows, with_addresses, self._joined(backends)
        )

    def add_remote_agent(self, metadata: bytes) -> bytes:
        return _as_bytes(self._core.add_peer(metadata))

    def remove_remote_agent(self, agent: Text) -> None:
        with contextlib.suppress(nixlNotFoundError):
            self._core.remove_peer(agent)

    def check_remote_metadata(self, agent: Text, descs: nixlXferDList | None = None) -> bool:
        if descs is None:
            return self._core.check_peer(agent, _core.DRAM, b"")
        require("descs", descs, nixlXferDList)
        return self._core.check_peer(agent, descs._type, descs._rows)

    def make_connection(self, remote_agent: Text, backends: Sequence[str] = ()) -> None:
        self._core.connect(remote_agent, self._joined(backends))

    # Requests. Handles are checked only once using them has failed, to keep the usual path short.

    def prep_xfer_dlist(
        self,
        agent_name: Text,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: Sequence[str] = (),
    ) -> nixl_prepped_dlist_handle:
        names = self._joined(backends)
        peer = None if agent_name in _LOCAL_SIDE else agent_name
        width = xfer_list.shape[1:] if isinstance(xfer_list, np.ndarray) else None
        strided = width == (5,)
        if strided and mem_type is None:
            raise ValueError("mem_type is needed for an N x 5 array")
        if strided or width == (3,):
            rows = checked_array(xfer_list)
            prepared = self._core.prepare(peer, mem_type_named(mem_type), rows, strided)
        else:
            descs = to_list(nixlXferDList, xfer_list, mem_type)
            prepared = self._core.prepare(peer, descs._type, descs._rows, False)
        return nixl_prepped_dlist_handle(prepared, names)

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
        op = self.nixl_ops[operation]
        try:
            xfer = local_xfer_side._list.pick(
                op,
                local_indices,
                remote_xfer_side._list,
                remote_indices,
                notif_msg,
                self._joined(backends)
                if backends
                else local_xfer_side._backends or remote_xfer_side._backends,
                skip_desc_merge,
            )
        except AttributeError:
            require("local_xfer_side", local_xfer_side, nixl_prepped_dlist_handle)
            require("remote_xfer_side", remote_xfer_side, nixl_prepped_dlist_handle)
            raise
        return nixl_xfer_handle(xfer)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: Text,
        notif_msg: Text = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        op = self.nixl_ops[operation]
        require("local_descs", local_descs, nixlXferDList)
        require("remote_descs", remote_descs, nixlXferDList)
        xfer = self._core.create_xfer(
            op,
            local_descs._type,
            local_descs._rows,
            remote_agent,
            remote_descs._type,
            remote_descs._rows,
            notif_msg,
            self._joined(backends),
            True,  # NIXL never merges here, and descCount shows it.
        )
        return nixl_xfer_handle(xfer)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: Text = b"") -> str:
        try:
            return "DONE" if handle._xfer.post(notif_msg) else "PROC"
        except AttributeError:
            require("handle", handle, nixl_xfer_handle)
            raise

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        try:
            return "DONE" if handle._xfer.test() else "PROC"
        except AttributeError:
            require("handle", handle, nixl_xfer_handle)
            raise

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        try:
            handle._xfer.release()
        except AttributeError:
            require("handle", handle, nixl_xfer_handle)
            raise

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        require("handle", handle, nixl_prepped_dlist_handle)
        handle.release()

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        require("handle", handle, nixl_xfer_handle)
        return handle._xfer.describe()["backend"]

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        require("handle", handle, nixl_xfer_handle)
        if not self._telemetry:
            raise error(nixlNoTelemetryError, "set capture_telemetry or NIXL_TELEMETRY_ENABLE")
        return telemetry_of(handle._xfer)

    # Notifications

    def send_notif(
        self, remote_agent_name: Text, notif_msg: Text, backend: str | None = None
    ) -> None:
        names = None if backend is None else self._joined([backend])
        self._core.send(remote_agent_name, notif_msg, names)

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        self._joined(backends)
        return self._inbox.take(backends)

    def update_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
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
        sender, tag = _as_str(remote_agent_name), _as_bytes(lookup_tag)
        with self._notifs_lock:
            messages = self.update_notifs(backends).get(sender, [])
            for position, message in enumerate(messages):
                if message.startswith(tag) if tag_is_prefix else tag in message:
                    del messages[position]
                    return True
        return False

    # What kvferry does not offer

    def send_local_metadata(self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT) -> NoReturn:
        raise not_supported(_EXCHANGE)

    def send_partial_agent_metadata(
        self,
        descs: nixlRegDList,
        inc_conn_info: bool = False,
        backends: Sequence[str] = (),
        ip_addr: str = "",
        port: int = DEFAULT_COMM_PORT,
        label: str = "",
    ) -> NoReturn:
        raise not_supported(_EXCHANGE)

    def fetch_remote_metadata(
        self, remote_agent: Text, ip_addr: str = "", port: int = DEFAULT_COMM_PORT, label: str = ""
    ) -> NoReturn:
        raise not_supported(_EXCHANGE)

    def invalidate_local_metadata(
        self, ip_addr: str = "", port: int = DEFAULT_COMM_PORT
    ) -> NoReturn:
        raise not_supported(_EXCHANGE)

    def query_memory(self, reg_list: Any, backend: str, mem_type: str | None = None) -> NoReturn:
        if backend not in self.backends:
            raise ValueError(f"agent {self.name!r} has not created the backend {backend!r}")
        raise not_supported(f"memory queries on the backend {backend}")

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle) -> NoReturn:
        raise not_supported("cost estimates")

    def get_remote_descs(self, descs: Any, mem_type: str | None = None) -> NoReturn:
        raise not_supported("memory views for GPU kernels")

    def prep_mem_view(self, dlist: Any, *, backends: Sequence[str] | None = None) -> NoReturn:
        raise not_supported("memory views for GPU kernels")

    def release_mem_view(self, mvh: int) -> NoReturn:
        raise not_supported("memory views for GPU kernels")


def _list_or_none(kind: type[DescList], descs: Any, mem_type: str | None) -> DescList | None:
    try:
        return to_list(kind, descs, mem_type)
    except UnusableDescriptors as reason:
        logger.error("%s", reason)
        return None


def _why_unavailable(backend: str) -> str:
    for name, _, _, reason, _ in until_none(_core.backend_describe):
        if name == backend:
            return f"cannot be used: {reason}"
    return "is not installed"


def _as_bytes(text: Text) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else text


def _as_str(text: Text) -> str:
    return text.decode(errors="surrogateescape") if isinstance(text, bytes) else text
