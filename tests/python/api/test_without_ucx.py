"""Where UCX cannot be loaded. It is looked for once, so each test has a process of its own."""

import pytest

from probes import run_script


@pytest.fixture(autouse=True)
def no_ucx(monkeypatch, tmp_path):
    monkeypatch.setenv("KVFERRY_UCX", str(tmp_path / "missing"))


def test_the_listing_says_why():
    result = run_script("""
        import kvferry
        listed = {backend.name: backend for backend in kvferry.backends()}
        assert listed["UCX"].unavailable and listed["UCX"].options == ()
        assert listed["TCP"].unavailable is None and listed["TCP"].options
        assert kvferry.Agent("plain").backends == ("TCP",)
    """)
    assert result.returncode == 0, result.stderr


def test_the_name_ucx_still_works_after_falling_back():
    result = run_script("""
        import numpy as np
        from kvferry import nixl

        ucx = ["UCX"]
        agent = nixl.nixl_agent("alone", nixl.nixl_agent_config(backends=ucx))
        pool = np.arange(16, dtype=np.uint8)
        regions = agent.register_memory([(pool.ctypes.data, 16, 0, "")], "DRAM", backends=ucx)
        halves = [(pool.ctypes.data + offset, 8, 0) for offset in (0, 8)]
        local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", halves, "DRAM", ucx)
        remote = agent.prep_xfer_dlist("alone", halves, "DRAM", ["UCX", "TCP"])
        handle = agent.make_prepped_xfer("READ", local, [0], remote, [1], b"done", ucx)
        agent.transfer(handle)
        while not agent.check_remote_xfer_done("alone", b"done", ucx):
            pass
        assert pool.tolist() == [*range(8, 16)] * 2
        assert agent.query_xfer_backend(handle) == "TCP"
        assert "DRAM_SEG" in agent.get_backend_mem_types("UCX")
        agent.deregister_memory(regions, ucx)
    """)
    assert result.returncode == 0, result.stderr
    assert "using the TCP backend" in result.stderr
