"""SPRAY over UDP and the TCP backend take turns on loopback, where the CPU is the limit."""

import argparse
import sys

from marks import Mark, print_marks
from routes import ROUTES
from speed.cases import LATENCY
from speed.contenders import Contender
from speed.measure import Setup, compare
from speed.parts import Comparison
from speed.results import BenchError

LEAST_SHARE = 0.5
ENVIRONMENT = ROUTES["tcp"].environment | {
    "KVFERRY_SPRAY_INTERFACES": "lo",
    "KVFERRY_SPRAY_WIRE": "udp",
}
COMPARISON = Comparison(
    "SPRAY beside TCP",
    {name: Contender(name, "kvferry", name, ENVIRONMENT) for name in ("SPRAY", "TCP")},
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    try:
        part = compare(COMPARISON, Setup(parser.parse_args().rounds))
    except BenchError as error:
        sys.exit(str(error))
    marks = []
    for case in COMPARISON.cases:
        figure = "median us" if case == LATENCY else "GB/s"
        spray, tcp = (part.figures(name, case.name)[figure] for name in COMPARISON.contenders)
        detail = f"{spray:.2f} against {tcp:.2f} {figure}"
        if case == LATENCY:
            print(f"{case.name}: {detail}")
        else:
            name = f"{case.name}: SPRAY, of TCP"
            marks.append(Mark(name, spray / tcp, "x", LEAST_SHARE, at_least=True, detail=detail))
    return 1 if print_marks(marks) else 0


if __name__ == "__main__":
    sys.exit(main())
