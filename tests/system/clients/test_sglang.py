"""SGLang's NIXL backend for disaggregation: its managers, sender, receiver and bootstrap server."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from evidence import eventually
from other_process import in_other_process
from sglang.srt.disaggregation.base.conn import KVArgs, KVPoll
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.disaggregation.nixl import conn
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish
from sglang.srt.server_args import ServerArgs

HOST, PORT = "127.0.0.1", 8998
BOOTSTRAP = f"{HOST}:{PORT}"
BUFFERS, PAGES, PAGE_TOKENS, KV_HEADS = 8, 64, 16, 4
PAGE_BYTES = PAGE_TOKENS * KV_HEADS * 128
AUX_SLOTS, AUX_BYTES = 8, 64


class Rank:
    """What SGLang's scheduler, which needs a GPU, would set up: here over host memory."""

    def __init__(self, mode):
        os.environ["SGLANG_HOST_IP"] = HOST
        server_args = ServerArgs(
            model_path="dummy",
            device="cpu",
            host=HOST,
            page_size=PAGE_TOKENS,
            disaggregation_mode=mode,
            disaggregation_transfer_backend="nixl",
            disaggregation_bootstrap_port=PORT,
        )
        server_args.resolve_once()
        publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
        get_parallel().override_permanently(pp_group=SimpleNamespace(world_size=1, rank_in_group=0))
        self.cache = np.zeros((BUFFERS, PAGES, PAGE_BYTES), np.uint8)
        self.aux = np.zeros((AUX_SLOTS, AUX_BYTES), np.uint8)
        if mode == "prefill":
            self.bootstrap = conn.NixlKVBootstrapServer(HOST, PORT)
        self.manager = conn.NixlKVManager(self._kv_args(), DisaggregationMode(mode), server_args)

    def _kv_args(self):
        args = KVArgs()
        for field in KVArgs.__annotations__:
            if field.startswith("state_"):
                setattr(args, field, [])
        vars(args).update(
            kv_data_ptrs=[buffer.ctypes.data for buffer in self.cache],
            kv_data_lens=[PAGES * PAGE_BYTES] * BUFFERS,
            kv_item_lens=[PAGE_BYTES] * BUFFERS,
            kv_data_mem_kinds=["DRAM"] * BUFFERS,
            kv_layer_ids=[],
            kv_cache_dtype_str="bfloat16",
            kv_head_num=KV_HEADS,
            total_kv_head_num=KV_HEADS,
            page_size=PAGE_TOKENS,
            aux_data_ptrs=[self.aux.ctypes.data],
            aux_data_lens=[self.aux.nbytes],
            aux_item_lens=[AUX_BYTES],
            ib_device="",
            engine_rank=0,
            gpu_id=0,
            pp_rank=0,
            system_dp_rank=0,
            prefill_start_layer=0,
            prefill_end_layer=None,
            rust_http_port=None,
        )
        return args

    def fill(self, seed):
        noise = np.random.default_rng(seed)
        for array in self.cache, self.aux:
            array[:] = noise.integers(0, 256, array.shape, np.uint8)
        return self.contents()

    def contents(self):
        return self.cache.copy(), self.aux.copy()

    def ask(self, room, pages, aux_slot):
        eventually(lambda: self.manager.try_ensure_parallel_info(BOOTSTRAP), "the prefiller")
        self.side = conn.NixlKVReceiver(self.manager, BOOTSTRAP, room)
        self.side.init(prefill_dp_rank=0)
        self.side.send_metadata(pages, aux_slot)

    def open_room(self, room):
        self.side = conn.NixlKVSender(self.manager, BOOTSTRAP, room)

    def send(self, chunks, aux_slot):
        self.await_state(KVPoll.WaitingForInput)
        self.side.init(sum(map(len, chunks)), aux_slot)
        for chunk in chunks:
            self.side.send(chunk)

    def await_state(self, state=KVPoll.Success):
        eventually(lambda: self.side.poll() in (state, KVPoll.Failed), f"state {state}")
        if self.side.poll() == KVPoll.Failed:
            self.side.failure_exception()


@pytest.fixture(scope="module")
def ranks():
    # The prefill manager has a thread that never ends, on either library.
    with in_other_process(Rank, "prefill", exits=False) as prefill:
        yield prefill, Rank("decode")


@pytest.mark.parametrize(("room", "chunks"), [(1, 1), (2, 3)], ids=["whole", "chunked"])
def test_prefill_writes_pages_to_decode(ranks, counters, room, chunks):
    prefill, decode = ranks
    cache, aux = prefill.fill(room)
    expected_cache, expected_aux = decode.fill(room + 100)
    order = np.random.default_rng(room)
    source, target = (order.permutation(PAGES)[:40].astype(np.int32) for _ in range(2))

    size = BUFFERS * len(source) * PAGE_BYTES + AUX_BYTES
    with counters.expect(prefill.pid, os.getpid(), written=size):
        prefill.open_room(room)
        decode.ask(room, target, 5)
        prefill.send(np.array_split(source, chunks), 2)
        decode.await_state()
        arrived_cache, arrived_aux = decode.contents()
        prefill.await_state()

    expected_cache[:, target] = cache[:, source]
    expected_aux[5] = aux[2]
    assert np.array_equal(arrived_cache, expected_cache)
    assert np.array_equal(arrived_aux, expected_aux)
