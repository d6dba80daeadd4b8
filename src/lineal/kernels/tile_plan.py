"""The quantizers' plans: pure functions from widths, formats and the GPU to a tile and its threads.

The figures come from an H100 SXM.
"""

import functools
from typing import NamedTuple

from lineal.core.formats import UNSCALED, WHOLE, Scaling
from lineal.core.groups import BLOCK
from lineal.kernels.gpu import Gpu

NARROWEST_TILE = 64
"""Columns in a quantizer's tile."""
LONGEST_ROW = 32768
"""The row that 16 warps can hold in registers, at 64 elements a thread."""
LONGEST_SURVEYED_ROW = 16384
"""The same, beside the amax of each column."""
LONGEST_SUMMED_ROW = 8192
"""The same, beside its gradient and two sums for each column."""
SHORT_BATCH = 256
"""Up to so many rows, square tiles are too few to fill the GPU."""
RESIDENT_WARPS = 16
"""On a multiprocessor, at 128 registers a thread."""
SURVEYED_WEIGHTS = 8 << 20
"""A smaller matrix stays in L2 between the amax pass and the quantizer: a survey saves little."""


class QuantizePlan(NamedTuple):
    """A tile, and how its rows are dealt out to a thread, a warp's lanes and the warps."""

    rows: int
    columns: int
    thread_rows: int
    lanes_down: int
    warps_down: int
    warps: int
    registers: int | None
    needs_amax_pass: bool
    rebases: bool


_STRIP = QuantizePlan(2, 256, 2, 1, 1, 1, 128, True, False)
"""A program is one warp, which finds a row's amax in one instruction."""


@functools.lru_cache(maxsize=1024)
def plan_quantize(
    columns: int, scaling: Scaling, columnwise: bool, few_rows: bool, gpu: Gpu, inputs: int = 1
) -> QuantizePlan:
    """`inputs` counts the matrices from which the kernel computes what it quantizes."""
    rebases = scaling.rebased and gpu.family == "hopper"
    spans_rows = scaling.columns == WHOLE or rebases
    # A rotation stages its row in shared memory, of which only Hopper has enough for any.
    shares = max(inputs, 2 if scaling.rotation and gpu.family != "hopper" else 1)
    fits_rows = scaling.rows == 1 and not columnwise and columns <= LONGEST_ROW // shares
    if fits_rows and (spans_rows or few_rows):
        plan = plan_rows(columns, scaling, gpu)
        # Left alone, the assembler saves registers here. Programs then crowd onto the few
        # multiprocessors that the last matmul leaves free, which costs up to 3 µs.
        is_lean = rebases and inputs == 1 and columns <= LONGEST_ROW // 2
        return plan._replace(registers=64) if is_lean else plan
    # A thread holds 8 x 8 elements. At 128 registers, 16 warps fit a multiprocessor.
    registers = 128 if gpu.family == "hopper" else None
    if scaling.columns == WHOLE and not scaling.rotation:
        return QuantizePlan(64, 128, 8, 4, 2, 4, registers, True, False)
    return QuantizePlan(128, 128, 8, 4, 4, 8, registers, spans_rows, rebases)


def plan_strips(
    rows: int, columns: int, tiles: QuantizePlan, scaling: Scaling, gpu: Gpu
) -> tuple[QuantizePlan, int]:
    """The gate's amax pass, and the rows that each program walks down. Together they fill the GPU
    once. A rotation needs the quantizer's own `tiles`."""
    if scaling.rotation:
        return tiles, tiles.rows
    down = max(gpu.multiprocessors * RESIDENT_WARPS // -(-columns // _STRIP.columns), 1)
    return _STRIP, -(-rows // (down * _STRIP.rows)) * _STRIP.rows


@functools.lru_cache(maxsize=1024)
def plan_rows(columns: int, scaling: Scaling, gpu: Gpu) -> QuantizePlan:
    """The plan whose tiles are whole rows."""
    width = max(1 << (columns - 1).bit_length(), 1024)
    rows, warps = max(4096 // width, 1), 8 if width <= 8192 else 16
    rebases = scaling.rebased and gpu.family == "hopper"
    if columns <= 128:  # One attention head.
        return QuantizePlan(32, 128, 1, 2, 8, 8, None, False, rebases)
    # A rotation wants 32 elements a thread. The warps of a row fix the order of a norm's sum.
    each = 2 if scaling.rotation and width <= 4096 else 1
    return QuantizePlan(each * rows, width, each, 1, rows, warps, None, False, rebases)


@functools.lru_cache(maxsize=1024)
def plan_norm_gradient(columns: int, has_sums: bool, gpu: Gpu) -> QuantizePlan:
    """Whole rows, which the input's gradient needs, unless that leaves no room for the sums."""
    plan = plan_rows(min(columns, LONGEST_SUMMED_ROW) if has_sums else columns, UNSCALED, gpu)
    warps = RESIDENT_WARPS if plan.columns >= LONGEST_SUMMED_ROW else plan.warps
    # Ragged rows are loaded element by element, which takes more registers.
    return plan._replace(warps=warps, registers=None if columns % 16 else 128)


def can_survey(width: int, scaling: Scaling) -> bool:
    """Whether one pass can write a rowwise copy and find the amax of each column."""
    return (scaling.rows, scaling.columns) == (1, WHOLE) and width <= LONGEST_SURVEYED_ROW


@functools.lru_cache(maxsize=1024)
def plan_survey(columns: int, scaling: Scaling, results: int) -> QuantizePlan | None:
    """For rows of `results` times `columns`. With up to 32 elements a thread, finding a row's
    scale costs little. A tile of 4 rows takes up to 3 times as long, to merge their amaxes."""
    if not can_survey(results * columns, scaling):
        return None
    width = max(1 << (columns - 1).bit_length(), 1024 if scaling.rotation else 256)
    warps = max(width // 1024 * 2 ** (results - 1), 1)
    return QuantizePlan(1, width, 1, 1, 1, warps, 128 if results == 1 else None, False, False)


@functools.lru_cache(maxsize=1024)
def plan_group_tiles(scaling: Scaling, results: int, only_gathers: bool, gpu: Gpu) -> QuantizePlan:
    """`only_gathers`: 16-bit rows go to a columnwise copy alone."""
    plan = plan_quantize(BLOCK, scaling, True, False, gpu)
    if only_gathers and plan.rows < BLOCK and gpu.family == "hopper":
        # Many small programs hide the three loads in a row.
        return plan._replace(columns=64, warps=2, registers=80)
    return plan if results == 1 else _for_several_results(plan)


@functools.lru_cache(maxsize=1024)
def plan_gated(
    columns: int, scaling: Scaling, tiled: bool, few_rows: bool, gpu: Gpu, inputs: int, results: int
) -> QuantizePlan:
    """Unless it must be `tiled`, a program may take whole rows."""
    plan = plan_quantize(columns, scaling, tiled, few_rows, gpu, inputs)
    if results == 1 or plan.thread_rows <= 2:
        return plan
    if plan.registers and plan.rows < BLOCK:
        return plan._replace(rows=128, columns=NARROWEST_TILE, thread_rows=4, warps_down=8, warps=8)
    return _for_several_results(plan)


def _for_several_results(plan: QuantizePlan) -> QuantizePlan:
    """They leave room for only 4 x 8 elements a thread."""
    plan = plan._replace(thread_rows=4, warps_down=2 * plan.warps_down)
    if plan.rows < BLOCK:
        return plan._replace(columns=NARROWEST_TILE, registers=168 if plan.registers else 255)
    return plan._replace(warps=16)
