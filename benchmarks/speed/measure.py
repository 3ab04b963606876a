"""Runs the parts, with the contenders taking turns."""

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from routes import ROUTES
from speed.cases import POOL_BYTES, Case
from speed.contenders import Contender
from speed.parts import Comparison
from speed.player import ROOT, isolation, playing
from speed.results import Part


@dataclass(frozen=True)
class Setup:
    rounds: int = 3
    shrink: int = 1
    nixl: str = str(ROOT / "build/nixl/bin/python")
    mooncake: str = str(ROOT / "build/mooncake/bin/python")
    programs: Path = ROOT / "build/release/benchmarks"


def _command(contender: Contender, setup: Setup) -> list[str]:
    pool_bytes = str(POOL_BYTES // setup.shrink)
    if contender.library == "limits":
        return [str(setup.programs / "limits"), contender.backend, pool_bytes]
    pythons = {"kvferry": sys.executable, "nixl": setup.nixl, "mooncake": setup.mooncake}
    description = json.dumps(asdict(contender))
    return [pythons[contender.library], "-m", "speed.transfers", description, pool_bytes]


def _question(contender: Contender, case: Case, shrink: int) -> str | None:
    most_blocks = min(case.shape.most_blocks, contender.most_blocks)
    shape = replace(case.shape, most_blocks=most_blocks).shrunk(shrink)
    if contender.library != "limits":
        return json.dumps([case.operation, asdict(shape)])
    return None if shape.one_at_a_time else f"{shape.lengths[0]} {shape.blocks}"


def compare(comparison: Comparison, setup: Setup) -> Part:
    """The turn passes after each case, so that a slow spell of the machine falls on all alike."""
    contenders, part = dict(comparison.contenders), Part(setup.shrink)
    if "mooncake" in contenders and not isolation():
        del contenders["mooncake"]
        print("Mooncake is left out, since it would listen on every interface.")
    with ExitStack() as stack:
        players = {
            name: stack.enter_context(playing(_command(each, setup), each.environment))
            for name, each in contenders.items()
        }
        for player in players.values():
            player.take_turn("")  # Answered once it has started.
        names = list(players)
        for number in range(setup.rounds):
            print(f"{comparison.title}: round {number + 1} of {setup.rounds}", file=sys.stderr)
            for case in comparison.cases:
                for name in names:
                    if question := _question(contenders[name], case, setup.shrink):
                        part.add(name, case.name, players[name].take_turn(question))
            names.reverse()
    return part


def _run_once(command: list[str], environment: dict[str, str]) -> dict[str, float]:
    with playing(command, environment) as player:
        return player.answer()


def posting(setup: Setup) -> Part:
    part = Part()
    for _ in range(setup.rounds):
        for name, route in ROUTES.items():
            command = [str(setup.programs / "posting"), route.backend]
            part.add(name, "posting", _run_once(command, route.environment))
    return part


def costs(setup: Setup) -> Part:
    """These programs repeat their own measurements."""
    part = Part()

    def run(python: str, name: str, program: str, argument: str, settings: dict[str, str]) -> None:
        command = [python, "-m", f"speed.costs.{program}", argument]
        part.add(name, program, _run_once(command, settings))

    run(sys.executable, "kvferry", "preparing", "kvferry.nixl", {})
    run(setup.nixl, "nixl", "preparing", "nixl._api", {})
    for name, route in ROUTES.items():
        for program in ("pacing", "footprint"):
            run(sys.executable, name, program, name, route.environment)
    return part
