"""The tensors in a model's arguments, and copies of the arguments with only a few tokens."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

_TOKENS, _SEQUENCES = 8, 2
_CONSTANTS = (int, float, str, slice, torch.dtype, torch.device)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """`tree_map`, which also opens dataclasses and a tokenizer's batch."""

    def leaf(x: Any) -> Any:
        if not _is_record(x):
            return change(x)
        x = copy.copy(x)
        vars(x).update(mapped(change, vars(x)))
        return x

    return tree_map(leaf, value)


def tensors_in(value: Any) -> list[Tensor]:
    """It opens what `mapped` does, in ways that the compiler can trace."""
    found = []
    for x in tree_leaves(value):
        if isinstance(x, Tensor):
            found.append(x)
        elif dataclasses.is_dataclass(type(x)):
            found += tensors_in([getattr(x, field.name, None) for field in dataclasses.fields(x)])
        elif _is_record(x):
            found += tensors_in(list(vars(x).values()))
    return found


def samples(call: Any, sequence_dim: int, ranks: int) -> Iterator[Callable[[], Any]]:
    """Ways to copy the arguments, from a few tokens without any cache to all as they came."""
    first = next((x for x in tensors_in(call) if x.dim() > x.is_floating_point()), None)
    if first is not None:
        dim = sequence_dim % first.dim() if first.is_floating_point() else min(first.dim() - 1, 1)
        batch, length = len(first) if dim else -1, first.shape[dim]
        count = min(length, ranks * max(2, -(-_TOKENS // ranks)))

        def few_sequences(x: Any) -> Any:
            return x[:_SEQUENCES] if isinstance(x, Tensor) and x.shape[:1] == (batch,) else x

        def is_index(x: Tensor) -> bool:
            """It may point at what is cut away, which would end a CUDA context."""
            return x.dim() > 0 and not x.is_floating_point() and not x.is_complex()

        def few_tokens(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x if isinstance(x, _CONSTANTS) else None
            dims = [dim] if x is first else [d for d, n in enumerate(x.shape) if n == length]
            if is_index(x) and not dims and x.shape != (batch,):
                return None
            x = few_sequences(x)
            return x[tuple(slice(count if d in dims else None) for d in range(x.dim()))]

        def without_masks(x: Any) -> Any:
            """They span the cache too."""
            is_mask = isinstance(x, Tensor) and x is not first and x.dim() > 3
            return None if is_mask else few_tokens(x)

        yield partial(mapped, few_tokens, call)
        yield partial(mapped, without_masks, call)
        if all(len(x) == batch for x in tensors_in(call) if is_index(x)):
            yield partial(mapped, lambda x: few_sequences(_copied(x)), call)
    yield partial(mapped, _copied, call)


def _is_record(x: Any) -> bool:
    is_known = dataclasses.is_dataclass(type(x)) or isinstance(x, (UserDict, SimpleNamespace))
    return is_known and hasattr(x, "__dict__")


def _copied(x: Any) -> Any:
    return x if isinstance(x, Tensor) else copy.deepcopy(x)
