"""LoRA on frozen layers. peft trains them as they are; `adapt` adds merging and some speed."""

import warnings
from typing import Any, TypeVar

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from lineal import ops
from lineal.nn.frozen import FrozenLayer
from lineal.nn.functional import _autocast_dtype
from lineal.nn.fused_checks import is_hooked
from lineal.nn.linear import require_module
from lineal.nn.sparse import SparseLayer

__all__ = ["adapt"]

Model = TypeVar("Model", bound=nn.Module)

_LEAST_KEPT = 0.8
"""The share of an adapter's update that must survive rounding for a merge to pass in silence."""


def adapt(model: Model) -> Model:
    """Fit the LoRA layers of `model` to their frozen base layers, in place, and return it.

    peft's `merge_and_unload` and `merge_adapter` then requantize the weights, and a step makes
    fewer passes over the activations. The `state_dict` and saved adapters stay peft's own.
    """
    require_module(model)
    layers = [
        module
        for module in model.modules()
        if type(module) in (lora.Linear, FrozenLora) and isinstance(module.base_layer, FrozenLayer)
    ]
    if not layers:
        raise ValueError(
            "the model has no LoRA layer on a frozen layer; call lineal.freeze, then "
            "peft.get_peft_model, then adapt"
        )
    for layer in layers:
        layer.__class__ = FrozenLora
    return model


class FrozenLora(lora.Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Scale the update at its low rank, and add it in the matmul that makes it."""
        names = [name for name in self.active_adapters if name in self.lora_A]
        if args or kwargs or not self._is_plain(x, names):
            return super().forward(x, *args, **kwargs)
        rows, low_ranks = x.flatten(0, -2), []
        for name in names:
            rows, low_rank = self._down(name, rows)
            low_ranks.append(low_rank * self.scaling[name])
        y = self.base_layer(rows)
        for name, low_rank in zip(names, low_ranks, strict=True):
            y.addmm_(low_rank, self.get_parameter(f"lora_B.{name}.weight").to(y.dtype).T)
        return y.view(*x.shape[:-1], y.shape[1])

    def _down(self, name: str, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows for the base layer, and their projection to the adapter's rank."""
        down, dropout = self.lora_A[name], self.lora_dropout[name]
        if type(dropout) is nn.Identity and _autocast_dtype(rows) in (None, rows.dtype):
            return _Fork.apply(rows, down.get_parameter("weight").to(rows.dtype))
        return rows, down(dropout(rows))

    def _is_plain(self, x: Tensor, names: list[str]) -> bool:
        """Whether nothing can tell that modules go uncalled and the base's output is reused."""
        if self.disable_adapters or self.merged or x.is_nested or x.dim() < 2:
            return False
        if not ops.is_direct(x) or is_hooked(self.base_layer):
            return False
        casts = torch.is_autocast_enabled(x.device.type)
        return not any(name in self.lora_variant for name in names) and all(
            type(half) is nn.Linear
            and half.bias is None
            and ops.is_direct(half.weight)
            and (casts or half.weight.dtype == x.dtype)
            and not is_hooked(half)
            for name in names
            for half in (self.lora_A[name], self.lora_B[name])
        )

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Let peft merge into an fp32 copy of the weight, and requantize that in place."""
        names = check_adapters_to_merge(self, adapter_names)
        if not names:
            return
        frozen: Any = self.base_layer
        if isinstance(frozen, SparseLayer):
            raise ValueError(
                "an adapter's update is dense, so it cannot be merged into a block-sparse layer; "
                "keep the adapter unmerged"
            )
        before = _values(frozen)
        wide = nn.Linear(1, 1, device="meta")
        wide.weight, wide.bias = nn.Parameter(before.clone(), requires_grad=False), frozen.bias
        self.base_layer = wide
        try:
            super().merge(safe_merge, names)
        finally:
            self.base_layer = frozen
        frozen.load_state_dict({"weight": wide.weight}, strict=False)
        wanted, got = wide.weight - before, _values(frozen) - before
        if (wanted * got).sum() < _LEAST_KEPT * wanted.square().sum():
            warnings.warn(
                "rounding to FP8 lost much of a merged adapter, whose update is smaller than the "
                "steps between FP8 values; keep it unmerged, or merge it before quantizing",
                stacklevel=1,
            )

    def unmerge(self) -> None:
        if self.merged:
            raise RuntimeError(
                "merging requantized the weight, which cannot be undone; load the base model again"
            )
        super().unmerge()


class _Fork(torch.autograd.Function):
    """`x` itself and `x @ down.T`. Backward adds to the gradient that the base layer has just
    made, where autograd would write a second one and sum the two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, down)
        same = x.view_as(x)
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(same)
            ctx.set_materialize_grads(False)
        return same, x @ down.T

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dlow: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if dlow is None:
            return None, None
        (x, down), (needs_dx, needs_ddown) = ctx.saved_tensors, ctx.needs_input_grad
        return dx.addmm_(dlow, down) if needs_dx else None, dlow.T @ x if needs_ddown else None


def _values(layer: FrozenLayer) -> Tensor:
    matrix = ops.dequantize(layer._operand(), torch.float32)
    return matrix.T if layer._stores_transposed else matrix
