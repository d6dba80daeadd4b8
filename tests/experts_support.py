"""Tiny mixtures of experts from transformers, and their modules of experts alone."""

import importlib

import pytest
import torch
from support import BF16

EXPERTS, TOP = 5, 2
KINDS = ("qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss")
_EXTRAS = {
    "qwen3_moe": {"num_experts": EXPERTS, "head_dim": 32},
    "mixtral": {"num_local_experts": EXPERTS},
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
    },
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 32},
}


def config_of(kind, width=128, inner=128, **overrides):
    sizes = {"hidden_size": width, "intermediate_size": inner, "moe_intermediate_size": inner}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    settings = sizes | counts | tokens | {"num_experts_per_tok": TOP} | _EXTRAS[kind] | overrides
    return pytest.importorskip("transformers").AutoConfig.for_model(kind, **settings)


def mixture(kind="qwen3_moe", device="cpu", seed=0, dtype=BF16, **options):
    """A whole language model, in which the experts' part of the output is large."""
    torch.manual_seed(seed)
    auto = pytest.importorskip("transformers").AutoModelForCausalLM
    model = auto.from_config(config_of(kind, **options), experts_implementation="eager")
    for layer in model.model.layers:
        _fill(layer.mlp.experts)
    return model.to(device, dtype)


def experts_of(model):
    return model.model.layers[0].mlp.experts


def stacks(kind="qwen3_moe", device="cpu", seed=0, dtype=BF16, width=72, inner=40, **options):
    """The experts alone. Their sides are no multiples of 16."""
    if seed is not None:
        torch.manual_seed(seed)
    module = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    (cls,) = (cls for name, cls in vars(module).items() if name.endswith("Experts"))
    experts = cls(config_of(kind, width, inner, experts_implementation="eager", **options))
    _fill(experts)
    return experts.to(device, dtype)


def _fill(experts):
    for weight in experts.parameters():
        size = torch.exp2(torch.rand(*weight.shape[:-1], 1) * 2 - 1)
        weight.data = torch.randn(weight.shape) * size / 10


def routed(experts, tokens=24):
    """The arguments of a call, the same each time."""
    seeded = torch.Generator().manual_seed(7)
    weight = experts.down_proj
    x = torch.randn(tokens, weight.shape[2 if experts.is_transposed else 1], generator=seeded)
    shares, index = torch.rand(tokens, len(weight), generator=seeded).topk(TOP)
    device = "cpu" if weight.is_meta else weight.device
    return x.to(device, weight.dtype), index.to(device), shares.to(device, weight.dtype)


def output(experts):
    with torch.no_grad():
        return experts(*routed(experts))


def tokens_for(model):
    return torch.randint(1, 64, (2, 12), generator=torch.Generator().manual_seed(1)).to(
        model.device
    )


def error(got, exact):
    return ((got.double() - exact.double()).norm() / exact.double().norm()).item()
