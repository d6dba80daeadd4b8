"""LoRA with lineal's layers. peft trains them as they are; `adapt` adds speed."""

from lineal.model.conversion import Model
from lineal.nn.lora import AdaptedLinear, adapt_layers, check_merges_first
from lineal.nn.lora_notice import is_on_parameter
from lineal.nn.module import require_module

__all__ = ["adapt"]

FrozenLora = AdaptedLinear
"""Pickles of format version 1 name it."""


def adapt(model: Model) -> Model:
    """Make the LoRA adapters of `model` parts of their base layers, in place, and return it.

    A step then makes fewer passes over the activations, and `fuse` takes MLPs with adapters.
    The `state_dict` and saved adapters stay peft's own.
    """
    require_module(model)
    if not adapt_layers(model) and not any(map(is_on_parameter, model.modules())):
        raise ValueError("the model has no LoRA layer; call peft.get_peft_model, then adapt")
    check_merges_first(model)
    return model
