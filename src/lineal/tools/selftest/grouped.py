"""Probes of the kernels for experts. Each has empty groups, ragged ones, and rows in none."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from lineal.core import grouped_reference as reference
from lineal.core.formats import SCALINGS, UNSCALED
from lineal.core.groups import Groups, Routing, Rows, empty_groups, padded_columns
from lineal.core.operand import Operand, plain
from lineal.core.reference import fp32_values
from lineal.ops.grouped import empty_columnwise
from lineal.tools.bench.checks import as_bits, bits_check, require_all
from lineal.tools.selftest.evidence import (
    Verify,
    operand_of,
    poisoned,
    poisoned_copy,
    random_matrix,
    verify_bits,
    verify_product,
    verify_rounded,
)

_SIZES, _REST = (0, 300, 1, 0, 128, 70), 5


@dataclass(frozen=True)
class RouteProbe:
    """Sort tokens by expert, make the tables from the ends too, and sum each token's rows."""

    tokens: int
    experts: int = 60
    top: int = 6

    def __str__(self) -> str:
        return f"route {self.tokens} tokens to {self.top} of {self.experts} experts, and combine"

    def launch(self, backend: ModuleType, device: torch.device) -> Verify:
        chance = torch.rand(self.tokens, self.top, generator=torch.Generator().manual_seed(0))
        index, rows = (chance**3 * (self.experts + 1)).long().to(device), chance.numel()
        index[0] = self.experts
        got, expected = (self._routing(index) for _ in range(2))
        tables = _poisoned_groups(self.experts, rows, device)
        reference.route(index, expected)
        groups, matrix = expected.groups, random_matrix(rows, 1040, torch.bfloat16, device)
        sums, exact = (poisoned((self.tokens, 1040), matrix.dtype, device) for _ in range(2))
        terms, by_slot = (
            matrix[:, :3].T.float().round().contiguous(),
            poisoned((rows,), torch.float32, device),
        )
        backend.grouped.route(index, got)
        backend.grouped.by_slot(terms, expected.places, by_slot)
        backend.grouped.tabulate(groups.spans[1:, 0].contiguous(), rows, tables)
        backend.grouped.combine(matrix, expected.places, groups, sums)

        def verify() -> None:
            reference.combine(matrix, expected.places, groups, exact)
            names = [*Groups._fields, *Routing._fields[1:], "sums"]
            check = bits_check(dict(zip(names, [*groups, *expected[1:], exact], strict=True)))
            require_all(by_slot == terms.sum(0)[expected.places.flatten()], "slots' sums are wrong")
            for made in (got.groups, tables):
                check([*made, *got[1:], sums])

        return verify

    def _routing(self, index: Tensor) -> Routing:
        shapes = (index.numel(),), (index.numel(),), index.shape
        tables = (index.new_full(shape, -7, dtype=torch.int32) for shape in shapes)
        return Routing(_poisoned_groups(self.experts, index.numel(), index.device), *tables)


