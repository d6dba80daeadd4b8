"""`sparsify`, which checks everything first, so that a failure changes nothing."""

import gc
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lineal import checkpoint
from lineal.core.blocks import (
    Block,
    checked_block,
    nonzero_blocks,
    pattern_on,
    require_block_fits,
    to_blocks,
)
from lineal.core.formats import require_float_tensor
from lineal.core.pattern import Pattern
from lineal.core.recipe import as_recipe
from lineal.core.versions import CheckpointError
from lineal.model.conversion import Model, adopt_packed, hook_bypassed_layers
from lineal.nn import selection, sparse_state, state
from lineal.nn.functional import is_sharded
from lineal.nn.linear import QuantizedLayer, conv1d_base, make_quantized
from lineal.nn.module import require_module
from lineal.nn.selection import NOTE, SPARSE_NOTE
from lineal.nn.sparse_weight import is_packed, packed, unpack
from lineal.nn.sparsity import BLOCKS, HEADER, MASK, PatternKeys, make_sparse, refill
from lineal.nn.stored import StoredWeight


def sparsify(model: Model, block: Block = 64, *, skip: selection.Globs = ()) -> Model:
    """Pack the zero blocks that the linear layers of `model` have, in place, and return it.

    No value changes. A packed layer's Parameter stays the same object, but holds only the kept
    blocks, as `weight_blocks`. A layer with no zero block stays dense until it is loaded with a
    sparse `state_dict`, so a fresh model takes a sparse checkpoint after this call.
    So do the layers that `convert` leaves alone, such as heads and adapters.

    Args:
        block: 16, 32, 64 or 128, or a pair of them for out_features and in_features.
        skip: globs of module names to leave as they are. A match covers the modules below it.
    """
    require_module(model)
    sides, layers = checked_block(block), selection.linears(model)
    if not layers:
        warnings.warn("sparsify found no linear layer in the model", stacklevel=2)
    left = dict.fromkeys(selection.skipped(model, skip), "it matches skip=")
    for layer in layers:
        weight: Any = layer._parameters.get("weight")
        if is_sharded(weight) and all(place.is_replicate() for place in weight.placements):
            left[layer] = "every rank holds it whole; sparsify before parallelize to pack it"
    left |= unpackable(model, [layer for layer in layers if layer not in left])
    # Zeros there are often a start, as in LoRA's B, and an absent block never trains.
    spared = {
        layer: f"{reason}; pass the layer itself to pack it"
        for layer, reason in selection.sensitive(model).items()
        if not is_packed(layer._parameters.get("weight"))
    } | left
    chosen = [layer for layer in layers if layer not in spared and not _is_sparse(layer)]

    masks, adopted, shares = {}, [], {}
    for layer in chosen:
        name, weight = layers[layer][0] or "the layer", layer._parameters.get("weight")
        if "_sharding" in vars(layer):
            from lineal.parallel import patterns

            _require_recipe_fits(layer, sides)
            if not weight.is_meta and (share := patterns.found_in(layer, name, weight, sides)):
                shares[layer] = share
        elif is_packed(weight):
            _require_recipe_fits(layer, unpack(weight, f"the weight of {name}")[1].block)
            adopted.append(layer)
        else:
            require_packable(layer, name, sides)
            if not weight.is_meta and not (mask := nonzero_blocks(matrix_of(layer), sides)).all():
                masks[layer] = mask

    adopt_packed(adopted)
    for layer, share in shares.items():
        patterns.set_pattern(layer, share)
    pack_layers(model, masks, sides)
    for layer in layers:
        if _is_sparse(layer):
            continue
        reason = spared.get(layer, f"it has no zero block of {sides[0]}x{sides[1]}")
        layer.__dict__[SPARSE_NOTE] = f"not packed: {reason}"
        hooks = [getattr(hook, "hook", None) for hook in layer._load_state_dict_pre_hooks.values()]
        if layer not in left:
            layer.__dict__["_awaited_block"] = sides
        if layer not in left and follow_checkpoint not in hooks:
            layer.register_load_state_dict_pre_hook(follow_checkpoint)
            PatternKeys(layer, (HEADER, MASK, BLOCKS), matrix_of(layer).device)
    for experts in selection.experts(model):
        experts.__dict__[SPARSE_NOTE] = "not packed: experts have no sparse kernel"
    return model


def follow_checkpoint(
    layer: Any, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
) -> None:
    """A hook by which a dense layer turns sparse when it is loaded with a sparse weight.

    Pickles name it, so it keeps its name and module.
    """
    if not sparse_state.holds_sparse(state_dict, prefix) or _is_sparse(layer):
        return
    if "_sharding" in vars(layer):  # Its own hook gives each rank its part.
        return
    converted, weight = isinstance(layer, QuantizedLayer), layer.get_parameter("weight")
    recipe = layer.recipe if converted else as_recipe("none")
    try:
        if type(weight) not in (nn.Parameter, StoredWeight):
            raise CheckpointError(
                f"{prefix + BLOCKS} would change the shape of a {type(weight).__name__}; load "
                "the checkpoint before sharding"
            )
        pattern: Any = sparse_state.read_operand(
            state_dict, prefix, matrix_of(layer).shape, recipe
        )[3]
    except CheckpointError as error:
        rest[-1].append(str(error))
        return
    make_sparse(make_quantized(layer), refill(weight, state.zero_blocks(weight, pattern)), pattern)
    if not converted:  # A converted layer's own, last hook is still to come.
        state.prepare(layer, state_dict, prefix, metadata)


def _is_sparse(layer: nn.Module) -> bool:
    sharding = vars(layer).get("_sharding")
    return (vars(layer).get("_pattern") if sharding is None else sharding.pattern) is not None


def unpackable(model: nn.Module, candidates: list[nn.Module]) -> dict[nn.Module, str]:
    """The candidates that must stay dense, with the reason."""
    obstacles = selection.obstacles(model)
    found = {layer: obstacles[layer] for layer in candidates if layer in obstacles}
    free = {layer for layer in candidates if layer not in found}
    holders = selection.holders(model)
    for layer in free:
        for name, module in holders[id(layer._parameters.get("weight"))].items():
            if module not in free or conv1d_base(type(module)) != conv1d_base(type(layer)):
                found[layer] = f"its weight is tied to {name}"
    return found


def require_packable(layer: nn.Module, name: str, block: tuple[int, int]) -> None:
    weight = layer._parameters.get("weight")
    if weight is None:
        raise ValueError(
            f"the weight of {name} is computed from other tensors; remove its parametrization "
            "or pruning hook first"
        )
    if type(weight) not in (nn.Parameter, StoredWeight):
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
                transposed = conv1d_base(type(layer)) is not None
                refill(weight, packed(weight.detach(), pattern, transposed).values())
                if gradient is not None:
                    weight.grad = to_blocks(matrix_of(layer, gradient), pattern)
        make_sparse(make_quantized(layer), weight, patterns[id(weight)])
        layer.__dict__.pop(NOTE, None)
    hook_bypassed_layers(model)
    checkpoint.keep_savable(model)
    # A wrapper around `model` cannot be reached from it.
    has_ranks = dist.is_available() and dist.is_initialized()
    for module in gc.get_objects() if masks and has_ranks else ():
        is_wrapper = issubclass(type(module), DistributedDataParallel)
        if is_wrapper and hasattr(module, "module") and masks.keys() & module.modules():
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
