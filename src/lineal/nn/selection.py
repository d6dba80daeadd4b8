"""Which modules of a model are linear layers, and which of them are left alone."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

import torch
from torch import nn
from torch.nn.utils import parametrize

from lineal.nn.linear import QuantizedLayer, conv1d_base, held_by
from lineal.nn.sparse_weight import is_packed

Globs = str | Iterable[str]

NOTE = "_lineal_note"
"""The attribute in which a layer keeps why it was left as it is, for `explain`."""
SPARSE_NOTE = "_lineal_sparse_note"
"""The same for why `sparsify` left it dense."""

_ROUTER_NAMES = ("gate", "router", "gating", "shared_expert_gate")
_ADAPTER_NAMES = ("lora_A", "lora_B")


def linears(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Every linear layer, with all the names that lead to it."""
    found: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) or conv1d_base(type(module)):
            found.setdefault(module, []).append(name)
    return found


def matching(layers: dict[nn.Module, list[str]], globs: Globs, argument: str) -> set[nn.Module]:
    """The layers whose name, or the name of a module above them, matches one of `globs`."""
    paths = {
        layer: [path for name in names for path in _self_and_parents(name)]
        for layer, names in layers.items()
    }
    matched = set()
    for pattern in as_list(globs):
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} holds a {type(pattern).__name__}; pass globs of names")
        hits = {layer for layer in layers if any(fnmatchcase(p, pattern) for p in paths[layer])}
        if not hits:
            examples = ", ".join(repr(names[0]) for names in list(layers.values())[:3])
            raise ValueError(
                f"{argument} pattern {pattern!r} matches no linear layer; patterns match whole "
                f"names, such as {examples or 'none in this model'}, so try a leading '*'"
            )
        matched |= hits
    return matched


def named(layers: dict[nn.Module, list[str]], globs: list[str]) -> set[nn.Module]:
    """The layers whose own name matches one of these checked `globs`."""
    return {
        layer
        for layer, names in layers.items()
        if any(fnmatchcase(name, glob) for name in names for glob in globs)
    }


def as_list(globs: Globs) -> list[str]:
    return list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]


def obstacles(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that cannot be converted, with the reason."""
    found = {layer: reason for layer in linears(model) if (reason := _obstacle(layer))}
    for module in model.modules():
        # A subclass's own forward usually ends in torch's.
        if isinstance(module, nn.MultiheadAttention) and hasattr(module, "out_proj"):
            found[module.out_proj] = "nn.MultiheadAttention reads its weight and never calls it"
    return found


def sensitive(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that are left alone unless the user includes them, with the reason."""
    found: dict[nn.Module, str] = {}
    for module in model.modules():
        children = dict(module.named_children())
        has_experts = any("expert" in name for name in children) or hasattr(module, "num_experts")
        for name, child in children.items():
            if name == "router" or (has_experts and name in _ROUTER_NAMES):
                found |= dict.fromkeys(child.modules(), "a mixture-of-experts router")
            if name in _ADAPTER_NAMES:
                found |= dict.fromkeys(child.modules(), "a LoRA adapter")
        head = _output_head(module)
        if head is not None:
            found |= dict.fromkeys(head.modules(), "the output head")
    return found


def holders(model: nn.Module) -> dict[int, dict[str, nn.Module]]:
    """For each Parameter's id, its names and the modules that hold it."""
    found: dict[int, dict[str, nn.Module]] = defaultdict(dict)
    for module_name, module in model.named_modules():
        for name, parameter in module.named_parameters(module_name, recurse=False):
            found[id(parameter)][name] = module
    return found


def tied_elsewhere(model: nn.Module, layers: Collection[nn.Module]) -> dict[nn.Module, str]:
    """Those of `layers` whose weight another module holds too, with its name there."""
    found = holders(model)
    return {
        layer: name
        for layer in layers
        for name, module in found[id(held_by(layer))].items()
        if module not in layers
    }


def _output_head(module: nn.Module) -> nn.Module | None:
    try:
        head = getattr(module, "get_output_embeddings", lambda: None)()
    except (NotImplementedError, AttributeError):
        return None
    return head if isinstance(head, nn.Module) else None


def _obstacle(layer: nn.Module) -> str | None:
    if isinstance(layer, QuantizedLayer):
        return None
    base = conv1d_base(type(layer)) or nn.Linear
    if type(layer).forward is not getattr(base, "forward", None):
        return f"{type(layer).__name__} has its own forward"
    if "forward" in layer.__dict__:
        return "its forward was replaced, as by a device_map's hooks; convert before that"
    if parametrize.is_parametrized(layer):
        return "its weight is parametrized; convert before that"
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy; run the model once before convert"
    if is_packed(layer.weight):
        return None if base is nn.Linear else "its sparse weight is transposed; use sparsify"
    if getattr(layer.weight, "layout", None) != torch.strided:
        return "its weight is not a dense tensor"
    return None


def _self_and_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
