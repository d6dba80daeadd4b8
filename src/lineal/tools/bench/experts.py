"""The suite `experts`: grouped matmuls, one layer of experts, and a whole step of their model."""

import gc
import itertools
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from lineal import ops
from lineal.core.formats import SCALINGS
from lineal.core.groups import Groups
from lineal.ops import grouped
from lineal.tools.bench import llama, matmul, peers, step
from lineal.tools.bench.changes import converted
from lineal.tools.bench.checks import Check, reference_copy, reference_values, segment_check
from lineal.tools.bench.contest import Bench, Case, Contender, Entry
from lineal.tools.bench.memory import forward_saving
from lineal.tools.bench.tables import Table, side_by_side
from lineal.tools.bench.timing import Call

MATMUL, TRAINING, FROZEN, KEPT = "matmul", "training", "frozen", "kept"
THEIRS, COMPILED, LIGER = "transformers", "transformers, compiled", "Liger"
OURS, DENSE, FBGEMM = "lineal", "lineal's dense", "FBGEMM fast"
ROUTINGS = {"uniform": 0.0, "skewed": 1.0}
"""The spread of a bias on each expert's standard normal logit. With 1, the busiest of 128 experts
gets about ten times the mean."""

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


class Shape(NamedTuple):
    name: str
    width: int
    hidden: int
    experts: int
    top: int


QWEN = Shape("Qwen3-30B-A3B", 2048, 768, 128, 8)
MIXTRAL = Shape("Mixtral", 4096, 14336, 8, 2)
DEEPSEEK = Shape("DeepSeek-V3, 32 experts", 7168, 2048, 32, 8)
# A sixteenth of the layers and of the vocabulary.
MODEL = llama.Shape(
    *(QWEN.name, "qwen3_moe", 9496, QWEN.width, QWEN.hidden, 32, 4),
    layers=3,
    sequences=4,
    extras=(("head_dim", 128), ("experts_implementation", "grouped_mm")),
)


class Sizes(NamedTuple):
    """Only the first shape is also compiled, frozen and weighed."""

    shapes: Sequence[Shape] = (QWEN, MIXTRAL, DEEPSEEK)
    tokens: int = 8192
    few_tokens: int = 16
    model: llama.Shape = MODEL
    backend: str = "inductor"


SIZES = Sizes()


class RoutedCase(step.StepCase):
    routing: str


def measure(bench: Bench, sizes: Sizes = SIZES) -> list[Case]:
    cases: list[Case] = []
    for shape in sizes.shapes:
        for routing in ROUTINGS:
            cases += _matmuls(bench, shape, sizes.tokens, routing)
        cases += _layers(bench, shape, sizes)
        gc.collect()
    return [*cases, *step.whole_steps(bench, [sizes.model])]


def cases_of(cases: Sequence[Case], work: str, routing: str) -> list[RoutedCase]:
    found = cast(list[RoutedCase], step.cases_of(cases, work))
    return [case for case in found if case["routing"] == routing]


def tables(cases: Sequence[Case]) -> list[Table]:
    made = []
    for routing in ROUTINGS:
        timed = ["bf16", "_scaled_grouped_mm", FBGEMM, DENSE, OURS]
        rivals = {"vs dense": [DENSE], "vs FBGEMM": [FBGEMM], "vs bf16": ["bf16"]}
        products = cases_of(cases, MATMUL, routing)
        made.append(matmul.table(f"Grouped matmul, {routing} routing", products, timed, rivals))
        for work, label, unit in ((TRAINING, "forward and backward", 1000), (FROZEN, "frozen", 1)):
            title = f"A layer of experts, {label}, {routing} routing: {'ms' if unit > 1 else 'µs'}"
            if layers := cases_of(cases, work, routing):
                made.append(side_by_side(f"{title} (speed against {THEIRS})", layers, THEIRS, unit))
    for case in step.cases_of(cases, KEPT):
        size = {name: e["bytes"] for name, e in case["entries"].items() if e["status"] == "ok"}
        rows = [[name, f"{n / 2**20:.0f}", f"{n / size[THEIRS]:.2f}"] for name, n in size.items()]
        made.append(Table(f"Kept for backward, {case['name']}", ["layer", "MiB", "share"], rows))
    return made + step.step_tables(cases)


def _routed(bench: Bench, shape: Shape, tokens: int, routing: str) -> list[Tensor]:
    """Hidden states, indices and routing weights."""
    bias = torch.special.ndtri((torch.randperm(shape.experts) + 0.5) / shape.experts)
    logits = torch.randn(tokens, shape.experts) + ROUTINGS[routing] * bias
    logits, index = logits.to(bench.device).topk(shape.top)
    return [bench.normal(tokens, shape.width), index, logits.softmax(1).bfloat16()]


def _case(work: str, routing: str, case: Case) -> RoutedCase:
    return RoutedCase(name=case["name"], entries=case["entries"], work=work, routing=routing)


def _matmuls(bench: Bench, shape: Shape, tokens: int, routing: str) -> list[Case]:
    counts = _routed(bench, shape, tokens, routing)[1].flatten().bincount(minlength=shape.experts)
    return [
        _case(MATMUL, routing, _matmul(bench, counts, n, k))
        for n, k in ((2 * shape.hidden, shape.width), (shape.width, shape.hidden))
    ]


