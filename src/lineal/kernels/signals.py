"""Bounded waits for the signals that announce chunks of rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.kernels.launch import Kernel, Options

_LONGEST_WAIT_SECONDS = 1e9


class Arrivals(NamedTuple):
    """Chunk i of the rows may be read once flags[i] is not 0."""

    flags: Any
    chunk_rows: Any
    pivot: Any
    seconds: Any
    expired: Any
    """One int32 of pinned host memory, which is set if a wait runs out."""


NO_ARRIVALS = Arrivals(None, 0, 0, 0.0, None)


def arrivals(signals: Tensor, rows: int, pivot: int, timeout: float, expired: Tensor) -> Arrivals:
    seconds = min(float(timeout), _LONGEST_WAIT_SECONDS)
    return Arrivals(signals, -(-rows // len(signals)), pivot, seconds, expired)


def wait_for_all(signals: Arrivals, out: Tensor) -> Tensor:
    """Hold the stream until all rows of `out` are announced. Returns 1 for each, or NaN."""
    health = torch.empty((out.shape[0], 1), dtype=torch.float32, device=out.device)
    _WAIT(out.get_device(), 1, Options(4), *signals, health, out.shape[0])
    return health


@gluon.jit
def deadline_after(seconds):
    now = gl.inline_asm_elementwise(
        "mov.u64 $0, %globaltimer;", "=l", [], gl.int64, is_pure=False, pack=1
    )
    return now + (seconds * 1e9).to(gl.int64)


@gluon.jit
def wait_for_flags(pointers, deadline):
    """Each thread spins on its flag until the deadline, and returns whether it was set."""
    flag = gl.inline_asm_elementwise(
        """{
        .reg .pred p;
        .reg .u64 now;
        POLL:
        ld.acquire.sys.global.u32 $0, [$1];
        setp.ne.u32 p, $0, 0;
        @p bra DONE;
        nanosleep.u32 200;
        mov.u64 now, %globaltimer;
        setp.lt.u64 p, now, $2;
        @p bra POLL;
        DONE:
        }""",
        "=&r,l,l",
        [pointers.to(gl.int64), deadline],
        gl.int32,
        is_pure=False,
        pack=1,
    )
    return flag != 0


@gluon.jit(do_not_specialize=["chunk_rows", "pivot", "rows"])
def _wait_kernel(flags, chunk_rows, pivot, seconds, expired, health, rows):
    deadline = deadline_after(seconds)
    for first in range(0, rows, 128):
        row = first + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        arrived = wait_for_flags(flags + gl.minimum(row, rows - 1) // chunk_rows, deadline)
        gl.store(health + row, gl.where(arrived, 1.0, float("nan")), row < rows)
        gl.store(expired + row * 0, 1, ~arrived)


_WAIT = Kernel(_wait_kernel)
