"""What is sent in place of a tensor, so that the backend's own reduction gives the right answer."""

import math

import torch
from torch import Tensor

from lineal.collectives.messages import WIRE_DTYPES, is_float8

OPS = ("sum", "avg", "max", "min", "product")
EXTREMA = ("max", "min")

_SAME_WIDTH = {
    torch.float32: torch.int32,
    torch.float64: torch.int64,
    torch.int32: torch.float32,
    torch.int64: torch.float64,
}


def require_reducible(dtype: torch.dtype, op: str) -> None:
    if dtype.is_floating_point:
        return
    if dtype in (torch.complex64, torch.complex128):
        allowed: tuple[str, ...] = ("sum", "avg")
    elif dtype == torch.bool:
        allowed = EXTREMA
    elif dtype in WIRE_DTYPES or dtype == torch.int16:
        allowed = ("sum", "max", "min", "product")
    else:
        raise TypeError(f"x is {dtype}, which no backend reduces; cast it to a wider dtype")
    if op not in allowed:
        raise TypeError(f"x is {dtype}, which has no {op!r}; cast x, or use one of {allowed}")


def native_op(op: str) -> str:
    return "sum" if op == "avg" else op


def encode(matrix: Tensor, op: str, size: int) -> Tensor:
    """The matrix to send for a reduction over `size` ranks."""
    dtype = matrix.dtype
    if dtype.is_complex:
        return encode(torch.view_as_real(matrix.resolve_conj()).flatten(1), op, size)
    if not dtype.is_floating_point:
        return matrix if dtype in WIRE_DTYPES else matrix.int()
    if op in ("sum", "product") and dtype in WIRE_DTYPES:
        return matrix
    wide = matrix if dtype == torch.float64 else matrix.float()
    if op == "avg":
        return wide * _headroom(size)
    if op in EXTREMA:
        # Backends drop NaN when they compare floats. As integers, NaN can be made to win.
        keys = _flip_negatives(wide.view(_SAME_WIDTH[wide.dtype]))
        limits = torch.iinfo(keys.dtype)
        return keys.masked_fill(wide.isnan(), limits.max if op == "max" else limits.min)
    return wide


def decode(matrix: Tensor, op: str, size: int, dtype: torch.dtype) -> Tensor:
    """The result in `dtype`, from the reduction of what `encode` gave."""
    if op == "avg":
        matrix = matrix / (size * _headroom(size))
    elif op in EXTREMA and dtype.is_floating_point:
        matrix = _flip_negatives(matrix).view(_SAME_WIDTH[matrix.dtype])
    if dtype.is_complex:
        return torch.view_as_complex(matrix.view(matrix.shape[0], matrix.shape[1] // 2, 2))
    if is_float8(dtype) and dtype != torch.float8_e5m2:
        # These have no infinity, and a cast may hide the overflow by saturating.
        matrix = matrix.masked_fill(matrix.abs() > torch.finfo(dtype).max, math.nan)
    return matrix.to(dtype)


def _headroom(size: int) -> float:
    """A factor that keeps the sum of `size` finite terms finite. A power of two is exact."""
    return 2.0 ** -math.ceil(math.log2(size))


def _flip_negatives(bits: Tensor) -> Tensor:
    """Between the bits of floats and integers that have the same order. Its own inverse."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
