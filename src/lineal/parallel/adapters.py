"""peft's layers in a sharded model. Every rank holds whole adapters, equal to the first rank's."""

import re
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.modules.module import register_module_module_registration_hook

from lineal.nn.freezing import take_sharded_states
from lineal.parallel.replicas import LocalView, distributed, is_distributed, owner_of
from lineal.parallel.watch import Watch, is_watched

_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)")


def plain_names(model: nn.Module) -> dict[str, str]:
    """For each module but peft's own, the name that it had before peft wrapped any."""
    return {
        name: _WRAPPED.sub("", name)
        for name, module in model.named_modules(remove_duplicate=False)
        if not {"base_layer", "original_module"} & module._modules.keys()
        and not re.search(r"\.lora_", name)
    }


def is_wrapper(module: Any) -> bool:
    return hasattr(type(module), "adapter_layer_names") and "base_layer" in module._modules


def require_lora(name: str, wrapper: nn.Module) -> None:
    from lineal.nn import lora

    if not lora.is_adaptable(wrapper):
        kind = f"{type(wrapper).__module__}.{type(wrapper).__name__}"
        raise TypeError(
            f"{name} is a {kind}, but a tensor-parallel model takes only LoRA on linear layers; "
            "leave it out of peft's targets, and train it through modules_to_save"
        )


def adopt(wrapper: Any) -> None:
    """Replicate the new adapters of a layer that is sharded or replicated already."""
    from lineal.nn import lora

    base = wrapper.base_layer
    lora.adapt_layers(wrapper)
    wrapper._after_update = adopt
    view = owner_of(base, LocalView)
    mesh = base._sharding.mesh if view is None else next(base.parameters()).device_mesh
    for label, module in wrapper.named_modules():
        parameters = dict(module.named_parameters(recurse=False))
        if module is not base and any(not isinstance(p, DTensor) for p in parameters.values()):
            for name, parameter in parameters.items():
                setattr(module, name, distributed(parameter, mesh, Replicate()))
            if view is not None:
                LocalView(f"{view.label}.{label}", module, view.sums_gradients)
    take_sharded_states(wrapper)
    Watch.changes += 1


def keep_hooks(tuner: nn.Module, model: nn.Module) -> None:
    """peft calls the `forward` of the model that it wraps, which would skip that model's hooks."""
    if type(tuner).__module__.startswith("peft.tuners"):
        vars(tuner)["forward"] = model.__call__


def _notice(parent: nn.Module, name: str, module: Any) -> None:
    """peft has no hook of its own for a layer that it wraps, and an optimizer may come next."""
    if name == "base_layer" and hasattr(type(parent), "adapter_layer_names"):
        if getattr(module, "_sharding", None) is not None:
            from lineal.nn import lora

            lora.adapt_layers(parent)  # It is about to make its first adapter.
    elif is_wrapper(module):
        if is_distributed(module.base_layer):
            require_lora(name, module)
            adopt(module)
    elif name == "model" and is_watched(module):
        keep_hooks(parent, module)


register_module_module_registration_hook(_notice)
