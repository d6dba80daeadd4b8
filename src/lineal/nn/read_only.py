"""Tensors whose values are computed when they are read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class Computed(Tensor):
    """Gives its values to the methods that read memory without an operator."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def numpy(self, *, force: bool = False) -> Any:
        return self.detach().clone().numpy(force=force)

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach().clone())

    def __format__(self, specification: str) -> str:
        return format(self.detach().clone(), specification)


class ReadOnlyView(Computed):
    """A view of a frozen or packed weight. A write to the temporary that holds its values would
    be lost silently, so it raises."""

    _values: Callable[[], Tensor]

    @staticmethod
    def __new__(cls, like: Tensor, device: torch.device, values: Callable[[], Tensor]) -> Any:
        """`like` is a meta tensor with the shape, strides and dtype of what `values` returns."""
        with torch.inference_mode(False):
            view = Tensor._make_wrapper_subclass(
                cls,
                like.shape,
                like.stride(),
                like.storage_offset(),
                dtype=like.dtype,
                device=device,
            )
        view._values = values
        return view

    def data_ptr(self) -> int:
        raise RuntimeError("this view of a weight has no memory of its own; .clone() it first")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._values()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(leaf, cls) for leaf in written_by(func, args, kwargs)):
            raise RuntimeError(
                "this view of a frozen or packed weight is read-only; write the whole weight "
                "with copy_, or change it before it is frozen or packed"
            )
        # Inference mode hands over composite operators, such as `to`, that only may be views.
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return func.decompose(*args, **kwargs)
        if func.is_view and isinstance(args[0], cls):
            return lazy_view(func, args, kwargs, args[0]._values)
        args, kwargs = tree_map_only(cls, lambda x: x._values(), (args, kwargs))
        return func(*args, **(kwargs or {}))


def lazy_view(func: Any, args: Any, kwargs: dict[str, Any], values: Callable[[], Tensor]) -> Any:
    """What the view operator `func` gives for `args[0]`, which holds `values()`."""
    base, *rest = args
    if torch._guards.detect_fake_mode() is not None or torch.compiler.is_compiling():
        return func(values(), *rest, **kwargs)  # A graph has no use for laziness.
    views = func(_on_meta(base), *rest, **kwargs)
    if isinstance(views, Tensor):
        return ReadOnlyView(views, base.device, lambda: func(values(), *rest, **kwargs))
    return [
        ReadOnlyView(view, base.device, lambda i=i: func(values(), *rest, **kwargs)[i])  # type: ignore[misc]
        for i, view in enumerate(views)
    ]


def is_same_view(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the view operator `func` shows all of `args[0]` just as it is."""
    like = _on_meta(args[0])
    view = func(like, *args[1:], **kwargs)
    return isinstance(view, Tensor) and all(
        trait(view) == trait(like)
        for trait in (Tensor.size, Tensor.stride, Tensor.storage_offset, Tensor.type, Tensor.is_neg)
    )


def as_leaf(weight: Tensor, requires_grad: bool, is_parameter: bool) -> Tensor:
    if is_parameter:
        return torch.nn.Parameter(weight, requires_grad)
    return weight.requires_grad_(requires_grad)


def _on_meta(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to, with lists flattened."""
    return tree_leaves(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(func._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )
