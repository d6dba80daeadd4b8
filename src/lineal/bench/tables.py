"""The pieces from which each suite builds its tables."""

from collections.abc import Sequence
from typing import NamedTuple

from lineal.bench.contest import CONTROL, Case, Entry


class Table(NamedTuple):
    """The first column names the row; the others hold figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def speedup(case: Case, name: str, peers: Sequence[str]) -> float | None:
    """How many times as fast `name` is as the fastest of `peers`; None if a side has no time."""
    times = {key: e["microseconds"] for key, e in case["entries"].items() if e["status"] == "ok"}
    rivals = [times[peer] for peer in peers if peer in times]
    return min(rivals) / times[name] if rivals and name in times else None


def control_ratio(case: Case) -> float | None:
    return speedup(case, CONTROL, list(case["entries"])[:1])


def time_cell(entry: Entry) -> str:
    return f"{entry['microseconds']:.1f}" if entry["status"] == "ok" else entry["status"]


def ratio_cell(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
