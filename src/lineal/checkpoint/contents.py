"""A module's tensors and settings, as a folder holds them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lineal import ops
from lineal.checkpoint import compressed, divisors, experts, extras, is_pretrained, servers, stacks
from lineal.checkpoint.matching import dtype_in, plain_name
from lineal.checkpoint.scheme import Scheme, scheme_with
from lineal.checkpoint.stored import is_finite, to_store
from lineal.core.blocks import mask_of
from lineal.core.operand import Operand, plain
from lineal.core.recipe import stack_scaling, weight_scaling
from lineal.core.versions import EXPERTS_VERSION, FOLDER_VERSION, FORMAT_VERSION
from lineal.nn import selection, sparsity
from lineal.nn.experts_layer import is_experts
from lineal.nn.functional import is_sharded
from lineal.nn.module import QuantizedModule
from lineal.nn.sparsity import BLOCKS, HEADER, MASK, SCALE
from lineal.nn.stored import StoredWeight

Layers = dict[str, Any]
"""Converted linear layers and experts, by their names."""
Entry = tuple[list[str], Tensor | Operand]
"""A whole tensor or a layer's weight, with all its keys."""


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    schemes: dict[str, Scheme]
    """By which each layer is stored."""


def named_layers(model: nn.Module) -> Layers:
    """The quantized layers, and the sparse ones that are not quantized."""
    return {
        plain_name(name): layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, QuantizedModule)
        and (layer.recipe.format != "none" or is_sparse(layer))
    }


def is_sparse(layer: Any) -> bool:
    if is_experts(layer):
        return False
    return (sparsity.pattern_of(layer) or getattr(layer._sharding, "pattern", None)) is not None


def weight_keys(layers: Layers) -> Layers:
    """The layers by the keys of their weights, of which experts have two."""
    return {f"{name}.{key}": layer for name, layer in layers.items() for key in layer._held()}


def schemes_of(layers: Layers) -> dict[str, Scheme]:
    return {
        name: experts.scheme_of(m) if is_experts(m) else scheme_with(m.recipe, m._input_rule)
        for name, m in layers.items()
    }


def matrix_names(model: nn.Module, layers: Layers) -> dict[str, stacks.Names]:
    """For those experts that transformers reads one by one, the names of their matrices."""
    modules = [name for name, layer in layers.items() if is_experts(layer)]
    if not (modules and is_pretrained(model)):
        return {}
    from lineal.checkpoint import architecture

    return architecture.matrix_names(model, modules)


def entries(state: dict[str, Tensor], layers: Layers, masters: Collection[str]) -> Iterator[Entry]:
    """One at a time, since a sharded one is gathered here. A dense master is a plain tensor."""
    state = {plain_name(key): tensor for key, tensor in state.items()}
    owners = weight_keys({n: m for n, m in layers.items() if n not in masters or is_sparse(m)})
    for name, scheme in schemes_of(layers).items():
        for part in (HEADER, MASK, *["input_scale"] * (scheme.inputs is None)):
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
            gather = ranks.whole_stack if owner and is_experts(owner) else ranks.whole_weight
            yield keys, gather(tensor, owner) if owner else ranks.whole(tensor).cpu()
        elif owner is None:
            yield keys, tensor
        elif isinstance(tensor, StoredWeight):
            yield keys, tensor.operand
        else:
            pattern = getattr(owner, "_pattern", None)
            is_turned = owner._stores_transposed and pattern is None
            yield keys, plain(tensor.mT if is_turned else tensor, pattern)


