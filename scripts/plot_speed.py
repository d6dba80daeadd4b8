"""The README's chart: lineal and the fastest other stack, as multiples of eager bf16's speed."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from lineal.tools.bench.tables import ratio_cell

OURS, THEIRS = "#1f66a8", "0.65"
_GAP = 0.6
"""Between two works, in bars."""


def draw(chart: dict[str, Any]) -> Figure:
    """`chart` is from `summary.chart`."""
    works = chart["works"]
    bars = sum(1 + bool(work["rival"]) for work in works)
    figure = Figure(figsize=(10, 1 + 0.22 * (bars + _GAP * len(works))), layout="constrained")
    axes, top, centres = figure.subplots(), 0.0, []
    for work in works:
        sides = [(work["speed"], "", OURS)]
        if work["rival"]:
            sides.append((work["rival_speed"], work["rival"], THEIRS))
        for row, (speed, name, color) in enumerate(sides):
            bar = axes.barh(top + row, speed, color=color, height=0.9)
            label = f"{ratio_cell(speed)}  {name}".strip()
            axes.bar_label(bar, [label], padding=3, fontsize="small")
        centres.append(top + (len(sides) - 1) / 2)
        top += len(sides) + _GAP
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(centres, [work["name"] for work in works], fontsize="small")
    axes.set(xlim=(0, 1.85 * axes.get_xlim()[1]), ylim=(top - _GAP, -1))
    caption = f"Speed as a multiple of bf16's with no compiler, on one {chart['hardware']}"
    figure.supxlabel(caption, fontsize="medium")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    keys = [
        Patch(color=OURS, label="lineal, no compiler"),
        Patch(color=THEIRS, label="other stack"),
    ]
    axes.legend(handles=keys, loc="lower right", frameon=False, fontsize="small")
    return figure
