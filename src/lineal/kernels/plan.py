"""The matmuls' plans: pure functions from shapes, formats and the GPU to a kernel and its tiles.

The figures come from an H100 SXM.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from lineal.core.formats import UNSCALED, WHOLE, Scaling
from lineal.core.groups import BLOCK
from lineal.core.reference import INTEGER_DEPTH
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
_STEP_NANOSECONDS = {
    (16, 64): (130, 180),
    (32, 64): (165, 210),
    (64, 64): (205, 230),
    (128, 64): (200, 380),
    (128, 128): (300, 380),
    (256, 128): (585, 650),
}
"""What a tile takes for 128 of K in FP8: on an idle GPU, and while every multiprocessor has one.
The first three are the portable kernel's."""
_TILE_GROUP = 8
"""Tile rows of 256 that are in flight together. With 16 tile columns they form a square."""
_STREAMED_ROWS = 256
"""Rows of weights that give a multiprocessor 16 warps of the few-row kernel, at 2 a program."""
_REBASED_TOKENS = 1024
"""Beyond these, a pass that rebases an MXFP8 weight costs less than multiplying in bf16."""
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
    ahead: bool = False
    """A streamed step's weights are widened while the step before it multiplies."""
    warm: int = 0
    """Lines of a streamed tile that its own program prefetches, for each of 64 rows."""

    def __str__(self) -> str:
        if self.streams:
            return f"hopper {self.tile_m}x{self.tile_n} {self.element}, streamed"
        element = "fp8 rebased, or bf16" if self.rebases else self.element
        return f"hopper {self.tile_m}x{self.tile_n} {element}{' in pairs' * (self.programs - 1)}"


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
    if _should_stream(m, product, gpu) and (plans := streamed_plans(product, gpu)):
        return min(plans, key=lambda plan: _streamed_nanoseconds(plan, m, n, product.b, gpu))
    if _is_rowwise_bytes(product, gpu) and gpu.family == "hopper":
        tiles = [tile for tile in _STEP_NANOSECONDS if _suits(m, tile)]
        tile_m = _best_tile(m, n, tiles, gpu)[0]
        if tile_m <= SHORT_TILE:
            return _plan_portable("dense", tile_m, product, gpu)
    elif m <= SHORT_TILE:
        return _plan_portable("dense", m, product, gpu)
    if (hopper := _plan_hopper("dense", m, n, product, gpu)) is not None:
        return hopper
    plan = _plan_portable("dense", m, product, gpu)
    is_exact = plan.element == "int8" and not plan.promotes
    if is_exact and m > SHORT_TILE and _tiles(m, n, (128, 256)) >= gpu.multiprocessors:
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
    if isinstance(plan, HopperPlan) and not plan.streams:
        return plan if plan.element in BYTES and not plan.rebases else None
    own: list[Any] = [plan_matmul(*shape, k, product, gpu) for shape in shapes]
    if not shares_a or any(isinstance(each, PortablePlan) for each in (plan, *own)):
        return None
    # These fix the order of the sum, which must not depend on a layer's neighbours.
    orders = {each.warps if isinstance(each, FewRowPlan) else each.tile_n for each in own}
    return own[widths.index(max(widths))] if len(orders) == 1 else None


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
    for streamed in [] if is_native else streamed_plans(product, gpu):
        if streamed[1:3] == (BLOCK, 128):
            return streamed._replace(walk="grouped", group=_TILE_GROUP)
    element = _hopper_element(product, gpu, rebases=False)
    if element is None:
        plan = _plan_portable("grouped", rows, product, gpu)
        return plan._replace(tile_k=plan.step) if rows > FEW_ROWS else plan  # Else it spills.
    blocks = max(m // BLOCK, groups)
    tile_n = _best_tile(n, blocks * BLOCK, _large_tiles(product), gpu)[0]
    promotes = _promotes(product, element, folds=True)
    return HopperPlan("grouped", BLOCK, tile_n, element, promotes, False, _TILE_GROUP)


@functools.lru_cache(maxsize=1024)
def plan_segmented(groups: int, m: int, n: int, product: Product, gpu: Gpu) -> TiledPlan:
    """The plan for an [m, n] from each group's segment of K."""
    element = _hopper_element(product, gpu, rebases=False)
    if element is None:
        return _plan_portable("segmented", 128, product, gpu)
    tile_m = _best_tile(m, groups * n, _large_tiles(product), gpu)[0]
    promotes = _promotes(product, element, folds=True)
    return HopperPlan("segmented", tile_m, 128, element, promotes, False, _TILE_GROUP)


def dense_is_faster(plan: TiledPlan, tokens: int, density: float) -> bool:
    """Whether a dense matmul beats this sparse plan, though it must first expand the blocks."""
    efficiency = _SPARSE_EFFICIENCY[plan.walk][min(plan.tile_m, plan.tile_n)]
    return tokens > SHORT_TILE and density / efficiency > 1 + _DENSIFY_TOKENS / tokens


def streamed_plans(product: Product, gpu: Gpu) -> list[HopperPlan]:
    """One for each tile that can stream b; none if no 8- or 16-bit type holds both sides."""
    a, b, element = product.a, product.b, _native_element(product, gpu)
    if gpu.family != "hopper" or b == UNSCALED or element == "fp32":
        return []
    if a.columns == PROMOTION_DEPTH != b.columns or product.accumulate == IN_RUNS:
        return []
    if b.name == "mxfp4" and a != UNSCALED and a.columns == WHOLE and product.accumulate != "exact":
        element = "fp8"
    elif a.power_of_two or b.power_of_two or b.is_packed:
        # Their scales go into the elements, which takes bf16's range.
        if a == UNSCALED and element == "fp16":
            return []
        element = "bf16"
    promotes = PROMOTION_DEPTH in (a.columns, b.columns) or element == "fp8"
    # Each tile is one more kernel to compile, and scales along K already bring three.
    tiles = list(itertools.product((32, 64, 128)[a.columns != WHOLE :], (64, 128)))
    tiles += [(256, 128)] * (element == "fp8" and b.is_packed)
    return [
        HopperPlan("dense", m, n, element, promotes, False, _TILE_GROUP * 256 // m, streams=True)
        for m, n in tiles
    ]


def _should_stream(m: int, product: Product, gpu: Gpu) -> bool:
    """Else the weight would be widened through memory, or its tiles would be too few."""
    if _hopper_element(product, gpu, rebases=True) not in BYTES:
        return True
    if product.b.power_of_two and not product.b.rebased:
        return m <= _REBASED_TOKENS
    return not _spans_rows(product) and m <= 256


def _streamed_nanoseconds(plan: HopperPlan, m: int, n: int, b: Scaling, gpu: Gpu) -> float:
    """For 128 of K. A model from the chip's rates: the slowest of multiplying, feeding the ring
    and a consumer's own step sets the pace."""
    itemsize = 1 if plan.element in BYTES else 2
    multiplying = plan.tile_m * plan.tile_n * itemsize / 54
    feeding = plan.tile_m * itemsize + plan.tile_n / b.elements_in(1)
    stepping = plan.tile_n * (2.5 if itemsize == 2 or b.is_packed else 1.5)
    waves = -(-_tiles(m, n, plan[1:3]) // gpu.multiprocessors)
    return waves * (max(multiplying, 1.3 * feeding, stepping) + 0.1 * feeding + 40)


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
    return blockwise or (element, product.accumulate) in (("fp8", "precise"), ("int8", IN_RUNS))


def _spans_rows(product: Product) -> bool:
    return product.a.columns == product.b.columns == WHOLE


def _is_rowwise_bytes(product: Product, gpu: Gpu) -> bool:
    return _spans_rows(product) and _native_element(product, gpu) in BYTES


def _large_tiles(product: Product) -> list[tuple[int, int]]:
    """Runs take registers for sums of both kinds."""
    return [(128, 128)] + [(256, 128)] * (product.accumulate != IN_RUNS)


def _tiles(m: int, n: int, tile: tuple[int, int]) -> int:
    return -(-m // tile[0]) * -(-n // tile[1])


def _suits(m: int, tile: tuple[int, int]) -> bool:
    """The copy engine is slow to fill rows past the edge, and a narrow tile cannot hide that."""
    return tile[0] <= SHORT_TILE or (m >= 128 if tile[1] == 64 else m > SHORT_TILE)


def _best_tile(m: int, n: int, tiles: Iterable[tuple[int, int]], gpu: Gpu) -> tuple[int, int]:
    """Tiles run in waves, and a wave that leaves multiprocessors idle is a little quicker."""

    def nanoseconds(tile: tuple[int, int]) -> float:
        idle, busy = _STEP_NANOSECONDS[tile]
        waves, rest = divmod(_tiles(m, n, tile), gpu.multiprocessors)
        return waves * busy + (idle + (busy - idle) * (rest / gpu.multiprocessors) ** 2) * (
            rest > 0
        )

    return min(tiles, key=nanoseconds)


def _plan_hopper(walk: str, m: int, n: int, product: Product, gpu: Gpu) -> HopperPlan | None:
    both_mx = product.a.power_of_two and product.b.power_of_two
    rebases = both_mx and product.accumulate != "exact"
    element = _hopper_element(product, gpu, rebases=rebases)
    if element is None:
        return None
    promotes = _promotes(product, element, folds=True)
    narrow = walk == "dense" and _is_rowwise_bytes(product, gpu) and _suits(m, (128, 64))
    tile_m, tile_n = _best_tile(m, n, [(128, 64)] * narrow + _large_tiles(product), gpu)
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
    if gpu.family == "hopper" and _is_rowwise_bytes(product, gpu):
        return plan._replace(stages=6)  # Two programs fit a multiprocessor.
    return plan._replace(tile_k=4 * step if step == 32 and m <= 16 else 2 * step)
