"""A module's tensors and settings, as a folder holds them."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lineal import ops
from lineal.checkpoint import compressed, extras, servers
from lineal.checkpoint.matching import dtype_in
from lineal.checkpoint.scheme import scheme_with
from lineal.checkpoint.stored import is_finite, scale_to_store
from lineal.core.blocks import mask_of
from lineal.core.operand import Operand, plain
from lineal.core.recipe import weight_scaling
from lineal.core.versions import FORMAT_VERSION
from lineal.nn import selection, sparsity
from lineal.nn.functional import is_sharded
from lineal.nn.linear import QuantizedLayer, weight_name
from lineal.nn.sparsity import BLOCKS, HEADER, MASK, SCALE
from lineal.nn.stored import StoredWeight

Layers = dict[str, QuantizedLayer]
Entry = tuple[list[str], Tensor | Operand]
"""A whole tensor or a layer's weight, with all its keys."""

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    """A name without what torch.compile and activation checkpointing add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def named_layers(model: nn.Module) -> Layers:
    """The quantized layers, and the sparse ones that are not quantized."""
    return {
        plain_name(name): layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, QuantizedLayer) and (layer.recipe.format != "none" or is_sparse(layer))
    }


def is_sparse(layer: Any) -> bool:
    return (sparsity.pattern_of(layer) or getattr(layer._sharding, "pattern", None)) is not None


def entries(state: dict[str, Tensor], layers: Layers, masters: Collection[str]) -> Iterator[Entry]:
    """One at a time, since a sharded one is gathered here. A dense master is a plain tensor."""
    state, owners = {plain_name(key): tensor for key, tensor in state.items()}, {}
    for name, layer in layers.items():
        if name not in masters or is_sparse(layer):
            owners[f"{name}.{weight_name(layer)}"] = layer
        has_no_rule = scheme_with(layer.recipe, layer._input_rule).inputs is None
        for part in (HEADER, MASK, *["input_scale"] * has_no_rule):
            state.pop(f"{name}.{part}", None)
    ties: dict[object, list[str]] = {}
    for key, tensor in state.items():
        owner = owners.get(key)
        form = owner and (owner.recipe.format, owner._stores_transposed)
        ties.setdefault((id(tensor), form), []).append(key)
    for keys in ties.values():
        tensor, owner = state[keys[0]].detach(), owners.get(keys[0])
        if is_sharded(tensor):
            from lineal.checkpoint import ranks

            # A layer's weight is quantized where it was gathered, and leaves the GPU then.
            yield keys, ranks.whole_weight(tensor, owner) if owner else ranks.whole(tensor).cpu()
        elif owner is None:
            yield keys, tensor
        elif isinstance(tensor, StoredWeight):
            yield keys, tensor.operand
        else:
            is_turned = owner._stores_transposed and owner._pattern is None
            yield keys, plain(tensor.T if is_turned else tensor, owner._pattern)


def stored_state(
    model: nn.Module,
    found: Iterable[Entry],
    layers: Layers,
    masters: Collection[str],
    dtype: torch.dtype | None = None,
) -> dict[str, Tensor]:
    """`layers` are quantized, frozen or not, unless they are `masters`. Ties stay one object."""
    state: dict[str, Tensor] = {}
    for keys, value in found:
        name, _, part = keys[0].rpartition(".")
        if isinstance(value, Tensor):
            is_scale = name in layers and part == "input_scale"
            state |= dict.fromkeys(keys, _cast(model, keys[0], value, None if is_scale else dtype))
            continue
        recipe, pattern = layers[name].recipe, value.pattern
        if value.scale is None and name not in masters and recipe.format != "none":
            if pattern is not None:
                pattern = pattern._replace(index=pattern.index.to(value.data.device))
            value = ops.quantize_one(value.data, weight_scaling(recipe), pattern=pattern)
        # A GPU that holds the originals may have no room for a second model.
        data = _cast(model, keys[0], value.data, dtype).cpu().contiguous()
        parts = {"weight" if pattern is None else BLOCKS: data}
        if value.scale is not None:
            scale = value.scale.cpu().contiguous()
            if not is_finite(scale):
                raise ValueError(f"{name}.weight holds NaN or infinity; save an earlier state")
            parts[SCALE] = scale if pattern else scale_to_store(scale, value.scaling)
        if pattern is not None:
            parts[HEADER] = torch.tensor([FORMAT_VERSION, *pattern.shape], device="cpu")
            parts[MASK] = mask_of(pattern).cpu()
        state |= {f"{key.rpartition('.')[0]}.{p}": t for key in keys for p, t in parts.items()}
    return state | extras.kept_cache(model).scales


def _cast(model: nn.Module, key: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if (dtype := dtype_in(model, key, tensor, dtype)) == tensor.dtype:
        return tensor
    tensor = tensor.cpu()
    cast = tensor.to(dtype)
    # A mask that holds the lowest number may well become infinite.
    if (tensor[cast.isinf()].abs() < torch.finfo(tensor.dtype).max).any():
        raise ValueError(f"{key} has values beyond the range of {dtype}; pass a wider dtype")
    return cast


def settings_for(
    model: nn.Module,
    layers: Layers,
    aliases: Iterable[tuple[str, str]] = (),
    *,
    is_private: bool = False,
    has_masters: bool = False,
) -> dict[str, Any]:
    """`aliases` pairs stored names of matrices with the model's: servers go by the former."""
    schemes = {name: scheme_with(m.recipe, m._input_rule) for name, m in layers.items()}
    others = {plain_name(n) for names in selection.linears(model).values() for n in names}
    others -= set(layers)
    for stored, own in aliases:
        if own in layers:
            schemes[stored] = schemes[own]
        else:
            others.add(stored)
    left = {name: layer for name, layer in named_layers(model).items() if name not in layers}
    tied = selection.tied_elsewhere(model, set(left.values()))
    return compressed.write(
        schemes,
        servers.ignored(model, schemes, others),
        is_private or private_reason(layers) is not None,
        has_masters,
        {name: layer.recipe for name, layer in left.items() if layer in tied},
        extras.kept_cache(model).scheme,
    )


def private_reason(layers: Layers) -> str | None:
    """Why nothing but lineal can open a transformers folder with these layers."""
    for name, layer in layers.items():
        if is_sparse(layer):
            return f"compressed-tensors has no form for block-sparse layers, such as {name}"
        if layer._stores_transposed:
            return f"compressed-tensors has no form for Conv1D layers, such as {name}"
    return None
