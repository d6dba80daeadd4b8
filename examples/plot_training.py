"""Plot the curves that train_transformer.py wrote, and print the final losses in Markdown."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

FORMAT_VERSION = 1
BASELINE, OTHER_SEED = "bf16", "bf16-seed1"
Runs = dict[str, dict[str, Any]]


def load_runs(paths: list[Path]) -> Runs:
    """The runs of all the files, which must belong to one experiment."""
    runs: Runs = {}
    experiments = []
    for path in paths:
        results = json.loads(path.read_text(encoding="utf-8"))
        if not (
            isinstance(results, dict)
            and results.get("version") == FORMAT_VERSION
            and "runs" in results
        ):
            raise ValueError(
                f"{path} holds no curves of format version {FORMAT_VERSION}; "
                "pass a file from the train_transformer.py beside this script"
            )
        experiments.append((results["settings"], results["text"]))
        if experiments[-1] != experiments[0]:
            raise ValueError(f"{path} and {paths[0]} differ in settings or text; plot them apart")
        if repeated := sorted(runs.keys() & results["runs"].keys()):
            raise ValueError(f"{path} repeats the runs {repeated}; pass each run once")
        runs |= results["runs"]
    if BASELINE not in runs:
        raise ValueError(f"no file has the run {BASELINE!r}, which the gaps need; add it")
    return {BASELINE: runs[BASELINE]} | runs


def gaps(runs: Runs, name: str) -> list[float]:
    """Percent above the baseline's validation loss."""
    pairs = zip(runs[name]["validation_loss"], runs[BASELINE]["validation_loss"], strict=True)
    return [100 * (loss / baseline - 1) for loss, baseline in pairs]


def draw(runs: Runs) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    losses, differences = figure.subplots(1, 2)
    # Step 0 is the untrained model, whose loss would flatten the rest.
    steps = runs[BASELINE]["validation_steps"][1:]
    for name, run in runs.items():
        color = {BASELINE: "black", OTHER_SEED: "gray"}.get(name)
        (line,) = losses.plot(steps, run["validation_loss"][1:], label=name, color=color)
        gap = gaps(runs, name)[1:]
        if name == OTHER_SEED:
            low, high = [-abs(value) for value in gap], [abs(value) for value in gap]
            label = "± the gap between two bf16 seeds"
            differences.fill_between(steps, low, high, color="0.85", label=label)
            differences.legend()
        else:
            differences.plot(steps, gap, color=line.get_color())
    losses.set(title="Validation loss", xlabel="step", ylabel="nats a byte")
    differences.set(title="Gap to bf16", xlabel="step", ylabel="% of bf16's loss")
    losses.legend()
    return figure


def final_table(runs: Runs) -> str:
    rows = [
        f"| {name} | {run['validation_loss'][-1]:.4f} | {gaps(runs, name)[-1]:+.2f} % |"
        for name, run in runs.items()
    ]
    return "\n".join(["| run | final validation loss | gap to bf16 |", "|---|---:|---:|", *rows])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--output", type=Path, required=True, help="a .png, .svg or .pdf file")
    arguments = parser.parse_args(argv)
    try:
        runs = load_runs(arguments.files)
        draw(runs).savefig(arguments.output, dpi=130)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(final_table(runs))


if __name__ == "__main__":
    main()
