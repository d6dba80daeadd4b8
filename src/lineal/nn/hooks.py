"""The checks that a fused module makes on every call, since a model may change after `fuse`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from lineal.core.formats import FLOAT_DTYPES
from lineal.nn.linear import QuantizedLayer, conv1d_base
from lineal.nn.weight import Weight


class Wrapper(nn.Module):
    """A module around a linear layer, its `base_layer`, that can be a part of a chain with it."""

    def obstacle(self) -> str | None:
        """Why it cannot be one now."""
        raise NotImplementedError

    def _weight(self, x: Tensor | None) -> Weight:
        raise NotImplementedError


def base_of(layer: Any) -> Any:
    return layer._modules["base_layer"] if isinstance(layer, Wrapper) else layer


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


def watches_gradient(*tensors: Tensor | None) -> bool:
    """Such a hook runs whenever the Function's backward does, and gets None if the result that
    needs this tensor went unused. So a Function with several results must not take it."""
    for x in tensors:
        if x is not None and (x._backward_hooks or x._post_accumulate_grad_hooks):
            return True
    return False


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def own_forward(layer: nn.Module) -> bool:
    """Whether this is anything but a linear layer of lineal's, torch's or transformers'."""
    forward = type(layer).forward
    if forward is QuantizedLayer.forward or forward is nn.Linear.forward:
        return False
    return forward is not getattr(conv1d_base(type(layer)), "forward", None)


def layer_obstacle(layer: nn.Module) -> str | None:
    """Why a chain cannot stand in for a call of this module."""
    if is_hooked(layer):
        return "has a hook"
    if isinstance(layer, Wrapper) and (reason := layer.obstacle()) is not None:
        return reason
    base = base_of(layer)
    if isinstance(base, QuantizedLayer):
        return (
            f"is a {type(base).__name__} with a forward of its own" if own_forward(base) else None
        )
    if isinstance(base, nn.Linear):
        return "is not converted"
    if hasattr(base, "lora_A"):
        return "has adapters; call lineal.integrations.peft.adapt"
    return f"is a {type(base).__module__}.{type(base).__name__}, not a converted layer"
