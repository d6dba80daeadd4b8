"""Stored tensors for which a model has no place: which may be passed over, and which are kept."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor, nn

from lineal.checkpoint.scheme import Layout
from lineal.checkpoint.source import Weights
from lineal.core.versions import CheckpointError

_CACHE_SCALE = r"(?:\.[kv]_proj)?\.(q|k|v|kv)_(scale|zero_point)$"
_OUTPUT_SCALE = r"\.([qkv])_proj\.output_(scale)$"
"""The name that servers also take for it in the layout "fp8"."""
_HARMLESS = (
    _CACHE_SCALE,
    r"[._](input|output|activation)_(scale|scale_ub|zero_point)$",
    r"\.(weight_shape|input_global_scale)$",
    r"\.(rotary_emb\.inv_freq|position_ids)$",
)
"""The weights have the same values without these."""
_PREDICTS = (".eh_proj.weight", ".enorm.weight")
"""They mark a layer that predicts further tokens, as DeepSeek's last. Only servers run it."""
_KEPT = "_lineal_kv_cache"


class Cache(NamedTuple):
    scheme: dict[str, Any] | None
    scales: dict[str, Tensor]


def unknown(model: nn.Module, unused: Collection[str]) -> list[str]:
    """Those of the `unused` keys that nothing accounts for."""
    patterns = [*_HARMLESS, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
    extra = tuple({k.removesuffix(e) + "." for k in unused for e in _PREDICTS if k.endswith(e)})
    return [
        k for k in unused if not (k.startswith(extra) or any(re.search(p, k) for p in patterns))
    ]


def require_spare(
    model: nn.Module, name: str, unused: Collection[str], used: Collection[str]
) -> None:
    """A model may leave out a whole part, such as another task's head. It computes something else
    without one of its layers, or without a tensor that goes with one of its weights."""
    stacks = {_stack(key) for key in (*used, *model.state_dict())} - {None}
    for key in sorted(unknown(model, unused)):
        owners = (key[: dot.end()] for dot in re.finditer(r"\.", key))
        is_in_layers = key.endswith(".weight") and _stack(key) in stacks
        is_of_stack = any(key[: bar.start()] in used for bar in re.finditer("_", key))
        if is_in_layers or is_of_stack or any(f"{owner}weight" in used for owner in owners):
            raise CheckpointError(
                f"{name} holds {key}, for which the model of its config has no place; pass the "
                "config that belongs to these weights, with all their layers"
            )


def read_cache(weights: Weights, unused: Collection[str], layout: Layout) -> Cache:
    """The scales of a quantized KV cache, named and shaped as compressed-tensors has them."""
    scales = {}
    for key in unused:
        if found := re.search(_CACHE_SCALE, key) or re.search(_OUTPUT_SCALE, key):
            for letter in found[1]:
                scale = weights.read(key)
                scales[f"{key[: found.start()]}.{letter}_{found[2]}"] = (
                    scale if scale.dim() else scale[None]
                )
    return Cache(layout.kv_cache if scales else None, scales)


def keep_cache(model: nn.Module, cache: Cache) -> None:
    """lineal quantizes no cache, but a server may that opens what is saved from this model."""
    vars(model).pop(_KEPT, None)
    if cache.scales:
        vars(model)[_KEPT] = tuple(cache)  # So pickles name no class.


def kept_cache(model: nn.Module) -> Cache:
    return Cache(*vars(model).get(_KEPT, (None, {})))


def _stack(key: str) -> str | None:
    """The name of the list of layers that holds this tensor."""
    found = re.match(r"(.+?)\.\d+\.", key)
    return found[1] if found else None
