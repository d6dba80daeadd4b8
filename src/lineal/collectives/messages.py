"""Several tensors as one message: a matrix whose rows go to, or come from, the ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed._functional_collectives import _are_we_tracing
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from lineal.collectives.groups import Peers, travels_by_host

WIRE_DTYPES = (
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.int8,
    torch.uint8,
)
"""What both gloo and NCCL take. Other dtypes, and mixtures, travel as bytes."""

Column = tuple[int, torch.dtype]
"""The width in elements, and the dtype, of one matrix within a message."""


def pack(matrices: Sequence[Tensor]) -> tuple[Tensor, list[Column]]:
    """Put matrices of one height side by side. Also gives what `unpack` needs."""
    columns = [(matrix.shape[1], matrix.dtype) for matrix in matrices]
    dtype = matrices[0].dtype
    if dtype not in WIRE_DTYPES or any(matrix.dtype != dtype for matrix in matrices):
        matrices = [_as_bytes(matrix) for matrix in matrices]
    return concatenate(matrices, 1).contiguous(), columns


def unpack(message: Tensor, columns: Sequence[Column]) -> list[Tensor]:
    """Undo `pack`, for any height. No two of the matrices share memory."""
    matrices, start = [], 0
    for width, dtype in columns:
        length = width * dtype.itemsize // message.dtype.itemsize
        flat = message.narrow(1, start, length).reshape(-1)
        if len(columns) > 1:
            flat = flat.clone(memory_format=torch.contiguous_format)
        if dtype != message.dtype:
            is_empty = guard_or_false(flat.numel() == 0)
            flat = flat.new_empty(0, dtype=dtype) if is_empty else reinterpreted(flat, dtype)
        matrices.append(flat.view(message.shape[0], width))
        start += length
    return matrices


def outgoing(message: Tensor, peers: Peers, *, detached_from: Tensor | None = None) -> Tensor:
    """The message where the backend can read it, and apart from a tensor that may change."""
    if travels_by_host(peers.name, message.device.type):
        return message.cpu()
    # A traced graph waits before the caller's next line, and the compiler tracks the read.
    if detached_from is None or _are_we_tracing():
        return message
    return message.clone() if torch._C._is_alias_of(message, detached_from) else message  # type: ignore[attr-defined]


def distinct(message: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """The message, as one that the compiler can neither merge with another nor send earlier.

    Each rank compiles alone. One that sends only padding or a placeholder would find two calls
    equal and make one of them, while its peers make both.
    """
    if not _are_we_tracing():
        return message
    # No two calls of `empty` are ever merged.
    return _copy_after(message, [*sources, torch.empty(0, device=message.device)])


@torch.library.custom_op("lineal::copy_after", mutates_args=())
def _copy_after(message: Tensor, earlier: list[Tensor]) -> Tensor:
    return message.clone(memory_format=torch.contiguous_format)


_copy_after.register_fake(lambda message, earlier: message.new_empty(message.shape))


def concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    # The CPU's autocast refuses to join floats of any small dtype but its own.
    with torch.autocast("cpu", enabled=False):
        return torch.cat(list(tensors), dim)


def padded(x: Tensor, dim: int, length: int) -> Tensor:
    if guard_or_false(x.shape[dim] == length):
        return x
    return concatenate([x, x.new_zeros(resized(x.shape, dim, length - x.shape[dim]))], dim)


def resized(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    lengths = list(shape)
    lengths[dim] = length
    return tuple(lengths)


def breaks(rule: bool) -> bool:
    """If only data can tell, as for lengths from `tolist`, the compiled graph asserts the rule."""
    if not torch.compiler.is_dynamo_compiling() and isinstance(rule, bool):
        return not rule
    if not guard_or_true(rule):
        return True
    torch._check(rule)
    return False


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def movable(x: Tensor) -> Tensor:
    """`x` in a dtype that every device and the compiler can pad and join."""
    return reinterpreted(x, torch.uint8) if is_float8(x.dtype) else x


def reinterpreted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another dtype."""
    if x.dtype == dtype:
        return x
    if _are_we_tracing() and not {x.dtype, dtype} <= _INDUCTOR_VIEWS:
        return _copy_as(x, dtype)
    return x.view(dtype)


_INDUCTOR_VIEWS = {torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2}
"""For wider dtypes Inductor drops the copies that make a view legal, and it cannot store E8M0."""


@torch.library.custom_op("lineal::copy_as", mutates_args=())
def _copy_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(dtype)


@_copy_as.register_fake
def _(x: Tensor, dtype: torch.dtype) -> Tensor:
    last = [length * x.dtype.itemsize // dtype.itemsize for length in x.shape[-1:]]
    return x.new_empty((*x.shape[:-1], *last), dtype=dtype)


def _as_bytes(matrix: Tensor) -> Tensor:
    matrix = matrix.resolve_conj().resolve_neg()
    # A new last dimension has stride 1, which a length of 0 or 1 does not otherwise promise.
    return reinterpreted(matrix.contiguous().unsqueeze(2), torch.uint8).flatten(1)
