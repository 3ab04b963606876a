"""SPRAY over UDP and the TCP backend take turns on loopback, where the CPU is the limit."""

import argparse
import statistics
import sys

from routes import ROUTES
from runner import measure

LEAST_SHARE = 0.5
ENVIRONMENT = ROUTES["tcp"].environment | {
    "KVFERRY_SPRAY_INTERFACES": "lo",
    "KVFERRY_SPRAY_WIRE": "udp",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    runs: dict[str, list[dict[str, float]]] = {"SPRAY": [], "TCP": []}
    for _ in range(parser.parse_args().rounds):
        for backend, results in runs.items():
            command = ["scattered.py", "kvferry.nixl", backend]
            results.append(measure(sys.executable, command, ENVIRONMENT))

    print(f"{'':<14}{'SPRAY':>9}{'TCP':>9}{'share':>8}   (GB/s; latency in us)")
    missed = False
    for case in runs["TCP"][0]:
        spray, tcp = (statistics.median(run[case] for run in results) for results in runs.values())
        share = tcp / spray if case == "latency" else spray / tcp
        misses = case != "latency" and share < LEAST_SHARE
        missed |= misses
        print(f"{case:<14}{spray:9.2f}{tcp:9.2f}{share:8.2f}{'   MISS' if misses else ''}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
