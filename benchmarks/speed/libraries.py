"""Each library behind the same few calls."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.runner import nixl_api
from benchmarks.speed.engines import SpeedEngine
from benchmarks.speed.pool import Numbers, Pool

Request = Callable[[], None]


@dataclass(frozen=True)
class Layout:
    """Where each block of the two pools begins, and its length."""

    local: Numbers
    remote: Numbers
    lengths: Numbers


class Nixl:
    """NIXL's Python interface, on NIXL or on kvferry."""

    def __init__(self, engine: SpeedEngine, role: str, pool: Pool) -> None:
        api = nixl_api.load(engine.library)
        has_thread = role in engine.progress_threads
        self.needs_polling = not has_thread
        self._agent = api.nixl_agent(role, api.nixl_agent_config(has_thread, backends=[]))
        self._agent.create_backend(engine.backend, {})
        self._agent.register_memory([(pool.address, pool.size, 0, "")], "DRAM")
        self._lists: list[Any] = []
        self._notifications = 0

    def metadata(self) -> Any:
        return self._agent.get_agent_metadata()

    def add_peer(self, metadata: Any) -> None:
        self._agent.add_remote_agent(metadata)

    def prepare(self, layout: Layout) -> None:
        while self._lists:
            self._agent.release_dlist_handle(self._lists.pop())
        for owner, starts in (("NIXL_INIT_AGENT", layout.local), ("target", layout.remote)):
            rows = nixl_api.rows_of(0, starts, layout.lengths)
            self._lists.append(self._agent.prep_xfer_dlist(owner, rows, "DRAM"))

    def request(self, operation: str, local: Numbers, remote: Numbers) -> Request:
        agent, (our_list, their_list) = self._agent, self._lists
        ours, theirs = local.astype(np.int32), remote.astype(np.int32)

        def run() -> None:
            handle = agent.make_prepped_xfer(operation, our_list, ours, their_list, theirs, b"sent")
            nixl_api.transfer(agent, handle)
            agent.release_xfer_handle(handle)

        return run

    def poll(self) -> None:
        for messages in self._agent.get_new_notifs().values():
            self._notifications += len(messages)

    def await_notifications(self, count: int) -> None:
        self.poll()
        while self._notifications < count:
            self.poll()
        if self._notifications != count:
            raise RuntimeError(f"{count} requests gave {self._notifications} notifications")
        self._notifications = 0


class Mooncake:
    """The Transfer Engine's batch calls. It sends no notification."""

    needs_polling = False

    def __init__(self, engine: SpeedEngine, role: str, pool: Pool) -> None:
        self._mooncake = importlib.import_module("mooncake.engine").TransferEngine()
        if self._mooncake.initialize("127.0.0.1", "P2PHANDSHAKE", engine.backend, ""):
            raise RuntimeError(f"Mooncake's {role} did not start")
        if self._mooncake.register_memory(pool.address, pool.size):
            raise RuntimeError(f"Mooncake's {role} did not register its pool")

    def metadata(self) -> Any:
        return f"127.0.0.1:{self._mooncake.get_rpc_port()}"

    def add_peer(self, metadata: Any) -> None:
        self._target = metadata

    def prepare(self, layout: Layout) -> None:
        self._layout = layout

    def request(self, operation: str, local: Numbers, remote: Numbers) -> Request:
        layout, call = (
            self._layout,
            getattr(self._mooncake, f"batch_transfer_sync_{operation.lower()}"),
        )
        columns = layout.local[local], layout.remote[remote], layout.lengths[local]
        arguments = self._target, *(column.tolist() for column in columns)

        def run() -> None:
            if status := call(*arguments):
                raise RuntimeError(f"a {operation} ended with status {status}")

        return run

    def poll(self) -> None:
        pass

    def await_notifications(self, count: int) -> None:
        pass
