"""The quantized stacks of experts: joined from a folder's tensors, and cut into matrices for one.

Neither changes a code. Scales pass through one for each row, which every scaling can become.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lineal.checkpoint import stacks
from lineal.checkpoint.matching import Target
from lineal.checkpoint.scheme import Layout, Scheme, scheme_with
from lineal.checkpoint.source import Weights
from lineal.checkpoint.stacks import Names, Stack
from lineal.checkpoint.stored import (
    CODES,
    Stacked,
    StoredLayer,
    dense_layer,
    has_stacked_scales,
    stacked_layer,
    to_store,
)
from lineal.core import pieces
from lineal.core.formats import Scaling
from lineal.core.operand import Operand, scale_of
from lineal.core.recipe import Recipe, stack_scaling, weight_scaling
from lineal.nn import selection
from lineal.nn.experts_layer import stack_names
from lineal.nn.weight import InputRule

_KEPT = "_lineal_stored_as"


def stored_stacks(
    model: nn.Module, weights: Weights, targets: Mapping[str, Target], layout: Layout
) -> dict[str, StoredLayer]:
    """By their keys in the model, those of the modules that are all codes, in one scheme."""
    sources, obstacles = stacks.sources(targets), selection.obstacles(model)
    layers: dict[str, StoredLayer] = {}
    # transformers would give the values of these to modules that the folder does not hold.
    shared = {v for k, v in getattr(model, "all_tied_weights_keys", {}).items() if k not in sources}
    for module, names in selection.experts(model).items():
        own = {f"{names[0]}.{stack}": stack for stack in stack_names(module)}
        dtypes = {weights.headers[key].dtype for each in own for key in sources.get(each, ())}
        if (
            len(dtypes) != 1
            or dtypes - {*CODES.values()}
            or module in obstacles
            or shared & own.keys()
        ):
            continue
        found = {}
        for key, stack in own.items():
            where = stacks.find(weights, module, stack, sources.get(key, {}))
            if where is not None and (layer := _stored_stack(weights, key, where, layout)):
                found[key] = layer
        if len(found) == len(own) and len({layer.scheme for layer in found.values()}) == 1:
            layers |= found
    return layers


def _stored_stack(weights: Weights, own: str, stack: Stack, layout: Layout) -> StoredLayer | None:
    keys = [key for group in stack.groups for key in group]
    names = [key.removesuffix(".weight") for key in keys]
    scheme, *others = {layout.scheme_for({name, own}, nn.Linear) for name in names}
    if others or scheme is None or scheme.recipe.format == "none":
        return None
    if weights.headers[keys[0]].dtype != CODES[scheme.scaling.dtype]:
        return None
    whole = f"{stacks.block_of(keys[0])}.{own.rpartition('.')[2]}"
    # Only other tools write that form.
    may_be_stacked = not (scheme.scaling.rotation or scheme.scaling.has_divisor)
    if may_be_stacked and len(weights.headers[keys[0]].shape) == 3:
        form = stack.piece_shape, stack.is_turned, stack.has_halves and len(keys) == 1
        each = (Stacked(key, [key], *form) for key in keys)
        parts = [stacked_layer(weights, stacked, scheme, layout) for stacked in each]
    elif may_be_stacked and has_stacked_scales(weights, whole, layout):
        # transformers unstacks only the codes.
        stacked = Stacked(whole, keys, stack.shape, False, stack.has_halves)
        parts = [stacked_layer(weights, stacked, scheme, layout)]
        stack = stack._replace(groups=[[whole]])
    else:
        parts = [dense_layer(weights, name, scheme, layout) for name in names]
    return _joined(own, stack, parts) if len({part.scheme for part in parts}) == 1 else None


def _joined(own: str, stack: Stack, parts: list[StoredLayer]) -> StoredLayer:
    """The stack with one of `parts` for each of its keys."""
    scheme, (experts, rows, columns) = parts[0].scheme, stack.piece_shape
    grid = len(stack.groups), experts, len(stack.groups[0]), rows

    def read() -> Operand:
        scaling = pieces.refined(scheme.scaling, 0)
        if len(parts) == 1 and scaling == scheme.scaling:
            return parts[0].read()
        data = torch.empty(*grid, scaling.width(columns), dtype=scaling.dtype, device="cpu")
        across = scaling.scale_shape(1, columns)[1]
        scale = torch.empty(*grid, across, dtype=scaling.scale_dtype, device="cpu")
        for index, part in enumerate(parts):
            piece, (group, place) = part.read(), divmod(index, grid[2])
            data[group, :, place] = piece.data.unflatten(0, (experts, rows))
            scale[group, :, place] = _row_scales(piece).unflatten(0, (experts, rows))
        joined = Operand(data.flatten(0, -2), scale.flatten(0, -2), scaling)
        usual = stack_scaling(recipe_for(scheme), stack.shape)
        if usual == scaling or not _has_blocks(joined, stack.shape[1], usual):
            return joined
        return Operand(joined.data, scale_of(joined)[:: usual.rows], usual)

    inputs = [part.input_scale for part in parts if part.input_scale is not None]
    by_expert = torch.stack(inputs).view(grid[0], grid[2], -1).mT.flatten(0, 1) if inputs else None
    keys = tuple(key for part in parts for key in part.keys)
    return StoredLayer(scheme, own, keys, read, by_expert)


def recipe_for(scheme: Scheme) -> Recipe:
    """That of experts which are stored by this scheme. A matrix's scale becomes its rows'."""
    recipe = scheme.recipe
    return replace(recipe, format="fp8") if recipe.format == "fp8-tensor" else recipe


def keep(module: nn.Module, layers: Mapping[str, StoredLayer]) -> None:
    """Experts scale each token by itself. A server may still use a checkpoint's rule for inputs
    when it opens what is saved from them."""
    scheme = next(iter(layers.values())).scheme
    scales = {stack: x.input_scale for stack, x in layers.items() if x.input_scale is not None}
    # As plain data, so that pickles name no class.
    vars(module)[_KEPT] = scheme.recipe.format, scheme.inputs and tuple(scheme.inputs), scales


def scheme_of(module: Any) -> Scheme:
    """How experts are stored that lineal has quantized."""
    scaling = weight_scaling(module.recipe)
    sides = [side for stack in stack_names(module) for side in _matrix_shape(module, stack)]
    return Scheme(module.recipe, by_rows=any(side % max(scaling.rows, 1) for side in sides))


def stored_module(
    module: Any, name: str, names: Names, operands: Mapping[str, Operand]
) -> tuple[Scheme, dict[str, Tensor]]:
    """A folder's tensors for these stacks: as they were loaded, while their scales allow that."""
    choices, inputs = [scheme_of(module), Scheme(module.recipe, by_rows=True)], {}
    if _KEPT in vars(module):
        format, rule, inputs = vars(module)[_KEPT]
        kept = scheme_with(replace(module.recipe, format=format), rule and InputRule(*rule))
        choices[:0] = [kept] * (recipe_for(kept) == module.recipe)
    scheme = next(
        choice
        for choice in choices
        if all(
            _has_blocks(operand, _matrix_shape(module, stack)[0], choice.scaling)
            for stack, operand in operands.items()
        )
    )
    tensors: dict[str, Tensor] = {}
    for stack, operand in operands.items():
        experts, parts = len(getattr(module, stack)), stacks.parts_of(module, stack, names)
        matrices = [f"{name}.{index}.{part}" for index in range(experts) for part in parts]
        tensors |= cut(operand, matrices, scheme.scaling, _matrix_shape(module, stack)[1])
        if scheme.inputs is not None and scheme.inputs.static:
            each = inputs[stack].expand(experts, len(parts)).reshape(-1, 1)
            tensors |= {f"{m}.input_scale": x.clone() for m, x in zip(matrices, each, strict=True)}
    return scheme, tensors


