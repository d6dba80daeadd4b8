"""`freeze` and `unfreeze`. Both check everything first, so a failure changes nothing."""

from collections.abc import Callable, Iterable

from torch import nn

from lineal import checkpoint
from lineal.model.conversion import Model, adopt_packed
from lineal.nn import freezing, selection, thawing
from lineal.nn.linear import QuantizedLayer
from lineal.nn.module import HOLDERS, QuantizedModule, is_frozen, quantized_layers
from lineal.nn.selection import NOTE
from lineal.nn.stored import codes_in

_Place = tuple[QuantizedModule, str]
"""A layer, and the name of one of its weights."""


def freeze(model: Model) -> Model:
    """Make the quantized weights of a converted model the only copy, in place, and return it.

    The outputs keep their bits. Gradients still reach inputs and biases, but not the weights.
    A weight that is tied to a module that stays unfrozen, such as an embedding, stays tied.
    What peft trains stays trainable.
    """
    converted, adapters = quantized_layers(model, "freeze"), selection.adapters(model)
    for layer in adapters.keys() & converted.values():
        layer.__dict__[NOTE] = f"not frozen: {adapters[layer]}"
    layers = {
        name: layer
        for name, layer in converted.items()
        if layer.recipe.format != "none" and layer not in adapters
        if _places([layer], frozen=False)
    }
    for name, layer in layers.items():
        freezing.require_changeable(name or "the layer", layer, "freeze")
    tied = selection.tied_elsewhere(model, set(layers.values()))
    for module, holder in tied.items():
        module.__dict__[NOTE] = f"not frozen: its weight is tied to {holder}"
    free = [layer for layer in layers.values() if layer not in tied]
    adopt_packed([*free])
    _replace_weights(_places(free, frozen=False), freezing.frozen_weight)
    freezing.take_sharded_states(model)
    checkpoint.keep_savable(model)
    return model


def unfreeze(model: Model) -> Model:
    """Make the frozen weights of `model` trainable Parameters again, in place, and return it.

    They hold the dequantized values. The layers keep their recipes, and forget any rule that a
    checkpoint gave for their inputs. A layer elsewhere that is tied to one of them stays tied, so
    it is unfrozen too. Make the optimizer afterwards.
    """
    layers = {n: m for n, m in quantized_layers(model, "unfreeze").items() if is_frozen(m)}
    for name, layer in layers.items():
        freezing.require_changeable(name or "the layer", layer, "unfreeze")
    own = _places(layers.values(), frozen=True)
    weights = set(map(_identity, own))
    tied = [place for place in _places(HOLDERS, frozen=True) if _identity(place) in weights]
    _replace_weights(own + tied, freezing.thawed_weight)
    for layer, _ in own + tied:
        thawing.note(layer)
        if isinstance(layer, QuantizedLayer):
            freezing.calibrate(layer, None, None)
    return model


def _places(layers: Iterable[QuantizedModule], *, frozen: bool) -> list[_Place]:
    return [
        (layer, name)
        for layer in layers
        for name, weight in layer._held().items()
        if (codes_in(weight) is not None) == frozen
    ]


def _identity(place: _Place) -> int:
    layer, name = place
    return id(layer._parameters[name])


def _replace_weights(
    places: list[_Place], replacement: Callable[[QuantizedModule, str], nn.Parameter]
) -> None:
    """Each weight is released before the next is made, so a model that fits can freeze."""
    made: dict[tuple[object, ...], nn.Parameter] = {}
    keys = {(m, n): (_identity((m, n)), m.recipe.format, m._stores_transposed) for m, n in places}
    for (layer, name), key in keys.items():
        if key not in made:
            made[key] = replacement(layer, name)
        freezing.set_weight(layer, made[key], name)
