"""Regenerate every table and plot of the README and the docs from the JSON in docs/results.

A page marks a generated region with the lines `<!-- report: NAME -->` and `<!-- /report -->`.
"""

# ruff: noqa: E402

import argparse
import hashlib
import inspect
import json
import os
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
_START = re.compile(r"^<!-- report\b", re.MULTILINE)
_REGION = re.compile(
    r"^(<!-- report: ([\w-]+) -->\n)(?:(?!<!-- report\b).)*?^(<!-- /report -->)$",
    re.MULTILINE | re.DOTALL,
)
_STAMP = "Source"


class Plot(NamedTuple):
    description: str
    draw: Callable[[Any], Figure]
    data: Any

    @property
    def stamp(self) -> str:
        """Pixels vary with matplotlib's version, so a picture is compared by what made it."""
        source = Path(inspect.getfile(self.draw)).read_text(encoding="utf-8")
        return hashlib.sha256((json.dumps(self.data) + source).encode()).hexdigest()


Region = str | Plot


def regions(folder: Path) -> dict[str, Region]:
    """What each marker stands for. The plot NAME is the file docs/NAME.png."""
    missing = [
        f"`{command} --json {folder / name}`"
        for name, command in SOURCES.items()
        if not (folder / name).is_file()
    ]
    if missing:
        raise ValueError(f"measurements are missing; on a GPU, run {' and '.join(missing)}")
    bench = report.load(folder / "bench.json")
    suites = bench["suites"]
    required = [n for n, suite in SUITES.items() if suite.by_default]
    if absent := [name for name in required if name not in suites]:
        path = folder / "bench.json"
        raise ValueError(f"suites are missing; run `lineal bench {' '.join(absent)} --json {path}`")
    runs = plot_training.load_runs([folder / "training.json"])
    training, experts, pruning = (
        json.loads((folder / name).read_text(encoding="utf-8"))
        for name in ("training.json", "experts.json", "pruning.json")
    )
    return {
        "setup": report.heading(bench),
        "headline": report.markdown_table(summary.headline(bench)),
        "goals": report.markdown_table(summary.goals(bench)),
        **{name: report.suite_as_markdown(name, cases) for name, cases in suites.items()},
        "training": f"{_setup(training)}\n\n{plot_training.final_table(runs)}",
        "training-experts": f"{_setup(experts)}\n\n{plot_training.final_table(experts['runs'])}",
        "pruning": f"{_setup(pruning)}\n\n{prune_transformer.table(pruning['runs'])}",
        "speed": Plot("Speed of models against bf16", plot_speed.draw, summary.chart(bench)),
        "sparse-speed": Plot("Speed against sparsity", plot_sparse.draw, bench),
        "training-loss": Plot("Validation loss of each recipe", plot_training.draw, runs),
    }


def outdated(root: Path) -> dict[Path, Region]:
    """Each file that differs from what the measurements give, with its right content."""
    docs = root / "docs"
    contents, used = regions(docs / "results"), set()
    changes: dict[Path, Region] = {}
    for page in [*root.glob("README.md"), *sorted(docs.glob("*.md"))]:
        text = page.read_text(encoding="utf-8")
        names = [match[2] for match in _REGION.finditer(text)]
        if len(names) != len(_START.findall(text)):
            raise ValueError(
                f"{page} has a broken region; each needs a line `<!-- report: NAME -->` and then "
                "a line `<!-- /report -->`"
            )
        if unknown := [name for name in names if name not in contents]:
            raise ValueError(f"{page} marks {unknown[0]!r}; use one of {', '.join(contents)}")
        used.update(names)
        if (filled := _filled(text, contents, os.path.relpath(docs, page.parent))) != text:
            changes[page] = filled
    if unused := [name for name in contents if name not in used]:
        raise ValueError(f"no page shows {', '.join(unused)}; mark a region for each")
    for name, content in contents.items():
        if isinstance(content, Plot) and _stamp_of(docs / f"{name}.png") != content.stamp:
            changes[docs / f"{name}.png"] = content
    return changes


def _filled(text: str, contents: dict[str, Region], docs: str) -> str:
    def fill(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        content = contents[name]
        if isinstance(content, Plot):
            content = f"![{content.description}]({Path(docs, f'{name}.png').as_posix()})"
        return f"{start}\n{content}\n\n{end}"

    return _REGION.sub(fill, text)


def _setup(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {value}" for name, value in results["versions"].items())
    settings = results["settings"]
    tokens = settings["microbatches"] * settings["sequences"] * settings["context"]
    return (
        f"{settings['blocks']} blocks of width {settings['width']}, {settings['steps']} steps of "
        f"{tokens} bytes. {results['device']}; {versions}."
    )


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
