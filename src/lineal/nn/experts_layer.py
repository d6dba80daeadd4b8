"""The class that `convert` gives to a module with transformers' interface for experts.

It replaces the module's forward. So no config or registry is touched, which other models share,
and which `generate` switches between implementations.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lineal.core.formats import UNSCALED
from lineal.core.recipe import Recipe
from lineal.core.versions import PICKLE_VERSION, require_known_version
from lineal.nn import distributed_forward, experts, state, thawing
from lineal.nn.cache import WeightCache
from lineal.nn.hooks import has_global_hooks, is_hooked
from lineal.nn.module import QuantizedModule, change_class
from lineal.nn.weight import Adapter, Weight, weight_of

INTERFACE = "transformers.integrations.moe"
NO_TENSOR_SCALE = (
    'experts have no "fp8-tensor" format, in which one would set the scale of all; give them "fp8"'
)
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
}
_TOP_SETTINGS = ("num_experts_per_tok", "top_k_experts", "moe_topk")


class QuantizedExperts(QuantizedModule):
    """Holds two stacks [E, N, K], or [E, K, N] if it stores them transposed."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    act_fn: Callable[[Tensor], Tensor]
    _apply_gate: Callable[[Tensor], Tensor]
    _weight_caches: dict[str, WeightCache]

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        adapters: dict[str, tuple[Tensor, Tensor, Adapter]] | None = None,
    ) -> Tensor:
        """`adapters` has, under a stack's name, the halves of a low-rank update to it."""
        stacks, adapters = [], adapters or {}
        for name, x in zip(self._weight_caches, (hidden_states, None), strict=True):
            weight = self._weight(name, x)
            stacks.append(weight.adapted(*adapters[name]) if name in adapters else weight)
        return self._run(hidden_states, top_k_index, top_k_weights, *stacks)

    def _weight(self, name: str, x: Tensor | None) -> Weight:
        """None stands for an input that is yet to be made."""
        stack, cache = getattr(self, name), self._weight_caches[name]
        if name not in self._parameters:
            _refuse_added_update(self._modules.get("parametrizations"), name)
        weight = self._uncached(name, stack)
        if weight.master is None or not cache.begin_call(stack, None):
            return weight
        needs_dx = torch.is_grad_enabled() and (x is None or x.requires_grad)
        # Each call gets a new view of a rank's shard, but the copies are those of its Parameter.
        held = stack if type(stack) is nn.Parameter else next(iter(cache.shards.values()), stack)
        return cache.filled(weight, held, needs_dx)

    def _uncached(self, name: str, stack: Tensor) -> Weight:
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        return weight_of(stack, bias, self._recipe, transposed=self.is_transposed)

    def _run(self, x: Tensor, index: Tensor, weights: Tensor, up: Weight, down: Weight) -> Tensor:
        if up.form.scaling is UNSCALED and up.form.adapter is None and down.form.adapter is None:
            return super().forward(x, index, weights)
        after: Any = None
        if getattr(self, "has_post_expert_norm", False):
            after = self._apply_post_expert_norm
        return experts.run(x, index, weights, up, down, self._gate(), after).to(x.dtype)

    def _gate(self) -> str | Callable[[Tensor], Tensor]:
        """The activation's name, if the gate is known to be `activation(gate) * up` of two halves.
        Any other layout, such as an interleaved one, comes with a method of its own."""
        if not self.has_gate:
            return self.act_fn
        is_usual = type(self)._apply_gate.__module__ == INTERFACE
        if is_usual and "_apply_gate" not in self.__dict__:
            return _name_of(self.act_fn) or self._apply_gate
        return self._apply_gate

    def _describe(self, tokens: int) -> str:
        """The kernel for so many tokens, in words for `explain`."""
        if self._recipe.format == "none":
            return "transformers' own implementation"
        stacks = {name: getattr(self, name) for name in self._weight_caches}
        with torch.no_grad():
            up, down = (self._uncached(n, x) for n, x in stacks.items())
        rows, like = tokens * experts_per_token(self), stacks["down_proj"]
        return experts.describe(up, down, self._gate(), rows, like.dtype, like.device)

    @property
    def _stores_transposed(self) -> bool:  # type: ignore[override]
        return self.is_transposed

    def _caches(self) -> dict[str, WeightCache]:
        return self._weight_caches

    def _owns_shard(self, weight: Any) -> bool:
        """Expert parallelism looks its shards up on each call."""
        return not getattr(self, "_is_fsdp_managed_module", False)

    def _prepare_state(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.prepare_stacks(self, state_dict, prefix, *rest)

    def _checked_recipe(self, recipe: Recipe) -> Recipe:
        if recipe.format == "fp8-tensor":
            raise ValueError(NO_TENSOR_SCALE)
        return super()._checked_recipe(recipe)

    def __getattr__(self, name: str) -> Any:
        thawing.before_read(self)
        return super().__getattr__(name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The class has no importable name, so a pickle rebuilds it."""
        return _new_instance, (self._plain_class, PICKLE_VERSION), self.__getstate__()


def _refuse_added_update(parametrizations: Any, name: str) -> None:
    if any(type(p).__module__.startswith("peft.") for p in getattr(parametrizations, name, ())):
        raise RuntimeError(
            f"peft adds its update to {name}, where quantization would round it away; call "
            "lineal.convert on a module that contains the adapters, and not on the experts alone"
        )


def _name_of(activation: Any) -> str | None:
    if activation is F.silu:
        return "silu"
    name = _ACTIVATIONS.get(f"{type(activation).__module__}.{type(activation).__name__}")
    return None if name is None or is_hooked(activation) or has_global_hooks() else name


def is_experts(module: nn.Module) -> bool:
    """Whether the module's class has the decorator `use_experts_implementation`."""
    flags = {"has_gate", "has_bias", "is_transposed"}
    return hasattr(type(module), "_apply_gate") and flags <= vars(module).keys()


def stack_names(module: nn.Module) -> tuple[str, str]:
    """The names of the first and the second projection of converted or plain experts."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def experts_per_token(module: nn.Module) -> int:
    """By the config; the most, if that has a number for each layer."""
    top = next(filter(None, (getattr(module.config, name, None) for name in _TOP_SETTINGS)), 1)
    return top if isinstance(top, int) else max(top)


@functools.cache
def _experts_class(plain_class: type) -> type[QuantizedExperts]:
    attributes = {"__module__": __name__, "_plain_class": plain_class}
    return type(f"Quantized{plain_class.__name__}", (QuantizedExperts, plain_class), attributes)


def _new_instance(plain_class: type, version: int) -> Any:
    """Pickles name this function, so it keeps its name, module and arguments."""
    require_known_version(version, "these pickled experts", PICKLE_VERSION)
    return object.__new__(_experts_class(plain_class))


def make_experts(module: Any, recipe: Recipe) -> QuantizedExperts:
    """`make_quantized` for a module of experts."""
    if not isinstance(module, QuantizedExperts):
        caches = {name: WeightCache() for name in stack_names(module)}
        plain_class: type = type(module)
        change_class(module, _experts_class(plain_class), _weight_caches=caches)
        distributed_forward.follow_class(module)
    module._recipe = recipe
    return module
