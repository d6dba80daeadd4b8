"""A layer's pattern: the layer then holds only its kept blocks, as `weight_blocks`."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lineal import ops
from lineal.core.blocks import mask_of, same_pattern, to_matrix
from lineal.core.pattern import Pattern
from lineal.core.versions import FORMAT_VERSION
from lineal.nn import stale
from lineal.nn.codes import AWAITS_PATTERN, index_on
from lineal.nn.sparse_weight import PackedWeight, wrap
from lineal.nn.stored import StoredWeight, codes_in, pickled_mask, unpickled_pattern

HEADER, MASK, BLOCKS, SCALE = "weight_header", "weight_mask", "weight_blocks", "weight_scale"
KEYS = (HEADER, MASK, BLOCKS, SCALE)
_CHILD = "_pattern_keys"


class _Index(Tensor):
    """A pattern's index as a buffer. An average of models must not round it."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_average = func is Tensor.copy_ and args[1].is_floating_point()
        if is_average or (func is torch._foreach_addcdiv_ and all(type(x) is cls for x in args[0])):
            return args[0]
        return super().__torch_function__(func, types, args, kwargs)


class PatternKeys(nn.Module):
    """Shows torch.distributed what a layer's pattern needs. It stores nothing.

    `set_model_state_dict` sends only the keys that name a Parameter or a buffer, and
    data-parallel replicas take their first rank's buffers.
    """

    def __init__(self, keys: tuple[str, ...], device: torch.device, index: Tensor | None) -> None:
        super().__init__()
        for key in keys:
            self.register_buffer(key, torch.empty(0, device=device))
        if index is not None:
            self.register_buffer("index", index.as_subclass(_Index), persistent=False)

    def attach(self, layer: nn.Module) -> None:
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
        new = pattern._replace(index=index_on(blocks.device, pattern.index))
        if ours is None or ours[1:] != new[1:] or _form(ours.index) != _form(new.index):
            ours = layer._pattern = new
        elif not same_pattern(ours, new):
            ours.index.copy_(new.index)
        codes = codes_in(blocks)
        if codes is not None and codes._index is not None:
            if codes._index.is_meta:
                codes._index = ours.index.clone()
            codes._index.data.copy_(ours.index)
        PatternKeys((HEADER, MASK), blocks.device, ours.index.to(blocks.device)).attach(layer)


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


def pattern_for_call(layer: Any, blocks: Tensor, pattern: Pattern) -> Pattern:
    """The pattern on the blocks' device, since offloading moves them alone."""
    follow_first_replica(blocks, pattern)
    if pattern.index.device == blocks.device:
        return pattern
    return pattern._replace(index=pattern.index.to(blocks.device))


def weight_of_blocks(layer: Any) -> Tensor:
    """A packed tensor on the memory of `weight_blocks`, to which its gradient goes."""
    blocks: Tensor = layer.weight_blocks
    pack: Callable[[Tensor, Pattern], Tensor] = wrap if ops.is_direct() else to_matrix
    matrix = pack(blocks, pattern_for_call(layer, blocks, layer._pattern))
    return matrix.T if layer._stores_transposed else matrix


def entries_of(layer: Any) -> dict[str, Tensor]:
    """The pattern as a `state_dict` holds it. Unlike indices, a mask cannot point astray."""
    pattern = layer._pattern
    follow_first_replica(layer._parameters.get(BLOCKS), pattern)
    header = torch.tensor([FORMAT_VERSION, *pattern.shape], device=pattern.index.device)
    return {HEADER: header, MASK: mask_of(pattern)}


def widen_for_plain_loaders(layer: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Give a `save_pretrained` that records nothing of lineal's the dense weight. Its
    `from_pretrained` would pass over the blocks, and leave the layer random."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name.endswith("state_dict"):
        frame = frame.f_back
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if frame.f_code.co_name == "save_pretrained" and package in ("transformers", "diffusers"):
        *_, blocks = (state_dict.pop(prefix + key) for key in (HEADER, MASK, BLOCKS))
        matrix = to_matrix(blocks.clone(), pattern_for_call(layer, blocks, layer._pattern))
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


def follow_first_replica(blocks: Any, pattern: Pattern) -> None:
    """Quantize the values that DDP brought, now that their pattern has come too."""
    if type(blocks) is not StoredWeight or torch.compiler.is_compiling():
        return
    if AWAITS_PATTERN in blocks._data.__dict__:
        blocks._index.data.copy_(pattern.index)  # type: ignore[union-attr]
        blocks.write(blocks._data.__dict__[AWAITS_PATTERN])
