"""Storage through NIXL's API, the way its clients use it, and beside NIXL itself."""

import os
import subprocess
import sys
from pathlib import Path

import cache_file
import numpy as np
import pytest
from seaweed import BUCKET
from storing import KIB, TIMEOUT_S, noise, pages

from kvferry import nixl

NIXL = (Path(__file__).parents[3] / "build/nixl/bin/python", "nixl._api")
KVFERRY = (sys.executable, "kvferry.nixl")


def nixl_agent(backend, memory, **options):
    agent = nixl.nixl_agent("me", nixl.nixl_agent_config(backends=[]))
    agent.create_backend(backend, options)
    agent.register_memory([(memory.ctypes.data, memory.size, 3, "")], "DRAM")
    return agent


def start(agent, op, memory, registered):
    local = [(memory.ctypes.data + i * 4 * KIB, 4 * KIB, 3) for i in range(registered.descCount())]
    return agent.initialize_xfer(op, agent.get_xfer_descs(local, "DRAM"), registered.trim(), "me")


def finish(agent, handle):
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    assert state == "DONE"


@pytest.mark.parametrize(("writer", "reader"), [(NIXL, KVFERRY), (KVFERRY, NIXL)])
def test_a_cache_of_one_library_reads_back_with_the_other(tmp_path, writer, reader):
    path, source = tmp_path / "cache", noise(cache_file.PAGES * cache_file.PAGE)
    source.tofile(f"{path}.in")
    for (python, module), op in [(writer, "WRITE"), (reader, "READ")]:
        command = [python, cache_file.__file__, module, op, path]
        subprocess.run(command, check=True, timeout=TIMEOUT_S)
    assert Path(f"{path}.out").read_bytes() == source.tobytes()
    in_file = np.fromfile(path, np.uint8).reshape(-1, cache_file.PAGE)
    assert in_file[cache_file.SLOTS].tobytes() == source.tobytes()


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("POSIX", {"use_uring": "true", "ios_pool_size": "1024", "kernel_queue_size": "8"}),
        ("POSIX", {"use_aio": "true", "use_posix_aio": "false"}),
        ("GDS", {"batch_pool_size": "4", "batch_limit": "64", "max_request_size": "1048576"}),
        ("GDS_MT", {"thread_count": "2"}),
    ],
)
def test_a_batch_of_paths_as_sglang_stores_it(tmp_path, backend, options):
    memory = noise(12 * KIB)
    expected, paths = memory.tobytes(), [tmp_path / f"page:{i}" for i in range(3)]
    agent = nixl_agent(backend, memory, **options)
    assert options.keys() <= agent.get_plugin_params(backend).keys()
    with pytest.raises(nixl.nixlBackendError, match="No such file"):
        agent.register_memory([(0, 4096, 1, f"rw:{tmp_path}/probe")], "FILE")

    for op, flags in [("WRITE", "rw,create,noatime,sync"), ("READ", "ro")]:
        batch = [(0, 4 * KIB, i + 1, f"{flags}:{path}") for i, path in enumerate(paths)]
        registered = agent.register_memory(batch, "FILE")
        finish(agent, start(agent, op, memory, registered))
        agent.deregister_memory(registered)
        if op == "WRITE":
            memory[:] = 0
    assert memory.tobytes() == b"".join(path.read_bytes() for path in paths) == expected

    asked = [(0, 0, 0, str(path)) for path in (paths[0], tmp_path / "probe")]
    facts = paths[0].stat()
    assert agent.query_memory(asked, backend, "FILE") == [
        {"size": "4096", "mode": str(facts.st_mode), "mtime": str(int(facts.st_mtime))},
        None,
    ]


def test_a_failed_registration_is_undone_and_creates_no_file_under_a_taken_id(tmp_path):
    agent = nixl_agent("POSIX", pages(KIB))
    first, second = (f"rw,create:{tmp_path}/{name}" for name in "ab")
    with pytest.raises(nixl.nixlBackendError, match=r"/b' cannot have id 5, which is file '.*/a'"):
        agent.register_memory([(0, 0, 5, first), (0, 9, 5, second)], "FILE")
    assert os.listdir(tmp_path) == ["a"]
    agent.register_memory([(0, 9, 5, second)], "BLOCK")
    agent.register_memory([(0, 9, 5, second)], "FILE")
    with pytest.raises(nixl.nixlInvalidParamError, match="'fast' is none of the flags"):
        agent.register_memory([(0, 9, 6, f"rw,fast:{tmp_path}/a")], "FILE")


@pytest.mark.parametrize("flags", ["rw", "ro,sync", "rw,sync,direct"])
def test_an_id_keeps_the_flags_that_it_was_registered_with(tmp_path, flags):
    memory = noise(4 * KIB)
    agent = nixl_agent("POSIX", memory)
    registered = agent.register_memory([(0, 4 * KIB, 5, f"rw,create,sync:{tmp_path}/a")], "FILE")
    with pytest.raises(nixl.nixlBackendError, match=r"/a' already has id 5 with other flags"):
        agent.register_memory([(0, 4 * KIB, 5, f"{flags}:{tmp_path}/a")], "FILE")
    agent.register_memory([(0, 4 * KIB, 5, f"rw,sync:{tmp_path}/a")], "FILE")
    finish(agent, start(agent, "WRITE", memory, registered))
    assert (tmp_path / "a").read_bytes() == memory.tobytes()


def test_one_miss_does_not_waste_the_batch(server, amazon_client, key):
    memory = pages(12 * KIB)
    agent = nixl_agent("OBJ", memory, **server.options)
    for name in (key, "77"):
        amazon_client.put_object(Bucket=BUCKET, Key=name, Body=b"\5" * 4 * KIB)
    batch = [(0, 4 * KIB, 1, key), (0, 4 * KIB, 2, f"{key}-missing"), (0, 4 * KIB, 77, "")]
    found = agent.query_memory(batch, "OBJ", "OBJ")
    assert [each and each["size"] for each in found] == ["4096", None, "4096"]

    handle = start(agent, "READ", memory, agent.register_memory(batch, "OBJ"))
    with pytest.raises(nixl.nixlBackendError, match="missing"):
        finish(agent, handle)
    assert agent.get_xfer_failures(handle) == {1: nixl.nixlNotFoundError}
    assert memory.reshape(3, -1).min(axis=1).tolist() == [5, 0, 5]


def test_what_storage_lacks_fails_as_in_nixl(tmp_path):
    memory = pages(4 * KIB)
    agent = nixl_agent("POSIX", memory)
    registered = agent.register_memory([(0, 4 * KIB, 1, f"rw,create:{tmp_path}/f")], "FILE")
    handle = start(agent, "WRITE", memory, registered)
    for kind, call in [
        (nixl.nixlBackendError, lambda: agent.transfer(handle, b"message")),
        (nixl.nixlNotSupportedError, lambda: agent.estimate_xfer_cost(handle)),
        (nixl.nixlInvalidParamError, agent.get_agent_metadata),
        (nixl.nixlBackendError, agent.get_new_notifs),
    ]:
        with pytest.raises(kind):
            call()
    finish(agent, handle)
    assert agent.query_xfer_backend(handle) == "POSIX"
