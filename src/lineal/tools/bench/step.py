"""The suite `step`: eager training at everyday sizes, where the host's time counts too."""

import gc
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

import lineal
from lineal.tools.bench import llama, sparse
from lineal.tools.bench.changes import converted
from lineal.tools.bench.checks import Check, WrongResult
from lineal.tools.bench.contest import Bench, Case, Contender
from lineal.tools.bench.model import CONVERTED, FUSED, PLAIN
from lineal.tools.bench.tables import (
    Table,
    control_ratio,
    ratio_cell,
    side_by_side,
    time_cell,
)
from lineal.tools.bench.timing import Call, Sampler, working_timer

LAYER, WALL, WORKING = "layer", "wall time", "working time"
TORCH_LAYER, OUR_LAYER = "nn.Linear", "lineal.Linear"
SPARSE = sparse.ours("bf16", sparse.LARGE_BLOCK)
STEPS_A_SAMPLE = 3
"""In a row, so that the host can run ahead into the next step, as it does in training."""
PROFILED_ROUNDS = 3
LEARNING_RATE = 1e-6
LOSS_RISE = 0.02
"""Steps on one batch lower the loss, and FP8 moves it by under 0.002 of itself."""


class Shape(NamedTuple):
    name: str
    architecture: str
    vocabulary: int
    width: int
    hidden: int
    heads: int
    key_value_heads: int
    layers: int
    sequences: int
    length: int = 2048
    extras: tuple[tuple[str, Any], ...] = ()
    """Other entries of the config."""

    def __str__(self) -> str:
        return f"{self.name}, {self.sequences} x {self.length} tokens"


# A quarter of the layers and of the vocabulary, so that every part keeps its share of the time.
QWEN = Shape("Qwen2.5 1.5B", "qwen2", 38000, 1536, 8960, 12, 2, layers=7, sequences=2)
LLAMA = Shape("Llama 3 8B", "llama", 32064, 4096, 14336, 32, 8, layers=8, sequences=1)


class Sizes(NamedTuple):
    stacked_layers: int = 16
    features: int = 1024
    tokens: int = 256
    models: Sequence[Shape] = (QWEN, LLAMA)
    sparse_layer: sparse.Sizes = sparse.Sizes(sparsities=(0.75, 0.9))


SIZES = Sizes()


class StepCase(Case):
    work: str


def measure(bench: Bench, sizes: Sizes = SIZES) -> list[Case]:
    # The models come last: once the profiler has run, every launch may cost the host more.
    return [
        _small_layer(bench, sizes),
        *sparse.measure_eager_training(bench, sizes.sparse_layer),
        *whole_steps(bench, sizes.models),
    ]


def cases_of(cases: Sequence[Case], work: str) -> list[StepCase]:
    return [case for case in cast(Sequence[StepCase], cases) if case["work"] == work]


def tables(cases: Sequence[Case]) -> list[Table]:
    layer = f"A small layer's forward and backward: µs a layer (speed against {TORCH_LAYER})"
    return [
        side_by_side(layer, cases_of(cases, LAYER), TORCH_LAYER),
        *step_tables(cases),
        _sparse_table(sparse.cases_of(cases, sparse.TRAINING)),
    ]


def step_tables(cases: Sequence[Case]) -> list[Table]:
    return [
        side_by_side(f"A whole training step, {label}: ms (speed against bf16)", timed, PLAIN, 1000)
        for work, label in ((WALL, "wall time"), (WORKING, "the GPU's working time"))
        if (timed := cases_of(cases, work))
    ]


