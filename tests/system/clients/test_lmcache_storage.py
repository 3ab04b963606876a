"""LMCache's NIXL storage backend: its pool of files or objects, and its file or object per key."""

import asyncio
import os
import threading

import pytest
import torch
from evidence import eventually
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
from lmcache.inprocess.v1.storage_backend.nixl_storage_backend import NixlStorageBackend
from lmcache.utils import CacheEngineKey
from lmcache.v1.memory_management import MemoryFormat
from seaweed import Seaweed

CHUNK_TOKENS, CHUNKS = 16, 6
KV_SHAPE = (4, 2, CHUNK_TOKENS, 2, 128)
CHUNK_SHAPE = torch.Size([2, 4, CHUNK_TOKENS, 256])
CHUNK_BYTES = CHUNK_SHAPE.numel() * 2
POOL, BY_KEY = 8, 0


@pytest.fixture(scope="module")
def server():
    with Seaweed() as server:
        yield server


@pytest.fixture(scope="module")
def loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def open_storage(request, loop, tmp_path, counters):
    def open_storage(backend, pool_size, **extra):
        if backend not in ("POSIX", "OBJ") and counters.library == "nixl":
            pytest.skip("NIXL's GDS needs a GPU")
        if backend == "OBJ":
            options = request.getfixturevalue("server").options
            extra["nixl_backend_params"] = options | {"scheme": "http", "req_checksum": "required"}
        usual = {"enable_nixl_storage": True, "nixl_path": str(tmp_path)}
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=CHUNK_TOKENS,
            local_cpu=False,
            max_local_cpu_size=64 * CHUNK_BYTES / 2**30,
            save_unfull_chunk=False,
            nixl_buffer_device="cpu",
            extra_config=usual | {"nixl_backend": backend, "nixl_pool_size": pool_size} | extra,
        )
        metadata = LMCacheMetadata(
            "org/model", 1, 1, 0, 0, torch.bfloat16, KV_SHAPE, chunk_size=CHUNK_TOKENS
        )
        memory = LocalCPUBackend(config, metadata)
        storage = NixlStorageBackend.CreateNixlStorageBackend(config, loop, metadata, memory)
        request.addfinalizer(storage.close)
        return storage

    return open_storage


def new_keys(count):
    hashes = (int.from_bytes(os.urandom(7)) for _ in range(count))
    return [CacheEngineKey("org/model", 1, 0, each, torch.bfloat16) for each in hashes]


def put(storage, keys):
    """Gives what was stored, and wipes LMCache's own copy."""
    chunks = [storage.allocate(CHUNK_SHAPE, torch.bfloat16, MemoryFormat.KV_2LTD) for _ in keys]
    stored = [chunk.tensor.normal_().clone() for chunk in chunks]
    storage.batched_submit_put_task(keys, chunks)
    eventually(lambda: not any(map(storage.exists_in_put_tasks, keys)), "the chunks to be stored")
    for chunk in chunks:
        chunk.tensor.zero_()
        chunk.ref_count_down()
    return stored


def get(storage, keys):
    found = []
    for chunk in storage.batched_get_blocking(keys):
        found.append(None if chunk is None else chunk.tensor.clone())
        if chunk is not None:
            chunk.ref_count_down()
    return found


@pytest.mark.parametrize(
    ("backend", "pool_size", "extra"),
    [
        ("POSIX", POOL, {}),
        ("POSIX", BY_KEY, {"use_direct_io": True, "nixl_async_put": True}),
        ("GDS", POOL, {"use_direct_io": True}),
        ("GDS_MT", BY_KEY, {}),
        ("OBJ", POOL, {}),
        ("OBJ", BY_KEY, {"nixl_async_put": True}),
    ],
)
def test_chunks_come_back_from_storage(open_storage, counters, backend, pool_size, extra):
    storage, keys = open_storage(backend, pool_size, **extra), new_keys(CHUNKS)
    assert not storage.contains(keys[0])
    with counters.expect(os.getpid(), written=CHUNKS * CHUNK_BYTES, read=CHUNKS * CHUNK_BYTES):
        stored = put(storage, keys)
        assert storage.batched_contains([*keys, *new_keys(1)]) == CHUNKS
        found = get(storage, keys)
    assert torch.equal(torch.stack(found), torch.stack(stored))


def test_a_missing_object_is_a_miss(open_storage):
    storage, keys = open_storage("OBJ", BY_KEY), new_keys(2)
    (stored,) = put(storage, keys[:1])
    assert get(storage, keys[1:]) == [None]
    assert torch.equal(get(storage, keys[:1])[0], stored)


def test_a_file_that_was_cut_short_is_a_miss(open_storage, counters, tmp_path):
    if counters.library == "nixl":
        pytest.skip("NIXL may report a short read as done")
    storage, keys = open_storage("POSIX", BY_KEY), new_keys(1)
    put(storage, keys)
    (file,) = tmp_path.iterdir()
    os.truncate(file, CHUNK_BYTES // 2)
    assert get(storage, keys) == [None]
