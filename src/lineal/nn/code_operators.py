"""torch's operators on a frozen weight. Moves and cuts keep its codes; the rest get its values."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lineal.core.blocks import same_pattern
from lineal.core.formats import CODE_DTYPES, FLOAT_DTYPES, require_float_dtype
from lineal.nn.callers import is_called_by, merging_layer
from lineal.nn.codes import AWAITED, Codes, owned

aten = torch.ops.aten
_LOADERS = ("torch.distributed.checkpoint", "torch.distributed._state_dict_utils")
"""They fill a `state_dict` in place. Only when the layer loads it are the other ranks' shards and
the pattern known, on which scales depend."""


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


def on_codes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func is aten._foreach_copy_.default:
        for ours, theirs in zip(args[0], args[1], strict=True):
            ours.copy_(theirs)
        return None
    if func in _ON_CODES and isinstance(args[0], Codes):
        return _ON_CODES[func](*args, **kwargs)
    return NotImplemented


def _detach(weight: Codes) -> Tensor:
    is_range = weight._place is not None and weight._place[1]
    if is_range or is_called_by(_LOADERS, depth=3):
        return weight._alias()
    return weight.like(weight.operand)


def _slice(weight: Codes, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Any:
    dim %= weight.dim()
    start, stop, _ = slice(start, stop).indices(weight.shape[dim])
    if step != 1 or (dim > 0 and weight.dim() == 3) or stop - start == weight.shape[dim]:
        return NotImplemented
    return weight.range(dim, start, max(start, stop))


def _select(weight: Codes, dim: int, index: int) -> Any:
    """A loop over experts must not cost the whole stack for each."""
    if not weight.is_stack or dim % 3 or not -len(weight) <= index < len(weight):
        return NotImplemented
    return weight.matrix(index % len(weight))


def _unbind(weight: Codes, dim: int = 0) -> Any:
    if not weight.is_stack or dim % 3:
        return NotImplemented
    return [weight.matrix(index) for index in range(len(weight))]


def _squeeze(weight: Codes, dim: int = 0) -> Any:
    """transformers saves a stack as `chunk.squeeze()` of each expert."""
    is_one = weight.is_stack and len(weight) == 1 and 1 not in weight.shape[1:]
    return _select(weight, dim, 0) if is_one else NotImplemented


def _split(weight: Codes, size: int, dim: int = 0) -> Any:
    starts = range(0, weight.shape[dim], max(size, 1))
    return [aten.slice(weight, dim, start, start + size) for start in starts] or NotImplemented


def _to_copy(weight: Codes, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if dtype not in (None, weight.dtype) and not _casts.keep_codes:
        return NotImplemented
    require_float_dtype("the dtype for a frozen layer", dtype or weight.dtype)
    return weight.copied(device, dtype)


def _empty_like(weight: Codes, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if not _casts.keep_codes:
        return NotImplemented
    data, scale = (torch.empty_like(x, device=device) for x in (weight._data, weight._scale))
    return weight.like(owned(weight.operand._replace(data=data, scale=scale)), dtype)


def _pin_memory(weight: Codes, *_: Any) -> Codes:
    data, scale = weight._data.pin_memory(), weight._scale.pin_memory()
    return weight.like(weight.operand._replace(data=data, scale=scale))


def _copy(weight: Codes, source: Any, non_blocking: bool = False) -> Any:
    if weight.is_meta or (isinstance(source, Codes) and weight.take_codes(source)):
        return weight
    if getattr(source, "dtype", None) in CODE_DTYPES:
        raise TypeError(
            f"a frozen weight takes values, but got {source.dtype} codes without their scale; "
            "pass both to load_state_dict. For a distributed checkpoint, call "
            "dcp_to_torch_save first"
        )
    if isinstance(source, Codes):
        ours, theirs = weight.operand.pattern, source.operand.pattern
        if ours and theirs and not same_pattern(ours, theirs):
            weight._write(source.dequantize().expand(weight.shape))
            vars(weight._data)[AWAITED] = source.copied(weight.device)
            return weight
        source = source.dequantize()
    if type(source) not in (Tensor, nn.Parameter) or source.dtype not in FLOAT_DTYPES:
        return NotImplemented
    lacks_scales = weight.spans_ranks or weight._index is not None
    is_loaded = lacks_scales and is_called_by(_LOADERS, depth=8)
    (weight.write_range if is_loaded else weight._write)(source.expand(weight.shape))
    return weight


def _clone(weight: Codes, **_: Any) -> Any:
    """peft's merge adds to this. In 16 bits a small update would be lost on the way."""
    return NotImplemented if merging_layer() is None else weight.dequantize(torch.float32)


def _add(weight: Codes, *args: Any, **kwargs: Any) -> Any:
    total = _clone(weight)
    return total if total is NotImplemented else _copy(weight, total.add_(*args, **kwargs))


_ON_CODES: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _detach,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.unbind.int: _unbind,
    aten.squeeze.default: _squeeze,
    aten.squeeze.dim: _squeeze,
    aten.split.Tensor: _split,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten._pin_memory.default: _pin_memory,
    aten.is_pinned.default: lambda weight, *_: weight._data.is_pinned(),
    aten.copy_.default: _copy,
    aten.clone.default: _clone,
    aten.add_.Tensor: _add,
}
"""Each gives NotImplemented for a call that is left to the values."""
