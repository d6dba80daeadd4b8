"""Write docs/results/README.md, its plots and the README's table from the JSON in docs/results."""

# ruff: noqa: E402

import argparse
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "examples"))

import plot_sparse
import plot_speed
import plot_training
import prune_transformer
import summary
from matplotlib.figure import Figure
from PIL import Image

from lineal.tools.bench import report
from lineal.tools.bench.suites import SUITES

SOURCES = {
    "bench.json": "lineal bench",
    "training.json": "python examples/train_transformer.py",
    "experts.json": "python examples/train_transformer.py --experts 8",
    "pruning.json": "python examples/prune_transformer.py",
}
"""The command that writes each file, given --json."""
_START, _END = "<!-- report: headline -->", "<!-- /report -->"
_HEADLINE = re.compile(f"^{_START}$.*?^{_END}$", re.MULTILINE | re.DOTALL)
_INTRODUCTION = """\
# Results

`make report` writes this page from the JSON files beside it. Unless its column says otherwise, a
ratio is a speed: above 1x is faster. [Benchmarks](../benchmarks.md) has the method, and says what
each suite measures."""
_STAMP = "Source"


class Plot(NamedTuple):
    file: str
    description: str
    draw: Callable[[Any], Figure]
    data: Any

    @property
    def stamp(self) -> str:
        """Pixels vary with matplotlib's version, so a picture is compared by what made it."""
        source = Path(inspect.getfile(self.draw)).read_text(encoding="utf-8")
        return hashlib.sha256((json.dumps(self.data) + source).encode()).hexdigest()


def outdated(root: Path) -> dict[Path, str | Plot]:
    """Each file that differs from what the measurements give, with its right content."""
    folder, readme = root / "docs" / "results", root / "README.md"
    _require_sources(folder)
    bench = report.load(folder / "bench.json")
    parts = _page(bench, folder)
    texts = {
        folder / "README.md": "\n\n".join(map(_markdown, parts)) + "\n",
        readme: _with_headline(readme, report.markdown_table(summary.headline(bench))),
    }
    plots = {folder / part.file: part for part in parts if isinstance(part, Plot)}
    return {
        **{path: text for path, text in texts.items() if _text_of(path) != text},
        **{path: plot for path, plot in plots.items() if _stamp_of(path) != plot.stamp},
    }


def _require_sources(folder: Path) -> None:
    missing = [
        f"`{command} --json {folder / name}`"
        for name, command in SOURCES.items()
        if not (folder / name).is_file()
    ]
    if missing:
        raise ValueError(f"measurements are missing; on a GPU, run {' and '.join(missing)}")


def _page(bench: report.Report, folder: Path) -> list[str | Plot]:
    chart = Plot("speed.png", "Speed of models against bf16", plot_speed.draw, summary.chart(bench))
    parts = [_INTRODUCTION, report.heading(bench), chart]
    for name in filter(bench["suites"].__contains__, SUITES):
        parts += [f"## {name}", f"`lineal bench {name}`"]
        if name == "sparse":
            parts += [Plot("sparse-speed.png", "Speed against sparsity", plot_sparse.draw, bench)]
        parts += [report.suite_as_markdown(name, bench["suites"][name])]
    runs = plot_training.load_runs([folder / "training.json"])
    training, experts, pruning = (
        json.loads((folder / name).read_text(encoding="utf-8"))
        for name in ("training.json", "experts.json", "pruning.json")
    )
    return [
        *parts,
        "## Training curves",
        f"`{SOURCES['training.json']}`: {_setup(training)}",
        plot_training.final_table(runs),
        Plot("training-loss.png", "Validation loss of each recipe", plot_training.draw, runs),
        f"`{SOURCES['experts.json']}`: {_setup(experts)}",
        plot_training.final_table(experts["runs"]),
        "## Pruning",
        f"`{SOURCES['pruning.json']}`: {_setup(pruning)}",
        prune_transformer.table(pruning["runs"]),
    ]


def _markdown(part: str | Plot) -> str:
    return f"![{part.description}]({part.file})" if isinstance(part, Plot) else part


def _with_headline(readme: Path, table: str) -> str:
    text = readme.read_text(encoding="utf-8")
    filled, count = _HEADLINE.subn(lambda _: f"{_START}\n\n{table}\n\n{_END}", text)
    if count != 1 or text.count(_START) != 1:
        raise ValueError(f"{readme} needs one line `{_START}`, and after it a line `{_END}`")
    return filled


def _setup(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {value}" for name, value in results["versions"].items())
    settings = results["settings"]
    tokens = settings["microbatches"] * settings["sequences"] * settings["context"]
    return (
        f"{settings['blocks']} blocks of width {settings['width']}, {settings['steps']} steps of "
        f"{tokens} bytes. {results['device']}; {versions}."
    )


def _text_of(path: Path) -> str | None:
    return path.read_text(encoding="utf-8") if path.exists() else None


def _stamp_of(path: Path) -> str | None:
    if not path.exists():
        return None
    with Image.open(path) as image:
        return image.info.get(_STAMP)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if outdated")
    parser.add_argument("--root", type=Path, default=ROOT, help="default: this checkout")
    arguments = parser.parse_args(argv)
    try:
        changes = outdated(arguments.root)
    except (OSError, ValueError) as error:
        print(f"report: error: {error}", file=sys.stderr)
        return 1
    for path, content in changes.items():
        if arguments.check:
            print(f"{path} differs from what docs/results gives; run make report", file=sys.stderr)
            continue
        if isinstance(content, Plot):
            content.draw(content.data).savefig(path, dpi=130, metadata={_STAMP: content.stamp})
        else:
            path.write_text(content, encoding="utf-8")
        print(f"wrote {path}")
    return 1 if arguments.check and changes else 0


if __name__ == "__main__":
    sys.exit(main())
