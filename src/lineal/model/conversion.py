"""`convert`. It checks everything first, so a failure changes nothing."""

import warnings
from typing import TypeVar

from torch import nn

from lineal.core.blocks import require_block_fits
from lineal.core.formats import require_float_tensor
from lineal.core.recipe import Recipe, as_recipe
from lineal.nn import bsr, lora_notice, selection, sparsity, stale, state
from lineal.nn.experts_layer import NO_TENSOR_SCALE, make_experts, stack_names
from lineal.nn.linear import QuantizedLayer, held_by, make_quantized
from lineal.nn.module import QuantizedModule, require_module
from lineal.nn.selection import NOTE
from lineal.nn.sparse_weight import is_packed, unpack

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    recipe: Recipe | str = "fp8",
    *,
    skip: selection.Globs = (),
    include: selection.Globs = (),
    only: selection.Globs = (),
) -> Model:
    """Make the linear layers and experts of `model` compute by `recipe`, in place, and return it.

    Parameters, hooks and the `state_dict` stay as they are. Heads, adapters, mixture-of-experts
    routers and what the model keeps in fp32 are left alone; `lineal.explain` lists every layer.
    A layer with a weight in torch's BSR layout becomes a sparse layer, as by `sparsify`.

    Args:
        skip: globs of module names to leave as they are. A match covers the modules below it.
        include: globs that bring in a head or a router. `skip` wins over `include`.
        only: globs of the layers to change; every other is left as it is. A head or a router
            below a match still needs `include`, unless the glob matches its own name.
    """
    require_module(model)
    recipe = as_recipe(recipe)
    experts = selection.experts(model)
    layers = selection.linears(model) | experts
    skipped = selection.skipped(model, skip)
    included = selection.matching(layers, include, "include")
    only = selection.as_list(only)
    if only:
        wanted = selection.matching(layers, only, "only")
        included |= selection.named(layers, only)
    left = {
        layer: f"{reason}; name it in include= to convert it"
        for layer, reason in selection.sensitive(model).items()
        if layer not in included and not _was_converted(layer)
    }
    if recipe.format == "fp8-tensor":
        left |= dict.fromkeys(experts, NO_TENSOR_SCALE)
    if only:
        others = [layer for layer in layers if layer not in wanted]
        left |= {m: vars(m).get(NOTE) or left.get(m, "it does not match only=") for m in others}
    obstacles = selection.obstacles(model)
    left |= obstacles | dict.fromkeys(skipped, "it matches skip=")
    chosen = [layer for layer in layers if layer not in left]

    for layer in chosen:
        name, weight = f"the weight of {layers[layer][0] or 'the layer'}", held_by(layer)
        if isinstance(layer, QuantizedModule):
            layer._checked_recipe(recipe)
        if layer in experts:
            for key in stack_names(layer):
                require_float_tensor(name, getattr(layer, key))
        elif weight is not None and is_packed(weight):
            require_block_fits(unpack(weight, name)[1].block, recipe)
        else:
            require_float_tensor(name, layer.weight if weight is None else weight)
    if not chosen:
        warnings.warn(
            "convert changed no layer; print(lineal.explain(model)) says why", stacklevel=2
        )

    adopt_packed([layer for layer in chosen if bsr.is_bsr(held_by(layer))])
    for layer in layers:
        if layer not in left:
            layer.__dict__.pop(NOTE, None)
            (make_experts if layer in experts else make_quantized)(layer, recipe)
        elif not _was_converted(layer):
            layer.__dict__[NOTE] = left[layer]
            if layer not in obstacles and layer not in experts:
                state.expect_codes(layer, recipe.format)
    hook_bypassed_layers(model)
    lora_notice.adopt_all(model)
    return model


def _was_converted(layer: nn.Module) -> bool:
    """`sparsify` or `parallelize` alone does not count: such a head is still left unquantized."""
    if not isinstance(layer, QuantizedLayer):
        return isinstance(layer, QuantizedModule)
    only_reshaped = layer._pattern is not None or layer._sharding is not None
    return not only_reshaped or layer.recipe.format != "none"


def adopt_packed(layers: list[nn.Module]) -> None:
    """Make sparse layers of those whose weight is a packed or BSR tensor. Ties are kept."""
    weights = {layer: layer._parameters.get("weight") for layer in layers}
    adopted = {}
    for layer, weight in weights.items():
        if weight is not None and is_packed(weight):
            if id(weight) not in adopted:
                blocks, pattern = unpack(weight, "weight")
                parameter = nn.Parameter(blocks.detach().contiguous(), weight.requires_grad)
                adopted[id(weight)] = parameter, pattern
                stale.note_replaced(weight, "sparsify, convert and freeze")
            sparsity.make_sparse(make_quantized(layer), *adopted[id(weight)])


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
