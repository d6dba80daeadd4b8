"""Whether all ranks gave a model the same input."""

import weakref
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lineal.parallel.arguments import tensors_in
from lineal.parallel.sketches import BINS, gathered, sketch

_FIRST_CALLS = 3
_PERIOD = 32
"""A comparison costs a tenth of a tiny model's decoding step, so later ones are this far apart."""
_SLOTS = 8
"""Tensors beyond these share the rows of a fingerprint."""
_SAME_FLOATS = 0.01
"""The ranks may have computed an input each, with kernels that round differently."""

_COMPARISONS: "weakref.WeakKeyDictionary[ProcessGroup, Comparisons]" = weakref.WeakKeyDictionary()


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
                "batch"
            )
