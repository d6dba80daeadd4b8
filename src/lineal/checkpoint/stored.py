"""One quantized or sparse layer's tensors in a folder, checked and read."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lineal.checkpoint.scheme import Layout, Scheme
from lineal.checkpoint.source import E2M1, FLOATS, Weights
from lineal.core import fp4, pieces
from lineal.core.formats import E4M3, E8M0, WHOLE, Scaling
from lineal.core.operand import Operand, scale_of
from lineal.core.recipe import Recipe
from lineal.core.versions import CheckpointError
from lineal.nn import file_codes, sparse_state, sparsity
from lineal.nn.state import checked_input_scale

CODES = {E4M3: "F8_E4M3", torch.int8: "I8", torch.uint8: E2M1}
"""As the files' headers name them."""
_FLOAT_SCALES = (*FLOATS, "F8_E8M0")
_EXPONENT_SCALES = ("U8", "F8_E8M0")
_NAN_EXPONENT = 0xFF
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
_MULTIPLIER = "weight_scale_2"
"""ModelOpt stores NVFP4's scale for the tensor as the inverse of the divisor."""
_Shape = tuple[int, ...]


class StoredLayer(NamedTuple):
    scheme: Scheme
    weight: str
    """The key of its dense weight, whether the folder has that or not."""
    keys: tuple[str, ...]
    read: Callable[[], Operand]
    input_scale: Tensor | None = None
    """One number, or one for each of the matrices of experts."""


def is_quantized(weights: Weights, name: str, layout: Layout) -> bool:
    """Whether the module that is stored as `name` shows any sign of it."""
    header = weights.headers.get(f"{name}.weight")
    if header is not None and header.dtype.startswith(("F8", E2M1)):
        return True
    # Other modules than linear ones have a plain "scale" of their own.
    scales = (scale for scale in layout.weight_scales if scale.startswith("weight_"))
    return any(f"{name}.{x}" in weights.headers for x in (*scales, file_codes.ROTATED_SCALE))


def dense_layer(weights: Weights, name: str, scheme: Scheme, layout: Layout) -> StoredLayer:
    """Check a layer from the files' headers, before any large read."""
    key = f"{name}.weight"
    header, codes = weights.headers[key], CODES[scheme.scaling.dtype]
    if header.dtype != codes or len(header.shape) != 2:
        raise CheckpointError(
            f"{weights.where(key)} is {header.dtype} of shape {header.shape}, but "
            f"{weights.config} makes it an {codes} matrix; save the model compressed, or list the "
            "layer as ignored"
        )
    names = [file_codes.ROTATED_SCALE] if scheme.scaling.rotation else layout.weight_scales
    scale = _required(weights, key, [f"{name}.{scale}" for scale in names])
    spare = _zero_points(weights, name)
    if scheme.scaling.is_packed:
        return _packed_layer(weights, name, scheme, scale, spare)
    is_ragged, tail = (
        scheme.scaling.width(header.shape[1]) > header.shape[1],
        f"{name}.{file_codes.TAIL}",
    )
    keys = (key, scale, _required(weights, key, [tail])) if is_ragged else (key, scale)
    if layout.by_tensor is not None and weights.headers[scale].shape in ((), (1,)):
        scheme = layout.by_tensor
    needed = scheme.scaling.scale_shape(*header.shape)
    squeezed = tuple(length for length in needed if length != 1)
    shapes = [needed, squeezed, *[needed[:1]] * (scheme.scaling.columns == WHOLE)]
    _check_scale(weights, scale, scheme.scaling, header.shape, shapes)

    def read() -> Operand:
        scaling, data = scheme.scaling, weights.read(key)
        scales = _read_scale(weights, scale, scaling).reshape(scaling.scale_shape(*data.shape))
        if is_ragged:
            data = file_codes.joined(data, weights.read(tail), weights.where(tail), scaling)
        return _finite(weights, scale, Operand(data, scales, scaling))

    return _with_input_scale(weights, StoredLayer(scheme, key, (*keys, *spare), read), layout)


