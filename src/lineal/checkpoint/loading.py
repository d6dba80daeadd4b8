"""Fill a model from a folder: the caller's own, or one that transformers builds."""

import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lineal import ops
from lineal.checkpoint import is_pretrained, require_package
from lineal.checkpoint.layouts import read_layout
from lineal.checkpoint.matching import Match, Target, dtype_in, match, missing_error, some_of
from lineal.checkpoint.scheme import Layout
from lineal.checkpoint.source import Source, Weights, rooted
from lineal.checkpoint.stored import FLOATS, StoredLayer
from lineal.core.formats import require_float_dtype
from lineal.core.operand import Operand
from lineal.core.pattern import Pattern
from lineal.core.versions import CheckpointError
from lineal.nn import freezing, selection, sparsity
from lineal.nn.codes import owned
from lineal.nn.linear import QuantizedLayer, conv1d_base, make_quantized
from lineal.nn.stored import stored


def load_model(
    name: str,
    into: nn.Module | None,
    device: torch.device | str | None,
    dtype: torch.dtype | None,
    revision: str | None,
    trust_remote_code: bool,
) -> nn.Module:
    """Layers that are stored as master weights come back converted, and are yet to be frozen."""
    device = None if device is None else _checked_device(device)
    if dtype is not None:
        require_float_dtype("dtype", dtype)
    model: Any = None if into is None else _checked_module(into)
    source = Source(name, revision, trust_remote_code)
    layout = read_layout(source.quantization, source.config_file)
    is_theirs = into is None or (is_pretrained(into) and not source.is_module)
    if into is None:
        source.class_name()
        require_package("transformers", "lineal.load without into=")
    if is_theirs:
        from lineal.checkpoint import architecture

        model = architecture.skeleton(source, trust_remote_code) if into is None else into
    with source.weights() as weights:
        if is_theirs:
            targets, shared = architecture.targets(model, weights), architecture.tie_sources(model)
        else:
            keys = model.state_dict().keys()
            targets, shared = {k: Target(k) for k in weights.model_keys() if k in keys}, set()
        found = match(model, weights, targets, layout, shared)
        _warn_of_losses(source, found)
        main_dtype = dtype or _stored_dtype(source, weights)
        require_float_dtype("dtype", main_dtype)
        reads: dict[str, Callable[[], Tensor]] = {k: partial(weights.read, k) for k in found.plain}
        for layer in found.widened:
            reads[layer.weight] = partial(_dequantized, layer.read, main_dtype)

        if into is None:
            model = architecture.built(model, source, weights, reads, found.layers, main_dtype)
            for module, layer in found.layers.items():
                linear = model.get_submodule(module)
                _fill(linear, layer, *_read(linear, layer, linear.weight.dtype, device))
        else:
            _require_used(model, source, [key for key in reads if key not in targets])
            if any(target.rearranged for target in targets.values()):
                twin = architecture.built(model, source, weights, reads, found.layers, main_dtype)
                values = twin.state_dict()
                for module in found.layers:
                    del values[f"{module}.weight"]
            else:
                values = {targets[key].key: read() for key, read in reads.items() if key in targets}
            _fill_module(model, values, found, source, weights, dtype)
    _convert_masters(model, found, layout)
    nn.Module.to(model, device=device)
    return model if into is None else into


