"""The norms, over the last dimension."""

from typing import Any

import torch
from torch import Tensor

from lineal.core import norm_reference, reference
from lineal.core.formats import UNSCALED, Scaling
from lineal.core.operand import empty_operand, scale_of
from lineal.ops.dispatch import backend_for, operator

WIDEST_NORM = 16384
"""The norm's kernel holds a whole row in registers."""


@operator()
def rms_norm(x: Tensor, weight: Tensor, eps: float, form: str, scaling: Scaling) -> list[Tensor]:
    """The norm of `x` over its last dimension, and each row's inverse RMS. Then, unless
    `scaling` is none, the data and the scale of the norm's rowwise copy."""
    rows, columns = x.numel() // x.shape[-1], x.shape[-1]
    out, inverse_rms = x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    copy = None if scaling == UNSCALED else empty_operand(rows, columns, scaling, x.device)
    matrix, result = x.contiguous().view(rows, columns), out.view(rows, columns)
    _backend_for(x).quantize_normed(
        matrix, weight.contiguous(), eps, form, result, inverse_rms.view(rows), copy
    )
    return [out, inverse_rms, *([] if copy is None else [copy.data, scale_of(copy)])]


def _backend_for(x: Tensor) -> Any:
    backend = backend_for(x)
    return norm_reference if backend is reference else backend
