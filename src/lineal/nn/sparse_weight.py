"""`PackedWeight`: a matrix that stores only its kept blocks, as a tensor."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lineal import ops
from lineal.core.blocks import (
    checked_block,
    covers,
    mask_of,
    pattern_on,
    same_pattern,
    to_blocks,
    to_matrix,
)
from lineal.core.pattern import Pattern
from lineal.core.recipe import as_recipe
from lineal.core.versions import FORMAT_VERSION, CheckpointError, require_known_version
from lineal.nn import bsr, chain
from lineal.nn.read_only import as_leaf, is_same_view, lazy_view, written_by
from lineal.nn.weight import weight_of

_HOOK_KEY = -1
"""torch numbers a tensor's hooks from 0."""


class PackedWeight(Tensor):
    """What `pack` returns: an [N, K] tensor whose absent blocks are zero and take no memory.

    `F.linear` runs the sparse kernels, and the gradient is packed too. Elementwise operations in
    place, such as an optimizer's, act on the kept blocks alone. Any other operation reads the
    dense matrix, and raises if it would write to an absent block.
    """

    _blocks: Tensor
    _index: Tensor

    @staticmethod
    def __new__(cls, blocks: Tensor, pattern: Pattern) -> "PackedWeight":
        with torch.inference_mode(False):
            weight = Tensor._make_wrapper_subclass(
                cls, pattern.shape, dtype=blocks.dtype, device=blocks.device
            )
        weight._blocks, weight._index = blocks, pattern.index.to(blocks.device)
        return weight

    @property
    def block(self) -> tuple[int, int]:
        return self._blocks.shape[1], self._blocks.shape[2]

    @property
    def mask(self) -> Tensor:
        """True for each kept block."""
        return mask_of(self._pattern())

    def values(self) -> Tensor:
        """The kept blocks in row-major order, [kept, *block]. They share this tensor's memory."""
        if torch.is_grad_enabled() and self.requires_grad:
            return _Unwrap.apply(self)
        return self._blocks

    def to_dense(self) -> Tensor:  # type: ignore[override]
        return to_matrix(self.values(), self._pattern()).contiguous()

    def to_sparse_bsr(self, blocksize: Any = None) -> Tensor:  # type: ignore[override]
        """torch's BSR tensor, by default with the same blocks."""
        pattern = self._pattern()
        if blocksize is not None and blocksize not in (pattern.block, [*pattern.block]):
            return self.to_dense().to_sparse_bsr(blocksize)
        if _is_ragged(pattern):
            raise ValueError(
                f"torch's BSR needs whole blocks, but blocks of {pattern.block} do not divide "
                f"{pattern.shape}; use to_dense(), or pass a blocksize that does"
            )
        arrays = pattern.arrays()
        parts = (part.clone() for part in (arrays.starts, arrays.columns, self.values()))
        return torch.sparse_bsr_tensor(*parts, pattern.shape, check_invariants=False)  # type: ignore[call-arg, arg-type]

    def _pattern(self) -> Pattern:
        with torch._C.DisableTorchFunctionSubclass():
            rows, columns = self.shape
        return Pattern(self._index, (rows, columns), self.block)

    def __repr__(self) -> str:  # type: ignore[override]
        down, across = self._pattern().grid
        return (
            f"PackedWeight(shape={tuple(self.shape)}, block={self.block}, "
            f"kept={len(self._blocks)} of {down * across}, dtype={self.dtype}, "
            f"device='{self.device}', requires_grad={self.requires_grad})"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        flags = self.requires_grad, isinstance(self, torch.nn.Parameter)
        return _rebuild, (FORMAT_VERSION, self._blocks, self.mask, tuple(self.shape), *flags)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = PackedWeight(copy.deepcopy(self._blocks.detach()), self._pattern())
        return as_leaf(twin, self.requires_grad, isinstance(self, torch.nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_blocks", "_index"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, shape: Any, stride: Any) -> Tensor:
        blocks = inner["_blocks"]
        block = blocks.shape[1], blocks.shape[2]
        return PackedWeight(blocks, Pattern(inner["_index"], tuple(shape), block))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear:
                return _linear(*args, **kwargs)
            if not torch.compiler.is_compiling():
                _prepare(func, args, kwargs)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Inference mode hands over composite operators, such as `to`.
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return func.decompose(*args, **kwargs)
        # Down here a write counts no version, by which autograd and the weight cache notice it.
        written = [weight._blocks for weight in _written(func, args, kwargs)]
        if written and ops.is_direct(*written):
            ops.mark_written(*written)
        if _acts_on_blocks(func, args, kwargs):
            return _on_blocks(func, args, kwargs)
        if func.is_view and is_same_view(func, args, kwargs):
            return PackedWeight(args[0]._blocks, args[0]._pattern())
        if func.is_view:
            return lazy_view(func, args, kwargs, _dense_reader(args[0]))
        return _on_matrices(func, args, kwargs)


def is_packed(weight: object) -> bool:
    """Whether this is a block-sparse tensor, of lineal's or of torch's."""
    return isinstance(weight, PackedWeight) or bsr.is_bsr(weight)


def unpack(weight: Tensor, name: str) -> tuple[Tensor, Pattern]:
    """The kept blocks, through which gradients flow, and the pattern."""
    if isinstance(weight, PackedWeight):
        return weight.values(), weight._pattern()
    return bsr.unpack(weight, name)


def wrap(blocks: Tensor, pattern: Pattern) -> PackedWeight:
    """The inverse of `unpack`."""
    if torch.is_grad_enabled() and blocks.requires_grad:
        return _Wrap.apply(blocks, pattern)
    return PackedWeight(blocks.detach(), pattern)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, PackedWeight):
        return F.linear(input, weight, bias)
    return chain.run(
        input, [weight_of(weight.values(), bias, as_recipe("none"), weight._pattern())]
    )


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: Tensor, pattern: Pattern) -> Tensor:
        ctx.pattern = pattern
        return PackedWeight(blocks.detach(), pattern)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _packed_gradient(ctx.pattern, gradient).values(), None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: PackedWeight) -> Tensor:
        ctx.pattern = weight._pattern()
        return weight._blocks.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return PackedWeight(gradient.contiguous(), ctx.pattern)


