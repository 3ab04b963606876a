"""The CPU that an idle agent uses, and the memory that one with a peer needs."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from routes import ROUTES
from speed.costs.pair import Side, paired
from usage import idle_share


def side_idle_share(_: Side) -> float:
    return idle_share()


def main() -> None:
    route = ROUTES[sys.argv[1]]
    side = Side("initiator", route)
    figures = {"idle_alone": idle_share()}
    with paired(side, route) as pair, ThreadPoolExecutor() as pool:
        for operation in ("READ", "WRITE"):
            pair.finish(pair.start(operation))
        figures["bytes_initiator"] = side.agent_bytes()
        figures["bytes_target"] = pair.ask_target(Side.agent_bytes)
        target_share = pool.submit(pair.ask_target, side_idle_share)
        figures["idle_initiator"] = idle_share()
        figures["idle_target"] = target_share.result()
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
