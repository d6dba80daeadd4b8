"""Find peft's LoRA on a Parameter that lineal quantizes, whichever of the two came first."""

from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from lineal.nn.module import QuantizedModule


def is_on_parameter(module: nn.Module) -> bool:
    return any(
        base.__name__ == "ParamWrapper" and base.__module__.startswith("peft.")
        for base in type(module).__mro__
    )


def adopt_all(model: nn.Module) -> None:
    for module in model.modules():
        _adopt(module, "base_layer", module._modules.get("base_layer"))


def _adopt(wrapper: Any, name: str, base: Any) -> None:
    if name == "base_layer" and is_on_parameter(wrapper):
        base = base.get_base_layer() if is_on_parameter(base) else base
        if isinstance(base, QuantizedModule) and wrapper.parameter_name in base._caches():
            from lineal.nn.lora_parameters import ParamWrapper

            wrapper.__class__ = ParamWrapper


register_module_module_registration_hook(_adopt)
