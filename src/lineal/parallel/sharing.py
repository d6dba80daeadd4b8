"""Column layers that get one tensor during one call of their parent exchange it once."""

import inspect
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lineal.nn.hooks import base_of
from lineal.parallel.eager import eager

Model = TypeVar("Model", bound=nn.Module)
Made = TypeVar("Made")


class WholeInput(Tensor):
    """Has the shape of the gathered sequence, but holds only this rank's shard of it.

    Attention reads the sequence length from its input and applies it to its projections' outputs.
    Gathering ahead of the projections would give up both the overlap and the FP8 message.
    """

    shard: Tensor

    @staticmethod
    def __new__(cls, shard: Tensor, dim: int, ranks: int) -> "WholeInput":
        shape = list(shard.shape)
        shape[dim] *= ranks
        whole = Tensor._make_wrapper_subclass(cls, shape, dtype=shard.dtype, device=shard.device)
        whole.shard = shard
        return whole

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WholeInput(shape={tuple(self.shape)}, shard={tuple(self.shard.shape)})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise TypeError(
            f"an attention module gave its input to {func}, but with sequence parallelism only "
            "its column layers can read it; parallelize this model without sequence parallelism"
        )


class _Call(NamedTuple):
    parent: nn.Module
    whole: WholeInput | None
    made: dict[Hashable, tuple[Tensor, Any]]


class _Calls(threading.local):
    def __init__(self) -> None:
        self.open: list[_Call] = []


_calls = _Calls()


def share_inputs(model: Model) -> Model:
    """Let the column layers of one module exchange an input that they share only once.

    `lineal.parallelize` does this itself. Call it after torch's `parallelize_module`.
    """
    for module in model.modules():
        is_parent = base_of(module) is module and _columns(module)
        if is_parent and _open not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_open, with_kwargs=True)
            module.register_forward_hook(_close, always_call=True)
    return model


def shared(
    layer: nn.Module, x: Tensor, key: tuple[Hashable, ...], make: Callable[[Tensor], Made]
) -> Made:
    """`make` of this rank's part of `x`, or what it gave a sibling of `layer` for the same key."""
    if torch.compiler.is_compiling():
        return make(x)
    call = _calls.open[-1] if _calls.open else None
    local = x.shard if isinstance(x, WholeInput) else x
    if call is None or layer not in map(base_of, call.parent._modules.values()):
        return make(local)
    if call.whole is not None and local is x:
        raise ValueError(
            f"a column layer of {type(call.parent).__name__} got another tensor than that "
            "module's input, as in cross-attention; parallelize without sequence parallelism"
        )
    if x is local and x.is_inference():
        return make(x)  # Nothing would show that it was changed in place between two layers.
    key = (id(x), x._version if x is local else 0, torch.is_grad_enabled(), *key)
    if key not in call.made:
        call.made[key] = x, make(local)  # Holding x keeps its id from being reused.
    return call.made[key][1]


def is_attention(module: nn.Module) -> bool:
    name = type(module).__name__.lower()
    return hasattr(module, "head_dim") or name.endswith(("attention", "attn"))


def _with_version(x: Tensor) -> Tensor:
    """An inference tensor's memory as a tensor that counts its changes, and so can be shared."""
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=x.dtype, device=x.device)
        return alias.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _columns(module: nn.Module) -> list[Any]:
    """The sharding of each column layer among its children."""
    cuts = [getattr(base_of(child), "_sharding", None) for child in module._modules.values()]
    return [cut for cut in cuts if cut is not None and cut.kind == "column"]


def _open(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    sharding = _columns(module)[0]
    if sharding.sequence_dim is None and torch.compiler.is_compiling():
        return None
    return _begin_call(module, sharding, args, kwargs)


def _close(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling() or _columns(module)[0].sequence_dim is not None:
        _end_call(module)


@eager
def _begin_call(module: nn.Module, sharding: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    whole = None
    if sharding.sequence_dim is not None and is_attention(module):
        dim, ranks = sharding.sequence_dim, sharding.mesh.size()
        whole = WholeInput(first_argument(module, args, kwargs), dim, ranks)
        args, kwargs = with_first_argument(module, args, kwargs, whole)
    elif args and type(args[0]) is Tensor and args[0].is_inference():
        args = (_with_version(args[0]), *args[1:])
    _end_call(module)  # An interrupt skips `_close`.
    _calls.open.append(_Call(module, whole, {}))
    return args, kwargs


@eager
def _end_call(module: nn.Module) -> None:
    _calls.open = [call for call in _calls.open if call.parent is not module]


def first_argument(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    value = args[0] if args else kwargs.get(_first_name(module))
    if not isinstance(value, Tensor) or not value.is_floating_point():
        found = value.dtype if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise TypeError(
            f"the first argument of {type(module).__name__} is {found}, but sequence parallelism "
            "needs the hidden states there; parallelize without it"
        )
    return value


def with_first_argument(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], value: Tensor
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((value, *args[1:]), kwargs) if args else (args, kwargs | {_first_name(module): value})


def _first_name(module: nn.Module) -> str:
    return next(iter(inspect.signature(module.forward).parameters))
