"""The weight cache behind `reuse_weights` and `is_first_microbatch`."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from lineal import ops
from lineal.core.formats import UNSCALED, require_float_tensor
from lineal.core.operand import Operand, present
from lineal.nn.weight import Weight

_FILLED: "weakref.WeakSet[WeightCache]" = weakref.WeakSet()


class WeightCache:
    """The quantized copies of one layer's weight, kept while the user promises reuse.

    A lookup makes whatever copy is missing, so no order of calls can leave a piece out. Copies
    are replaced and never overwritten, because a pending backward may still hold them.
    """

    def __init__(self) -> None:
        self.open_scopes = 0
        self.rowwise: Operand | None = None
        self.columnwise: Operand | None = None
        self._source: Tensor | None = None
        self._stamp: tuple[Any, ...] = ()
        self.shards: dict[int, Tensor] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Copies and pickles of a layer start with an empty cache."""
        return WeightCache, ()

    def clear(self) -> None:
        self.rowwise = self.columnwise = self._source = None

    def begin_call(self, weight: Tensor, is_first_microbatch: bool | None) -> bool:
        """Drop what this call must not see, and say whether it uses the cache."""
        # A traced or captured graph outlives the promise, so it quantizes on every run.
        if torch.compiler.is_dynamo_compiling():
            if is_first_microbatch and self._source is not None:
                self.clear()
            return False
        reuses = is_first_microbatch is not None or self.open_scopes > 0
        if reuses and (not ops.is_direct(weight) or _is_capturing(weight)):
            reuses = False
        if self._source is not None and (is_first_microbatch or not reuses):
            self.clear()
        return reuses

    def watch(self, shard: Any) -> None:
        """FSDP2 shows a call the gathered weight, which does not count its shard's writes."""
        self.shards[shard.device_mesh.ndim] = shard

    def filled(self, weight: Weight, held: Tensor, columnwise: bool) -> Weight:
        """`weight` with its copies, of which the missing ones are made. `held` is its Parameter."""
        master, scaling = weight.master, weight.form.scaling
        if master is None or scaling == UNSCALED:
            return weight
        versions = [None if x.is_inference() else x._version for x in (held, *self.shards.values())]
        stamp = (scaling, versions, *_state_of(master))
        if self._source is not held or self._stamp != stamp:
            self.clear()
            self._source, self._stamp = held, stamp
            _watch_optimizers()
            _FILLED.add(self)
        columnwise = columnwise and weight.turns_master
        lacks = {"rowwise": self.rowwise is None, "columnwise": columnwise and not self.columnwise}
        if any(lacks.values()):
            require_float_tensor("weight", master)
            # Copies made for validation must be fit for the training step that follows.
            with torch.inference_mode(False):
                made = ops.quantize(master, scaling, pattern=weight.pattern, **lacks)
            self.rowwise, self.columnwise = self.rowwise or made[0], self.columnwise or made[1]
        return weight.with_copies(present(self.rowwise), self.columnwise if columnwise else None)


def _is_capturing(weight: Tensor) -> bool:
    return weight.is_cuda and torch.cuda.is_current_stream_capturing()


def _state_of(weight: Tensor) -> tuple[Any, ...]:
    """All that shows a change of the weight, and the stream on which its copies are ready."""
    version = None if weight.is_inference() else weight._version
    stream = torch._C._cuda_getCurrentRawStream(weight.get_device()) if weight.is_cuda else None
    # An address alone proves nothing, since new memory may get that of the old.
    memory = weakref.ref(weight.untyped_storage()), weight.data_ptr()
    return version, memory, weight.dtype, weight.shape, weight.stride(), stream


@functools.cache
def _watch_optimizers() -> None:
    """Any step empties every cache: fused optimizers leave no trace on the weight, and sharded
    or mixed-precision ones do not even hold it."""

    def clear_all(*_: object) -> None:
        for cache in list(_FILLED):
            cache.clear()
        _FILLED.clear()

    register_optimizer_step_post_hook(clear_all)
