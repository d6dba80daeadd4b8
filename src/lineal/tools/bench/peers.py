"""How each peer is called. Optional packages are imported only when their turn comes."""

import functools
import importlib
import math
from typing import Any

import torch
from torch import Tensor, nn

from lineal.core.operand import Operand, scale_of
from lineal.core.recipe import Recipe
from lineal.tools.bench.timing import Call

_HUMMING_FP8 = {"dtype": "float8e4m3"}
HUMMING_WEIGHTS: dict[str, dict[str, Any]] = {
    "fp8": _HUMMING_FP8,
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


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


def scaled_grouped_mm(a: Operand, b: Operand, ends: Tensor) -> Call:
    stack, scales = b.data.unflatten(0, (len(ends), -1)), scale_of(b).view(len(ends), -1)
    arguments = (a.data, stack.mT, scale_of(a).view(-1), scales, ends)
    return lambda: [torch._scaled_grouped_mm(*arguments, out_dtype=torch.bfloat16)]


def fbgemm_grouped_matmul(a: Operand, b: Operand, sizes: Tensor) -> Call:
    """It has only fast accumulation."""
    _load_fbgemm(a.data)
    stack, scales = b.data.unflatten(0, (len(sizes), -1)), scale_of(b).view(len(sizes), -1)
    arguments = (a.data, stack, scale_of(a).view(-1), scales, sizes)
    return lambda: [torch.ops.fbgemm.f8f8bf16_rowwise_grouped_stacked(*arguments)]


def humming_linear(plain: nn.Linear, recipe: Recipe) -> nn.Module:
    kinds = dict(HUMMING_WEIGHTS[recipe.format]), None if recipe.weight_only else dict(_HUMMING_FP8)
    layer: Any = importlib.import_module("humming.layer").HummingLayer(
        plain.out_features, plain.in_features, *kinds, torch_dtype=plain.weight.dtype
    )
    layer.to(plain.weight.device).load_from_unquantized(plain.weight.data)
    layer.transform()
    return layer


def liger_experts(layer: Any, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return _liger_moe().apply(x, layer.gate_up_proj, layer.down_proj, index.int(), weights)


@functools.cache
def _liger_moe() -> Any:
    """Its full search takes minutes for each shape, so each kernel keeps its two largest tiles."""
    kernels = importlib.import_module("liger_kernel.ops.fused_moe_kernels")
    for kernel in vars(kernels).values():
        if type(kernel).__name__ == "Autotuner":
            fitting = [config for config in kernel.configs if config.num_stages <= 4]
            fitting.sort(key=lambda config: (math.prod(config.kwargs.values()), config.num_stages))
            kernel.configs = fitting[-2:]
    return importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction


def _load_fbgemm(operand: Tensor) -> None:
    importlib.import_module("fbgemm_gpu.experimental.gen_ai")
    # It would launch its kernel on the host's addresses, which ruins the CUDA context.
    if not operand.is_cuda:
        raise ValueError(f"FBGEMM needs CUDA tensors, but these are on {operand.device}")


def liger_loss(model: nn.Module) -> None:
    """Gives one Llama the fused head and loss. Liger's patches can replace names in transformers'
    module, for every other model too, so those are put back."""
    liger = importlib.import_module("liger_kernel.transformers")
    names = vars(importlib.import_module("transformers.models.llama.modeling_llama"))
    before = dict(names)
    try:
        liger.apply_liger_kernel_to_llama(model=model, rope=False, rms_norm=False, swiglu=False)
    finally:
        names.update(before)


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
