"""The matmuls' plans: pure functions from shapes, formats and the GPU to a kernel and its tiles.

The figures come from an H100 SXM.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch

from lineal.core.formats import STREAMED, UNSCALED, WHOLE, Scaling
from lineal.core.groups import BLOCK
from lineal.core.reference import INTEGER_DEPTH
from lineal.kernels import costs
from lineal.kernels.gpu import Gpu

BYTES = ("fp8", "int8")
"""The elements that the tensor cores take as they are stored."""
IN_RUNS = "in runs"
"""The way to accumulate more integer products than an int32 is sure to hold."""
FEW_ROWS = 16
"""The most that the few-row kernel takes."""
SHORT_TILE = 64
"""Up to here a matmul only streams its weight, and the Hopper kernel's 128 rows would idle."""
PROMOTION_DEPTH = 128
"""Products that the FP8 instruction may sum before fp32 takes over."""
_HOST_BOUND_WEIGHTS = 32 << 20
"""An H100 streams this many in the time that its host spends on a replayed call."""
_STEP_NANOSECONDS = {128: (300, 380), 256: (585, 650)}
"""What a tile of so many rows takes for 128 of K in FP8: on an idle GPU, and on a full one."""
_STREAMED_TOKENS = 1024
"""Beyond these, a weight that the tensor cores take as it is gains nothing from streaming."""
_MOST_PLANS, _MOST_SERVING_PLANS = 7, 11
"""For one weight at all token counts, and for a recipe made for serving. Each is a kernel to
compile, which takes seconds."""
_TILE_TOKENS, _SMALL_TOKENS = (16, 32, 64, 96, 128, 160, 192, 224, 256), 96
"""Of streamed tiles, and the most that leave registers for a quantizer."""
_SAMPLED_TOKENS = (8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 400, 512, 640, 768, 1024)
_SAMPLED_TOKENS += (2048, 8192)
_TILE_GROUP = 8
"""Tile rows of 256 that are in flight together. With 16 tile columns they form a square."""
_STREAMED_ROWS = 256
"""Rows of weights that give a multiprocessor 16 warps of the few-row kernel, at 2 a program."""
_DENSIFY_TOKENS = 700
"""Building a dense weight from its blocks takes as long as multiplying it by this many tokens."""
_SPARSE_EFFICIENCY = {
    "sparse": {128: 0.9, 64: 0.52, 32: 0.25, 16: 0.075},
    "sampled": {128: 0.76, 64: 0.37, 32: 0.14, 16: 0.04},
}
"""A sparse kernel's rate over the dense one's, by the side of its tiles that a block limits."""
_ELEMENT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class Product(NamedTuple):
    """What is multiplied. `dtype` is that of the operands without scales, if there are any."""

    a: Scaling
    b: Scaling
    dtype: torch.dtype
    accumulate: str

    def over(self, k: int) -> "Product":
        """The same, for sums of this length."""
        is_long = k > INTEGER_DEPTH and self.a.element == self.b.element == "int8"
        return self._replace(accumulate=IN_RUNS) if is_long else self


class PortablePlan(NamedTuple):
    walk: str
    tile_m: int
    tile_n: int
    tile_k: int
    step: int
    element: str
    promotes: bool
    stages: int
    warps: int
    registers: int | None

    def __str__(self) -> str:
        return f"portable {self.tile_m}x{self.tile_n}x{self.tile_k} {self.element}"


class HopperPlan(NamedTuple):
    walk: str
    tile_m: int
    tile_n: int
    element: str
    promotes: bool
    rebases: bool
    group: int
    programs: int = 1
    """2 for pairs of tiles, side by side, which share the loading of a."""
    streams: bool = False
    """b is read as it is stored, and widened in registers if it must be."""
    splits: bool = False
    """Two programs each take half of a streamed tile's K."""
    registers: int | None = None
    """A thread's mean. 128 leave room on a multiprocessor for a quantizer, and 80 for a twin."""

    @property
    def tenants(self) -> int:
        return 2 if self.registers == 80 else 1

    def __str__(self) -> str:
        element = "fp8 rebased, or bf16" if self.rebases else self.element
        words = f"hopper {self.tile_m}x{self.tile_n} {element}", " in pairs" * (self.programs - 1)
        return "".join(words) + ", streamed" * self.streams + " in halves" * self.splits


