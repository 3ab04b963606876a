"""LMCache's two NIXL channels: the one inside an engine, and the one between cache servers."""

import os
import random

import pytest
import torch
from evidence import eventually
from lmcache.inprocess.v1.transfer_channel import CreateTransferChannel
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.transfer_channel import create_transfer_channel_context
from lmcache.v1.memory_allocators.paged_tensor_memory_allocator import PagedTensorMemoryAllocator
from other_process import in_other_process

PAGES = 64
PAGE_SHAPE = torch.Size([2, 4, 16, 256])
PAGE_BYTES = PAGE_SHAPE.numel() * 2
CHANNEL_URL = "127.0.0.1:7300"
FAR_SERVER_URL = "127.0.0.1:7301"
NEAR_SERVER_URL = "127.0.0.1:7302"


class Cache:
    def __init__(self, channel_url, server_url):
        self.pages = torch.zeros(PAGES, PAGE_BYTES, dtype=torch.uint8)
        allocator = PagedTensorMemoryAllocator(self.pages, [PAGE_SHAPE], [torch.bfloat16])
        self.objects = allocator.batched_allocate(PAGE_SHAPE, torch.bfloat16, PAGES)
        self.channel = CreateTransferChannel(
            "nixl",
            async_mode=False,
            role="both",
            buffer_ptr=self.pages.data_ptr(),
            buffer_size=self.pages.nbytes,
            align_bytes=PAGE_BYTES,
            # It becomes the device id of host memory.
            tp_rank=1,
            peer_init_url=channel_url,
            device="cpu",
            backends=["UCX"],
        )
        memory = L1MemoryDesc(self.pages.data_ptr(), self.pages.nbytes, align_bytes=4096)
        self.server = create_transfer_channel_context("nixl", memory, server_url, server_url)

    def fill(self, seed):
        self.pages.random_(generator=torch.Generator().manual_seed(seed))
        return self.contents()

    def contents(self):
        return self.pages.clone()

    def close(self):
        self.server.close()
        for page in self.objects:
            page.ref_count_down()


@pytest.fixture(scope="module")
def caches():
    with in_other_process(Cache, CHANNEL_URL, FAR_SERVER_URL) as far:
        near = Cache(None, NEAR_SERVER_URL)
        far.contents()
        near.channel.lazy_init_peer_connection("near", "far", CHANNEL_URL)
        yield near, far
        near.close()
        near.channel.close()
        far.close()


def pick_pages(seed):
    choices = random.Random(seed)
    return choices.sample(range(PAGES), 20), choices.sample(range(PAGES), 20)


def test_channel_writes(caches, counters):
    near, far = caches
    source, expected = near.fill(1), far.fill(2)
    local, remote = pick_pages(1)
    with counters.expect(os.getpid(), far.pid, written=len(local) * PAGE_BYTES):
        near.channel.batched_write(
            [near.objects[page] for page in local], {"receiver_id": "far", "remote_indexes": remote}
        )
    expected[remote] = source[local]
    assert torch.equal(far.contents(), expected)


def test_channel_reads(caches, counters):
    near, far = caches
    expected, source = near.fill(3), far.fill(4)
    local, remote = pick_pages(2)
    with counters.expect(os.getpid(), far.pid, read=len(local) * PAGE_BYTES):
        near.channel.batched_read(
            [near.objects[page] for page in local], {"sender_id": "far", "remote_indexes": remote}
        )
    expected[local] = source[remote]
    assert torch.equal(near.contents(), expected)


def test_server_reads_from_its_peer(caches, counters):
    near, far = caches
    expected, source = near.fill(5), far.fill(6)
    local, remote = pick_pages(3)

    def addresses(pages):
        spans = [(page * PAGE_BYTES, PAGE_BYTES) for page in pages]
        return near.server.get_transfer_channel_address(spans)

    with counters.expect(os.getpid(), far.pid, read=len(local) * PAGE_BYTES):
        client = near.server.get_transfer_channel_client(FAR_SERVER_URL)
        task = client.submit_read(addresses(local), addresses(remote))
        succeeded = eventually(lambda: client.query_read_status(task).succeeded_mask, "the read")
    assert succeeded == [True] * len(local)
    expected[local] = source[remote]
    assert torch.equal(near.contents(), expected)
