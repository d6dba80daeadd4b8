"""Launching a kernel in a third of the host time that Triton's own call takes."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from lineal.core.formats import E4M3, E8M0
from lineal.kernels.gpu import stream_of
from lineal.kernels.recorder import thread

_REMEMBERED_CALLS = 4096
_GLUON_DTYPES = {
    E4M3: gl.float8e4nv,
    torch.int8: gl.int8,
    torch.uint8: gl.uint8,
    torch.bfloat16: gl.bfloat16,
    torch.float16: gl.float16,
    torch.float32: gl.float32,
}


class Options(NamedTuple):
    """Triton's compile options, under its names."""

    num_warps: int
    num_stages: int = 1
    launch_pdl: bool = False
    maxnreg: int | None = None
    ir_override: str | None = None


@dataclass(frozen=True, eq=False)
class Constants:
    """A base for what is fixed when a kernel compiles. Make instances in a cached function:
    they compare by identity, which keeps the launch cheap."""


class _CompileTime:
    """`Constants` as a kernel reads them."""

    def __init__(self, constants: Constants) -> None:
        self._text = repr(constants)
        for name, value in vars(constants).items():
            setattr(self, name, gl.constexpr(value))

    def __repr__(self) -> str:
        """Triton keys its caches by this."""
        return self._text


class Tiled:
    """A matrix that the copy engine (TMA) moves in tiles. Its rows must be aligned.

    The launcher reads the same attributes from Triton's descriptor, whose checks cost more
    than the launch.
    """

    __slots__ = ("base", "block", "shape", "strides")
    padding = "zero"
    round_f32_to_tf32 = False

    def __init__(self, matrix: Tensor, rows: int, columns: int) -> None:
        self.base, self.block = matrix, (rows, columns)
        self.shape, self.strides = matrix.shape, matrix.stride()


def has_words(matrix: Tensor) -> bool:
    """Whether its entries are bytes that a kernel can read four at a time."""
    is_aligned = matrix.stride(0) % 4 == matrix.data_ptr() % 4 == 0
    return is_aligned and matrix.itemsize == matrix.stride(1) == 1


class Kernel:
    """A Triton function and a memory of which binary served which call.

    A call is remembered by all that Triton could specialise on, so the choice of binary stays
    Triton's. FP8 tensors arrive as pointers to uint8, which every GPU can compile.
    """

    def __init__(self, function: Any) -> None:
        self.function = function
        self._binaries: dict[tuple[Any, ...], Any] = {}

    def __call__(self, device: int, programs: int, options: Options, *arguments: Any) -> None:
        """Launch on the current stream of CUDA device `device`, with constants given in order."""
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self(device, programs, options, *arguments)
        traits: list[Any] = [device, options]
        values = list(arguments)
        for position, argument in enumerate(arguments):
            if type(argument) is int:
                traits.append(argument)
            elif isinstance(argument, Tensor):
                values[position] = pointer = argument.data_ptr()
                traits.append((argument.dtype, pointer % 16))
            elif type(argument) is Tiled:
                traits.append((argument.base.dtype, argument.block))
            else:
                traits.append(argument)
        key = tuple(traits)
        binary, stream = self._binaries.get(key), stream_of(device)
        if binary is None:
            if len(self._binaries) >= _REMEMBERED_CALLS:
                self._binaries.clear()
            binary = self._binaries[key] = self.run(programs, options, arguments, warmup=False)
        else:
            handles = binary.function, binary.packed_metadata, None, None, None
            binary.run(programs, 1, 1, stream, *handles, *values)
        if thread.recorder is not None:
            tiled = [type(x) is Tiled for x in arguments]
            plain = [x.base if type(x) is Tiled else x for x in arguments]
            thread.recorder.note_launch(binary, programs, plain, tiled)

    def run(
        self, programs: int, options: Options, arguments: tuple[Any, ...], *, warmup: bool
    ) -> Any:
        """Go through Triton, which compiles if it must, and launches unless `warmup`."""
        converted = map(_for_triton, arguments)
        return self.function.run(*converted, grid=(programs,), warmup=warmup, **options._asdict())


_compile_time = functools.cache(_CompileTime)


def _for_triton(argument: Any) -> Any:
    if isinstance(argument, Constants):
        return _compile_time(argument)
    if isinstance(argument, Tiled):
        block = list(argument.block)
        layout = gl.NVMMASharedLayout.get_default_for(block, _GLUON_DTYPES[argument.base.dtype])
        return TensorDescriptor.from_tensor(argument.base, block, layout)
    if isinstance(argument, Tensor) and argument.dtype in (E4M3, E8M0):
        return argument.view(torch.uint8)
    return argument
