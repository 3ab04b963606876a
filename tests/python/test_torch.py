import numpy as np
import pytest

import kvferry
from kvferry import nixl
from remote import PATIENCE, pattern

torch = pytest.importorskip("torch")


def test_tensor_of_a_type_that_numpy_lacks_receives_data(agent, peer, remote):
    tensor = torch.zeros(4, 256, dtype=torch.bfloat16)
    with agent.register(tensor):
        local = agent.prepare(kvferry.Blocks.of(tensor, block_bytes=512))
        far = agent.prepare(remote.blocks(512), peer=peer)
        local.read(torch.arange(4), far, torch.tensor([3, 2, 1, 0])).wait(PATIENCE)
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
