"""Which stored tensors fill which part of a model, checked from the files' headers alone."""

import warnings
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lineal import ops
from lineal.checkpoint.scheme import Layout
from lineal.checkpoint.source import FLOATS, Weights
from lineal.checkpoint.stored import StoredLayer, dense_layer, is_quantized, sparse_layer
from lineal.core.versions import CheckpointError
from lineal.nn import selection
from lineal.nn.linear import conv1d_base

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


class Target(NamedTuple):
    key: str
    """In the model's own `state_dict`."""
    rearranged: bool = False
    """transformers splits, stacks or permutes the tensor on its way there."""
    part: int | None = 0
    """Its place among the matrices of an expert; None unless it is at most stacked or turned."""


class Match(NamedTuple):
    layers: dict[str, StoredLayer]
    """The quantized and the sparse ones, and the stacks of experts, by their weight's key."""
    reads: dict[str, Callable[[], Tensor]]
    """The values of every other stored key. A weight that no frozen layer can hold is widened."""


def match(
    model: nn.Module,
    weights: Weights,
    targets: dict[str, Target],
    stacks: dict[str, StoredLayer],
    layout: Layout,
    dtype: torch.dtype,
) -> Match:
    """`stacks` are the experts that were found before."""
    ties = getattr(model, "all_tied_weights_keys", {})
    shared = set(ties.values()) - set(ties)  # transformers gives their values to other modules.
    linears, obstacles = selection.linears(model), selection.obstacles(model)
    layers, widened, sparse = dict(stacks), [], weights.sparse_layers()
    columns: dict[str, int] = {}
    stacked = {key for layer in stacks.values() for key in layer.keys}
    targets = {key: target for key, target in targets.items() if key not in stacked}
    dense = [key.removesuffix(".weight") for key in targets if key.endswith(".weight")]
    for name in dict.fromkeys([*dense, *sparse]):
        key, own_name, module = f"{name}.weight", name, None
        if key in targets:
            own_name = targets[key].key.rpartition(".")[0]
            module = None if targets[key].rearranged else model.get_submodule(own_name)
        scheme = layout.scheme_for({name, own_name}, nn.Linear if module is None else type(module))
        if name in sparse:
            if module is None or module not in linears or key in weights.headers:
                raise CheckpointError(
                    f"{weights.folder} holds sparse blocks for {name}, which is no linear layer of "
                    "the model or has a dense weight too; the two do not belong together"
                )
            shape = _matrix_shape(module)
            layers[f"{own_name}.weight"] = sparse_layer(weights, name, scheme, layout, shape)
            continue
        if scheme is not None and scheme.recipe.format == "none":
            scheme = None
        is_promised = layout.is_exhaustive and scheme is not None and module in linears
        if not is_promised and not is_quantized(weights, name, layout):
            continue
        if scheme is None and weights.source.is_module:
            continue  # A module may have FP8 tensors and scales of its own.
        if scheme is None:
            raise CheckpointError(
                f"{weights.where(key)} is quantized, but {weights.config} ignores it or has no "
                "group for it; the two files do not belong together"
            )
        layer = dense_layer(weights, name, scheme, layout)
        if scheme.by_rows and module in linears:
            raise CheckpointError(
                f"{weights.config} gives {name} a scale for each 128 of a row, which lineal takes "
                "for experts alone; use a checkpoint with blocks of 128x128"
            )
        if module in linears and module not in obstacles and targets[key].key not in shared:
            require_shape(weights, key, _matrix_shape(module))
            layers[targets[key].key] = layer
            continue
        if conv1d_base(type(module)):
            raise CheckpointError(f"{own_name} cannot be frozen; pass it untied and without hooks")
        shape = weights.headers[key].shape
        if module is not None:
            require_shape(weights, key, shape := tuple(module.state_dict()["weight"].shape))
        widened.append(layer)
        columns[key] = shape[1]
    taken = {key for layer in (*layers.values(), *widened) for key in layer.keys}
    plain = [key for key in weights.headers if key not in taken]
    require_plain(model, weights, {key: targets[key] for key in plain if key in targets})
    if widened:
        warnings.warn(
            f"{len(widened)} FP8 weights of {weights.source.name}, such as {widened[0].weight}, "
            "belong to modules that cannot be frozen, such as embeddings or experts of mixed "
            "schemes. They are dequantized, and take at least twice their stored size",
            stacklevel=3,
        )
    reads: dict[str, Callable[[], Tensor]] = {key: partial(weights.read, key) for key in plain}
    for layer in widened:
        reads[layer.weight] = partial(_values, layer, dtype, columns[layer.weight])
    return Match(layers, reads)


def _values(layer: StoredLayer, dtype: torch.dtype, columns: int) -> Tensor:
    return ops.dequantize(layer.read(), dtype, columns)


def require_plain(model: nn.Module, weights: Weights, targets: dict[str, Target]) -> None:
    """A copy would cast bytes that it does not understand, and say nothing."""
    own = model.state_dict()
    for key, target in targets.items():
        dtype = weights.headers[key].dtype
        if holds_values(own[target.key]) and dtype not in (*FLOATS, "F64"):
            raise CheckpointError(
                f"{weights.where(key)} is {dtype}, in a layout that lineal does not know; it "
                "reads bfloat16, float16, float32, and F8_E4M3 or 4-bit floats in linear layers "
                "and experts"
            )
        if not target.rearranged:
            require_shape(weights, key, tuple(own[target.key].shape))


def require_shape(weights: Weights, key: str, shape: tuple[int, ...]) -> None:
    run = weights.headers[key].run
    if weights.headers[key].shape != (*shape[:-1], *[-(-n // run) * run for n in shape[-1:]]):
        raise CheckpointError(
            f"{weights.where(key)} has shape {weights.headers[key].shape}, but the model needs "
            f"{shape}; the weights belong to a model of another config"
        )


def missing_error(weights: Weights, keys: Collection[str]) -> CheckpointError:
    return CheckpointError(
        f"the safetensors of {weights.folder} lack {some_of(keys)}, which would be random; "
        "pass a whole checkpoint of this model"
    )


def plain_name(name: str) -> str:
    """A name without what torch.compile and activation checkpointing add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def some_of(keys: Collection[str]) -> str:
    return ", ".join(sorted(keys)[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def dtype_in(model: nn.Module, key: str, tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """What `tensor` has in a model of `dtype`. transformers and diffusers name exceptions."""
    if dtype is None or not holds_values(tensor):
        return tensor.dtype
    kept = selection.fp32_names(model)
    return torch.float32 if any(fnmatchcase(f".{key}.", f"*.{n}.*") for n in kept) else dtype


def holds_values(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _matrix_shape(layer: nn.Module) -> tuple[int, ...]:
    """[N, K] of a dense linear layer."""
    shape = tuple(layer.get_parameter("weight").shape)
    return shape[::-1] if conv1d_base(type(layer)) else shape
