"""A frozen weight under FSDP2: each rank holds codes with scales of their own, and sends both."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lineal.core import pieces
from lineal.core.blocks import dense_operand, sparse_operand, to_matrix
from lineal.core.formats import E4M3, WHOLE
from lineal.core.operand import Operand, scale_of
from lineal.core.recipe import weight_scaling
from lineal.core.reference import recode, scale_per_element


def room(operand: Operand, shape: torch.Size, transposed: bool) -> Operand:
    """Zeros for a shard of this shape. No scale spans two ranks, so each can write its own."""
    scaling, device, axis = pieces.stacked(operand).scaling, operand.data.device, int(transposed)
    size = (shape[1], shape[0]) if transposed else (math.prod(shape[:-1]), shape[-1])
    side = pieces.extent(scaling, axis)
    if not transposed if side == WHOLE else size[axis] % side:
        scaling = pieces.refined(scaling, axis)
    data = torch.zeros(size, dtype=torch.uint8, device=device).view(E4M3)
    scale = torch.ones(scaling.scale_shape(*size), device=device).to(scaling.scale_dtype)
    return Operand(data, scale, scaling)


class Whole(NamedTuple):
    """The tensor of which the ranks hold shards, and the layer that holds it."""

    shape: torch.Size
    ranks: int
    transposed: bool
    layer: Any

    @property
    def share(self) -> tuple[int, ...]:
        return -(-self.shape[0] // self.ranks), *self.shape[1:]

    def outgoing(self, shard: Operand) -> tuple[Tensor, Tensor]:
        """The codes and the scales as bytes, padded to the first rank's length."""
        data, scale = shard.data.view(torch.uint8), scale_of(shard).contiguous().view(torch.uint8)
        data, scale = (data.T if self.transposed else data).flatten(), scale
        size = math.prod(self.share)
        if self.shape[0] % self.ranks == 0:
            return data, scale.flatten()
        # With uneven shards FSDP2 takes only tensors of the shard's shape.
        down, across = self._scale_shape(shard)
        width = across * shard.scaling.scale_dtype.itemsize
        scale = F.pad(scale, (0, width - scale.shape[1], 0, down - len(scale))).flatten()
        data, scale = (F.pad(x, (0, size - len(x))).view(self.share) for x in (data, scale))
        return data, scale

    def gathered(self, shard: Operand, data: Tensor, scale: Tensor) -> tuple[Operand, list[Tensor]]:
        """The whole weight. Then its scale and its data, unless they are FSDP2's own memory."""
        scaling, (down, across) = shard.scaling, self._scale_shape(shard)
        length = down * across * scaling.scale_dtype.itemsize
        scales = scale.view(self.ranks, -1)[:, :length].clone(memory_format=torch.contiguous_format)
        scales = scales.view(scaling.scale_dtype).view(self.ranks, down, across)
        data, pattern = data.view(E4M3).view(self.ranks, -1, self.shape[-1]), self.layer._pattern
        target = weight_scaling(self.layer.recipe)
        if self.transposed:
            parts = [Operand(x.T, s, scaling) for x, s in zip(data, scales, strict=True)]
            lengths = [max(self.shape[0] - rank * self.share[0], 0) for rank in range(self.ranks)]
            parts = [
                pieces.cut(p, 1, 0, min(n, self.share[0]))
                for p, n in zip(parts, lengths, strict=True)
                if n
            ]
            return _fresh(pieces.join(parts, 1, target))
        padded = Operand(data.flatten(0, 1), scales.flatten(0, 1), scaling)
        whole = pieces.cut(padded, 0, 0, math.prod(self.shape[:-1]))
        if len(self.shape) == 2:
            whole = whole._replace(scale=scale_of(whole).clone())
            return whole, [scale_of(whole)]
        pattern = pattern._replace(index=pattern.index.to(data.device))
        codes = dense_operand(
            Operand(whole.data.view(self.shape).view(torch.uint8), None, target, pattern)
        )
        spread = scale_per_element(whole).expand(whole.shape).reshape(self.shape)
        dense = recode(codes.data.view(E4M3), to_matrix(spread, pattern), target)
        return _fresh(sparse_operand(dense, pattern))

    def _scale_shape(self, shard: Operand) -> tuple[int, int]:
        size = (math.prod(self.share[:-1]), self.share[-1])
        return shard.scaling.scale_shape(*(size[::-1] if self.transposed else size))


def _fresh(operand: Operand) -> tuple[Operand, list[Tensor]]:
    return operand, [scale_of(operand), operand.data]
