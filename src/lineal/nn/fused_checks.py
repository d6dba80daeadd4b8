"""The checks that a fused module makes on every call, since a model may change after `fuse`."""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from lineal.core.formats import FLOAT_DTYPES, UNSCALED
from lineal.core.recipe import activation_scaling
from lineal.kernels.plan import FEW_ROWS
from lineal.nn.frozen import FrozenLayer
from lineal.nn.linear import QuantizedLayer


def is_eager_decoding(x: Tensor, most_rows: int = FEW_ROWS) -> bool:
    """Whether the host's time is all that counts, so that the layers are best left to it."""
    return (
        not torch.compiler.is_compiling()
        and x.numel() <= most_rows * x.shape[-1]
        and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def is_ordinary(x: object) -> bool:
    """Whether this is a dense float tensor of no subclass, with a dimension and an element."""
    return (
        (type(x) is Tensor or type(x) is nn.Parameter)
        and x.dtype in FLOAT_DTYPES
        and x.layout == torch.strided
        and not x.is_nested
        and x.dim() > 0
        and x.numel() > 0
    )


def intercepts_input(module: nn.Module) -> bool:
    """Whether other code than its class's forward sees what goes into this module."""
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks) or intercepts_input(module)


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def layer_obstacle(layer: nn.Module) -> str | None:
    """Why this module cannot be handed an input that is quantized already."""
    if not isinstance(layer, QuantizedLayer):
        if isinstance(layer, nn.Linear):
            return "is not converted"
        return f"is a {type(layer).__module__}.{type(layer).__name__}, not a converted layer"
    forward = type(layer).forward
    if forward is not QuantizedLayer.forward and forward is not FrozenLayer.forward:
        return f"is a {type(layer).__name__}, which quantizes its input in its own way"
    if is_hooked(layer):
        return "has a hook"
    if activation_scaling(layer._recipe) == UNSCALED:
        return "does not quantize its input"
    return None
