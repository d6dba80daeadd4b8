"""Activations as they travel: each row's elements and then its scales, in one matrix of bytes."""

from typing import NamedTuple

import torch
from torch import Tensor

from lineal import ops
from lineal.core.formats import SCALINGS, UNSCALED, WHOLE, Scaling
from lineal.core.operand import ROW_ALIGNMENT, Operand, copy_operand, padded_length, plain

CACHE_LINE = 128
LONG_ROW = 32 * CACHE_LINE
"""Bytes. Rows this long start on cache lines, which then costs them at most 1/32."""


def as_received(scaling: Scaling) -> Scaling:
    """A scale for a whole tensor is repeated on each row, so every shard keeps its own."""
    return SCALINGS["row"] if scaling != UNSCALED and scaling.rows == WHOLE else scaling


class Layout(NamedTuple):
    """Rows of `columns` values, quantized by `scaling` or else held as `dtype`."""

    columns: int
    scaling: Scaling
    dtype: torch.dtype

    @property
    def pitch(self) -> int:
        """The bytes of a row."""
        used = self._scale_bytes().stop
        step = CACHE_LINE if used >= LONG_ROW else ROW_ALIGNMENT
        return max(-(-used // step), 1) * step

    def empty(self, rows: int, device: torch.device) -> Tensor:
        return torch.empty((rows, self.pitch), dtype=torch.uint8, device=device)

    def operand(self, message: Tensor) -> Operand:
        """Views of a message, which read none of it."""
        if self.scaling == UNSCALED:
            return plain(message.view(self.dtype)[:, : self.columns])
        span, size = self._scale_bytes(), self.scaling.scale_dtype.itemsize
        scale = message.view(self.scaling.scale_dtype)[:, span.start // size : span.stop // size]
        data = message.view(self.scaling.dtype)[:, : self.scaling.width(self.columns)]
        return Operand(data, scale, as_received(self.scaling))

    def write(self, message: Tensor, matrix: Tensor) -> None:
        copy_operand(self.operand(message), ops.quantize_one(matrix, self.scaling))
        if message.is_cpu:
            # With AMX, torch's bf16 matmul multiplies what follows a row by zero.
            message[:, self._scale_bytes().stop :] = 0

    def _scale_bytes(self) -> range:
        if self.scaling == UNSCALED:
            end = self.columns * self.dtype.itemsize
            return range(end, end)
        start = padded_length(self.scaling.width(self.columns))
        count = self.scaling.scale_shape(1, self.columns)[1]
        return range(start, start + count * self.scaling.scale_dtype.itemsize)
