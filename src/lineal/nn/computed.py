"""Tensors whose values are computed when they are read, and what torch's operators do to them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class Computed(Tensor):
    """An operator gets its values, unless `_shortcut` knows better, and writes them back."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def _shell(cls, dtype: torch.dtype, device: torch.device, *layout: Any) -> Any:
        with torch.inference_mode(False):
            return Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=device)  # type: ignore[misc]

    def _read(self) -> Tensor:
        raise NotImplementedError

    def _write(self, values: Tensor, func: Any) -> None:
        """Take the values that the operator `func` has left, or raise if they would be lost."""
        raise NotImplementedError

    def _alias(self) -> Tensor:
        return View(self, self, lambda values: values)

    @staticmethod
    def _shortcut(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return NotImplemented

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Inference mode hands over composite operators, such as `to`, that only may be views.
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return func.decompose(*args, **kwargs)
        if (result := cls._shortcut(func, args, kwargs)) is not NotImplemented:
            return result
        if func.is_view and isinstance(args[0], cls):
            return _view(args[0], lambda tensor: func(tensor, *args[1:], **kwargs))
        if func.namespace == "c10d" and func.__name__.startswith("recv"):
            # The values would have to be waited for here, and gloo hangs in a second wait.
            raise RuntimeError(
                "a frozen or packed weight has no memory to receive into; receive a plain "
                "tensor, and pass that to the weight's copy_"
            )
        values = {id(x): x._read() for x in tree_leaves((args, kwargs)) if isinstance(x, cls)}
        plain_args, plain_kwargs = tree_map_only(cls, lambda x: values[id(x)], (args, kwargs))
        result, written = func(*plain_args, **plain_kwargs), written_by(func, args, kwargs)
        if func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_"):
            # A collective's schema hides that it writes to its first argument, and does so later.
            written = tree_leaves(args[0])
            tree_leaves(result)[-1].wait()
        for tensor in written:
            if isinstance(tensor, cls):
                tensor._write(values[id(tensor)], func)
                result = tensor if result is values[id(tensor)] else result
        return result

    def untyped_storage(self) -> Any:
        storage: Any = super().untyped_storage()
        storage.copy_ = storage.fill_ = _refuse_raw_write  # torch would write to address 0.
        return storage

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False  # A write would be lost.
        return array

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if not copy:
            raise BufferError("a frozen or packed weight has no memory to share; .clone() it first")
        return self._read().__dlpack__(**options)

    def tolist(self) -> Any:
        return self._read().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._read())


class View(Computed):
    """A view of a frozen or packed weight. Each write would cost the whole weight, and round it."""

    _source: Computed
    _take: Callable[[Tensor], Tensor]

    @staticmethod
    def __new__(cls, source: Computed, like: Tensor, take: Callable[[Tensor], Tensor]) -> Any:
        """`like` has the shape, strides and dtype of what `take` makes of the source's values."""
        layout = like.shape, like.stride(), like.storage_offset()
        view = cls._shell(like.dtype, source.device, *layout)
        view._source, view._take = source, take
        return view

    def _read(self) -> Tensor:
        return self._take(self._source._read())

    def _write(self, values: Tensor, func: Any) -> None:
        if func.namespace != "c10d":  # DDP broadcasts a bucket of one tensor as a view of it.
            raise RuntimeError(
                "this view of a frozen or packed weight is read-only; write the whole weight "
                "with copy_, or change it before it is frozen or packed"
            )
        whole = self._source._read()
        self._take(whole).copy_(values)
        self._source._write(whole, func)

    def data_ptr(self) -> int:
        raise RuntimeError("this view of a weight has no memory of its own; .clone() it first")

    def __format__(self, specification: str) -> str:
        return format(self._read(), specification)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._read()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)


def _refuse_raw_write(*_: Any, **__: Any) -> None:
    raise RuntimeError("a frozen or packed weight has no storage to write; use the weight's copy_")


def _view(source: Computed, take: Callable[[Tensor], Any]) -> Any:
    """What a view operator gives for `source`: one tensor, or a list of them."""
    like = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="meta")
    views = take(like)
    traits = Tensor.size, Tensor.stride, Tensor.storage_offset, Tensor.type, Tensor.is_neg
    if isinstance(views, Tensor) and all(trait(views) == trait(like) for trait in traits):
        return source._alias()
    if torch._guards.detect_fake_mode() is not None or torch.compiler.is_compiling():
        return take(source._read())  # A graph has no use for laziness.
    if isinstance(views, Tensor):
        return View(source, views, take)
    return [View(source, view, lambda x, i=i: take(x)[i]) for i, view in enumerate(views)]  # type: ignore[misc]


def as_leaf(weight: Tensor, requires_grad: bool, is_parameter: bool) -> Tensor:
    if is_parameter:
        return torch.nn.Parameter(weight, requires_grad)
    return weight.requires_grad_(requires_grad)


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to, with lists flattened."""
    return tree_leaves(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(func._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )
