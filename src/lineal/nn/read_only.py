"""A tensor that is computed when it is read, and refuses to be written."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class ReadOnlyWeight(Tensor):
    """What a frozen layer's `.weight` returns.

    Models read `.weight.dtype` on every call, which must cost no pass over memory. And a write
    to a dequantized temporary would be lost silently, so it raises, through views too.
    """

    _values: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls, like: Tensor, device: torch.device, values: Callable[[], Tensor]
    ) -> "ReadOnlyWeight":
        """`like` is a meta tensor with the shape, strides and dtype of what `values` returns."""
        weight = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        weight._values = values
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS_MEMORY:
            return func(args[0]._values(), *args[1:], **(kwargs or {}))
        if name == "data_ptr":
            raise RuntimeError("a frozen weight has no memory of its own; .clone() it first")
        if name in ("__set__", "requires_grad_"):
            value = args[1] if len(args) > 1 else (kwargs or {}).get("requires_grad", True)
            if value is not False:
                raise RuntimeError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(leaf, cls) for leaf in written_by(func, args, kwargs)):
            raise RuntimeError(_READ_ONLY)

        def compute() -> Any:
            real_args, real_kwargs = tree_map_only(cls, lambda x: x._values(), (args, kwargs))
            return func(*real_args, **real_kwargs)

        # Inference mode hands over composite operators, such as `to`, that only may be views.
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if func.has_kernel_for_dispatch_key(composite):
            return func.decompose(*args, **kwargs)
        if not (func.is_view and isinstance(args[0], cls)):
            return compute()
        base = args[0]
        like = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
        views = func(like, *args[1:], **kwargs)
        if isinstance(views, Tensor):
            return cls(views, base.device, compute)
        return [
            cls(view, base.device, lambda index=index: compute()[index])  # type: ignore[misc]
            for index, view in enumerate(views)
        ]


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to, with lists flattened."""
    return tree_leaves(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(func._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )


_READS_MEMORY = (
    "numpy",
    "tolist",
    "__array__",
    "__deepcopy__",
    "__reduce_ex__",
    "__repr__",
    "__format__",
)
_READ_ONLY = (
    "a frozen layer's weight is read-only and takes no gradient; give it new values with "
    "load_state_dict, or change it before lineal.freeze. To merge LoRA adapters into it, call "
    "lineal.integrations.peft.adapt(model) first"
)
