"""Codes and their scales in the shape of one tensor: reading, cutting and writing them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lineal import ops
from lineal.core import pieces, reference, updates
from lineal.core.blocks import same_pattern, sparse_operand
from lineal.core.formats import SCALINGS, Scaling
from lineal.core.operand import Operand, empty_matrix, empty_operand, scale_of
from lineal.core.pattern import Pattern
from lineal.nn.callers import is_called_by, merging_layer
from lineal.nn.computed import Computed, View

Kind = TypeVar("Kind", bound="Codes")
_Ranges = tuple[tuple[int, int, int], ...]
_Place = tuple["Codes", _Ranges]
"""For a range, the tensor that it was cut from and the arguments of each `narrow`."""

ROUNDED_AWAY = (
    "{} would change a frozen weight by amounts that its format rounds away; call "
    "lineal.unfreeze(model) first, or give it whole new values with copy_"
)
NO_SPARSE_MERGE = (
    "an adapter's update is dense, so it cannot be merged into a block-sparse layer; keep the "
    "adapter unmerged"
)
AWAITED = "_awaited"
"""On the codes of kept blocks: frozen blocks of another pattern, until that pattern follows."""
aten = torch.ops.aten
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_, aten._foreach_copy_)
"""They bring new values, as a collective does. Any other write must lose nothing by rounding."""


class Codes(Computed):
    """Has the shape and dtype of the weight that it was.

    With three dimensions and no pattern, its matrices lie one below another in one operand. They
    are a stack of experts, or a rank's shard of kept blocks.
    """

    _data: Tensor
    _scale: Tensor
    _index: Tensor | None
    _scaling: Scaling
    _geometry: tuple[tuple[int, int], tuple[int, int]] | None
    _transposed: bool
    """Each matrix is [K, N], as in transformers' Conv1D."""
    _gathered_scaling: Scaling | None = None
    """For a shard of FSDP2, that of the weight that it came from. A stack's never changes."""
    _place: _Place | None = None
    _borrows_scales = False
    _remembered: tuple[Tensor, Tensor] | None = None

    @classmethod
    def wrap(
        cls: type[Kind], operand: Operand, shape: Any, dtype: torch.dtype, transposed: bool
    ) -> Kind:
        data, _, scaling, pattern = operand
        weight = cls._shell(dtype, data.device, shape)
        weight._data, weight._scale, weight._scaling = data, scale_of(operand), scaling
        weight._index = None if pattern is None else pattern.index
        weight._geometry = None if pattern is None else (pattern.shape, pattern.block)
        weight._transposed = transposed
        return weight

    @property
    def operand(self) -> Operand:
        index, geometry = self._index, self._geometry
        pattern = None if index is None or geometry is None else Pattern(index, *geometry)
        return Operand(self._data, self._scale, self._scaling, pattern)

    @property
    def spans_ranks(self) -> bool:
        """Whether this is a shard whose scales, once it is gathered, cover other shards too."""
        is_alike = self._scaling == self._gathered_scaling and not self._transposed
        return self._gathered_scaling is not None and not (is_alike and self.dim() == 2)

    @property
    def is_stack(self) -> bool:
        return self.dim() == 3 and self._index is None and self._gathered_scaling is None

    @property
    def columns(self) -> int:
        """Those of each upright matrix or block. Its codes may be padded beyond them."""
        return self.upright(self.shape)[-1]

    def axis_of(self, dim: int) -> int:
        """The operand's axis for a dimension. Of three dimensions, only the first has one."""
        return 0 if self.dim() == 3 else dim ^ self._transposed

    def upright(self, shape: Sequence[int]) -> tuple[int, ...]:
        """A shape like this tensor's with each matrix as [N, K], or back."""
        return (*shape[:-2], shape[-1], shape[-2]) if self._transposed else tuple(shape)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        values = _values_of(self.operand, dtype or self.dtype, self.columns)
        values = values.view(self.upright(self.shape))
        return values.mT.contiguous() if self._transposed else values

    _read = dequantize

    def _alias(self) -> Tensor:
        alias = self.like(self.operand)
        alias._place, alias._borrows_scales = self._place or (self, ()), self._borrows_scales
        return alias

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """DTensor scatters the result, by a collective that reads memory without an operator."""
        values = self.clone() if is_called_by("torch.distributed.tensor") else self
        return Tensor.contiguous(values, *args, **kwargs)

    def like(
        self: Kind, operand: Operand, dtype: torch.dtype | None = None, columns: int | None = None
    ) -> Kind:
        """Other codes in this tensor's form, and with its columns unless others are given."""
        shape = (*operand.data.shape[:-1], self.columns if columns is None else columns)
        if len(shape) < self.dim():
            height = self.upright(self.shape)[1]
            shape = (shape[0] // height, height, shape[1])
        weight = self.wrap(operand, self.upright(shape), dtype or self.dtype, self._transposed)
        weight._gathered_scaling = self._gathered_scaling
        return weight

    def copied(self: Kind, device: Any = None, dtype: torch.dtype | None = None) -> Kind:
        return self.like(owned(self.operand, device), dtype)

    def cut(self: Kind, dim: int, start: int, stop: int) -> Kind:
        """A range of the tensor, with the same values. It must not cut a run of its scaling."""
        operand, axis, height = self.operand, self.axis_of(dim), 1
        if self.dim() == 3:
            operand, height = pieces.stacked(operand), self.upright(self.shape)[1]
        first, last = (operand.scaling.width(x) if axis else x * height for x in (start, stop))
        span = axis, first, last
        piece = self.like(pieces.cut(operand, *span), columns=stop - start if axis else None)
        owns = self._index is None and pieces.owns_scales(operand, *span)
        piece._place = _narrowed(self._place or (self, ()), dim - self.dim(), start, stop)
        piece._borrows_scales = self._borrows_scales or not owns
        return piece

    def range(self, dim: int, start: int, stop: int) -> Tensor:
        """Any range of the tensor, which `copy_` writes through."""
        if self.axis_of(dim) and self._scaling.cuts_run(start, stop, self.columns):
            return _Strip(_narrowed(self._place or (self, ()), dim - self.dim(), start, stop))
        return self.cut(dim, start, stop)

    def matrix(self: Kind, index: int) -> Kind:
        """One matrix of a stack, on the same memory."""
        one = self.cut(0, index, index + 1)
        matrix = self.wrap(one.operand, self.shape[1:], self.dtype, self._transposed)
        matrix._place, matrix._borrows_scales = one._place, one._borrows_scales
        return matrix

    def take_codes(self, source: "Codes") -> bool:
        """Copy codes as they are, as far as the scales allow. False if only the values can pass."""
        ours, theirs = self.operand, source.operand
        forms = [(x.shape, x._transposed, x._scaling.rule, x._data.dtype) for x in (self, source)]
        if forms[0] != forms[1] or self._borrows_scales or self.numel() == 0:
            return False
        if ours.pattern is None:
            theirs = pieces.stacked(theirs)
        elif theirs.pattern is None or not same_pattern(ours.pattern, theirs.pattern):
            return False
        if theirs.scaling != ours.scaling:
            theirs = sparse_operand(pieces.join([theirs], 0, ours.scaling), theirs.pattern)
        self._set_codes(theirs.data, scale_of(theirs))
        return True

    def _write(self, values: Tensor, func: Any = aten.copy_.default) -> None:
        """Quantize `values` in place. Unchanged ones keep their codes, whoever chose the scales."""
        if self.is_meta or self.numel() == 0:
            return
        values, operand = values.detach().to(self.device), self.operand
        if self._borrows_scales:
            return self.write_range(values, func)
        matrix = (values.mT if self._transposed else values).reshape(
            *operand.data.shape[:-1], self.columns
        )
        is_divided = self.is_stack and operand.scaling.has_divisor  # Each matrix has its own.
        new = _quantized_like(
            operand, matrix.unflatten(0, (len(self), -1)) if is_divided else matrix
        )
        if (adapter := merging_layer()) is not None:
            # Scales that no longer differ by powers of two would round again in each gather.
            new = updates.updated(operand, matrix.float(), operand if self.spans_ranks else new)
            adapter.unmerge = refuse_unmerge
            return self._set_codes(new.data, scale_of(new))
        is_same = (_values_of(operand, matrix.dtype, self.columns) == matrix).all()
        is_new = func.overloadpacket in _OVERWRITES or func.namespace == "c10d"
        if not (
            is_new or is_same or torch.equal(_values_of(new, matrix.dtype, self.columns), matrix)
        ):
            raise RuntimeError(ROUNDED_AWAY.format(func))
        data, scale = (
            torch.where(is_same, as_bytes(old), as_bytes(fresh)).view(old.dtype)
            for old, fresh in ((self._data, new.data), (self._scale, scale_of(new)))
        )
        return self._set_codes(data, scale)

    def write_range(self, values: Tensor, func: Any = aten.copy_.default) -> None:
        _write_range(self._place or (self, ()), values, func)

    def unrounded(self) -> Tensor:
        values = self.dequantize()
        if self._remembered is None:
            return values
        exact, rounded = self._remembered
        return torch.where(values == rounded, exact, values)

    def _set_codes(self, data: Tensor, scale: Tensor) -> None:
        vars(self._data).pop(AWAITED, None)
        self._data.copy_(data)
        self._scale.copy_(scale)
        # Down here a write counts no version, by which autograd notices it.
        ops.mark_written(self._data, self._scale)


class _Strip(View):
    """A range that ends inside a run, and so has no codes of its own."""

    _place: _Place

    @staticmethod
    def __new__(cls, place: _Place) -> Any:
        whole, take = place[0], partial(_part, place[1])
        strip = super().__new__(
            cls, whole, take(torch.empty(whole.shape, dtype=whole.dtype, device="meta")), take
        )
        strip._place = place
        return strip

    def _alias(self) -> Tensor:
        return _Strip(self._place)

    def _write(self, values: Tensor, func: Any) -> None:
        _write_range(self._place, values, func)

    @staticmethod
    def _shortcut(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is not aten.slice.Tensor or len(args) != 4:  # A fifth is a step.
            return NotImplemented
        strip, dim = args[0], args[1] % args[0].dim()
        start, stop, _ = slice(*args[2:]).indices(strip.shape[dim])
        return _Strip(_narrowed(strip._place, dim - strip.dim(), start, max(start, stop)))


def _narrowed(place: _Place, dim: int, start: int, stop: int) -> _Place:
    return place[0], (*place[1], (dim, start, stop - start))


def _part(ranges: _Ranges, values: Tensor) -> Tensor:
    for where in ranges:
        values = values.narrow(*where)
    return values


def _write_range(place: _Place, values: Tensor, func: Any) -> None:
    """A checkpoint arrives in ranges that share scales. The tensor of the `state_dict` remembers
    them unrounded, so that each value is rounded once."""
    whole, exact = place[0], place[0].unrounded()
    _part(place[1], exact).copy_(values)
    whole._write(exact, func)
    rounded = whole.dequantize()
    is_needed = whole.spans_ranks or not torch.equal(exact, rounded)
    if not isinstance(whole, nn.Parameter):
        whole._remembered = (exact, rounded) if is_needed else None


def refuse_unmerge() -> None:
    """It replaces peft's method, which forgets an adapter before it writes. Pickles name it."""
    raise RuntimeError(
        "merging requantized a frozen weight, which cannot be undone; load the base model again"
    )


def _values_of(operand: Operand, dtype: torch.dtype, columns: int) -> Tensor:
    """A range can have a scale for each column, which no format has and no kernel reads."""
    if operand.scaling.name in SCALINGS:
        return ops.dequantize(operand, dtype, columns)
    values = operand.data.new_empty(operand.shape, dtype=dtype)
    reference.dequantize(operand, values)
    return values


def _quantized_like(operand: Operand, matrix: Tensor) -> Operand:
    if operand.scaling.name in SCALINGS:
        return ops.quantize_one(matrix, operand.scaling, pattern=operand.pattern)
    new = empty_operand(*operand.shape, operand.scaling, matrix.device)
    reference.quantize(matrix, new, None, None)
    return new


def owned(operand: Operand, device: Any = None) -> Operand:
    """A copy with aligned rows. It is never an inference tensor, since backward saves it."""
    data, scale, scaling, pattern = operand
    device = data.device if device is None else torch.device(device)
    with torch.inference_mode(False):
        if pattern is None:
            room = empty_matrix(data.shape[0], data.shape[1], data.dtype, device)
        else:
            room = torch.empty(data.shape, dtype=data.dtype, device=device)
            pattern = own_pattern(device, pattern)
        scale = scale_of(operand).to(device, copy=True, memory_format=torch.contiguous_format)
        return Operand(room.copy_(data), scale, scaling, pattern)


def own_pattern(device: torch.device, pattern: Pattern) -> Pattern:
    """A copy. Kernels trust its index, so the host stands in for the meta device."""
    place = "cpu" if device.type == "meta" and not pattern.index.is_meta else device
    return pattern._replace(index=pattern.index.to(place, copy=True))


def as_bytes(part: Tensor) -> Tensor:
    """Not every operator takes 8-bit floats."""
    return part.view(torch.uint8) if part.itemsize == 1 else part
