"""GPU kernels. Triton is imported only when a CUDA tensor first needs one."""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch

from lineal.core.formats import UNSCALED, Scaling
from lineal.core.pattern import Pattern
from lineal.kernels.gpu import Gpu, gpu_of
from lineal.kernels.plan import (
    Product,
    dense_is_faster,
    plan_grouped,
    plan_matmul,
    plan_signals,
    plan_sparse,
)


def backend(device: torch.device) -> ModuleType | None:
    """The module that launches kernels on this CUDA device, or None if none can run there."""
    return None if gpu_of(device) is None else _dispatch()


@functools.cache
def _dispatch() -> ModuleType:
    if importlib.util.find_spec("triton") is None:
        raise ModuleNotFoundError(
            "lineal's GPU kernels need Triton 3.6 or later; install the version that your "
            "torch build asks for, or use CPU tensors",
            name="triton",
        )
    return importlib.import_module("lineal.kernels.dispatch")


def describe_matmul(
    shape: tuple[int, ...],
    scalings: tuple[Scaling, Scaling],
    accumulate: str,
    dtype: torch.dtype,
    device: torch.device,
) -> str:
    """The kernel for a product of `shape` (M, N, K), whose unquantized side has `dtype`."""
    gpu = _gpu_or_none(device)
    if gpu is None:
        return f"reference ({device.type})"
    m, n, k = *shape[:2], scalings[1].elements_in(scalings[1].width(shape[2]))
    return str(plan_matmul(m, n, k, Product(*scalings, dtype, accumulate).over(k), gpu))


def describe_sparse_matmul(
    tokens: int,
    pattern: Pattern,
    scalings: tuple[Scaling, Scaling],
    accumulate: str,
    dtype: torch.dtype,
    device: torch.device,
) -> str:
    gpu = _gpu_or_none(device)
    if gpu is None:
        return f"reference ({device.type})"
    plan = plan_sparse(tokens, pattern.block, Product(*scalings, dtype, accumulate), gpu)
    if scalings[1].power_of_two or not dense_is_faster(plan, tokens, pattern.density):
        return f"sparse {plan}"
    dense = "cuBLAS"
    if scalings != (UNSCALED, UNSCALED):
        dense = describe_matmul((tokens, *pattern.shape), scalings, accumulate, dtype, device)
    return f"dense is faster here: {dense}"


def describe_grouped_matmul(
    shape: tuple[int, ...],
    scalings: tuple[Scaling, Scaling],
    accumulate: str,
    dtype: torch.dtype,
    device: torch.device,
) -> str:
    """The same for `shape` (rows, groups, N, K)."""
    gpu = _gpu_or_none(device)
    if gpu is None:
        return f"reference ({device.type})"
    return f"grouped {plan_grouped(*shape, Product(*scalings, dtype, accumulate), gpu)}"


def overlaps_signals(
    scalings: tuple[Scaling, Scaling], accumulate: str, dtype: torch.dtype, device: torch.device
) -> bool:
    """Whether a matmul behind signals starts before all of them have come."""
    gpu = _gpu_or_none(device)
    return (
        gpu is not None
        and plan_signals(1, 1, Product(*scalings, dtype, accumulate), gpu) is not None
    )


def _gpu_or_none(device: torch.device) -> Gpu | None:
    return gpu_of(device) if device.type == "cuda" else None
