"""The few figures that stand for all the suites. Their rows do not depend on who wins."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

from lineal.tools.bench import compiled, decode, experts, lora, matmul, model, sparse, startup, step
from lineal.tools.bench.contest import CONTROL, Case
from lineal.tools.bench.llama import FUSED, LLAMA, PLAIN, QWEN2
from lineal.tools.bench.report import Report
from lineal.tools.bench.tables import Table, ratio_cell, speedup

_EVERY_PEER = (*matmul.PRECISE_PEERS, *matmul.FAST_PEERS)
_LARGEST = 5
_MODEL_GOALS = (
    (f"training step, {LLAMA}", compiled.TENSORWISE, 1.12),
    (f"training step, {LLAMA}", PLAIN, 1.75),
    (f"training step, {LLAMA._replace(sequences=1)}", PLAIN, 1.4),
    (f"training step, {QWEN2}", PLAIN, 1.4),
    (f"LoRA step, {LLAMA}, bf16 adapters", PLAIN, 1.8),
    (f"prefill, {LLAMA}", compiled.ROWWISE, 1.1),
    (f"decoding, {LLAMA.name}, batch 1", PLAIN, 2.1),
    (f"decoding, {LLAMA.name}, batch 16", PLAIN, 1.9),
)


class Work(NamedTuple):
    """A contest on a model, and the name of lineal's side in it."""

    name: str
    case: Case
    ours: str = FUSED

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


class Result(NamedTuple):
    work: str
    rival: str
    value: float | None
    goal: float | None = None
    unit: str = "x"
    """With "x" more is better. With any other, less is."""

    def cell(self, value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}{self.unit}"

    @property
    def verdict(self) -> str:
        if self.value is None or self.goal is None:
            return "not measured" if self.value is None else ""
        met = self.value >= self.goal if self.unit == "x" else self.value <= self.goal
        return "met" if met else "**missed**"


def headline(results: Report) -> Table:
    suites = results["suites"]
    models = [
        [work.name, rival, ratio_cell(work.speed(rival)), _share(work.memory(rival))]
        for work in _works(suites)
        for rival in filter(None, (PLAIN, work.rival))
    ]
    parts = [*_experts(suites["experts"]), *_matmul(suites["matmul"])[:2]]
    return Table(
        "Headline",
        [f"work on one {results['hardware']['name']}", "against", "speed", "peak memory"],
        [*models, *([row.work, row.rival, row.cell(row.value), "-"] for row in parts)],
        labels=2,
    )


def chart(results: Report) -> dict[str, Any]:
    """What `plot_speed` draws."""
    works = [
        {
            "name": work.name,
            "speed": work.speed(PLAIN),
            "rival": work.rival,
            "rival_speed": work.rival and speedup(work.case, work.rival, [PLAIN]),
        }
        for work in _works(results["suites"])
    ]
    return {"hardware": results["hardware"]["name"], "works": works}


def _works(suites: dict[str, list[Case]]) -> list[Work]:
    """Training comes first. LoRA is shown with bf16 adapters, where peft is faster."""
    large, prefill = (Work(case["name"], case) for case in suites["compiled"])
    steps = step.cases_of(suites["step"], step.WALL)
    works = [
        large,
        *(Work(f"training step, {case['name']}", case) for case in steps),
        *(Work(case["name"], case, lora.FUSED) for case in suites["lora"][:1]),
        prefill,
        *(Work(c["name"], c) for c in suites["model"] if c["name"].startswith(model.DECODING)),
    ]
    return [work for work in works if work.speed(PLAIN)]


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f} of it"


def goals(results: Report) -> Table:
    suites = results["suites"]
    rows = [
        *_models(suites),
        *_matmul(suites["matmul"]),
        _largest(suites["matmul"]),
        *_shapes(suites["shapes"]),
        *_mlp(suites["mlp"]),
        *_host(suites["decode"]),
        *_startup(suites["startup"]),
        *_steps(suites["step"]),
    ]
    return Table(
        "Goals",
        ["work", "against", "measured", "goal", ""],
        [[r.work, r.rival, r.cell(r.value), r.cell(r.goal), r.verdict] for r in rows],
        labels=2,
    )


def _over(
    how: Callable[[list[float]], float], cases: Sequence[Case], name: str, rivals: Sequence[str]
) -> float | None:
    return matmul.summary(how, [speedup(case, name, rivals) for case in cases])


def _peers(cases: Sequence[Case], names: Sequence[str]) -> str:
    """Only the peers that ran are named."""
    ran = (n for n in names if any(case["entries"][n]["status"] == "ok" for case in cases))
    packages = list(dict.fromkeys(f"`{name.removesuffix(' fast')}`" for name in ran))
    return "the faster of " * (len(packages) > 1) + (" and ".join(packages) or "no peer")


