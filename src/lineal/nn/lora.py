"""peft's LoRA layer, with its adapter as a part of the base layer's stage. This imports peft."""

import warnings
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from lineal.core.recipe import as_recipe
from lineal.nn import functional, sparsity
from lineal.nn.chain import autocast_dtype
from lineal.nn.hooks import Wrapper, is_hooked, own_forward
from lineal.nn.linear import QuantizedLayer, conv1d_base
from lineal.nn.shared_input import shared_by
from lineal.nn.stored import codes_in
from lineal.nn.weight import Adapter, Weight, weight_of

_LEAST_KEPT = 0.8
"""The share of an adapter's update that must survive rounding for a merge to pass in silence."""


class AdaptedLora(Wrapper, lora.Linear):
    """Adds the update inside the matmul that makes it, in both directions."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base: Any = self.base_layer
        sharding = getattr(base, "_sharding", None)
        reason = "gets more arguments than its input" if args or kwargs else self.obstacle()
        if reason is not None or not isinstance(x, Tensor):
            if sharding is not None and self._active():
                raise ValueError(f"LoRA cannot run on a tensor-parallel layer that {reason}")
            return super().forward(x, *args, **kwargs)
        weight, shared = self._weight(x), shared_by(self, x)
        if functional.is_sharded(weight.master):
            return super().forward(x)
        if sharding is None:
            return functional.apply(x, weight, shared)
        return sharding.run((base,), x, (weight,), None, shared)

    def obstacle(self) -> str | None:
        base, names = self.base_layer, self._active()
        if self.merged:
            return "has a merged adapter"
        if is_hooked(base):
            return "has a hook on its base layer"
        if own_forward(base):
            return f"wraps a {type(base).__name__} with a forward of its own"
        for name in names:
            halves = self.lora_A[name], self.lora_B[name]
            if name in self.lora_variant or any(type(half) is not nn.Linear for half in halves):
                return "has a variant of LoRA, such as DoRA"
            if halves[1].bias is not None or any(
                map(is_hooked, (*halves, self.lora_dropout[name]))
            ):
                return "has an adapter with a bias or a hook"
            if self._dropout(name) is None or (len(names) > 1 and self._dropout(name)):
                return "has several adapters with dropout, or a dropout of its own"
        return None

    def _weight(self, x: Tensor | None) -> Weight:
        base, names = self.base_layer, self._active()
        if isinstance(base, QuantizedLayer):
            weight = base._weight(x)
        else:
            transposed = conv1d_base(type(base)) is not None
            weight = weight_of(base.weight, base.bias, as_recipe("none"), None, transposed)  # type: ignore[arg-type]
        if not names:
            return weight
        downs: Any = self.lora_A
        ups: Any = self.lora_B
        a, b, scaling = downs[names[0]].weight, ups[names[0]].weight, self.scaling[names[0]]
        if len(names) > 1:
            a = torch.cat([downs[name].weight * self.scaling[name] for name in names])
            b, scaling = torch.cat([ups[name].weight for name in names], 1), 1.0
        adapter = Adapter(scaling, self._dropout(names[0]) or 0.0, autocast_dtype(a) or a.dtype)
        form, master, bias, _, _, *rest = weight
        return Weight(form._replace(adapter=adapter), master, bias, a, b, *rest)

    def _active(self) -> list[str]:
        return (
            [] if self.disable_adapters else [n for n in self.active_adapters if n in self.lora_A]
        )

    def _dropout(self, name: str) -> float | None:
        dropout = self.lora_dropout[name]
        if type(dropout) is nn.Dropout:
            return dropout.p if dropout.training else 0.0
        return 0.0 if type(dropout) is nn.Identity else None

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Let peft merge into an fp32 copy of a frozen weight, and requantize that in place."""
        names, base = check_adapters_to_merge(self, adapter_names), self.base_layer
        if names and sparsity.pattern_of(base) is not None:
            raise ValueError(
                "an adapter's update is dense, so it cannot be merged into a block-sparse layer; "
                "keep the adapter unmerged"
            )
        codes = codes_in(base.weight)  # type: ignore[arg-type]
        if not names or codes is None:
            return super().merge(safe_merge, names)
        before = codes.dequantize(torch.float32)
        wide = nn.Linear(1, 1, device="meta")
        wide.weight, wide.bias = nn.Parameter(before.clone(), requires_grad=False), base.bias  # type: ignore[assignment]
        self.base_layer = wide
        try:
            super().merge(safe_merge, names)
        finally:
            self.base_layer = base
        codes.detach().copy_(wide.weight)
        wanted, got = wide.weight - before, codes.dequantize(torch.float32) - before
        if (wanted * got).sum() < _LEAST_KEPT * wanted.square().sum():
            warnings.warn(
                "rounding to FP8 lost much of a merged adapter, whose update is smaller than the "
                "steps between FP8 values; keep it unmerged, or merge it before quantizing",
                stacklevel=1,
            )

    def unmerge(self) -> None:
        if self.merged and codes_in(self.base_layer.weight) is not None:  # type: ignore[arg-type]
            raise RuntimeError(
                "merging requantized the weight, which cannot be undone; load the base model again"
            )
        super().unmerge()


def adapt_layers(model: nn.Module) -> list[AdaptedLora]:
    """Give each of peft's plain LoRA layers this class, in place. Returns all that have it."""
    layers: list[Any] = [m for m in model.modules() if type(m) in (lora.Linear, AdaptedLora)]
    for layer in layers:
        layer.__class__ = AdaptedLora
    return layers
