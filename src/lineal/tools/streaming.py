"""Quantize a folder into another, one shard at a time and without building the model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from lineal import ops
from lineal.checkpoint import architecture, contents, divisors, experts, stacks
from lineal.checkpoint.contents import Layers
from lineal.checkpoint.export import write_settings
from lineal.checkpoint.matching import Target
from lineal.checkpoint.source import Source, Weights, write_shards
from lineal.checkpoint.staging import require_writable, staged
from lineal.checkpoint.stored import is_finite, to_store
from lineal.core.formats import FLOAT_DTYPES, WHOLE, Scaling
from lineal.core.operand import Operand, scale_of
from lineal.core.recipe import Recipe, stack_scaling, weight_scaling
from lineal.core.versions import CheckpointError
from lineal.model.conversion import convert
from lineal.nn.experts_layer import is_experts
from lineal.nn.selection import Globs

_STRIP_ELEMENTS = 2**17
"""The CPU's quantizer makes several fp32 copies of what it gets, so it gets a strip at a time."""
_Work = dict[str, Callable[[], dict[str, Tensor]]]
"""For each stored key that is not copied, what is written in its place."""


def quantize_folder(
    name: str,
    folder: str,
    recipe: Recipe,
    *,
    skip: Globs = (),
    include: Globs = (),
    force: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """Returns the converted model without its weights, for `explain`."""
    if Path(name).resolve() == Path(folder).resolve():
        raise ValueError(f"{folder} is the source itself; name another folder")
    require_writable(Path(folder), force)
    source = Source(name, revision, trust_remote_code)
    source.require_unquantized()
    model = architecture.skeleton(source, trust_remote_code)
    architecture.generation_config(model, source)  # The copy must load too.
    layers = contents.named_layers(convert(model, recipe, skip=skip, include=include))
    if not layers:
        raise ValueError("no linear layer is left to quantize; skip fewer of them")
    with source.weights() as weights, staged(folder, force) as stage:
        targets = architecture.plain_targets(model, weights)
        work = _work(model, weights, layers, targets)
        source.copy_companions(stage)
        with tqdm(
            total=len(weights.headers), desc="quantizing", unit="tensor", disable=None
        ) as bar:
            write_shards(stage, ((p.name, _shard(weights, p, work, bar)) for p in weights.paths))
        write_settings(stage, source.settings, model, layers, contents.schemes_of(layers))
    return model


def _work(
    model: PreTrainedModel, weights: Weights, layers: Layers, targets: dict[str, Target]
) -> _Work:
    sources, names, work = stacks.sources(targets), contents.matrix_names(model, layers), _Work()
    for own, layer in contents.weight_keys(layers).items():
        (name, _, part), found = own.rpartition("."), sources.get(own, {})
        if own in architecture.tied_keys(model):
            raise ValueError(f"{name} shares its weight with another module; --skip it")
        if is_experts(layer) and (stack := stacks.find(weights, layer, part, found)):
            parts = stacks.parts_of(layer, part, names.get(name, stacks.NAMES[0]))
            for group in stack.groups:
                matrices = _matrices_in(group, name, parts, stack.piece_shape[0])
                work |= dict.fromkeys(group, dict)  # All of it goes where its first key was.
                work[group[0]] = partial(_experts, weights, layer, stack, group, matrices)
        elif keys := [key for key, target in found.items() if not target.rearranged]:
            work[keys[-1]] = partial(_linear, weights, layer, keys[-1])
        else:
            raise ValueError(
                f"{own} is not stored as a tensor of its own, so it cannot be streamed; "
                "--skip it, or load the model and use lineal.save"
            )
    return work


def _matrices_in(group: list[str], name: str, parts: tuple[str, ...], count: int) -> list[str]:
    """The names to write for these keys of the experts `name`, which keep the folder's prefix."""
    if count == 1 and stacks.block_of(group[0]):
        return [key.removesuffix(".weight") for key in group]
    last = name.rpartition(".")[2]
    prefix, found, _ = group[0].rpartition(f".{last}.")
    block = f"{prefix}.{last}" if found else name
    return [f"{block}.{index}.{part}" for index in range(count) for part in parts]


def _shard(weights: Weights, path: Path, work: _Work, bar: "tqdm[Any]") -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for key in [key for key, header in weights.headers.items() if header.file == path]:
        tensors |= work[key]() if key in work else {key: weights.read(key)}
        bar.update()
    return divisors.shared(tensors)


def _linear(weights: Weights, layer: Any, key: str) -> dict[str, Tensor]:
    matrix, scaling = _read(weights, key, layer._stores_transposed), weight_scaling(layer.recipe)
    parts = to_store(_quantized(weights, key, matrix, scaling), matrix.shape[1])
    return {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()}


def _experts(
    weights: Weights, layer: Any, stack: stacks.Stack, group: list[str], names: list[str]
) -> dict[str, Tensor]:
    """Each expert is quantized with its gate and up together, since a block may span both."""
    pieces = [_read(weights, key, stack.is_turned).reshape(stack.piece_shape) for key in group]
    scaling, stored = stack_scaling(layer.recipe, stack.shape), experts.scheme_of(layer).scaling
    tensors, each = dict[str, Tensor](), len(names) // len(pieces[0])
    for index, parts in enumerate(zip(*pieces, strict=True)):
        operand = _quantized(weights, group[0], torch.cat(parts), scaling)
        tensors |= experts.cut(operand, names[index * each :][:each], stored, stack.shape[2])
    return tensors


def _read(weights: Weights, key: str, is_turned: bool) -> Tensor:
    tensor = weights.read(key)
    if tensor.dtype not in FLOAT_DTYPES:
        raise CheckpointError(
            f"{weights.where(key)} is {tensor.dtype}; pass a model in bfloat16, float16 or float32"
        )
    return tensor.mT if is_turned else tensor


def _quantized(weights: Weights, key: str, matrix: Tensor, scaling: Scaling) -> Operand:
    operand = _in_strips(matrix, scaling)
    if not is_finite(operand):
        raise CheckpointError(f"{weights.where(key)} holds NaN or infinity; get the model again")
    return operand


def _in_strips(matrix: Tensor, scaling: Scaling) -> Operand:
    """The bytes and scales that quantizing the whole matrix at once gives."""
    block = scaling.rows or 1
    height = max(_STRIP_ELEMENTS // (matrix.shape[1] * block), 1) * block
    data = torch.empty(len(matrix), scaling.width(matrix.shape[1]), dtype=scaling.dtype)
    strips = zip(matrix.split(height), data.split(height), strict=True)
    if scaling.rows == WHOLE:
        extremes = torch.stack([matrix.amin(), matrix.amax()])
        scale = scale_of(ops.quantize_one(extremes[None], scaling))
        for strip, out in strips:
            out.copy_(ops.quantize_static(strip, scale).data)
    else:
        scale = torch.empty(scaling.scale_shape(*matrix.shape), dtype=scaling.scale_dtype)
        # One more row gives each strip the whole matrix's divisor.
        peak = torch.maximum(matrix.amax(), -matrix.amin()) if scaling.has_divisor else None
        for (strip, out), scale_out in zip(strips, scale.split(height // block), strict=True):
            rows = strip if peak is None else torch.cat([strip, peak.expand(1, strip.shape[1])])
            operand = ops.quantize_one(rows, scaling)
            out.copy_(operand.data[: len(out)])
            scale_out.copy_(scale_of(operand)[: len(scale_out)])
    return Operand(data, scale, scaling)
