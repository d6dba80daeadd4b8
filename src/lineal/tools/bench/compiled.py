"""The suite `compiled`: the fused Llama, with no compiler, beside the fastest stacks with one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from lineal.tools.bench import llama, model, peers, training
from lineal.tools.bench.changes import unchanged
from lineal.tools.bench.contest import Bench, Case
from lineal.tools.bench.llama import FUSED, LLAMA, PLAIN, Shape
from lineal.tools.bench.tables import Table, peak_memory, side_by_side

ROWWISE = "torchao rowwise, compiled"
TENSORWISE = "torchao tensorwise, compiled, with Liger's loss"


def measure(bench: Bench, shape: Shape = LLAMA, backend: str = "inductor") -> list[Case]:
    return [training_step(bench, shape, backend), prefill(bench, shape, backend)]


def tables(cases: Sequence[Case]) -> list[Table]:
    title = "Llama beside torch.compile: ms (speed against eager bf16)"
    return [side_by_side(title, cases, PLAIN, 1000), *peak_memory(cases)]


def training_step(bench: Bench, shape: Shape = LLAMA, backend: str = "inductor") -> Case:
    case, _ = training.contest(
        bench,
        f"training step, {shape}",
        llama.build(shape, bench.device),
        llama.random_tokens(shape, bench.device),
        {PLAIN: unchanged, FUSED: training.fused},
        {TENSORWISE: partial(_tensorwise, backend=backend)},
    )
    return case


def prefill(bench: Bench, shape: Shape = LLAMA, backend: str = "inductor") -> Case:
    """A cache would make each layer's code depend on its index, and so be compiled again."""
    ours = {name: model.SIDES[name] for name in (PLAIN, FUSED)}
    rival = {ROWWISE: partial(_rowwise, backend=backend)}
    return model.prefill(bench, shape, ours, rival, cache=False)


def _tensorwise(plain: Any, backend: str) -> nn.Module:
    peers.liger_loss(plain)
    _compile_layers(peers.torchao_training(plain.model, "tensorwise"), backend)
    return plain


def _rowwise(plain: Any, backend: str) -> nn.Module:
    _compile_layers(peers.torchao_inference(plain.model), backend)
    return plain


def _compile_layers(decoder: Any, backend: str) -> None:
    """The layers share one compiled graph. `fullgraph` forbids a quiet return to eager code."""
    for layer in decoder.layers:
        layer.compile(backend=backend, fullgraph=True, dynamic=False)
