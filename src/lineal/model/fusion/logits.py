"""Logits that are not made unless something needs their values.

They follow the steps that a loss can take over: scaling, a cap, a cast, and choosing or reshaping
tokens. `F.cross_entropy` then runs fused with the head, and any other use makes the real logits.
So the model's own code runs, and nothing about it is assumed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lineal.core.loss_reference import Objective
from lineal.nn.chain import autocast_dtype
from lineal.nn.loss import REDUCTIONS

_FUNCTIONS = {torch.tanh: "tanh", torch.mul: "__mul__", torch.div: "__truediv__"}
_STEPS = (
    *("__mul__", "__rmul__", "__truediv__", "tanh", "float", "to"),
    *("contiguous", "view", "reshape", "flatten", "__getitem__"),
)
_OTHER_OPERATORS = (
    "add radd iadd sub rsub isub imul itruediv rtruediv pow neg abs matmul rmatmul "
    "eq ne lt le gt ge setitem iter len array"
)


class Form(NamedTuple):
    """The logits are those of the rows of `x`, changed as an `Objective` says."""

    x: Tensor
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None


class Origin(Protocol):
    """One call of a head."""

    classes: int
    dtype: torch.dtype

    @property
    def is_lost(self) -> bool:
        """Whether the logits can no longer be made."""

    def defers(self) -> bool:
        """Whether a step may be put off now."""

    def adopt(self, logits: "Logits") -> None: ...

    def values(self, logits: "Logits", use: str) -> Tensor:
        """The real logits, which the function named `use` needs."""

    def loss(self, x: Tensor, target: Tensor, objective: Objective, reduction: str) -> Tensor: ...


class Logits:
    """It is no Tensor, so that the compiler can follow it, and wrappers of a model pass over it."""

    def __init__(self, origin: Origin, form: Form, step: tuple[Any, ...] = ()) -> None:
        self._origin, self._form, self._step = origin, form, step
        self._real: Tensor | None = None
        self.shape = torch.Size([*form.x.shape[:-1], origin.classes])
        self.dtype, self.device, self.ndim = form.dtype, form.x.device, form.x.dim()
        origin.adopt(self)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __repr__(self) -> str:
        return f"logits of shape {tuple(self.shape)} that lineal.fuse(model, loss=True) put off"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"logits have no attribute {name!r}")
        return getattr(self._origin.values(self, name), name)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], Logits):
            if func in _FUNCTIONS and not kwargs:
                return args[0]._method(_FUNCTIONS[func], *args[1:])
            if func is F.cross_entropy and (loss := _loss(*args, **kwargs)) is not None:
                return loss
        args, kwargs = _with_values((args, kwargs), func.__name__)
        return func(*args, **kwargs)

    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        # accelerate widens every output, whether or not it will be read.
        is_in_vain = name == "float" and self._real is None and self._origin.is_lost
        if name in _STEPS and not kwargs and (self._origin.defers() or is_in_vain):
            form = self._after(name, args)
            if form is not None:
                return Logits(self._origin, form, (self, name, args))
        (real, *rest), kwargs = _with_values(([self, *args], kwargs), name)
        return getattr(real, name)(*rest, **kwargs)

    def _after(self, name: str, args: tuple[Any, ...]) -> Form | None:
        """What a method gives, if the loss can take it over."""
        x, dtype, scale, cap = self._form
        given = args[0] if len(args) == 1 else args
        if name in ("__mul__", "__rmul__", "__truediv__"):
            if not isinstance(given, (int, float)) or given == 0:
                return None
            factor = 1 / given if name == "__truediv__" else given
            if cap is None:
                return Form(x, dtype, scale * factor)
            return Form(x, dtype, scale, cap * factor)
        if name == "tanh":
            return Form(x, dtype, scale, 1.0) if cap is None else None
        if name == "float" or (name == "to" and isinstance(given, torch.dtype)):
            dtype = torch.float32 if name == "float" else args[0]
            is_wide_enough = dtype in (torch.float32, self._origin.dtype)
            return Form(x, dtype, scale, cap) if is_wide_enough else None
        rows = self._rows_after(name, args)
        return None if rows is None else Form(rows, dtype, scale, cap)

    def _rows_after(self, name: str, args: tuple[Any, ...]) -> Tensor | None:
        """A step that leaves the last dimension whole can as well be taken before the head."""
        x, given = self._form.x, args[0] if len(args) == 1 else args
        parts = tuple(given) if isinstance(given, (tuple, list)) else (given,)
        if name == "to":
            return x if isinstance(given, torch.device) and given == self.device else None
        if name in ("view", "reshape"):
            is_whole = len(parts) > 1 and parts[-1] == self.shape[-1]
            return x.reshape(*parts[:-1], x.shape[-1]) if is_whole else None
        if name == "flatten":
            is_whole = len(args) == 2 and args[1] not in (-1, self.ndim - 1)
            return x.flatten(*args) if is_whole else None
        if name == "__getitem__":
            if not parts or not all(part is ... or isinstance(part, slice) for part in parts):
                return None
            is_short = len(parts) < self.ndim and not any(part is ... for part in parts)
            return x[parts] if is_short or parts[-1] == slice(None) else None
        return x

    def _made(self, first: Callable[[], Tensor]) -> Tensor:
        """The values, given a way to those of the head."""
        if self._real is not None:
            return self._real
        if not self._step:
            return first()
        parent, name, args = self._step
        return getattr(parent._made(first), name)(*args)


def _operator(name: str) -> Callable[..., Any]:
    def method(self: Logits, *args: Any, **kwargs: Any) -> Any:
        return self._method(name, *args, **kwargs)

    return method


for _name in (*_STEPS, *(f"__{each}__" for each in _OTHER_OPERATORS.split())):
    setattr(Logits, _name, _operator(_name))


def _with_values(tree: Any, use: str) -> Any:
    return tree_map_only(Logits, lambda logits: logits._origin.values(logits, use), tree)


def _loss(
    logits: Logits,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """`F.cross_entropy`, or None for the calls that need real logits."""
    x, dtype, scale, cap = logits._form
    if not (
        logits._origin.defers()
        and type(target) is Tensor
        and (target.dtype, target.device, target.dim()) == (torch.int64, x.device, 1)
        and target.shape == x.shape[:-1]
        and all(each is None for each in (weight, size_average, reduce))
        and reduction in REDUCTIONS
        and label_smoothing == 0
    ):
        return None
    loss = logits._origin.loss(x, target, Objective(ignore_index, scale, cap), reduction)
    return loss if autocast_dtype(x) is not None else loss.to(dtype)


class LazyTensor(Tensor):
    """Logits for the model's caller. They become real when more than their form is asked for."""

    _logits: Logits
    _FORM = (
        *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
        *(Tensor.requires_grad.__get__, Tensor.size, Tensor.dim),  # type: ignore[attr-defined]
    )

    @staticmethod
    def __new__(cls, logits: Logits) -> Any:
        tensor = Tensor._make_wrapper_subclass(
            cls, logits.shape, dtype=logits.dtype, device=logits.device
        )
        tensor._logits = logits
        return tensor

    def _widened(self) -> Tensor:
        """Without making them, as for `Logits`."""
        origin, form, step = self._logits._origin, self._logits._form, self._logits._step
        if form.dtype == torch.float32:
            return self
        unwritten = Logits(origin, form, step)
        return LazyTensor(
            Logits(origin, form._replace(dtype=torch.float32), (unwritten, "float", ()))
        )

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in cls._FORM:
            return super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.float and args[0]._logits._real is None:
            return args[0]._widened()
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        tree = tree_map_only(cls, lambda tensor: tensor._logits, (args, kwargs or {}))
        args, kwargs = _with_values(tree, func.__name__)
        return func(*args, **kwargs)
