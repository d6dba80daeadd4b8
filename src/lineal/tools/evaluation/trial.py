"""Try one recipe on a loaded model, which stays as it is."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lineal.core.formats import UNSCALED
from lineal.core.recipe import as_recipe, weight_scaling
from lineal.model.conversion import convert
from lineal.model.explanation import Row, explain
from lineal.model.freezing import freeze
from lineal.nn import selection
from lineal.nn.experts_layer import experts_per_token
from lineal.nn.stored import codes_in
from lineal.tools.evaluation import speed
from lineal.tools.evaluation.accuracy import Accuracy, measure_accuracy
from lineal.tools.evaluation.layer_sizes import LayerShape, estimate_shapes, measure_shapes
from lineal.tools.evaluation.progress import progress
from lineal.tools.evaluation.speed import Pair, Timing

_BASELINE_ITEMSIZE = 2
"""Unquantized weights count as 16 bits, as a GPU holds them, even where the CPU widens them."""


class Trial(NamedTuple):
    recipe: str
    accuracy: Accuracy
    weight_bytes: int
    speed: dict[str, Timing | None]
    """By workload; None for one that ran out of memory. Empty if nothing was timed."""
    shapes: list[LayerShape]
    kernels: dict[str, dict[str, int]]
    """By workload, how many layers ran each kernel in the forward pass."""
    left_alone: dict[str, str]
    """The reason, by the layer's name."""


def try_recipe(
    model: nn.Module, recipe: str, windows: Sequence[Tensor], batch: Tensor, *, timed: bool
) -> Trial:
    """Accuracy is measured on `windows`, and speed on the matrix of tokens `batch`."""
    twin = convert(_sharing_tensors(model), recipe)
    pair, timings = (model, twin), {}
    if timed:
        timings["training"] = _if_it_fits(speed.time_training, pair, batch)
    freeze(twin)
    rows = explain(twin)
    is_quantized = weight_scaling(as_recipe(recipe)) != UNSCALED
    quantized = [row for row in rows if row.recipe is not None and is_quantized]
    firsts: dict[str, Row] = {}
    for row in quantized:
        firsts.setdefault(_module_name(row), row)
    accuracy = measure_accuracy(model, twin, firsts, progress(windows, f"{recipe} accuracy"))
    uncalled = [row.name for row in quantized if _module_name(row) not in accuracy.layer_errors]
    called = [replace(row, name=name) for name, row in firsts.items() if row.name not in uncalled]
    top = max(map(experts_per_token, selection.experts(model)), default=1)
    token_counts = {"accuracy": len(windows[0])}
    if timed:
        timings["prefill"] = _if_it_fits(speed.time_prefill, pair, batch)
        timings["decode"] = _if_it_fits(speed.time_decode, pair, batch)
        token_counts |= {"prefill": batch.numel(), "decode": 1}
        shapes = measure_shapes(called, batch.numel(), top, pair)
    else:
        shapes = estimate_shapes(called, batch.numel(), top)
    kernels = {work: _kernels(twin, tokens, uncalled) for work, tokens in token_counts.items()}
    left_alone = {row.name: row.note for row in rows if row.recipe is None}
    left_alone |= dict.fromkeys(uncalled, "converted, but the model never called it")
    return Trial(recipe, accuracy, weight_bytes(twin), timings, shapes, kernels, left_alone)


def weight_bytes(model: nn.Module) -> int:
    """The Parameters, and the bytes and scales of frozen layers. Shared ones count once."""
    return sum(
        weight.numel() * _BASELINE_ITEMSIZE
        if (codes := codes_in(weight)) is None
        else codes._data.nbytes + codes._scale.nbytes
        for weight in model.parameters()
    )


def _module_name(row: Row) -> str:
    """A stack's row has the name of its Parameter."""
    return row.name.rpartition(".")[0] if len(row.shape) == 3 else row.name


def _sharing_tensors(model: nn.Module) -> nn.Module:
    """A copy of the modules alone. Frozen, it adds only its quantized weights to the memory."""
    tensors = (*model.parameters(), *model.buffers())
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})


def _if_it_fits(
    measure: Callable[[Pair, Tensor], Timing], pair: Pair, batch: Tensor
) -> Timing | None:
    try:
        return measure(pair, batch)
    except torch.OutOfMemoryError:
        return None


def _kernels(model: nn.Module, tokens: int, uncalled: Sequence[str]) -> dict[str, int]:
    rows = explain(model, tokens=tokens)
    return dict(Counter(row.kernel for row in rows if row.kernel and row.name not in uncalled))
