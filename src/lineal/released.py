"""Opening the pickles of format version 1, which name modules and classes that are gone.

Nothing else in lineal exists for their sake.
"""

import importlib
import sys
import types
from typing import Any, NamedTuple

import torch
from torch import nn

from lineal.core.formats import E4M3
from lineal.core.operand import Operand
from lineal.core.pattern import Pattern
from lineal.core.recipe import weight_scaling
from lineal.core.versions import require_known_version
from lineal.nn import freezing, linear, sparsity
from lineal.nn.stored import frozen

_MOVED = {
    "conversion": "model.conversion",
    "explanation": "model.explanation",
    "formats": "core.formats",
    "fusion": "model.fusion",
    "fusion.modules": "model.fusion.modules",
    "operand": "core.operand",
    "pattern": "core.pattern",
    "recipe": "core.recipe",
    "tensors": "ops.tensors",
    "nn.calibrated": "nn.weight",
    "nn.frozen": "nn.linear",
    "nn.sparse": "sparse.sparsification",
    "parallel.layer": "parallel.sharding",
    "parallel.parts": "released",
    "parallel.sparsity": "released",
}
_MIXINS = ("FrozenLayer", "CalibratedLayer", "SparseLayer", "FrozenSparseLayer", "ParallelLayer")


class _Moved(types.ModuleType):
    """Finds a name in the module that has it now, which it imports only then."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _MIXINS:
            return None
        target = _MOVED[self.__name__.removeprefix("lineal.")]
        return getattr(importlib.import_module(f"lineal.{target}"), name)


class Sparsity(NamedTuple):
    """What a sharding held in place of its pattern."""

    mask: torch.Tensor
    pattern: Pattern


class _OldLayer(nn.Module):
    """Becomes a layer of today once it has its attributes."""

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        layer: Any = self
        layer.__class__ = linear.layer_class(self.__dict__.pop("plain_class"))
        buffers = attributes["_buffers"]
        data, scale, input_scale, _ = (
            buffers.pop(name, None)
            for name in ("_weight_bytes", "_scale_bits", "_input_scale_bits", "_pattern_index")
        )
        attributes["_non_persistent_buffers_set"] &= set(buffers)
        pattern = sparsity.pop_pattern(attributes) if "_mask" in attributes else None
        nn.Module.__setstate__(layer, attributes)
        if data is not None:
            scaling, shape = weight_scaling(layer.recipe), layer.__dict__.pop("_weight_shape")
            data = data.view(E4M3) if pattern else data.view(E4M3)[:, : shape[1]]
            operand = Operand(data, scale.view(scaling.scale_dtype), scaling, pattern)
            transposed = layer._stores_transposed and pattern is None
            # Tied layers shared their buffers, and now share the Parameter.
            weight = scale.__dict__.setdefault(
                "weight", frozen(operand, layer.__dict__.pop("_weight_dtype"), transposed)
            )
            layer._parameters = {
                sparsity.BLOCKS if pattern else "weight": weight,
                **layer._parameters,
            }
        if pattern is not None:
            sparsity.set_pattern(layer, pattern)
        if input_scale is not None:
            freezing.calibrate(layer, layer._input_rule, input_scale.view(torch.float32))
        if layer._sharding is not None:
            _renew_sharding(layer)


def _renew_sharding(layer: Any) -> None:
    """A row layer's check was a hook, and a sparse layer's part was dense."""
    from lineal.parallel import patterns

    for key, hook in list(layer._forward_pre_hooks.items()):
        if getattr(hook, "func", None) is require_summed:
            del layer._forward_pre_hooks[key], layer._forward_pre_hooks_with_kwargs[key]
    if layer._sharding.pattern is not None:
        patterns.set_pattern(layer, layer._sharding.pattern.pattern)


def require_summed() -> None:
    """Only the name of that hook."""


def end(model: nn.Module, args: Any) -> None:
    """A sharded model's first hook. On its first call it gives way to today's."""
    from lineal.parallel.watch import Watch

    hooks = model._forward_pre_hooks
    del hooks[next(key for key, hook in hooks.items() if hook is end)]
    cuts = [vars(layer)["_sharding"] for layer in model.modules() if "_sharding" in vars(layer)]
    dim = next((cut.sequence_dim for cut in cuts if cut.sequence_dim is not None), None)
    earlier, watch = list(hooks), Watch(model, cuts[0].mesh, dim)
    for key in earlier:
        hooks[key] = hooks.pop(key)
    # torch has listed this call's hooks already, and shows this one no keyword arguments.
    watch.enter(0, model, args, sys._getframe(1).f_locals["kwargs"])


def _new_layer(_: object, plain_class: type, version: int) -> _OldLayer:
    require_known_version(version, "this pickled layer")
    layer = object.__new__(_OldLayer)
    layer.__dict__["plain_class"] = plain_class
    return layer


def install() -> None:
    for old in _MOVED:
        sys.modules[f"lineal.{old}"] = _Moved(f"lineal.{old}")
    vars(linear)["_new_layer"] = _new_layer
