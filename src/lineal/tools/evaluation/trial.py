"""Try one recipe on a loaded model, which stays as it is."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lineal.core.formats import UNSCALED
from lineal.core.recipe import as_recipe, weight_scaling
from lineal.model.conversion import convert
from lineal.model.diagnosis import NEVER_CALLED, diagnose
from lineal.model.diagnosis import Row as Blamed
from lineal.model.explanation import Row, explain
from lineal.model.freezing import freeze
from lineal.model.fusion.modules import fuse
from lineal.nn import selection
from lineal.nn.experts_layer import experts_per_token
from lineal.nn.stored import codes_in
from lineal.tools.evaluation import break_even, speed
from lineal.tools.evaluation.accuracy import Accuracy, measure_accuracy
from lineal.tools.evaluation.break_even import BreakEven
from lineal.tools.evaluation.layer_sizes import LayerShape, estimate_shapes, measure_shapes
from lineal.tools.evaluation.progress import progress
from lineal.tools.evaluation.speed import Pair, Timing

_BASELINE_ITEMSIZE = 2
"""Unquantized weights count as 16 bits, as a GPU holds them, even where the CPU widens them."""


class Trial(NamedTuple):
    recipe: str
    accuracy: Accuracy
    diagnosis: list[Blamed]
    """The layers that ran on the first window, worst first."""
    weight_bytes: int
    speed: dict[str, Timing | None]
    """By workload; None for one that ran out of memory. Empty if nothing was timed."""
    break_evens: list[BreakEven]
    """Empty unless the model is too small to gain speed."""
    shapes: list[LayerShape]
    kernels: dict[str, dict[str, int]]
    """By workload, how many layers ran each kernel in the forward pass."""
    left_alone: dict[str, str]
    """The reason, by the layer's name."""


def try_recipe(
    model: Any,
    recipe: str,
    windows: Sequence[Tensor],
    batch: Tensor,
    *,
    timed: bool,
    skip: Sequence[str] = (),
) -> Trial:
    """Accuracy is measured on `windows`, and speed on the matrix of tokens `batch`."""
    twin = convert(_sharing_tensors(model), recipe, skip=skip)
    is_quantized = weight_scaling(as_recipe(recipe)) != UNSCALED
    has_layers = is_quantized and any(row.recipe for row in explain(twin))
    # Before the twin is frozen, so that the rounding of the weights counts.
    diagnosis = diagnose(twin, windows[0][None], use_cache=False) if has_layers else ()
    pair, timings, break_evens = (model, twin), {}, []

    def time(work: str, timer: Callable[[Pair, Tensor], Timing]) -> None:
        at = partial(_if_it_fits, timer, pair)
        timings[work] = at(batch)
        if has_layers and work != "decode":
            break_evens.extend(break_even.measure(work, timings[work], at, batch))

    if timed:
        _fuse_quietly(twin)
        time("training", speed.time_training)
    freeze(twin)
    rows = explain(twin)
    idle = {row.name for row in diagnosis if row.note == NEVER_CALLED}
    quantized = [row for row in rows if row.recipe is not None and is_quantized]
    uncalled = [row.name for row in quantized if _module_name(row) in idle]
    working = [row for row in quantized if row.name not in uncalled]
    firsts: dict[str, Row] = {}
    for row in working:
        firsts.setdefault(_module_name(row), replace(row, name=_module_name(row)))
    accuracy = measure_accuracy(model, twin, progress(windows, f"{recipe} accuracy"))
    top = max(map(experts_per_token, selection.experts(model)), default=1)
    token_counts = {"accuracy": len(windows[0])}
    if timed:
        time("prefill", speed.time_prefill)
        time("decode", speed.time_decode)
        token_counts |= {"prefill": batch.numel(), "decode": 1}
        shapes = measure_shapes(firsts.values(), batch.numel(), top, pair)
    else:
        shapes = estimate_shapes(firsts.values(), batch.numel(), top)
    width = model.get_input_embeddings().weight.shape[1]
    estimates = break_even.estimate([row.shape for row in working], batch.numel(), top, width)
    if not timed:
        break_evens = estimates
    elif break_evens:  # A wider model is not at hand to be measured.
        break_evens += [each for each in estimates if each.size == "width"]
    kernels = {work: _kernels(twin, tokens, uncalled) for work, tokens in token_counts.items()}
    left_alone = {row.name: row.note for row in rows if row.recipe is None}
    left_alone |= dict.fromkeys(uncalled, NEVER_CALLED)
    ranked = [row for row in diagnosis if row.name not in idle]
    return Trial(
        recipe,
        accuracy,
        ranked,
        weight_bytes(twin),
        timings,
        break_evens,
        shapes,
        kernels,
        left_alone,
    )


def _fuse_quietly(twin: nn.Module) -> None:
    """Whether a model gains depends on this. One with nothing to fuse is timed as it is."""
    if any(row.recipe for row in explain(twin)):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fuse changed no module")
            fuse(twin)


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
