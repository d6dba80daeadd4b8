"""The tokens in 16 bits, with their columns dealt out as a matrix load deals a weight's bytes.

That load gives each of four threads four neighbouring bytes. The 16-bit instruction takes those for
two pairs that lie eight apart, and any order gives the sum if both operands have it.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.core.operand import Operand, padded_length, plain
from lineal.kernels.elements import decode, follow_previous_kernel, scale_value
from lineal.kernels.launch import Kernel, Options

_RUNS = 256
"""Of 16 columns, for each program."""


def dealt(a: Operand, dtype: torch.dtype, gate: Tensor | None = None) -> Operand:
    """For aligned rows. Power-of-two scales fold in. Nothing is written if `gate` holds 0."""
    data, scale, scaling, _ = a
    (rows, columns), folded = data.shape, scale if scaling.power_of_two else None
    out = data.new_empty((rows, padded_length(columns)), dtype=dtype)
    _DEAL(
        *(out.get_device(), -(-out.numel() // (16 * _RUNS)), Options(4, launch_pdl=True)),
        *(data, data.stride(0), folded, *((0, 0) if folded is None else folded.stride())),
        *(out, rows, columns, gate, _RUNS),
    )
    return a._replace(data=out) if folded is None else plain(out)


@gluon.jit(do_not_specialize=["rows", "scale_stride", "scale_step"])
def _deal_kernel(
    data, pitch, scales, scale_stride, scale_step, out, rows, columns, gate, RUNS: gl.constexpr
):
    follow_previous_kernel(True)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [32, 1], [4, 1], [1, 0])
    if gate is not None:
        rows *= gl.load(gate)
    across = gl.cdiv(columns, 16)
    first = gl.program_id(0).to(gl.int64) * RUNS
    run = gl.arange(0, RUNS, gl.SliceLayout(1, LAYOUT))[:, None] + (first % across).to(gl.int32)
    row, start = first // across + run // across, run % across * 16
    within = gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :]
    x = gl.load(data + row * pitch + start + within, (row < rows) & (start + within < columns), 0)
    if x.dtype == gl.uint8:
        x = decode(x, True).to(gl.float32)
    if scales is not None:
        block = (start // 32).to(gl.int64)
        x *= scale_value(gl.load(scales + row * scale_stride + block * scale_step, row < rows))
    x = x.reshape((RUNS, 4, 2, 2)).permute((0, 2, 1, 3)).reshape((RUNS, 16))
    x = gl.convert_layout(x.to(out.dtype.element_ty), LAYOUT, assert_trivial=True)
    gl.store(out + row * across * 16 + start + within, x, row < rows)


_DEAL = Kernel(_deal_kernel)
