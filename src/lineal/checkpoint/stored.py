"""One quantized layer's tensors in a folder, checked and read."""

from typing import NamedTuple

import torch
from torch import Tensor

from lineal.checkpoint.scheme import Layout, Scheme
from lineal.checkpoint.source import Weights
from lineal.core.formats import E8M0, WHOLE, Scaling
from lineal.core.operand import Operand
from lineal.core.recipe import weight_scaling
from lineal.core.versions import CheckpointError
from lineal.nn.state import checked_input_scale

_FLOAT_SCALES = ("F32", "BF16", "F16", "F8_E8M0")
_EXPONENT_SCALES = ("U8", "F8_E8M0")
_NAN_EXPONENT = 0xFF
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")


class StoredLayer(NamedTuple):
    """The keys of one layer."""

    scheme: Scheme
    weight: str
    scale: str
    input_scale: str | None
    spare: tuple[str, ...]
    """Keys that were found to say nothing."""

    def all_keys(self) -> list[str]:
        return [key for key in (self.weight, self.scale, self.input_scale, *self.spare) if key]

    def read_weight(self, weights: Weights) -> Operand:
        scaling, data = weight_scaling(self.scheme.recipe), weights.read(self.weight)
        scale = weights.read(self.scale).reshape(scaling.scale_shape(*data.shape))
        # Every dtype that a float scale may have widens to fp32 exactly.
        scale = scale.view(E8M0) if scaling.power_of_two else scale.float()
        if not is_finite(scale):
            raise CheckpointError(
                f"{weights.where(self.scale)} holds NaN or infinity; quantize the model again"
            )
        return Operand(data, scale, scaling)

    def read_input_scale(self, weights: Weights) -> Tensor | None:
        if self.input_scale is None:
            return None
        return checked_input_scale(weights.where(self.input_scale), weights.read(self.input_scale))


def is_quantized(weights: Weights, name: str, layout: Layout) -> bool:
    """Whether the module that is stored as `name` shows any sign of it."""
    header = weights.headers.get(f"{name}.weight")
    if header is not None and header.dtype.startswith("F8"):
        return True
    # Other modules than linear ones have a plain "scale" of their own.
    scales = (scale for scale in layout.weight_scales if scale.startswith("weight_"))
    return any(f"{name}.{scale}" in weights.headers for scale in scales)


def stored_layer(weights: Weights, name: str, scheme: Scheme, layout: Layout) -> StoredLayer:
    """Check a layer from the files' headers, before any large read."""
    key = f"{name}.weight"
    header = weights.headers[key]
    if header.dtype != "F8_E4M3" or len(header.shape) != 2:
        raise CheckpointError(
            f"{weights.where(key)} is {header.dtype} of shape {header.shape}, but config.json "
            "makes it an F8_E4M3 matrix; save the model compressed, or list the layer as ignored"
        )
    scale = _required(weights, key, [f"{name}.{scale}" for scale in layout.weight_scales])
    _check_scale(weights, scale, weight_scaling(scheme.recipe), header.shape)
    input_scale = None
    if scheme.inputs is not None and scheme.inputs.static:
        input_scale = _required(weights, key, [f"{name}.{layout.input_scale}"])
    spare = tuple(f"{name}.{part}" for part in _ZERO_POINTS if f"{name}.{part}" in weights.headers)
    for zero_point in spare:
        if weights.read(zero_point).float().any():
            raise CheckpointError(
                f"{weights.where(zero_point)} is not zero, but lineal takes symmetric scales only"
            )
    return StoredLayer(scheme, key, scale, input_scale, spare)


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


def _required(weights: Weights, weight: str, candidates: list[str]) -> str:
    for key in candidates:
        if key in weights.headers:
            return key
    raise CheckpointError(
        f"{candidates[0]} is missing, and {weights.where(weight)} cannot be used without it; "
        "get the whole checkpoint"
    )


def _check_scale(weights: Weights, key: str, scaling: Scaling, shape: tuple[int, ...]) -> None:
    header, needed = weights.headers[key], scaling.scale_shape(*shape)
    dtypes = _EXPONENT_SCALES if scaling.power_of_two else _FLOAT_SCALES
    shapes: list[tuple[int, ...]] = [needed]
    if scaling.columns == WHOLE:
        shapes += [needed[:1], *[()] * (scaling.rows == WHOLE)]
    if header.dtype not in dtypes or header.shape not in shapes:
        raise CheckpointError(
            f"{weights.where(key)} is {header.dtype} of shape {header.shape}, but by config.json "
            f"a weight of {shape} needs {' or '.join(dtypes)} of shape {needed}; "
            "the two files do not belong together"
        )
