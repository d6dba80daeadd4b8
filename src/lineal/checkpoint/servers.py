"""What vLLM and SGLang need of a compressed-tensors folder, as their source has it.

They build layers of their own from the settings, and then copy the stored tensors into them.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from lineal.checkpoint import stacks
from lineal.checkpoint.scheme import Scheme
from lineal.core.recipe import activation_scaling, weight_scaling
from lineal.nn import selection
from lineal.nn.experts_layer import is_experts

FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
"""Neighbours that a server stacks into one layer, in this order."""
HEADS = ("lm_head", "embed_out")
"""How the names of their heads end. A head is no `Linear` there, and has a loader of its own."""
_EXPERTS = ".experts."
SERVERS = "vLLM and SGLang"
_ALL_READERS = f"transformers, {SERVERS}"


def names_of_experts(block: str) -> list[str]:
    """The targets that stand for all their matrices."""
    return [rf"re:{re.escape(block)}\.\d+\.", *_first_expert(block)]


def _first_expert(block: str) -> list[str]:
    """Servers go by these. SGLang adapts names to its own modules, but not patterns."""
    return [f"{block}.0.{part}" for part in stacks.NAMES[0]]


def ignored(model: nn.Module, quantized: Collection[str], others: set[str]) -> list[str]:
    """Servers take experts for `Linear`, and look them up under names of their own."""
    taken = {_experts_of(name) for name in quantized} - {None}
    names = {name for name in others if _experts_of(name) in (None, *taken)}
    blocks = {f"{_experts_of(name)}{_EXPERTS}" for name in others - names}
    has_experts = any("Experts" in type(module).__name__ for module in model.modules())
    if not taken and (blocks or has_experts):
        return sorted(names | {f"re:.*{re.escape(_EXPERTS)}.*"})
    names.update(name for block in blocks for name in _first_expert(block.rstrip(".")))
    return sorted(names | {f"re:{re.escape(block)}.*" for block in blocks})


def faults(model: nn.Module, layers: Mapping[str, Any], schemes: Mapping[str, Scheme]) -> list[str]:
    """Who cannot use a folder with these quantized layers, why, and the cure: one of each kind."""
    firsts: dict[tuple[str, str], str] = {}
    for readers, reason, cure in (*_faults(model, layers), *_faults_of_experts(layers, schemes)):
        firsts.setdefault((readers, cure), f"{readers} cannot use this folder: {reason}; {cure}")
    return list(firsts.values())


def _faults(model: nn.Module, layers: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    names = dict.fromkeys(name for names in selection.linears(model).values() for name in names)
    reasons, firsts = selection.sensitive(model), dict[object, str]()
    for name in names:
        parent, _, part = name.rpartition(".")
        parts = next((parts for parts in FUSED if part in parts), (part,))
        first = firsts.setdefault(_experts_of(name) or (parent, parts), name)
        layer = layers.get(name)
        if _as_served(layer) != _as_served(layers.get(first)):
            reason = f"they make one layer of {first} and {name}"
            yield SERVERS, reason, "skip both or neither, and give them one recipe"
        if layer is None:
            continue
        if "router" in reasons.get(layer, ""):
            yield SERVERS, f"{name} is a router", "leave it unquantized"
        rows, columns = layer.out_features, layer.in_features
        scaling, cure = weight_scaling(layer.recipe), 'use the recipe "fp8"'
        is_followed = any(f"{parent}.{later}" in names for later in parts[parts.index(part) + 1 :])
        if is_followed and rows % (scaling.rows or 1):
            reason = f"they stack {name}, whose {rows} rows are no multiple of {scaling.rows}"
            yield SERVERS, reason, cure
        if name.endswith(HEADS) and (scaling.rows or 1) > 1:
            yield SERVERS, f"{name} has a scale for each block", "leave the head unquantized"
        has_groups = scaling.power_of_two or scaling.is_packed
        width = (scaling if has_groups else activation_scaling(layer.recipe)).columns
        if columns % (width or 1):
            reason = f"the {columns} columns of {name} are no multiple of {width}"
            yield _ALL_READERS, reason, f"skip it, or {cure}"


def _faults_of_experts(
    layers: Mapping[str, Any], schemes: Mapping[str, Scheme]
) -> Iterator[tuple[str, str, str]]:
    for name, layer in layers.items():
        if not is_experts(layer):
            continue
        scaling, (_, hidden, inner) = schemes[name].scaling, stacks.shape_of(layer, "down_proj")
        if layer.recipe.weight_only and not (scaling.power_of_two or scaling.is_packed):
            reason = f"they have no kernel for {name} with unquantized inputs"
            yield SERVERS, reason, "skip the experts, or leave out weight_only"
        if hidden % (width := scaling.columns or 1) or inner % width:
            reason = f"the sides of {name}, {hidden} and {inner}, are not both multiples of {width}"
            yield _ALL_READERS, reason, 'skip the experts, or use the recipe "fp8"'


def _as_served(layer: Any) -> object:
    if layer is None:
        return None
    scaling, is_static = weight_scaling(layer.recipe), "input_scale" in layer._buffers
    is_weight_only = layer.recipe.weight_only or scaling.is_packed
    return scaling.rows, scaling.columns, scaling.element, is_weight_only, is_static


def _experts_of(name: str) -> str | None:
    block, found, _ = name.partition(_EXPERTS)
    return block if found else None
