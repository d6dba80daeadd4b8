"""`convert` and `freeze`. Both check everything first, so a failure changes nothing."""

import sys
import warnings
from typing import TypeVar

from torch import Tensor, nn

from lineal import ops, sparse_ops
from lineal.core.formats import UNSCALED, require_float_tensor
from lineal.core.recipe import Recipe, as_recipe, weight_scaling
from lineal.nn import bsr, selection, sparse
from lineal.nn.blocks import require_block_fits
from lineal.nn.frozen import FrozenLayer, make_frozen, pack
from lineal.nn.linear import QuantizedLayer, make_quantized, quantized_layers, require_module
from lineal.nn.sparse_state import BLOCKS
from lineal.nn.sparse_weight import PackedWeight, is_packed, unpack

Model = TypeVar("Model", bound=nn.Module)

NOTE = "_lineal_note"
"""The attribute in which a layer keeps why it was left as it is, for `explain`."""
SPARSE_NOTE = "_lineal_sparse_note"
"""The same for why `sparsify` left it dense."""


def convert(
    model: Model,
    recipe: Recipe | str = "fp8",
    *,
    skip: selection.Globs = (),
    include: selection.Globs = (),
) -> Model:
    """Make the linear layers of `model` compute by `recipe`, in place, and return it.

    Parameters, hooks and the `state_dict` stay as they are. The output head, LoRA adapters and
    mixture-of-experts routers are left alone; `lineal.explain` lists every layer.
    A layer with a weight in torch's BSR layout becomes a sparse layer, as by `sparsify`.

    Args:
        skip: globs of module names to leave as they are. A match covers the modules below it.
        include: globs that bring in a head or a router. `skip` wins over `include`.
    """
    require_module(model)
    recipe = as_recipe(recipe)
    layers = selection.linears(model)
    skipped = selection.matching(layers, skip, "skip")
    included = selection.matching(layers, include, "include")
    left = {
        layer: f"{reason}; name it in include= to convert it"
        for layer, reason in selection.sensitive(model).items()
        if layer not in included and not _was_converted(layer)
    }
    left |= selection.obstacles(model) | dict.fromkeys(skipped, "it matches skip=")
    chosen = [layer for layer in layers if layer not in left]

    for layer in chosen:
        name = layers[layer][0] or "the layer"
        if isinstance(layer, QuantizedLayer):
            layer._checked_recipe(recipe)
        if isinstance(layer, FrozenLayer | sparse.SparseLayer):
            continue
        if is_packed(layer.weight):
            _, pattern = unpack(layer.get_parameter("weight"), f"the weight of {name}")
            require_block_fits(pattern.block, recipe)
        else:
            require_float_tensor(f"the weight of {name}", layer.weight)
    if not chosen:
        warnings.warn(
            "convert changed no layer; print(lineal.explain(model)) says why", stacklevel=2
        )

    sparse.adopt_packed([layer for layer in chosen if bsr.is_bsr(layer._parameters.get("weight"))])
    for layer in layers:
        if layer not in left:
            layer.__dict__.pop(NOTE, None)
            make_quantized(layer, recipe)
        elif not _was_converted(layer):
            layer.__dict__[NOTE] = left[layer]
    hook_bypassed_layers(model)
    return model


def _was_converted(layer: nn.Module) -> bool:
    """`sparsify` or `parallelize` alone does not count: such a head is still left unquantized."""
    if not isinstance(layer, QuantizedLayer):
        return False
    only_reshaped = isinstance(layer, sparse.SparseLayer) or layer._is_parallel
    return not only_reshaped or weight_scaling(layer.recipe) != UNSCALED


