"""`diagnose`: which layers' quantization the output of a model suffers from.

A layer's error e changes the output by J e. One backward pass from a random direction v gives
every layer its v · J e, whose square is on average the size of that change. The errors of
different rows are taken as independent, so each row gives a sample of its own.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from lineal.core.recipe import Recipe
from lineal.core.table import format_table
from lineal.model.isolation import isolated
from lineal.model.outputs import are_logits, floats_in, is_broken, random_directions
from lineal.nn.functional import is_sharded
from lineal.nn.module import QuantizedModule, is_frozen, quantized_layers

NEVER_CALLED = "converted, but the model never called it"
_FIRST_NAN = "has the first NaN or infinity"
_BACKWARD_PASSES = 3


@dataclass(frozen=True)
class Row:
    """One converted layer, or one module of experts."""

    name: str
    share: float
    """Its part of the error in the output, from 0 to 1."""
    note: str = ""


class Diagnosis(tuple[Row, ...]):
    """The rows of `diagnose`, worst first. It prints as a table."""

    _caption = ""

    def __repr__(self) -> str:
        cells = [(row.name or "(root)", f"{row.share:.1%}", row.note) for row in self]
        return f"{format_table(('layer', 'share', 'note'), cells, right=[1])}\n{self._caption}"


def diagnose(model: nn.Module, *inputs: Any, **named: Any) -> Diagnosis:
    """Rank the converted layers by what their quantization does to `model(*inputs, **named)`.

    An output named "logits" counts by its KL divergence, and any other by its relative error.
    A frozen layer has lost its original weight, so its share covers only the rounding of its
    input. If the output has a NaN, the first module that makes one has the whole share.
    The model, its gradients, the inputs and the random state stay as they were.
    """
    layers = quantized_layers(model, "diagnose")
    _require_runnable(model)
    with isolated(model, *inputs, **named) as run:
        culprit, called = _trace(model, run)
    notes = {name: NEVER_CALLED for name in layers if name not in called}
    if culprit is not None:
        others = [Row(name, 0.0, notes.get(name, "")) for name in layers if name != culprit.name]
        return _ranked([culprit, *others], "The output is not finite, so no other layer is ranked.")
    with isolated(model, *inputs, **named) as run:
        effects, measure = _measure(model, layers, run)
    total = sum(effect.size for effect in effects.values())
    rows = [
        Row(name, effect.size / (total or 1), notes.get(name) or effect.note)
        for name, effect in effects.items()
    ]
    if not total:
        return _ranked(rows, "No layer adds an error that can be measured, so none is ranked.")
    return _ranked(rows, f"Shares of what quantization adds to {measure}.")


def _ranked(rows: list[Row], caption: str) -> Diagnosis:
    diagnosis = Diagnosis(sorted(rows, key=lambda row: -row.share))
    diagnosis._caption = caption
    return diagnosis


def _require_runnable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} is lazy, and a call would make it; run the model once first")
        if is_sharded(parameter):
            raise ValueError(f"{name} is sharded; diagnose before parallelize and fully_shard")


def _hookable(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return (item for item in model.named_modules() if not isinstance(item[1], ScriptModule))


def _trace(model: nn.Module, run: Callable[[], Any]) -> tuple[Row | None, set[str]]:
    """Run the model as it is. Gives the origin of a NaN in its output, and the modules that ran."""
    running: list[str] = []
    called: set[str] = set()
    first: list[Row] = []

    def before(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if not first and is_broken((args, kwargs)):
            where = f"before it calls {name}" if running else "since the batch has one"
            first.append(Row(running[-1] if running else name, 1.0, f"{_FIRST_NAN}, {where}"))
        running.append(name)
        called.add(name)

    def after(name: str, _: nn.Module, args: Any, output: Any) -> None:
        running.pop()
        if not first and is_broken(output):
            first.append(Row(name, 1.0, _FIRST_NAN))

    for name, module in _hookable(model):
        module.register_forward_pre_hook(partial(before, name), with_kwargs=True)
        module.register_forward_hook(partial(after, name))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        output = run()
    return (first[0] if first and is_broken(output) else None), called


class _Effect:
    """Sums one layer's effect, in a model that runs without quantization."""

    def __init__(self, layer: QuantizedModule) -> None:
        self._layer, self._recipe = layer, layer.recipe
        self.squares: list[Tensor] = []
        layer.recipe = _unquantized(layer)
        layer.register_forward_hook(self._add_error, prepend=True, with_kwargs=True)

    def _add_error(self, layer: QuantizedModule, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        """Adds zero times the error, so that the zero's gradient is the error's effect."""
        with torch.no_grad(), _with_recipe(layer, self._recipe):
            error = (layer.forward(*args, **kwargs) - output).nan_to_num(0, 0, 0)
            zeros = torch.zeros_like(error.sum(-1, keepdim=True), dtype=torch.float32)
        if not torch.is_inference_mode_enabled():
            torch.set_grad_enabled(True)  # Until the end of a `no_grad` in the model's own code.
        zeros.requires_grad_().register_hook(self._note_gradient)
        return output + (zeros * error).to(output.dtype)

    def _note_gradient(self, gradient: Tensor) -> None:
        self.squares += [rows.flatten().cpu().double().square() for _, rows in floats_in(gradient)]

    @property
    def size(self) -> float:
        return math.fsum(squares.nan_to_num(0, 0).sum() for squares in self.squares)

    @property
    def note(self) -> str:
        if not self.squares:
            return "no gradient leads from the output to it"
        frozen = "frozen, so the rounding of its weight is not counted" * is_frozen(self._layer)
        is_whole = all(squares.isfinite().all() for squares in self.squares)
        left_out = "rows whose gradient is not finite are left out" * (not is_whole)
        return "; ".join(filter(None, [frozen, left_out]))


def _unquantized(layer: QuantizedModule) -> Recipe:
    if is_frozen(layer):
        return replace(layer.recipe, weight_only=True)
    return Recipe("none")


@contextmanager
def _with_recipe(layer: QuantizedModule, recipe: Recipe) -> Iterator[None]:
    previous, layer.recipe = layer.recipe, recipe
    try:
        yield
    finally:
        layer.recipe = previous


def _measure(
    model: nn.Module, layers: dict[str, QuantizedModule], run: Callable[[], Any]
) -> tuple[dict[str, _Effect], str]:
    effects = {name: _Effect(layer) for name, layer in layers.items()}
    for _, module in _hookable(model):
        if module._parameters and not module._modules and not isinstance(module, QuantizedModule):
            module.register_forward_hook(_start_graph)
    outputs = [output for output in floats_in(run()) if output[1].requires_grad]
    for seed in range(_BACKWARD_PASSES) if outputs else ():
        directions = random_directions(outputs, seed)
        torch.autograd.backward([tensor for _, tensor in outputs], directions, retain_graph=True)
    if not any(effect.squares for effect in effects.values()):
        raise ValueError(
            "no gradient leads from the model's output to a converted layer; pass a batch that is "
            "not empty, and a module that returns scores or features without detaching them or "
            "entering inference_mode"
        )
    measures = (
        "the KL divergence of the logits" if are_logits(output) else "the output's squared error"
        for output in outputs
    )
    return effects, " and ".join(sorted(set(measures)))


def _start_graph(module: nn.Module, args: Any, output: Any) -> Any:
    """A reentrant checkpoint has no backward unless its input, such as an embedding, has one."""
    is_start = type(output) is Tensor and output.is_floating_point() and not output.requires_grad
    return output.detach().requires_grad_().clone() if is_start else output
