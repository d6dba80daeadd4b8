"""Loading a layer: bring its weight, in whichever form a `state_dict` has it, to the layer's own.

Besides tensors with values, frozen ones among them, it reads codes as files hold them; see
`file_codes`. torch then copies what is left under the Parameter's key.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lineal import ops
from lineal.core.blocks import covers, same_pattern, to_blocks, to_matrix
from lineal.core.formats import CODE_DTYPES, E4M3, E8M0, FLOAT_DTYPES, FORMATS, Scaling
from lineal.core.operand import Operand, plain
from lineal.core.pattern import Pattern
from lineal.core.recipe import as_recipe, stack_scaling, weight_scaling
from lineal.core.versions import CheckpointError, described, require_known_version
from lineal.nn import file_codes, sparse_state, sparsity
from lineal.nn.callers import FSDP
from lineal.nn.code_operators import keeping_codes
from lineal.nn.functional import is_sharded
from lineal.nn.sparse_weight import PackedWeight, is_packed, unpack
from lineal.nn.sparsity import BLOCKS
from lineal.nn.stored import StoredWeight, codes_in, frozen, stored


def prepare(layer: Any, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    """A hook for `load_state_dict`."""
    assigns = metadata.get("assign_to_params_buffers")
    name = "weight" if layer._pattern is None else BLOCKS
    key, ours = prefix + name, layer._parameters.get(name)
    if ours is None:
        return
    brings_codes, sent = _holds_codes(state_dict, prefix), None
    if layer._pattern is not None:
        _prepare_blocks(layer, state_dict, prefix, ours.is_meta and not assigns)
    elif sparse_state.holds_sparse(state_dict, prefix):
        sent = _expand_blocks(layer, state_dict, prefix, ours)
    elif brings_codes:
        shape = ours.shape[:: -1 if layer._stores_transposed else 1]
        operand = _take_codes(state_dict, prefix, metadata, shape, weight_scaling(layer.recipe))
        state_dict[key] = stored(operand, ours.dtype, layer._stores_transposed, columns=shape[1])
    if "input_scale" in layer._buffers:
        _prepare_input_scale(layer, state_dict, prefix + "input_scale", brings_codes)
    theirs, codes = state_dict.get(key), codes_in(ours)
    fits = isinstance(theirs, Tensor) and theirs.shape == ours.shape
    if fits and codes is not None and codes.spans_ranks and layer._sharding is None:
        from lineal.nn import sharded

        # Each rank quantizes all the values, and then takes its part.
        if (values := sharded.whole_values(state_dict[key])) is not None:
            state_dict[key] = as_codes(layer, values)
    if fits and layer._sharding is not None:
        layer._sharding.follow_checkpoint(layer, key, state_dict[key], sent)
    match_placements(layer, state_dict, prefix)
    _prepare_copy(ours, state_dict, key, assigns)


def prepare_stacks(
    layer: Any, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    """The same for experts."""
    match_placements(layer, state_dict, prefix)
    for name, ours in layer._held().items():
        key = prefix + name
        if getattr(state_dict.get(key), "itemsize", None) == 1:
            raise CheckpointError(
                f"{key} is {described(state_dict[key])}, which are codes and no values; open "
                "their folder with lineal.load"
            )
        if ours is not None:
            _prepare_copy(ours, state_dict, key, metadata.get("assign_to_params_buffers"))


def _prepare_copy(ours: Tensor, state_dict: dict[str, Any], key: str, assigns: bool) -> None:
    """A weight stays master or frozen, also where torch assigns the entry in place of copying."""
    theirs = state_dict.get(key)
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape:
        return
    if codes_in(ours) is None:
        if isinstance(theirs, StoredWeight):
            state_dict[key] = theirs.dequantize(ours.dtype)
    elif assigns:
        with keeping_codes(), torch.no_grad():
            room = torch.empty_like(ours, device=theirs.device)
        state_dict[key] = room.copy_(theirs.detach())
    else:
        _require_memory(key, ours.is_meta and not theirs.is_meta)


def take_values(
    layer: Any, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    """A hook for a layer that `convert` left alone, into which torch would cast bare codes.

    Pickles name it, so it keeps its name and module.
    """
    ours, transposed = layer._parameters.get("weight"), not isinstance(layer, nn.Linear)
    is_plain = "_recipe" not in vars(layer) and getattr(ours, "dtype", None) in FLOAT_DTYPES
    if is_plain and _holds_codes(state_dict, prefix):
        shape, scaling = ours.shape[:: -1 if transposed else 1], FORMATS[layer._codes_format].weight
        operand = _take_codes(state_dict, prefix, metadata, shape, scaling)
        codes = stored(operand, ours.dtype, transposed, columns=shape[1])
        state_dict[prefix + "weight"] = codes.dequantize()


def expect_codes(layer: nn.Module, format: str) -> None:
    """Let a plain layer load a state in which it was frozen in this format."""
    if "_codes_format" not in vars(layer):
        layer.register_load_state_dict_pre_hook(take_values)
    vars(layer)["_codes_format"] = format


def match_placements(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook by which a frozen model and its trainer need not be sharded alike. It gathers one
    module's tensors at a time, so all the trainer's ranks must load together.

    Pickles name it, so it keeps its name and module.
    """
    # FSDP2's hook comes later, but decides whether the Parameters are sharded.
    for hook in module._load_state_dict_pre_hooks.values():
        if getattr(hook, "__module__", "").startswith(FSDP + "._fully_shard"):
            hook()
    for name, ours in module.named_parameters(recurse=False):
        theirs = state_dict.get(prefix + name)
        if isinstance(theirs, Tensor) and (is_sharded(ours) or is_sharded(theirs)):
            from lineal.nn import sharded

            state_dict[prefix + name] = sharded.placed_like(ours, theirs)


