"""Dynamo's nixl_connect, between two processes."""

import asyncio
import os
import random

import pytest
import torch
from dynamo.nixl_connect import Connector, Descriptor, OperationStatus, RdmaMetadata
from evidence import TIMEOUT_S
from other_process import in_other_process

SIZES = [1, 4097, 3 << 20]

# Dynamo releases and deregisters in finalizers, where a failure is only a warning.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def random_tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(256, (size,), dtype=torch.uint8, generator=generator) for size in SIZES]


def describe(buffers):
    descriptors = [Descriptor(buffer) for buffer in buffers]
    return descriptors if len(descriptors) > 1 else descriptors[0]


class Worker:
    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._connector = Connector()

    def _run(self, coroutine):
        return self._loop.run_until_complete(asyncio.wait_for(coroutine, TIMEOUT_S))

    def _complete(self, operation):
        with operation:
            self._run(operation.wait_for_completion())
            assert operation.status == OperationStatus.COMPLETE

    def offer(self, kind, buffers):
        self._buffers = buffers
        self._offer = self._run(getattr(self._connector, f"create_{kind}")(describe(buffers)))
        return self._offer.metadata().model_dump_json()

    def await_notification(self):
        self._complete(self._offer)
        return self._buffers

    def read(self, offer, buffers):
        metadata = RdmaMetadata.model_validate_json(offer)
        self._complete(self._run(self._connector.begin_read(metadata, describe(buffers))))

    def write(self, offer, buffers):
        metadata = RdmaMetadata.model_validate_json(offer)
        self._complete(self._run(self._connector.begin_write(describe(buffers), metadata)))


@pytest.fixture(scope="module")
def workers():
    with in_other_process(Worker) as far:
        yield Worker(), far


# Each operation registers its memory and adds its peer anew, often at the same addresses.
@pytest.mark.parametrize("seed", range(3))
def test_read(workers, counters, seed):
    near, far = workers
    sent, arrived = random_tensors(seed), random_tensors(seed + 100)
    with counters.expect(os.getpid(), far.pid, read=sum(SIZES)):
        near.read(far.offer("readable", sent), arrived)
        far.await_notification()
    assert list(map(torch.equal, arrived, sent)) == [True] * len(SIZES)


@pytest.mark.parametrize("seed", range(3))
def test_write(workers, counters, seed):
    near, far = workers
    sent = random_tensors(seed)
    with counters.expect(os.getpid(), far.pid, written=sum(SIZES)):
        near.write(far.offer("writable", random_tensors(seed + 100)), sent)
        arrived = far.await_notification()
    assert list(map(torch.equal, arrived, sent)) == [True] * len(SIZES)


def test_read_of_a_bytes_object(workers, counters):
    near, far = workers
    sent = random.Random(0).randbytes(100_003)
    arrived = torch.zeros(len(sent), dtype=torch.uint8)
    with counters.expect(os.getpid(), far.pid, read=len(sent)):
        near.read(far.offer("readable", [sent]), [arrived])
        far.await_notification()
    assert arrived.numpy().tobytes() == sent
