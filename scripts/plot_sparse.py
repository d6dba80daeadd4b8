"""Plot speed against sparsity, with the break-even points.

lineal bench sparse --json sparse.json
python scripts/plot_sparse.py sparse.json --output sparse.png
"""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lineal.tools.bench import report, sparse
from lineal.tools.bench.tables import speedup

COLORS = {128: "C0", 64: "C1", 32: "C2", 16: "C3"}
Cases = list[sparse.SparseCase]


def draw_curve(axes: Axes, cases: Cases, name: str, rival: str, color: str, style: str) -> None:
    points = [(case, speed) for case in cases if (speed := speedup(case, name, [rival]))]
    if not points:
        return
    even = sparse.break_even(cases, name, rival)
    label = name if even is None else f"{name}: faster from {even:.0%}"
    shares = [100 * case["sparsity"] for case, _ in points]
    axes.plot(shares, [speed for _, speed in points], style, color=color, label=label)
    for share, (case, speed) in zip(shares, points, strict=True):
        fill = "white" if name in case["dense_kernel"] else color
        axes.plot(share, speed, "o", color=color, markerfacecolor=fill, markersize=5)
    if even is not None:
        axes.plot(100 * even, 1, "X", color=color, markeredgecolor="black", markersize=9)


def draw(results: report.Report) -> Figure:
    if "sparse" not in results["suites"]:
        raise ValueError(
            "the file has no suite 'sparse'; write one with lineal bench sparse --json"
        )
    cases = sparse.cases_of(results["suites"]["sparse"], sparse.FORWARD)
    figure = Figure(figsize=(12, 5.2), layout="constrained")
    bf16, fp8 = figure.subplots(1, 2, sharey=True)
    for side, color in COLORS.items():
        draw_curve(bf16, cases, sparse.ours("bf16", side), sparse.DENSE, color, "-")
        draw_curve(bf16, cases, sparse.bsr(side), sparse.DENSE, color, ":")
        draw_curve(fp8, cases, sparse.ours("fp8", side), sparse.DENSE_FP8, color, "-")
    for axes, rival in ((bf16, sparse.DENSE), (fp8, sparse.DENSE_FP8)):
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.set(title=f"Speed against {rival}", xlabel="% of blocks that are zero")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    shape = ", ".join(map(str, cases[0]["shape"]))
    figure.suptitle(
        f"{results['hardware']['name']}, M, N, K = {shape}. "
        "Crosses mark break-even; at hollow points the dense kernel ran."
    )
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, metavar="JSON")
    parser.add_argument("--output", type=Path, required=True, help="a .png, .svg or .pdf file")
    arguments = parser.parse_args(argv)
    try:
        draw(report.load(arguments.file)).savefig(arguments.output, dpi=130)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
