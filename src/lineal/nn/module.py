"""What linear layers and experts share: a recipe, and named weights that are master or frozen."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lineal.core.recipe import Recipe, as_recipe
from lineal.core.versions import CheckpointError
from lineal.nn import thawing
from lineal.nn.cache import WeightCache
from lineal.nn.code_operators import keeping_codes
from lineal.nn.functional import is_sharded
from lineal.nn.stored import StoredWeight, codes_in

HOLDERS: "weakref.WeakSet[QuantizedModule]" = weakref.WeakSet()
"""Layers that were given a weight or copied, among which a part of a model finds its ties."""


class QuantizedModule(nn.Module):
    """Replaces the forward of the class that follows it in the bases.

    A weight is frozen if it is a `StoredWeight`.
    """

    _recipe: Recipe
    _plain_class: type[nn.Module]
    _stores_transposed: bool
    """Whether a matrix is held as [K, N], as in transformers' Conv1D."""

    def _caches(self) -> dict[str, WeightCache]:
        """The cache of each weight, under the name of its Parameter."""
        raise NotImplementedError

    def _owns_shard(self, weight: Any) -> bool:
        """Whether this DTensor may be replaced, since no wrapper such as FSDP2 refers to it."""
        raise NotImplementedError

    def _prepare_state(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Bring the weights in `state_dict` to the form that this module holds."""
        raise NotImplementedError

    def _held(self) -> dict[str, nn.Parameter | None]:
        """Each weight's Parameter. None for one that is computed from other tensors."""
        return {name: self._parameters.get(name) for name in self._caches()}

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
        return recipe

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            HOLDERS.add(self)
            if is_sharded(value) and name in self._caches():
                self._caches()[name].watch(value)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        notes = [super().extra_repr(), f"recipe={self._recipe}", "frozen" * is_frozen(self)]
        return ", ".join(filter(None, notes))

    def _clear_caches(self) -> None:
        for cache in self._caches().values():
            cache.clear()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Codes and scales follow the module's device, and outlive its casts."""
        self._clear_caches()
        with keeping_codes():
            stored = {
                name: _converted(weight, fn)
                for name, weight in self._held().items()
                if isinstance(weight, StoredWeight)
            }
            self._parameters.update(dict.fromkeys(stored))
            try:
                return super()._apply(fn, recurse)
            finally:
                self._parameters.update(stored)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        self._clear_caches()
        # As the last hook, this sees the keys as the user's own hooks have left them.
        with self.register_load_state_dict_pre_hook(type(self)._prepare_state):
            try:
                super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
            except CheckpointError as error:
                rest[-1].append(str(error))

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        HOLDERS.add(self)
        if thawing.THAWED in attributes:
            thawing.note(self)


def _converted(weight: Any, fn: Callable[[Tensor], Tensor]) -> Any:
    """torch would swap the tensor, which it cannot do once a compiler has seen it."""
    with torch.no_grad():
        new = fn(weight)
    if new.is_meta != weight.is_meta:
        return nn.Parameter(new, weight.requires_grad)
    weight.data = new
    return weight


def change_class(module: Any, cls: type[QuantizedModule], **attributes: Any) -> None:
    """In place, which keeps the module's hooks, Parameters and aliases. Its recipe is "none"."""
    module.__class__ = cls
    module.__dict__.update(attributes, _recipe=as_recipe("none"))
    if "_old_forward" in module.__dict__:
        # A device map's hook keeps the method of the class that the module had before.
        module.__dict__["_old_forward"] = cls.forward.__get__(module)
    for name, weight in module._held().items():
        if is_sharded(weight):
            module._caches()[name].watch(weight)


def is_frozen(layer: nn.Module) -> bool:
    if not isinstance(layer, QuantizedModule):
        return False
    return any(codes_in(weight) is not None for weight in layer._held().values())


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")


def quantized_layers(model: nn.Module, action: str) -> dict[str, QuantizedModule]:
    require_module(model)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, QuantizedModule)}
    if not layers:
        raise ValueError(f"the model has no layer to {action}; call lineal.convert(model) first")
    return layers


@contextmanager
def reuse_weights(model: nn.Module) -> Iterator[None]:
    """Quantize each weight of `model` once for all the calls inside this scope.

    Optimizer steps, `load_state_dict`, `.to()` and in-place operations are noticed. A raw write,
    such as one through `.data`, is not: make it outside the scope.
    """
    layers = quantized_layers(model, "reuse").values()
    caches = [cache for layer in layers for cache in layer._caches().values()]
    for cache in caches:
        cache.clear()
        cache.open_scopes += 1
    try:
        yield
    finally:
        for cache in caches:
            cache.clear()
            cache.open_scopes -= 1
