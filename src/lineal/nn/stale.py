"""Stop an optimizer that still refers to a weight as it was before it was packed.

Left alone it would train a tensor that no layer uses, or, if fused, read state of another shape.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

_REPLACED, _OLD_SHAPE = "_lineal_replaced", "_lineal_old_shape"


def note_replaced(weight: Tensor) -> None:
    weight.__dict__[_REPLACED] = True
    _watch_optimizers()


def note_reshaping(weight: Tensor) -> None:
    """Call this while `weight` still has its old shape."""
    weight.__dict__[_OLD_SHAPE] = tuple(weight.shape)
    _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_stale)


def _refuse_stale(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.__dict__ and _is_stale(weight, optimizer.state.get(weight, {})):
                raise RuntimeError(
                    "this optimizer holds a weight, or state for one, from before its layer was "
                    "packed or took another pattern; build a new optimizer, or prune with "
                    "lineal.sparse.Pruner, which keeps the state"
                )


def _is_stale(weight: Tensor, state: dict[str, Any]) -> bool:
    old = weight.__dict__.get(_OLD_SHAPE)
    if old is None or old == weight.shape:
        return _REPLACED in weight.__dict__
    return any(isinstance(array, Tensor) and array.shape == old for array in state.values())
