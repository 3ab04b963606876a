"""An agent that calls the method that each line of input names: outage_agent.py NAME BACKEND."""

import dataclasses
import json
import os
import resource
import select
import sys
import zlib

import numpy as np

import kvferry

POOL_BYTES = int(os.environ.get("POOL_MIB", "4")) << 20


class Member:
    def __init__(self, name, backend):
        self.agent = kvferry.Agent(name, backends=[backend])
        self.pool = np.zeros(POOL_BYTES, np.uint8)
        self.registration = self.agent.register(self.pool)

    def meet(self, metadata, address):
        self.peer = self.agent.add_peer(bytes.fromhex(metadata))
        self.address = address
        self.remote = kvferry.Blocks([(address, POOL_BYTES, 0)])

    def write(self, value, deadline=None):
        """Returns the error, if any."""
        self.pool[:] = value
        self.request = self.agent.write(self.pool, self.peer, self.remote, deadline=deadline)
        try:
            self.request.wait()
        except kvferry.Error as error:
            return str(error)

    def fill(self, seed):
        self.pool[:] = np.random.default_rng(seed).integers(256, size=POOL_BYTES, dtype=np.uint8)
        return self.checksum()

    def set_pool(self, value):
        self.pool[:] = value

    def deregister(self):
        self.registration.close()

    def checksum(self):
        return zlib.crc32(self.pool)

    def post(self, operation, text, length=POOL_BYTES):
        remote = kvferry.Blocks([(self.address, length, 0)])
        move = getattr(self.agent, operation)
        self.request = move(self.pool[:length], self.peer, remote, notify=text.encode())

    def finish(self):
        """Returns the route's reason, or the error."""
        try:
            self.request.wait()
        except kvferry.Error as error:
            return {"error": str(error)}
        return {"reason": self.request.report().route_reason}

    def post_many(self, operation, count, length):
        """The last one becomes the request that the other calls are about."""
        remote = kvferry.Blocks([(self.address, length, 0)])
        move = getattr(self.agent, operation)
        self.requests = [move(self.pool[:length], self.peer, remote) for _ in range(count)]
        self.request = self.requests[-1]

    def report(self):
        return dataclasses.asdict(self.request.report())

    def forget(self):
        self.agent.remove_peer(self.peer)

    def leave_children(self):
        """One that has only forked, and one that runs a program. Both end with our input."""
        if os.fork() == 0:
            hangup = select.poll()
            hangup.register(sys.stdin, 0)
            hangup.poll()
            os._exit(0)
        waiting = "import select; p = select.poll(); p.register(0, 0); p.poll()"
        os.posix_spawn(sys.executable, [sys.executable, "-c", waiting], os.environ)

    def descriptors(self):
        return len(os.listdir("/proc/self/fd"))

    def limit_descriptors(self, limit):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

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