def quantized(layer: Any, master: Tensor) -> Operand:
    """The rowwise copy of a layer's plain matrix, kept blocks or stack."""
    return as_codes(layer, master).operand


def as_codes(layer: Any, master: Tensor) -> StoredWeight:
    pattern, scaling, experts = sparsity.pattern_of(layer), weight_scaling(layer.recipe), None
    transposed = layer._stores_transposed and pattern is None
    master = master.detach().mT if transposed else master.detach()
    if pattern is not None:
        pattern = pattern.to(master.device)
    elif master.dim() == 3:
        scaling, experts = stack_scaling(layer.recipe, master.shape), len(master)
    operand = ops.quantize_one(master, scaling, pattern=pattern)
    return stored(operand, master.dtype, transposed, experts, master.shape[-1])


def checked_input_scale(key: str, scale: object) -> Tensor:
    """`scale` as fp32 of shape [1]."""
    if not isinstance(scale, Tensor) or scale.numel() != 1 or not scale.is_floating_point():
        raise CheckpointError(
            f"{key} is {described(scale)}, but it must be one floating-point number"
        )
    scale = scale.detach().float().reshape(1)
    if not scale.is_meta and not torch.finfo(torch.float32).tiny <= scale.item() < math.inf:
        raise CheckpointError(
            f"{key} is {scale.item()}, but a scale is positive and finite; calibrate it again"
        )
    return scale


def _prepare_input_scale(layer: Any, state_dict: dict[str, Any], key: str, is_due: bool) -> None:
    """High-precision weights come without an `input_scale`, and leave it as it is."""
    if key in state_dict:
        state_dict[key] = checked_input_scale(key, state_dict[key])
    elif not is_due:
        state_dict[key] = layer.input_scale


def _prepare_blocks(layer: Any, state_dict: dict[str, Any], prefix: str, is_lost: bool) -> None:
    """The layer takes on the stored pattern."""
    ours, key = layer._parameters[BLOCKS], prefix + BLOCKS
    entries = sparse_state.take_entries(state_dict, prefix)
    if entries:
        operand = sparse_state.read_operand(entries, prefix, layer._pattern.shape, layer.recipe)
    elif prefix + "weight" in state_dict:
        operand = _kept_blocks(layer, prefix + "weight", state_dict.pop(prefix + "weight"))
    else:
        return
    blocks, pattern = operand.data, operand.pattern or layer._pattern
    _require_memory(key, codes_in(ours) is not None and is_lost)
    if isinstance(blocks, StoredWeight) and not same_pattern(
        blocks.operand.pattern or pattern, pattern
    ):
        # A distributed checkpoint has written these blocks into those of another pattern.
        operand = plain(blocks.unrounded(), pattern)
    if blocks.shape != ours.shape:
        if is_sharded(ours):
            raise CheckpointError(
                f"{key} has shape {tuple(blocks.shape)} but the sharded layer has "
                f"{tuple(ours.shape)}; load the checkpoint before fully_shard"
            )
        sparsity.refill(ours, zero_blocks(ours, pattern))
    sparsity.set_pattern(layer, pattern)
    state_dict[key] = operand.data if operand.scale is None else stored(operand, ours.dtype)


def _expand_blocks(layer: Any, state_dict: dict[str, Any], prefix: str, ours: Tensor) -> Pattern:
    """Put the matrix in place of a sparse weight, for a layer that is dense or tensor-parallel."""
    entries, transposed = sparse_state.take_entries(state_dict, prefix), layer._stores_transposed
    blocks = entries[prefix + BLOCKS]
    if is_sharded(blocks):
        blocks = entries[prefix + BLOCKS] = blocks.full_tensor()
    # Values fit any recipe, whatever their blocks.
    recipe = layer.recipe if getattr(blocks, "dtype", None) in CODE_DTYPES else as_recipe("none")
    operand = sparse_state.read_operand(
        entries, prefix, ours.shape[:: -1 if transposed else 1], recipe
    )
    pattern: Any = operand.pattern
    if operand.scale is not None:
        blocks = stored(operand, ours.dtype)
    elif isinstance(blocks, StoredWeight):
        theirs = blocks.operand.pattern
        blocks = blocks if theirs and same_pattern(theirs, pattern) else blocks.unrounded()
    state_dict[prefix + "weight"] = PackedWeight(blocks.detach(), pattern, transposed)._unpacked()
    return pattern