def _matmul(bench: Bench, counts: Tensor, n: int, k: int) -> Case:
    m, ends, dtype = int(counts.sum()), counts.cumsum(0).int(), torch.bfloat16
    a, b = (reference_copy(bench.normal(rows, k), SCALINGS["row"]) for rows in (m, len(ends) * n))
    x, stack = reference_values(a, dtype), reference_values(b, dtype).view(-1, n, k)
    first = b._replace(data=b.data[:n], scale=b.scale[:n])  # type: ignore[index]
    groups = Groups(*grouped.tabulate(ends, m))
    products = [rows @ w.T for rows, w in zip(x.split(counts.tolist()), stack, strict=True)]
    check = segment_check({"the product": torch.cat(products)})
    ours = partial(grouped.grouped_matmul_nt, a, b, None, groups, dtype, "precise", False)
    calls: dict[str, Callable[[], Call]] = {
        OURS: lambda: lambda: [ours()],
        DENSE: lambda: lambda: [ops.matmul_nt(a, first, None, dtype, "precise")],
        FBGEMM: partial(peers.fbgemm_grouped_matmul, a, b, counts),
        "_scaled_grouped_mm": partial(peers.scaled_grouped_mm, a, b, ends),
        "bf16": lambda: lambda: [torch._grouped_mm(x, stack.mT, ends)],
    }
    checks = {DENSE: segment_check({"the product": x @ stack[0].T})}
    contenders = [
        Contender(name, _single(make), checks.get(name, check), name.startswith(OURS), graph=False)
        for name, make in calls.items()
    ]
    return bench.contest(f"{m}, {n}, {k}", contenders, llama.ROUNDS)


def _single(make: Callable[[], Call]) -> Callable[[], list[Call]]:
    return lambda: [make()]


def _layers(bench: Bench, shape: Shape, sizes: Sizes) -> list[Case]:
    try:
        plain = _build(shape, bench.device)
    except ModuleNotFoundError:
        return []  # The whole step says so.
    is_first = shape == sizes.shapes[0]
    sides: dict[str, tuple[Layer, nn.Module]] = {THEIRS: (plain, plain)}
    if is_first:
        sides[COMPILED] = torch.compile(plain, dynamic=False, backend=sizes.backend), plain
    sides[LIGER] = partial(peers.liger_experts, plain), plain
    for format in ("fp8", "fp8-block"):
        sides[f"{OURS} {format}"] = (converted(deepcopy(plain), format),) * 2
    cases: list[Case] = []
    for routing in ROUTINGS:
        inputs = _routed(bench, shape, sizes.tokens, routing)
        cases.append(_case(TRAINING, routing, _training(bench, shape.name, sides, inputs)))
    if not is_first:
        return cases
    cases.append(_case(KEPT, routing, _kept(shape.name, sides, inputs, cases[-1])))
    for format in ("fp8", "fp8-block"):
        sides[f"{OURS} {format}"] = (converted(deepcopy(plain), format, frozen=True),) * 2
    del sides[COMPILED]
    for routing, tokens in itertools.product(ROUTINGS, (sizes.tokens, sizes.few_tokens)):
        inputs, graph = _routed(bench, shape, tokens, routing), tokens == sizes.few_tokens
        title = f"{shape.name}, {tokens} tokens, {'CUDA graph' if graph else 'eager'}"
        cases.append(_case(FROZEN, routing, _inference(bench, title, sides, inputs, graph)))
    return cases


def _build(shape: Shape, device: torch.device) -> nn.Module:
    transformers = llama.import_transformers()
    config = transformers.Qwen3MoeConfig(
        hidden_size=shape.width,
        moe_intermediate_size=shape.hidden,
        num_experts=shape.experts,
        num_experts_per_tok=shape.top,
        experts_implementation="grouped_mm",
    )
    with device:
        layer = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config).bfloat16()
    for stack in layer.parameters():
        nn.init.normal_(stack, std=stack.shape[2] ** -0.5)
    return layer


def _training(bench: Bench, title: str, sides: dict[str, Any], inputs: list[Tensor]) -> Case:
    x, index, weights = inputs
    leaves, dy = [x.requires_grad_(), weights.requires_grad_()], bench.normal(*x.shape)

    def train(layer: Layer, owner: nn.Module) -> list[Tensor]:
        y = layer(x, index, weights)
        dx, dweights, *stacks = torch.autograd.grad(y, [*leaves, *owner.parameters()], dy)
        return [y.detach(), dx, dweights.reshape(-1, 128), *(dw.flatten(0, 1) for dw in stacks)]

    names = ["the output", *(f"the gradient of {n}" for n in ("x", "weights", "gate_up", "down"))]
    check = llama.close_to(dict(zip(names, train(*sides[THEIRS]), strict=True)))
    calls = {name: partial(train, *side) for name, side in sides.items()}
    return bench.contest(title, _contenders(calls, check, False), llama.ROUNDS)


@torch.no_grad()
def _inference(
    bench: Bench, title: str, sides: dict[str, Any], inputs: list[Tensor], graph: bool
) -> Case:
    def infer(layer: Layer) -> list[Tensor]:
        return [layer(*inputs)]

    calls = {name: partial(infer, layer) for name, (layer, _) in sides.items()}
    if graph:
        del calls[LIGER]  # It waits for the GPU, which no graph can hold.
    check = segment_check({"the output": calls[THEIRS]()[0]})
    return bench.contest(title, _contenders(calls, check, graph))


def _contenders(calls: dict[str, Any], check: Check, graph: bool) -> list[Contender]:
    return [
        Contender(name, partial(list, [call]), check, name.startswith(OURS), graph)
        for name, call in calls.items()
    ]


def _kept(title: str, sides: dict[str, Any], inputs: list[Tensor], timed: Case) -> Case:
    """Of the sides that were right when they were `timed`."""
    entries = {
        name: Entry(status="ok", bytes=forward_saving(partial(layer, *inputs), owner)[1])
        for name, (layer, owner) in sides.items()
        if timed["entries"][name]["status"] == "ok"
    }
    return {"name": title, "entries": entries}
