"""A frozen layer on few rows in eager mode, where the host sets the pace: cached launches.

Only launches are cached, never values. The key holds all that the checks and the choice of
kernel depend on, so a call that has passed them once need not repeat them.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lineal import kernels, ops
from lineal.core.operand import Operand
from lineal.core.recipe import Recipe, activation_scaling
from lineal.kernels import gpu
from lineal.kernels.plan import SHORT_TILE

Key = tuple[Any, ...]

MOST_ROWS = SHORT_TILE
"""Longer inputs go to the Hopper matmul, whose descriptors hold addresses."""
_MOST_KEYS = 4096
_launches: dict[Key, tuple[Callable[..., None], tuple[int, ...]] | None] = {}


def key_of(
    x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None, shape: torch.Size, recipe: Recipe
) -> Key | None:
    """None for a call that must take the general path. `data` and `scale` are a layer's buffers."""
    if x is None or not ops.is_direct(x, data, bias):
        return None
    if not x.is_cuda or x.numel() > MOST_ROWS * shape[1]:
        return None
    if x.is_nested or x.layout != torch.strided or not x.is_contiguous():
        return None
    wants_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
    if (wants_gradient and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
        return None
    # A graph spends no host time, so there the general path takes what is faster for the GPU.
    if torch.is_autocast_enabled("cuda") or torch._C._cuda_isCurrentStreamCapturing():
        return None
    device = x.get_device()
    if device != torch._C._cuda_getDevice():
        return None
    return (
        *(x.shape, x.dtype, x.data_ptr() % 16, shape, recipe),
        *(data.get_device(), data.stride(), data.data_ptr() % 16),
        *(scale.get_device(), scale.stride(), scale.data_ptr() % 16),
        None
        if bias is None
        else (bias.shape, bias.dtype, bias.stride(), bias.get_device(), bias.data_ptr() % 16),
        *(gpu.forced_family(), threading.get_ident(), device),
    )


def repeat(key: Key, x: Tensor, data: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor | None:
    """The layer's output, if a launch is known for this key."""
    known = _launches.get(key)
    if known is None:
        return None
    launch, shape = known
    out = x.new_empty(shape)
    if bias is None:
        launch(key[-1], x.data_ptr(), data.data_ptr(), scale.data_ptr(), out.data_ptr())
    else:
        pointers = (x.data_ptr(), data.data_ptr(), scale.data_ptr(), bias.data_ptr())
        launch(key[-1], *pointers, out.data_ptr())
    return out


def remember(key: Key, x: Tensor, weight: Operand, bias: Tensor | None, recipe: Recipe) -> None:
    """Prepare the launch for a call that the general path has just checked and served. That
    path's kernels are then loaded too, for a CUDA graph that is captured after one warm-up."""
    if key in _launches:
        return
    if len(_launches) >= _MOST_KEYS:
        _launches.clear()
    backend, features = kernels.backend(x.device), weight.data.shape[0]
    launch = None
    if backend is not None and x.numel() > 0 and features > 0:
        rows = x.view(math.prod(x.shape[:-1]), x.shape[-1])
        out, scaling = x.new_empty(len(rows), features), activation_scaling(recipe)
        launch = backend.repeatable_linear(rows, scaling, weight, bias, out, recipe.accumulate)
    _launches[key] = None if launch is None else (launch, (*x.shape[:-1], features))