def _packed_gradient(pattern: Pattern, gradient: Tensor) -> PackedWeight:
    if isinstance(gradient, PackedWeight) and same_pattern(gradient._pattern(), pattern):
        return gradient
    return wrap(to_blocks(gradient, pattern), pattern)


def _prepare(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuse what would bypass the blocks, and keep a leaf's gradient packed after dense uses."""
    if func == Tensor.data.__set__:  # type: ignore[attr-defined]
        raise RuntimeError("a packed weight's .data cannot be replaced; write to it with copy_")
    if func is Tensor.data_ptr:
        raise RuntimeError("a packed weight has no dense memory; use values() or to_dense()")
    for weight in _packed_in((args, kwargs)):
        if weight.requires_grad and weight.is_leaf and "_hooked" not in weight.__dict__:
            # Module.to swaps a tensor's contents, which unhooks it until its hooks are assigned.
            hooks = weight._backward_hooks or OrderedDict()
            hooks[_HOOK_KEY] = functools.partial(_packed_gradient, weight._pattern())
            weight._backward_hooks, weight.__dict__["_hooked"] = hooks, True


_KEEP_ZEROS = frozenset(
    ("alias", "detach", "clone", "_to_copy", "empty_like", "zeros_like", "abs", "neg", "sqrt")
)
_KEEP_ZEROS_OF_ALL = frozenset(("add", "sub", "maximum", "minimum", "lerp"))
"""These keep zeros where the second operand is packed too."""
_WRITE_EACH = frozenset(("copy_", "zero_", "fill_", "normal_", "uniform_"))
_LIST_PREFIXES = ("_foreach_", "_fused_", "_amp_foreach_")


def _acts_on_blocks(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether to run `func` on the kept blocks, which needs every operand to have the same."""
    full_name = func.overloadpacket.__name__
    name, takes_lists = full_name.removeprefix("_foreach_"), full_name.startswith(_LIST_PREFIXES)
    if name.endswith("_"):
        suits = takes_lists or name in _WRITE_EACH or torch.Tag.pointwise in func.tags
    elif name in _KEEP_ZEROS_OF_ALL:
        suits = len(_packed_in(args[0])) == len(_packed_in(args[1]))
    else:
        suits = name in _KEEP_ZEROS or name == "mul" or (name == "div" and not _packed_in(args[1]))
    if not suits or func._schema.is_mutable != name.endswith("_"):
        return False
    if not takes_lists:
        return _are_aligned(tree_leaves((args, kwargs)))
    lists = [arg for arg in args if isinstance(arg, list | tuple) and arg]
    return all(_are_aligned(operands) for operands in zip(*lists, strict=True))


def _are_aligned(operands: Any) -> bool:
    tensors = [x for x in operands if isinstance(x, Tensor) and x.dim() > 0]
    patterns = [x._pattern() for x in _packed_in(tensors)]
    return len(patterns) in (0, len(tensors)) and all(
        other.index.device == patterns[0].index.device and same_pattern(patterns[0], other)
        for other in patterns[1:]
    )


def _on_blocks(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inner_args, inner_kwargs = tree_map_only(PackedWeight, lambda x: x._blocks, (args, kwargs))
    result = func(*inner_args, **inner_kwargs)
    if func._schema.is_mutable:
        for weight in _written(func, args, kwargs):
            pattern = weight._pattern()
            if _is_ragged(pattern):  # The padding stays zero.
                weight._blocks.copy_(to_blocks(to_matrix(weight._blocks, pattern), pattern))
        return None if result is None else args[0]
    if isinstance(result, Tensor):
        return PackedWeight(result, _packed_in(args)[0]._pattern())
    return [
        PackedWeight(part, source._pattern()) if isinstance(source, PackedWeight) else part
        for part, source in zip(result, args[0], strict=True)
    ]


def _on_matrices(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    matrices = {id(weight): _dense_reader(weight)() for weight in _packed_in((args, kwargs))}
    dense_args, dense_kwargs = tree_map_only(
        PackedWeight, lambda x: matrices[id(x)], (args, kwargs)
    )
    result = func(*dense_args, **dense_kwargs)
    for weight in _written(func, args, kwargs):
        matrix, pattern = matrices[id(weight)], weight._pattern()
        if matrix.shape != weight.shape or not covers(pattern, matrix):
            raise ValueError(
                f"{func} would write outside the kept blocks of a packed weight; apply it to "
                "to_dense(), and pack the result"
            )
        weight._blocks.copy_(to_blocks(matrix, pattern))
        result = weight if result is matrix else result
    return result


def _dense_reader(weight: PackedWeight) -> Callable[[], Tensor]:
    blocks, pattern = weight._blocks, weight._pattern()
    return lambda: to_matrix(blocks, pattern).contiguous()


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[PackedWeight]:
    return _packed_in(written_by(func, args, kwargs))


def _packed_in(tree: Any) -> list[PackedWeight]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, PackedWeight)]


def _is_ragged(pattern: Pattern) -> bool:
    return any(length % side for length, side in zip(pattern.shape, pattern.block, strict=True))


def _rebuild(
    version: int, blocks: Tensor, mask: Tensor, shape: tuple[int, int], *flags: bool
) -> Tensor:
    """Pickles name this function, so it keeps its name, module and arguments."""
    require_known_version(version, "this pickled weight")
    block = checked_block(tuple(blocks.shape[1:]), "the block of this pickled weight")
    pattern = pattern_on(blocks.device, mask.bool(), shape, block)
    if mask.shape != pattern.grid or pattern.kept != len(blocks):
        raise CheckpointError("this pickled weight is damaged: its mask and blocks disagree")
    return as_leaf(PackedWeight(blocks, pattern), *flags)


torch.serialization.add_safe_globals([_rebuild])
