"""What probes share: inputs in which a fault shows, and checks of what was written."""

from collections.abc import Callable

import torch
from torch import Tensor

from lineal.core import hadamard, reference
from lineal.core.blocks import to_blocks
from lineal.core.formats import SCALINGS, UNSCALED, Scaling
from lineal.core.operand import Operand, empty_operand, plain, scale_of
from lineal.core.pattern import Pattern, pattern_of
from lineal.core.reference import SMALLEST_SCALE
from lineal.tools.bench.checks import (
    ACCUMULATION_ERROR,
    as_bits,
    bits_check,
    reference_copy,
    reference_values,
    require_all,
)

Verify = Callable[[], None]
"""Raises `WrongResult` unless the launch was right."""


def verify_bits(copy: Operand, source: Tensor) -> None:
    if copy.scaling.rotation:
        _verify_steps(copy, source, 2.0**-20)
        return
    expected = reference_copy(source, copy.scaling)
    if copy.scaling.rebased:
        # A kernel may leave the rebasing to the matmul, which finds the same bytes.
        copy, expected = reference.rebase(copy), reference.rebase(expected)
    parts = {"the data": expected.data, "the scale": scale_of(expected)}
    bits_check(parts)([copy.data, scale_of(copy)])


def verify_rounded(copy: Operand, source: Tensor) -> None:
    """A kernel's `exp` differs from torch's in the last place. So the copy is held to E4M3's half
    step and two of bf16, where a value that is tiny beside the largest may vanish."""
    if copy.scaling.rotation:
        _verify_steps(copy, source, 2.0**-6)
        return
    exact = source.double()
    bound = exact.abs() * (2.0**-4 + 2.0**-6) + exact.abs().amax() * 2.0**-17
    error = (reference_values(copy, torch.float64) - exact).abs()
    require_all(error <= bound, "elements are further from the input than E4M3 rounds")


def _verify_steps(copy: Operand, source: Tensor, slack: float) -> None:
    """A rotation's sums have no fixed order, so they may be off by this share of the amax."""
    exact, scale = hadamard.rotated(source, copy.scaling.rotation), scale_of(copy)
    step = (exact.abs().amax(1, keepdim=True) / copy.scaling.largest).clamp_min(SMALLEST_SCALE)
    require_all((scale - step).abs() <= step * slack, "scales are off")
    error = (copy.data - exact / scale).abs()
    require_all(error <= 0.5 + copy.scaling.largest * slack, "elements are over half a step off")


def verify_product(
    got: Tensor, a: Operand, b: Operand, bias: Tensor | None, pattern: Pattern | None
) -> None:
    left, right = (reference_values(side, torch.float64) for side in (a, b))
    depth, error = min(left.shape[1], right.shape[1]), ACCUMULATION_ERROR
    if a.scaling.rotation and b.scaling.rotation:
        left, right, error = *(side.data.double() * scale_of(side) for side in (a, b)), 2.0**-21
    left, right = left[:, :depth], right[:, :depth]
    exact, bound = left @ right.T, left.abs() @ right.abs().T * error
    if bias is not None:
        exact += bias
    if pattern is not None:
        exact, bound = (to_blocks(x, pattern) for x in (exact, bound))
    bound += (exact.abs() + bound) * torch.finfo(got.dtype).eps / 2
    require_all((got - exact).abs() <= bound, "elements are outside their bound against float64")


def random_matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Normal data whose size drifts along both axes, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(rows)
    down = torch.exp2(torch.rand(rows, 1, generator=generator) * 4 - 2)
    across = torch.exp2(torch.sin(torch.arange(columns) / 37))
    return (torch.randn(rows, columns, generator=generator) * down * across).to(device, dtype)


def operand_of(matrix: Tensor, name: str) -> Operand:
    scaling = SCALINGS[name]
    if scaling == UNSCALED:
        return plain(matrix)
    copy = reference_copy(matrix, scaling)
    return reference.rebase(copy) if scaling.rebased else copy


def random_pattern(
    shape: tuple[int, int], block: tuple[int, int], density: float, device: torch.device
) -> Pattern:
    """Random, but with a full last block row, an empty first one and so every extreme."""
    grid = [-(-length // side) for length, side in zip(shape, block, strict=True)]
    mask = torch.rand(grid, generator=torch.Generator().manual_seed(0)) < density
    mask[0], mask[-1] = False, True
    return pattern_of(mask.to(device), shape, block)


def poisoned(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def poisoned_copy(rows: int, columns: int, scaling: Scaling, device: torch.device) -> Operand:
    copy = empty_operand(rows, columns, scaling, device)
    poison(copy)
    return copy


def poison(operand: Operand) -> None:
    """Fresh memory may hold the right answer of an earlier probe. Set bits are NaN in any float."""
    for part in (operand.data, scale_of(operand)):
        as_bits(part).zero_().bitwise_not_()
