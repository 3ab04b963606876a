"""An outage_agent.py on a host, whose methods a test calls."""

import json
import select
import sys
from pathlib import Path

from network_hosts import ENVIRONMENT, TIMEOUT_S

AGENT = Path(__file__).resolve().with_name("outage_agent.py")


class Member:
    def __init__(self, host, name, backend, **variables):
        command = host.inside(sys.executable, AGENT, name, backend)
        self.process, line = host.network.start(command, env=ENVIRONMENT | variables)
        self.rendezvous = json.loads(line)

    def __call__(self, *call):
        print(json.dumps(call), file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], TIMEOUT_S)[0], f"{call} hangs"
        return json.loads(self.process.stdout.readline())
