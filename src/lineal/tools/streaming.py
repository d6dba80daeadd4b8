"""Quantize a folder into another, one shard at a time and without building the model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from lineal import ops
from lineal.checkpoint import architecture, contents
from lineal.checkpoint.export import write_settings
from lineal.checkpoint.matching import Target
from lineal.checkpoint.source import Source, Weights, write_shards
from lineal.checkpoint.staging import require_writable, staged
from lineal.checkpoint.stored import is_finite, scale_to_store
from lineal.core.formats import E4M3, FLOAT_DTYPES, WHOLE, Scaling
from lineal.core.operand import scale_of
from lineal.core.recipe import Recipe, weight_scaling
from lineal.core.versions import CheckpointError
from lineal.model.conversion import convert
from lineal.nn.linear import QuantizedLayer
from lineal.nn.selection import Globs

_STRIP_ELEMENTS = 2**17
"""The CPU's quantizer makes several fp32 copies of what it gets, so it gets a strip at a time."""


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
        chosen = _chosen_keys(model, layers, targets)
        source.copy_companions(stage)
        with tqdm(
            total=len(weights.headers), desc="quantizing", unit="tensor", disable=None
        ) as bar:
            write_shards(stage, ((p.name, _shard(weights, p, chosen, bar)) for p in weights.paths))
        write_settings(stage, source.settings, model, layers, weights.headers)
    return model


def _chosen_keys(
    model: PreTrainedModel, layers: dict[str, QuantizedLayer], targets: dict[str, Target]
) -> dict[str, QuantizedLayer]:
    stored = {target.key: key for key, target in targets.items() if not target.rearranged}
    for name in layers:
        if f"{name}.weight" in architecture.tied_keys(model):
            raise ValueError(f"{name} shares its weight with another module; --skip it")
        if f"{name}.weight" not in stored:
            raise ValueError(
                f"{name}.weight is not stored as a tensor of its own, so it cannot be streamed; "
                "--skip it, or load the model and use lineal.save"
            )
    return {stored[f"{name}.weight"]: layer for name, layer in layers.items()}


def _shard(
    weights: Weights, path: Path, chosen: dict[str, QuantizedLayer], bar: "tqdm[Any]"
) -> dict[str, Tensor]:
    tensors = {}
    for key in [key for key, header in weights.headers.items() if header.file == path]:
        if key in chosen:
            tensors[key], tensors[f"{key}_scale"] = _quantized(weights, key, chosen[key])
        else:
            tensors[key] = weights.read(key)
        bar.update()
    return tensors


def _quantized(weights: Weights, key: str, layer: QuantizedLayer) -> tuple[Tensor, Tensor]:
    matrix, scaling = weights.read(key), weight_scaling(layer.recipe)
    if matrix.dtype not in FLOAT_DTYPES:
        raise CheckpointError(
            f"{weights.where(key)} is {matrix.dtype}; pass a model in bfloat16, float16 or float32"
        )
    data, scale = _in_strips(matrix.T if layer._stores_transposed else matrix, scaling)
    if not is_finite(scale):
        raise CheckpointError(f"{weights.where(key)} holds NaN or infinity; get the model again")
    return data, scale


def _in_strips(matrix: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """The bytes and stored scales that quantizing the whole matrix at once gives."""
    block = scaling.rows or 1
    height = max(_STRIP_ELEMENTS // (matrix.shape[1] * block), 1) * block
    data = torch.empty(matrix.shape, dtype=E4M3)
    strips = zip(matrix.split(height), data.split(height), strict=True)
    if scaling.rows == WHOLE:
        extremes = torch.stack([matrix.amin(), matrix.amax()])
        scale = scale_of(ops.quantize_one(extremes[None], scaling))
        for strip, out in strips:
            out.copy_(ops.quantize_static(strip, scale).data)
    else:
        scale = torch.empty(scaling.scale_shape(*matrix.shape), dtype=scaling.scale_dtype)
        for (strip, out), scale_out in zip(strips, scale.split(height // block), strict=True):
            operand = ops.quantize_one(strip, scaling)
            out.copy_(operand.data)
            scale_out.copy_(scale_of(operand))
    return data, scale_to_store(scale, scaling)