def stored_state(
    model: nn.Module,
    found: Iterable[Entry],
    layers: Layers,
    masters: Collection[str],
    dtype: torch.dtype | None = None,
) -> Contents:
    """`layers` are quantized, frozen or not, unless they are `masters`. Ties stay one object."""
    state: dict[str, Tensor] = {}
    operands: dict[str, dict[str, Operand]] = {}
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
            is_stack = is_experts(layers[name])
            scaling = (
                stack_scaling(recipe, value.data.shape) if is_stack else weight_scaling(recipe)
            )
            value = ops.quantize_one(value.data, scaling, pattern=pattern)
        # A GPU that holds the originals may have no room for a second model.
        data = _cast(model, keys[0], value.data, dtype).cpu().contiguous()
        parts = {"weight" if pattern is None else BLOCKS: data}
        if value.scale is not None:
            scale = value.scale.cpu().contiguous()
            if not is_finite(Operand(data, scale, value.scaling)):
                raise ValueError(f"{keys[0]} holds NaN or infinity; save an earlier state")
            if is_experts(layers[name]):
                for module, _, stack in (key.rpartition(".") for key in keys):
                    operands.setdefault(module, {})[stack] = Operand(data, scale, value.scaling)
                continue
            if pattern is None:
                layer = layers[name]
                columns = layer.nx if layer._stores_transposed else layer.in_features
                parts = to_store(Operand(data, scale, value.scaling), columns)
            else:
                parts[SCALE] = scale
        if pattern is not None:
            parts[HEADER] = torch.tensor([FORMAT_VERSION, *pattern.shape], device="cpu")
            parts[MASK] = mask_of(pattern).cpu()
        state |= {f"{key.rpartition('.')[0]}.{p}": t for key in keys for p, t in parts.items()}
    schemes, names = schemes_of(layers), matrix_names(model, layers) if operands else {}
    for name, held in operands.items():
        parts_named = names.get(name, stacks.NAMES[0])
        schemes[name], tensors = experts.stored_module(layers[name], name, parts_named, held)
        state |= tensors
    state = divisors.shared(state) if is_pretrained(model) else state
    return Contents(state | extras.kept_cache(model).scales, schemes)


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
    schemes: Mapping[str, Scheme],
    aliases: Iterable[tuple[str, str]] = (),
    *,
    is_private: bool = False,
    has_masters: bool = False,
) -> dict[str, Any]:
    """`aliases` pairs stored names of matrices with the model's: servers go by the former."""
    linears = [plain_name(n) for names in selection.linears(model).values() for n in names]
    blocks = {plain_name(n) for names in selection.experts(model).values() for n in names}
    targets, others = dict[str, Scheme](), set()
    for stored, own in (*((name, name) for name in (*layers, *linears, *blocks)), *aliases):
        # An alias of experts is the name of one of their matrices.
        block = own if stored == own else stored.rsplit(".", 2)[0]
        if own in layers:
            names = servers.names_of_experts(block) if own in blocks else [stored]
            targets |= dict.fromkeys(names, schemes[own])
        else:
            others.add(f"{block}.0.down_proj" if own in blocks else stored)
    left = {name: layer for name, layer in named_layers(model).items() if name not in layers}
    tied = selection.tied_elsewhere(model, set(left.values()))
    is_private = is_private or private_reason(layers) is not None
    settings = compressed.write(
        targets,
        servers.ignored(model, targets, others),
        is_private,
        has_masters,
        {name: layer.recipe for name, layer in left.items() if layer in tied},
        extras.kept_cache(model).scheme,
        _version_for(layers),
    )
    is_closed = not is_private and stacked_only(model, layers)
    return compressed.for_servers_only(settings) if is_closed else settings


def _version_for(layers: Layers) -> int:
    """The earliest that has all these layers."""
    if any(weight_scaling(layer.recipe).run > 1 for layer in layers.values()):
        return FOLDER_VERSION
    return EXPERTS_VERSION if any(map(is_experts, layers.values())) else FORMAT_VERSION


def stacked_only(model: nn.Module, layers: Layers) -> list[str]:
    """The experts for which transformers has no rule to read matrices. It would make them up.
    And those with a divisor, which its rule leaves out."""
    known = matrix_names(model, layers)
    return [
        name
        for name, layer in layers.items()
        if is_experts(layer) and (name not in known or weight_scaling(layer.recipe).has_divisor)
    ]


def private_reason(layers: Layers) -> str | None:
    """Why nothing but lineal can open a transformers folder with these layers."""
    for name, layer in layers.items():
        if is_sparse(layer):
            return f"compressed-tensors has no form for block-sparse layers, such as {name}"
        if weight_scaling(layer.recipe).rotation:
            return (
                f"other readers would not rotate and scale the inputs of {name} as its format does"
            )
        if is_experts(layer) and (layer.has_bias or not layer.is_concatenated):
            return (
                f"no other reader takes quantized experts with biases or an interleaved gate, such "
                f"as {name}; skip them for a server"
            )
        if layer._stores_transposed and not is_experts(layer):
            return f"compressed-tensors has no form for Conv1D layers, such as {name}"
    return None
