"""The layer: `Linear`, and the mixin that gives any linear module the same parts in place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from lineal.core.blocks import describe, mask_of, require_block_fits
from lineal.core.gate import Activation
from lineal.core.pattern import Pattern
from lineal.core.recipe import Recipe, as_recipe
from lineal.core.versions import PICKLE_VERSION, require_known_version
from lineal.nn import functional, sparsity, state, thawing
from lineal.nn.cache import WeightCache
from lineal.nn.callers import is_in_plain_save
from lineal.nn.module import QuantizedModule, change_class
from lineal.nn.shared_input import SharedInput, shared_by
from lineal.nn.siblings import ahead, made_ahead
from lineal.nn.sparse_weight import is_packed, unpack
from lineal.nn.sparsity import BLOCKS
from lineal.nn.stored import StoredWeight
from lineal.nn.weight import InputRule, Weight, weight_of


class Sharding(Protocol):
    """What `lineal.parallel` gives a layer of which this rank holds a part."""

    @property
    def mesh(self) -> Any: ...

    def local(
        self, layer: "QuantizedLayer", weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """This rank's parts of the layer's Parameters. A sparse weight is packed."""

    def follow_checkpoint(
        self, layer: "QuantizedLayer", key: str, weight: Tensor, sent: Pattern | None
    ) -> None:
        """Settle the layer's pattern for the weight that it is about to load, and that was `sent`
        with a pattern if it is from a sparse layer."""

    def local_shape(self) -> tuple[int, int]: ...

    def describe(self, layer: "QuantizedLayer") -> str: ...

    def mlp_obstacle(self, layers: Sequence["QuantizedLayer"]) -> str | None:
        """Why the layers of this MLP cannot run as one chain."""

    def run(
        self,
        layers: Sequence["QuantizedLayer"],
        x: Tensor,
        weights: Sequence[Weight],
        activation: Activation | None,
        shared: SharedInput | None,
    ) -> Tensor:
        """`chain.run` for these layers, the first of which has this sharding."""


class QuantizedLayer(QuantizedModule):
    """A linear layer. Each feature but being frozen is a part, or None."""

    weight: Tensor
    bias: Tensor | None
    _weight_cache: WeightCache
    _pattern: Pattern | None = None
    """With one, the layer holds the kept blocks of its [N, K] weight, as `weight_blocks`."""
    _input_rule: InputRule | None = None
    _sharding: Sharding | None = None
    _plain_class: type[nn.Module] = nn.Linear
    _stores_transposed = False

    def _caches(self) -> dict[str, WeightCache]:
        return {weight_name(self): self._weight_cache}

    def _owns_shard(self, weight: Any) -> bool:
        is_ours = self._sharding is not None and weight.device_mesh == self._sharding.mesh
        return is_ours or all(at.is_replicate() for at in weight.placements)

    def _prepare_state(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.prepare(self, state_dict, prefix, *rest)

    def _checked_recipe(self, recipe: Recipe) -> Recipe:
        super()._checked_recipe(recipe)
        if (pattern := sparsity.pattern_of(self)) is not None:
            require_block_fits(pattern.block, recipe)
        return recipe

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        """Apply the layer. `is_first_microbatch`: True refreshes the cached weight, False
        reuses it, and None caches nothing outside `reuse_weights`."""
        if is_first_microbatch is not None and not isinstance(is_first_microbatch, bool):
            kind = type(is_first_microbatch).__name__
            raise TypeError(f"is_first_microbatch is a {kind}; pass True, False or None")
        is_joined = not is_dynamo_compiling() and ahead.results
        if is_joined and (y := made_ahead(self, input)) is not None:
            return y
        weight, shared = self._weight(input, is_first_microbatch), shared_by(self, input)
        if self._sharding is None:
            return functional.apply(input, weight, shared)
        return self._sharding.run((self,), input, (weight,), None, shared)

    def _weight(self, x: Tensor | None, is_first_microbatch: bool | None = None) -> Weight:
        """The layer's part in a call on `x`. None stands for an input that is yet to be made."""
        # Module.__getattr__ would take a microsecond for each of them.
        parameters, pattern, rule = self._parameters, self._pattern, self._input_rule
        name = "weight" if pattern is None else BLOCKS
        held: Any = parameters[name] if name in parameters else getattr(self, name)
        tensor, bias = held, parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        transposed, input_scale = self._stores_transposed, None
        if self._sharding is not None:
            tensor, bias = self._sharding.local(self, tensor, bias)
        if pattern is not None:
            pattern = pattern.to(tensor.device)  # Offloading moves the blocks alone.
        elif type(tensor) is not StoredWeight and is_packed(tensor):
            tensor, pattern = unpack(tensor, "weight")
        if rule is not None:
            rule = None if self._recipe.weight_only else rule
            input_scale = self._buffers.get("input_scale") if rule else None
        weight = weight_of(tensor, bias, self._recipe, pattern, transposed, rule, input_scale)
        if weight.master is None or not self._weight_cache.begin_call(tensor, is_first_microbatch):
            return weight
        needs_dx = torch.is_grad_enabled() and (x is None or getattr(x, "requires_grad", False))
        return self._weight_cache.filled(weight, held, needs_dx)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and self._pattern is not None:
            return sparsity.weight_of_blocks(self)
        if name == sparsity.MASK and self._pattern is not None:
            return mask_of(self._pattern)
        thawing.before_read(self)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and self._pattern is not None:
            raise AttributeError(
                "a sparse layer's weight cannot be replaced; use load_state_dict, or assign it "
                "before lineal.sparse.sparsify"
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        pattern = sparsity.pattern_of(self)
        notes = [super().extra_repr(), pattern and describe(pattern), str(self._input_rule or "")]
        return ", ".join(filter(None, notes))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The input's scale and the pattern follow the layer's device, and outlive its casts."""
        input_scale = self._buffers.get("input_scale")
        super()._apply(fn, recurse)
        if input_scale is not None and self.input_scale.dtype != input_scale.dtype:
            self.input_scale: Tensor = input_scale.to(self.input_scale.device)
        if self._pattern is not None:
            sparsity.set_pattern(self, self._pattern)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._pattern is None:
            super()._save_to_state_dict(destination, prefix, keep_vars)
            return
        # The pattern comes before its blocks.
        destination.update({prefix + sparsity.HEADER: None, prefix + sparsity.MASK: None})
        super()._save_to_state_dict(destination, prefix, keep_vars)
        entries = sparsity.entries_of(self, destination.get(prefix + BLOCKS))
        destination.update({prefix + key: entry for key, entry in entries.items()})
        if is_in_plain_save():
            # Its from_pretrained would pass over the blocks, and leave the layer random.
            sparsity.widen(self, destination, prefix)

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(super().__getstate__())
        return attributes if self._pattern is None else sparsity.with_mask(attributes)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        if "_mask" in attributes:
            sparsity.set_pattern(self, sparsity.pop_pattern(self.__dict__))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Classes made by `convert` have no importable name, so a pickle rebuilds them."""
        plain_class = type(self).__dict__.get("_plain_class", type(self))
        return _new_instance, (plain_class, PICKLE_VERSION), self.__getstate__()


class Linear(QuantizedLayer, nn.Linear):  # type: ignore[misc]
    """An `nn.Linear` that computes its output and both gradients by `recipe`.

    The Parameters keep their dtype, and the weight is quantized on every call.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | str = "fp8",
    ) -> None:
        recipe = as_recipe(recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._recipe, self._weight_cache = recipe, WeightCache()


def weight_name(layer: nn.Module) -> str:
    return "weight" if getattr(layer, "_pattern", None) is None else BLOCKS


def held_by(layer: nn.Module) -> nn.Parameter | None:
    """The Parameter with a linear layer's weight or kept blocks. None if that is computed."""
    return layer._parameters.get(weight_name(layer))


def conv1d_base(cls: type) -> type | None:
    """transformers' Conv1D, if `cls` is one; found by name, so that it need not be imported."""
    for base in cls.__mro__:
        if base.__name__ == "Conv1D" and base.__module__.startswith("transformers."):
            return base
    return None


@functools.cache
def layer_class(plain_class: type) -> type[QuantizedLayer]:
    """The quantized subclass of `plain_class`, so that `isinstance` checks keep working."""
    if issubclass(plain_class, QuantizedLayer):
        return plain_class
    if plain_class is nn.Linear:
        return Linear
    mixin = Linear if issubclass(plain_class, nn.Linear) else QuantizedLayer
    attributes = {
        "__module__": __name__,
        "_plain_class": plain_class,
        "_stores_transposed": conv1d_base(plain_class) is not None,
    }
    return type(f"Quantized{plain_class.__name__}", (mixin, plain_class), attributes)


def _new_instance(plain_class: type, version: int) -> Any:
    """Pickles name this function, so it keeps its name, module and arguments."""
    require_known_version(version, "this pickled layer", PICKLE_VERSION)
    return object.__new__(layer_class(plain_class))


def make_quantized(module: nn.Module, recipe: Recipe | None = None) -> QuantizedLayer:
    """Change the module's class in place, which keeps its hooks, Parameters and aliases.

    Without a recipe, a layer keeps its own or gets "none".
    """
    if not isinstance(module, QuantizedLayer):
        plain_class: type = type(module)
        change_class(module, layer_class(plain_class), _weight_cache=WeightCache())
    layer: Any = module
    layer._recipe = recipe or layer._recipe
    return layer