@dataclass(frozen=True)
class RowsProbe:
    """Quantize rows in groups: "plain", "gathered", "gated", a gate's "gradient", or "both"."""

    scaling: str
    front: str
    rowwise: bool = True
    columnwise: bool = True
    columns: int = 384
    activation: str = "silu"

    def __str__(self) -> str:
        copies = " and ".join(name for name in ("rowwise", "columnwise") if getattr(self, name))
        front = self.front + f" {self.activation}" * (self.front not in ("plain", "gathered"))
        return f"quantize {front} rows in groups to {self.scaling}, {copies}, {self.columns} wide"

    def launch(self, backend: ModuleType, device: torch.device) -> Verify:
        groups, height = _groups(_SIZES, device)
        rows, scaling = self._rows(height, device), SCALINGS[self.scaling]
        width = rows.shape[1]
        own = width - self.columns * rows.with_product
        along = poisoned_copy(height, own, scaling, device) if self.rowwise else None
        down = empty_columnwise(width, groups, scaling) if self.columnwise else None
        if down is not None:
            as_bits(down.data).fill_(0x7F)
        terms, exact_terms = torch.zeros(2, width // 64, height, device=device)
        backend.grouped.quantize_rows(rows, groups, along, down, None if rows.dh is None else terms)

        def verify() -> None:
            compare = verify_rounded if rows.activation else verify_bits
            for group, span, columns in reference.spans(groups):
                exact = reference.values(
                    rows, slice(*span), None if rows.dh is None else exact_terms
                )
                if along is not None:
                    compare(reference.part(along, *span), exact[:, :own])
                if down is not None:
                    padding = exact.new_zeros(columns[1] - columns[0] - len(exact), width)
                    compare(reference.segment(down, group, *columns), torch.cat([exact, padding]).T)
            error = (terms.sum(0) - exact_terms[0]).abs()
            require_all(error <= exact_terms.abs().amax() * 2.0**-7, "routing gradients are off")

        return verify

    def _rows(self, height: int, device: torch.device) -> Rows:
        order = torch.randperm(height, generator=torch.Generator().manual_seed(0)).int().to(device)
        matrix = random_matrix(height, 3 * self.columns, torch.bfloat16, device)
        wide, narrow = (part.contiguous() for part in matrix.split(2 * self.columns, 1))
        if self.front == "plain":
            return Rows(narrow)
        if self.front == "gathered":
            return Rows(narrow[: height // 2], order // 2, order.argsort().int().view(-1, 2))
        weights = torch.linspace(0.1, 1, height, device=device)
        dh = None if self.front == "gated" else narrow
        return Rows(wide, None, None, self.activation, weights, order, dh, self.front == "both")


@dataclass(frozen=True)
class StackProbe:
    """Both copies of a stack: "together", "surveyed" in turn, or from a "frozen" one."""

    scaling: str
    source: str
    shape: tuple[int, int] = (200, 400)

    def __str__(self) -> str:
        size = "x".join(map(str, self.shape))
        return f"quantize a stack of {size} to {self.scaling}, {self.source}"

    def launch(self, backend: ModuleType, device: torch.device) -> Verify:
        (n, k), scaling = self.shape, SCALINGS[self.scaling]
        matrix = random_matrix(3 * n, k, torch.bfloat16, device)
        along = poisoned_copy(3 * n, k, scaling, device)
        down = poisoned_copy(
            3 * k, n, scaling.turned if self.source == "frozen" else scaling, device
        )
        values = matrix
        if self.source == "frozen":
            along = operand_of(matrix, self.scaling)
            values = fp32_values(along)[:, :k].to(matrix.dtype)
            backend.grouped.transpose_stack(along, 3, down)
        elif self.source == "surveyed":
            column_amax = torch.zeros(3, k, device=device)
            for copies in ((along, None), (None, down)):
                backend.grouped.quantize_stack(matrix.view(3, n, k), *copies, column_amax)
        else:
            backend.grouped.quantize_stack(matrix.view(3, n, k), along, down, None)

        def verify() -> None:
            turned = values.view(3, n, k).mT.flatten(0, 1)
            for copy, source in ((along, matrix), (down, turned)):
                # Each matrix has a divisor of its own.
                height = len(source) // (3 if copy.scaling.has_divisor else 1)
                for first in range(0, len(source), height):
                    rows = reference.part(copy, first, first + height)
                    verify_bits(rows, source[first : first + height])

        return verify


@dataclass(frozen=True)
class GroupedProbe:
    """Each group's rows times its own weight, plus its bias."""

    a: str
    b: str
    sizes: tuple[int, ...]
    n: int = 1160
    k: int = 384
    accumulate: str = "precise"
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        size = f"{sum(self.sizes)}x{self.n}x{self.k} in {len(self.sizes)} groups"
        dtype = str(self.dtype).removeprefix("torch.")
        return f"grouped matmul {self.a} by {self.b}, {size}, {self.accumulate}, {dtype}"

    def launch(self, backend: ModuleType, device: torch.device) -> Verify:
        (groups, m), n = _groups(self.sizes, device), self.n
        a = operand_of(random_matrix(m, self.k, self.dtype, device), self.a)
        b = operand_of(random_matrix(groups.number * n, self.k, self.dtype, device), self.b)
        bias = random_matrix(groups.number, n, self.dtype, device)
        out = poisoned((m, n), self.dtype, device)
        backend.grouped.grouped_matmul_nt(a, b, bias, groups, out, self.accumulate)
        rest = out[-_REST:].clone()
        backend.grouped.finish(out, groups)

        def verify() -> None:
            for group, (start, end), _ in reference.spans(groups):
                sides = reference.part(a, start, end), reference.part(b, group * n, (group + 1) * n)
                verify_product(out[start:end], *sides, bias[group], None)
            require_all(rest.isnan() & (out[-_REST:] == 0), "elements in no group are wrong")

        return verify


@dataclass(frozen=True)
class SegmentedProbe:
    """A stack's gradient."""

    scaling: str
    shape: tuple[int, int] = (1480, 1160)
    accumulate: str = "precise"
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        size = f"{self.shape[0]}x{self.shape[1]}, {str(self.dtype).removeprefix('torch.')}"
        return f"segmented matmul {self.scaling}, {size}, {self.accumulate}"

    def launch(self, backend: ModuleType, device: torch.device) -> Verify:
        groups, rows = _groups(_SIZES, device)
        a, b = (self._copy(random_matrix(rows, n, self.dtype, device), groups) for n in self.shape)
        out = poisoned((groups.number, *self.shape), self.dtype, device)
        backend.grouped.segmented_matmul_nt(a, b, groups, out, self.accumulate)

        def verify() -> None:
            for group, _, columns in reference.spans(groups):
                left, right = (reference.segment(side, group, *columns) for side in (a, b))
                verify_product(out[group], left, right, None, None)
            require_all(out[torch.tensor(_SIZES) == 0] == 0, "elements of empty groups are not 0")

        return verify

    def _copy(self, matrix: Tensor, groups: Groups) -> Operand:
        if SCALINGS[self.scaling] == UNSCALED:
            return plain(padded_columns(Rows(matrix), groups))
        copy = empty_columnwise(matrix.shape[1], groups, SCALINGS[self.scaling])
        as_bits(copy.data).fill_(0x7F)
        reference.quantize_rows(Rows(matrix), groups, None, copy, None)
        return copy


def _groups(sizes: Sequence[int], device: torch.device) -> tuple[Groups, int]:
    rows = sum(sizes) + _REST
    groups = empty_groups(len(sizes), rows, device)
    reference.tabulate(torch.tensor(list(itertools.accumulate(sizes))), rows, groups)
    return groups, rows


def _poisoned_groups(number: int, rows: int, device: torch.device) -> Groups:
    return Groups(*(table.fill_(-7) for table in empty_groups(number, rows, device)))
