"""The README's chart: a whole Llama, as a multiple of bf16's speed without a compiler."""

from matplotlib.figure import Figure

from lineal.tools.bench import compiled, model
from lineal.tools.bench.report import Report
from lineal.tools.bench.tables import ratio_cell, speedup

COLORS = {
    compiled.COMPILED: "0.75",
    compiled.ROWWISE: "0.6",
    compiled.TENSORWISE: "0.6",
    model.CONVERTED: "#8fbbe0",
    model.FUSED: "#1f66a8",
    compiled.FUSED_COMPILED: "#123d66",
}
_OURS = (model.CONVERTED, model.FUSED)


def draw(results: Report) -> Figure:
    """Each bar is a ratio to the bf16 that took turns with it."""
    cases = results["suites"]["model"]
    peers = {case["name"]: case for case in results["suites"]["compiled"]}
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = figure.subplots(1, len(cases), sharex=True, sharey=True)
    for axes, ours in zip(panels, cases, strict=True):
        for row, (name, color) in enumerate(COLORS.items()):
            case = ours if name in _OURS else peers.get(ours["name"])
            entry = case and case["entries"].get(name)
            speed = speedup(case, name, [model.PLAIN]) if entry else None
            bar = axes.barh(row, speed or 0, color=color, height=0.7)
            label = ratio_cell(speed) if speed else entry["status"] if entry else "not measured"
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            ink = "black" if speed else "0.5"
            axes.bar_label(bar, [label], padding=3, fontsize="small", color=ink, bbox=backing)
        axes.axvline(1, color="black", linewidth=0.8)
        title = ours["name"] + ", CUDA graph" * (ours["name"] not in peers)
        axes.set_title(title.replace(", ", "\n", 1), fontsize="medium")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    panels[0].set_yticks(range(len(COLORS)), list(COLORS))
    panels[0].set(xlim=(0, 1.25 * max(1, panels[0].get_xlim()[1])), ylim=(len(COLORS) - 0.4, -0.6))
    hardware = results["hardware"]["name"]
    figure.supxlabel(
        f"Speed as a multiple of uncompiled bf16. Decoder layers of Llama 3 8B on one {hardware}.",
        fontsize="medium",
    )
    return figure
