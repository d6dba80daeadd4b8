"""Tiny transformers models of several families, and ways to write and damage their folders."""

import json
from contextlib import contextmanager

import torch
import transformers
from safetensors.torch import load_file, save_file
from support import BF16, E4M3

import lineal

LAYER = "model.layers.0.mlp.up_proj"
WEIGHT, SCALE = f"{LAYER}.weight", f"{LAYER}.weight_scale"

_SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_FAMILIES = {
    "llama": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"n_inner": 256}),
    "gpt_neox": ("GPTNeoXForCausalLM", {}),
    "bert": ("BertForMaskedLM", {}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_ff": 256, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    ),
    "vit": ("ViTForImageClassification", {"image_size": 12, "patch_size": 4}),
    "mixtral": ("MixtralForCausalLM", {"num_local_experts": 2, "num_key_value_heads": 2}),
}
FAMILIES = tuple(_FAMILIES)


def tiny(kind="llama", **overrides):
    name, settings = _FAMILIES[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | settings | overrides)
    return getattr(transformers, name)._from_config(config, dtype=BF16).eval()


def frozen(model, recipe="fp8", **options):
    return lineal.freeze(lineal.convert(model, recipe, **options))


def batch_for(model, sequences=1):
    """Inputs and labels, the same on every call."""
    seeded = torch.Generator().manual_seed(1)
    if model.config.model_type == "vit":
        pixels = torch.randn(sequences, 3, 12, 12, generator=seeded).to(model.device, BF16)
        return {"pixel_values": pixels, "labels": pixels.new_ones(sequences, dtype=torch.long)}
    tokens = torch.randint(1, 64, (sequences, 16), generator=seeded).to(model.device)
    return {"input_ids": tokens, "labels": tokens}


@torch.no_grad()
def logits(model):
    return model(**batch_for(model)).logits


def relative_error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def frozen_names(model):
    return [row.name for row in lineal.explain(model) if row.frozen]


def plain_tensors(model):
    """What the model holds, with codes and scales in the place of frozen weights."""
    held = [*model.parameters(), *model.buffers()]
    return [part for x in held for part in (x.operand[:2] if hasattr(x, "operand") else [x])]


def recipes(model):
    return [(row.name, row.recipe, row.frozen, row.blocks) for row in lineal.explain(model)]


def pruned(kind="llama"):
    model = tiny(kind)
    for weight in model.parameters():
        if weight.shape in ((128, 256), (256, 128)):
            weight.data[:128, :128] = 0
    return lineal.sparse.sparsify(model, 128)


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def editing_tensors(folder):
    path = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path, {"format": "pt"})


@contextmanager
def editing_json(folder, name="config.json"):
    settings = json.loads((folder / name).read_text())
    yield settings
    (folder / name).write_text(json.dumps(settings))


def write_foreign(folder, model, settings, parts_for, suffixes=("_proj.weight",)):
    """A folder as another tool writes it: random FP8 bytes, beside `parts_for(N, K)`."""
    model.save_pretrained(folder)
    with editing_json(folder) as config:
        config["quantization_config"] = settings
    with editing_tensors(folder) as tensors:
        for key in [key for key in tensors if key.endswith(suffixes)]:
            tensors[key] = (torch.randn(tensors[key].shape) * 64).clamp(-448, 448).to(E4M3)
            for part, tensor in parts_for(*tensors[key].shape).items():
                tensors[key.removesuffix("weight") + part] = tensor
    return tensors
