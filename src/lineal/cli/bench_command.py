"""Time lineal beside the installed peers on this GPU, checking every result first."""

import argparse
import sys
import time
from pathlib import Path

import torch

from lineal.bench import report
from lineal.bench.checks import WrongResult
from lineal.bench.contest import Bench
from lineal.bench.suites import SUITES
from lineal.formats import require_choice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)} (default: all but parallel, which needs several GPUs)",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument(
        "--json", type=Path, metavar="FILE", help="write the results here, after every suite"
    )
    output.add_argument(
        "--markdown",
        type=Path,
        metavar="FILE",
        help="run nothing: print the results that --json wrote to FILE as Markdown tables",
    )


def run(arguments: argparse.Namespace) -> int:
    for name in arguments.suites:
        require_choice("suite", name, tuple(SUITES))
    if arguments.markdown is not None:
        print(_markdown(arguments.markdown, arguments.suites))
        return 0
    _require_gpu()
    path = arguments.json
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"--json cannot write {path}; name a file in a folder that exists")
    device = torch.device("cuda")
    results = report.new_report(report.describe_gpu(device))
    bench = Bench(device, results["hardware"]["cache_bytes"], progress=_progress)
    names = arguments.suites or [name for name, suite in SUITES.items() if suite.by_default]
    try:
        _run_suites(bench, names, results, path)
    except WrongResult as error:
        print(f"lineal bench: error: {error}; run `lineal check` for more", file=sys.stderr)
        return 1
    return 0


def _run_suites(bench: Bench, names: list[str], results: report.Report, path: Path | None) -> None:
    """Save and print each suite as it ends, so that a later crash loses none of it."""
    print(report.heading(results), flush=True)
    for name in dict.fromkeys(names):
        _progress(f"suite {name}")
        started = time.monotonic()
        torch.manual_seed(0)
        results["suites"][name] = cases = SUITES[name].measure(bench)
        if path is not None:
            report.save(results, path)
        _progress(f"suite {name} took {time.monotonic() - started:.1f} s")
        print("\n" + report.as_text(name, cases), flush=True)


def _require_gpu() -> None:
    if not torch.cuda.is_available():
        raise ValueError(
            f"bench needs a CUDA GPU, and torch {torch.__version__} finds none; "
            "run it on a machine with one, under a CUDA build of torch"
        )


def _markdown(path: Path, names: list[str]) -> str:
    results = report.load(path)
    for name in names:
        require_choice(f"suite for {path}:", name, tuple(results["suites"]))
    results["suites"] = {name: results["suites"][name] for name in names or results["suites"]}
    return report.as_markdown(results)


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
