"""The pieces from which each suite builds its tables."""

from collections.abc import Sequence
from typing import NamedTuple

from lineal.tools.bench.contest import CONTROL, Case, Entry


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    """So many columns name the row; the others hold figures."""


def speedup(case: Case, name: str, peers: Sequence[str]) -> float | None:
    """How many times as fast `name` is as the fastest of `peers`; None if a side has no time."""
    times = {key: e["microseconds"] for key, e in case["entries"].items() if e["status"] == "ok"}
    rivals = [times[peer] for peer in peers if peer in times]
    return min(rivals) / times[name] if rivals and name in times else None


def control_ratio(case: Case) -> float | None:
    return speedup(case, CONTROL, list(case["entries"])[:1])


def row_name(case: Case, name: str) -> str:
    return f"{next(iter(case['entries']))} ({CONTROL})" if name == CONTROL else name


def side_by_side(title: str, cases: Sequence[Case], base: str, unit: float = 1) -> Table:
    """A column for each case, with times in units of so many microseconds, and speed to `base`."""

    def cell(case: Case, name: str) -> str:
        entry = case["entries"].get(name)
        if entry is None or entry["status"] != "ok":
            return "-" if entry is None else entry["status"]
        time = f"{entry['microseconds'] / unit:.{1 if unit == 1 else 2}f}"
        return time if name == base else f"{time} ({ratio_cell(speedup(case, name, [base]))})"

    names = dict.fromkeys(name for case in cases for name in case["entries"] if name != CONTROL)
    rows = [
        [row_name(cases[0], name), *(cell(case, name) for case in cases)]
        for name in (*names, CONTROL)
    ]
    return Table(title, ["layers", *(case["name"] for case in cases)], rows)


def peak_memory(cases: Sequence[Case]) -> list[Table]:
    """One table, or none if no peak was measured. A share is of the first side's peak."""
    rows = []
    for case in cases:
        peaks = {name: e["peak_bytes"] for name, e in case["entries"].items() if "peak_bytes" in e}
        first = next(iter(peaks.values()), 0)
        rows += [
            [case["name"], name, f"{peak / 2**30:.2f}", f"{peak / first:.3f}"]
            for name, peak in peaks.items()
            if name != CONTROL
        ]
    header = ["work", "layers", "GiB", "share"]
    return [Table("Peak memory of each side alone", header, rows, labels=2)] if rows else []


def time_cell(entry: Entry) -> str:
    return f"{entry['microseconds']:.1f}" if entry["status"] == "ok" else entry["status"]


def ratio_cell(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
