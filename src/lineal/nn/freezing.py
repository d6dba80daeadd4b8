"""A layer between its master weight and its stored one."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from lineal.core.formats import require_float_tensor
from lineal.nn import stale, state
from lineal.nn.functional import is_sharded
from lineal.nn.linear import QuantizedLayer, weight_name
from lineal.nn.module import QuantizedModule
from lineal.nn.sparse_weight import PackedWeight
from lineal.nn.stored import StoredWeight
from lineal.nn.weight import InputRule

_MASTERS: "weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]" = weakref.WeakKeyDictionary()
"""For each frozen layer, weak references to its earlier weights, which an optimizer may hold."""


def require_changeable(name: str, layer: QuantizedModule, action: str) -> None:
    """Raise unless the layer's Parameters can be replaced by ones of the other kind."""
    for key, weight in layer._held().items():
        if weight is None:
            raise ValueError(
                f"the weight of {name} is computed from other tensors; remove its parametrization "
                f"or pruning hook before {action}"
            )
        for tensor in (weight, *layer._caches()[key].shards.values()):
            is_ours = is_sharded(tensor) and layer._owns_shard(tensor)
            if not is_ours and type(tensor) not in (nn.Parameter, PackedWeight, StoredWeight):
                raise TypeError(
                    f"the weight of {name} is a {type(tensor).__name__}, which fully_shard or "
                    f"another wrapper manages; call {action} before that"
                )
        require_float_tensor(f"the weight of {name}", weight)


def frozen_weight(layer: QuantizedModule, name: str) -> nn.Parameter:
    master = layer.get_parameter(name)
    weight = _mapped(master, lambda x: state.as_codes(layer, x).copied(), requires_grad=False)
    _MASTERS.setdefault(layer, {})[name] = weakref.ref(master)
    return weight


def thawed_weight(layer: QuantizedModule, name: str) -> nn.Parameter:
    old = layer.get_parameter(name)
    weight = _mapped(old, StoredWeight.dequantize, requires_grad=True)
    for earlier in (old, _MASTERS.get(layer, {}).pop(name, lambda: None)()):
        if earlier is not None:
            stale.note_replaced(earlier, "unfreeze", weight)
    return weight


def set_weight(layer: QuantizedModule, weight: nn.Parameter, name: str | None = None) -> None:
    """`name` is that of a stack of experts. A linear layer has only one weight."""
    layer._clear_caches()
    setattr(layer, name or weight_name(layer), weight)


def calibrate(layer: QuantizedLayer, rule: InputRule | None, input_scale: Tensor | None) -> None:
    """Set or remove the rule for a frozen layer's inputs."""
    layer._input_rule = rule
    layer._buffers.pop("input_scale", None)
    if input_scale is not None:
        with torch.inference_mode(False):
            layer.register_buffer("input_scale", input_scale.to(layer.weight.device, copy=True))


def take_sharded_states(model: nn.Module) -> None:
    """Let every module of a frozen model load from a trainer that is sharded in any way."""
    for module in model.modules():
        hooks = [getattr(hook, "hook", None) for hook in module._load_state_dict_pre_hooks.values()]
        is_covered = isinstance(module, QuantizedModule) or state.match_placements in hooks
        if module._parameters and not is_covered:
            module.register_load_state_dict_pre_hook(state.match_placements)


def _mapped(weight: Any, change: Any, requires_grad: bool) -> nn.Parameter:
    """A new Parameter with `change` applied to what a rank's shard and a packed tensor hold."""
    with torch.inference_mode(False), torch.no_grad():
        return nn.Parameter(_changed(weight, change), requires_grad)


def _changed(tensor: Any, change: Any) -> Tensor:
    if is_sharded(tensor):
        layout = {"shape": tensor.shape, "stride": tensor.stride()}
        local = _changed(tensor._local_tensor, change)
        return type(tensor).from_local(local, tensor.device_mesh, tensor.placements, **layout)
    if isinstance(tensor, PackedWeight):
        return tensor._like(change(tensor._blocks))
    return change(tensor)
