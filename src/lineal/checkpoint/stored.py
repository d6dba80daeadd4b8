"""One quantized or sparse layer's tensors in a folder, checked and read."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lineal.checkpoint.scheme import Layout, Scheme
from lineal.checkpoint.source import FLOATS, Weights
from lineal.core.formats import E8M0, WHOLE, Scaling
from lineal.core.operand import Operand
from lineal.core.recipe import Recipe, weight_scaling
from lineal.core.versions import CheckpointError
from lineal.nn import sparse_state, sparsity
from lineal.nn.state import checked_input_scale

_FLOAT_SCALES = (*FLOATS, "F8_E8M0")
_EXPONENT_SCALES = ("U8", "F8_E8M0")
_NAN_EXPONENT = 0xFF
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")


class StoredLayer(NamedTuple):
    scheme: Scheme
    weight: str
    """The key of its dense weight, whether the folder has that or not."""
    keys: tuple[str, ...]
    read: Callable[[], Operand]
    input_scale: Tensor | None = None


def is_quantized(weights: Weights, name: str, layout: Layout) -> bool:
    """Whether the module that is stored as `name` shows any sign of it."""
    header = weights.headers.get(f"{name}.weight")
    if header is not None and header.dtype.startswith("F8"):
        return True
    # Other modules than linear ones have a plain "scale" of their own.
    scales = (scale for scale in layout.weight_scales if scale.startswith("weight_"))
    return any(f"{name}.{scale}" in weights.headers for scale in scales)


def dense_layer(weights: Weights, name: str, scheme: Scheme, layout: Layout) -> StoredLayer:
    """Check a layer from the files' headers, before any large read."""
    key = f"{name}.weight"
    header = weights.headers[key]
    if header.dtype != "F8_E4M3" or len(header.shape) != 2:
        raise CheckpointError(
            f"{weights.where(key)} is {header.dtype} of shape {header.shape}, but "
            f"{weights.config} makes it an F8_E4M3 matrix; save the model compressed, or list the "
            "layer as ignored"
        )
    scale = _required(weights, key, [f"{name}.{scale}" for scale in layout.weight_scales])
    if layout.by_tensor is not None and weights.headers[scale].shape in ((), (1,)):
        scheme = layout.by_tensor
    _check_scale(weights, scale, weight_scaling(scheme.recipe), header.shape)
    spare = tuple(f"{name}.{part}" for part in _ZERO_POINTS if f"{name}.{part}" in weights.headers)
    for zero_point in spare:
        if weights.read(zero_point).float().any():
            raise CheckpointError(
                f"{weights.where(zero_point)} is not zero, but lineal takes symmetric scales only"
            )

    def read() -> Operand:
        scaling, data = weight_scaling(scheme.recipe), weights.read(key)
        scales = weights.read(scale).reshape(scaling.scale_shape(*data.shape))
        # Every dtype that a float scale may have widens to fp32 exactly.
        scales = scales.view(E8M0) if scaling.power_of_two else scales.float()
        return _finite(weights, scale, Operand(data, scales, scaling))

    return _with_input_scale(weights, StoredLayer(scheme, key, (key, scale, *spare), read), layout)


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


def scale_to_store(scale: Tensor, scaling: Scaling) -> Tensor:
    """A scale in the shape and dtype of compressed-tensors."""
    if scaling.power_of_two:
        return scale.view(torch.uint8).contiguous()
    return scale.reshape(1) if scaling.rows == scaling.columns == WHOLE else scale.contiguous()


def is_finite(scale: Tensor) -> bool:
    """A weight with NaN or infinity in it has a NaN among its scales."""
    if scale.itemsize == 1:
        return bool((scale.view(torch.uint8) != _NAN_EXPONENT).all())
    return bool(scale.isfinite().all())


def _finite(weights: Weights, key: str, operand: Operand) -> Operand:
    if operand.scale is not None and not is_finite(operand.scale):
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


def _check_scale(weights: Weights, key: str, scaling: Scaling, shape: tuple[int, ...]) -> None:
    header, needed = weights.headers[key], scaling.scale_shape(*shape)
    dtypes = _EXPONENT_SCALES if scaling.power_of_two else _FLOAT_SCALES
    shapes: list[tuple[int, ...]] = [needed]
    if scaling.columns == WHOLE:
        shapes += [needed[:1], *[()] * (scaling.rows == WHOLE)]
    if header.dtype not in dtypes or header.shape not in shapes:
        raise CheckpointError(
            f"{weights.where(key)} is {header.dtype} of shape {header.shape}, but by "
            f"{weights.config} a weight of {shape} needs {' or '.join(dtypes)} of shape {needed}; "
            "the two files do not belong together"
        )