def _checked_device(name: torch.device | str) -> torch.device:
    """Fail now, not after the download."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"torch cannot use the device {name!r} here: {error}") from error


def _checked_module(into: nn.Module) -> nn.Module:
    if not isinstance(into, nn.Module):
        raise TypeError(f"into is a {type(into).__name__}; pass a torch.nn.Module")
    own = into.state_dict(keep_vars=True)
    for key, tensor in own.items():
        if type(tensor) not in (Tensor, nn.Parameter) or key.endswith(sparsity.BLOCKS):
            raise ValueError(
                f"{key} of into is frozen, sparse, sharded or no plain tensor; pass a fresh "
                "module, and shard it after loading"
            )
    filled = set(map(id, own.values()))
    for name, module in into.named_modules():
        for part, tensor in (vars(module) | module._buffers | module._parameters).items():
            is_empty = isinstance(tensor, Tensor) and tensor.is_meta and tensor.numel()
            if is_empty and id(tensor) not in filled:
                raise ValueError(
                    f"{f'{name}.{part}'.lstrip('.')} of into is on the meta device, and no "
                    "checkpoint holds it; build the module under accelerate.init_empty_weights(), "
                    "which leaves buffers real, or on a real device"
                )
    return rooted(into)


def _stored_dtype(source: Source, weights: Weights) -> torch.dtype:
    named = source.settings.get("dtype") or source.settings.get("torch_dtype")
    if isinstance(dtype := getattr(torch, str(named), None), torch.dtype):
        return dtype
    found = (header.dtype for key, header in weights.headers.items() if key.endswith(".weight"))
    return FLOATS[next((dtype for dtype in found if dtype in FLOATS), "BF16")]


def _warn_of_losses(source: Source, found: Match) -> None:
    if found.widened:
        warnings.warn(
            f"{len(found.widened)} FP8 weights of {source.name}, such as "
            f"{found.widened[0].weight}, belong to fused experts or other modules that cannot be "
            "frozen. They are dequantized, and take at least twice their stored size",
            stacklevel=4,
        )
    if source.quantization.get("kv_cache_scheme"):
        warnings.warn(
            f"{source.name} has a kv_cache_scheme, but the cache stays unquantized and its scales "
            "are dropped",
            stacklevel=4,
        )


def _dequantized(read: Callable[[], Operand], dtype: torch.dtype) -> Tensor:
    return ops.dequantize(read(), dtype)


def _require_used(model: nn.Module, source: Source, unused: list[str]) -> None:
    spare = [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    spare += [r"\.[kv]_scale$"] * bool(source.quantization.get("kv_cache_scheme"))
    if extra := [key for key in unused if not any(re.search(p, key) for p in spare)]:
        raise CheckpointError(
            f"into has no place for {some_of(extra)} of {source.folder}; pass a module of the "
            "same shape as the stored one"
        )


def _fill_module(
    model: nn.Module,
    values: dict[str, Tensor],
    found: Match,
    source: Source,
    weights: Weights,
    dtype: torch.dtype | None,
) -> None:
    """Everything is read before anything changes, since any read can fail."""
    own, firsts = model.state_dict(keep_vars=True), dict[int, str]()
    for key, value in values.items():
        first = firsts.setdefault(id(own[key]), key)
        if first != key and not torch.equal(value, values[first]):
            raise CheckpointError(
                f"into ties {key} to {first}, but they differ in {source.folder}; untie them"
            )
    others = own.keys() - {f"{name}.weight" for name in found.layers}
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    others -= {key for key in others if key in unsaved and not own[key].is_meta}
    if missing := [key for key in others if id(own[key]) not in firsts]:
        raise missing_error(weights, missing)

    made: dict[object, tuple[nn.Parameter, Pattern | None]] = {}
    layers = {}
    for name, layer in found.layers.items():
        linear, old = model.get_submodule(name), own[f"{name}.weight"]
        tie = id(old), weights.origin(layer.keys[0])
        if tie not in made:
            named = getattr(torch, source.settings.get("layer_dtypes", {}).get(name, ""), None)
            usual = (named or _stored_dtype(source, weights)) if old.is_meta else old.dtype
            kind = dtype_in(model, name, old, dtype) if dtype else usual
            made[tie] = _read(linear, layer, kind, None if old.is_meta else old.device)
        layers[linear] = layer, *made[tie]
    fresh = {}
    for key in firsts.values():
        old = own[key]
        kind = dtype_in(model, key, values[key] if old.is_meta else old, dtype)
        if old.is_meta or kind != old.dtype:
            new = values[key] = values[key].to("cpu" if old.is_meta else old.device, kind)
            is_parameter = isinstance(old, nn.Parameter)
            fresh[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new

    for module in model.modules():
        for part, tensor in (module._parameters | module._buffers).items():
            if id(tensor) in fresh:
                setattr(module, part, fresh[id(tensor)])
    state = model.state_dict()  # It carries the modules' versions.
    state.clear()
    state.update(values)
    model.load_state_dict(state, strict=False)
    for linear, parts in layers.items():
        _fill(linear, *parts)


def _read(
    linear: nn.Module, layer: StoredLayer, dtype: torch.dtype, device: torch.device | None
) -> tuple[nn.Parameter, Pattern | None]:
    """The layer's Parameter, which is frozen if it is stored quantized."""
    require_float_dtype(f"the dtype for {layer.weight}", dtype)
    weight = layer.read()
    if weight.scale is None:
        return nn.Parameter(weight.data.to(device, dtype)), weight.pattern
    transposed = weight.pattern is None and conv1d_base(type(linear)) is not None
    return nn.Parameter(stored(owned(weight, device), dtype, transposed), False), weight.pattern


def _fill(
    linear: nn.Module, source: StoredLayer, weight: nn.Parameter, pattern: Pattern | None
) -> None:
    layer = make_quantized(linear, source.scheme.recipe)
    if pattern is None:
        freezing.set_weight(layer, weight)
    else:
        sparsity.make_sparse(layer, weight, pattern)
    freezing.calibrate(layer, source.scheme.inputs, source.input_scale)


def _convert_masters(model: nn.Module, found: Match, layout: Layout) -> None:
    obstacles = selection.obstacles(model)
    for linear, names in selection.linears(model).items():
        if any(name in found.layers for name in names):
            continue
        scheme = layout.scheme_for(set(names), type(linear)) if layout.has_masters else None
        if scheme is not None and linear not in obstacles:
            make_quantized(linear, scheme.recipe)
            continue
        linear.__dict__[selection.NOTE] = "it was not loaded as FP8"
        if isinstance(linear, QuantizedLayer):
            linear.recipe = "none"
