"""One linear layer as a call sees it: a few tensors, and how to multiply by them."""

from typing import NamedTuple

import torch
from torch import Tensor

from lineal import ops
from lineal.core.formats import FORMATS, UNSCALED, Scaling
from lineal.core.operand import Operand, present
from lineal.core.pattern import Pattern
from lineal.core.recipe import Recipe, stack_scaling
from lineal.nn.stored import StoredWeight
from lineal.ops import grouped


class InputRule(NamedTuple):
    """How a checkpoint wants an input quantized, where that differs from the recipe's way. It
    covers the forward pass alone: gradients have a range of their own."""

    scaling: str
    static: bool = False
    """The scale is the layer's stored `input_scale`."""
    amax_limit: float | None = None

    def __str__(self) -> str:
        if self.static:
            return "inputs by a stored scale"
        limit = "" if self.amax_limit is None else f", amax at most {self.amax_limit:g}"
        return f"inputs scaled by {self.scaling}{limit}"


class Adapter(NamedTuple):
    """LoRA adds `dropout(x) @ lora_a.T @ lora_b.T * scaling`, computed in `dtype`."""

    scaling: float
    dropout: float
    dtype: torch.dtype


class Form(NamedTuple):
    """All that is no tensor."""

    recipe: Recipe
    scaling: Scaling
    shape: tuple[int, ...]
    """[N, K], also for kept blocks; or [E, N, K] for a stack."""
    block: tuple[int, int] | None = None
    rule: InputRule | None = None
    adapter: Adapter | None = None


class Weight(NamedTuple):
    """It is flat, since autograd and a replay take their tensors one by one."""

    form: Form
    master: Tensor | None
    """The unquantized matrix or kept blocks. None if the weight is frozen."""
    bias: Tensor | None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    data: Tensor | None = None
    """With `scale`, the rowwise copy, if it exists already. The columnwise one is "turned"."""
    scale: Tensor | None = None
    turned_data: Tensor | None = None
    turned_scale: Tensor | None = None
    kept: Tensor | None = None
    """The index of the pattern."""
    input_scale: Tensor | None = None

    @property
    def pattern(self) -> Pattern | None:
        _, _, shape, block, *_ = self.form
        if self.kept is None or block is None:
            return None
        return Pattern(self.kept, (shape[0], shape[1]), block)

    @property
    def turns_master(self) -> bool:
        """Whether the columnwise copy may come from the master. One in a finer format comes from
        the rowwise copy, or backward would multiply by other values than forward did."""
        return self.form.scaling.turned == self.form.scaling

    def rowwise(self, dtype: torch.dtype) -> Operand:
        """`dtype` is that of a weight that stays unquantized."""
        if self.data is not None:
            return Operand(self.data, self.scale, self.form.scaling, self.pattern)
        return self._quantized(dtype, False)

    def surveyed(self, dtype: torch.dtype) -> tuple[Operand, Tensor | None]:
        """The rowwise copy; and each column's amax, where the same pass can save backward one."""
        master = self.master if self.data is None and self.kept is None else None
        if master is None or not grouped.should_survey(master, self.form.scaling):
            return self.rowwise(dtype), None
        return grouped.quantize_and_survey(_as_stack(master))

    def columnwise(self, dtype: torch.dtype, survey: Tensor | None = None) -> Operand:
        """It is made anew in backward, which saves its memory and lets FSDP2 free the weight."""
        if self.turned_data is not None:
            pattern = self.pattern
            turned = None if pattern is None else pattern.T
            return Operand(self.turned_data, self.turned_scale, self.form.scaling.turned, turned)
        if self.master is not None and survey is not None:
            stack = _as_stack(self.master)
            return present(grouped.quantize_stack(stack, self.form.scaling, False, True, survey)[1])
        if self.master is not None and self.turns_master:
            return self._quantized(dtype, True)
        if len(self.form.shape) == 3:
            return ops.transpose_stack(self.rowwise(dtype), *self.form.shape[::2])
        return ops.transpose(self.rowwise(dtype), self.form.shape[1])

    def with_copies(self, rowwise: Operand, columnwise: Operand | None) -> "Weight":
        turned = (None, None) if columnwise is None else (columnwise.data, columnwise.scale)
        return Weight(*self[:5], rowwise.data, rowwise.scale, *turned, *self[9:])  # type: ignore[call-arg]

    def adapted(self, a: Tensor, b: Tensor, adapter: Adapter) -> "Weight":
        form, master, bias, _, _, *rest = self
        return Weight(form._replace(adapter=adapter), master, bias, a, b, *rest)

    def for_backward(self, needs_dx: bool) -> "Weight":
        """Only what `columnwise` and the adapter will read."""
        weight = Weight(self.form, None, None, self.lora_a, self.lora_b, kept=self.kept)
        if not needs_dx:
            return weight
        if self.master is None and self.turned_data is None:
            return weight._replace(data=self.data, scale=self.scale)
        return weight._replace(
            master=self.master, turned_data=self.turned_data, turned_scale=self.turned_scale
        )

    def _quantized(self, dtype: torch.dtype, columnwise: bool) -> Operand:
        master, scaling = self.master, self.form.scaling
        if master is None:
            raise RuntimeError("the call has neither the weight nor a quantized copy of it")
        master = master.to(dtype) if scaling == UNSCALED else master
        return ops.quantize_one(master, scaling, columnwise=columnwise, pattern=self.pattern)


def _as_stack(master: Tensor) -> Tensor:
    return master if master.dim() == 3 else master[None]


TRAINED = 4
"""The first so many tensors of a `Weight` can get a gradient."""
TENSORS = len(Weight._fields) - 1
TURNED = Weight._fields.index("turned_data") - 1


def weight_of(
    tensor: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    pattern: Pattern | None = None,
    transposed: bool = False,
    rule: InputRule | None = None,
    input_scale: Tensor | None = None,
) -> Weight:
    """For a matrix, a stack of them, or with a pattern for kept blocks; frozen or not."""
    if isinstance(tensor, StoredWeight) and (tensor._transposed == transposed or pattern):
        if torch.is_grad_enabled() and tensor.requires_grad:
            raise RuntimeError(
                "a frozen weight requires a gradient, but cannot be trained; call "
                "lineal.unfreeze on only the modules to train (for peft's modules_to_save, before "
                "get_peft_model), or requires_grad_(False) on it"
            )
        shape, block = tensor._geometry or (tensor.shape, None)
        if block is None and tensor._transposed:
            shape = *shape[:-2], shape[-1], shape[-2]  # type: ignore[assignment]
        form = Form(recipe, tensor._scaling, shape, block, rule)
        data, scale, index = tensor._data, tensor._scale, tensor._index
        return Weight(form, None, bias, None, None, data, scale, None, None, index, input_scale)
    scaling = FORMATS[recipe.format].weight
    if pattern is None:
        matrix = tensor.mT if transposed else tensor
        shape = matrix.shape
        form = Form(
            recipe, stack_scaling(recipe, shape) if len(shape) == 3 else scaling, shape, None, rule
        )
        return Weight(form, matrix, bias, input_scale=input_scale)
    form = Form(recipe, scaling, pattern.shape, pattern.block, rule)
    return Weight(form, tensor, bias, kept=pattern.index, input_scale=input_scale)
