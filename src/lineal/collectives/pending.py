"""Results that are still on their way.

torch's AsyncCollectiveTensor can only stand for the very buffer that a collective fills. Ours
also has work to do on arrival: to unpack, divide, reorder or copy to the GPU.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed._functional_collectives import (
    AsyncCollectiveTensor,
    _are_we_tracing,
    _is_view_op,
)
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

Finish = Callable[[Tensor], list[Tensor]]
"""Turns the buffer that arrived into contiguous results, each at the start of its own memory."""


def deliver(
    buffer: Tensor, finish: Finish, inputs: Sequence[Tensor], shapes: Sequence[Sequence[int]]
) -> list[Tensor]:
    """The results of the native op that fills `buffer`, with the dtypes and device of `inputs`."""
    device = inputs[0].device
    if _are_we_tracing():
        # The compiler moves the wait to the first use.
        return finish(torch.ops._c10d_functional.wait_tensor(buffer).to(device))
    transfer = _Transfer(buffer, finish, device)
    return [
        PendingTensor(transfer, _layout(shape, x.dtype), _entry(transfer.results, index))
        for index, (x, shape) in enumerate(zip(inputs, shapes, strict=True))
    ]


def hold_until(verdict: Callable[[], None], results: Sequence[Tensor]) -> None:
    """Call `verdict`, which may raise, before any of these gives its values."""
    for result in results:
        cast(PendingTensor, result)._transfer.verdict = verdict


def wait_for(x: Tensor) -> Tensor:
    """A plain tensor with the memory and the gradient of `x`."""
    if torch.compiler.is_dynamo_compiling() or not isinstance(x, AsyncCollectiveTensor):
        return x
    return _Wait.apply(x) if x.requires_grad and torch.is_grad_enabled() else _detached(x)


class _Transfer:
    """One message in flight, shared by all results that it carries and by their views."""

    def __init__(self, buffer: Tensor, finish: Finish, device: torch.device) -> None:
        self.device = device
        self.is_inference = torch.is_inference_mode_enabled()
        self.completed = False
        self.verdict: Callable[[], None] | None = None
        self._awaited: tuple[Tensor, Finish] | None = (buffer, finish)
        self._results: list[Tensor] = []
        # torch keeps every buffer alive until it has been waited for.
        self._release = weakref.finalize(self, _wait_unseen, buffer)
        self._release.atexit = False

    def results(self) -> list[Tensor]:
        if self.completed:
            return self._results
        if self._awaited is None:
            # A second wait would return at once, with whatever the buffer holds.
            raise RuntimeError("this collective failed earlier, so its result has no values")
        (buffer, finish), self._awaited = self._awaited, None
        self._release.detach()
        if self.verdict is not None:
            self.verdict()
        with _inference(self.is_inference), torch.no_grad(), _disable_current_modes():
            arrived = torch.ops._c10d_functional.wait_tensor(buffer).to(self.device)
            self._results = [result.detach() for result in finish(arrived)]
        self.completed = True
        return self._results


class PendingTensor(AsyncCollectiveTensor):
    """Waits when its values are first needed. Views of it do not need them."""

    _transfer: _Transfer
    _like: Tensor
    _fetch: Callable[[], Tensor]
    _fetched: Tensor | None
    _is_unwrapping = False

    @staticmethod
    def __new__(cls, transfer: _Transfer, like: Tensor, fetch: Callable[[], Tensor]) -> Any:
        with _inference(transfer.is_inference):
            self = Tensor._make_wrapper_subclass(
                cls,
                like.shape,
                strides=like.stride(),
                storage_offset=like.storage_offset(),
                dtype=like.dtype,
                device=transfer.device,
            )
        self._transfer, self._like, self._fetch, self._fetched = transfer, like, fetch, None
        return self

    @property
    def completed(self) -> bool:  # type: ignore[override]
        return self._transfer.completed

    @property
    def elem(self) -> Tensor:  # type: ignore[override]
        """The values, under the name by which the compiler and DTensor ask for them."""
        if self._fetched is None:
            with _disable_current_modes():
                self._fetched = self._fetch().detach()
        return self._fetched

    def wait(self) -> Tensor:
        return wait_for(self)

    def trigger_wait(self) -> Tensor:
        return wait_for(self)

    def data_ptr(self) -> int:
        return self.elem.data_ptr()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.wait().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.wait().__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(self.wait(), spec)

    def __dlpack__(self, **options: Any) -> Any:
        return self.wait().__dlpack__(**options)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls):
            raise TypeError(
                f"{func} changes the shape of a collective's result in place; apply it to wait(x)"
            )
        is_view = _is_view_op(func) and func not in _LAZY_SIGNS
        if is_view and isinstance(args[0], cls) and not args[0]._is_unwrapping:
            return args[0]._viewed(lambda base: func(base, *args[1:], **kwargs))
        args, kwargs = tree_map_only(AsyncCollectiveTensor, _value, (args, kwargs))
        return func(*args, **kwargs)

    def _viewed(self, view: Callable[[Tensor], Any]) -> Any:
        likes = view(self._like)
        if isinstance(likes, Tensor):
            return PendingTensor(self._transfer, likes, lambda: view(self.elem))
        return [
            PendingTensor(self._transfer, like, _entry(lambda: view(self.elem), index))
            for index, like in enumerate(likes)
        ]


_LAZY_SIGNS = (torch.ops.aten._conj.default, torch.ops.aten._neg_view.default)
"""Views that set a flag on the tensor, which a wrapper would not show."""


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: AsyncCollectiveTensor) -> Tensor:
        return _detached(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def _detached(x: AsyncCollectiveTensor) -> Tensor:
    if not isinstance(x, PendingTensor):
        return x.trigger_wait().detach()
    # By way of `detach` both share a version counter, so autograd sees a write to either.
    x._is_unwrapping = True
    try:
        return x.detach()
    finally:
        x._is_unwrapping = False


def _value(x: AsyncCollectiveTensor) -> Tensor:
    return x.elem if isinstance(x, PendingTensor) else x.trigger_wait()


def _entry(fetch_all: Callable[[], Sequence[Tensor]], index: int) -> Callable[[], Tensor]:
    return lambda: fetch_all()[index]


def _layout(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    with _disable_current_modes():
        return torch.empty(shape, dtype=dtype, device="meta")


def _inference(enabled: bool) -> AbstractContextManager[Any]:
    """A result is an inference tensor if the call made one, whenever it is first used."""
    is_already = enabled == torch.is_inference_mode_enabled()
    return nullcontext() if is_already else torch.inference_mode(enabled)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _wait_unseen(buffer: Tensor) -> None:
    """The garbage collector may call this amid any tracing."""
    with _disable_current_modes():
        torch.ops._c10d_functional.wait_tensor(buffer)