class FewRowPlan(NamedTuple):
    tile_m: int
    tile_n: int
    element: str
    warps: int
    registers: int

    def __str__(self) -> str:
        return f"few-row {self.tile_m}x{self.tile_n} {self.element}"


TiledPlan = HopperPlan | PortablePlan
MatmulPlan = FewRowPlan | TiledPlan


@functools.lru_cache(maxsize=4096)
def plan_matmul(m: int, n: int, k: int, product: Product, gpu: Gpu) -> MatmulPlan:
    """The plan for a dense [m, k] by a dense [n, k]."""
    if (few_rows := plan_few_rows(m, n, k, product, gpu)) is not None:
        return few_rows
    # In a weight's gradient K counts the tokens, and planning for each count would take long.
    if m <= _streamed_tokens(product, gpu) and (
        plans := _few_plans(n, max(1 << (k - 1).bit_length(), 512), product, gpu)
    ):
        return min(plans, key=lambda plan: _nanoseconds(plan, m, n, k, product, gpu))
    if m <= SHORT_TILE:
        return _plan_portable("dense", m, product, gpu)
    if (hopper := _plan_hopper("dense", m, n, product, gpu)) is not None:
        return hopper
    plan = _plan_portable("dense", m, product, gpu)
    is_exact = plan.element == "int8" and not plan.promotes
    if is_exact and _tiles(m, n, (128, 256)) >= gpu.multiprocessors:
        # With no partial result, the registers hold four times the sums.
        return plan._replace(tile_n=256, tile_k=64, step=64, stages=4)
    return plan


@functools.lru_cache(maxsize=1024)
def plan_joined(
    shapes: tuple[tuple[int, ...], ...], k: int, shares_a: bool, product: Product, gpu: Gpu
) -> FewRowPlan | HopperPlan | None:
    """One launch for products of these shapes, which have one a or else one b. None if they need
    a launch each."""
    heights, widths = zip(*shapes, strict=True)
    m, n = (heights[0], sum(widths)) if shares_a else (sum(heights), widths[0])
    plan = plan_matmul(m, n, k, product, gpu)
    if product.a.rotation != product.b.rotation:
        return None
    if isinstance(plan, FewRowPlan) and shares_a:
        # The warps fix the order of the sum, so only layers that agree on them are joined.
        own: list[Any] = [plan_matmul(*shape, k, product, gpu) for shape in shapes]
        return own[widths.index(max(widths))] if len({each.warps for each in own}) == 1 else None
    if not isinstance(plan, HopperPlan) or plan.rebases:
        return None
    return plan if (shares_a if plan.streams else plan.element in BYTES) else None


@functools.lru_cache(maxsize=1024)
def plan_gate(m: int, n: int, k: int, product: Product, gpu: Gpu) -> HopperPlan | None:
    """One launch that writes only the product of a gate and an up, which together have n columns.
    A consumer's 128 columns are 64 of each, so one thread has both sums of an element."""
    plan = plan_matmul(m, n, k, product, gpu)
    is_suited = product.a == product.b and product.a.rows == 1 and _spans_rows(product)
    if (
        not is_suited
        or product.dtype == torch.float32
        or n % 16
        or not isinstance(plan, HopperPlan)
    ):
        return None
    return plan if plan[1:3] == (256, 128) and plan.element in BYTES and not plan.streams else None


@functools.lru_cache(maxsize=1024)
def plan_few_rows(
    m: int, n: int, k: int, product: Product, gpu: Gpu, quantizes: bool = False
) -> FewRowPlan | None:
    """None if the few-row kernel cannot do this. If it `quantizes`, a is of `product.dtype`."""
    if k % 16 or gpu.family != "hopper" or product.b == UNSCALED or product.b.is_packed:
        return None
    is_integer = _native_element(product, gpu) == "int8"
    if product.a.rotation + product.b.rotation and (quantizes or not is_integer):
        return None
    if product.accumulate == IN_RUNS or m > FEW_ROWS:
        return None
    folds = product.a.power_of_two or product.b.power_of_two
    element = "int8" if is_integer else "bf16" if folds else "fp16"
    if product.a == UNSCALED:
        element = _ELEMENT_NAMES[product.dtype]
        if element == "fp32" or (folds and element == "fp16"):
            return None
    # The warps fix the order of the sum, so they must not depend on who quantizes.
    warps = 16 if n <= 32 * gpu.multiprocessors else 8
    is_wide = quantizes and product.dtype == torch.float32
    if is_wide and product.a.rebased and m > 8:  # It would spill registers.
        return None
    if m <= 8:
        is_light = not (is_wide or (quantizes and folds))
    else:
        is_light = not quantizes and product.a != UNSCALED and _spans_rows(product)
    # 32 warps on a multiprocessor hide memory best. With 16, a wider tile keeps as much in flight.
    tile_n = 16 if is_light or is_wide or n <= 16 * gpu.multiprocessors else 32
    return FewRowPlan(8 if m <= 8 else 16, tile_n, element, warps, 64 if is_light else 128)


def one_launch_is_faster(m: int, weights: int, scaling: Scaling, *, is_eager: bool) -> bool:
    """Whether the matmul should quantize its rows, though each program repeats that. The host
    always gains. On the GPU, a row's scale takes a pass that costs more than the quantizer's
    launch. MXFP8 needs that pass too."""
    if is_eager and weights <= _HOST_BOUND_WEIGHTS:
        return m <= FEW_ROWS
    return m <= 8 and scaling.name in ("tensor", "1x128")


@functools.lru_cache(maxsize=1024)
def plan_signals(m: int, n: int, product: Product, gpu: Gpu) -> HopperPlan | None:
    """The plan that reads a's rows as they arrive; None if they need a pass of their own first."""
    plan = _plan_hopper("signals", m, n, product, gpu)
    if plan is None or plan.rebases or (plan.element not in BYTES and product.a != UNSCALED):
        return None
    return plan if product.a.rotation == product.b.rotation else None


@functools.lru_cache(maxsize=4096)
def plan_sparse(m: int, block: tuple[int, int], product: Product, gpu: Gpu) -> TiledPlan:
    """The plan for a dense [m, K] by a matrix of these blocks."""
    element = _hopper_element(product, gpu, rebases=False)
    if element is None or m <= SHORT_TILE or min(block) < 64:
        return _plan_portable("sparse", m, product, gpu, block)
    promotes = _promotes(product, element, folds=True)
    if block[0] == 64 and PROMOTION_DEPTH in (product.a.columns, product.b.columns):
        return _plan_portable("sparse", m, product, gpu, block)
    # Narrow tiles read more of x for each product, so less of it must stay in L2.
    group = _TILE_GROUP * block[0] // 128
    return HopperPlan("sparse", 128 if m <= 128 else 256, block[0], element, promotes, False, group)


@functools.lru_cache(maxsize=1024)
def plan_sampled(block: tuple[int, int], product: Product, gpu: Gpu) -> TiledPlan:
    """The plan for the kept blocks of a product."""
    element = _hopper_element(product, gpu, rebases=False)
    if element is not None and block == (128, 128):
        promotes = _promotes(product, element, folds=True)
        return HopperPlan("sampled", *block, element, promotes, False, 1)
    plan = _plan_portable("sampled", 128, product, gpu)
    tile_m, tile_n = min(block[0], 64), min(block[1], 64)
    return plan._replace(tile_m=tile_m, tile_n=tile_n, warps=4 if tile_m * tile_n > 512 else 2)


