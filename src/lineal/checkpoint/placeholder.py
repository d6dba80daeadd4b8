"""Let transformers load a model around weights that it never sees."""

import torch
from torch import Tensor, nn

from lineal.core.recipe import Recipe
from lineal.nn.frozen import FrozenLayer, make_frozen
from lineal.nn.linear import make_quantized


def placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """One element that passes for a whole weight, and would show if it were ever used."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


def fill(layer: nn.Module, recipe: Recipe, buffers: tuple[Tensor, Tensor]) -> FrozenLayer:
    """Freeze a layer that holds a placeholder, with the buffers of its real weight."""
    make_quantized(layer, recipe)
    make_frozen(layer, buffers)  # type: ignore[arg-type]
    if "_old_forward" in layer.__dict__:
        # A device map's hook keeps the method of the class that the layer had before.
        layer.__dict__["_old_forward"] = type(layer).forward.__get__(layer)
    return layer  # type: ignore[return-value]
