"""The few figures that stand for all the suites. Their rows do not depend on who wins."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from lineal.tools.bench import compiled, decode, experts, matmul, model, sparse, startup, step
from lineal.tools.bench.contest import Case
from lineal.tools.bench.report import Report
from lineal.tools.bench.tables import Table, speedup

_EVERY_PEER = (*matmul.PRECISE_PEERS, *matmul.FAST_PEERS)
_COMPILED_PEERS = (compiled.COMPILED, compiled.ROWWISE, compiled.TENSORWISE)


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
    rivals = [
        Result(f"{label}, {case['name']}", *_against_fastest(case, ours, _COMPILED_PEERS))
        for label, ours in (
            ("fused Llama, not compiled", model.FUSED),
            ("fused Llama, compiled", compiled.FUSED_COMPILED),
        )
        for case in suites["compiled"]
    ]
    steps = _whole_steps(suites["step"])
    rows = [
        *_llama(suites["model"]),
        *steps,
        *_experts(suites["experts"]),
        *rivals,
        *_matmul(suites["matmul"])[:2],
    ]
    return Table(
        "Headline",
        [f"work on one {results['hardware']['name']}", "against", "lineal"],
        [[row.work, row.rival, row.cell(row.value)] for row in rows],
        labels=2,
    )


def goals(results: Report) -> Table:
    suites = results["suites"]
    rows = [
        *_matmul(suites["matmul"]),
        *_shapes(suites["shapes"]),
        *_mlp(suites["mlp"]),
        *_host(suites["decode"]),
        *_llama(suites["model"]),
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
        Result(f"fused MLP, {case['name']}", "bf16", speedup(case, model.FUSED, ["bf16"]), goal)
        for case, goal in zip(cases, (1.5, 1.75, 1.2, 1.7), strict=True)
    ]


def _host(cases: Sequence[Case]) -> list[Result]:
    calls = [case for case in decode.host_cases(cases) if int(case["name"].split(",")[0]) <= 16]
    ratios = [speedup(c, f"lineal {r}", [decode.PLAIN]) for c in calls for r in decode.RECIPES]
    work = "frozen layer, the host's part of an eager call on up to 16 tokens, worst recipe"
    return [Result(work, "`nn.Linear`", matmul.summary(min, ratios), 1.0)]


def _llama(cases: Sequence[Case]) -> list[Result]:
    training, prefill, *decoding = cases
    ours, plain = (training["entries"][name].get("bytes") for name in (model.FUSED, model.PLAIN))
    timed = [
        (training, "eager bf16", 1.3),
        (prefill, "eager bf16", 1.5),
        *((case, "bf16, both in a CUDA graph", 1.45) for case in decoding),
    ]
    return [
        *(
            Result(
                f"fused Llama, {case['name']}",
                rival,
                speedup(case, model.FUSED, [model.PLAIN]),
                goal,
            )
            for case, rival, goal in timed
        ),
        Result(
            "fused Llama, peak training memory", "eager bf16", ours and ours / plain, 1.0, " of it"
        ),
    ]


def _whole_steps(cases: Sequence[Case]) -> list[Result]:
    goals = {str(step.QWEN): 1.1, str(step.LLAMA): 1.25}
    return [
        Result(
            f"fused whole step, shape of {case['name']}",
            "eager bf16",
            speedup(case, model.FUSED, [model.PLAIN]),
            goals[case["name"]],
        )
        for case in step.cases_of(cases, step.WALL)
    ]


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
        *_whole_steps(cases),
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


def _against_fastest(case: Case, ours: str, names: Sequence[str]) -> tuple[str, float | None]:
    ratios = {name: ratio for name in names if (ratio := speedup(case, ours, [name]))}
    return min(ratios.items(), key=lambda item: item[1], default=("no compiled peer ran", None))


def _startup(cases: Sequence[Case]) -> list[Result]:
    entries = cases[0]["entries"]
    return [
        Result(
            f"first step, {cache} kernel cache", "", entries[name]["microseconds"] / 1e6, goal, " s"
        )
        for cache, name, goal in (("empty", startup.COLD, 20.0), ("warm", startup.WARM, 2.0))
    ]
