"""What `fuse` does for each module as the model is now, in words for `explain`."""

from typing import Any

from torch import nn

from lineal.model.fusion import groups
from lineal.model.fusion.block import Block, bodies_of
from lineal.model.fusion.groups import Group, scaling_of, taker_obstacle
from lineal.model.fusion.kinds import holds_linear, is_linear, linears_in, looks_like_norm
from lineal.model.fusion.loss import WANTED, language_model
from lineal.model.fusion.modules import NOTE, FusedModule
from lineal.model.fusion.rotary import find_rotary
from lineal.model.fusion.units import mlp_layers
from lineal.nn.mlp import Mlp, descendant
from lineal.nn.norm import Norm


def describe_layers(model: nn.Module) -> dict[nn.Module, str]:
    """The note of each linear layer that is, or might have been, part of something fused."""
    inputs: dict[nn.Module, str] = {}
    sharing: set[nn.Module] = set()
    units: dict[nn.Module, str] = {}
    others: dict[nn.Module, str] = {}
    for module in model.modules():
        if WANTED in module.__dict__ and (loss := language_model(module)) is not None:
            units[loss.layer(module)] = loss.note(module)
        unit, reason = _unit(module)
        if _block(module) or bodies_of(module):
            others |= _residual_note(module)
            reason = None
        if isinstance(unit, Mlp) and reason is None:
            for path, role in zip(unit.layers, unit.roles, strict=True):
                units[_base(descendant(module, path))] = (
                    f"{role} of a fused {unit.activation.name} MLP"
                )
            continue
        if reason is not None:
            layers = [*map(_base, mlp_layers(module))] or filter(is_linear, module.modules())
            units = dict.fromkeys(layers, f"not fused as an MLP: {reason}") | units
        if not (isinstance(module, FusedModule) and module._is_as_traced()):
            continue
        if (siblings := module._fusion.siblings) is not None:
            note = f"one stage with {', '.join(siblings.layers)}"
            others = dict.fromkeys(map(_base, siblings.joined(module) or ()), note) | others
        for group in module._fusion.groups:
            for layer, (shares, note) in _group_notes(module, group).items():
                layer = _base(layer)
                # The outermost group that shares is the one in use.
                if layer not in sharing and (shares or layer not in inputs):
                    inputs[layer] = note
                if shares:
                    sharing.add(layer)
    return {
        layer: "; ".join(filter(None, [units.get(layer), inputs.get(layer), others.get(layer)]))
        for layer in units | inputs | others
    }


def describe_norms(model: nn.Module) -> dict[str, str | None]:
    """Each norm that `fuse` has seen, by name: why it is not fused, or None if it is."""
    units = {name: (module, *_unit(module)) for name, module in model.named_modules()}
    return {
        name: reason
        for name, (module, unit, reason) in units.items()
        if isinstance(unit, Norm) or (reason is not None and looks_like_norm(module))
    }


def describe_rotary(model: nn.Module) -> list[str]:
    """A count of the fused rotary embeddings, and a line for each obstacle."""
    if not any(isinstance(x, FusedModule) or NOTE in x.__dict__ for x in model.modules()):
        return []
    fused: list[bool] = []
    places: dict[str, list[str]] = {}
    found = {name or "(root)": _rotary(module) for name, module in model.named_modules()}
    seen = {name: state for name, state in found.items() if state is not None}
    for name, (why, why_apart, has_norms) in seen.items():
        if why:
            places.setdefault(f"the rotary embedding is not fused in {{}}: {why}", []).append(name)
            continue
        fused.append(has_norms and not why_apart)
        if why_apart:
            line = f"the norms run apart from the rotary embedding in {{}}: {why_apart}"
            places.setdefault(line, []).append(name)
    norms = f", {sum(fused)} with the norms of queries and keys" if any(fused) else ""
    lines = [
        line.replace("{}", f"{first} and {len(rest)} more" if rest else first, 1)
        for line, (first, *rest) in places.items()
    ]
    return [f"{len(fused)} of {len(seen)} rotary embeddings fused{norms}", *lines] if seen else []


def _rotary(module: nn.Module) -> tuple[str | None, str | None, bool] | None:
    """Why it is not fused, why its norms run apart, and whether it has norms that could join it."""
    rotary = None
    if isinstance(module, FusedModule) and module._is_as_traced():
        rotary = module._fusion.rotary
    found = rotary or find_rotary(module)
    if found is None or isinstance(found, str):
        return None if found is None else (found, None, False)
    if "forward" in module.__dict__:
        return "its forward was replaced, and may bypass the fused one", None, False
    if rotary is None:
        return "fuse has not seen it as it is now; call lineal.fuse again", None, False
    return *rotary.obstacles(module), bool(rotary.norms)


def _base(layer: nn.Module) -> nn.Module:
    return getattr(layer, "base_layer", layer)


def _unit(module: nn.Module) -> tuple[Mlp | Norm | None, str | None]:
    """The unit that this module was verified to be, and why it runs its own forward."""
    if not isinstance(module, FusedModule) or module._fusion.verified is None:
        return None, module.__dict__.get(NOTE)
    verified = module._fusion.verified
    reason = _replacement(module) or verified.change(module) or verified.unit.obstacle(module)
    return verified.unit, reason


def _block(module: nn.Module) -> Block | None:
    return module._fusion.block if isinstance(module, FusedModule) else None


def _replacement(module: Any) -> str | None:
    if "forward" in module.__dict__:
        return "its forward was replaced, and may bypass the fused one"
    if not module._is_as_traced():
        return "its class has another forward now; call lineal.fuse again"
    return None


def _residual_note(module: Any) -> dict[nn.Module, str]:
    """What becomes of a block's additions, as a note for the last layer of its attention."""
    block = _block(module)
    if block is None:
        attention, reason = bodies_of(module)[0], module.__dict__.get(NOTE)
        note = reason and f"residual not fused: {reason}"
    else:
        attention = getattr(module, block.attention.body, module)
        reason = _replacement(module) or block.obstacle(module) or block.norm_obstacle(module)
        note = f"residual not fused: {reason}" if reason else f"residual added by {block.mlp.norm}"
    children = sorted(attention.named_children(), key=lambda each: each[0].startswith("o"))
    layers = [child for _, child in children if holds_linear(child)] or [*linears_in(attention)]
    return {_base(layers[-1]): note} if layers and note else {}


def _group_notes(parent: nn.Module, group: Group) -> dict[nn.Module, tuple[bool, str]]:
    """Whether each reader shares, and its note."""
    names = {".".join(path): path[-1] for path in group.readers}
    layers = {
        module: names[name]
        for name, module in parent.named_modules(remove_duplicate=False)
        if name in names
    }
    readers = group.layers(parent)
    if isinstance(readers, str):
        return dict.fromkeys(layers, (False, f"input not shared: {readers}"))
    takers = groups.takers(readers)
    notes = {
        layer: (False, f"input not shared: it {taker_obstacle(layer) or 'has another format'}")
        for layer in layers
        if layer not in takers
    }
    if takers and group.norm is not None and scaling_of(takers[0]).rows == 1:
        unit, reason = _unit(descendant(parent, group.norm))
        if unit is not None and reason is None:
            return notes | dict.fromkeys(
                takers, (True, f"input quantized by {'.'.join(group.norm)}")
            )
    if len(takers) > 1:
        note = f"input quantized once for {', '.join(layers[layer] for layer in takers)}"
        notes |= dict.fromkeys(takers, (True, note))
    return notes
