"""`freeze` and `unfreeze`. Both check everything first, so a failure changes nothing."""

from collections.abc import Callable, Iterable

from torch import nn

from lineal import checkpoint
from lineal.model.conversion import Model, adopt_packed
from lineal.nn import freezing, selection, thawing
from lineal.nn.linear import HOLDERS, QuantizedLayer, held_by, is_frozen, quantized_layers
from lineal.nn.selection import NOTE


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
        if not is_frozen(layer) and layer.recipe.format != "none" and layer not in adapters
    }
    for name, layer in layers.items():
        freezing.require_changeable(name or "the layer", layer, "freeze")
    tied = selection.tied_elsewhere(model, set(layers.values()))
    for module, holder in tied.items():
        module.__dict__[NOTE] = f"not frozen: its weight is tied to {holder}"
    free = [layer for layer in layers.values() if layer not in tied]
    adopt_packed([*free])
    _replace_weights(free, freezing.frozen_weight)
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
    weights = {id(held_by(layer)) for layer in layers.values()}
    thawed = dict.fromkeys([*layers.values(), *(m for m in HOLDERS if id(held_by(m)) in weights)])
    _replace_weights(thawed, freezing.thawed_weight)
    for layer in thawed:
        freezing.calibrate(layer, None, None)
        thawing.note(layer)
    return model


def _replace_weights(
    layers: Iterable[QuantizedLayer], replacement: Callable[[QuantizedLayer], nn.Parameter]
) -> None:
    """Each weight is released before the next is made, so a model that fits can freeze."""
    made: dict[tuple[object, ...], nn.Parameter] = {}
    keys = {m: (id(held_by(m)), m.recipe.format, m._stores_transposed) for m in layers}
    for layer, key in keys.items():
        if key not in made:
            made[key] = replacement(layer)
        freezing.set_weight(layer, made[key])
