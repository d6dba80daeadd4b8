"""Cross entropy of each row of logits, and its gradient in their place.

A program sweeps one row for its largest score and its sum. It then goes back over the row for the
gradient, and so starts with what the caches still hold.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from lineal.core.loss_reference import Objective
from lineal.kernels.elements import NAN_BITS, as_float
from lineal.kernels.launch import Kernel, Options

_LOWEST = tl.constexpr(-3.4028234e38)
"""Minus infinity would make NaN of a first tile in which a bias has masked every logit."""
_MOST_WARPS, _REGISTERS = 16, 64
"""Two such programs fit a multiprocessor, so one loads while the other reduces."""


@functools.cache
def plan_softmax(columns: int, itemsize: int, is_capped: bool) -> tuple[int, int]:
    """The tile's columns, and the warps. A thread takes as many elements as do not spill. Ragged
    rows are read one element at a time, each with its own address."""
    each = 8 if columns % 16 else 16 if is_capped or itemsize == 4 else 32
    warps = min(triton.next_power_of_2(triton.cdiv(columns, 32 * each)), _MOST_WARPS)
    return warps * 32 * each, warps


def cross_entropy(
    logits: Tensor, target: Tensor, objective: Objective, losses: Tensor, factors: Tensor | None
) -> None:
    """See `loss_reference.cross_entropy`. All but `factors` are contiguous."""
    rows, columns = logits.shape
    tile, warps = plan_softmax(columns, logits.itemsize, objective.cap is not None)
    _SOFTMAX(
        logits.get_device(),
        rows,
        Options(warps, maxnreg=_REGISTERS),
        *(logits, columns, target, losses, factors, 0 if factors is None else factors.stride(0)),
        *(*objective, tile),
    )


@triton.jit
def _scores(pointers, inside, scale, cap):
    """The softmax's input, and its derivative by the logit."""
    scaled = tl.load(pointers, inside, 0.0).to(tl.float32) * scale
    if cap is None:
        return scaled, scale
    else:
        bent = libdevice.tanh(scaled)
        return bent * cap, (1.0 - bent * bent) * (scale * cap)


@triton.jit(
    do_not_specialize=["factor_stride", "ignore_index"],
    do_not_specialize_on_alignment=["target", "losses", "factors"],
)
def _softmax_kernel(
    logits,
    columns,
    target,
    losses,
    factors,
    factor_stride,
    ignore_index,
    scale,
    cap,
    TILE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * columns
    label = tl.load(target + row)
    is_counted, is_valid = label != ignore_index, (label >= 0) & (label < columns)
    label = tl.where(is_valid, label, 0).to(tl.int32)
    picked, _ = _scores(logits + label, is_valid, scale, cap)
    tiles = tl.cdiv(columns, TILE)

    top, total = tl.full((), _LOWEST, tl.float32), tl.zeros((), tl.float32)
    for tile in range(tl.where(is_counted, tiles, 0)):
        column = tile * TILE + tl.arange(0, TILE)
        scores = _scores(logits + column, column < columns, scale, cap)[0]
        scores = tl.where(column < columns, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 0))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(scores - higher), 0)
        top = higher
    total = tl.where(is_valid, total, as_float(NAN_BITS))
    tl.store(losses + row, tl.where(is_counted, top - picked + tl.log(total), 0.0))

    if factors is not None:
        tl.debug_barrier()  # Every warp has read the label's logit.
        factor, share = tl.load(factors + row * factor_stride), 1.0 / total
        for step in range(tiles):
            column = (tiles - 1 - step) * TILE + tl.arange(0, TILE)
            scores, slope = _scores(logits + column, (column < columns) & is_counted, scale, cap)
            error = tl.exp(scores - top) * share - tl.where(column == label, 1.0, 0.0)
            gradient = tl.where(is_counted, error * (slope * factor), 0.0)
            tl.store(logits + column, gradient.to(logits.dtype.element_ty), column < columns)


_SOFTMAX = Kernel(_softmax_kernel)
