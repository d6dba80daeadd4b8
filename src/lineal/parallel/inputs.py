"""A model's arguments: whether all ranks gave the same, and a few tokens of them for a trial."""

import copy
import dataclasses
import weakref
import zlib
from collections import UserDict
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map

from lineal import collectives

BINS = 32
"""Of a sketch. The norm of 32 random sums is within a third of the tensor's."""
_FIRST_CALLS = 3
_PERIOD = 32
"""A comparison costs a tenth of a tiny model's decoding step, so later ones are this far apart."""
_SLOTS = 8
"""Tensors beyond these share the rows of a fingerprint."""
_SAME_FLOATS = 0.01
"""The ranks may have computed an input each, with kernels that round differently."""
_TOKENS, _SEQUENCES = 8, 2
_CONSTANTS = (int, float, str, slice, torch.dtype, torch.device)

_COMPARISONS: "weakref.WeakKeyDictionary[ProcessGroup, Comparisons]" = weakref.WeakKeyDictionary()


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """`tree_map`, which also opens dataclasses and a tokenizer's batch."""

    def leaf(x: Any) -> Any:
        is_record = dataclasses.is_dataclass(type(x)) or isinstance(x, UserDict | SimpleNamespace)
        if not is_record or not hasattr(x, "__dict__"):
            return change(x)
        x = copy.copy(x)
        vars(x).update(mapped(change, vars(x)))
        return x

    return tree_map(leaf, value)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Any] = []
    mapped(lambda x: found.append(x) or x, value)  # type: ignore[func-returns-value]
    return [x for x in found if isinstance(x, Tensor)]


def noise(count: int, name: str, device: torch.device) -> Tensor:
    """Uncorrelated numbers of variance 1, which every device gives and no generator notices."""
    start = zlib.crc32(name.encode()) % 2**20
    places = torch.arange(start, start + count, dtype=torch.float64, device=device)
    return places.square_().sin_().mul_(2**0.5)


def sketch(x: Tensor) -> Tensor:
    """A linear map to a few numbers, which keeps the distances between tensors."""
    values = torch.view_as_real(x) if x.is_complex() else x
    values = values.detach().flatten().double().nan_to_num(0, 0, 0)
    values = values.mul_(noise(len(values), "sketch", x.device))
    return F.pad(values, (0, -len(values) % BINS)).view(-1, BINS).sum(0)


def gathered(row: Tensor, group: ProcessGroup, device: torch.device) -> Tensor:
    return collectives.wait(collectives.all_gather(row[None].to(device), 0, group))


class Comparisons:
    """Those of one group. The first await their verdict; a later one leaves it to the next."""

    def __init__(self) -> None:
        self.calls = 0
        self.pending: tuple[Tensor, Any, list[str]] | None = None

    @classmethod
    def count(
        cls, group: ProcessGroup, device: torch.device, call: Any, *, is_new: bool = False
    ) -> None:
        """Count a call. `is_new` says that it is the first of its kind."""
        self = _COMPARISONS.setdefault(group, cls())
        self.calls = 1 if is_new else self.calls + 1
        if self.calls <= _FIRST_CALLS or self.calls % _PERIOD == 0:
            self._judge("an earlier call")
            self._start(group, device, tensors_in(call))
        if self.calls <= _FIRST_CALLS:
            try:
                self._judge("this call")
            except ValueError:
                self.calls = 0
                raise

    def _start(self, group: ProcessGroup, device: torch.device, tensors: list[Tensor]) -> None:
        labels = [f"{x.dtype} {list(x.shape)}" for x in tensors]
        rows = torch.zeros(2, _SLOTS, BINS, dtype=torch.float64, device=device)
        for i, (x, label) in enumerate(zip(tensors, labels, strict=True)):
            rows[0, i % _SLOTS, 0].add_(zlib.crc32(label.encode()) % 2**24)
            is_rounded = x.is_floating_point() or x.is_complex()
            rows[int(is_rounded), i % _SLOTS].add_(sketch(x).to(device, non_blocking=True))
        rows, copied = gathered(rows, group, device).to("cpu", non_blocking=True), None
        if device.type == "cuda":
            copied = torch.cuda.current_stream().record_event()
        self.pending = rows, copied, labels

    def _judge(self, when: str) -> None:
        if self.pending is None:
            return
        (rows, copied, labels), self.pending = self.pending, None
        if copied is not None:
            copied.synchronize()
        errors = (rows - rows[0]).norm(dim=-1)
        sizes = rows[0].norm(dim=-1)
        differs = (errors[:, 0] > 1e-12 * sizes[0]) | (errors[:, 1] > _SAME_FLOATS * sizes[1])
        for rank, slot in differs.nonzero()[:1].tolist():
            here = "".join(f", here {label}," for label in labels[slot : slot + 1])
            raise ValueError(
                f"in {when}, input tensor {slot}{here} differed between ranks 0 and {rank} of the "
                "mesh, but they compute parts of one result and need the same batch; give a "
                "sampler the rank and size of the data-parallel dimension alone, or broadcast the "
                "batch, and for generate's sampling use one seed"
            )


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

        yield partial(mapped, few_tokens, call)
        if all(len(x) == batch for x in tensors_in(call) if is_index(x)):
            yield partial(mapped, lambda x: few_sequences(_copied(x)), call)
    yield partial(mapped, _copied, call)


def _copied(x: Any) -> Any:
    return x if isinstance(x, Tensor) else copy.deepcopy(x)
