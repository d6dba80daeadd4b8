"""peft's LoRA on a Parameter, such as a stack of experts. This imports peft.

peft would add the update to the whole weight in each call, and quantization would round it away.
"""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from lineal.nn import distributed_forward
from lineal.nn.chain import autocast_dtype
from lineal.nn.codes import refuse_unmerge
from lineal.nn.experts_layer import QuantizedExperts
from lineal.nn.functional import is_sharded
from lineal.nn.module import is_frozen
from lineal.nn.weight import Adapter


class ParamWrapper(lora.ParamWrapper):
    """Keeps the update apart from a weight of lineal's. peft knows the class by this name."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A]
        if self.disable_adapters or self.merged or not names:
            return super().forward(x, *args, **kwargs)
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        a, b, scaling = self._halves(names)
        dtype = autocast_dtype(x) or self.get_param().dtype
        if not isinstance(self.get_base_layer(), QuantizedExperts):
            low = F.linear(x.to(dtype), a[0].to(dtype)) * scaling
            return self.base_layer(x, *args, **kwargs) + F.linear(low, b[0].to(dtype))
        self._require_whole()
        ours = {self.parameter_name: (a, b, Adapter(scaling, 0.0, dtype))}
        return self.base_layer(x, *args, adapters=kwargs.pop("adapters", {}) | ours, **kwargs)

    def _halves(self, names: list[str]) -> tuple[Tensor, Tensor, float]:
        """[E, r, K], [E, N, r] and the scaling of these adapters together."""
        downs, ups = [], []
        for name in names:
            a, b = (_whole(half[name].weight) for half in (self.lora_A, self.lora_B))
            downs.append(a.unflatten(0, (self.num_experts, -1)))
            ups.append(b.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1))
        if len(names) == 1:
            return downs[0], ups[0].contiguous(), self.scaling[names[0]]
        downs = [a * self.scaling[name] for a, name in zip(downs, names, strict=True)]
        return torch.cat(downs, 1), torch.cat(ups, 2), 1.0

    def _require_whole(self) -> None:
        if distributed_forward.wraps(self.get_base_layer()):
            raise ValueError(
                "peft has no adapters for experts that transformers has spread over ranks; leave "
                "them out of the targets, or load without distributed_config and use fully_shard"
            )

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = [n for n in check_adapters_to_merge(self, adapter_names) if n in self.lora_A]
        if names:
            self._add(names, 1.0, safe_merge)
            self.merged_adapters += names

    def unmerge(self) -> None:
        if not self.merged:
            return super().unmerge()
        if is_frozen(self.get_base_layer()):
            refuse_unmerge()
        self._add(self.merged_adapters, -1.0, False)
        self.merged_adapters.clear()

    @torch.no_grad()
    def _add(self, names: list[str], sign: float, must_be_finite: bool) -> None:
        """One expert at a time, since a whole stack may not fit in fp32."""
        self._require_whole()
        base: Any = self.get_base_layer()
        weight = self.get_param().detach()
        a, b, scaling = self._halves(names)
        if must_be_finite and not (a.isfinite().all() and b.isfinite().all()):
            raise ValueError(f"an adapter of {names} is not finite; load an earlier one")
        left, right = (a.mT, b.mT) if base._stores_transposed else (b, a)
        if is_sharded(weight):
            from lineal.nn import sharded

            *_, experts, rows, columns = slice(None), *sharded.own_ranges(weight)
            left, right = left[experts, rows], right[experts, :, columns]
            weight = weight._local_tensor
        matrices = weight.unbind() if weight.dim() == 3 else [weight]
        with torch.autocast(weight.device.type, enabled=False):
            for matrix, *halves in zip(matrices, left, right, strict=True):
                update = torch.mm(*(half.to(weight.device, torch.float32) for half in halves))
                matrix.detach().add_(update, alpha=sign * scaling)
        base._clear_caches()


def _whole(weight: Any) -> Tensor:
    """Outside a call, FSDP2 leaves an adapter sharded."""
    return weight.full_tensor() if is_sharded(weight) else weight
