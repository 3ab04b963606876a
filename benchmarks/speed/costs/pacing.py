"""How long posting takes, and whether bandwidth depends on how often the caller polls."""

import json
import math
import sys
import time
from statistics import median

from routes import ROUTES
from speed.costs.pair import Pair, Side, paired

ROUNDS = 5
LAZY_POLL_S = 0.020
# So long that noticing the end one poll late costs at most 4%.
LONG_REQUEST_S = 0.5


def polled_bandwidth(pair: Pair, passes: int, pause_s: float) -> tuple[float, float]:
    """GB/s by the request's own clock, and by the caller's."""
    request = pair.start("READ", passes)
    while not request.done():
        if pause_s:
            time.sleep(pause_s)
    noticed_ns = time.monotonic_ns()
    report = pair.finish(request)
    return report.nbytes / report.transfer_ns, report.nbytes / (noticed_ns - report.start_ns)


def measure(pair: Pair) -> dict[str, float]:
    pair.finish(pair.start("READ"))  # Connects.
    reports = [pair.finish(pair.start(op)) for op in ("READ", "WRITE") * ROUNDS]
    # The direction whose post takes the larger share.
    post_ns, transfer_ns = max(
        (
            (median(each.post_ns for each in same), median(each.transfer_ns for each in same))
            for same in (reports[::2], reports[1::2])
        ),
        key=lambda times: times[0] / times[1],
    )
    figures = {"post_s": post_ns / 1e9, "transfer_s": transfer_ns / 1e9}

    passes = math.ceil(LONG_REQUEST_S / figures["transfer_s"])
    samples: dict[str, list[tuple[float, float]]] = {"tight": [], "lazy": []}
    for _ in range(ROUNDS):  # In turns, so that a busy spell hits both.
        samples["tight"].append(polled_bandwidth(pair, passes, 0))
        samples["lazy"].append(polled_bandwidth(pair, passes, LAZY_POLL_S))
    for poller, rates in samples.items():
        figures[f"{poller}_request_GBps"] = median(own for own, _ in rates)
        figures[f"{poller}_wall_GBps"] = median(wall for _, wall in rates)
    return figures


def main() -> None:
    route = ROUTES[sys.argv[1]]
    with paired(Side("initiator", route), route) as pair:
        print(json.dumps(measure(pair)))


if __name__ == "__main__":
    main()
