"""Which modules of a model are linear layers or experts, and which of them are left alone."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lineal.nn import distributed_forward
from lineal.nn.experts_layer import INTERFACE, is_experts, stack_names
from lineal.nn.linear import conv1d_base
from lineal.nn.module import QuantizedModule
from lineal.nn.sparse_weight import is_packed

Globs = str | Iterable[str]

NOTE = "_lineal_note"
"""The attribute in which a layer keeps why it was left as it is, for `explain`."""
SPARSE_NOTE = "_lineal_sparse_note"
"""The same for why `sparsify` left it dense."""

_ROUTER_NAMES = ("gate", "router", "gating", "shared_expert_gate")
_ADAPTER_NAMES = ("lora_A", "lora_B", "prompt_encoder")
_HEAD_ENDINGS = ("head", "classifier", "predictor", "score", "qa_outputs", "fc")
"""For a transformers model, or the user's module around one, that names no backbone."""


def linears(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Every linear layer, with all the names that lead to it."""
    return _named_if(model, lambda m: isinstance(m, nn.Linear) or conv1d_base(type(m)) is not None)


def experts(model: nn.Module) -> dict[nn.Module, list[str]]:
    """The same for the modules with transformers' interface for experts."""
    return _named_if(model, is_experts)


def _named_if(model: nn.Module, wanted: Callable[[nn.Module], bool]) -> dict[nn.Module, list[str]]:
    found: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if wanted(module):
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


def skipped(model: nn.Module, globs: Globs) -> set[nn.Module]:
    """The layers that `skip` matches. It may also name the bare weights that `explain` lists, and
    one stack stands for its module of experts."""
    layers = linears(model) | {
        module: [*names, *(f"{n}.{key}".lstrip(".") for n in names for key in stack_names(module))]
        for module, names in experts(model).items()
    }
    others = [(name, m) for name, m in model.named_modules() if m not in layers]
    bare = {m: list(weights) for name, m in others if (weights := bare_weights(name, m))}
    return matching(layers | bare, globs, "skip") - bare.keys()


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
    layers = linears(model) | experts(model)
    found = {layer: reason for layer in layers if (reason := _obstacle(layer))}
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
        for part in _kept_in_fp32(module):
            found |= dict.fromkeys(part.modules(), "the model asks to keep it in fp32")
        for head in _heads(module):
            body = {part for block in _blocks(head) for part in block.modules()}
            found |= {part: "the output head" for part in head.modules() if part not in body}
    return found | adapters(model)


def adapters(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that peft adds in order to train them, its copies of `modules_to_save` too."""
    return {
        part: "a part of an adapter"
        for module in model.modules()
        for name, child in module.named_children()
        if name in (*_ADAPTER_NAMES, *getattr(type(module), "adapter_layer_names", ()))
        for part in child.modules()
    }


def bare_weights(name: str, module: nn.Module) -> dict[str, tuple[Tensor, str]]:
    """This module's matmul weights that a user might take for linear layers, with what they are."""
    kind = type(module).__name__.lower()
    if isinstance(module, nn.MultiheadAttention):
        reason = "nn.MultiheadAttention multiplies by it directly"
    elif "expert" in kind or "expert" in name.rpartition(".")[2]:
        reason = "fused experts without transformers' interface for them"
    elif "router" in kind:
        reason = "a mixture-of-experts router"
    else:
        return {}
    return {
        f"{name}.{key}".lstrip("."): (weight, reason)
        for key, weight in module.named_parameters(recurse=False)
        if weight.dim() >= 2 and "bias" not in key
    }


def fp32_names(model: nn.Module) -> list[str]:
    """What a model of transformers or diffusers asks to keep in fp32."""
    lists = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    return [name for each in lists for name in as_list(getattr(model, each, None) or ())]


def holders(model: nn.Module) -> dict[int, dict[str, nn.Module]]:
    """For each Parameter's id, its names and the modules that hold it."""
    found: dict[int, dict[str, nn.Module]] = defaultdict(dict)
    for module_name, module in model.named_modules():
        for name, parameter in module.named_parameters(module_name, recurse=False):
            found[id(parameter)][name] = module
    return found


def tied_elsewhere(model: nn.Module, layers: Collection[Any]) -> dict[nn.Module, str]:
    """Those of `layers` whose weight another module holds too, with its name there."""
    found = holders(model)
    return {
        layer: name
        for layer in layers
        for weight in layer._held().values()
        for name, module in found[id(weight)].items()
        if module not in layers
    }


def _heads(module: nn.Module) -> Iterator[nn.Module]:
    """A task's head is what a transformers model holds beside its backbone."""
    with suppress(NotImplementedError, AttributeError):
        if isinstance(head := module.get_output_embeddings(), nn.Module):  # type: ignore[operator]
            yield head
    if any(map(_is_from_transformers, (module, *module.children()))):
        backbone = module._modules.get(getattr(type(module), "base_model_prefix", ""))
        for name, child in module.named_children():
            is_added = _is_from_transformers(backbone) or name.endswith(_HEAD_ENDINGS)
            if is_added and not any(map(_is_from_transformers, child.modules())):
                yield child


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The layers of a second network, such as a decoder or a vision tower beside the backbone."""
    stacks = (m for m in module.modules() if isinstance(m, nn.ModuleList | nn.Sequential))
    for block in (block for stack in stacks if len(stack) > 1 for block in stack):
        has_norm = any("Norm" in type(part).__name__ for part in block.modules())
        if has_norm and len(linears(block)) > 1:
            yield block


def _kept_in_fp32(module: nn.Module) -> Iterator[nn.Module]:
    """transformers matches any part of a weight's name, and diffusers whole parts."""
    form = "*{}*" if _is_from_transformers(module) else "*.{}.*"
    for glob in map(form.format, fp32_names(module)):
        for name, part in module.named_modules():
            keys = stack_names(part) if is_experts(part) else ("weight",)
            if any(fnmatchcase(f".{name}.{key}", glob) for key in keys):
                yield part


def _is_from_transformers(module: nn.Module | None) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _obstacle(layer: nn.Module) -> str | None:
    if isinstance(layer, QuantizedModule):
        return None
    base, forward = conv1d_base(type(layer)) or nn.Linear, type(layer).forward
    # The interface's forward takes the name of the one that it wraps, but not its globals.
    is_interface = getattr(forward, "__globals__", {}).get("__name__") == INTERFACE
    if forward is not getattr(base, "forward", None) and not is_interface:
        return f"{type(layer).__name__} has its own forward"
    if distributed_forward.wraps(layer):
        if not is_experts(layer):
            return "transformers' tp_plan has sharded it; load without, and see lineal.parallelize"
    elif "forward" in layer.__dict__:
        return "its forward was replaced, as by a device_map's hooks; convert before that"
    if parametrize.is_parametrized(layer):
        return "its weight is parametrized; convert before that"
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy; run the model once before convert"
    if is_experts(layer):
        stacks = [getattr(layer, name, None) for name in stack_names(layer)]
        is_plain = all(isinstance(x, Tensor) and x.dim() == 3 and x.itemsize > 1 for x in stacks)
        return None if is_plain else "another library has quantized its weights"
    if is_packed(layer.weight):
        return None if base is nn.Linear else "its sparse weight is transposed; use sparsify"
    if getattr(layer.weight, "layout", None) != torch.strided:
        return "its weight is not a dense tensor"
    return None


def _self_and_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
