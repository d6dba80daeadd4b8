"""`Linear`, and the mixin that turns any linear module into a quantized one in place."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lineal import ops
from lineal.core.formats import Scaling
from lineal.core.recipe import Recipe, as_recipe, weight_scaling
from lineal.nn import functional, state
from lineal.nn.cache import WeightCache
from lineal.nn.shared_input import shared_by


class QuantizedLayer(nn.Module):
    """Replaces the forward of the linear class that follows it in the bases."""

    weight: Tensor
    bias: Tensor | None
    _recipe: Recipe
    _weight_cache: WeightCache
    _plain_class: type[nn.Module] = nn.Linear
    _stores_transposed = False
    """Whether `weight` is [K, N], as in transformers' Conv1D."""
    _is_parallel = False
    """Whether this rank multiplies only by a part of `weight`, and exchanges the rest."""

    @property
    def recipe(self) -> Recipe:
        """How this layer computes. Assign a Recipe or a format's name to change it."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self._recipe = self._checked_recipe(as_recipe(recipe))

    def _checked_recipe(self, recipe: Recipe) -> Recipe:
        return recipe

    def _matrix(self) -> Tensor:
        """The weight as [N, K]."""
        return self.weight.T if self._stores_transposed else self.weight

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        """Apply the layer. `is_first_microbatch`: True refreshes the cached weight, False
        reuses it, and None caches nothing outside `reuse_weights`."""
        require_microbatch_flag(is_first_microbatch)
        weight = self.weight  # Read once: a parametrization computes it on every read.
        matrix = weight.T if self._stores_transposed else weight
        cached = None
        if self._weight_cache.begin_call(weight, is_first_microbatch):
            cached = functools.partial(self._cached_weight, weight, matrix)
        shared = shared_by(self)
        return functional.dense_linear(input, matrix, self.bias, self._recipe, cached, shared)

    def _cached_weight(
        self, weight: Tensor, matrix: Tensor, scaling: Scaling, columnwise: bool
    ) -> functional.Weight:
        copies = self._weight_cache.copies(
            weight, scaling, columnwise, transposed=self._stores_transposed
        )
        return functional.Weight(*copies, matrix)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"recipe={self._recipe}"]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._weight_cache.clear()
        return super()._apply(fn, recurse)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        self._weight_cache.clear()
        _, missing, _, errors = rest
        # As the last hook, this sees the keys as the user's own hooks have left them.
        with self.register_load_state_dict_pre_hook(
            lambda *_: self._load_weight(state_dict, prefix, metadata, missing)
        ):
            try:
                super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
            except state.CheckpointError as error:
                errors.append(str(error))

    def _load_weight(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], missing: list[str]
    ) -> None:
        """Dequantize a stored FP8 weight, which torch would copy without its scale."""
        if state.holds_quantized(state_dict, prefix):
            shape, scaling = self._matrix().shape, weight_scaling(self._recipe)
            stored = state.take_operand(state_dict, prefix, metadata, shape, scaling)
            values = ops.dequantize(stored, torch.float32).to(self.weight.dtype)
            state_dict[prefix + "weight"] = values.T if self._stores_transposed else values

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Classes made by `convert` have no importable name, so a pickle rebuilds them."""
        mixin = type(self).__dict__.get("_mixin")
        if mixin is None:
            return super().__reduce_ex__(protocol)  # type: ignore[return-value]
        return _new_layer, (mixin, self._plain_class, state.FORMAT_VERSION), self.__getstate__()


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


def require_microbatch_flag(flag: object) -> None:
    if flag is not None and not isinstance(flag, bool):
        raise TypeError(f"is_first_microbatch is a {type(flag).__name__}; pass True, False or None")


def conv1d_base(cls: type) -> type | None:
    """transformers' Conv1D, if `cls` is one; found by name, so that it need not be imported."""
    for base in cls.__mro__:
        if base.__name__ == "Conv1D" and base.__module__.startswith("transformers."):
            return base
    return None


@functools.cache
def layer_class(mixin: type, plain_class: type) -> type[QuantizedLayer]:
    """The subclass of `plain_class` that behaves as `mixin`; `isinstance` checks keep working."""
    if mixin is QuantizedLayer and plain_class is nn.Linear:
        return Linear
    bases: tuple[type, ...] = (plain_class,)
    if issubclass(plain_class, nn.Linear) and not issubclass(plain_class, Linear):
        bases = (Linear,) if plain_class is nn.Linear else (Linear, plain_class)
    if issubclass(plain_class, Linear):
        # A user's subclass comes first, so that its own forward still runs.
        bases = (plain_class, mixin)
    elif not issubclass(bases[0], mixin):
        bases = (mixin, *bases)
    prefix = "Quantized" if mixin is QuantizedLayer else mixin.__name__.removesuffix("Layer")
    attributes = {
        "__module__": __name__,
        "_mixin": mixin,
        "_plain_class": plain_class,
        "_stores_transposed": conv1d_base(plain_class) is not None,
    }
    return type(prefix + plain_class.__name__, bases, attributes)


def _new_layer(mixin: type, plain_class: type, version: int) -> Any:
    """Pickles name this function, so it keeps its name, module and arguments."""
    state.require_known_version(version, "this pickled layer")
    return object.__new__(layer_class(mixin, plain_class))


def make_quantized(module: nn.Module, recipe: Recipe) -> None:
    """Change the module's class in place, which keeps its hooks, Parameters and aliases."""
    if not isinstance(module, QuantizedLayer):
        plain_class: type = type(module)
        module.__class__ = layer_class(QuantizedLayer, plain_class)
        module.__dict__["_weight_cache"] = WeightCache()
    module.__dict__["_recipe"] = recipe


def change_class(layer: QuantizedLayer, mixin: type) -> None:
    """Give a converted layer another mixin, on the class that it had before it was converted."""
    made_by_convert = "_mixin" in type(layer).__dict__ or type(layer) is Linear
    plain_class: type = layer._plain_class if made_by_convert else type(layer)
    layer.__class__ = layer_class(mixin, plain_class)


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
    such as one through `.data` or to FSDP2's shards, is not: make it outside the scope.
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
