"""A run's results: their JSON file, and their tables as plain text or Markdown."""

import json
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

import torch

import lineal
from lineal.core.table import format_table
from lineal.kernels.gpu import gpu_of
from lineal.tools.bench import step
from lineal.tools.bench.contest import Case
from lineal.tools.bench.suites import SUITES
from lineal.tools.bench.tables import Table

KIND = "lineal bench"
VERSION = 2
_PEERS = ("torchao", "fbgemm-gpu-genai", "liger-kernel", "humming-kernels")
_PACKAGES = ("triton", *_PEERS, "transformers", "peft")


class Report(TypedDict):
    kind: str
    version: int
    hardware: dict[str, Any]
    versions: dict[str, str | None]
    suites: dict[str, list[Case]]


def describe_gpu(device: torch.device) -> dict[str, Any]:
    properties, gpu = torch.cuda.get_device_properties(device), gpu_of(device)
    return {
        "name": properties.name,
        "capability": f"{properties.major}.{properties.minor}",
        "multiprocessors": properties.multi_processor_count,
        "memory_bytes": properties.total_memory,
        "cache_bytes": properties.L2_cache_size,
        "kernels": "reference" if gpu is None else gpu.family,
    }


def new_report(hardware: dict[str, Any]) -> Report:
    versions = {
        "lineal": lineal.__version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda,
        **{package: _installed_version(package) for package in _PACKAGES},
    }
    return Report(kind=KIND, version=VERSION, hardware=hardware, versions=versions, suites={})


def save(report: Report, path: Path) -> None:
    """An interrupted write leaves the file's earlier suites as they were."""
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def merged(report: Report, path: Path) -> Report:
    """`report` with the other suites that `path` holds, which must be from the same setup."""
    if not path.exists():
        return report
    stored = load(path)
    there, here = ({**each["hardware"], **each["versions"]} for each in (stored, report))
    differences = [
        f"{key} is {there[key]} there and {here[key]} here"
        for key in there
        if key in here and there[key] != here[key]
    ]
    if differences:
        raise ValueError(
            f"{path} was measured on another setup ({'; '.join(differences)}); "
            "name another file, or delete this one"
        )
    return {**report, "suites": stored["suites"] | report["suites"]}


def load(path: Path) -> Report:
    try:
        report: Report = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); pass a file made by --json") from error
    if not isinstance(report, dict) or report.get("kind") != KIND:
        raise ValueError(f"{path} holds no results of {KIND}; pass a file made by --json")
    if report.get("version") not in (1, VERSION):
        raise ValueError(
            f"{path} has format version {report.get('version')} but this lineal reads up to "
            f"{VERSION}; render it with the lineal that wrote it"
        )
    return _upgraded(report) if report["version"] == 1 else report


def _upgraded(report: Report) -> Report:
    """In version 1 three suites ran no embedding, head, loss or optimizer, and none fused the
    loss. The names of their cases are made to say so."""
    names = {
        "model": "{}, decoder layers alone",
        "compiled": "{}, decoder layers alone",
        "lora": "LoRA, {}, one decoder layer alone",
    }
    for suite, name in names.items():
        for case in report["suites"].get(suite, ()):
            case["name"] = name.format(case["name"])
            for entry in case["entries"].values():
                if suite == "model" and "bytes" in entry:
                    entry["peak_bytes"] = entry.pop("bytes")
    for suite in ("step", "experts"):
        for work in (step.WALL, step.WORKING):
            for case in step.cases_of(report["suites"].get(suite, ()), work):
                case["name"] += ", loss not fused"
    return {**report, "version": VERSION}


def heading(report: Report) -> str:
    hardware = report["hardware"]
    versions = ", ".join(f"{name} {value}" for name, value in report["versions"].items() if value)
    return f"{hardware['name']}, {hardware['kernels']} kernels; {versions}."


def as_text(suite: str, cases: Sequence[Case]) -> str:
    parts = [
        f"{title}\n{format_table(header, rows, right=range(labels, len(header)))}"
        for title, header, rows, labels in SUITES[suite].tables(cases)
    ]
    return "\n\n".join([*parts, *faults(cases)])


def as_markdown(report: Report) -> str:
    parts = [suite_as_markdown(suite, cases) for suite, cases in report["suites"].items()]
    return "\n\n".join([heading(report), *parts])


def suite_as_markdown(suite: str, cases: Sequence[Case]) -> str:
    parts = [
        f"### {table.title}\n\n{markdown_table(table)}" for table in SUITES[suite].tables(cases)
    ]
    return "\n\n".join([*parts, *faults(cases)])


def markdown_table(table: Table) -> str:
    alignment = ["---"] * table.labels + ["---:"] * (len(table.header) - table.labels)
    lines = [f"| {' | '.join(cells)} |" for cells in (table.header, alignment, *table.rows)]
    return "\n".join(lines)


def faults(cases: Sequence[Case]) -> list[str]:
    """Why a peer has no time, with each reason given once."""
    notes = (
        f"{name}: {entry['status']} ({entry['reason']})"
        for case in cases
        for name, entry in case["entries"].items()
        if entry["status"] != "ok"
    )
    return list(dict.fromkeys(notes))


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
