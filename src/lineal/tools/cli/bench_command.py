"""Time lineal beside the installed peers on this GPU, checking every result first."""

import argparse
import time
import traceback
from pathlib import Path

import torch

from lineal.core.formats import require_choice
from lineal.tools.bench import report
from lineal.tools.bench.checks import WrongResult
from lineal.tools.bench.runner import Runner, progress
from lineal.tools.bench.suites import SUITES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    optional = ", ".join(name for name, suite in SUITES.items() if not suite.by_default)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)} (default: all but {optional})",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="write each suite's results here as it ends; the other suites in FILE stay",
    )
    mode.add_argument(
        "--check-only", action="store_true", help="check every result, and time nothing"
    )
    mode.add_argument(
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
    path, timed = arguments.json, not arguments.check_only
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"--json cannot write {path}; name a file in a folder that exists")
    names = arguments.suites or [name for name, suite in SUITES.items() if suite.by_default]
    with Runner(timed=timed) as runner:
        results = report.new_report(runner.hardware())
        if path is not None:
            report.merged(results, path)  # A file that does not fit fails before any work.
        print(report.heading(results), flush=True)
        failed = [
            name
            for name in dict.fromkeys(names)
            if not _run_suite(runner, name, results, path, timed)
        ]
    if failed:
        progress(f"lineal bench: error: these suites failed: {', '.join(failed)}")
    return 1 if failed else 0


def _run_suite(
    runner: Runner, name: str, results: report.Report, path: Path | None, timed: bool
) -> bool:
    """Saves and prints the suite, and says whether it ran to its end."""
    progress(f"suite {name}")
    started = time.monotonic()
    try:
        cases = runner.measure(name)
        if path is not None:
            report.save(report.merged({**results, "suites": {name: cases}}, path), path)
        checked = "\n".join([f"{name}: lineal passed every check", *report.faults(cases)])
        print("\n" + (report.as_text(name, cases) if timed else checked), flush=True)
    except Exception as error:
        traceback.print_exc()
        cure = "; run `lineal check` for more" if isinstance(error, WrongResult) else ""
        progress(f"suite {name} failed after {time.monotonic() - started:.1f} s{cure}")
        return False
    progress(f"suite {name} took {time.monotonic() - started:.1f} s")
    return True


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
