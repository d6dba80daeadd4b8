"""What a checkpoint's settings say about one layer, in any layout."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lineal.core.formats import FORMATS, SCALINGS, Scaling
from lineal.core.recipe import Recipe, weight_scaling
from lineal.nn.weight import InputRule


class Scheme(NamedTuple):
    recipe: Recipe
    inputs: InputRule | None = None
    """None if inputs are quantized as the recipe has it."""
    by_rows: bool = False
    """Experts in "fp8-block" whose matrices end inside a block have blocks of one row."""

    @property
    def scaling(self) -> Scaling:
        """That of the stored weight."""
        return SCALINGS["1x128"] if self.by_rows else weight_scaling(self.recipe)


class Layout(NamedTuple):
    """How one writer names things."""

    scheme_for: Callable[[set[str], type], Scheme | None]
    """From the names and the class of a layer; None for a layer that is not quantized."""
    weight_scales: tuple[str, ...]
    input_scales: tuple[str, ...] = ("input_scale",)
    is_exhaustive: bool = False
    """Every linear layer that has a scheme is stored quantized."""
    has_masters: bool = False
    """One may be stored as its unquantized weight, and is then quantized when it is loaded."""
    tied: Mapping[str, Recipe] = {}
    """Layers that others take as unquantized, since they share their weight with an embedding."""
    by_tensor: Scheme | None = None
    """For a weight that has a single scale, where the settings leave that open."""
    kv_cache: dict[str, Any] | None = None
    """The `kv_cache_scheme`, as compressed-tensors has it."""


def scheme_with(recipe: Recipe, inputs: InputRule | None) -> Scheme:
    is_usual = inputs == InputRule(FORMATS[recipe.format].activation.name)
    return Scheme(recipe, None if is_usual or recipe.weight_only else inputs)


def checked_limit(key: str, limit: object) -> float:
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not 0 < limit < math.inf:
        raise ValueError(f"{key} is {limit!r}, but it must be a positive number")
    return float(limit)
