"""The grouped products, which are walks of the dense kernels."""

from functools import partial

from torch import Tensor

from lineal.core.groups import Groups
from lineal.core.operand import Operand, plain
from lineal.kernels import matmul
from lineal.kernels.dequantize import dequantize
from lineal.kernels.gpu import gpu_for
from lineal.kernels.plan import plan_grouped, plan_segmented


def grouped_matmul_nt(
    a: Operand, b: Operand, bias: Tensor | None, groups: Groups, out: Tensor, accumulate: str
) -> None:
    gpu, (m, n) = gpu_for(out), out.shape
    a, b = matmul.alike(a, b, partial(dequantize, gpu=gpu))
    product = matmul.product_of(a, b, accumulate)
    plan = plan_grouped(m, groups.number, n, a.shape[1], product, gpu)
    matmul.run(a, b, None if bias is None else bias.view(-1), out, plan, gpu, groups=groups)


def segmented_matmul_nt(
    a: Operand, b: Operand, groups: Groups, out: Tensor, accumulate: str
) -> None:
    gpu, (number, m, n) = gpu_for(out), out.shape
    plan = plan_segmented(number, m, n, matmul.product_of(a, b, accumulate), gpu)
    is_plain = a.scale is None
    if is_plain:
        a, b = plain(a.data.T), plain(b.data.T)
    matmul.run(a, b, None, out.flatten(0, 1), plan, gpu, groups=groups, transposed=(is_plain,) * 2)
