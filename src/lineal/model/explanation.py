"""`explain`: what each linear layer of a model does, or why it was left alone."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from lineal.core.blocks import describe
from lineal.core.formats import SCALINGS, UNSCALED
from lineal.core.recipe import Recipe, activation_scaling, as_recipe, weight_scaling
from lineal.core.table import format_table
from lineal.kernels import describe_matmul, describe_sparse_matmul
from lineal.model.conversion import bypassed_layers
from lineal.model.fusion.description import describe_layers, describe_norms
from lineal.nn import selection
from lineal.nn.linear import QuantizedLayer, conv1d_base, held_by, is_frozen, require_module
from lineal.nn.selection import NOTE, SPARSE_NOTE
from lineal.nn.sparsity import pattern_of

_BYPASSED = "its encoder may bypass it in eval mode; call lineal.convert on the whole model"


@dataclass(frozen=True)
class Row:
    """One layer. `recipe` and `kernel` are None, and `note` says why, if it is not converted."""

    name: str
    shape: tuple[int, ...]
    recipe: Recipe | None
    frozen: bool
    kernel: str | None
    note: str
    blocks: str | None = None
    """How many blocks it keeps, if it is sparse."""
    exchange: str | None = None
    """How it is shared between ranks, by which transport, and whether that overlaps its matmul."""
    fusion: str | None = None
    """What `fuse` has made it part of, or why that does not run as the model is now."""


class Explanation(tuple[Row, ...]):
    """The rows of `explain`. It prints as a table."""

    norms: dict[str, str | None]
    """Each norm that `fuse` has seen, by name: why it is not fused, or None if it is."""

    def __repr__(self) -> str:
        cells = [
            (
                row.name or "(root)",
                " x ".join(map(str, row.shape)),
                "left alone" if row.recipe is None else f"{row.recipe}{', frozen' * row.frozen}",
                "; ".join(
                    filter(None, [row.blocks, row.kernel, row.exchange, row.fusion, row.note])
                ),
            )
            for row in self
        ]
        converted = sum(row.recipe is not None for row in self)
        table = format_table(("layer", "out x in", "recipe", "kernel, or reason"), cells)
        return "\n".join([table, f"{converted} of {len(self)} converted", *self._norm_lines()])

    def _norm_lines(self) -> list[str]:
        left = [f"{name} is not fused: {why}" for name, why in self.norms.items() if why]
        count = f"{len(self.norms) - len(left)} of {len(self.norms)} norms fused"
        return [count, *left] if self.norms else []


def explain(model: nn.Module, *, tokens: int = 4096) -> Explanation:
    """List each linear layer with its recipe and its forward kernel for `tokens` input rows."""
    require_module(model)
    if isinstance(tokens, bool) or not isinstance(tokens, int) or tokens < 1:
        raise ValueError(f"tokens is {tokens!r}; pass a positive integer")
    layers, obstacles = selection.linears(model), selection.obstacles(model)
    bypassed = bypassed_layers(model)
    rows = []
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLayer) or (module in layers and pattern_of(module)):
            row = _converted(name, module, tokens)
            rows.append(replace(row, note=_BYPASSED) if module in bypassed else row)
        elif module in layers:
            reason = obstacles.get(module) or _notes(module) or "convert has not seen it"
            rows.append(Row(name, _shape(module), None, False, None, reason))
        else:
            for key, (weight, reason) in selection.bare_weights(name, module).items():
                rows.append(Row(key, tuple(weight.shape), None, False, None, reason))
    fusions = describe_layers(model)
    notes = {name: fusions.get(module) for name, module in model.named_modules()}
    explanation = Explanation(replace(row, fusion=notes.get(row.name)) for row in rows)
    explanation.norms = describe_norms(model)
    return explanation


def _shape(layer: nn.Module) -> tuple[int, ...]:
    if conv1d_base(type(layer)):
        return layer.nf, layer.nx  # type: ignore[return-value]
    return layer.out_features, layer.in_features  # type: ignore[return-value]


def _notes(layer: nn.Module) -> str:
    notes = [
        None if is_frozen(layer) else layer.__dict__.get(NOTE),
        str(vars(layer).get("_input_rule") or ""),
        None if pattern_of(layer) else layer.__dict__.get(SPARSE_NOTE),
    ]
    return "; ".join(filter(None, notes))


def _converted(name: str, layer: Any, tokens: int) -> Row:
    """A converted layer, or a plain one with a packed weight."""
    recipe = layer.recipe if isinstance(layer, QuantizedLayer) else as_recipe("none")
    weight: Any = layer.weight if held_by(layer) is None else held_by(layer)
    pattern, sharding, exchange = pattern_of(layer), vars(layer).get("_sharding"), None
    whole = shape = _shape(layer)
    if sharding is not None:
        pattern, shape = sharding.pattern, sharding.local_shape()
        exchange = sharding.describe(layer)
    inputs = activation_scaling(recipe, rebases=pattern is None)
    if pattern is None and layer._input_rule is not None and not recipe.weight_only:
        inputs = SCALINGS[layer._input_rule.scaling]
    problem = (inputs, weight_scaling(recipe)), recipe.accumulate, weight.dtype, weight.device
    if pattern is not None:
        kernel = describe_sparse_matmul(tokens, pattern, *problem)
    elif weight_scaling(recipe) == UNSCALED:
        kernel = "torch's own matmul"
    else:
        kernel = describe_matmul((tokens, *shape), *problem)
    frozen = is_frozen(layer)
    blocks = None if pattern is None else describe(pattern)
    return Row(name, whole, recipe, frozen, kernel, _notes(layer), blocks, exchange)
