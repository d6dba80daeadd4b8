"""How a block-sparse weight stands in a `state_dict`, as plain tensors.

weight_header   int64: the format version, N and K
weight_mask     bool [blocks down, blocks across]; unlike indices, it cannot point astray
weight_blocks   [kept, rows, columns] in row-major order; codes in the folder of a quantized model
weight_scale    only beside codes
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lineal.core.blocks import pattern_on, require_block_fits
from lineal.core.formats import CODE_DTYPES, FLOAT_DTYPES, FORMATS, UNSCALED, Scaling
from lineal.core.operand import Operand, empty_operand, plain
from lineal.core.pattern import BLOCK_SIZES, Pattern
from lineal.core.recipe import Recipe, weight_scaling
from lineal.core.versions import CheckpointError, described, require_known_version
from lineal.nn.sparsity import BLOCKS, HEADER, KEYS, MASK, SCALE

NOT_ZERO = (
    "{} is not zero in the blocks that this sparse layer lacks; load it before "
    "lineal.sparse.sparsify"
)


def holds_sparse(state_dict: dict[str, Any], prefix: str) -> bool:
    """This drops the empty vectors of `PatternKeys` that `set_model_state_dict` did not fill."""
    for key in (prefix + HEADER, prefix + MASK, prefix + BLOCKS):
        if getattr(state_dict.get(key), "shape", None) == (0,):
            del state_dict[key]
    return any(prefix + key in state_dict for key in (HEADER, MASK))


def take_entries(state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove a sparse weight from `state_dict`, and the dense one that it replaces."""
    if not holds_sparse(state_dict, prefix) and prefix + BLOCKS not in state_dict:
        return {}
    state_dict.pop(prefix + "weight", None)
    return {prefix + key: state_dict.pop(prefix + key, None) for key in KEYS}


def read_operand(
    state_dict: Mapping[str, Any], prefix: str, shape: tuple[int, ...], recipe: Recipe
) -> Operand:
    """The stored weight, checked against the [N, K] and the recipe of the layer that takes it."""
    header, mask, blocks, scale = (state_dict.get(prefix + key) for key in KEYS)
    if not isinstance(header, Tensor) or header.dtype != torch.int64 or header.dim() != 1:
        raise _fault(prefix + HEADER, header, "an int64 vector")
    numbers = header.tolist()
    require_known_version(max(numbers[:1], default=0), prefix + HEADER)
    if numbers[1:] != list(shape):
        raise CheckpointError(
            f"{prefix + HEADER} describes a weight of shape {tuple(numbers[1:])}, but the layer "
            f"needs {tuple(shape)}"
        )
    if (
        not isinstance(blocks, Tensor)
        or blocks.dtype not in (*FLOAT_DTYPES, *CODE_DTYPES)
        or blocks.dim() != 3
        or any(side not in BLOCK_SIZES for side in blocks.shape[1:])
    ):
        raise _fault(prefix + BLOCKS, blocks, f"floats [kept, rows, columns], sides {BLOCK_SIZES}")
    block = blocks.shape[1], blocks.shape[2]
    grid = tuple(-(-length // side) for length, side in zip(shape, block, strict=True))
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != grid:
        raise _fault(prefix + MASK, mask, f"torch.bool of shape {grid}")
    # A file can put any byte in a bool.
    pattern = pattern_on(blocks.device, mask.view(torch.uint8) != 0, shape, block)
    if pattern.kept != len(blocks):
        raise CheckpointError(
            f"{prefix + MASK} keeps {pattern.kept} blocks but {prefix + BLOCKS} holds "
            f"{len(blocks)}; load both from one checkpoint"
        )
    try:
        require_block_fits(block, recipe)
    except ValueError as error:
        raise CheckpointError(f"{prefix + BLOCKS}: {error}") from error
    scaling = weight_scaling(recipe)
    if blocks.dtype in FLOAT_DTYPES and scale is None:
        return plain(blocks, pattern)
    if blocks.dtype != scaling.dtype:
        raise _fault(prefix + BLOCKS, blocks, f"{scaling.dtype} beside a scale")
    require_scale(prefix + SCALE, scale, pattern.shape, scaling, pattern)
    return Operand(blocks, scale, scaling, pattern)


def require_scale(
    key: str, scale: object, shape: Any, scaling: Scaling, pattern: Pattern | None = None
) -> None:
    """Raise unless `scale` suits codes of this [N, K], dense or sparse."""

    def needed(by: Scaling) -> str:
        like = empty_operand(shape[0], shape[1], by, torch.device("meta"), pattern).scale
        return "no scale" if by == UNSCALED else described(like)

    if described(scale) != needed(scaling):
        alike = {name: f.weight for name, f in FORMATS.items() if f.weight.dtype == scaling.dtype}
        others = [repr(name) for name, by in alike.items() if described(scale) == needed(by)]
        cure = f"convert the model with {' or '.join(others)}" if others else "it fits no format"
        raise CheckpointError(
            f"{key} is {described(scale)}, but the layer's recipe needs {needed(scaling)}; {cure}"
        )


def _fault(key: str, value: object, needed: str) -> CheckpointError:
    return CheckpointError(
        f"{key} is {described(value)}, but a sparse layer needs {needed}; load the whole "
        "checkpoint, uncast"
    )
