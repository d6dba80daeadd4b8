"""Checks of a benchmark's results. Each is written so that a NaN fails it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lineal.core import reference
from lineal.core.formats import Scaling
from lineal.core.operand import Operand, empty_operand, plain

Check = Callable[[Sequence[Tensor]], None]
"""Raises `WrongResult` unless the tensors that a call returned are right."""

ACCUMULATION_ERROR = 2.0**-9
"""Of |a| @ |b|.T. On normal data fast accumulation stays inside this too."""
BF16_ROUNDING = 2.0**-8
SEGMENT = 128
"""Rows are compared in pieces this long, since one dead tile hides in the norm of a long row."""
SEGMENT_ERROR = 0.2
"""A chain of FP8 matmuls differs from bf16 by about 0.07, and a dead tile by 1."""
_ROWS_AT_ONCE = 1024


class WrongResult(RuntimeError):
    """A call returned values outside its bound."""


def reference_copy(matrix: Tensor, scaling: Scaling) -> Operand:
    """The rowwise copy of `matrix`, made by no kernel of ours."""
    copy = empty_operand(matrix.shape[0], matrix.shape[1], scaling, matrix.device)
    reference.quantize(matrix, copy, None, None)
    return copy


def reference_values(operand: Operand, dtype: torch.dtype) -> Tensor:
    if operand.scale is None:
        return operand.data.to(dtype, copy=True)
    *rows, width = operand.data.shape
    values = operand.data.new_empty((*rows, operand.scaling.elements_in(width)), dtype=dtype)
    reference.dequantize(operand, values)
    return values


def product_check(a: Operand, b: Operand) -> Check:
    """Holds every element of a bf16 `a @ b.T` to its own bound, against float64."""
    left, right = reference_values(a, torch.float64), reference_values(b, torch.float64)
    expected = left @ right.T
    bound = (left.abs_() @ right.abs_().T).mul_(ACCUMULATION_ERROR)
    for limit, want in zip(bound.split(_ROWS_AT_ONCE), expected.split(_ROWS_AT_ONCE), strict=True):
        limit.add_(want.abs(), alpha=BF16_ROUNDING)

    def check(results: Sequence[Tensor]) -> None:
        (product,) = results
        require_shape("the product", product, expected)
        parts = zip(*(x.split(_ROWS_AT_ONCE) for x in (product, expected, bound)), strict=True)
        within = torch.cat([(got - want).abs_() <= limit for got, want, limit in parts])
        require_all(within, "elements of the product are outside their bound against float64")

    return check


def unquantized_check(a: Tensor, b: Tensor) -> Check:
    return product_check(plain(a), plain(b))


def bits_check(expected: dict[str, Tensor]) -> Check:
    def check(results: Sequence[Tensor]) -> None:
        for got, (name, want) in zip(results, expected.items(), strict=True):
            require_shape(name, got, want)
            require_all(as_bits(got) == as_bits(want), f"elements of {name} have the wrong bits")

    return check


def segment_check(expected: dict[str, Tensor]) -> Check:
    """Holds each piece of each row close to what bf16 gave. Rows are multiples of `SEGMENT`."""

    def norms(matrix: Tensor) -> Tensor:
        return torch.unflatten(matrix.float(), 1, (-1, SEGMENT)).square().sum(2).sqrt()

    def check(results: Sequence[Tensor]) -> None:
        for got, (name, want) in zip(results, expected.items(), strict=True):
            require_shape(name, got, want)
            require_all(
                norms(got.float() - want) <= SEGMENT_ERROR * norms(want),
                f"row segments of {name} differ from bf16 by more than {SEGMENT_ERROR:.0%}",
            )

    return check


def as_bits(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def require_all(right: Tensor, complaint: str) -> None:
    if not right.all():
        wrong = ~right
        first = torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)
        raise WrongResult(
            f"{int(wrong.count_nonzero())} of {wrong.numel()} {complaint}, "
            f"the first at {[int(index) for index in first]}"
        )


def require_shape(name: str, got: Tensor, want: Tensor) -> None:
    if got.shape != want.shape:
        raise WrongResult(f"{name} has shape {tuple(got.shape)}, not {tuple(want.shape)}")
