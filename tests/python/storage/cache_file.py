"""Writes or reads a cache file through NIXL's API.

Usage: cache_file.py MODULE WRITE|READ PATH. The pages come from PATH.in, or go to PATH.out.
"""

import importlib
import os
import sys

import numpy as np

PAGE, PAGES = 8192, 50
# Where each page of memory lies in the file.
SLOTS = [page * 7 % PAGES for page in range(PAGES)]


def main(module, op, path):
    api = importlib.import_module(module)
    agent = api.nixl_agent("me", api.nixl_agent_config(backends=["POSIX"]))
    memory = np.fromfile(f"{path}.in", np.uint8) if op == "WRITE" else np.zeros(PAGES * PAGE, "u1")
    file = os.open(path, os.O_RDWR | os.O_CREAT)
    agent.register_memory([(memory.ctypes.data, memory.size, 0, "")], "DRAM")
    agent.register_memory([(0, memory.size, file, "")], "FILE")
    local = [(memory.ctypes.data + page * PAGE, PAGE, 0) for page in range(PAGES)]
    remote = [(slot * PAGE, PAGE, file) for slot in SLOTS]
    handle = agent.initialize_xfer(
        op, agent.get_xfer_descs(local, "DRAM"), agent.get_xfer_descs(remote, "FILE"), "me"
    )
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    assert state == "DONE"
    agent.release_xfer_handle(handle)
    memory.tofile(f"{path}.out")


if __name__ == "__main__":
    main(*sys.argv[1:])
