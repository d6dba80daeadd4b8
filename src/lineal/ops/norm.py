"""The norms over the last dimension, and their gradients; see `core.norm_reference`."""

from typing import Any

import torch
from torch import Tensor

from lineal.core import norm_reference
from lineal.core.formats import UNSCALED, Scaling
from lineal.core.normed import Normed
from lineal.core.operand import Operand, empty_operand, scale_of
from lineal.ops.dispatch import backend_for, operator

WIDEST_NORM = 16384
"""The norm's kernels hold a whole row in registers."""


@operator()
def normalize(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    form: str,
    dtype: torch.dtype,
    scaling: Scaling,
) -> list[Tensor]:
    """The norm of `x + addend` in `dtype`, and each row's statistics. Then that sum, if there is
    an addend; and the data and the scale of the norm's rowwise copy, unless `scaling` is none."""
    rows, columns = x.numel() // x.shape[-1], x.shape[-1]
    out = x.new_empty(x.shape, dtype=dtype)
    statistics = x.new_empty((rows, 1 + (form == norm_reference.CENTRED)), dtype=torch.float32)
    stream = None if addend is None else x.new_empty(x.shape)
    copy = None if scaling == UNSCALED else empty_operand(rows, columns, scaling, x.device)
    backend_for(x, plain=norm_reference).quantize_normed(
        *(_matrix(x), _matrix(addend), _vector(weight), _vector(bias), eps, form),
        *(_matrix(out), statistics, _matrix(stream), copy),
    )
    parts = [] if copy is None else [copy.data, scale_of(copy)]
    return [each for each in (out, statistics, stream, *parts) if each is not None]


def normed_columns(normed: Normed, scaling: Scaling) -> Operand:
    """The columnwise copy of a norm's result, which is not written again."""
    data, scale = _normed_columns(normed, scaling)
    return Operand(data, scale, scaling)


@operator()
def _normed_columns(normed: Normed, scaling: Scaling) -> list[Tensor]:
    x, statistics, weight, bias, *rest = normed
    dense: Any = *map(_matrix, (x, statistics)), _vector(weight), _vector(bias)
    copy = empty_operand(x.shape[-1], len(dense[0]), scaling, x.device)
    backend_for(x, plain=norm_reference).quantize_normed_columns(Normed(*dense, *rest), copy)
    return [copy.data, scale_of(copy)]


@operator()
def norm_gradients(
    x: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    dy: Tensor,
    dstream: Tensor | None,
    form: str,
    wants_dx: bool,
    wants_weight: bool,
    wants_bias: bool,
) -> list[Tensor]:
    """Those that are wanted, of the norm's input `x`, its weight and its bias."""
    dx, dweight, dbias = (
        like.new_empty(like.shape) if is_wanted and like is not None else None
        for like, is_wanted in ((x, wants_dx), (weight, wants_weight), (weight, wants_bias))
    )
    backend_for(x, plain=norm_reference).write_norm_gradients(
        *(_matrix(x), _matrix(statistics), _vector(weight), _matrix(dy), _matrix(dstream), form),
        [_matrix(dx), dweight, dbias],
    )
    return [each for each in (dx, dweight, dbias) if each is not None]


def _matrix(x: Tensor | None) -> Tensor | None:
    """A gradient, or a tensor from a saved-tensor hook, may have any layout."""
    return None if x is None else x.contiguous().view(-1, x.shape[-1])


def _vector(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
