"""An unfrozen weight holds exactly the values of its codes, where rounding would undo any small
update. So it is scattered before its first one: when it gets a gradient, or peft merges into it.

Sharding replaces the Parameter that has the hook, so an optimizer's step counts too.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lineal import ops
from lineal.core import updates
from lineal.core.blocks import to_blocks, to_matrix
from lineal.core.formats import Scaling
from lineal.core.recipe import stack_scaling, weight_scaling
from lineal.nn import sparsity
from lineal.nn.callers import merging_layer
from lineal.nn.functional import is_sharded
from lineal.nn.stored import codes_in

THAWED = "_thawed"
"""The attribute of a layer that awaits its first update."""
_LAYERS: "weakref.WeakKeyDictionary[nn.Module, list[Any]]" = weakref.WeakKeyDictionary()
"""Those layers, with the hooks on their weights."""


def note(layer: nn.Module) -> None:
    vars(layer)[THAWED] = True
    _watch_optimizers()
    hook = torch.compiler.disable(functools.partial(_after_gradient, weakref.ref(layer)))
    trained = [x for x in _masters(layer) if x.requires_grad]
    _LAYERS.setdefault(layer, []).extend(
        x.register_post_accumulate_grad_hook(hook) for x in trained
    )


def _after_gradient(reference: "weakref.ref[nn.Module]", _: Tensor) -> None:
    if (layer := reference()) in _LAYERS:
        _scatter(layer)


def before_read(layer: nn.Module) -> None:
    """peft has no hook for a merge, but must read the weight first."""
    if not torch.compiler.is_compiling() and THAWED in vars(layer) and merging_layer() is not None:
        _scatter(layer)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    due = {id(x): layer for layer in _LAYERS for x in _masters(layer) if x.requires_grad}
    # Every rank must gather the weights in the same order.
    for group in optimizer.param_groups if due else ():
        for weight in group["params"]:
            if due.get(id(weight)) in _LAYERS:
                _scatter(due[id(weight)])


def _masters(layer: nn.Module) -> list[Tensor]:
    held = [x for name, x in layer._parameters.items() if not name.endswith("bias")]
    return [x for x in held if x is not None and codes_in(x) is None and not x.is_meta]


@torch.no_grad()
def _scatter(layer: Any) -> None:
    del vars(layer)[THAWED]
    for handle in _LAYERS.pop(layer):
        handle.remove()
    for weight in _masters(layer) if layer.recipe.format != "none" else ():
        if is_sharded(weight) and not _has_own_scales(layer, weight):
            from lineal.nn import sharded

            with sharded.as_in_a_call(weight, vars(layer).get("_sharding") is not None) as local:
                _scatter_local(layer, local)
        else:
            _scatter_local(layer, getattr(weight, "_local_tensor", weight))


def _has_own_scales(layer: Any, shard: Any) -> bool:
    """Whole experts have, and so has any part of them that a call takes as it is."""
    is_whole = all(getattr(at, "dim", 0) == 0 for at in shard.placements)
    return "_weight_caches" in vars(layer) and (is_whole or layer._owns_shard(shard))


def _scatter_local(layer: Any, weight: Tensor) -> None:
    pattern: Any = sparsity.pattern_of(layer)
    # The codes stay, so a backward that is still pending need not hear of the write.
    weight = getattr(weight, "_blocks", weight).data
    if pattern is not None and weight.dim() == 3:
        matrix = to_matrix(weight, pattern := pattern.to(weight.device))
        weight.copy_(to_blocks(_scattered(matrix, weight_scaling(layer.recipe)), pattern))
        return
    weight = weight.mT if layer._stores_transposed else weight
    if weight.dim() == 2:
        weight.copy_(_scattered(weight, weight_scaling(layer.recipe)))
    for matrix in weight if weight.dim() == 3 else ():
        matrix.copy_(_scattered(matrix, stack_scaling(layer.recipe, weight.shape)))


def _scattered(matrix: Tensor, scaling: Scaling) -> Tensor:
    return updates.scattered(matrix, ops.quantize_one(matrix, scaling))
