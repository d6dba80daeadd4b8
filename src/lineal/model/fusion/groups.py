"""Find the layers that read one tensor, with nothing between them that could write to it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lineal.core.formats import UNSCALED, Scaling
from lineal.core.recipe import activation_scaling
from lineal.model.fusion.kinds import holds_linear, looks_like_norm
from lineal.model.fusion.tracing import Ref, Step, Trace
from lineal.nn.hooks import (
    base_of,
    has_global_hooks,
    intercepts_input,
    layer_obstacle,
    own_forward,
)
from lineal.nn.mlp import Path, descendant
from lineal.nn.shared_input import SharedInput

_METADATA = ("shape", "dtype", "device", "ndim", "is_cuda", "requires_grad")
_MEASURES = (Tensor.size, Tensor.dim, Tensor.numel)
_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")


class Group(NamedTuple):
    """Layers that read one tensor, in the order of their calls, and the norm that makes it."""

    readers: tuple[Path, ...]
    norm: Path | None
    modules: tuple[tuple[Path, bool], ...] = ()
    """The members and those above them, each with whether it returns after the last reader."""

    def layers(self, parent: nn.Module) -> list[Any] | str:
        """The readers, or why they cannot share as they are now. Code that the trace has not seen
        might write to the tensor in a way that leaves no mark, as through `.data`."""
        if has_global_hooks():
            return "a hook is registered for all modules"
        found: dict[Path, Any] = {(): parent}
        for path, returns_last in self.modules:
            module = found[path] = found[path[:-1]]._modules.get(path[-1])
            if module is None:
                return f"{'.'.join(path)} is gone; call lineal.fuse again"
            if intercepts_input(module) or (module._forward_hooks and not returns_last):
                return f"{'.'.join(path)} has a hook"
        layers = [found[path] for path in self.readers]
        for path, layer in zip(self.readers, layers, strict=True):
            if own_forward(layer) and not _is_plain_lora(layer):
                return f"{'.'.join(path)} is a {type(layer).__name__} with a forward of its own"
        return layers


def _group(readers: tuple[Path, ...], norm: Path | None) -> Group:
    paths = [path for path in (*readers, norm) if path]
    above = dict.fromkeys(path[:depth] for path in paths for depth in range(1, len(path) + 1))
    last = [readers[-1][:depth] for depth in range(1, len(readers[-1]))]
    return Group(readers, norm, tuple((path, path in last) for path in above))


def takers(layers: list[Any]) -> list[Any]:
    """The readers that quantize alike, as the first of them to take a quantized input does."""
    able = [layer for layer in layers if taker_obstacle(layer) is None]
    return [layer for layer in able if scaling_of(layer) is scaling_of(able[0])]


def scaling_of(layer: nn.Module) -> Scaling:
    base = base_of(layer)
    return activation_scaling(base._recipe, rebases=base._pattern is None)


def taker_obstacle(layer: nn.Module) -> str | None:
    """Why this module cannot be handed an input that is quantized already."""
    if (reason := layer_obstacle(layer)) is not None:
        return reason
    base = base_of(layer)
    if scaling_of(layer) is UNSCALED:
        return "does not quantize its input"
    if base._input_rule is not None:
        return "has its own rule for its input"
    if base._sharding is not None and base._sharding.sequence_dim is not None:
        return "gathers its input, once for all its readers"
    return None


def _is_plain_lora(layer: Any) -> bool:
    """peft's own forward leaves its input as it is too."""
    return hasattr(layer, "lora_A") and not own_forward(layer.base_layer)


def members(parent: nn.Module, groups: tuple[Group, ...]) -> dict[nn.Module, SharedInput]:
    """A new, empty `SharedInput` for each group that can share, under each of its members."""
    found: dict[nn.Module, SharedInput] = {}
    for group in groups:
        layers = group.layers(parent)
        if isinstance(layers, str):
            continue
        for layer in layers:
            if taker_obstacle(layer) is None:
                shared = SharedInput(len(layers), scaling_of(layer))
                found |= dict.fromkeys(layers, shared)
                if group.norm is not None:
                    found[descendant(parent, group.norm)] = shared
                break
    return found


def find_groups(module: nn.Module) -> tuple[Group, ...]:
    """The groups whose members have no closer parent than `module` in common.

    A trace that ends early, as attention's does after its projections, holds up to there. It may
    also have missed a branch, so the tensor's identity and version are checked on every call.
    """
    children = list(module.children())
    near = [*children, *(grandchild for each in children for grandchild in each.children())]
    has_norm = any(looks_like_norm(each) for each in children)
    if sum(map(holds_linear, children)) < 2 and not (has_norm and any(map(holds_linear, near))):
        return ()
    trace = Trace(module, lambda each: holds_linear(each) or looks_like_norm(each))
    if trace.raw_accesses > sum(name == "data" for _, name in trace.arguments_of("attribute")):
        return ()
    return tuple(
        _group(group.readers, group.norm)
        for group in _runs(module, trace)
        if len({path[0] for path in (*group.readers, *filter(None, [group.norm]))}) > 1
    )


def _runs(module: nn.Module, trace: Trace) -> Iterator[Group]:
    """Each run of calls on one tensor, until anything else gets that tensor or writes to any."""
    runs: dict[Ref, Group] = {}
    for ref in trace.order:
        step = trace.steps[ref.number]
        is_call = step.operation == "call" and len(step.arguments) == 2
        path, x = step.arguments if is_call else ((), None)
        callee = descendant(module, path) if is_call else None
        if holds_linear(callee) and isinstance(x, Ref):
            readers, norm, _ = runs.get(x, Group((), None))
            runs[x] = Group((*readers, path), norm)
            continue
        ended = list(runs) if may_write(step) else [x for x in runs if is_given(x, step)]
        yield from [run for run in map(runs.pop, ended) if run.readers]
        if callee is not None and looks_like_norm(callee):
            runs[ref] = Group((), path)
    yield from (run for run in runs.values() if run.readers)


def may_write(step: Step) -> bool:
    name = getattr(step.operation, "__name__", "")
    keywords = dict(step.keywords)
    return (
        step.operation == "unknown"
        or name in _WRITES
        or (name.endswith("_") and not name.endswith("__"))
        or "out" in keywords
        or keywords.get("inplace") is True
    )


def is_given(x: Ref, step: Step) -> bool:
    if step.operation in _MEASURES:
        return False
    if step.operation == "attribute" and step.arguments[1] in _METADATA:
        return False
    return x in tree_leaves((step.arguments, step.keywords))
