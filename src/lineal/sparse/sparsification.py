"""`sparsify`, which checks everything first, so that a failure changes nothing."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lineal.core.formats import require_float_tensor
from lineal.core.pattern import Pattern
from lineal.core.sparse_reference import to_blocks
from lineal.model.conversion import NOTE, SPARSE_NOTE, Model, hook_bypassed_layers
from lineal.nn import selection
from lineal.nn.blocks import Block, checked_block, nonzero_blocks, pattern_on, require_block_fits
from lineal.nn.frozen import FrozenLayer
from lineal.nn.linear import QuantizedLayer, conv1d_base, require_module
from lineal.nn.sparse import SparseLayer, adopt_packed, follow_checkpoint, make_sparse, refill
from lineal.nn.sparse_weight import is_packed, unpack


def sparsify(model: Model, block: Block = 64, *, skip: selection.Globs = ()) -> Model:
    """Pack the zero blocks that the linear layers of `model` have, in place, and return it.

    No value changes. A packed layer's Parameter stays the same object, but holds only the kept
    blocks, as `weight_blocks`. A layer with no zero block stays dense until it is loaded with a
    sparse `state_dict`, so a fresh model takes a sparse checkpoint after this call.

    Args:
        block: 16, 32, 64 or 128, or a pair of them for out_features and in_features.
        skip: globs of module names to leave as they are. A match covers the modules below it.
    """
    require_module(model)
    sides, layers = checked_block(block), selection.linears(model)
    if not layers:
        warnings.warn("sparsify found no linear layer in the model", stacklevel=2)
    left = dict.fromkeys(selection.matching(layers, skip, "skip"), "it matches skip=")
    left |= unpackable(model, [layer for layer in layers if layer not in left])
    chosen = [layer for layer in layers if layer not in left and not isinstance(layer, SparseLayer)]

    masks, packed = {}, []
    for layer in chosen:
        name, weight = layers[layer][0] or "the layer", layer._parameters.get("weight")
        if weight is not None and is_packed(weight):
            _require_recipe_fits(layer, unpack(weight, f"the weight of {name}")[1].block)
            packed.append(layer)
            continue
        require_packable(layer, name, sides)
        if not matrix_of(layer).is_meta:
            mask = nonzero_blocks(matrix_of(layer), sides).cpu()
            if not mask.all():
                masks[layer] = mask

    adopt_packed(packed)
    pack_layers(model, masks, sides)
    for layer in layers:
        if isinstance(layer, SparseLayer):
            continue
        reason = left.get(layer, f"it has no zero block of {sides[0]}x{sides[1]}")
        layer.__dict__[SPARSE_NOTE] = f"not packed: {reason}"
        hooks = [getattr(hook, "hook", None) for hook in layer._load_state_dict_pre_hooks.values()]
        if layer not in left and follow_checkpoint not in hooks:
            layer.register_load_state_dict_pre_hook(follow_checkpoint)
    return model


def unpackable(model: nn.Module, candidates: list[nn.Module]) -> dict[nn.Module, str]:
    """The candidates that must stay dense, with the reason."""
    obstacles = selection.obstacles(model)
    found = {layer: obstacles[layer] for layer in candidates if layer in obstacles}
    free = {layer for layer in candidates if layer not in found}
    holders = defaultdict(list)
    for module_name, module in model.named_modules():
        for name, parameter in module.named_parameters(module_name, recurse=False):
            holders[id(parameter)].append((name, module))
    for layer in free:
        for name, module in holders[id(layer._parameters.get("weight"))]:
            if module not in free or conv1d_base(type(module)) != conv1d_base(type(layer)):
                found[layer] = f"its weight is tied to {name}"
    return found


def require_packable(layer: nn.Module, name: str, block: tuple[int, int]) -> None:
    if isinstance(layer, FrozenLayer):
        raise ValueError(f"{name} is frozen; make it sparse before lineal.freeze")
    weight = layer._parameters.get("weight")
    if weight is None:
        raise ValueError(
            f"the weight of {name} is computed from other tensors; remove its parametrization "
            "or pruning hook first"
        )
    if type(weight) is not nn.Parameter:
        raise TypeError(
            f"the weight of {name} is a {type(weight).__name__}, not a plain Parameter; make the "
            "layer sparse before sharding or wrapping its weight"
        )
    require_float_tensor(f"the weight of {name}", weight)
    _require_recipe_fits(layer, block)


def matrix_of(layer: nn.Module, like_weight: Tensor | None = None) -> Tensor:
    """A dense layer's weight, or a tensor that is laid out like it, as an [N, K] view."""
    tensor = (layer.get_parameter("weight") if like_weight is None else like_weight).detach()
    return tensor.T if conv1d_base(type(layer)) else tensor


def pack_layers(model: nn.Module, masks: dict[nn.Module, Tensor], block: tuple[int, int]) -> None:
    """Make these checked, dense layers of `model` sparse, keeping their Parameter objects."""
    patterns: dict[int, Pattern] = {}
    for layer, mask in masks.items():
        weight = layer.get_parameter("weight")
        if id(weight) not in patterns:
            pattern = pattern_on(weight.device, mask, matrix_of(layer).shape, block)
            patterns[id(weight)], gradient = pattern, weight.grad
            with torch.inference_mode(False):
                refill(weight, to_blocks(matrix_of(layer), pattern))
                if gradient is not None:
                    weight.grad = to_blocks(matrix_of(layer, gradient), pattern)
        make_sparse(layer, weight, patterns[id(weight)])
        layer.__dict__.pop(NOTE, None)
    hook_bypassed_layers(model)
    for module in model.modules():
        if isinstance(module, DistributedDataParallel) and any(
            m in masks for m in module.modules()
        ):
            module.register_forward_pre_hook(_refuse_stale_wrapper)


def _require_recipe_fits(layer: nn.Module, block: tuple[int, int]) -> None:
    if isinstance(layer, QuantizedLayer):
        require_block_fits(block, layer.recipe)


def _refuse_stale_wrapper(module: nn.Module, arguments: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "this DistributedDataParallel was built for the dense weights, and would not average "
            "the packed ones' gradients; wrap its .module in a new one"
        )
