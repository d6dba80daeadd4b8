"""Find the layers that every call of attention applies to its input, and run them as one stage."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lineal import ops
from lineal.core.formats import UNSCALED
from lineal.core.recipe import weight_scaling
from lineal.model.fusion.groups import Group, is_given, may_write, scaling_of
from lineal.model.fusion.kinds import holds_linear, looks_like_norm
from lineal.model.fusion.outside import plain_start
from lineal.model.fusion.tracing import Trace, plain_forward, unwrapped
from lineal.nn import chain
from lineal.nn.functional import is_sharded
from lineal.nn.hooks import base_of, has_global_hooks, is_ordinary, layer_obstacle, watches_gradient
from lineal.nn.shared_input import shared_by
from lineal.nn.siblings import with_results
from lineal.nn.weight import Weight

_ATTENDS = re.compile("attention|attn|softmax", re.IGNORECASE)
"""The results of other layers, such as two heads, may each get a backward pass of their own."""


class Siblings(NamedTuple):
    layers: tuple[str, ...]
    argument: str
    """The name of the forward's first argument, which they read."""

    def joined(self, module: nn.Module) -> list[Any] | None:
        """The layers, if they can be one stage as they are now."""
        layers: list[Any] = [module._modules.get(name) for name in self.layers]
        if has_global_hooks() or any([x is None or layer_obstacle(x) for x in layers]):
            return None
        recipe, scaling = base_of(layers[0])._recipe, scaling_of(layers[0])
        for layer in layers:
            base = base_of(layer)
            is_alike = base._recipe is recipe or base._recipe == recipe
            if not is_alike or base._sharding is not None or scaling_of(layer) is not scaling:
                return None
        return None if weight_scaling(recipe) is UNSCALED else layers

    def run(self, forward: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else kwargs.get(self.argument)
        layers = self.joined(module) if is_ordinary(x) and ops.is_direct(x) else None
        weights = [layer._weight(x) for layer in layers or ()]
        if layers is None or not _suit(x, weights):
            return forward(module, *args, **kwargs)
        shared = shared_by(layers[0], x)
        results = dict(zip(layers, chain.run(x, weights, None, shared), strict=True))
        return with_results(x, results, partial(forward, module, *args, **kwargs))


def _suit(x: Tensor, weights: list[Weight]) -> bool:
    """Of one Function's results, either all have a gradient or none has."""
    held = [(each.master, each.bias, each.lora_a, each.lora_b) for each in weights]
    if any(is_sharded(four[0]) or watches_gradient(*four) for four in held):
        return False
    if x.requires_grad or not torch.is_grad_enabled():
        return True
    return len({any(t is not None and t.requires_grad for t in four) for four in held}) == 1


def find_siblings(module: nn.Module, groups: tuple[Group, ...]) -> Siblings | None:
    """No branch and no unknown code may come before the last of them, or a result might be made
    in vain, or from what has changed since."""
    readers = next((g.readers for g in groups if all(len(path) == 1 for path in g.readers)), ())
    names = tuple(path[0] for path in readers)
    if len({*names}) < max(len(names), 3):
        return None
    forward = unwrapped(plain_forward(module))[0]
    start = plain_start(forward, names)
    if start is None or not _ATTENDS.search(" ".join(forward.__code__.co_names)):
        return None
    if not all(_is_known(getattr(module, name, None)) for name in start):
        return None
    trace, left = Trace(module, lambda _: True), [*readers]
    argument, x = next(iter(trace.inputs.items()))
    for step in (trace.steps[ref.number] for ref in trace.order):
        if step.operation == "call" and step.arguments == (left[0], x._ref):
            left.pop(0)
        elif may_write(step) or is_given(x._ref, step):
            return None
        if not left:
            return Siblings(names, argument)
    return None


def _is_known(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return holds_linear(value) or looks_like_norm(value) or type(value) is nn.Identity
    return not callable(value)
