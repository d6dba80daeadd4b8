"""What a module looks like. That proves nothing: it only says which proofs are worth trying."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from lineal.nn.linear import conv1d_base


def is_linear(module: nn.Module | None) -> bool:
    return isinstance(module, nn.Linear) or conv1d_base(type(module)) is not None


def holds_linear(module: nn.Module | None) -> bool:
    """Whether this is a linear layer or the wrapper of one, which may yet be taken off."""
    return is_linear(module) or is_linear(getattr(module, "base_layer", None))


def linears_in(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost that `holds_linear`."""
    if holds_linear(module):
        yield module
    else:
        yield from itertools.chain.from_iterable(map(linears_in, module.children()))


def widths_of(layer: Any) -> tuple[int, int]:
    """Those of its input and its output."""
    base = layer if is_linear(layer) else layer.base_layer
    if isinstance(base, nn.Linear):
        return base.in_features, base.out_features
    return base.nx, base.nf


def has_state(module: nn.Module) -> bool:
    return next(itertools.chain(module.parameters(), module.buffers()), None) is not None


def looks_like_norm(module: nn.Module) -> bool:
    """Whether it holds nothing but a weight and perhaps a bias, or is one of torch's norms."""
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return True
    if module._modules or module._buffers or is_linear(module):
        return False
    return [parameter.dim() for parameter in module.parameters()] in ([1], [1, 1])
