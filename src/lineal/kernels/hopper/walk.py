"""Which tiles a program computes, in which order, and over which part of K."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.kernels.elements import tile_position


class Tile(NamedTuple):
    row: Any
    """The first row of a."""
    column: Any
    """The first row of b, as a dense matrix."""
    out_row: Any
    out_column: Any
    entry: Any
    """The pattern's first entry for this tile."""
    steps: Any


@gluon.jit
def _place(wave):
    """Programs take turns in alternating directions, which evens out tiles sorted by length."""
    return gl.where(wave % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))


@gluon.jit
def tile_count(problem):
    waves = problem.tiles // gl.num_programs(0)
    return waves + (_place(waves) < problem.tiles % gl.num_programs(0)).to(gl.int32)


@gluon.jit
def tile_of(wave, problem, C: gl.constexpr):
    index = wave * gl.num_programs(0) + _place(wave)
    entry, steps = 0, gl.cdiv(problem.k, C.depth)
    if C.walk == "sampled":
        entry = gl.load(problem.pattern.walk + index)
        row = gl.load(problem.pattern.rows + entry) * C.tile_m
        column = gl.load(problem.pattern.columns + entry) * C.tile_n
        out_row = gl.load(problem.pattern.slots + entry) * C.tile_m
        tile = Tile(row, column, out_row, gl.to_tensor(0), entry, steps)
    else:
        tiles_down = gl.cdiv(problem.m, C.tile_m)
        down, across = tile_position(index, tiles_down, gl.cdiv(problem.n, C.tile_n), problem.group)
        if C.walk == "signals":
            first = gl.cdiv(problem.signals.pivot * problem.signals.chunk_rows, C.tile_m)
            down = (down + first) % tiles_down
        if C.walk == "sparse":
            across = gl.load(problem.pattern.order + across)
            entry = gl.load(problem.pattern.starts + across)
            steps = (gl.load(problem.pattern.starts + across + 1) - entry) * (C.block_k // C.depth)
        # The copy engine is slow to fill rows past the edge with zeros. So the last tile moves up,
        # and writes some rows a second time, with the same bits.
        row = gl.minimum(down * C.tile_m, gl.maximum(problem.m - C.tile_m, 0))
        column = across * C.tile_n
        tile = Tile(row, column, row, column, entry, steps)
    return tile


@gluon.jit
def step_of(step, tile, problem, C: gl.constexpr):
    """A step's position along K, and the coordinates of b's piece as b is stored."""
    if C.walk == "sparse":
        STEPS: gl.constexpr = C.block_k // C.depth
        entry, within = tile.entry + step // STEPS, step % STEPS * C.depth
        depth = gl.load(problem.pattern.columns + entry) * C.block_k + within
        slot = gl.load(problem.pattern.slots + entry)
        if C.b_transposed:
            b_at = (slot * C.block_k + within, gl.to_tensor(0))
        else:
            b_at = (slot * C.tile_n, within)
    else:
        depth = step * C.depth
        b_at = (depth, tile.column) if C.b_transposed else (tile.column, depth)
    return depth, b_at
