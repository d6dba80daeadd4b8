"""How each peer is called. Optional packages are imported only when their turn comes."""

import importlib

import torch
from torch import Tensor, nn

from lineal.core.operand import Operand, scale_of
from lineal.tools.bench.timing import Call


def scaled_mm(a: Operand, b: Operand, *, fast: bool = False) -> Call:
    """Rowwise or blockwise: lineal's scales already lie as `torch._scaled_mm` wants them."""
    arguments = (a.data, b.data.T, scale_of(a), scale_of(b).T)
    return lambda: [torch._scaled_mm(*arguments, out_dtype=torch.bfloat16, use_fast_accum=fast)]


def fbgemm_matmul(a: Operand, b: Operand, *, fast: bool = False) -> Call:
    _load_fbgemm(a.data)
    arguments = (a.data, b.data, scale_of(a).view(-1), scale_of(b).view(-1))
    return lambda: [torch.ops.fbgemm.f8f8bf16_rowwise(*arguments, use_fast_accum=fast)]


def fbgemm_quantize(x: Tensor) -> Call:
    _load_fbgemm(x)
    return lambda: torch.ops.fbgemm.quantize_fp8_per_row(x)


def _load_fbgemm(operand: Tensor) -> None:
    importlib.import_module("fbgemm_gpu.experimental.gen_ai")
    # It would launch its kernel on the host's addresses, which ruins the CUDA context.
    if not operand.is_cuda:
        raise ValueError(f"FBGEMM needs CUDA tensors, but these are on {operand.device}")


def torchao_training(model: nn.Module, recipe: str = "rowwise") -> nn.Module:
    float8 = importlib.import_module("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    float8.convert_to_float8_training(model, config=config)
    return model


def torchao_inference(model: nn.Module) -> nn.Module:
    api = importlib.import_module("torchao.quantization")
    # By default torchao changes the compiler's settings and fp32 matmuls for the whole process.
    config = api.Float8DynamicActivationFloat8WeightConfig(
        granularity=api.PerRow(), set_inductor_config=False
    )
    api.quantize_(model, config)
    return model
