"""A frozen weight under FSDP2: each rank holds codes with scales of their own, and sends both."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lineal.core import pieces
from lineal.core.formats import WHOLE
from lineal.core.operand import Operand, scale_of
from lineal.nn.callers import FSDP, is_called_by
from lineal.nn.codes import Codes


class _Whole(NamedTuple):
    """The tensor of which the ranks hold shards, and the layer that holds it."""

    shape: torch.Size
    ranks: int
    layer: Any

    @property
    def share(self) -> tuple[int, ...]:
        """The shape of the first rank's shard, to which the others are padded."""
        return -(-self.shape[0] // self.ranks), *self.shape[1:]


class Shardable(Codes):
    """FSDP2 makes a shard as `new_zeros(padded).narrow(...).copy_(chunk)`, and then gathers it."""

    def new_zeros(self, size: Any, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        if not is_called_by(FSDP, depth=2):  # A packed weight passes the call on.
            return super().new_zeros(size, *args, **kwargs)
        if size[1:] != self.shape[1:]:
            raise ValueError(
                "a frozen weight is sharded along its first dimension; return Shard(0) or None "
                "for it from shard_placement_fn"
            )
        scaling, axis = pieces.stacked(self.operand).scaling, self.axis_of(0)
        matrix, side = self._matrix_shape(size), pieces.extent(scaling, axis)
        is_ragged = any(x % scaling.run for x in (matrix[1], self.columns))
        # A shard that is narrower than its padded memory could not share a divisor with it.
        is_ragged |= scaling.has_divisor and self.columns % max(matrix[1], 1) > 0
        if matrix[1] != self.columns and is_ragged:
            raise ValueError(
                f"each rank would get {matrix[1]} of a frozen weight's {self.columns} input "
                f"features, but each {scaling.run} are {scaling.bond}; use a mesh of "
                "another size, or pass this weight in ignored_params"
            )
        # No scale spans two ranks, so that each can write its own.
        if (axis == 0) if side == WHOLE else matrix[axis] % side:
            scaling = pieces.refined(scaling, axis)
        codes = self._codes_shape(size)
        data = torch.zeros(codes, dtype=torch.uint8, device=self.device).view(scaling.dtype)
        scale = torch.ones(scaling.scale_shape(*matrix), device=self.device)
        shard = self.like(Operand(data, scale.to(scaling.scale_dtype), scaling), columns=matrix[1])
        if not self.is_stack:
            shard._gathered_scaling = self._gathered_scaling or self._scaling
        return shard

    def narrow(self, dim: int, start: Any, length: Any) -> Tensor:
        part: Any = super().narrow(dim, start, length)
        if is_called_by(FSDP):  # The rest is padding.
            part._place, part._borrows_scales = None, False
        return part

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor, ...], _Whole]:
        whole, data = _Whole(shape, mesh.size(), module), self._data.view(torch.uint8)
        data = (data.T if self.axis_of(0) else data).flatten()
        scale = self._scale.contiguous().view(torch.uint8)
        if whole.ranks == 1:  # FSDP2 then passes on only the first tensor.
            return (data,), whole
        if shape[0] % whole.ranks == 0:
            return (data, scale.flatten()), whole
        # With uneven shards it takes only tensors of the padded shape.
        (down, across), size = self._scale_bytes(whole), math.prod(whole.share)
        data = F.pad(data, (0, math.prod(self._codes_shape(whole.share)) - len(data)))
        scale = F.pad(scale, (0, across - scale.shape[1], 0, down - len(scale))).flatten()
        parts = (F.pad(x, (0, size - len(x))) for x in (*data.split(size), *scale.split(size)))
        return tuple(part.view(whole.share) for part in parts), whole

    def fsdp_post_all_gather(
        self, parts: Any, whole: _Whole, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        operand = self._joined(whole, *parts)
        # The data is often FSDP2's own memory, which it frees and fills by itself.
        is_theirs = operand.data.untyped_storage() is parts[0].untyped_storage()
        ours = [scale_of(operand), operand.data][: 2 - is_theirs]
        if out is None:
            return self.wrap(operand, whole.shape, dtype, self._transposed), ours
        held = getattr(out, "_local_tensor", out)
        for old, new in zip((held._scale, held._data), ours, strict=False):
            old.data.copy_(new)  # Backward has saved these, and must see no new version.
        return None

    def _joined(self, whole: _Whole, *parts: Tensor) -> Operand:
        """It has the scaling that it had before it was sharded, and so computes as it did."""
        scaling, target = self._scaling, self._gathered_scaling or self._scaling
        down, across = self._scale_bytes(whole)
        size = math.prod(self._codes_shape(whole.share))
        # Padded codes of uneven shards take several parts.
        count = -(-size * whole.ranks // max(parts[0].numel(), 1))
        data = _side_by_side(parts[:count], whole.ranks, size)
        scales = parts[count:] or (self._scale.contiguous().view(torch.uint8),)
        scale = _side_by_side(scales, whole.ranks, down * across).clone()  # FSDP2 frees it.
        scale = scale.reshape(-1).view(scaling.scale_dtype).view(whole.ranks, down, -1)
        rows, columns = self._codes_shape(whole.shape)
        data = data.view(scaling.dtype).view(whole.ranks, -1, rows if self.axis_of(0) else columns)
        if self.axis_of(0):
            lengths = map(len, torch.empty(columns, device="meta").split(data.shape[1]))
            shards = [Operand(x.T, s, scaling) for x, s in zip(data, scale, strict=True)]
            shards = [pieces.cut(x, 1, 0, n) for x, n in zip(shards, lengths, strict=False)]
            return pieces.join(shards, 1, target)
        padded = Operand(data.flatten(0, 1), scale.flatten(0, 1), scaling)
        operand = pieces.cut(padded, 0, 0, rows)
        if self.dim() == 3 and not self.is_stack:
            return pieces.unstacked(operand, whole.layer._pattern.to(data.device), target)
        return operand if scaling == target else pieces.join([operand], 0, target)

    def _matrix_shape(self, shape: Any) -> tuple[int, int]:
        *rows, columns = self.upright(shape)
        return math.prod(rows), columns

    def _codes_shape(self, shape: Any) -> tuple[int, int]:
        rows, columns = self._matrix_shape(shape)
        return rows, self._scaling.width(columns)

    def _scale_bytes(self, whole: _Whole) -> tuple[int, int]:
        down, across = self._scaling.scale_shape(*self._matrix_shape(whole.share))
        return down, across * self._scale.itemsize


def _side_by_side(parts: tuple[Tensor, ...], ranks: int, size: int) -> Tensor:
    """The first `size` bytes that each rank sent in these parts. A single part is not copied."""
    rows = [part.view(ranks, -1) for part in parts]
    return (rows[0] if len(rows) == 1 else torch.cat(rows, 1))[:, :size]
