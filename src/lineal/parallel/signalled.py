"""A matmul that reads each chunk of its rows only after that chunk's signal."""

import math
import time

import torch
from torch import Tensor

from lineal import ops
from lineal.core import reference
from lineal.core.formats import ACCUMULATIONS, require_choice
from lineal.core.operand import Operand
from lineal.ops.dispatch import backend_for
from lineal.ops.tensors import QuantizedTensor, check_product, check_product_out, rowwise_operand
from lineal.parallel.eager import eager

_POLL_SECONDS = 1e-4
_expired: dict[torch.device, Tensor] = {}
"""For each device, a flag in host memory that an expired wait sets."""


class SignalTimeout(TimeoutError, RuntimeError):
    """An earlier call gave up waiting for a chunk, and wrote NaN for it."""


@eager
def async_matmul_nt(
    a: QuantizedTensor | Tensor,
    b: QuantizedTensor | Tensor,
    signals: Tensor,
    pivot: int = 0,
    *,
    out: Tensor | None = None,
    timeout: float = 30.0,
    accumulate: str = "precise",
) -> Tensor:
    """`a @ b.T` for matrices, while `a` is still arriving. No gradient flows through this.

    Chunk i has `ceil(M / len(signals))` rows, and is read once `signals[i] != 0`. The chunks are
    taken in order from `pivot`. A wait of more than `timeout` seconds writes NaN, and the next
    call on this device, or `check_signals`, raises `SignalTimeout`.
    """
    require_choice("accumulate", accumulate, ACCUMULATIONS)
    left, right = rowwise_operand(a, "a"), rowwise_operand(b, "b")
    if len(a.shape) != 2:
        raise ValueError(f"a has shape {tuple(a.shape)}; view it as a matrix [M, K]")
    check_product(
        left.data, right.data, None, names=("a", "b"), right_shape=b.shape, width=a.shape[1]
    )
    if left.scale is None and right.scale is None and left.data.dtype != right.data.dtype:
        raise TypeError(f"a is {left.data.dtype} but b is {right.data.dtype}; cast b")
    device, shape = left.data.device, (a.shape[0], b.shape[0])
    _check_waiting(signals, pivot, timeout, device)
    if out is not None:
        check_product_out(out, shape, device)
    raise_if_expired(device)

    inputs = (left.data, left.scale, right.data, right.scale, signals)
    if out is not None and out.is_contiguous() and not ops.overlaps(out, inputs):
        multiply(left, right, out, signals, pivot, timeout, accumulate)
        ops.mark_written(out)
        return out
    product = torch.empty(shape, dtype=a.dtype if out is None else out.dtype, device=device)
    multiply(left, right, product, signals, pivot, timeout, accumulate)
    return product if out is None else out.copy_(product)


def check_signals() -> None:
    """Wait for the devices, and raise `SignalTimeout` if a wait on one of them has expired."""
    for device in list(_expired):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        raise_if_expired(device)


def raise_if_expired(device: torch.device) -> None:
    flag = _expired.get(device)
    if flag is not None and flag.item():
        flag.zero_()
        raise SignalTimeout(
            f"an earlier matmul on {device} gave up waiting for a chunk's signal and wrote NaN; "
            "discard its result, and look for a dead rank or raise the timeout"
        )


def multiply(
    a: Operand,
    b: Operand,
    out: Tensor,
    signals: Tensor,
    pivot: int,
    timeout: float,
    accumulate: str,
) -> None:
    """`async_matmul_nt` on checked arguments, into a contiguous `out`."""
    if out.numel() == 0 or a.data.shape[1] == 0:
        out.zero_()
        return
    flag = _flag(out.device)
    backend = backend_for(out) if out.is_cuda else reference
    if backend is not reference:
        backend.async_matmul_nt(a, b, out, signals, pivot, float(timeout), flag, accumulate)
        return
    height = -(-len(out) // len(signals))
    for step in range(len(signals)):
        chunk = (pivot + step) % len(signals)
        rows = slice(chunk * height, (chunk + 1) * height)
        if rows.start >= len(out):
            continue
        if _arrives(signals[chunk], timeout):
            ops.matmul_nt_into(rows_of(a, rows), b, None, out[rows], accumulate)
        else:
            out[rows] = math.nan
            flag.fill_(1)
            timeout = 0.0  # The call has failed, so it need not wait for the other chunks too.


def rows_of(operand: Operand, rows: slice) -> Operand:
    """Some rows of an operand. It is a view, unless a block of scales spans several rows."""
    data, scale, scaling, _ = operand
    if scale is not None and scaling.rows > 1:
        scale, scaling = scale.repeat_interleave(scaling.rows, 0), scaling._replace(rows=1)
        scale = scale[: len(data)]
    if scale is not None and scaling.rows == 1:
        scale = scale[rows]
    return Operand(data[rows], scale, scaling)


def _arrives(signal: Tensor, timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not signal.view(torch.int32).item():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _flag(device: torch.device) -> Tensor:
    if device not in _expired:
        with torch.inference_mode(False):
            pinned = device.type == "cuda"
            _expired[device] = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pinned)
    return _expired[device]


def _check_waiting(signals: Tensor, pivot: int, timeout: float, device: torch.device) -> None:
    if not isinstance(signals, Tensor) or signals.dtype not in (torch.int32, torch.uint32):
        found = signals.dtype if isinstance(signals, Tensor) else f"a {type(signals).__name__}"
        raise TypeError(f"signals is {found}; pass a tensor of torch.int32 or torch.uint32")
    if signals.dim() != 1 or len(signals) == 0 or not signals.is_contiguous():
        raise ValueError(
            f"signals has shape {tuple(signals.shape)} and strides {signals.stride()}; pass a "
            "contiguous vector with one entry for each chunk"
        )
    if signals.device != device:
        raise ValueError(f"signals is on {signals.device} but a is on {device}; move signals")
    if isinstance(pivot, bool) or not isinstance(pivot, int):
        raise TypeError(f"pivot is a {type(pivot).__name__}; pass the index of a chunk")
    if not 0 <= pivot < len(signals):
        raise ValueError(f"pivot is {pivot}; pass a chunk's index from 0 to {len(signals) - 1}")
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout is a {type(timeout).__name__}; pass a number of seconds")
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout is {timeout}; pass a positive, finite number of seconds")
