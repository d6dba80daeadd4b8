"""peft's LoRA layer, with its adapter as a part of the base layer's stage. This imports peft."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from lineal.core.recipe import as_recipe
from lineal.nn import functional, sparsity
from lineal.nn.callers import is_called_by
from lineal.nn.chain import autocast_dtype
from lineal.nn.codes import NO_SPARSE_MERGE
from lineal.nn.hooks import Wrapper, is_hooked, own_forward
from lineal.nn.linear import QuantizedLayer, conv1d_base
from lineal.nn.shared_input import shared_by
from lineal.nn.siblings import ahead, made_ahead
from lineal.nn.weight import Adapter, Weight, weight_of

_VARIANT = "has a variant of LoRA, such as DoRA"
_NOT_SHARDED = (
    "LoRA cannot run on a tensor-parallel layer that {}; use plain LoRA, or leave the layer out "
    "of the plan"
)


class AdaptedLinear(Wrapper, lora.Linear):
    """Adds the update inside the matmul that makes it, in both directions.

    peft's "all-linear" knows a wrapped layer by the word Linear in the name of its class.
    """

    _after_update: Callable[["AdaptedLinear"], None] | None = None
    """Tensor parallelism replicates each new adapter with this."""

    def update_layer(self, *args: Any, **kwargs: Any) -> None:
        base: Any = self.base_layer
        if getattr(base, "_sharding", None) is not None:
            if self.resolve_lora_variant(config=kwargs["config"]) is not None:
                raise ValueError(_NOT_SHARDED.format(_VARIANT))
            if isinstance(base, nn.Linear):  # peft has taken the shape of this rank's share.
                self.in_features, self.out_features = base.in_features, base.out_features
        super().update_layer(*args, **kwargs)
        if self._after_update is not None:
            self._after_update(self)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Before 0.22, peft would hand a replicated adapter to safetensors as a DTensor."""
        state = super().state_dict(*args, **kwargs)
        if self._after_update is not None and is_called_by("peft.utils.save_and_load", depth=32):
            for key, _ in self.named_parameters(kwargs.get("prefix", "").removesuffix(".")):
                value = state.get(key)
                if functional.is_sharded(value) and all(p.is_replicate() for p in value.placements):
                    state[key] = value.to_local()
        return state

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_joined = not is_dynamo_compiling() and ahead.results
        if is_joined and (y := made_ahead(self, x)) is not None:
            return y
        base: Any = self.base_layer
        sharding = getattr(base, "_sharding", None)
        reason = "gets more arguments than its input" if args or kwargs else self.obstacle()
        if reason is not None or not isinstance(x, Tensor):
            if sharding is not None and reason and self._active() and not self.merged:
                raise ValueError(_NOT_SHARDED.format(reason))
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
                return _VARIANT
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
        return weight.adapted(a, b, adapter)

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
        """peft would assign to `.data`, which a shard cannot follow."""
        names = check_adapters_to_merge(self, adapter_names)
        if not names:
            return
        self.require_dense()
        self._note_write()
        if functional.is_sharded(self.get_base_layer().weight):  # type: ignore[arg-type]
            self._merge_shard(safe_merge, [name for name in names if name in self.lora_A])
        else:
            super().merge(safe_merge, names)

    def require_dense(self) -> None:
        base: Any = self.base_layer
        sharding = vars(base).get("_sharding")
        if sparsity.pattern_of(base) or (sharding and sharding.pattern):
            raise ValueError(NO_SPARSE_MERGE)

    def _note_write(self) -> None:
        """peft writes through `.data`, which neither autograd nor `reuse_weights` notices."""
        base: Any = self.base_layer
        torch.autograd.graph.increment_version(base.weight)
        if isinstance(base, QuantizedLayer):
            base._weight_cache.clear()  # An inference tensor has no version.

    @torch.no_grad()
    def _merge_shard(self, safe_merge: bool, names: list[str]) -> None:
        weight: Any = self.base_layer.weight
        shard = weight.detach().to_local()
        total = shard.clone().float()
        for name in names:
            if name in self.lora_variant or self.lora_bias[name]:
                raise ValueError(
                    f"the adapter {name!r} is no plain LoRA, so it cannot be merged into a sharded "
                    "layer; save it, and merge it into a model that is not sharded"
                )
            update: Any = self.get_delta_weight(name)
            if safe_merge and not update.full_tensor().isfinite().all():
                raise ValueError(f"the adapter {name!r} is not finite; load an earlier one")
            total += update.redistribute(placements=weight.placements).to_local()
        shard.copy_(total)
        self.merged_adapters += names

    def unmerge(self) -> None:
        if self.merged:
            self._note_write()
        super().unmerge()


def is_adaptable(module: nn.Module) -> bool:
    return type(module) in (lora.Linear, AdaptedLinear)


def check_merge(tuner: Any) -> None:
    """peft asks this before it merges the first layer, so a refusal changes nothing."""
    type(tuner)._check_merge_allowed(tuner)
    for layer in tuner.modules():
        if isinstance(layer, AdaptedLinear):
            layer.require_dense()


def check_merges_first(model: nn.Module) -> None:
    """Pickles then name `check_merge`, so it keeps its name and module."""
    for tuner in model.modules():
        if isinstance(tuner, lora.LoraModel):
            vars(tuner)["_check_merge_allowed"] = functools.partial(check_merge, tuner)


def adapt_layers(model: nn.Module) -> list[AdaptedLinear]:
    """Give each of peft's plain LoRA layers this class, in place. Returns all that have it."""
    layers: list[Any] = [m for m in model.modules() if is_adaptable(m)]
    for layer in layers:
        layer.__class__ = AdaptedLinear
    return layers
