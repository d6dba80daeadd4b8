"""Let transformers load a model around weights that it never sees."""

import torch
from torch import Tensor, nn

from lineal.core.operand import Operand
from lineal.core.recipe import Recipe
from lineal.nn.linear import QuantizedLayer, make_quantized
from lineal.nn.sparsity import make_sparse
from lineal.nn.stored import frozen


def placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """One element that passes for a whole weight, and would show if it were ever used."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


def fill(module: nn.Module, recipe: Recipe, weight: Operand) -> QuantizedLayer:
    """Give a layer that holds a placeholder its real weight, which is frozen if it is quantized."""
    layer = make_quantized(module, recipe)
    dtype, transposed = layer.weight.dtype, layer._stores_transposed and weight.pattern is None
    if weight.scale is None:
        held = nn.Parameter(weight.data.to(dtype, copy=True))
    else:
        held = frozen(weight, dtype, transposed)
    if weight.pattern is None:
        layer.weight = held
    else:
        make_sparse(layer, held, weight.pattern)
    return layer
