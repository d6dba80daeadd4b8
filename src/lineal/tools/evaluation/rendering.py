"""A report as text for people, and as JSON."""

import json
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from textwrap import indent
from typing import Any

from lineal import __version__
from lineal.core.table import format_table
from lineal.tools.evaluation.break_even import LAYERS, BreakEven
from lineal.tools.evaluation.report import Report
from lineal.tools.evaluation.speed import DECODED_TOKENS, Timing
from lineal.tools.evaluation.trial import Trial

JSON_VERSION = 2

_WORKLOADS = ("prefill", "decode", "training")
_WORST_LAYERS = 10
_OUT_OF_MEMORY = "out of memory"


def as_json(report: Report) -> str:
    """Strict JSON: a figure that is not finite becomes null."""
    settings = report._asdict()
    trials, original_bytes = settings.pop("trials"), settings.pop("weight_bytes")
    libraries = {name: metadata.version(name) for name in ("torch", "transformers")}
    document = {
        "version": JSON_VERSION,
        "libraries": {"lineal": __version__, **libraries},
        **settings,
        "original": {"perplexity": _finite(report.perplexity), "weight_bytes": original_bytes},
        "recipes": [_trial_json(trial) for trial in trials],
    }
    return json.dumps(document, indent=2, allow_nan=False)


