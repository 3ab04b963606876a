"""Prints the results as Markdown tables, and then every mark."""

from collections.abc import Iterator

from marks import Mark, print_marks
from speed.cases import LATENCY, OPERATIONS, Case
from speed.judge import Group, cost_marks, judge
from speed.parts import COMPARISONS, PARTS, Comparison
from speed.results import Part, Results, rounded

Table = list[list[str]]
"""The first row is the heading."""


def _by_shape(comparison: Comparison, part: Part, figure: str) -> Table:
    table = [[f"{comparison.title}, {figure}", *(shape.label for shape in comparison.shapes)]]
    for operation in OPERATIONS:
        cases = [Case(operation, shape).name for shape in comparison.shapes]
        for name, contender in comparison.contenders.items():
            values = [part.figures(name, case).get(figure) for case in cases]
            if any(values):
                cells = [rounded(value) if value else "" for value in values]
                table.append([f"{operation}, {contender.label}", *cells])
    return table


def _latency(comparison: Comparison, part: Part) -> Table:
    table = [[f"{comparison.title}, one 4 KiB READ, µs", "Median", "p99"]]
    for name, contender in comparison.contenders.items():
        if got := part.figures(name, LATENCY.name):
            table.append([contender.label, rounded(got["median us"]), rounded(got["p99 us"])])
    return table


def _posting(part: Part) -> Table:
    table = [["A post, ns", "One thread", "Two threads, two peers", "The same, an agent each"]]
    for route in part.samples:
        got = part.figures(route, "posting")
        ways = "one thread", "two threads", "two agents"
        table.append([route, *(rounded(got[way]) for way in ways)])
    return table


def _measured(mark: Mark) -> str:
    return f"{mark.value:.2f} {mark.unit}" + (f" ({mark.detail})" if mark.detail else "")


def _costs(part: Part) -> Table:
    rows = [[mark.name, _measured(mark), mark.wanted] for mark in cost_marks(part)]
    return [["Cost", "Measured", "Mark"], *rows]


def _verdicts(groups: list[Group]) -> Table:
    table = [["Mark", "Met", "Missed"]]
    for title, marks in groups:
        missed = [mark for mark in marks if not mark.is_met()]
        misses = (f"{mark.name}: {mark.value:.2f}, not {mark.wanted}" for mark in missed)
        table.append([title, f"{len(marks) - len(missed)} of {len(marks)}", "; ".join(misses)])
    return table


def _tables(results: Results) -> Iterator[Table]:
    for name, comparison in COMPARISONS.items():
        if part := results.get(name):
            yield _by_shape(comparison, part, "GB/s")
            if LATENCY in comparison.cases:
                yield _latency(comparison, part)
                yield _by_shape(comparison, part, "CPU ms/GB")
    if "posting" in results:
        yield _posting(results["posting"])
    if "costs" in results:
        yield _costs(results["costs"])


def _notes(results: Results) -> Iterator[str]:
    for name in PARTS:
        if name not in results:
            yield f"Not measured: {name}."
        elif (shrink := results[name].shrink) > 1:
            yield f"Not for publishing: {name} ran at 1/{shrink} of its size."
    for name, comparison in COMPARISONS.items():
        for key, contender in comparison.contenders.items() if name in results else ():
            if key not in results[name].samples:
                yield f"Not measured, and so not judged: {contender.label} in {name}."
            elif contender.most_blocks < max(shape.blocks for shape in comparison.shapes):
                most = contender.most_blocks
                yield f"To bound its time, {contender.label} gets at most {most:,} blocks at once."


def _print_table(table: Table) -> None:
    if len(table) > 1:
        heading, *rows = (f"| {' | '.join(row)} |" for row in table)
        print(heading, "|---" * len(table[0]) + "|", *rows, "", sep="\n")


def print_all(results: Results) -> int:
    """Returns how many marks were missed."""
    groups = judge(results)
    for table in (*_tables(results), _verdicts(groups)):
        _print_table(table)
    missed = 0
    for title, marks in groups:
        print(title)
        missed += print_marks(marks, "    ")
    print("", *_notes(results), sep="\n")
    print(f"marks missed: {missed} of {sum(len(marks) for _, marks in groups)}")
    return missed
