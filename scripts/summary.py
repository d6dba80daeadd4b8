"""The few figures that stand for all the suites. Their rows do not depend on who wins."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

from lineal.tools.bench import experts, integers, lora, matmul, model, step
from lineal.tools.bench.contest import CONTROL, Case
from lineal.tools.bench.llama import FUSED, PLAIN
from lineal.tools.bench.report import Report
from lineal.tools.bench.tables import Table, ratio_cell, speedup


class Work(NamedTuple):
    """A contest on a model, and the name of lineal's side in it."""

    name: str
    case: Case
    ours: str = FUSED
    base: str = PLAIN
    """The side that it is first compared with."""

    @property
    def rival(self) -> str | None:
        """The fastest stack that ran beside plain bf16, and has nothing of lineal's."""
        times = {
            name: entry["microseconds"]
            for name, entry in self.case["entries"].items()
            if entry["status"] == "ok" and not name.startswith("lineal")
            if name not in (PLAIN, CONTROL, lora.ADAPTED)
        }
        return min(times, key=times.get, default=None)

    def speed(self, rival: str) -> float | None:
        return speedup(self.case, self.ours, [rival])

    def memory(self, rival: str) -> float | None:
        entries = self.case["entries"]
        ours, theirs = (entries.get(name, {}).get("peak_bytes") for name in (self.ours, rival))
        return ours / theirs if ours and theirs else None


def headline(results: Report) -> Table:
    """A suite that was not measured has no rows."""
    suites = results["suites"]
    models = [
        [work.name, rival, ratio_cell(work.speed(rival)), _share(work.memory(rival))]
        for work in _works(suites)
        for rival in filter(None, (work.base, work.rival))
    ]
    parts = [*_experts(suites.get("experts", [])), *_matmul(suites.get("matmul", []))]
    return Table(
        "Headline",
        [f"work on one {results['hardware']['name']}", "against", "speed", "peak memory"],
        [*models, *([work, rival, ratio_cell(speed), "-"] for work, rival, speed in parts)],
        labels=2,
    )


def chart(results: Report) -> dict[str, Any]:
    """What `plot_speed` draws."""
    works = _works(results["suites"])
    bars = [
        {
            "name": work.name,
            "speed": speed,
            "rival": work.rival,
            "rival_speed": work.rival and speedup(work.case, work.rival, [PLAIN]),
        }
        for work in works
        if (speed := work.speed(PLAIN) or _speed_through_base(work, works))
    ]
    return {"hardware": results["hardware"]["name"], "works": bars}


def _speed_through_base(work: Work, works: Sequence[Work]) -> float | None:
    """No bf16 runs beside "int8", so its ratio to "fp8" multiplies that of "fp8" to bf16."""
    for other in works:
        if other.case["name"] == work.case["name"] and other.ours == work.base:
            return work.speed(work.base) * other.speed(PLAIN)
    return None


def _works(suites: dict[str, list[Case]]) -> list[Work]:
    """Training comes first. LoRA is shown with bf16 adapters, where peft is faster."""
    compiled, int8, steps, adapted, served = (
        suites.get(name, []) for name in ("compiled", "int8", "step", "lora", "model")
    )
    works = [
        *(Work(case["name"], case) for case in compiled[:1]),
        *(Work(f'"int8" {case["name"]}', case, integers.OURS, FUSED) for case in int8[:1]),
        *(Work(f"training step, {c['name']}", c) for c in step.cases_of(steps, step.WALL)),
        *(Work(case["name"], case, lora.FUSED) for case in adapted[:1]),
        *(Work(case["name"], case) for case in compiled[1:]),
        *(Work(case["name"], case) for case in served if case["name"].startswith(model.DECODING)),
    ]
    return [work for work in works if work.speed(work.base)]


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


Row = tuple[str, str, float | None]
"""The work, what it is compared with, and the speed."""


def _experts(cases: Sequence[Case]) -> Iterator[Row]:
    """The first shape, with uniform routing."""
    ours = f"{experts.OURS} fp8"
    for case in experts.cases_of(cases, experts.TRAINING, "uniform")[:1]:
        work = f"experts of {case['name']}, forward and backward"
        for rival in (experts.THEIRS, experts.COMPILED):
            yield work, rival, speedup(case, ours, [rival])
    for case in experts.cases_of(cases, experts.FROZEN, "uniform"):
        speed = speedup(case, ours, [experts.THEIRS])
        yield f"frozen experts of {case['name']}", experts.THEIRS, speed


def _matmul(cases: Sequence[Case]) -> Iterator[Row]:
    if not cases:
        return
    work = f"precise FP8 matmul, geometric mean of {len(cases)} shapes"
    every_peer = (*matmul.PRECISE_PEERS, *matmul.FAST_PEERS)
    for mode, rivals in (("precise", matmul.PRECISE_PEERS), ("any mode", every_peer)):
        speed = matmul.summary(geometric_mean, [speedup(c, "lineal", rivals) for c in cases])
        yield work, f"{_peers(cases, rivals)}, {mode}", speed


def _peers(cases: Sequence[Case], names: Sequence[str]) -> str:
    """Only the peers that ran are named."""
    ran = (n for n in names if any(case["entries"][n]["status"] == "ok" for case in cases))
    packages = list(dict.fromkeys(f"`{name.removesuffix(' fast')}`" for name in ran))
    return "the faster of " * (len(packages) > 1) + (" and ".join(packages) or "no peer")
