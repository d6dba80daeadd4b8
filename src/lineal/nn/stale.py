"""Stop an optimizer that still refers to a Parameter as it was before lineal changed it.

Left alone it would train a tensor that no layer uses, or, if fused, read state of another shape.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

_REPLACED, _OLD_SHAPE = "_lineal_replaced", "_lineal_old_shape"


def note_replaced(weight: Tensor, cause: str, successor: Tensor | None = None) -> None:
    """`cause` names the call. An optimizer that holds the `successor` too was made after it."""
    weight.__dict__[_REPLACED], weight.grad = (cause, id(successor)), None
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
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight in filter(vars, weights):
        cause, successor = weight.__dict__.get(_REPLACED, (None, None))
        if cause and weight.grad is None and successor not in map(id, weights):
            raise RuntimeError(
                f"this optimizer holds a parameter that was replaced, and would not train the "
                f"new one; build a new optimizer after {cause}"
            )
        old, state = weight.__dict__.get(_OLD_SHAPE, weight.shape), optimizer.state.get(weight, {})
        if old != weight.shape and any(getattr(x, "shape", None) == old for x in state.values()):
            raise RuntimeError(
                "this optimizer holds state for a weight from before its layer was packed or took "
                "another pattern; build a new optimizer, or prune with lineal.sparse.Pruner, "
                "which keeps the state"
            )
