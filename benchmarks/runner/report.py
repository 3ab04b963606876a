"""Prints results: the machine, the tables as Markdown, every target, and a count of the misses."""

from collections import defaultdict

from benchmarks.runner.results import Results, Samples
from benchmarks.runner.suite import Part, Table
from benchmarks.runner.targets import Target


def rounded(value: float | None) -> str:
    """To two or three digits, with no exponent. Empty for a figure that was not measured."""
    if value is None:
        return ""
    return f"{value:.{sum(value < bound for bound in (100, 10, 0.1, 0.01))}f}"


def _print_table(table: Table) -> None:
    if len(table) > 1:
        heading, *rows = (f"| {' | '.join(row)} |" for row in table)
        print(heading, "|---" * len(table[0]) + "|", *rows, "", sep="\n")


def _print_targets(title: str, targets: list[Target], is_judged: bool) -> None:
    print(title)
    for target in targets:
        verdict = ("ok" if target.is_met() else "MISS") if is_judged else "-"
        figure = f"{target.value:7.2f} {target.unit:<4}{target.wanted:<15}{target.detail}"
        print(f"    {verdict:<5}{target.name:<54} {figure}".rstrip())
    print()


def _print_part(name: str, part: Part, samples: Samples) -> dict[str, list[Target]]:
    """Returns the targets that count, by group."""
    print(f"## {name}\n\nMeasured on {samples.machine}.", *samples.notes, sep="\n")
    if samples.trial:
        print(f"NOT FOR PUBLISHING, and not judged: {samples.trial}.")
    print()
    for table in part.tables(samples):
        _print_table(table)
    groups = defaultdict(list)
    for target in part.targets(samples):
        groups[target.group or name].append(target)
    for title, targets in groups.items():
        _print_targets(title, targets, not samples.trial)
    return {} if samples.trial else groups


def print_report(parts: dict[str, Part], results: Results) -> int:
    """Returns how many targets were missed."""
    groups: dict[str, list[Target]] = {}
    for name, part in parts.items():
        if name in results:
            groups |= _print_part(name, part, results[name])

    summary, missed = [["Target", "Met", "Missed"]], 0
    for title, targets in groups.items():
        misses = [f"{t.name}: {t.value:.2f}, not {t.wanted}" for t in targets if not t.is_met()]
        met = f"{len(targets) - len(misses)} of {len(targets)}"
        summary.append([title, met, "; ".join(misses)])
        missed += len(misses)
    _print_table(summary)
    if absent := [name for name in parts if name not in results]:
        print(f"Not measured: {', '.join(absent)}.")
    print(f"Targets missed: {missed} of {sum(map(len, groups.values()))}")
    return missed
