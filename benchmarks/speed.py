"""kvferry and NIXL take turns at the same scattered requests. Prints medians and their ratio."""

import argparse
import os
import statistics
import sys

from routes import ROUTES
from runner import measure


def compare(route_name: str, peer: str, rounds: int) -> None:
    route = ROUTES[route_name]
    # NIXL has no TCP backend, so that one is compared with its UCX over TCP.
    their_environment = ROUTES["host" if route_name == "host" else "ucx-tcp"].environment
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(
            measure(
                sys.executable, ["scattered.py", "kvferry.nixl", route.backend], route.environment
            )
        )
        theirs.append(measure(peer, ["scattered.py", "nixl._api", "UCX"], their_environment))

    print(f"\n{route_name:<14}{'kvferry':>9}{'NIXL':>9}{'times':>8}   (GB/s; latency in us)")
    for case in ours[0]:
        our, their = (statistics.median(run[case] for run in runs) for runs in (ours, theirs))
        times = their / our if case == "latency" else our / their
        print(f"{case:<14}{our:9.2f}{their:9.2f}{times:8.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, metavar="PYTHON", help="one that has NIXL")
    parser.add_argument("--routes", nargs="+", choices=list(ROUTES), default=list(ROUTES))
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    args = parser.parse_args()
    if not os.access(args.peer, os.X_OK):
        parser.error(f"--peer {args.peer} is not a program")
    for route in args.routes:
        compare(route, args.peer, args.rounds)


if __name__ == "__main__":
    main()