@functools.lru_cache(maxsize=4096)
def plan_grouped(m: int, groups: int, n: int, k: int, product: Product, gpu: Gpu) -> MatmulPlan:
    """The plan for m rows in groups, each with its own [n, k]. It goes by their mean size, and
    leaves room for the larger ones."""
    rows, is_native = -(-2 * m // groups), _hopper_element(product, gpu, rebases=False) in BYTES
    few_rows = plan_few_rows(min(rows, FEW_ROWS), n, k, product, gpu)
    # The Hopper kernel streams short groups well, but multiplies 128 rows for each.
    if few_rows is not None and rows <= (FEW_ROWS if is_native else SHORT_TILE):
        # Where programs are plenty, few warps each keep a short K from leaving some idle.
        is_plenty = min(m, groups) * n >= _STREAMED_ROWS * gpu.multiprocessors
        return few_rows._replace(tile_n=32, warps=2 if is_plenty else 8, registers=255)
    if not is_native and (streamed := _plan_streamed(product, gpu)) is not None:
        return streamed._replace(walk="grouped")
    element = _hopper_element(product, gpu, rebases=False)
    if element is None:
        plan = _plan_portable("grouped", rows, product, gpu)
        return plan._replace(tile_k=plan.step) if rows > FEW_ROWS else plan  # Else it spills.
    blocks = max(m // BLOCK, groups)
    tile_n = _best_height(n, blocks * BLOCK, product, gpu)
    promotes = _promotes(product, element, folds=True)
    return HopperPlan("grouped", BLOCK, tile_n, element, promotes, False, _TILE_GROUP)


@functools.lru_cache(maxsize=1024)
def plan_segmented(groups: int, m: int, n: int, product: Product, gpu: Gpu) -> TiledPlan:
    """The plan for an [m, n] from each group's segment of K."""
    element = _hopper_element(product, gpu, rebases=False)
    if element is None:
        return _plan_portable("segmented", 128, product, gpu)
    tile_m = _best_height(m, groups * n, product, gpu)
    promotes = _promotes(product, element, folds=True)
    return HopperPlan("segmented", tile_m, 128, element, promotes, False, _TILE_GROUP)


def dense_is_faster(plan: TiledPlan, tokens: int, density: float) -> bool:
    """Whether a dense matmul beats this sparse plan, though it must first expand the blocks."""
    efficiency = _SPARSE_EFFICIENCY[plan.walk][min(plan.tile_m, plan.tile_n)]
    return tokens > SHORT_TILE and density / efficiency > 1 + _DENSIFY_TOKENS / tokens


def candidate_plans(product: Product, gpu: Gpu) -> list[HopperPlan]:
    """Every plan that may serve up to a few waves of tiles; none if b cannot be streamed."""
    if (plain := _plan_streamed(product, gpu)) is None:
        return []
    is_widened = plain.element not in BYTES or product.b.is_packed
    plans = []
    for tile_m, tile_n, splits in itertools.product(_TILE_TOKENS, (64, 128), (False, True)):
        plan = plain._replace(tile_m=tile_m, tile_n=tile_n, splits=splits)
        if not _fits(plan, product) or (tile_m == 16 and not product.b.is_packed):
            continue
        is_light = plain.element in BYTES or (splits and not plain.promotes)
        has_twin = is_widened and (tile_m <= 32 or (tile_m == tile_n == 64 and is_light))
        is_small = tile_m <= _SMALL_TOKENS
        if is_widened:
            is_small = tile_m == _SMALL_TOKENS and plain.element in BYTES and not splits
        # Without a quantizer between them, a twin also lets the next matmul start early.
        if not (splits and tile_m <= 32 and plain.element not in BYTES):
            plans.append(plan._replace(registers=128) if is_small else plan)
        if has_twin:
            plans.append(plan._replace(registers=80))
    plans = [plan._replace(group=_TILE_GROUP * 256 // plan.tile_m) for plan in plans]
    is_tiled = _streamed_tokens(product, gpu) == _STREAMED_TOKENS and not _is_shifted(product)
    return plans + _tiled_plans(product, gpu) * is_tiled


@functools.lru_cache(maxsize=1024)
def _few_plans(n: int, k: int, product: Product, gpu: Gpu) -> tuple[HopperPlan, ...]:
    """Those that long batches take anyway, and then whichever gains most over all token counts."""
    if not (candidates := candidate_plans(product, gpu)):
        return ()
    if _is_shifted(product):  # Backward then needs no other streamed kernels.
        product = product._replace(accumulate=STREAMED)
    most, has_few_rows = _streamed_tokens(product, gpu), not product.b.is_packed
    counts = [m for m in _SAMPLED_TOKENS if FEW_ROWS * has_few_rows < m <= most]
    times = {
        each: [_nanoseconds(each, m, n, k, product, gpu) for m in counts] for each in candidates
    }
    long = {_plan_hopper("dense", m, n, product, gpu) for m in range(128, 4097, 128) if m > most}
    chosen = [plan for plan in candidates if plan in long]

    def best_beside(others: list[HopperPlan]) -> HopperPlan:
        known = [times[plan] for plan in others] or [[math.inf] * len(counts)]
        return min(candidates, key=lambda plan: math.prod(map(min, times[plan], *known)))

    only_serves = product.a == UNSCALED or product.b.is_packed
    room = (_MOST_SERVING_PLANS if only_serves else _MOST_PLANS) - 2 * has_few_rows - len(long)
    for _ in range(room):
        chosen.append(best_beside(chosen))
    for index in range(len(chosen) - room, len(chosen)):  # An early choice had to serve all counts.
        chosen[index] = best_beside(chosen[:index] + chosen[index + 1 :])
    return tuple(dict.fromkeys(chosen))


def _plan_streamed(product: Product, gpu: Gpu) -> HopperPlan | None:
    """For square tiles; None if no 8- or 16-bit type holds both sides."""
    a, b, element = product.a, product.b, _native_element(product, gpu)
    if gpu.family != "hopper" or b == UNSCALED or element == "fp32":
        return None
    if a.columns == PROMOTION_DEPTH != b.columns or product.accumulate == IN_RUNS:
        return None
    meets_rows = b.name == "mxfp4" and a != UNSCALED and a.columns == WHOLE
    if _is_shifted(product) or (meets_rows and product.accumulate != "exact"):
        element = "fp8"
    elif a.power_of_two or b.power_of_two or b.is_packed:
        # Their scales go into the elements, which takes bf16's range.
        if a == UNSCALED and element == "fp16":
            return None
        element = "bf16"
    promotes = PROMOTION_DEPTH in (a.columns, b.columns) or element == "fp8"
    return HopperPlan("dense", 128, 128, element, promotes, False, _TILE_GROUP, streams=True)


def _fits(plan: HopperPlan, product: Product) -> bool:
    """Whether registers and stages hold a streamed tile."""
    if plan.element not in BYTES and plan.promotes:
        return plan.tile_m <= 128
    if plan.tile_n == 64 or product.a.columns == PROMOTION_DEPTH:
        return plan.tile_m <= 160
    if plan.promotes and plan.tile_m > 192:  # Two multiplies of unlike size would spill.
        return plan.tile_m == 256 and not (plan.splits and product.b.columns == 32)
    return plan.tile_m < 256 or product.b.columns == WHOLE


def _tiled_plans(product: Product, gpu: Gpu) -> list[HopperPlan]:
    """Those of `_plan_hopper`, for a single tile, a single wave and many."""
    sizes = (128, 128), (256, 128 * gpu.multiprocessors), (1 << 16, 1 << 16)
    return [plan for size in sizes if (plan := _plan_hopper("dense", *size, product, gpu))]


def _streamed_tokens(product: Product, gpu: Gpu) -> float:
    """The most for which b may be streamed. One that must be widened always is, and so is MXFP8
    in a forward pass."""
    is_native = _hopper_element(product, gpu, rebases=_is_rebased(product)) in BYTES
    is_forward = _is_shifted(product) and product.accumulate == STREAMED
    return _STREAMED_TOKENS if is_native and not is_forward else math.inf


def _is_shifted(product: Product) -> bool:
    """A layer's MXFP8 weight, which keeps its true bytes."""
    return _is_rebased(product) and product.a.rebased and not product.b.rebased


def _is_rebased(product: Product) -> bool:
    both_mx = product.a.power_of_two and product.b.power_of_two and not product.b.is_packed
    return both_mx and product.accumulate != "exact"


def _nanoseconds(plan: HopperPlan, m: int, n: int, k: int, product: Product, gpu: Gpu) -> float:
    is_narrow, b = plan.element in BYTES, product.b
    if _is_shifted(product):
        way = "shifted"
    elif b.is_packed:
        way = "four to eight" if is_narrow else "four to sixteen"
    elif not is_narrow:
        way = "scaled to sixteen" if b.power_of_two else "eight to sixteen"
    elif plan.streams:
        way = "bytes" if _spans_rows(product) else "blocks"
    else:
        way = "tiled" if _spans_rows(product) else "tiled in blocks"
    ways = 1 + plan.splits
    tiles = _tiles(m, n, (plan.tile_m, plan.tile_n * plan.programs)) * plan.programs
    steps = -(-k // PROMOTION_DEPTH) / ways
    work = costs.Work(
        *(plan.tile_m, plan.tile_n, tiles * ways, steps, plan.splits, plan.tenants > 1),
        *(2 - is_narrow, n * k // b.elements_in(1)),
    )
    rebasing = costs.REBASING * plan.rebases
    return costs.nanoseconds(work, costs.RATES[way], gpu.multiprocessors) + rebasing


def _native_element(product: Product, gpu: Gpu) -> str:
    if UNSCALED in (product.a, product.b):
        return _ELEMENT_NAMES[product.dtype]
    if product.a.element == product.b.element == "int8":
        return "int8"
    is_native = gpu.has_fp8 and product.accumulate != "exact" and not product.b.is_packed
    return "fp8" if is_native else "fp16"


def _hopper_element(product: Product, gpu: Gpu, *, rebases: bool) -> str | None:
    """The type that the Hopper kernel multiplies; None if no 8- or 16-bit one holds both sides."""
    element = _native_element(product, gpu)
    if gpu.family != "hopper" or element == "fp32" or product.a.is_packed or product.b.is_packed:
        return None
    if rebases or not (product.a.power_of_two or product.b.power_of_two):
        return element
    # Scales of 32 columns go into the elements, which takes bf16's range.
    return None if element == "fp16" and UNSCALED in (product.a, product.b) else "bf16"


def _promotes(product: Product, element: str, *, folds: bool) -> bool:
    """Whether partial sums go to fp32. `folds`: power-of-two scales are gone from the loop."""
    blockwise = any(
        side.columns != WHOLE and not (folds and side.power_of_two)
        for side in (product.a, product.b)
    )
    is_precise = element == "fp8" and product.accumulate != "fast"
    return blockwise or is_precise or (element, product.accumulate) == ("int8", IN_RUNS)


def _spans_rows(product: Product) -> bool:
    return product.a.columns == product.b.columns == WHOLE


def _is_rowwise_bytes(product: Product, gpu: Gpu) -> bool:
    return _spans_rows(product) and _native_element(product, gpu) in BYTES


def _tiles(m: int, n: int, tile: tuple[int, int]) -> int:
    return -(-m // tile[0]) * -(-n // tile[1])


def _best_height(m: int, n: int, product: Product, gpu: Gpu) -> int:
    """Tiles run in waves, and a wave that leaves multiprocessors idle is a little quicker."""

    def nanoseconds(height: int) -> float:
        idle, busy = _STEP_NANOSECONDS[height]
        waves, rest = divmod(_tiles(m, n, (height, 128)), gpu.multiprocessors)
        last = idle + (busy - idle) * (rest / gpu.multiprocessors) ** 2
        return waves * busy + last * (rest > 0)

    # Runs take registers for sums of both kinds.
    return 128 if product.accumulate == IN_RUNS else min(_STEP_NANOSECONDS, key=nanoseconds)


def _plan_hopper(walk: str, m: int, n: int, product: Product, gpu: Gpu) -> HopperPlan | None:
    rebases = _is_rebased(product)
    element = _hopper_element(product, gpu, rebases=rebases)
    if element is None:
        return None
    promotes = _promotes(product, element, folds=True)
    tile_m, tile_n = _best_height(m, n, product, gpu), 128
    # Promotion and INT8 need parts of 128 columns. Otherwise one wide instruction reads least.
    has_parts = promotes or element == "int8"
    if tile_m == 256 and not has_parts and _tiles(m, n, (128, 256)) <= _tiles(m, n, (256, 128)):
        tile_m, tile_n = 128, 256
    plan = HopperPlan(walk, tile_m, tile_n, element, promotes, rebases, _TILE_GROUP * 256 // tile_m)
    # A pair takes 2 µs longer to start. With an odd number of tiles across, one is for nothing.
    is_long = _tiles(m, n, (tile_m, tile_n)) > gpu.multiprocessors
    is_even = -(-n // tile_n) % 2 == 0 or n > 64 * tile_n
    is_suited = (walk, tile_m) == ("dense", 256) and element in BYTES and has_parts
    return plan._replace(programs=2) if is_suited and is_long and is_even else plan


def _plan_portable(
    walk: str, m: int, product: Product, gpu: Gpu, block: tuple[int, int] = (128, 128)
) -> PortablePlan:
    element = _native_element(product, gpu)
    if element == "fp8" and block[1] < 32:
        element = "fp16"  # The FP8 instruction is 32 deep.
    promotes = _promotes(product, element, folds=False)
    # Only Hopper has the shared memory for long steps and many stages.
    streams = m <= (32 if _is_rowwise_bytes(product, gpu) else 16)
    streams &= gpu.family == "hopper" and element != "fp32"
    step = PROMOTION_DEPTH if element in BYTES or streams else 32 if element == "fp32" else 64
    if product.a.power_of_two or product.b.power_of_two:
        step = 32
    step = min(step, block[1], product.b.columns or step)
    tile_m = 128 if m > SHORT_TILE else 16 if m <= 16 else 32 if streams else 64
    tile_n = min(block[0], 64)
    # The sums and a partial result must fit the registers.
    is_heavy = element == "fp32" or (product.b.columns != WHOLE and gpu.family != "hopper")
    warps = 8 if tile_m * tile_n * (2 if is_heavy else 1) > 64 * 64 else 4
    # Without a limit of ours, the assembler spills from these to fit one more program.
    is_tight = gpu.family != "hopper" or (element == "fp16" and step == 16)
    registers = 255 if is_tight else None
    plan = PortablePlan(walk, tile_m, tile_n, step, step, element, promotes, 3, warps, registers)
    if walk == "sparse":
        # Triton spends half of the stages on the pattern's indices.
        return plan._replace(stages=11 if streams else 5)
    if streams and element not in BYTES:
        # The weight is widened in registers, which twice as many programs do faster.
        return plan._replace(tile_n=32, tile_k=256, stages=6, warps=2)
    if streams:
        # 80 KiB in flight for each multiprocessor keep the memory bus full. That is also too much
        # for two programs to share one, as they would when they start early.
        return plan._replace(tile_k=256, stages=6)
    if m > SHORT_TILE:
        return plan
    return plan._replace(tile_k=4 * step if step == 32 and m <= 16 else 2 * step)
