"""The layer: `Linear`, and the mixin that gives any linear module the same parts in place."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lineal.core.blocks import describe, mask_of, require_block_fits
from lineal.core.pattern import Pattern
from lineal.core.recipe import Recipe, as_recipe
from lineal.core.versions import PICKLE_VERSION, CheckpointError, require_known_version
from lineal.nn import functional, sparsity, state, thawing
from lineal.nn.cache import WeightCache
from lineal.nn.callers import is_in_plain_save
from lineal.nn.code_operators import keeping_codes
from lineal.nn.shared_input import SharedInput, shared_by
from lineal.nn.sparse_weight import is_packed, unpack
from lineal.nn.sparsity import BLOCKS
from lineal.nn.stored import StoredWeight, codes_in
from lineal.nn.weight import InputRule, Weight, weight_of

HOLDERS: "weakref.WeakSet[QuantizedLayer]" = weakref.WeakSet()
"""Layers that were given a weight or copied, among which a part of a model finds its ties."""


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
        """Why this gate, up and down cannot run as one chain."""

    def run(
        self,
        layers: Sequence["QuantizedLayer"],
        x: Tensor,
        weights: Sequence[Weight],
        activation: str | None,
        shared: SharedInput | None,
    ) -> Tensor:
        """`chain.run` for these layers, the first of which has this sharding."""


class QuantizedLayer(nn.Module):
    """Replaces the forward of the linear class that follows it in the bases.

    It is frozen if its weight is a `StoredWeight`. Each other feature is a part, or None.
    """

    weight: Tensor
    bias: Tensor | None
    _recipe: Recipe
    _weight_cache: WeightCache
    _pattern: Pattern | None = None
    """With one, the layer holds the kept blocks of its [N, K] weight, as `weight_blocks`."""
    _input_rule: InputRule | None = None
    _sharding: Sharding | None = None
    _plain_class: type[nn.Module] = nn.Linear
    _stores_transposed = False
    """Whether `weight` is [K, N], as in transformers' Conv1D."""

    @property
    def recipe(self) -> Recipe:
        """How this layer computes. Assign a Recipe or a format's name to change it."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self._recipe = self._checked_recipe(as_recipe(recipe))

    def _checked_recipe(self, recipe: Recipe) -> Recipe:
        if is_frozen(self) and recipe.format != self._recipe.format:
            raise ValueError(
                f"a layer frozen as {self._recipe.format!r} cannot become {recipe.format!r}; "
                "call lineal.unfreeze first, or convert the model from its original weights"
            )
        if (pattern := sparsity.pattern_of(self)) is not None:
            require_block_fits(pattern.block, recipe)
        return recipe

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        """Apply the layer. `is_first_microbatch`: True refreshes the cached weight, False
        reuses it, and None caches nothing outside `reuse_weights`."""
        if is_first_microbatch is not None and not isinstance(is_first_microbatch, bool):
            kind = type(is_first_microbatch).__name__
            raise TypeError(f"is_first_microbatch is a {kind}; pass True, False or None")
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
        if name in ("weight", BLOCKS) and functional.is_sharded(value):
            self._weight_cache.watch(value)
        if name in ("weight", BLOCKS):
            HOLDERS.add(self)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        pattern = sparsity.pattern_of(self)
        notes = [super().extra_repr(), f"recipe={self._recipe}", "frozen" * is_frozen(self)]
        notes += [describe(pattern) if pattern else "", str(self._input_rule or "")]
        return ", ".join(filter(None, notes))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Codes, scales and the pattern follow the layer's device, and outlive its casts."""
        self._weight_cache.clear()
        name, held, input_scale = weight_name(self), held_by(self), self._buffers.get("input_scale")
        with keeping_codes():
            if isinstance(held, StoredWeight):
                held = _converted(held, fn)
                self._parameters[name] = None
            try:
                super()._apply(fn, recurse)
            finally:
                if isinstance(held, StoredWeight):
                    self._parameters[name] = held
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

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        self._weight_cache.clear()
        # As the last hook, this sees the keys as the user's own hooks have left them.
        with self.register_load_state_dict_pre_hook(state.prepare):
            try:
                super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
            except CheckpointError as error:
                rest[-1].append(str(error))

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(super().__getstate__())
        return attributes if self._pattern is None else sparsity.with_mask(attributes)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        HOLDERS.add(self)
        if thawing.THAWED in attributes:
            thawing.note(self)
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


def _converted(weight: StoredWeight, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """torch would swap the tensor, which it cannot do once a compiler has seen it."""
    with torch.no_grad():
        new = fn(weight)
    if new.is_meta != weight.is_meta:
        return nn.Parameter(new, weight.requires_grad)
    weight.data = new
    return weight


def weight_name(layer: nn.Module) -> str:
    return "weight" if getattr(layer, "_pattern", None) is None else BLOCKS


def held_by(layer: nn.Module) -> nn.Parameter | None:
    """The Parameter with a linear layer's weight or kept blocks. None if that is computed."""
    return layer._parameters.get(weight_name(layer))


def is_frozen(layer: nn.Module) -> bool:
    return isinstance(layer, QuantizedLayer) and codes_in(held_by(layer)) is not None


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
        module.__class__ = layer_class(plain_class)
        module.__dict__.update(_weight_cache=WeightCache(), _recipe=as_recipe("none"))
        if "_old_forward" in module.__dict__:
            # A device map's hook keeps the method of the class that the layer had before.
            module.__dict__["_old_forward"] = type(module).forward.__get__(module)
    layer: Any = module
    layer._recipe = recipe or layer._recipe
    if functional.is_sharded(held_by(layer)):
        layer._weight_cache.watch(held_by(layer))
    return layer


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")


def quantized_layers(model: nn.Module, action: str) -> dict[str, QuantizedLayer]:
    require_module(model)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, QuantizedLayer)}
    if not layers:
        raise ValueError(f"the model has no layer to {action}; call lineal.convert(model) first")
    return layers


@contextmanager
def reuse_weights(model: nn.Module) -> Iterator[None]:
    """Quantize each weight of `model` once for all the calls inside this scope.

    Optimizer steps, `load_state_dict`, `.to()` and in-place operations are noticed. A raw write,
    such as one through `.data`, is not: make it outside the scope.
    """
    caches = [layer._weight_cache for layer in quantized_layers(model, "reuse").values()]
    for cache in caches:
        cache.clear()
        cache.open_scopes += 1
    try:
        yield
    finally:
        for cache in caches:
            cache.clear()
            cache.open_scopes -= 1
