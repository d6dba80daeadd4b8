"""The tensors in whatever a module returns, and how much a change to each of them counts."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor, nn

Named = tuple[Any, Tensor]
"""A tensor, and the key or the attribute under which it was found."""


def floats_in(value: Any, key: Any = None, seen: set[int] | None = None) -> Iterator[Named]:
    """Each once, dense and real. A key-value cache is state, and no part of the answer."""
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, nn.Module | str | bytes) or _is_cache(value):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        if value.is_nested or value.layout != torch.strided:
            value = value.values() if value.is_nested else value.to_dense()
        if value.numel() and (value.is_floating_point() or value.is_complex()):
            yield key, torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        return
    for name, part in _parts(value):
        yield from floats_in(part, name, seen)


def _is_cache(value: Any) -> bool:
    return any(kind.__name__.endswith("Cache") for kind in type(value).__mro__)


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    fields = getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", None)
    if fields:
        return [(name, getattr(value, name, None)) for name in fields]
    if isinstance(value, Sequence | Set):
        return [(None, part) for part in value]
    is_data = not callable(value) and not isinstance(value, type(torch))
    return list(getattr(value, "__dict__", {}).items()) if is_data else []


def is_broken(value: Any) -> bool:
    """Minus infinity is not a fault: masks are made of it."""
    return any(not (tensor < torch.inf).all() for _, tensor in floats_in(value))


def are_logits(output: Named) -> bool:
    """With more dimensions they are an image's, whose classes are not the last."""
    key, tensor = output
    return key == "logits" and 1 <= tensor.dim() <= 3 and tensor.shape[-1] > 1


@torch.no_grad()
def random_directions(outputs: Sequence[Named], seed: int) -> list[Tensor]:
    """For each output a direction v, so that the mean of (v · change)² is, up to one factor,
    twice the KL divergence for logits and the squared relative change for anything else."""
    directions, weights = [], []
    for index, output in enumerate(outputs):
        values = output[1].float()
        generator = torch.Generator(values.device).manual_seed(seed * len(outputs) + index)
        signs = values.new_empty(values.shape).bernoulli_(generator=generator).mul_(2).sub_(1)
        if are_logits(output):
            p = values.softmax(-1).nan_to_num_(0)
            signs *= p.sqrt()
            directions.append(signs.sub_(p.mul_(signs.sum(-1, keepdim=True))))
            weights.append((values.numel() / values.shape[-1]) ** -0.5)
        else:
            is_finite = values.isfinite()
            directions.append(signs.mul_(is_finite))
            weights.append(1 / (values.where(is_finite, 0).norm().item() or 1))
    # Elements of about 1 keep the gradients within fp16's range.
    return [v.mul_(weight / max(weights)) for v, weight in zip(directions, weights, strict=True)]
