"""`PackedWeight`: a matrix that stores only its kept blocks, as a tensor."""

import copy
from collections import OrderedDict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lineal import ops
from lineal.core.blocks import (
    checked_block,
    covers,
    dense_operand,
    mask_of,
    pattern_on,
    same_pattern,
    sparse_operand,
    to_blocks,
    to_matrix,
)
from lineal.core.pattern import Pattern
from lineal.core.recipe import as_recipe
from lineal.core.versions import FORMAT_VERSION, CheckpointError, require_known_version
from lineal.nn import bsr, chain
from lineal.nn.callers import FSDP, is_called_by, merging_layer
from lineal.nn.codes import NO_SPARSE_MERGE, owned
from lineal.nn.computed import Computed, as_leaf, written_by
from lineal.nn.stored import StoredWeight, stored
from lineal.nn.weight import weight_of

aten = torch.ops.aten
_HOOK_KEY = -1
"""torch numbers a tensor's hooks from 0."""


class PackedWeight(Computed):
    """What `pack` returns: an [N, K] tensor whose absent blocks are zero and take no memory.

    `F.linear` runs the sparse kernels, and the gradient is packed too. Elementwise operations in
    place, such as an optimizer's, act on the kept blocks alone. Any other operation reads the
    dense matrix, and raises if it would write to an absent block.
    """

    _blocks: Tensor
    _index: Tensor
    _transposed: bool
    """The tensor is [K, N], as in transformers' Conv1D. Blocks and pattern are those of [N, K]."""

    @staticmethod
    def __new__(cls, blocks: Tensor, pattern: Pattern, transposed: bool = False) -> "PackedWeight":
        weight = cls._shell(blocks.dtype, blocks.device, pattern.shape[:: -1 if transposed else 1])
        weight._blocks, weight._index = blocks, pattern.index.to(blocks.device)
        weight._transposed = transposed
        return weight

    def _like(self, blocks: Tensor) -> "PackedWeight":
        return PackedWeight(blocks, self._pattern(), self._transposed)

    def _alias(self) -> Tensor:
        return self._like(self._blocks)

    def _read(self) -> Tensor:
        return _matrix(self, self._blocks.detach())

    def _write(self, values: Tensor, func: Any) -> None:
        matrix, pattern = values.T if self._transposed else values, self._pattern()
        if matrix.shape != pattern.shape or not covers(pattern, matrix):
            raise ValueError(
                f"{func} would write outside the kept blocks of a packed weight; apply it to "
                "to_dense(), and pack the result"
            )
        self._blocks.copy_(to_blocks(matrix, pattern))

    def _unpacked(self) -> Tensor:
        """A dense copy without a gradient, which is frozen if the blocks are."""
        if isinstance(self._blocks, StoredWeight):
            operand, columns = dense_operand(self._blocks.operand), self._pattern().shape[1]
            return stored(operand, self.dtype, self._transposed, columns=columns)
        return self._read()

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
        return _matrix(self, self.values())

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
            rows, columns = self.shape[:: -1 if self._transposed else 1]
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
        parts = self._blocks, self.mask, self._pattern().shape
        return _rebuild, (FORMAT_VERSION, *parts, *flags, self._transposed)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self._like(copy.deepcopy(self._blocks.detach()))
        return as_leaf(twin, self.requires_grad, isinstance(self, torch.nn.Parameter))

    def __get_tensor_shard__(self, _: Any) -> Tensor:
        """torch.distributed.checkpoint reads and writes a DTensor's local tensor through this."""
        return _Window(self, [range(length) for length in self.shape])

    def new_zeros(self, size: Any, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """FSDP2 makes the room for a dense shard with this, in which frozen blocks stay frozen."""
        return self._unpacked().new_zeros(size, *args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return ["_blocks", "_index"], self._transposed

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], transposed: bool, shape: Any, stride: Any
    ) -> Tensor:
        blocks, (rows, columns) = inner["_blocks"], shape[:: -1 if transposed else 1]
        pattern = Pattern(inner["_index"], (rows, columns), (blocks.shape[1], blocks.shape[2]))
        return PackedWeight(blocks, pattern, transposed)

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

    @staticmethod
    def _shortcut(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Down here a write counts no version, by which autograd and the weight cache notice it.
        written = [weight._blocks for weight in _written(func, args, kwargs)]
        if written and ops.is_direct(*written):
            ops.mark_written(*written)
        if func is aten.copy_.default and _brings_codes(*args[:2]):
            args = args[0], packed(args[1], args[0]._pattern(), args[0]._transposed)
        if _acts_on_blocks(func, args, kwargs):
            return _on_blocks(func, args, kwargs)
        if func is aten.split.Tensor and is_called_by(FSDP, depth=4):
            return func(args[0]._unpacked(), *args[1:], **kwargs)
        if _is_norm(func, args, kwargs):
            return func(tree_map_only(PackedWeight, _kept_values, args[0]), *args[1:], **kwargs)
        return NotImplemented


class _Window(Computed):
    """A rectangle of a packed weight. It reads as a dense tensor, and `copy_` writes through."""

    _weight: PackedWeight
    _ranges: list[range]

    @staticmethod
    def __new__(cls, weight: PackedWeight, ranges: list[range]) -> "_Window":
        window = cls._shell(weight.dtype, weight.device, [len(each) for each in ranges])
        window._weight, window._ranges = weight.detach(), ranges
        return window

    def _read(self) -> Tensor:
        return self._part_of(self._weight._unpacked())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    def _part_of(self, matrix: Tensor) -> Tensor:
        return matrix[tuple(slice(each.start, each.stop) for each in self._ranges)]

    @staticmethod
    def _shortcut(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        weight, ranges = args[0]._weight, list(args[0]._ranges)
        if func is aten.slice.Tensor:
            ranges[args[1]] = ranges[args[1]][slice(*args[2:])]
        if func in (aten.slice.Tensor, aten.detach.default):
            return _Window(weight, ranges)
        matrix = weight._unpacked()
        result = func(args[0]._part_of(matrix), *args[1:], **kwargs)
        if func._schema.is_mutable:
            weight.copy_(matrix)
            return args[0]
        return result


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
        return _Pack.apply(blocks, pattern, False)
    return PackedWeight(blocks.detach(), pattern)


def packed(matrix: Tensor, pattern: Pattern, transposed: bool = False) -> PackedWeight:
    """These blocks of a dense, frozen or packed tensor. Gradients flow through this."""
    if isinstance(matrix, PackedWeight):
        if matrix.device == pattern.index.device and same_pattern(matrix._pattern(), pattern):
            return matrix
        matrix = matrix.to_dense() if matrix.requires_grad else matrix._unpacked()
    pattern = pattern.to(matrix.device)
    if isinstance(matrix, StoredWeight):
        blocks = stored(owned(sparse_operand(matrix.operand, pattern)), matrix.dtype)
        return PackedWeight(blocks.requires_grad_(matrix.requires_grad), pattern, transposed)
    return _Pack.apply(matrix, pattern, transposed)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, PackedWeight):
        return F.linear(input, weight, bias)
    if weight._transposed:
        return F.linear(input, weight.to_dense(), bias)
    return chain.run(
        input, [weight_of(weight.values(), bias, as_recipe("none"), weight._pattern())]
    )


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: PackedWeight) -> Tensor:
        ctx.form = weight._pattern(), weight._transposed
        return weight._blocks.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return PackedWeight(gradient.contiguous(), *ctx.form)