def _small_layer(bench: Bench, sizes: Sizes) -> StepCase:
    count, width = sizes.stacked_layers, sizes.features
    x, dy = bench.normal(sizes.tokens, width).requires_grad_(), bench.normal(sizes.tokens, width)
    plain, ours = (
        nn.Sequential(*(kind(width, width, False, x.device, x.dtype) for _ in range(count)))
        for kind in (nn.Linear, lineal.Linear)
    )
    ours.load_state_dict(plain.state_dict())

    def step(stack: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        y = stack(x)
        return [y.detach(), *torch.autograd.grad(y, inputs, dy)]

    def timer_of_one_layer(calls: Sequence[Call], check: Check, graph: bool) -> Sampler:
        sample = bench.timer(calls, check, graph)
        return lambda: sample() / count

    steps = {
        name: partial(step, stack, [x, *stack.parameters()])
        for name, stack in ((TORCH_LAYER, plain), (OUR_LAYER, ours))
    }
    gradients = [f"the gradient of {name}" for name in ("x", *plain.state_dict())]
    check = llama.close_to(dict(zip(["the output", *gradients], steps[TORCH_LAYER](), strict=True)))
    contenders = [
        Contender(name, partial(list, [call]), check, ours=True, graph=False)
        for name, call in steps.items()
    ]
    title = f"{width} x {width}, {sizes.tokens} tokens"
    return _case(LAYER, replace(bench, timer=timer_of_one_layer).contest(title, contenders))


def whole_steps(bench: Bench, shapes: Sequence[Shape]) -> list[StepCase]:
    try:
        transformers = llama.import_transformers()
    except ModuleNotFoundError as error:
        missing: Case = {
            "name": "",
            "entries": {PLAIN: {"status": "missing", "reason": str(error)}},
        }
        return [_case("", missing)]
    cases, profiled = [], {}
    for shape in shapes:
        steps, check = _checked_steps(_build(transformers, shape, bench.device), shape)
        in_a_row = [
            Contender(name, partial(list, [step] * STEPS_A_SAMPLE), check, ours=True, graph=False)
            for name, step in steps.items()
        ]
        cases.append(_case(WALL, bench.contest(str(shape), in_a_row, llama.ROUNDS)))
        # These are not `ours`, so that a GPU that cannot be profiled still gives its wall times.
        profiled[str(shape)] = [
            Contender(name, partial(list, [step]), check, graph=False)
            for name, step in steps.items()
        ]
    if bench.timed and bench.device.type == "cuda":
        bench = replace(bench, timer=working_timer)
    for title, contenders in profiled.items():
        cases.append(_case(WORKING, bench.contest(title, contenders, PROFILED_ROUNDS)))
    return cases


def _build(transformers: Any, shape: Shape, device: torch.device) -> Any:
    """Each layer keeps the size of its input, as in `llama.build`, whose bounds then hold."""
    config = transformers.AutoConfig.for_model(
        shape.architecture,
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_value_heads,
        initializer_range=shape.width**-0.5,
        use_cache=False,
        **dict(shape.extras),
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    nn.init.normal_(model.get_input_embeddings().weight)
    for name, weight in model.named_parameters():
        if "down_proj" in name:
            nn.init.normal_(weight, std=shape.hidden**-0.5)
    return model.train()


def _checked_steps(plain: Any, shape: Shape) -> tuple[dict[str, Call], Check]:
    """Gradients are compared here, while every side still has the same weights."""
    gc.collect()  # The last model's garbage could be gigabytes.
    tokens = torch.randint(shape.vocabulary, (shape.sequences, shape.length), device=plain.device)
    models = {
        PLAIN: plain,
        CONVERTED: converted(deepcopy(plain)),
        FUSED: converted(deepcopy(plain), fused=True),
    }
    first_loss, expected = _loss_and_gradients(plain, tokens)
    for name in (CONVERTED, FUSED):
        _require_close(f"{name} is wrong in {shape}", models[name], tokens, expected)

    def check(results: Sequence[Tensor]) -> None:
        loss = results[0].item()
        if not 0 < loss <= first_loss * (1 + LOSS_RISE):
            raise WrongResult(f"the loss is {loss:.3f}, and bf16 began at {first_loss:.3f}")

    return {name: _training_step(model, tokens) for name, model in models.items()}, check


def _loss_and_gradients(model: nn.Module, tokens: Tensor) -> tuple[float, dict[str, Tensor]]:
    weights, loss = dict(model.named_parameters()), model(tokens, labels=tokens).loss
    gradients = torch.autograd.grad(loss, list(weights.values()))
    return loss.item(), dict(zip(weights, gradients, strict=True))


def _require_close(
    complaint: str, model: nn.Module, tokens: Tensor, expected: dict[str, Tensor]
) -> None:
    """Each gradient as a whole: a piece of the head's or of a bias's can be nearly zero."""
    _, gradients = _loss_and_gradients(model, tokens)
    for name, want in expected.items():
        error = (gradients[name].float() - want).norm() / want.float().norm()
        if not error <= llama.GRADIENT_ERROR:
            raise WrongResult(
                f"{complaint}: the gradient of {name} differs from bf16 by {error.item():.0%}"
            )


def _training_step(model: nn.Module, tokens: Tensor) -> Call:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def step() -> list[Tensor]:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach()]

    return step


def _case(work: str, case: Case) -> StepCase:
    return StepCase(name=case["name"], entries=case["entries"], work=work)


def _sparse_table(cases: Sequence[sparse.SparseCase]) -> Table:
    return Table(
        sparse.title_with_shape("A sparse layer's forward and backward (µs)", cases),
        ["zero blocks", sparse.DENSE, SPARSE, "vs dense", "control"],
        [
            [
                f"{case['sparsity']:.0%}",
                *(time_cell(case["entries"][name]) for name in (sparse.DENSE, SPARSE)),
                sparse.speed_cell(case, SPARSE, sparse.DENSE),
                ratio_cell(control_ratio(case)),
            ]
            for case in cases
        ],
    )
