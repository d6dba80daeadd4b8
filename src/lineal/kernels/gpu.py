"""What a plan needs to know of a GPU, and a way to force another GPU's kernels on it."""

import functools
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from lineal.core.formats import require_choice

FAMILIES = ("hopper", "portable", "portable-no-fp8")
"""Kernel families, from the most demanding down. A GPU can run its own and those after it."""


class Gpu(NamedTuple):
    family: str
    multiprocessors: int

    @property
    def has_fp8(self) -> bool:
        return self.family != "portable-no-fp8"


forced_family = os.environ.get("LINEAL_KERNELS") or None


def gpu_of(device: torch.device) -> Gpu | None:
    """Describe a CUDA device; None if it can run no kernel."""
    return _describe(
        torch.cuda.current_device() if device.index is None else device.index, forced_family
    )


def gpu_for(tensor: torch.Tensor) -> Gpu:
    gpu = gpu_of(tensor.device)
    if gpu is None:
        raise RuntimeError(f"no kernel runs on {tensor.device}")
    return gpu


def families_for(device: torch.device) -> tuple[str, ...]:
    """The kernel families that this device can run, its own first."""
    if device.type != "cuda" or torch.version.hip:
        return ()
    capability = torch.cuda.get_device_capability(device)
    if capability[0] == 9:
        return FAMILIES
    return FAMILIES[1:] if capability >= (8, 9) else FAMILIES[2:] if capability[0] == 8 else ()


class _Thread(threading.local):
    device = -1


_thread = _Thread()


def stream_of(device: int) -> int:
    """The current stream of the current device, ready for a launch from this thread."""
    if _thread.device != device:
        # A new thread has no CUDA context yet, and TMA descriptors need one.
        torch.cuda.set_device(device)
        _thread.device = device
    return torch._C._cuda_getCurrentRawStream(device)


@contextmanager
def force_family(family: str) -> Iterator[None]:
    """Use this family on every GPU and thread, as the variable LINEAL_KERNELS does."""
    global forced_family
    before, forced_family = forced_family, family
    try:
        yield
    finally:
        forced_family = before


@functools.cache
def _describe(index: int, forced: str | None) -> Gpu | None:
    properties = torch.cuda.get_device_properties(index)
    families = families_for(torch.device("cuda", index))
    if not families:
        warnings.warn(
            f"lineal has no kernels for {properties.name} and uses its slow reference; "
            "the kernels need an NVIDIA GPU of compute capability 8.0 or later",
            stacklevel=2,
        )
        return None
    if forced is not None:
        require_choice(f"LINEAL_KERNELS for {properties.name}:", forced, families)
    return Gpu(forced or families[0], properties.multi_processor_count)
