"""How a quantized weight stands in a `state_dict`: E4M3 `weight` [N, K] and `weight_scale`."""

from typing import Any

import torch
from torch import Tensor

from lineal.core.formats import E4M3, E8M0, FORMATS, UNSCALED, Scaling
from lineal.core.operand import Operand, scale_of

FORMAT_VERSION = 1
_VERSION_KEY = "lineal_version"


class CheckpointError(ValueError):
    """A stored weight that cannot be loaded as it is."""


def require_known_version(version: int, what: str) -> None:
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{what} has format version {version}, but this lineal reads up to "
            f"{FORMAT_VERSION}; upgrade lineal"
        )


def put_operand(state_dict: Any, prefix: str, weight: Operand) -> None:
    state_dict[prefix + "weight"] = weight.data.contiguous()
    state_dict[prefix + "weight_scale"] = scale_of(weight)
    metadata = getattr(state_dict, "_metadata", {}).get(prefix[:-1])
    if metadata is not None:
        metadata[_VERSION_KEY] = FORMAT_VERSION


def holds_quantized(state_dict: dict[str, Any], prefix: str) -> bool:
    weight = state_dict.get(prefix + "weight")
    is_narrow = isinstance(weight, Tensor) and weight.itemsize == 1
    return is_narrow or prefix + "weight_scale" in state_dict


def take_operand(
    state_dict: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    shape: torch.Size,
    scaling: Scaling,
) -> Operand:
    """Remove a quantized weight from `state_dict`, checked against the layer that takes it."""
    data_key, scale_key = prefix + "weight", prefix + "weight_scale"
    data, scale = state_dict.pop(data_key, None), state_dict.pop(scale_key, None)
    require_known_version(metadata.get(_VERSION_KEY, FORMAT_VERSION), data_key)
    if not isinstance(data, Tensor) or data.dtype != E4M3 or data.shape != shape:
        raise CheckpointError(
            f"{data_key} is {_describe(data)}, but a quantized weight of this layer is "
            f"{E4M3} of shape {tuple(shape)}"
        )
    if not isinstance(scale, Tensor):
        raise CheckpointError(
            f"{scale_key} is missing, and the FP8 values of {data_key} mean nothing without it; "
            "load the whole checkpoint"
        )
    # A model's folder has exponents as bytes, and a single scale as a vector.
    scale = scale.view(E8M0) if scale.dtype == torch.uint8 else scale
    scale = scale[None] if scale.shape == (1,) else scale
    if not _fits(scale, shape, scaling):
        others = [
            repr(name) for name, other in FORMATS.items() if _fits(scale, shape, other.weight)
        ]
        cure = f"convert the model with {' or '.join(others)}" if others else "it fits no format"
        needed = f"{scaling.scale_dtype} of shape {scaling.scale_shape(*shape)}"
        raise CheckpointError(
            f"{scale_key} is {_describe(scale)}, but the layer's recipe needs "
            f"{'no scale' if scaling == UNSCALED else needed}; {cure}"
        )
    return Operand(data, scale, scaling)


def _fits(scale: Tensor, shape: torch.Size, scaling: Scaling) -> bool:
    expected = (scaling.scale_shape(*shape), scaling.scale_dtype)
    return scaling != UNSCALED and (scale.shape, scale.dtype) == expected


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return "missing" if value is None else f"a {type(value).__name__}"
