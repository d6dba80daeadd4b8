"""torch's operators on a frozen weight. Moves and cuts keep its codes; the rest get its values."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lineal.core.formats import E4M3, FLOAT_DTYPES, require_float_dtype
from lineal.nn.codes import AWAITS_PATTERN, Codes, is_called_by, owned
from lineal.nn.read_only import is_same_view, lazy_view, written_by

aten = torch.ops.aten
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_, aten._foreach_copy_)
"""They bring new values, which are quantized. Any other write must lose nothing by that."""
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


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # Inference mode hands over composite operators, such as `to`.
    if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return func.decompose(*args, **kwargs)
    if args and isinstance(args[0], Codes):
        if func in _ON_CODES and (result := _ON_CODES[func](*args, **kwargs)) is not None:
            return result
        if func.is_view and is_same_view(func, args, kwargs):
            return _alias(args[0])
        if func.is_view:
            return lazy_view(func, args, kwargs, args[0].dequantize)
    return _on_values(func, args, kwargs)


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    values = {id(x): x.dequantize() for x in tree_leaves((args, kwargs)) if isinstance(x, Codes)}
    plain_args, plain_kwargs = tree_map_only(Codes, lambda x: values[id(x)], (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    written = written_by(func, args, kwargs)
    exact_for = None if func.overloadpacket in _OVERWRITES else func
    if func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_"):
        # A collective's schema hides that it writes to its first argument, and it does so later.
        written, exact_for = tree_leaves(args[0]), None
        tree_leaves(result)[-1].wait()
    for weight in written:
        if isinstance(weight, Codes):
            weight.write(values[id(weight)], exact_for)
            result = weight if result is values[id(weight)] else result
    return result


def _alias(weight: Codes) -> Codes:
    alias = weight.like(weight.operand)
    alias._place, alias._borrows_scales = weight._place or (weight, ()), weight._borrows_scales
    return alias


def _detach(weight: Codes) -> Codes:
    is_range = weight._place is not None and weight._place[1]
    if is_range or is_called_by(_LOADERS, depth=3):
        return _alias(weight)
    return weight.like(weight.operand)


def _slice(weight: Codes, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Any:
    dim %= weight.dim()
    start, stop, _ = slice(start, stop).indices(weight.shape[dim])
    if step != 1 or (dim > 0 and weight.dim() == 3) or stop - start == weight.shape[dim]:
        return None
    return weight.cut(dim, start, max(start, stop))


def _split(weight: Codes, size: int, dim: int = 0) -> Any:
    starts = range(0, weight.shape[dim], max(size, 1))
    return [aten.slice(weight, dim, start, start + size) for start in starts] or None


def _to_copy(weight: Codes, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if dtype not in (None, weight.dtype) and not _casts.keep_codes:
        return None
    require_float_dtype("the dtype for a frozen layer", dtype or weight.dtype)
    return weight.copied(device, dtype)


def _empty_like(weight: Codes, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if not _casts.keep_codes:
        return None
    data, scale = (torch.empty_like(x, device=device) for x in (weight._data, weight._scale))
    return weight.like(owned(weight.operand._replace(data=data, scale=scale)), dtype)


def _pin_memory(weight: Codes, *_: Any) -> Codes:
    data, scale = weight._data.pin_memory(), weight._scale.pin_memory()
    return weight.like(weight.operand._replace(data=data, scale=scale))


def _copy(weight: Codes, source: Any, non_blocking: bool = False) -> Any:
    if weight.is_meta or (isinstance(source, Codes) and weight.take_codes(source)):
        return weight
    if getattr(source, "dtype", None) == E4M3:
        raise TypeError(
            f"a frozen weight takes values, but got {E4M3} codes without their scale; pass both "
            "to load_state_dict. For a distributed checkpoint, call dcp_to_torch_save first"
        )
    source = source.dequantize() if isinstance(source, Codes) else source
    if type(source) not in (Tensor, nn.Parameter) or source.dtype not in FLOAT_DTYPES:
        return None
    lacks_scales = weight.spans_ranks or weight._index is not None
    is_loaded = lacks_scales and is_called_by(_LOADERS, depth=8)
    (weight.write_range if is_loaded else weight.write)(source.expand(weight.shape))
    # DDP hands over the kept blocks first and the pattern later, but their scales go by it.
    is_replica = weight._index is not None and is_called_by("torch.distributed.utils", depth=8)
    if is_replica and not torch.equal(weight.dequantize(), source):
        weight._data.__dict__[AWAITS_PATTERN] = source.clone()
    return weight


_ON_CODES: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _detach,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten._pin_memory.default: _pin_memory,
    aten.is_pinned.default: lambda weight, *_: weight._data.is_pinned(),
    aten.copy_.default: _copy,
}
"""Each gives None for a call that is left to the values."""
