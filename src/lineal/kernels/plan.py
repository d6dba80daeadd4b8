"""Plans: pure functions from shapes, formats and the GPU to a kernel and its tiles."""

import functools
from typing import NamedTuple

import torch

from lineal.formats import UNSCALED, WHOLE, Scaling
from lineal.kernels.gpu import Gpu

FEW_ROWS = 64
"""Up to here a matmul only streams its weight, and the Hopper kernel's 128 rows would idle."""
PROMOTION_DEPTH = 128
"""Products that the FP8 instruction may sum before fp32 takes over."""
LONGEST_ROW = 32768
"""The row that 16 warps can hold in registers, at 64 elements a thread."""
NARROW_TILE_COST = 0.6
_ELEMENT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class QuantizePlan(NamedTuple):
    """A tile, and how its rows are dealt out to a thread, a warp's lanes and the warps."""

    rows: int
    columns: int
    thread_rows: int
    lanes_down: int
    warps_down: int
    warps: int
    group: int
    compact: bool
    needs_amax_pass: bool
    registers: int | None = None


class PortablePlan(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k: int
    step: int
    element: str
    promotes: bool
    stages: int
    warps: int

    def __str__(self) -> str:
        kernel = "few-row" if self.tile_m <= FEW_ROWS else "portable"
        return f"{kernel} {self.tile_m}x{self.tile_n}x{self.tile_k} {self.element}"


class HopperPlan(NamedTuple):
    tile_n: int
    part_n: int
    stages: int
    element: str
    promotes: bool
    rebases: bool
    group: int = 16
    variant: int = 4

    def __str__(self) -> str:
        element = "fp8 rebased, or bf16" if self.rebases else self.element
        return f"hopper 128x{self.tile_n} {element}"


@functools.lru_cache(maxsize=1024)
def plan_quantize(columns: int, scaling: Scaling, rebases: bool, columnwise: bool) -> QuantizePlan:
    spans_rows = scaling.columns == WHOLE or rebases
    if spans_rows and scaling.rows == 1 and not columnwise and columns <= LONGEST_ROW:
        width = max(1 << (columns - 1).bit_length(), 1024)
        warps = min(max(width // 1024, 4), 16)
        rows = max(4096 // width, 1)
        return QuantizePlan(rows, width, 1, 1, rows, warps, 1, False, False)
    return QuantizePlan(128, 128, 8, 4, 4, 8, 8, True, spans_rows, 128)


@functools.lru_cache(maxsize=4096)
def plan_matmul(
    m: int, n: int, a: Scaling, b: Scaling, dtype: torch.dtype, accumulate: str, gpu: Gpu
) -> HopperPlan | PortablePlan:
    """The plan for [m, K] by [n, K]. `dtype` is that of the operand without scales, if any."""
    if UNSCALED in (a, b):
        element = _ELEMENT_NAMES[dtype]
    else:
        element = "fp8" if gpu.has_fp8 and accumulate != "exact" else "fp16"
    blocks = [scaling.columns for scaling in (a, b) if scaling.columns != WHOLE]
    promotes = bool(blocks) or (element == "fp8" and accumulate == "precise")
    if gpu.family == "hopper" and m > FEW_ROWS:
        plan = _plan_hopper(m, n, a, b, element, accumulate, gpu)
        if plan is not None:
            return plan
    step = min([{"fp8": PROMOTION_DEPTH, "fp32": 32}.get(element, 64), *blocks])
    if m > FEW_ROWS:
        return PortablePlan(128, 64, step, step, element, promotes, 3, 4)
    tile_m = 16 if m <= 16 else 64
    stages = 6 if gpu.family == "hopper" and tile_m == 16 else 3
    return PortablePlan(tile_m, 64, 2 * step, step, element, promotes, stages, 4)


def _plan_hopper(
    m: int, n: int, a: Scaling, b: Scaling, element: str, accumulate: str, gpu: Gpu
) -> HopperPlan | None:
    """None where the operands have no common 8- or 16-bit type."""
    rebases = element == "fp8" and a.power_of_two and b.power_of_two
    if (a.power_of_two or b.power_of_two) and not rebases:
        # Scales of 32 columns go into the elements, which takes bf16's range.
        if element == "fp16" and UNSCALED in (a, b):
            return None
        element = "fp32" if element == "fp32" else "bf16"
    if element == "fp32":
        return None
    blockwise = PROMOTION_DEPTH in (a.columns, b.columns)
    promotes = blockwise or (element == "fp8" and accumulate == "precise")

    def waves(tile_n: int) -> int:
        return -(-(-(-m // 128) * -(-n // tile_n)) // gpu.multiprocessors)

    if waves(128) * NARROW_TILE_COST < waves(256):
        return HopperPlan(128, 128, 5, element, promotes, rebases)
    return HopperPlan(256, 128, 4, element, promotes, rebases)