class _Pack(torch.autograd.Function):
    """From a matrix or kept blocks. Autograd's backward of an indexing would sort the indices."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, pattern: Pattern, transposed: bool) -> Tensor:
        ctx.pattern, ctx.was_dense = pattern, source.dim() == 2
        if ctx.was_dense:
            source = to_blocks(source.T if transposed else source, pattern)
        return PackedWeight(source.detach(), pattern, transposed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.was_dense:
            return gradient.to_dense(), None, None
        return packed(gradient, ctx.pattern).values(), None, None


def _prepare(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuse what would bypass the blocks, and keep a leaf's gradient packed after dense uses."""
    if func == Tensor.data.__get__ and merging_layer() is not None:  # type: ignore[attr-defined]
        raise ValueError(NO_SPARSE_MERGE)
    if func == Tensor.data.__set__:  # type: ignore[attr-defined]
        raise RuntimeError("a packed weight's .data cannot be replaced; write to it with copy_")
    if func is Tensor.data_ptr:
        raise RuntimeError("a packed weight has no dense memory; use values() or to_dense()")
    for weight in _packed_in((args, kwargs)):
        if weight.requires_grad and weight.is_leaf and "_hooked" not in weight.__dict__:
            # Module.to swaps a tensor's contents, which unhooks it until its hooks are assigned.
            hooks = weight._backward_hooks or OrderedDict()
            form: Any = {"pattern": weight._pattern(), "transposed": weight._transposed}
            hooks[_HOOK_KEY] = partial(packed, **form)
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


def _brings_codes(weight: Tensor, source: Tensor) -> bool:
    """Whether `source` is a dense frozen weight, all of whose codes have a place in `weight`."""
    if not (isinstance(weight, PackedWeight) and isinstance(source, StoredWeight)):
        return False
    is_alike = (weight.shape, weight._transposed) == (source.shape, source._transposed)
    has_known_scales = source._scaling == getattr(weight._blocks, "_scaling", None)
    matrix = source.T if source._transposed else source
    return is_alike and has_known_scales and covers(weight._pattern(), matrix)


def _is_norm(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this is a norm of whole tensors to which zeros add nothing, as in clipping."""
    names = ("linalg_vector_norm", "linalg__powsum", "_foreach_norm", "_foreach_powsum")
    is_whole = len(args) <= 2 and kwargs.keys() <= {"dtype"}
    return func.overloadpacket.__name__ in names and is_whole and (*args, 2)[1] >= 0


def _kept_values(weight: PackedWeight) -> Tensor:
    return weight._blocks if len(weight._blocks) else weight._blocks.new_zeros(1)


def _are_aligned(operands: Any) -> bool:
    tensors = [x for x in operands if isinstance(x, Tensor) and x.dim() > 0]
    patterns = [x._pattern() for x in _packed_in(tensors)]
    if len({x._transposed for x in _packed_in(tensors)}) > 1:
        return False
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
        return _packed_in(args)[0]._like(result)
    return [
        source._like(part) if isinstance(source, PackedWeight) else part
        for part, source in zip(result, args[0], strict=True)
    ]


def _matrix(weight: PackedWeight, blocks: Tensor) -> Tensor:
    matrix = to_matrix(blocks, weight._pattern())
    return (matrix.T if weight._transposed else matrix).contiguous()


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
    return as_leaf(PackedWeight(blocks, pattern, *flags[2:]), *flags[:2])


torch.serialization.add_safe_globals([_rebuild])
