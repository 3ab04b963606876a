import contextlib
import multiprocessing
import os
import shutil
from pathlib import Path

import pytest
from scraped_host import Host, serve

import kvferry


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    yield host
    host.stop()
    for end in host.lifeline:
        os.close(end)
    for directory in Path("/dev/shm").glob(f"kvferry-metrics-{os.geteuid()}-*-{host.port}"):
        shutil.rmtree(directory)


@pytest.fixture
def start(host, monkeypatch):
    """Makes an agent in this process, which the host's port shows, and registers its buffers."""
    for name, value in host.settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("KVFERRY_SPRAY_INTERFACES", "lo")
    with contextlib.ExitStack() as stack:

        def start(name, *buffers, backends=("TCP",), exports=True, **options):
            monkeypatch.setenv("NIXL_TELEMETRY_ENABLE", "y" if exports else "n")
            agent = stack.enter_context(kvferry.Agent(name, backends=backends, **options))
            if buffers:
                stack.enter_context(agent.register(*buffers))
            return agent

        yield start


@pytest.fixture
def spawn(start):
    """Starts serve() in a process. Returns that, its pipe, and its metadata and blocks."""
    children = []

    def spawn(name, on_gpu=False):
        context = multiprocessing.get_context("spawn")
        pipe, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, name, on_gpu))
        process.start()
        theirs.close()
        children.append((process, pipe))
        return process, pipe, pipe.recv()

    yield spawn
    for process, pipe in children:
        process.kill()
        process.join()
        pipe.close()