def zero_blocks(like: Tensor, pattern: Any) -> Tensor:
    """Kept blocks of this pattern, which are frozen if `like` is."""
    zeros = torch.zeros((pattern.kept, *pattern.block), dtype=like.dtype, device=like.device)
    if not isinstance(like, StoredWeight):
        return zeros
    operand = ops.quantize_one(zeros, like._scaling, pattern=pattern.to(like.device))
    return frozen(operand, like.dtype)


def _kept_blocks(layer: Any, key: str, values: Any) -> Operand:
    pattern = layer._pattern
    shape = pattern.shape[:: -1 if layer._stores_transposed else 1]
    if getattr(values, "dtype", None) not in FLOAT_DTYPES or values.shape != shape:
        raise CheckpointError(
            f"{key} is {described(values)}, but the layer needs unquantized floats of shape {shape}"
        )
    values = values.full_tensor() if is_sharded(values) else values
    values = to_matrix(*unpack(values, key)) if is_packed(values) else values
    matrix = values.detach().T if layer._stores_transposed else values.detach()
    pattern = pattern.to(matrix.device)
    if not covers(pattern, matrix):
        raise CheckpointError(sparse_state.NOT_ZERO.format(key))
    return plain(to_blocks(matrix, pattern), pattern)


def _require_memory(key: str, is_lost: bool) -> None:
    if is_lost:
        raise CheckpointError(
            f"{key} would be lost in a layer on the meta device; pass assign=True, or call "
            "to_empty first"
        )


def _holds_codes(state_dict: dict[str, Any], prefix: str) -> bool:
    weight = state_dict.get(prefix + "weight")
    is_narrow = isinstance(weight, Tensor) and weight.itemsize == 1
    return is_narrow or prefix + "weight_scale" in state_dict


def _take_codes(
    state_dict: dict[str, Any], prefix: str, metadata: Any, shape: torch.Size, scaling: Scaling
) -> Operand:
    """Remove a quantized weight from `state_dict`, checked against the layer that takes it."""
    if scaling.is_packed:
        return _take_packed(state_dict, prefix, shape, scaling)
    data_key, scale_key = prefix + "weight", prefix + file_codes.scale_name(scaling)
    data, scale = state_dict.pop(data_key, None), state_dict.pop(scale_key, None)
    require_known_version(metadata.get("lineal_version", 1), data_key)
    if not isinstance(data, Tensor) or data.dtype != scaling.dtype or data.shape != shape:
        raise CheckpointError(
            f"{data_key} is {described(data)}, but a quantized weight of this layer is "
            f"{scaling.dtype} of shape {tuple(shape)}"
        )
    if not isinstance(scale, Tensor):
        raise CheckpointError(
            f"{scale_key} is missing, and the codes in {data_key} mean nothing without it; "
            "load the whole checkpoint"
        )
    # A model's folder has exponents as bytes, and a single scale as a vector.
    scale = scale.view(E8M0) if scale.dtype == torch.uint8 else scale
    scale = scale[None] if scale.shape == (1,) else scale
    sparse_state.require_scale(scale_key, scale, shape, scaling)
    tail_key = prefix + file_codes.TAIL
    data = file_codes.joined(data, state_dict.pop(tail_key, None), tail_key, scaling)
    return Operand(data, scale, scaling)


def _take_packed(
    state_dict: dict[str, Any], prefix: str, shape: torch.Size, scaling: Scaling
) -> Operand:
    def take(part: str, dtype: torch.dtype, *sizes: int) -> Tensor:
        found = state_dict.pop(prefix + part, None)
        if not isinstance(found, Tensor) or (found.dtype, found.shape) != (dtype, sizes):
            raise CheckpointError(
                f"{prefix + part} is {described(found)}, but {scaling.name!r} needs {dtype} of "
                f"shape {sizes} for this layer; open the checkpoint's folder with lineal.load"
            )
        return found

    (rows, columns), divisor = shape, None
    state_dict.pop(prefix + "weight", None)  # After an error, torch would cast such codes.
    data = take(file_codes.PACKED, scaling.dtype, rows, scaling.width(columns))
    kind = E4M3 if scaling.has_divisor else torch.uint8
    scale = take("weight_scale", kind, rows, -(-columns // scaling.columns))
    if scaling.has_divisor:
        divisor = take(file_codes.DIVISOR, torch.float32, 1)
        divisor = checked_input_scale(prefix + file_codes.DIVISOR, divisor)
    return file_codes.packed_operand(data, scale, divisor, scaling)
