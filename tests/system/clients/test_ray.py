"""Ray Direct Transport, with tensor_transport="nixl", between two actors."""

import os

import pytest
import ray
import torch
from evidence import TIMEOUT_S
from ray.experimental import register_nixl_memory_pool, set_target_for_ref, wait_tensor_freed

ELEMENTS = 300_001


def noise(seed):
    return torch.randn(ELEMENTS, generator=torch.Generator().manual_seed(seed))


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Actor:
    def pid(self):
        return os.getpid()

    @ray.method(tensor_transport="nixl")
    def produce(self, seeds):
        return [noise(seed) for seed in seeds]

    def put(self, seed):
        self.kept = noise(seed)
        return [ray.put(self.kept, _tensor_transport="nixl")]

    def await_release(self):
        wait_tensor_freed(self.kept, timeout=TIMEOUT_S)

    def use_pool(self):
        register_nixl_memory_pool(16 << 20, torch.device("cpu"))

    def consume(self, tensors):
        return [tensor.numpy() for tensor in tensors]

    def get_in_place(self, references):
        target = torch.zeros(ELEMENTS)
        set_target_for_ref(references[0], [target])
        ray.get(references[0])
        return target.numpy()


def expected(seed):
    return noise(seed).numpy()


def get(reference):
    return ray.get(reference, timeout=5 * TIMEOUT_S)


@pytest.fixture(scope="module")
def actors(counters):
    # The actors import this module.
    os.environ["PYTHONPATH"] = os.path.dirname(__file__)
    ray.init(
        address="local",
        num_cpus=1,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
    )
    source, sink = Actor.remote(), Actor.remote()
    yield source, sink, get([source.pid.remote(), sink.pid.remote()])
    ray.shutdown()


def check_passing(actors, counters, seeds):
    source, sink, pids = actors
    with counters.expect(*pids, read=len(seeds) * ELEMENTS * 4):
        arrived = get(sink.consume.remote(source.produce.remote(seeds)))
    assert [array.tobytes() for array in arrived] == [expected(seed).tobytes() for seed in seeds]


def test_result_of_one_actor_is_argument_of_another(actors, counters):
    check_passing(actors, counters, [1, 2, 3])


def test_put_and_get_while_the_source_frees_and_registers(actors, counters):
    # Each freed object makes the sink remove its peer and add it again.
    source, sink, pids = actors
    for seed in range(10, 20):
        with counters.expect(*pids, read=ELEMENTS * 4):
            arrived = get(sink.get_in_place.remote(source.put.remote(seed)))
        assert arrived.tobytes() == expected(seed).tobytes()
        get(source.await_release.remote())


def test_memory_pool(actors, counters):
    source, _, _ = actors
    get(source.use_pool.remote())
    check_passing(actors, counters, [4, 5])
