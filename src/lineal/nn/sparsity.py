"""A layer's pattern: the layer then holds only its kept blocks, as `weight_blocks`."""

import functools
import weakref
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
from lineal.nn.codes import AWAITED, own_pattern
from lineal.nn.sparse_weight import PackedWeight, wrap
from lineal.nn.stored import StoredWeight, codes_in, pickled_mask, unpickled_pattern
from lineal.nn.watched import Watched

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
        # Whoever copies a model's Parameters and buffers must get its pattern too.
        follow = functools.partial(_follow_index, weakref.ref(layer))
        PatternKeys(layer, (HEADER, MASK), blocks.device).register_buffer(
            "index", Watched(ours.index.to(blocks.device), follow), persistent=False
        )
    _watch_wrappers()


def _follow_index(reference: Callable[[], Any], index: Tensor) -> None:
    if (layer := reference()) is not None and layer._pattern is not None:
        _rearrange(layer, layer._pattern._replace(index=index), layer._parameters[BLOCKS])


def _follow_mask(reference: Callable[[], Any], blocks: Tensor, mask: Tensor) -> None:
    layer = reference()
    if layer is None or layer._pattern is None:
        return
    if _address(blocks) != _address(layer._parameters[BLOCKS]):
        return  # The layer has moved on, and this `state_dict` is a mere copy.
    ours = layer._pattern
    new = pattern_on(ours.index.device, mask, ours.shape, ours.block)
    if new.kept != ours.kept:
        raise ValueError(
            f"this {MASK} keeps {new.kept} blocks but its layer holds {ours.kept}; pass the new "
            "weights to load_state_dict"
        )
    if not same_pattern(ours, new):
        _rearrange(layer, new, blocks)
        set_pattern(layer, new)


def _address(blocks: Tensor) -> int:
    return getattr(blocks, "_local_tensor", blocks).data_ptr()


def _rearrange(layer: Any, pattern: Pattern, blocks: Tensor) -> None:
    """Scales depend on where blocks lie, so frozen ones that came before their pattern are
    written again."""
    layer._weight_cache.clear()
    codes = codes_in(blocks)
    if codes is None or codes._index is None or codes.is_meta:
        return
    if not same_pattern(codes.operand.pattern or pattern, pattern):
        awaited, values = vars(codes._data).get(AWAITED), codes.unrounded()
        codes._index.data.copy_(pattern.index)
        if awaited is None or not codes.take_codes(awaited):
            codes.write_range(values)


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


def entries_of(layer: Any, blocks: Tensor | None) -> dict[str, Tensor]:
    """The pattern as a `state_dict` holds it beside `blocks`. Unlike indices, a mask cannot point
    astray. A write to it reaches the layer, as one to the blocks does."""
    pattern = layer._pattern
    header = torch.tensor([FORMAT_VERSION, *pattern.shape], device=pattern.index.device)
    with torch.inference_mode(False):
        mask = mask_of(pattern)
        if blocks is not None and type(mask) is Tensor:
            reference = weakref.ref(layer)
            # Not a partial, whose blocks `async_save` would copy again.
            mask = Watched(mask, lambda new: _follow_mask(reference, blocks, new))
    return {HEADER: header, MASK: mask}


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
