"""What depends on how a wheel's libraries find each other, in both kinds of wheel."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from installation import CHECKOUT, SHORT_BENCH, TIMEOUT_S, run

THROUGH_THE_C_WRAPPER = """
import ctypes as c
capi = c.CDLL("libnixl_capi.so")
agent, types, params, backend = (c.c_void_p() for _ in range(4))
assert capi.nixl_capi_create_agent(b"agent", c.byref(agent)) == 0
assert capi.nixl_capi_get_plugin_params(agent, b"UCX", c.byref(types), c.byref(params)) == 0
assert capi.nixl_capi_create_backend(agent, b"UCX", params, c.byref(backend)) == 0
assert capi.nixl_capi_destroy_agent(agent) == 0
"""

THROUGH_ETCD = """
import time
from kvferry.nixl import nixl_agent
sender, fetcher = nixl_agent("sender"), nixl_agent("fetcher")
assert not fetcher.check_remote_metadata("sender")
sender.send_local_metadata()
fetcher.fetch_remote_metadata("sender")
deadline = time.monotonic() + 120
while not fetcher.check_remote_metadata("sender"):
    assert time.monotonic() < deadline
    time.sleep(0.01)
"""

THROUGH_STORAGE = """
import tempfile, kvferry
for backend in ("POSIX", "GDS", "GDS_MT", "OBJ"):
    with kvferry.Agent("me", backends=[backend]) as agent, tempfile.TemporaryFile() as file:
        stored = agent.register_object("k") if backend == "OBJ" else agent.register_file(file)
        source, back = bytearray(b"cache"), bytearray(5)
        agent.register(source, back)
        agent.write(source, "me", stored.blocks(5)).wait(120)
        agent.read(back, "me", stored.blocks(5)).wait(120)
        assert back == source
"""

# UCX hooks the C library by overwriting the start of its functions.
WATCHING_MUNMAP = """
import ctypes, kvferry
munmap = ctypes.CDLL("libc.so.6").munmap
before = ctypes.string_at(munmap, 16)
with kvferry.Agent("agent", backends=["UCX"]) as agent, agent.register(bytearray(4096)):
    assert ctypes.string_at(munmap, 16) == before
"""


@pytest.fixture
def etcd():
    """The variable that names a running etcd."""
    command = [sys.executable, CHECKOUT / "tests/support/store_servers.py", "etcd"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        name, endpoint = server.stdout.readline().strip().split("=")
        yield {name: endpoint}
        server.communicate(timeout=TIMEOUT_S)


def test_info_says_whether_rdma_is_missing(installed):
    missing = installed.run("kvferry", "info").stdout.partition("Missing from")[2]
    is_release = (installed.site / "kvferry.libs").exists()
    assert ("  nothing\n" if is_release else "  RDMA through UCX\n") in missing


def test_the_c_wrapper_opens_ucx(installed):
    folder = installed.package / "capi"
    installed.run("python", "-c", THROUGH_THE_C_WRAPPER, LD_LIBRARY_PATH=str(folder))


def test_metadata_passes_through_etcd(installed, etcd):
    installed.run("python", "-c", THROUGH_ETCD, **etcd)


def test_bench_finds_its_json_module(installed):
    (row,) = json.loads(installed.run("kvferry", *SHORT_BENCH, "--format=json").stdout)
    assert row["route"] == "relay"


def test_ucx_installs_no_memory_hooks(installed):
    installed.run("python", "-c", WATCHING_MUNMAP)


def test_every_storage_backend_moves_bytes(installed):
    server = CHECKOUT / "tests/support/seaweed.py"
    installed.run("python", server, installed.bin / "python", "-c", THROUGH_STORAGE)


def test_a_plugin_builds_from_the_installed_headers_and_moves_bytes(installed, tmp_path):
    program = "import kvferry; print(kvferry.get_include())"
    include = Path(installed.run("python", "-c", program).stdout.strip())
    assert include.is_relative_to(installed.package)
    shipped = {header.name for header in include.glob("kvferry/*.h")}
    assert shipped == {header.name for header in CHECKOUT.glob("include/kvferry/*.h")}

    flags = ("-shared", "-fPIC", "-D_GNU_SOURCE", "-Wall", "-Werror", f"-I{include}")
    inputs = (CHECKOUT / "examples/backend/unix.c", include.parent / "libkvferry.so.0")
    run("cc", *flags, *inputs, "-o", tmp_path / "libkvferry_plugin_unix.so")
    doctor = ("kvferry", "doctor", "--only=routes", "--backend=UNIX")
    assert "a Unix socket" in installed.run(*doctor, KVFERRY_PLUGIN_DIR=str(tmp_path)).stdout