def freeze(model: Model) -> Model:
    """Make the quantized weights of a converted model the only copy, in place, and return it.

    The outputs keep their bits. Gradients still reach inputs and biases, but not the weights.
    A weight that is tied to a module that stays unfrozen, such as an embedding, stays tied.
    """
    layers = {
        name: layer
        for name, layer in quantized_layers(model, "freeze").items()
        if not isinstance(layer, FrozenLayer) and weight_scaling(layer.recipe) != UNSCALED
    }
    for name, layer in layers.items():
        _require_freezable(name or "the layer", layer)
    tied = _tied_elsewhere(model, set(layers.values()))
    sparse.adopt_packed([layer for layer in layers.values() if layer not in tied])

    # Each original is released before the next is quantized, so a model that fits can freeze.
    packed: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}
    keys = {layer: (id(_stored_weight(layer)), *_layout(layer)) for layer in layers.values()}
    for layer, key in keys.items():
        if layer in tied:
            layer.__dict__[NOTE] = f"not frozen: its weight is tied to {tied[layer]}"
        elif isinstance(layer, sparse.SparseLayer):
            packed[key] = _freeze_sparse(layer, packed.get(key))
        else:
            if key not in packed:
                packed[key] = pack(ops.quantize_one(layer._matrix(), weight_scaling(layer.recipe)))
            make_frozen(layer, packed[key])
    _keep_savable(model)
    return model


def _keep_savable(model: nn.Module) -> None:
    """Left alone, `save_pretrained` would write FP8 bytes that readers take for the weights."""
    savable = [module for module in model.modules() if hasattr(module, "save_pretrained")]
    transformers = sys.modules.get("transformers")
    if savable and transformers is not None and transformers.__version__.startswith("5."):
        from lineal.checkpoint.export import keep_savable

        for module in savable:
            if isinstance(module, transformers.PreTrainedModel):
                keep_savable(module)


def _freeze_sparse(
    layer: sparse.SparseLayer, buffers: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    blocks = layer.weight_blocks
    if buffers is None:
        operand = sparse_ops.quantize(blocks, layer._pattern(), weight_scaling(layer.recipe))
        buffers = sparse.frozen_buffers(operand, blocks.device)
    sparse.make_frozen_sparse(layer, buffers, layer._known_pattern(), blocks.dtype)
    return buffers


def _stored_weight(layer: QuantizedLayer) -> Tensor | None:
    return layer._parameters.get(BLOCKS, layer._parameters.get("weight"))


def _layout(layer: QuantizedLayer) -> tuple[str, bool]:
    return layer.recipe.format, layer._stores_transposed


def _require_freezable(name: str, layer: QuantizedLayer) -> None:
    weight = _stored_weight(layer)
    if weight is None:
        raise ValueError(
            f"the weight of {name} is computed from other tensors; remove its parametrization "
            "or pruning hook before freeze"
        )
    if type(weight) not in (nn.Parameter, PackedWeight):
        raise TypeError(
            f"the weight of {name} is a {type(weight).__name__}; freeze takes plain Parameters, "
            "so call it before wrapping the weights, and use reuse_weights on a sharded model"
        )
    require_float_tensor(f"the weight of {name}", weight)


def _tied_elsewhere(model: nn.Module, freezing: set[QuantizedLayer]) -> dict[QuantizedLayer, str]:
    holders = {
        id(parameter): f"{module_name}.{name}".lstrip(".")
        for module_name, module in model.named_modules()
        if module not in freezing
        for name, parameter in module.named_parameters(recurse=False)
    }
    weights = {layer: id(_stored_weight(layer)) for layer in freezing}
    return {layer: holders[weight] for layer, weight in weights.items() if weight in holders}


def hook_bypassed_layers(model: nn.Module) -> None:
    for layer in bypassed_layers(model):
        layer.register_forward_pre_hook(_must_be_called)


def bypassed_layers(model: nn.Module) -> list[nn.Module]:
    """In eval mode nn.TransformerEncoderLayer bypasses its linears, unless one has a hook."""
    return [
        layer
        for module in model.modules()
        if isinstance(module, nn.TransformerEncoderLayer)
        for layer in module.children()
        if isinstance(layer, QuantizedLayer)
        and _must_be_called not in layer._forward_pre_hooks.values()
    ]


def _must_be_called(module: nn.Module, arguments: object) -> None:
    """A hook that works by being there. Pickles name it, so it keeps its name and module."""
