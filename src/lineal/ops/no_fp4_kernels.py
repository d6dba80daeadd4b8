"""No kernel reads or writes 4-bit codes, and one that got them would take them for FP8."""

from torch import Tensor

from lineal.core.formats import Scaling


def refuse_fp4_on_gpu(tensor: Tensor, *scalings: Scaling) -> None:
    """A replayed call does not come here."""
    for scaling in scalings:
        if scaling.element == "e2m1" and tensor.is_cuda:
            raise NotImplementedError(
                f'"{scaling.name}" has no GPU kernels yet; run it on the CPU, or use "fp8"'
            )