def cut(operand: Operand, names: list[str], scaling: Scaling, columns: int) -> dict[str, Tensor]:
    """Equal shares of the rows, as linear layers of these names that have this scaling."""
    tensors, height = dict[str, Tensor](), len(operand.data) // len(names)
    shares = zip(names, operand.data.split(height), _row_scales(operand).split(height), strict=True)
    for name, data, scale in shares:
        parts = to_store(Operand(data, scale[:: scaling.rows or height], scaling), columns)
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return tensors


def _matrix_shape(module: Any, stack: str) -> tuple[int, int]:
    _, rows, columns = stacks.shape_of(module, stack)
    return rows // len(stacks.parts_of(module, stack)), columns


def _row_scales(operand: Operand) -> Tensor:
    rows, scale = len(operand.data), scale_of(operand)
    if operand.scaling.rows == 1:
        return scale
    return scale.repeat_interleave(operand.scaling.rows or rows, 0)[:rows]


def _has_blocks(operand: Operand, height: int, scaling: Scaling) -> bool:
    """Whether each matrix of `height` rows has the same scales throughout a block of `scaling`."""
    if scaling.rows == 1:
        return True
    scale, step = _row_scales(operand).unflatten(0, (-1, height)), scaling.rows or height
    return torch.equal(scale, scale[:, ::step].repeat_interleave(step, 1)[:, :height])
