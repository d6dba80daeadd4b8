"""`StoredWeight`: FP8 codes and their scales, which the rest of PyTorch sees as one tensor."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lineal import ops
from lineal.core import pieces
from lineal.core.blocks import mask_of, pattern_on, same_pattern, sparse_operand
from lineal.core.formats import E4M3, FLOAT_DTYPES, Scaling, require_float_dtype
from lineal.core.operand import Operand, empty_matrix, scale_of
from lineal.core.pattern import Pattern
from lineal.core.versions import PICKLE_VERSION, require_known_version
from lineal.nn import gathering
from lineal.nn.read_only import Computed, as_leaf, is_same_view, lazy_view, written_by

aten = torch.ops.aten
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_, aten._foreach_copy_)
"""They bring new values, which are quantized. Any other write must lose nothing by that."""
_ROUNDED_AWAY = (
    "{} would change a frozen weight by amounts that FP8 rounds away; call lineal.unfreeze(model) "
    "first, or give it whole new values with copy_. To merge LoRA adapters, call "
    "lineal.integrations.peft.adapt(model) first"
)


class StoredWeight(Computed):
    """Has the shape and dtype of the weight that it was. It is dequantized when it is read, and
    quantizes in `copy_`. Moving it and cutting it keep its codes.

    Without a pattern, kept blocks are one matrix of all their rows: that is a rank's shard.
    """

    _data: Tensor
    _scale: Tensor
    _index: Tensor | None
    _scaling: Scaling
    _geometry: tuple[tuple[int, int], tuple[int, int]] | None
    _transposed: bool
    """The tensor is [K, N], as in transformers' Conv1D."""
    _borrows_scales = False
    _is_shard = False

    @staticmethod
    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """Libraries make a Parameter by calling the class of the one that they replace."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @property
    def operand(self) -> Operand:
        index, geometry = self._index, self._geometry
        pattern = None if index is None or geometry is None else Pattern(index, *geometry)
        return Operand(self._data, self._scale, self._scaling, pattern)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        values = ops.dequantize(self.operand, dtype or self.dtype)
        return values.T.contiguous() if self._transposed else values.view(self.shape)

    def like(self, operand: Operand, dtype: torch.dtype | None = None) -> "StoredWeight":
        """Other codes in this tensor's form."""
        block = self.shape[1:] if self.dim() == 3 else None
        weight = stored(operand, dtype or self.dtype, self._transposed, block)
        weight._is_shard = self._is_shard
        return weight

    def cut(self, dim: int, start: int, stop: int) -> "StoredWeight":
        """A range of the tensor, with the same values."""
        operand, axis = self.operand, dim ^ self._transposed
        if self.dim() == 3:
            operand, start, stop = (
                pieces.stacked(operand),
                *(n * self.shape[1] for n in (start, stop)),
            )
        piece = self.like(pieces.cut(operand, axis, start, stop))
        owns = self._index is None and pieces.owns_scales(operand, axis, start, stop)
        # All that lies behind the start of a shard is padding.
        piece._borrows_scales = self._borrows_scales or not (owns or self._is_shard)
        return piece

    def copied(self, device: Any = None, dtype: torch.dtype | None = None) -> "StoredWeight":
        return self.like(owned(self.operand, device), dtype)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, StoredWeight):
            raise RuntimeError(_ROUNDED_AWAY.format("assigning to .data"))
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.__dict__.update({k: v for k, v in other.__dict__.items() if k != "_is_param"})

    def data_ptr(self) -> int:
        """safetensors gets the values. Others use this to find ties, and get an address that
        tells weights apart but that no kernel can read."""
        if _is_called_by("safetensors"):
            return self._snapshot().copy_(self.dequantize()).data_ptr()
        return self._data.data_ptr() and self._data.data_ptr() | 1 << 62

    def untyped_storage(self) -> Any:
        return Tensor.untyped_storage(self._snapshot() if _is_called_by("safetensors") else self)

    def _snapshot(self) -> Tensor:
        if "_room" not in self.__dict__:
            self._room = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return self._room

    def new_zeros(self, size: Any, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """FSDP2 makes the room for a shard with this. Anyone else wants plain zeros."""
        if not _is_called_by("torch.distributed.fsdp"):
            return super().new_zeros(size, *args, **kwargs)
        shard = self.like(gathering.room(self.operand, size, self._transposed))
        shard._is_shard = True
        return shard

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, stride: Any, module: nn.Module, policy: Any
    ) -> tuple[tuple[Tensor, Tensor], gathering.Whole]:
        whole = gathering.Whole(shape, mesh.size(), self._transposed, module)
        return whole.outgoing(self.operand), whole

    def fsdp_post_all_gather(
        self, parts: Any, whole: gathering.Whole, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        operand, fresh = whole.gathered(self.operand, *parts)
        if out is None:
            return stored(operand, dtype, self._transposed), fresh
        held = getattr(out, "_local_tensor", out)
        for ours, theirs in zip((held._scale, held._data), fresh, strict=False):
            ours.data.copy_(theirs)  # Backward has saved these, and must see no new version.
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return as_leaf(self.copied(), self.requires_grad, isinstance(self, nn.Parameter))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        data, scale, scaling, pattern = self.operand
        parts = [
            _bytes(part).clone(memory_format=torch.contiguous_format) for part in (data, scale)
        ]
        blocks = None if pattern is None else (mask_of(pattern), pattern.shape)
        form = tuple(scaling), blocks, tuple(self.shape), self.dtype, self._transposed
        flags = self.requires_grad, isinstance(self, nn.Parameter)
        return _rebuild, (PICKLE_VERSION, *parts, *form, *flags)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = ["_data", "_scale", "_index"][: 2 + (self._index is not None)]
        return names, (self._scaling, self._geometry, self.dtype, self._transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], form: Any, shape: Any, _: Any) -> Tensor:
        scaling, geometry, dtype, transposed = form
        pattern = None if geometry is None else Pattern(inner["_index"], *geometry)
        operand = Operand(inner["_data"], inner["_scale"], scaling, pattern)
        return _wrap(operand, shape, dtype, transposed)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Inference mode hands over composite operators, such as `to`.
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return func.decompose(*args, **kwargs)
        keep = _KEEP_CODES.get(func) if args and isinstance(args[0], cls) else None
        if keep is not None and (result := keep(*args, **kwargs)) is not None:
            return result
        if func.is_view and isinstance(args[0], cls):
            if is_same_view(func, args, kwargs):
                return _alias(args[0])
            return lazy_view(func, args, kwargs, args[0].dequantize)
        return _on_values(func, args, kwargs)


