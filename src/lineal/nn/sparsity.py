"""A layer's pattern: the layer then holds only its kept blocks, as `weight_blocks`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from lineal import ops
from lineal.core.blocks import mask_of, pattern_on, same_pattern, to_matrix
from lineal.core.pattern import Pattern
from lineal.core.versions import FORMAT_VERSION
from lineal.nn import stale
from lineal.nn.codes import own_pattern
from lineal.nn.sparse_weight import PackedWeight, wrap
from lineal.nn.stored import StoredWeight, codes_in, pickled_mask, unpickled_pattern

HEADER, MASK, BLOCKS, SCALE = "weight_header", "weight_mask", "weight_blocks", "weight_scale"
KEYS = (HEADER, MASK, BLOCKS, SCALE)
_CHILD = "_pattern_keys"


class PatternKeys(nn.Module):
    """It stores nothing, but `set_model_state_dict` sends only keys that name a module's tensor."""

    def __init__(self, layer: nn.Module, keys: tuple[str, ...], device: torch.device) -> None:
        super().__init__()
        for key in keys:
            self.register_buffer(key, torch.empty(0, device=device))
        layer._modules[_CHILD] = self
        layer.__dict__["_fqn_modifiers"] = self.belong_to_the_layer

    def belong_to_the_layer(self) -> dict[str, str]:
        return dict.fromkeys(self._buffers, _CHILD)

    def _save_to_state_dict(self, *_: Any) -> None:
        pass

    def _load_from_state_dict(self, *_: Any) -> None:
        pass


def pattern_of(layer: nn.Module) -> Pattern | None:
    """The pattern of a sparse layer, or of a `PackedWeight` that a linear layer or its shard is."""
    weight = layer._parameters.get("weight")
    weight = getattr(weight, "_local_tensor", weight)
    return weight._pattern() if isinstance(weight, PackedWeight) else vars(layer).get("_pattern")


def set_pattern(layer: Any, pattern: Pattern) -> None:
    """In place where that can be, so that captured CUDA graphs see it."""
    blocks, ours = layer._parameters[BLOCKS], layer._pattern
    with torch.inference_mode(False):
        new = own_pattern(blocks.device, pattern)
        if ours is None or ours[1:] != new[1:] or _form(ours.index) != _form(new.index):
            ours = layer._pattern = new
        elif not same_pattern(ours, new):
            ours.index.copy_(new.index)
        codes = codes_in(blocks)
        if codes is not None and codes._index is not None:
            if codes._index.is_meta:
                codes._index = ours.index.clone()
            codes._index.data.copy_(ours.index)
        PatternKeys(layer, (HEADER, MASK), blocks.device)
    _watch_wrappers()


def _form(index: Tensor) -> tuple[torch.Size, torch.device]:
    return index.shape, index.device


def make_sparse(layer: Any, blocks: nn.Parameter, pattern: Pattern) -> None:
    """Give a converted layer kept blocks in place of its weight."""
    layer._weight_cache.clear()
    others = {k: p for k, p in layer._parameters.items() if k not in ("weight", BLOCKS)}
    # The blocks come first, as the weight did: optimizer checkpoints go by position.
    layer._parameters = {BLOCKS: blocks, **others}
    set_pattern(layer, pattern)


def make_dense(layer: Any, weight: nn.Parameter) -> None:
    """Undo `make_sparse`, with this as the layer's `weight`."""
    del layer._parameters[BLOCKS], layer._modules[_CHILD], layer._pattern, layer._fqn_modifiers
    layer._parameters = {"weight": weight, **layer._parameters}


def refill(parameter: nn.Parameter, values: Tensor) -> nn.Parameter:
    """Give a Parameter values of another shape, so that optimizers go on holding it."""
    if not isinstance(parameter, StoredWeight):
        stale.note_reshaping(parameter)
        parameter.grad = None
        if parameter.is_inference():  # It has no version counter, which ordinary data needs.
            with torch.inference_mode():
                values = values.clone()
        # Autograd remembers the old shape while an old graph lives, unless the dtype changes.
        parameter.data = values.new_empty(0, dtype=torch.float64)
    parameter.data = values
    return parameter


def weight_of_blocks(layer: Any) -> Tensor:
    """A packed tensor on the memory of `weight_blocks`, to which its gradient goes."""
    blocks: Tensor = layer.weight_blocks
    pack: Callable[[Tensor, Pattern], Tensor] = wrap if ops.is_direct() else to_matrix
    matrix = pack(blocks, layer._pattern.to(blocks.device))
    return matrix.T if layer._stores_transposed else matrix


def entries_of(layer: Any) -> dict[str, Tensor]:
    """The pattern as a `state_dict` holds it. Unlike indices, a mask cannot point astray."""
    pattern = layer._pattern
    header = torch.tensor([FORMAT_VERSION, *pattern.shape], device=pattern.index.device)
    return {HEADER: header, MASK: mask_of(pattern)}


def widen(layer: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Put the dense weight in place of a sparse layer's entries."""
    *_, blocks = (state_dict.pop(prefix + key) for key in (HEADER, MASK, BLOCKS))
    matrix = to_matrix(blocks.clone(), layer._pattern.to(blocks.device))
    state_dict[prefix + "weight"] = matrix.T if layer._stores_transposed else matrix


def with_mask(attributes: dict[str, Any]) -> dict[str, Any]:
    """A sparse layer's attributes as a pickle holds them."""
    pattern = attributes.pop("_pattern")
    del attributes["_fqn_modifiers"]
    return attributes | {
        "_modules": {name: m for name, m in attributes["_modules"].items() if name != _CHILD},
        "_mask": pickled_mask(pattern),
        "_geometry": (pattern.shape, pattern.block),
    }


def pop_pattern(attributes: dict[str, Any]) -> Pattern:
    return unpickled_pattern(attributes.pop("_mask"), *attributes.pop("_geometry"))


@functools.cache
def _watch_wrappers() -> None:
    register_module_module_registration_hook(_follow_first_replica)


def _follow_first_replica(wrapper: nn.Module, _: str, model: Any) -> None:
    """DDP is about to broadcast the first rank's blocks, which mean nothing without its pattern."""
    if not isinstance(wrapper, DistributedDataParallel) or wrapper._modules:
        return
    for name, layer in model.named_modules():
        key, ours = f"{name}.{BLOCKS}".removeprefix("."), vars(layer).get("_pattern")
        if isinstance(ours, Pattern) and key not in wrapper.parameters_to_ignore:
            mask = mask_of(ours).to(getattr(layer, BLOCKS).device, torch.uint8)
            dist.broadcast(mask, group=wrapper.process_group, group_src=0)
            first = pattern_on(mask.device, mask.bool(), ours.shape, ours.block)
            if first.kept != ours.kept:
                raise ValueError(
                    f"{key} has {ours.kept} blocks here but {first.kept} on the first rank; give "
                    "all replicas the same weights before lineal.sparse.sparsify"
                )
            set_pattern(layer, first)
