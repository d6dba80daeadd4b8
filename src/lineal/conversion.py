"""`convert` and `freeze`. Both check everything first, so a failure changes nothing."""

import warnings
from typing import TypeVar

from torch import Tensor, nn

from lineal import ops, selection
from lineal.formats import UNSCALED, require_float_tensor
from lineal.nn.frozen import FrozenLayer, make_frozen, pack
from lineal.nn.linear import QuantizedLayer, make_quantized, quantized_layers, require_module
from lineal.recipe import Recipe, as_recipe, weight_scaling

Model = TypeVar("Model", bound=nn.Module)

NOTE = "_lineal_note"
"""The attribute in which a layer keeps why it was left as it is, for `explain`."""


def convert(
    model: Model,
    recipe: Recipe | str = "fp8",
    *,
    skip: selection.Globs = (),
    include: selection.Globs = (),
) -> Model:
    """Make the linear layers of `model` compute by `recipe`, in place, and return it.

    Parameters, hooks and the `state_dict` stay as they are. The output head and
    mixture-of-experts routers are left alone; `lineal.explain` lists every layer.

    Args:
        skip: globs of module names to leave as they are. A match covers the modules below it.
        include: globs that bring in a head or a router. `skip` wins over `include`.
    """
    require_module(model)
    recipe = as_recipe(recipe)
    layers = selection.linears(model)
    skipped = selection.matching(layers, skip, "skip")
    included = selection.matching(layers, include, "include")
    left = {
        layer: f"{reason}; name it in include= to convert it"
        for layer, reason in selection.sensitive(model).items()
        if layer not in included and not isinstance(layer, QuantizedLayer)
    }
    left |= selection.obstacles(model) | dict.fromkeys(skipped, "it matches skip=")
    chosen = [layer for layer in layers if layer not in left]

    for layer in chosen:
        name = layers[layer][0] or "the layer"
        if isinstance(layer, FrozenLayer):
            layer._checked_recipe(recipe)
        else:
            require_float_tensor(f"the weight of {name}", layer.weight)
    if not chosen:
        warnings.warn(
            "convert changed no layer; print(lineal.explain(model)) says why", stacklevel=2
        )

    for layer in layers:
        if layer not in left:
            layer.__dict__.pop(NOTE, None)
            make_quantized(layer, recipe)
        elif not isinstance(layer, QuantizedLayer):
            layer.__dict__[NOTE] = left[layer]
    for layer in bypassed_layers(model):
        layer.register_forward_pre_hook(_must_be_called)
    return model


def freeze(model: Model) -> Model:
    """Make the quantized weights of a converted model the only copy, in place, and return it.

    The outputs keep their bits. Gradients still reach inputs and biases, but not the weights.
    A weight that is tied to a module that stays unfrozen, such as an embedding, stays tied.
    """
    layers = {
        name: layer
        for name, layer in quantized_layers(model, "freeze").items()
        if not isinstance(layer, FrozenLayer) and weight_scaling(layer.recipe) != UNSCALED
    }
    for name, layer in layers.items():
        _require_freezable(name or "the layer", layer)
    tied = _tied_elsewhere(model, set(layers.values()))

    # Each original is released before the next is quantized, so a model that fits can freeze.
    packed: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}
    keys = {layer: (id(layer.weight), *_layout(layer)) for layer in layers.values()}
    for layer, key in keys.items():
        if layer in tied:
            layer.__dict__[NOTE] = f"not frozen: its weight is tied to {tied[layer]}"
            continue
        if key not in packed:
            packed[key] = pack(ops.quantize_one(layer._matrix(), weight_scaling(layer.recipe)))
        make_frozen(layer, packed[key])
    return model


def _layout(layer: QuantizedLayer) -> tuple[str, bool]:
    return layer.recipe.format, layer._stores_transposed


def _require_freezable(name: str, layer: QuantizedLayer) -> None:
    weight = layer._parameters.get("weight")
    if weight is None:
        raise ValueError(
            f"the weight of {name} is computed from other tensors; remove its parametrization "
            "or pruning hook before freeze"
        )
    if type(weight) is not nn.Parameter:
        raise TypeError(
            f"the weight of {name} is a {type(weight).__name__}; freeze takes plain Parameters, "
            "so call it before sharding or wrapping the weights"
        )
    require_float_tensor(f"the weight of {name}", weight)


def _tied_elsewhere(model: nn.Module, freezing: set[QuantizedLayer]) -> dict[QuantizedLayer, str]:
    holders = {
        id(parameter): f"{module_name}.{name}".lstrip(".")
        for module_name, module in model.named_modules()
        if module not in freezing
        for name, parameter in module.named_parameters(recurse=False)
    }
    return {layer: holders[id(layer.weight)] for layer in freezing if id(layer.weight) in holders}


def bypassed_layers(model: nn.Module) -> list[nn.Module]:
    """In eval mode nn.TransformerEncoderLayer bypasses its linears, unless one has a hook."""
    return [
        layer
        for module in model.modules()
        if isinstance(module, nn.TransformerEncoderLayer)
        for layer in module.children()
        if isinstance(layer, QuantizedLayer)
        and _must_be_called not in layer._forward_pre_hooks.values()
    ]


def _must_be_called(module: nn.Module, arguments: object) -> None:
    """A hook that works by being there. Pickles name it, so it keeps its name and module."""
