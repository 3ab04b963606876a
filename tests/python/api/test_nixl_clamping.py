"""NIXL's interface clamps a tuning value that kvferry's own refuses."""

import os

import pytest

import kvferry
from kvferry import nixl
from kvferry.nixl._bindings import nixlBackendError


@pytest.fixture
def bare(monkeypatch):
    monkeypatch.setenv("KVFERRY_SPRAY_INTERFACES", "lo")
    return nixl.nixl_agent("bare", nixl.nixl_agent_config(backends=[]))


@pytest.mark.parametrize(
    ("backend", "option", "value", "used"),
    [
        ("TCP", "num_workers", "0", 1),
        ("TCP", "streams", " 17 ", 16),
        ("TCP", "split_batch_size", "9" * 30, 2**32 - 1),
        ("TCP", "num_threads", "-4", 0),
        ("POSIX", "thread_count", "1000", 256),
        ("GDS", "batch_limit", "4096", 1024),
        ("OBJ", "max_attempts", "5000", 1000),
    ],
)
def test_the_nearest_value_is_used(bare, capfd, backend, option, value, used):
    bare.create_backend(backend, {option: value})
    (warning,) = (line for line in capfd.readouterr().err.splitlines() if option in line)
    assert f"{option} of backend {backend} is {value.strip()}," in warning
    assert warning.endswith(f"using {used}")
    with pytest.raises(kvferry.BackendError, match=f"{option}.*it takes [0-9]"):
        kvferry.Agent("strict", backends={backend: {option: value}})


def test_the_configurations_threads_are_clamped(capfd):
    before = set(os.listdir("/proc/self/task"))
    agent = nixl.nixl_agent("many", nixl.nixl_agent_config(num_threads=500, backends=["TCP"]))
    assert "using 63" in capfd.readouterr().err
    assert 64 <= len(set(os.listdir("/proc/self/task")) - before) < 80
    del agent


def test_a_value_in_range_passes_in_silence(bare, capfd):
    bare.create_backend("TCP", {"streams": "16", "num_workers": "1"})
    assert "using" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("paths", text) for text in ("many", "-", "999x", "9 99", "1e9", "")),
        ("gid_index", "256"),
        ("service_level", "16"),
        ("ip_version", "7"),
    ],
)
def test_what_is_no_number_or_no_tuning_is_refused(bare, option, value):
    with pytest.raises(nixlBackendError, match=option):
        bare.create_backend("SPRAY", {option: value})


def test_uccls_variable_is_clamped_and_kvferrys_is_not(bare, capfd, monkeypatch):
    monkeypatch.setenv("UCCL_CHUNK_SIZE_KB", "4096")
    with pytest.raises(kvferry.BackendError, match="UCCL_CHUNK_SIZE_KB"):
        kvferry.Agent("strict", backends=["SPRAY"])
    bare.create_backend("UCCL")
    assert "UCCL_CHUNK_SIZE_KB is 4096, and kvferry takes 4 to 1024" in capfd.readouterr().err
    monkeypatch.setenv("KVFERRY_TCP_STREAMS", "17")
    with pytest.raises(nixlBackendError, match="KVFERRY_TCP_STREAMS"):
        bare.create_backend("TCP")
