"""Compile the kernels that a call would launch, for any GPU, on a machine that has none."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITCallable

from lineal.kernels import dispatch as dispatch
from lineal.kernels.gpu import Gpu
from lineal.kernels.launch import Kernel

FAMILY = {80: "portable-no-fp8", 89: "portable", 90: "hopper", 100: "portable"}
SHARED_BYTES = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
"""sm_86 runs the kernels of sm_80 with less shared memory, so its limit counts."""


class OfflineDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        # Triton keeps one target for each device.
        return f"sm_{self.capability}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


_trees = {}


def _parsed_once(function, parse=JITCallable.parse):
    """Triton would parse a function again at each call of it in each kernel."""
    if function.src not in _trees:
        _trees[function.src] = parse(function)
    return _trees[function.src]


@contextmanager
def targeting(capability, family=None):
    """Inside, plans are those of this GPU, and Triton compiles for it."""
    gpu = Gpu(family or FAMILY[capability], 132)
    with (
        mock.patch.object(triton.runtime.driver, "_active", OfflineDriver(capability)),
        mock.patch("lineal.kernels.gpu.gpu_of", lambda device: gpu),
        mock.patch.object(JITCallable, "parse", _parsed_once),
    ):
        yield


@contextmanager
def compiling_for(capability, family=None):
    """Inside, `dispatch` takes CPU tensors and compiles in place of launching."""
    binaries = []

    def compile_only(self, device, programs, options, *arguments):
        binaries.append(self.run(programs, options, arguments, warmup=True))

    with targeting(capability, family), mock.patch.object(Kernel, "__call__", compile_only):
        yield binaries


@contextmanager
def without_data():
    """Inside, probes lay out their operands but fill in no values, which no compiler reads."""

    def unfilled(rows, columns, dtype, device):
        return torch.empty(rows, columns, dtype=dtype, device=device)

    with (
        mock.patch("lineal.tools.selftest.probes.random_matrix", unfilled),
        mock.patch("lineal.tools.selftest.grouped.random_matrix", unfilled),
        mock.patch("lineal.core.reference.quantize", lambda *_: None),
    ):
        yield


def cuobjdump(binary, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def spilled_bytes(binary):
    return int(re.search(r"STACK:(\d+)", cuobjdump(binary, "-res-usage")).group(1))
