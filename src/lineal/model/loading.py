"""`load`: fill a model from a folder, the caller's own or one that transformers builds."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lineal.checkpoint import experts, extras, is_pretrained, require_package, stacks
from lineal.checkpoint.layouts import read_layout
from lineal.checkpoint.matching import Match, Target, dtype_in, match, missing_error, some_of
from lineal.checkpoint.scheme import Layout
from lineal.checkpoint.source import Source, Weights, rooted
from lineal.core.formats import require_float_dtype
from lineal.core.pattern import Pattern
from lineal.core.versions import CheckpointError
from lineal.model.conversion import hook_bypassed_layers
from lineal.model.freezing import freeze
from lineal.nn import freezing, selection, sparsity
from lineal.nn.codes import owned
from lineal.nn.experts_layer import make_experts, stack_names
from lineal.nn.linear import conv1d_base, make_quantized
from lineal.nn.module import QuantizedModule
from lineal.nn.stored import stored

_Held = tuple[nn.Parameter, Pattern | None]
"""A layer's weight or kept blocks, which are frozen if they are stored quantized."""


def load(
    name: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    into: nn.Module | None = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Open a quantized checkpoint as a frozen model, in eval mode.

    It reads what `save` writes and the layouts "compressed-tensors", "fp8", "mxfp8", "mxfp4",
    "fbgemm_fp8" and "modelopt", and keeps their bytes.

    Args:
        name: a folder, or a model's name on the Hugging Face hub.
        device: where the model goes; by default where `into` is, or else the CPU.
        into: a plain module of the stored one's shape, which may be on the meta device. It is
            converted, frozen, filled and returned, or stays as it is after an error. Without it,
            transformers builds the model.
        dtype: of activations and unquantized weights; by default that of `into`, or else the
            checkpoint's. A module on the meta device takes the checkpoint's.
        revision: a branch, tag or commit on the hub.
        trust_remote_code: run the model code that comes with the checkpoint.
    """
    require_package("safetensors", "lineal.load")
    device = None if device is None else _checked_device(device)
    if dtype is not None:
        require_float_dtype("dtype", dtype)
    model: Any = None if into is None else _checked_module(into)
    source = Source(os.fspath(name), revision, trust_remote_code)
    layout = read_layout(*source.quantization())
    is_theirs = into is None or (is_pretrained(into) and not source.is_module)
    if into is None:
        source.class_name()
        require_package("transformers", "lineal.load without into=")
    if is_theirs:
        from lineal.checkpoint import architecture

        model = architecture.skeleton(source, trust_remote_code) if into is None else into
    with torch.inference_mode(False), source.weights() as weights:
        place = partial(architecture.targets if is_theirs else _own_targets, model)
        targets = place(weights.model_keys())
        matrices = stacks.with_matrices(model, weights.headers, place)
        main_dtype = dtype or weights.dtype
        require_float_dtype("dtype", main_dtype)
        stacked = experts.stored_stacks(model, weights, matrices, layout)
        found = match(model, weights, targets, stacked, layout, main_dtype)
        unused = found.reads.keys() - targets.keys()
        cache = extras.read_cache(weights, unused, layout)
        if into is None:
            extras.require_spare(model, source.name, unused, targets | matrices)
            model, values = architecture.built(model, weights, found, main_dtype), {}
            held = _read_layers(model, weights, found, device, None)
        else:
            _require_used(model, source, unused)
            if any(targets[key].rearranged for key in found.reads.keys() - unused):
                values = architecture.built(model, weights, found, main_dtype).state_dict()
                for key in found.layers:
                    del values[key]
            else:
                values = {targets[k].key: read() for k, read in found.reads.items() if k in targets}
            _require_whole(model, weights, found, values)
            # Everything is read before anything changes, since any read can fail.
            held = _read_layers(model, weights, found, device, dtype)
            _set_values(model, values, dtype)
        _set_layers(model, found, held, layout)
        _set_experts(model, found, held, layout)
        extras.keep_cache(model, cache)
        del held, values  # They would keep the weights that moving and freezing replace.
        nn.Module.to(model, device=device)
        hook_bypassed_layers(model)
        if any(isinstance(module, QuantizedModule) for module in model.modules()):
            freeze(model)  # Those that are stored as master weights are only converted so far.
    return (model if into is None else into).eval()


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


def _own_targets(model: nn.Module, keys: Iterable[str]) -> dict[str, Target]:
    own = model.state_dict()
    return {key: Target(key) for key in keys if key in own}


def _require_used(model: nn.Module, source: Source, unused: set[str]) -> None:
    if extra := extras.unknown(model, unused):
        raise CheckpointError(
            f"into has no place for {some_of(extra)} of {source.folder}; pass a module of the "
            "same shape as the stored one"
        )


def _require_whole(
    model: nn.Module, weights: Weights, found: Match, values: dict[str, Tensor]
) -> None:
    own, firsts = model.state_dict(keep_vars=True), dict[int, str]()
    for key, value in values.items():
        first = firsts.setdefault(id(own[key]), key)
        if first != key and not torch.equal(value, values[first]):
            raise CheckpointError(
                f"into ties {key} to {first}, but they differ in {weights.folder}; untie them"
            )
    others = own.keys() - found.layers.keys()
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    others -= {key for key in others if key in unsaved and not own[key].is_meta}
    if missing := [key for key in others if id(own[key]) not in firsts]:
        raise missing_error(weights, missing)


def _read_layers(
    model: nn.Module, weights: Weights, found: Match, device: Any, dtype: torch.dtype | None
) -> dict[str, _Held]:
    made: dict[object, _Held] = {}
    held, stored_dtypes = {}, weights.source.settings.get("layer_dtypes", {})
    for key, layer in found.layers.items():
        name, old = key.rpartition(".")[0], model.get_parameter(key)
        module: Any = model.get_submodule(name)
        tie = id(old), weights.origin(layer.keys[0])
        if tie not in made:
            named = getattr(torch, stored_dtypes.get(name, ""), None)
            usual = (named or weights.dtype) if old.is_meta else old.dtype
            kind = dtype_in(model, name, old, dtype) if dtype else usual
            require_float_dtype(f"the dtype for {layer.weight}", kind)
            place, weight = device or (None if old.is_meta else old.device), layer.read()
            if weight.scale is None:
                tensor = weight.data.to(place, kind)
            elif old.dim() == 3:
                transposed = module.is_transposed
                columns = old.shape[1 if transposed else 2]
                tensor = stored(owned(weight, place), kind, transposed, len(old), columns)
            else:
                transposed = weight.pattern is None and conv1d_base(type(module)) is not None
                columns = old.shape[0 if transposed else 1]
                tensor = stored(owned(weight, place), kind, transposed, columns=columns)
            made[tie] = nn.Parameter(tensor, weight.scale is None), weight.pattern
            del weight  # Or it would stay while the next is read.
        held[key] = made[tie]
    return held


def _set_values(model: nn.Module, values: dict[str, Tensor], dtype: torch.dtype | None) -> None:
    own, fresh = model.state_dict(keep_vars=True), {}
    for key, value in values.items():
        old = own[key]
        kind = dtype_in(model, key, value if old.is_meta else old, dtype)
        if id(old) not in fresh and (old.is_meta or kind != old.dtype):
            new = values[key] = value.to("cpu" if old.is_meta else old.device, kind)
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


def _set_layers(model: nn.Module, found: Match, held: dict[str, _Held], layout: Layout) -> None:
    """Give every linear layer its stored recipe, and those that were found their weights."""
    obstacles = selection.obstacles(model)
    for linear, names in selection.linears(model).items():
        key = next((key for name in reversed(names) if (key := f"{name}.weight") in held), None)
        scheme = layout.scheme_for(set(names), type(linear)) if layout.has_masters else None
        recipe = scheme.recipe if scheme else layout.tied.get(names[0])
        if key is not None:
            source, (weight, pattern) = found.layers[key], held[key]
            layer = make_quantized(linear, source.scheme.recipe)
            if pattern is None:
                freezing.set_weight(layer, weight)
            else:
                sparsity.make_sparse(layer, weight, pattern)
            freezing.calibrate(layer, source.scheme.inputs, source.input_scale)
        elif recipe is not None and linear not in obstacles:
            make_quantized(linear, recipe)
        else:
            _leave_unquantized(linear)


def _set_experts(model: nn.Module, found: Match, held: dict[str, _Held], layout: Layout) -> None:
    """The same for experts."""
    obstacles = selection.obstacles(model)
    for module, names in selection.experts(model).items():
        keys = {stack: f"{names[0]}.{stack}" for stack in stack_names(module)}
        scheme = layout.has_masters and layout.scheme_for({f"{names[0]}.0.down_proj"}, nn.Linear)
        if keys["down_proj"] in held:
            layer = make_experts(module, experts.recipe_for(found.layers[keys["down_proj"]].scheme))
            for stack, key in keys.items():
                freezing.set_weight(layer, held[key][0], stack)
            experts.keep(layer, {stack: found.layers[key] for stack, key in keys.items()})
        elif scheme and module not in obstacles:
            make_experts(module, scheme.recipe)
        else:
            _leave_unquantized(module)


def _leave_unquantized(module: nn.Module) -> None:
    module.__dict__[selection.NOTE] = "it was not loaded as FP8"
    if isinstance(module, QuantizedModule):
        module.recipe = "none"
