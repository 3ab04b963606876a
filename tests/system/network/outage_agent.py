"""An agent that calls the method that each line of input names: outage_agent.py NAME BACKEND."""

import json
import sys

import numpy as np

import kvferry

POOL_BYTES = 4 << 20


class Member:
    def __init__(self, name, backend):
        self.agent = kvferry.Agent(name, backends=[backend])
        self.pool = np.zeros(POOL_BYTES, np.uint8)
        self.agent.register(self.pool)

    def meet(self, metadata, address):
        self.peer = self.agent.add_peer(bytes.fromhex(metadata))
        self.remote = kvferry.Blocks([(address, POOL_BYTES, 0)])

    def write(self, value, deadline=None):
        """Returns the error, if any."""
        self.pool[:] = value
        self.request = self.agent.write(self.pool, self.peer, self.remote, deadline=deadline)
        try:
            self.request.wait()
        except kvferry.Error as error:
            return str(error)

    def is_fenced(self):
        return self.request.report().fenced

    def notify(self, text):
        self.agent.notify(self.peer, text.encode())

    def flush(self, timeout):
        return self.agent.flush_notifications(self.peer, timeout)

    def receive(self):
        return [one.message.decode() for one in iter(lambda: self.agent.receive(0), None)]

    def values(self):
        return np.unique(self.pool).tolist()


if __name__ == "__main__":
    member = Member(*sys.argv[1:])
    print(json.dumps([member.agent.metadata().hex(), member.pool.ctypes.data]), flush=True)
    for name, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(member, name)(*arguments)), flush=True)