def stored(
    operand: Operand, dtype: torch.dtype, transposed: bool = False, block: Any = None
) -> StoredWeight:
    """`operand` as a tensor on the same memory. With a `block`, its rows are stacked blocks."""
    shape = tuple(operand.data.shape)
    if block is not None and operand.pattern is None:
        shape = (shape[0] // block[0], *block)
    return _wrap(operand, shape[::-1] if transposed else shape, dtype, transposed)


def owned(operand: Operand, device: Any = None) -> Operand:
    """A copy with aligned rows. It is never an inference tensor, since backward saves it."""
    data, scale, scaling, pattern = operand
    device = data.device if device is None else device
    with torch.inference_mode(False):
        if pattern is None:
            room = empty_matrix(data.shape[0], data.shape[1], E4M3, device)
        else:
            room = torch.empty(data.shape, dtype=E4M3, device=device)
            pattern = pattern._replace(index=pattern.index.to(device, copy=True))
        scale = scale_of(operand).to(device, copy=True, memory_format=torch.contiguous_format)
        return Operand(room.copy_(data), scale, scaling, pattern)


def frozen(operand: Operand, dtype: torch.dtype, transposed: bool = False) -> nn.Parameter:
    """The Parameter of a frozen layer, with memory of its own."""
    with torch.inference_mode(False):
        return nn.Parameter(stored(owned(operand), dtype, transposed), requires_grad=False)


def codes_in(tensor: Tensor | None) -> StoredWeight | None:
    """The stored weight that a tensor is, or that it holds as its shard or its kept blocks."""
    for inner in ("_local_tensor", "_blocks"):
        tensor = getattr(tensor, inner, tensor)
    return tensor if isinstance(tensor, StoredWeight) else None


class _Casts(threading.local):
    keep_codes = False


_casts = _Casts()


@contextmanager
def keeping_codes() -> Iterator[None]:
    """Inside, a cast and `empty_like` give stored weights, as a module's own conversions must."""
    before, _casts.keep_codes = _casts.keep_codes, True
    try:
        yield
    finally:
        _casts.keep_codes = before


def _wrap(operand: Operand, shape: Any, dtype: torch.dtype, transposed: bool) -> StoredWeight:
    data, _, scaling, pattern = operand
    with torch.inference_mode(False):
        weight = Tensor._make_wrapper_subclass(StoredWeight, shape, dtype=dtype, device=data.device)
    weight._data, weight._scale, weight._scaling = data, scale_of(operand), scaling
    weight._index = None if pattern is None else pattern.index
    weight._geometry = None if pattern is None else (pattern.shape, pattern.block)
    weight._transposed = transposed
    return weight


def _is_called_by(package: str) -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith(package)


def _bytes(part: Any) -> Tensor:
    """Not every operator takes 8-bit floats."""
    return part.view(torch.uint8) if part.itemsize == 1 else part


def _alias(weight: StoredWeight) -> StoredWeight:
    alias = weight.like(weight.operand)
    alias._borrows_scales = weight._borrows_scales
    return alias


def _slice(
    weight: StoredWeight, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1
) -> Any:
    dim %= weight.dim()
    start, stop, _ = slice(start, stop).indices(weight.shape[dim])
    if step != 1 or (dim > 0 and weight.dim() == 3) or stop - start == weight.shape[dim]:
        return None
    return weight.cut(dim, start, max(start, stop))


def _split(weight: StoredWeight, size: int, dim: int = 0) -> Any:
    starts = range(0, weight.shape[dim], max(size, 1))
    parts = [aten.slice(weight, dim, start, start + size) for start in starts]
    return parts or None


def _to_copy(weight: StoredWeight, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if dtype not in (None, weight.dtype) and not _casts.keep_codes:
        return None
    require_float_dtype("the dtype for a frozen layer", dtype or weight.dtype)
    return weight.copied(device, dtype)


def _empty_like(weight: StoredWeight, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if not _casts.keep_codes:
        return None
    data, scale, scaling, pattern = weight.operand
    data, scale = (torch.empty_like(x, device=device) for x in (data, weight._scale))
    if pattern is not None and pattern.index.is_meta:
        # Kernels trust an index. The layer puts its own pattern back.
        mask = (torch.arange(pattern.grid[0] * pattern.grid[1]) < pattern.kept).view(pattern.grid)
        pattern = pattern_on(data.device, mask, pattern.shape, pattern.block)
    return weight.like(owned(Operand(data, scale, scaling, pattern)), dtype)


def _pin_memory(weight: StoredWeight, *_: Any) -> StoredWeight:
    operand = weight.operand
    return weight.like(
        operand._replace(data=operand.data.pin_memory(), scale=weight._scale.pin_memory())
    )


def _copy(weight: StoredWeight, source: Any, non_blocking: bool = False) -> Any:
    """Codes pass between stored weights as they are, as far as the scales allow."""
    if not isinstance(source, StoredWeight):
        is_plain = type(source) in (Tensor, nn.Parameter) and source.dtype in FLOAT_DTYPES
        return _write(weight, source.expand(weight.shape), None) if is_plain else None
    ours, theirs = weight.operand, source.operand
    forms = [(w.shape, w._transposed, w._scaling.rule) for w in (weight, source)]
    if weight.is_meta or forms[0] != forms[1]:
        return weight if weight.is_meta else None
    if ours.pattern is None:
        theirs = pieces.stacked(theirs)
    elif theirs.pattern is None or not same_pattern(
        ours.pattern, theirs.pattern._replace(index=theirs.pattern.index.to(weight.device))
    ):
        return None
    if theirs.scaling != ours.scaling:
        theirs = sparse_operand(pieces.join([theirs], 0, ours.scaling), ours.pattern)
    return _set_codes(weight, theirs.data, scale_of(theirs))


def _write(weight: StoredWeight, values: Tensor, exact_for: Any) -> StoredWeight:
    """Quantize `values` in place. Unchanged ones keep their codes, whoever chose the scales."""
    if weight.is_meta or weight.numel() == 0:
        return weight
    values, operand = values.detach().to(weight.device), weight.operand
    matrix = values.T if weight._transposed else values.reshape(operand.data.shape)
    new = ops.quantize_one(matrix, operand.scaling, pattern=operand.pattern)
    is_same = (ops.dequantize(operand, matrix.dtype) == matrix).all()
    if exact_for and not (is_same or torch.equal(ops.dequantize(new, matrix.dtype), matrix)):
        raise RuntimeError(_ROUNDED_AWAY.format(exact_for))
    data, scale = (
        torch.where(is_same, _bytes(old), _bytes(fresh)).view(old.dtype)
        for old, fresh in ((weight._data, new.data), (weight._scale, scale_of(new)))
    )
    return _set_codes(weight, data, scale)


def _set_codes(weight: StoredWeight, data: Tensor, scale: Tensor) -> StoredWeight:
    if weight._borrows_scales:
        raise RuntimeError(
            "this part of a frozen weight shares its scales with the rest, so it cannot be "
            "written alone; write the whole weight, or load the model before lineal.freeze"
        )
    weight._data.copy_(data)
    weight._scale.copy_(scale)
    # Down here a write counts no version, by which autograd notices it.
    ops.mark_written(weight._data, weight._scale)
    return weight


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    found = [x for x in tree_leaves((args, kwargs)) if isinstance(x, StoredWeight)]
    values = {id(weight): weight.dequantize() for weight in found}
    plain_args, plain_kwargs = tree_map_only(StoredWeight, lambda x: values[id(x)], (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    written, exact_for = written_by(func, args, kwargs), func
    if func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_"):
        # A collective's schema hides that it writes to its first argument, and it does so later.
        written, exact_for = tree_leaves(args[0]), None
        tree_leaves(result)[-1].wait()
    for weight in written:
        if isinstance(weight, StoredWeight):
            new = values[id(weight)]
            _write(weight, new, None if func.overloadpacket in _OVERWRITES else exact_for)
            result = weight if result is new else result
    return result


_KEEP_CODES: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten._pin_memory.default: _pin_memory,
    aten.is_pinned.default: lambda weight, *_: weight._data.is_pinned(),
    aten.copy_.default: _copy,
}
"""Each gives None for a call that is left to the values."""


def _rebuild(
    version: int,
    data: Tensor,
    scale: Tensor,
    fields: tuple[Any, ...],
    blocks: tuple[Tensor, tuple[int, int]] | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    transposed: bool,
    *flags: bool,
) -> Tensor:
    """Pickles name this function, so it keeps its name, module and arguments."""
    require_known_version(version, "this pickled weight", PICKLE_VERSION)
    scaling, pattern = Scaling(*fields), None
    if blocks is not None:
        pattern = pattern_on(data.device, blocks[0].bool(), blocks[1], (shape[1], shape[2]))
    operand = Operand(data.view(E4M3), scale.view(scaling.scale_dtype), scaling, pattern)
    return as_leaf(_wrap(owned(operand), shape, dtype, transposed), *flags)


torch.serialization.add_safe_globals([_rebuild])
