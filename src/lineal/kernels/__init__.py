"""GPU kernels. Triton is imported only when a CUDA tensor first needs one."""

import functools
import importlib
import importlib.util
from types import ModuleType

import torch

from lineal.formats import Scaling
from lineal.kernels.gpu import gpu_of
from lineal.kernels.plan import plan_matmul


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
    gpu = gpu_of(device) if device.type == "cuda" else None
    if gpu is None:
        return f"reference ({device.type})"
    return str(plan_matmul(shape[0], shape[1], *scalings, dtype, accumulate, gpu))
