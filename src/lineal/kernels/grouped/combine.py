"""From grouped rows back to tokens and slots; and the rows that belong to no group."""

import triton
import triton.language as tl
from torch import Tensor

from lineal.core.groups import Groups
from lineal.kernels.elements import follow_previous_kernel
from lineal.kernels.gpu import gpu_for
from lineal.kernels.groups import Tables, group_arguments, rows_in_use
from lineal.kernels.launch import Kernel, Options

_ELEMENTS = tl.constexpr(1024)
"""One vector of 16 bytes for each thread of 4 warps."""
_SLOTS = tl.constexpr(128)
_PROGRAMS_PER_MULTIPROCESSOR = 4


def combine(rows: Tensor, places: Tensor, groups: Groups, out: Tensor) -> None:
    (tokens, columns), overlaps = out.shape, gpu_for(out).family == "hopper"
    _COMBINE(
        *(out.get_device(), tokens * -(-columns // _ELEMENTS.value), Options(4, 1, overlaps)),
        *(rows, places, *group_arguments(groups), out, columns, places.shape[1], overlaps),
    )


def by_slot(terms: Tensor, places: Tensor, out: Tensor) -> None:
    overlaps = gpu_for(out).family == "hopper"
    _BY_SLOT(
        *(out.get_device(), -(-len(out) // _SLOTS.value), Options(4, 1, overlaps)),
        *(terms, *terms.shape, places, out, overlaps),
    )


def finish(out: Tensor, groups: Groups) -> None:
    gpu = gpu_for(out)
    overlaps, programs = gpu.family == "hopper", gpu.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR
    _FINISH(
        *(out.get_device(), programs, Options(4, 1, overlaps), *group_arguments(groups)),
        *(out, out.numel(), out.shape[1] if out.dim() == 2 else None, overlaps),
    )


@triton.jit(do_not_specialize=["number"])
def _combine_kernel(
    rows, places, spans, blocks, number, out, columns, TOP: tl.constexpr, OVERLAPS: tl.constexpr
):
    """A program gathers a piece of one token's rows, so no sum needs an atomic."""
    follow_previous_kernel(OVERLAPS)
    pieces, total = tl.cdiv(columns, _ELEMENTS), rows_in_use(Tables(spans, blocks, number))
    token = (tl.program_id(0) // pieces).to(tl.int64)
    column = tl.program_id(0) % pieces * _ELEMENTS + tl.arange(0, _ELEMENTS)
    sums, lowest = tl.zeros((_ELEMENTS,), tl.float32), 0
    for slot in tl.static_range(TOP):
        place = tl.load(places + token * TOP + slot)
        inside = (place >= 0) & (place < total) & (column < columns)
        sums += tl.load(rows + place.to(tl.int64) * columns + column, inside, 0.0).to(tl.float32)
        lowest = tl.minimum(lowest, place)
    sums = tl.where(lowest < 0, float("nan"), sums)
    tl.store(out + token * columns + column, sums.to(out.dtype.element_ty), column < columns)


@triton.jit(do_not_specialize=["count", "rows"])
def _by_slot_kernel(terms, count, rows, places, out, OVERLAPS: tl.constexpr):
    follow_previous_kernel(OVERLAPS)
    slot = tl.program_id(0) * _SLOTS + tl.arange(0, _SLOTS)
    place = tl.load(places + slot, slot < rows, -1)
    sums, pointers = tl.where(place < 0, float("nan"), 0.0), terms + place
    for _ in tl.range(count, loop_unroll_factor=8):
        sums += tl.load(pointers, place >= 0, 0.0)
        pointers += rows
    tl.store(out + slot, sums.to(out.dtype.element_ty), slot < rows)


@triton.jit(do_not_specialize=["number", "size"])
def _finish_kernel(spans, blocks, number, out, size, columns, OVERLAPS: tl.constexpr):
    follow_previous_kernel(OVERLAPS)
    total = rows_in_use(Tables(spans, blocks, number)).to(tl.int64)
    start = tl.where(total < 0, 0, size if columns is None else total * columns).to(tl.int64)
    value = tl.where(total < 0, float("nan"), 0.0).to(out.dtype.element_ty)
    for first in range(start + tl.program_id(0) * _ELEMENTS, size, tl.num_programs(0) * _ELEMENTS):
        index = first + tl.arange(0, _ELEMENTS)
        tl.store(out + index, value, index < size)


_BY_SLOT = Kernel(_by_slot_kernel)
_COMBINE = Kernel(_combine_kernel)
_FINISH = Kernel(_finish_kernel)
