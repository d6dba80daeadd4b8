"""The tables of the groups, and a counting sort by expert that gives the same order every time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lineal.core.groups import Groups, Routing
from lineal.kernels.elements import follow_previous_kernel
from lineal.kernels.gpu import gpu_for
from lineal.kernels.groups import BLOCK
from lineal.kernels.launch import Kernel, Options

_CHUNK = tl.constexpr(128)
"""Slots that are ranked at once, by comparing each with each."""
_ENTRIES = tl.constexpr(4096)
"""Of a table with a column for each group, as many as fit the registers."""
_MOST_SORTERS = 128
"""Each reads the counts of them all."""
_BLOCKS_A_PROGRAM = 16


def tabulate(ends: Tensor, rows: int, groups: Groups) -> None:
    overlaps, most = gpu_for(ends).family == "hopper", len(groups.blocks)
    _TABULATE(
        *(ends.get_device(), -(-most // _BLOCKS_A_PROGRAM), Options(4, 1, overlaps)),
        *(ends, rows, *groups, most, groups.number, _bins(groups), overlaps),
    )


def route(index: Tensor, routing: Routing) -> None:
    groups, *tables = routing
    size, overlaps, bins = index.numel(), gpu_for(index).family == "hopper", _bins(groups)
    share = _CHUNK.value * -(-size // (_CHUNK.value * _MOST_SORTERS))
    launch = index.get_device(), -(-size // share), Options(4, 1, overlaps)
    slots, counts = (index, size, share, groups.number), None
    if size > share:
        counts = index.new_empty((launch[1], bins), dtype=torch.int32)
        _COUNT(*launch, *slots, counts, bins, overlaps)
    _SORT(
        *launch,
        *slots,
        counts,
        index.shape[1],
        *tables,
        *groups,
        len(groups.blocks),
        bins,
        overlaps,
    )


def _bins(groups: Groups) -> int:
    """One for each group and one for the rest, and at least one for each lane."""
    return max(1 << groups.number.bit_length(), 32)


@triton.jit
def _write_tables(starts, sizes, spans, blocks, most, number):
    """The programs share out the blocks. `starts[number]` is the total of rows."""
    BINS: tl.constexpr = starts.shape[0]
    HEIGHT: tl.constexpr = max(_ENTRIES // BINS, 1)
    group = tl.arange(0, BINS)
    sizes = tl.where(group < number, sizes, 0)
    counts = tl.cdiv(sizes, BLOCK)
    firsts = tl.cumsum(counts, 0) - counts
    if tl.program_id(0) == tl.num_programs(0) - 1:
        ranked = tl.sort(group - counts.to(tl.int64) * BINS) & (BINS - 1)
        tl.store(spans + 3 * group, starts, group <= number)
        tl.store(spans + 3 * group + 1, firsts, group <= number)
        tl.store(spans + 3 * group + 2, ranked.to(tl.int32), group <= number)
    for first in range(tl.program_id(0) * HEIGHT, most, tl.num_programs(0) * HEIGHT):
        block = first + tl.arange(0, HEIGHT)
        within = (block[:, None] - firsts[None, :]) * BLOCK
        holds = (within >= 0) & (within < sizes[None, :])
        end = starts[None, :] + tl.minimum(within + BLOCK, sizes[None, :])
        entry, exists = blocks + 3 * block, block < most
        tl.store(entry, tl.sum(tl.where(holds, starts[None, :] + within, 0), 1), exists)
        tl.store(entry + 1, tl.sum(tl.where(holds, end, 0), 1), exists)
        tl.store(entry + 2, tl.sum(tl.where(holds, group[None, :], 0), 1), exists)


@triton.jit(do_not_specialize=["rows", "most", "number"], do_not_specialize_on_alignment=["ends"])
def _tabulate_kernel(
    ends, rows, spans, blocks, most, number, BINS: tl.constexpr, OVERLAPS: tl.constexpr
):
    follow_previous_kernel(OVERLAPS)
    group = tl.arange(0, BINS)
    start = tl.load(ends + group - 1, (group > 0) & (group <= number), 0)
    end = tl.load(ends + group, group < number, 0)
    is_wrong = tl.max(((group < number) & ((end < start) | (end > rows))).to(tl.int32), 0) != 0
    starts, sizes = tl.where(is_wrong, -1, start), tl.where(is_wrong, 0, end - start)
    _write_tables(starts.to(tl.int32), sizes.to(tl.int32), spans, blocks, most, number)


@triton.jit
def _bins_of(index, first, size, number):
    """A chunk's slots, the bin of each, and whether its index is in range."""
    slot = first + tl.arange(0, _CHUNK)
    expert = tl.load(index + slot, slot < size, number)
    is_valid = (expert >= 0) & (expert <= number)
    return slot, tl.where(is_valid, expert, number).to(tl.int32), is_valid


@triton.jit
def _count(index, size, share, number, BINS: tl.constexpr):
    """This program's slots in each bin. Those past the end count as having no expert, which moves
    no other slot."""
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(0, share, _CHUNK):
        bins = _bins_of(index, tl.program_id(0) * share + first, size, number)[1]
        counts += tl.histogram(bins, BINS)
    return counts


@triton.jit(do_not_specialize=["size", "share", "number"], do_not_specialize_on_alignment=["index"])
def _count_kernel(index, size, share, number, counts, BINS: tl.constexpr, OVERLAPS: tl.constexpr):
    follow_previous_kernel(OVERLAPS)
    own = counts + tl.program_id(0) * BINS + tl.arange(0, BINS)
    tl.store(own, _count(index, size, share, number, BINS))


@triton.jit(
    do_not_specialize=["size", "share", "number", "top", "most"],
    do_not_specialize_on_alignment=["index"],
)
def _sort_kernel(
    index,
    size,
    share,
    number,
    counts,
    top,
    tokens,
    slots,
    places,
    spans,
    blocks,
    most,
    BINS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    """A slot's row follows the earlier bins, and its own bin's slots in earlier chunks."""
    follow_previous_kernel(OVERLAPS)
    HEIGHT: tl.constexpr = max(_ENTRIES // BINS, 1)
    sizes, before = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    if counts is None:
        sizes = _count(index, size, share, number, BINS)
    else:
        for first in range(0, tl.num_programs(0), HEIGHT):
            program = first + tl.arange(0, HEIGHT)[:, None]
            entries = counts + program * BINS + tl.arange(0, BINS)[None, :]
            found = tl.load(entries, program < tl.num_programs(0), 0)
            sizes += tl.sum(found, 0)
            before += tl.sum(tl.where(program < tl.program_id(0), found, 0), 0)
    starts = tl.cumsum(sizes, 0) - sizes
    _write_tables(starts, sizes, spans, blocks, most, number)

    before += starts
    for first in range(0, share, _CHUNK):
        slot, bins, is_valid = _bins_of(index, tl.program_id(0) * share + first, size, number)
        is_ahead = (bins[None, :] == bins[:, None]) & (slot[None, :] < slot[:, None])
        row = tl.gather(before, bins, 0) + tl.sum(is_ahead.to(tl.int32), 1)
        tl.store(places + slot, tl.where(is_valid, row, -1), slot < size)
        tl.store(slots + row, slot, slot < size)
        tl.store(tokens + row, slot // top, slot < size)
        before += tl.histogram(bins, BINS)


_TABULATE = Kernel(_tabulate_kernel)
_COUNT = Kernel(_count_kernel)
_SORT = Kernel(_sort_kernel)
