"""Adding tensors in fp32, in a fixed order and in one pass over memory."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lineal.kernels.launch import Kernel, Options

_MOST_TERMS = 8
_TILE = 2048


def sum_in_order(terms: Sequence[Tensor], out: Tensor) -> None:
    """All tensors are contiguous and of one shape."""
    first, rest = terms[:_MOST_TERMS], terms[_MOST_TERMS:]
    total = torch.empty_like(out, dtype=torch.float32) if rest else out
    absent = [None] * (_MOST_TERMS - len(first))
    size = out.numel()
    _SUM(out.get_device(), -(-size // _TILE), Options(4), total, size, *first, *absent, _TILE)
    if rest:
        sum_in_order([total, *rest], out)


@triton.jit
def _add(total, term, index, inside):
    return total if term is None else total + tl.load(term + index, inside).to(tl.float32)


@triton.jit
def _sum_kernel(out, size, a, b, c, d, e, f, g, h, TILE: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = index < size
    total = tl.load(a + index, inside).to(tl.float32)
    total = _add(total, b, index, inside)
    total = _add(total, c, index, inside)
    total = _add(total, d, index, inside)
    total = _add(total, e, index, inside)
    total = _add(total, f, index, inside)
    total = _add(total, g, index, inside)
    total = _add(total, h, index, inside)
    tl.store(out + index, total.to(out.dtype.element_ty), inside)


_SUM = Kernel(_sum_kernel)
