import copy
import itertools
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import kvferry
from kvferry import nixl
from probes import interrupt_at
from remote import TIMEOUT_S, pattern

torch = pytest.importorskip("torch")


def test_tensor_of_a_type_that_numpy_lacks_receives_data(agent, peer, remote):
    tensor = torch.zeros(4, 256, dtype=torch.bfloat16)
    with agent.register(tensor):
        local = agent.prepare(kvferry.Blocks.of(tensor, block_bytes=512))
        far = agent.prepare(remote.blocks(512), peer=peer)
        local.read(torch.arange(4), far, torch.tensor([3, 2, 1, 0])).wait(TIMEOUT_S)
    expected = pattern()[:2048].reshape(4, 512)[::-1]
    assert np.array_equal(tensor.view(torch.uint8).numpy(), expected)


def test_unusable_tensors_are_refused(agent):
    with pytest.raises(kvferry.InvalidError, match="not contiguous"):
        agent.register(torch.zeros(2, 3).T)
    with pytest.raises(kvferry.InvalidError, match="not contiguous"):
        agent.register(torch.zeros(2, 3).to_sparse())
    with pytest.raises(kvferry.UnsupportedError, match="meta"):
        agent.register(torch.zeros(2, device="meta"))


def test_nixl_takes_tensors_and_holds_them_while_registered():
    agent = nixl.nixl_agent("tensors", nixl.nixl_agent_config(backends=["TCP"]))
    source, target = torch.arange(16.0), torch.zeros(16)
    storage = torch.multiprocessing.reductions.StorageWeakRef(source.untyped_storage())
    registered = agent.register_memory([source, target])
    assert list(registered) == [(tensor.data_ptr(), 64, 0, b"") for tensor in (source, target)]
    handle = agent.initialize_xfer(
        "WRITE", agent.get_xfer_descs(source), agent.get_xfer_descs([target]), "tensors"
    )
    del source
    agent.transfer(handle)
    while agent.check_xfer_state(handle) == "PROC":
        pass
    assert torch.equal(target, torch.arange(16.0))
    assert not storage.expired()
    agent.deregister_memory(registered)
    assert storage.expired()
    assert agent.get_xfer_descs(torch.zeros(2, 3).T) is None
    assert agent.get_xfer_descs([target, torch.zeros(2, device="meta")]) is None


def nixl_registrar(describe):
    agent = nixl.nixl_agent("tensors", nixl.nixl_agent_config(backends=["TCP"]))

    def register(tensor):
        descs = agent.register_memory(agent.get_reg_descs(tensor) if describe else tensor)
        return lambda: agent.deregister_memory(descs)

    return register


@pytest.fixture(params=["kvferry", "nixl", "nixl list"])
def register(request, agent):
    """Registers a tensor, and returns what deregisters it."""
    if request.param == "kvferry":
        return lambda tensor: agent.register(tensor).close
    return nixl_registrar(describe=request.param == "nixl list")


MOVES = {
    "queue": ForkingPickler.dumps,
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "share by name": lambda tensor: tensor.untyped_storage()._share_filename_cpu_(),
    "shrink": lambda tensor: tensor.untyped_storage().resize_(0),
    "grow a view": lambda tensor: tensor[:].resize_(1 << 20),
    "out": lambda tensor: torch.ones(1 << 20, out=tensor[:0]),
}


@pytest.mark.parametrize("move", MOVES)
def test_registered_tensor_cannot_be_moved(register, move):
    tensor = torch.zeros(1024)
    address = tensor.data_ptr()
    first, second = register(tensor), register(tensor[:8])
    first()
    with pytest.raises(RuntimeError, match=r"not resizable|registered with kvferry"):
        MOVES[move](tensor)
    assert tensor.data_ptr() == address
    second()


def test_deregistered_tensor_can_be_moved_again(register):
    tensor = torch.zeros(1024)
    register(tensor)()
    assert tensor.resize_(4096).share_memory_().is_shared()


def test_deregistering_leaves_a_numpy_view_protected(register):
    tensor = torch.zeros(1024)
    deregister = register(tensor)
    array = tensor.numpy()
    deregister()
    assert not tensor.untyped_storage().resizable()
    assert array.ctypes.data == tensor.data_ptr()


def test_registered_tensor_can_be_copied_and_a_shared_one_sent(register):
    tensor = torch.arange(8.0).share_memory_()
    address, deregister = tensor.data_ptr(), register(tensor)
    assert ForkingPickler.loads(ForkingPickler.dumps(tensor)).data_ptr() == address
    for duplicate in (copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor))):
        assert torch.equal(duplicate.share_memory_(), tensor)
    deregister()


@pytest.mark.parametrize("part", [torch.Tensor.set_, lambda t: setattr(t, "data", torch.ones(1))])
def test_registered_bytes_outlive_their_tensor(register, part):
    tensor = torch.zeros(1024)
    storage = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
    deregister = register(tensor)
    part(tensor)
    assert not storage.expired()
    deregister()
    assert storage.expired()


def test_array_protects_the_tensor_that_it_views(agent):
    tensor = torch.zeros(1024)
    with agent.register(tensor.numpy()), pytest.raises(RuntimeError, match="registered"):
        tensor.share_memory_()


def test_tensor_that_outgrows_its_storage_is_refused(register):
    tensor = torch.zeros(1024)
    tensor.untyped_storage().resize_(8)
    with pytest.raises((kvferry.InvalidError, nixl.nixlInvalidParamError), match="shrunk"):
        register(tensor)


def test_ctrl_c_never_leaves_a_freed_tensor_registered_with_nixl():
    agent = nixl.nixl_agent("interrupted", nixl.nixl_agent_config(backends=["TCP"]))
    agent.register_memory(torch.zeros(1))
    for step in itertools.count():
        tensor = torch.zeros(16)
        storage = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
        descs = agent.get_reg_descs([(tensor.data_ptr(), tensor.nbytes, 0, "")], "DRAM")
        interrupted = interrupt_at(step, agent.register_memory, tensor)
        del tensor
        if agent.check_remote_metadata("interrupted", descs.trim()):
            assert not storage.expired(), step
            agent.deregister_memory(descs)
        if not interrupted:
            break
    assert step > 100
