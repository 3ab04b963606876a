"""An agent that does as its standard input says: rank.py MODULE NAME"""

import importlib
import os
import sys

import numpy as np

api = importlib.import_module(sys.argv[1])
name = sys.argv[2]
agent = api.nixl_agent(name)
memory = np.zeros(8192, np.uint8)
agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
print("ready", flush=True)

for line in sys.stdin:
    order, _, size = line.strip().partition(" ")
    if order == "fork":
        if os.fork() == 0:
            os.read(int(size), 1)  # lives until the test closes this pipe
            os._exit(0)
    else:
        ours, theirs = (
            agent.get_xfer_descs([(memory.ctypes.data + offset, int(size), 0)], "DRAM")
            for offset in (0, 4096)
        )
        handle = agent.initialize_xfer(order, ours, theirs, name)
        state = agent.transfer(handle)
        while state != "DONE":
            state = agent.check_xfer_state(handle)
    print("ready", flush=True)