def _trial_json(trial: Trial) -> dict[str, Any]:
    accuracy = trial.accuracy
    return {
        "recipe": trial.recipe,
        "perplexity": _finite(accuracy.perplexity),
        "kl_divergence": _finite(accuracy.kl_divergence),
        "weight_bytes": trial.weight_bytes,
        "speed": {
            workload: timing and {**timing._asdict(), "speedup": timing.speedup}
            for workload, timing in trial.speed.items()
        },
        "kernels": trial.kernels,
        "diagnosis": [asdict(row) for row in trial.diagnosis],
        "break_even": [each._asdict() for each in trial.break_evens],
        "layer_shapes": [shape._asdict() for shape in trial.shapes],
        "left_alone": trial.left_alone,
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def as_text(report: Report) -> str:
    parts = [
        f"{report.model} on {report.device}, in {report.dtype}\n"
        f"{report.tokens} tokens of {report.text}, in sequences of {report.sequence_length}",
        _summary(report),
        _legend(report),
        _left_alone({name: why for t in report.trials for name, why in t.left_alone.items()}),
    ]
    # Recipes often share a finding, which is then said once.
    for describe in (_worst_layers, _small_model, _small_layers, _kernels):
        recipes_by_finding: dict[str, list[str]] = {}
        for trial in report.trials:
            if finding := describe(trial, report):
                recipes_by_finding.setdefault(finding, []).append(trial.recipe)
        parts += [f"{', '.join(names)}: {finding}" for finding, names in recipes_by_finding.items()]
    return "\n\n".join(filter(None, parts))


def _summary(report: Report) -> str:
    workloads = _WORKLOADS if report.trials[0].speed else ()
    header = ["recipe", "perplexity", "KL", "weights, MiB"]
    header += [f"{workload}, tokens/s" for workload in workloads]
    original = ["original", f"{report.perplexity:.3f}", "", f"{report.weight_bytes / 2**20:.1f}"]
    original += [_original_rate(trial.speed[w] for trial in report.trials) for w in workloads]
    rows = [
        [
            trial.recipe,
            f"{trial.accuracy.perplexity:.3f}",
            f"{trial.accuracy.kl_divergence:.4f}",
            f"{trial.weight_bytes / 2**20:.1f} ({trial.weight_bytes / report.weight_bytes:.2f}x)",
            *(_rate(trial.speed[workload]) for workload in workloads),
        ]
        for trial in report.trials
    ]
    return format_table(header, [original, *rows], right=range(1, len(header)))


def _original_rate(timings: Iterable[Timing | None]) -> str:
    rates = [timing.tokens / timing.original_seconds for timing in timings if timing]
    return f"{statistics.median(rates):,.0f}" if rates else ""


def _rate(timing: Timing | None) -> str:
    if timing is None:
        return _OUT_OF_MEMORY
    return f"{timing.tokens / timing.seconds:,.0f} ({timing.speedup:.2f}x)"


def _legend(report: Report) -> str:
    lines = [
        "KL is the mean divergence of the next-token distribution from the original's, in nats.",
        "Weights are counted frozen, with the unquantized ones at 16 bits.",
    ]
    if not report.trials[0].speed:
        return "\n".join([*lines, "Speed is measured only on a CUDA GPU."])
    sequences, length = report.speed_batch
    lines += [
        "Speed is eager, with lineal.fuse. Prefill and training (forward and backward) take",
        f"{sequences} x {length} tokens; decode generates {DECODED_TOKENS} tokens of one sequence.",
        "Each ratio is to the original, timed in turns with that recipe.",
    ]
    if not all(all(trial.speed.values()) for trial in report.trials):
        lines.append(f'Where it says "{_OUT_OF_MEMORY}", pass a smaller --speed-tokens.')
    return "\n".join(lines)


def _left_alone(reasons: Mapping[str, str]) -> str:
    lines = dict.fromkeys(f"{_glob(name)}: {reason}" for name, reason in reasons.items())
    return _section("Layers that did not run quantized", "\n".join(lines)) if lines else ""


def _worst_layers(trial: Trial, report: Report) -> str:
    worst = [row for row in trial.diagnosis[:_WORST_LAYERS] if row.share]
    if not worst:
        return ""
    rows = [(row.name, f"{row.share:.1%}", row.note) for row in worst]
    header = ("layer", "share of KL", "note" * any(row.note for row in worst))
    return _section(
        "layers that lose most accuracy, on the first sequence; --skip leaves layers unquantized",
        format_table(header, rows, right=[1]),
    )


def _small_model(trial: Trial, report: Report) -> str:
    if not trial.break_evens:
        return ""
    works = " or ".join(each.work for each in trial.break_evens if each.measured)
    title = f"this model is too small to gain speed{f' in {works}' if works else ''}"
    body = "\n".join(map(_break_even, trial.break_evens))
    return _section(f"{title} at {math.prod(report.speed_batch)} tokens", body)


def _break_even(each: BreakEven) -> str:
    size = "a width of {}" if each.size == "width" else "{} tokens a batch"
    work = "the frozen layers" if each.work == LAYERS else each.work
    source = "measured here" if each.measured else "estimated for an H100"
    if each.gains_from is None:
        return f"{source}: no gain in {work} up to {size.format(each.tried_up_to)}"
    return f"{source}: a gain in {work} from {size.format(each.gains_from)}"


def _small_layers(trial: Trial, report: Report) -> str:
    if not trial.shapes:
        return ""
    small = [shape for shape in trial.shapes if shape.too_small]
    title = (
        f"{sum(len(shape.layers) for shape in small)} of "
        f"{sum(len(shape.layers) for shape in trial.shapes)} layers are too small to gain speed "
        f"at {math.prod(report.speed_batch)} tokens"
    )
    if trial.speed:
        title += ", as measured frozen beside the original"
    else:
        title += "\nThis is an estimate, from an H100's rates of arithmetic and of memory"
    rows = [
        (
            f"{shape.experts} x " * bool(shape.experts)
            + f"{shape.out_features} x {shape.in_features}",
            "" if shape.speedup is None else f"{shape.speedup:.2f}x",
            "too small" if shape.too_small else "gains",
            glob,
        )
        for shape in trial.shapes
        for glob in _globs(shape.layers)
    ]
    table = [("out x in", "speed", "verdict", "layers"), *rows]
    header, *body = table if trial.speed else [(row[0], *row[2:]) for row in table]
    return _section(title, format_table(header, body))


def _kernels(trial: Trial, report: Report) -> str:
    rows = [
        (workload, str(layers), kernel)
        for workload, counts in trial.kernels.items()
        for kernel, layers in counts.items()
    ]
    return _section("forward kernels", format_table(("work", "layers", "kernel"), rows, right=[1]))


def _globs(names: Sequence[str]) -> list[str]:
    """Fold the layers that differ only in their index."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(_glob(name), []).append(name)
    return [glob if len(members) > 1 else members[0] for glob, members in groups.items()]


def _glob(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _section(title: str, body: str) -> str:
    return f"{title}\n{indent(body, '  ')}"