def _packed_layer(
    weights: Weights, name: str, scheme: Scheme, scale: str, spare: tuple[str, ...]
) -> StoredLayer:
    key, scaling, divisor = f"{name}.weight", scheme.scaling, None
    rows, columns = shape = weights.headers[key].shape
    if columns % scaling.columns:
        raise CheckpointError(
            f"{weights.where(key)} has {columns} columns, which are no whole blocks of "
            f"{scaling.columns}; quantize the model again without this layer"
        )
    _check_scale(weights, scale, scaling, shape, [(rows, columns // scaling.columns)])
    keys: tuple[str, ...] = key, scale, *spare
    if scaling.has_divisor:
        last = _required(weights, key, [f"{name}.{x}" for x in (file_codes.DIVISOR, _MULTIPLIER)])
        keys, divisor = (*keys, last), checked_input_scale(weights.where(last), weights.read(last))
        divisor = divisor.reciprocal() if last.endswith(_MULTIPLIER) else divisor

    def read() -> Operand:
        parts = weights.read(key), weights.read(scale), divisor
        return _finite(weights, scale, file_codes.packed_operand(*parts, scaling))

    return StoredLayer(scheme, key, keys, read)


def _zero_points(weights: Weights, name: str) -> tuple[str, ...]:
    keys = tuple(f"{name}.{part}" for part in _ZERO_POINTS if f"{name}.{part}" in weights.headers)
    for key in keys:
        if weights.read(key).float().any():
            raise CheckpointError(
                f"{weights.where(key)} is not zero, but lineal takes symmetric scales only"
            )
    return keys


class Stacked(NamedTuple):
    """Matrices whose scales are one tensor."""

    name: str
    """Of the 3-D tensor, after which the scales are named."""
    keys: list[str]
    """That tensor, or its matrices one after another."""
    shape: tuple[int, int, int]
    """[E, N, K]"""
    is_turned: bool
    has_halves: bool
    """They are gate and up, which may have been quantized apart."""


def has_stacked_scales(weights: Weights, name: str, layout: Layout) -> bool:
    return any(key in weights.headers for key in _beside(name, layout.weight_scales))


def stacked_layer(
    weights: Weights, stacked: Stacked, scheme: Scheme, layout: Layout
) -> StoredLayer:
    """The same for a stack. It is read as one matrix [E * N, K], with scales for each row."""
    name, keys, (experts, rows, columns), is_turned, has_halves = stacked
    scale = _required(weights, keys[0], _beside(name, layout.weight_scales))
    header = weights.headers[scale]
    if layout.by_tensor is not None and len(header.shape) < 3:
        scheme = layout.by_tensor
    scaling = scheme.scaling
    down, across = scaling.scale_shape(rows, columns)
    halves = 2 * scaling.scale_shape(rows // 2, columns)[0] if has_halves else down
    order, shapes = -1 if is_turned else 1, list[_Shape]()
    for count in (down, halves):
        shapes.append((experts, *(count, across)[::order]))
        shapes += [(experts, count), (experts, count, 1)] * (scaling.columns == WHOLE)
    shapes += [(experts,), (1,), ()] * (scaling.rows == WHOLE)
    _check_scale(weights, scale, scaling, (experts, *(rows, columns)[::order]), shapes)

    def read() -> Operand:
        upright = (x.mT if is_turned else x for x in map(weights.read, keys))
        matrices = [x.flatten(0, -2) for x in upright]
        data = matrices[0] if len(matrices) == 1 else torch.cat(matrices)
        scales = _read_scale(weights, scale, scaling)
        scales = scales.mT if is_turned and scales.dim() == 3 else scales
        scales = scales.reshape(math.prod(scales.shape[:1]), -1, across)
        parts = 2 if has_halves and scales.shape[1] == halves else 1
        index = torch.arange(rows // parts, device="cpu") // (scaling.rows or rows)
        scales = scales.unflatten(1, (parts, -1)).index_select(2, index).expand(experts, -1, -1, -1)
        operand = Operand(data, scales.reshape(-1, across), pieces.refined(scaling, 0))
        return _finite(weights, scale, operand)

    layer = StoredLayer(scheme, name, (*keys, scale), read)
    if scheme.inputs is None or not scheme.inputs.static:
        return layer
    key = _required(weights, keys[0], _beside(name, layout.input_scales))
    inputs = weights.read(key).float().flatten()
    if len(inputs) not in (1, experts):
        raise CheckpointError(
            f"{weights.where(key)} holds {len(inputs)} numbers, but there are {experts} experts; "
            "the two tensors do not belong together"
        )
    return layer._replace(keys=(*layer.keys, key), input_scale=inputs.expand(experts))


def sparse_layer(
    weights: Weights, name: str, scheme: Scheme | None, layout: Layout, shape: tuple[int, ...]
) -> StoredLayer:
    keys = tuple(key for part in sparsity.KEYS if (key := f"{name}.{part}") in weights.headers)
    scheme = scheme or Scheme(Recipe("none"))

    def read() -> Operand:
        tensors = {key: weights.read(key) for key in keys}
        try:
            operand = sparse_state.read_operand(tensors, f"{name}.", shape, scheme.recipe)
        except CheckpointError as error:
            file = weights.headers[keys[0]].file
            raise CheckpointError(f"cannot load {file}: {error}") from error
        return _finite(weights, keys[-1], operand)

    return _with_input_scale(weights, StoredLayer(scheme, f"{name}.weight", keys, read), layout)


def to_store(operand: Operand, columns: int) -> dict[str, Tensor]:
    """The tensors of a dense layer of so many columns, by the last part of their keys."""
    if operand.scaling.is_packed:
        return file_codes.packed_parts(operand)
    scale = _scale_to_store(scale_of(operand), operand.scaling)
    return file_codes.split(operand.data, columns) | {file_codes.scale_name(operand.scaling): scale}


def _scale_to_store(scale: Tensor, scaling: Scaling) -> Tensor:
    """A scale in the shape and dtype of compressed-tensors."""
    if scaling.power_of_two:
        return scale.view(torch.uint8).contiguous()
    return scale.reshape(1) if scaling.rows == scaling.columns == WHOLE else scale.contiguous()


def is_finite(operand: Operand) -> bool:
    """A weight with NaN or infinity in it has a NaN among its scales."""
    has_divisor = operand.scaling.has_divisor
    scale = fp4.scales_and_divisors(operand)[0] if has_divisor else scale_of(operand)
    if scale.itemsize == 1:
        return bool((scale.view(torch.uint8) != _NAN_EXPONENT).all())
    return bool(scale.isfinite().all())


def _read_scale(weights: Weights, key: str, scaling: Scaling) -> Tensor:
    """Every dtype that a float scale may have widens to fp32 exactly."""
    return weights.read(key).view(E8M0) if scaling.power_of_two else weights.read(key).float()


def _beside(key: str, parts: tuple[str, ...]) -> list[str]:
    """The names that writers give to these parts of a 3-D weight."""
    if key.endswith(".weight"):
        return [key.removesuffix("weight") + part for part in parts]
    names = (name for part in parts for name in (part.removeprefix("weight_"), part))
    return [f"{key}_{name}" for name in dict.fromkeys(names)]


def _finite(weights: Weights, key: str, operand: Operand) -> Operand:
    if operand.scale is not None and not is_finite(operand):
        raise CheckpointError(
            f"{weights.where(key)} holds NaN or infinity; quantize the model again"
        )
    return operand


def _with_input_scale(weights: Weights, layer: StoredLayer, layout: Layout) -> StoredLayer:
    if layer.scheme.inputs is None or not layer.scheme.inputs.static:
        return layer
    prefix = layer.weight.removesuffix("weight")
    key = _required(weights, layer.keys[0], [prefix + part for part in layout.input_scales])
    scale = checked_input_scale(weights.where(key), weights.read(key))
    return layer._replace(keys=(*layer.keys, key), input_scale=scale)


def _required(weights: Weights, weight: str, candidates: list[str]) -> str:
    for key in candidates:
        if key in weights.headers:
            return key
    raise CheckpointError(
        f"{' or '.join(candidates)} is missing, and {weights.where(weight)} cannot be used "
        "without it; get the whole checkpoint"
    )


def _check_scale(
    weights: Weights, key: str, scaling: Scaling, shape: _Shape, shapes: Sequence[_Shape]
) -> None:
    """For a weight of `shape`, it must have one of `shapes`."""
    header, needed = weights.headers[key], shapes[0]
    dtypes = _EXPONENT_SCALES if scaling.power_of_two else _FLOAT_SCALES
    dtypes = (CODES[E4M3],) if scaling.has_divisor else dtypes
    if header.dtype not in dtypes or header.shape not in shapes:
        raise CheckpointError(
            f"{weights.where(key)} is {header.dtype} of shape {header.shape}, but by "
            f"{weights.config} a weight of {shape} needs {' or '.join(dtypes)} of shape {needed}; "
            "the two files do not belong together"
        )
