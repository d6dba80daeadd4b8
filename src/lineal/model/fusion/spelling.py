"""One name for each operation that has several spellings with the same bits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Spelled = tuple[str, tuple[Any, ...]]
"""The name and the operands. "same" returns its operand."""


def canonical(function: Any, arguments: Any, keywords: dict[str, Any]) -> Spelled | None:
    spell = _SPELLINGS.get(function)
    try:
        return None if spell is None else spell(*arguments, **keywords)
    except TypeError:  # An argument that changes the meaning, such as `out`.
        return None


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False) -> Spelled:
    return "mean", (x, tuple(dim) if isinstance(dim, tuple | list) else (dim,), keepdim)


def _mul(a: Tensor, b: Any) -> Spelled:
    return ("pow", (a, 2)) if a is b else ("mul", (a, b))


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return ("same", (x,)) if p == 0 else None


def _rms_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: Any = None) -> Spelled:
    return "rms_norm", (x, shape, weight, eps)


def _layer_norm(
    x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Spelled:
    return "layer_norm", (x, normalized_shape, weight, bias, eps)


_GROUPS: dict[tuple[Any, ...], Callable[..., Spelled | None]] = {
    (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__): _mul,
    (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__): lambda a, b: ("add", (a, b)),
    (torch.pow, Tensor.pow, Tensor.__pow__): lambda x, power: ("pow", (x, power)),
    (torch.square, Tensor.square): lambda x: ("pow", (x, 2)),
    (torch.rsqrt, Tensor.rsqrt): lambda x: ("rsqrt", (x,)),
    (torch.tanh, Tensor.tanh): lambda x: ("tanh", (x,)),
    (torch.chunk, Tensor.chunk): lambda x, chunks, dim=0: ("chunk", (x, chunks, dim)),
    (torch.mean, Tensor.mean): _mean,
    (Tensor.to, Tensor.type): lambda x, dtype: ("to", (x, dtype)),
    (Tensor.float,): lambda x: ("to", (x, torch.float32)),
    (Tensor.type_as,): lambda x, other: ("to", (x, other.dtype)),
    (F.silu,): lambda x, inplace=False: ("silu", (x,)),
    (F.gelu,): lambda x, approximate="none": ("gelu", (x, approximate)),
    (F.dropout,): _dropout,
    (F.rms_norm, torch.rms_norm): _rms_norm,
    (F.layer_norm, torch.layer_norm): _layer_norm,
}
_SPELLINGS = {function: spell for functions, spell in _GROUPS.items() for function in functions}