def _matmul(cases: Sequence[Case]) -> list[Result]:
    return [
        Result(
            f"{mode} FP8 matmul, geometric mean of {len(cases)} shapes",
            f"{_peers(cases, rivals)}, {their_mode}",
            _over(geometric_mean, cases, name, rivals),
            goal,
        )
        for mode, name, their_mode, rivals, goal in (
            ("precise", "lineal", "precise", matmul.PRECISE_PEERS, 1.15),
            ("precise", "lineal", "any mode", _EVERY_PEER, 1.0),
            ("fast", "lineal fast", "any mode", _EVERY_PEER, 1.05),
        )
    ]


def _largest(cases: Sequence[Case]) -> Result:
    by_size = sorted(cases, key=lambda case: math.prod(map(int, case["name"].split(","))))
    largest = by_size[-_LARGEST:]
    return Result(
        f"precise FP8 matmul, geometric mean of the {len(largest)} largest shapes",
        f"{_peers(largest, _EVERY_PEER)}, any mode",
        _over(geometric_mean, largest, "lineal", _EVERY_PEER),
        0.95,
    )


def _shapes(cases: Sequence[Case]) -> list[Result]:
    return [
        Result(
            f"precise FP8 matmul, {label} of {len(cases)} drawn shapes",
            f"{_peers(cases, matmul.PRECISE_PEERS)}, precise",
            _over(how, cases, "lineal", matmul.PRECISE_PEERS),
            goal,
        )
        for label, how, goal in (("geometric mean", geometric_mean, 1.05), ("worst", min, 0.9))
    ]


def _mlp(cases: Sequence[Case]) -> list[Result]:
    return [
        Result(f"fused MLP, {case['name']}", "bf16", speedup(case, FUSED, ["bf16"]), goal)
        for case, goal in zip(cases, (1.5, 1.75, 1.2, 1.7), strict=True)
    ]


def _host(cases: Sequence[Case]) -> list[Result]:
    calls = [case for case in decode.host_cases(cases) if int(case["name"].split(",")[0]) <= 16]
    ratios = [speedup(c, f"lineal {r}", [decode.PLAIN]) for c in calls for r in decode.RECIPES]
    work = "frozen layer, the host's part of an eager call on up to 16 tokens, worst recipe"
    return [Result(work, "`nn.Linear`", matmul.summary(min, ratios), 1.0)]


def _models(suites: dict[str, list[Case]]) -> Iterator[Result]:
    works = {work.name: work for work in _works(suites)}
    for name, rival, goal in _MODEL_GOALS:
        work = works.get(name)
        yield Result(name, rival, work and work.speed(rival), goal)
        if rival == compiled.TENSORWISE:
            yield Result("its peak memory", rival, work and work.memory(rival), 1.0, " of it")


def _steps(cases: Sequence[Case]) -> list[Result]:
    sparse_goals = {0.75: 2.3, 0.9: 4.0}
    return [
        *(
            Result(
                f"host time of a layer's forward and backward, {case['name']}",
                "`nn.Linear`",
                speedup(case, step.TORCH_LAYER, [step.OUR_LAYER]),
                2.0,
                " of it",
            )
            for case in step.cases_of(cases, step.LAYER)
        ),
        *(
            Result(
                f"sparse bf16, eager forward and backward, {case['sparsity']:.0%} zero blocks",
                sparse.DENSE,
                speedup(case, step.SPARSE, [sparse.DENSE]),
                sparse_goals[case["sparsity"]],
            )
            for case in sparse.cases_of(cases, sparse.TRAINING)
        ),
    ]


def _experts(cases: Sequence[Case]) -> list[Result]:
    """The first shape, with uniform routing."""
    training = experts.cases_of(cases, experts.TRAINING, "uniform")[0]
    work, ours = f"experts of {training['name']}, forward and backward", f"{experts.OURS} fp8"
    return [
        *(
            Result(work, rival, speedup(training, ours, [rival]))
            for rival in (experts.THEIRS, experts.COMPILED)
        ),
        *(
            Result(f"frozen experts of {case['name']}", rival, speedup(case, ours, [rival]))
            for case in experts.cases_of(cases, experts.FROZEN, "uniform")
            for rival in [experts.THEIRS]
        ),
    ]


def _startup(cases: Sequence[Case]) -> list[Result]:
    entries = cases[0]["entries"]
    return [
        Result(
            f"first step, {cache} kernel cache", "", entries[name]["microseconds"] / 1e6, goal, " s"
        )
        for cache, name, goal in (("empty", startup.COLD, 20.0), ("warm", startup.WARM, 2.0))
    ]
