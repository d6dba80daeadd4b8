"""Folders of any module, `dtype=`, and `load(into=)`."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from checkpoint_support import (
    WEIGHT,
    editing_json,
    editing_tensors,
    frozen,
    logits,
    plain_tensors,
    pruned,
    recipes,
    tensors_in,
    tiny,
    write_foreign,
)
from safetensors.torch import load_file
from support import BF16, E4M3, assert_same_bits, held_bytes, mlp, specified, varied
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.pytorch_utils import Conv1D

import lineal
from lineal import Recipe

pytestmark = pytest.mark.filterwarnings("ignore:only lineal.load")

TOKENS = torch.arange(16)


class Mixed(nn.Module):
    """Has every kind of tie, buffer and linear layer."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(32, 128), nn.Linear(128, 32, bias=False)
        self.first, self.twin, self.holed, self.left = (nn.Linear(128, 128) for _ in range(4))
        self.turned, self.norm, self.again = Conv1D(128, 128), nn.BatchNorm1d(128), self.holed
        self.head.weight, self.twin.weight = self.embed.weight, self.first.weight
        self.holed.weight.data[:64, 64:] = 0
        self.norm.running_mean.normal_()
        self.register_buffer("order", torch.randperm(128))

    def forward(self, tokens):
        x = self.twin(self.first(self.embed(tokens)))[:, self.order]
        return self.head(self.norm(self.left(self.turned(self.again(self.holed(x))))))


def mixed():
    model = lineal.convert(lineal.sparse.sparsify(Mixed().eval()), "fp8-block", skip="left")
    return lineal.convert(model, Recipe("mxfp8", "exact", True, False), only="turned")


@pytest.mark.parametrize("place", ["meta", "real"])
@pytest.mark.parametrize("freezes", [False, True])
def test_any_module_comes_back_with_its_recipes_patterns_ties_and_buffers(
    freezes, place, tmp_path, device
):
    model = mixed().to(device)
    lineal.save(lineal.freeze(model) if freezes else model, tmp_path, max_shard_size="20KB")
    with torch.device("meta" if place == "meta" else "cpu"):
        into = Mixed(seed=1)

    assert lineal.load(tmp_path, device, into=into) is into
    assert_same_bits(into(TOKENS.to(device)), model(TOKENS.to(device)))
    assert recipes(into) == recipes(lineal.freeze(model))
    assert into.head.weight is into.embed.weight and into.twin.weight is into.first.weight
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    size = held_bytes(tensors_in(tmp_path).values())
    assert (
        size <= held_bytes(plain_tensors(model)) + 64
        and held_bytes(plain_tensors(into)) < 1.01 * size
    )


def test_a_layer_that_its_parent_would_bypass_still_computes_in_fp8(tmp_path):
    def build():
        return nn.TransformerEncoderLayer(128, 2, 256, batch_first=True).eval()

    model, x = lineal.convert(build()), torch.randn(1, 16, 128)
    lineal.save(model, tmp_path)
    with torch.no_grad():
        assert_same_bits(lineal.load(tmp_path, into=build())(x), model(x))


def test_wrappers_leave_no_trace_in_the_folder(tmp_path):
    model, x = lineal.convert(mlp("cpu")), varied(16, 128, device="cpu")
    wrapped = nn.Sequential(checkpoint_wrapper(model[0]), model[1], torch.compile(model[2]))
    lineal.save(torch.compile(wrapped), tmp_path)
    assert_same_bits(lineal.load(tmp_path, into=mlp("cpu"))(x), model(x))


def test_a_module_of_lineals_own_layers_takes_the_stored_recipes(tmp_path):
    model, x = frozen(mlp("cpu"), "mxfp8", skip="2"), varied(16, 128, device="cpu")
    lineal.save(model, tmp_path)
    into = lineal.load(tmp_path, into=lineal.convert(mlp("cpu")))
    assert [into[0].recipe.format, into[2].recipe.format] == ["mxfp8", "none"]
    torch.testing.assert_close(into(x), model(x))


def test_a_dtype_casts_what_is_unquantized_and_codes_come_from_the_masters(tmp_path):
    model = mixed()
    model._keep_in_fp32_modules = ["norm"]
    lineal.save(model, tmp_path, dtype=BF16)
    stored = tensors_in(tmp_path)
    with torch.device("meta"):
        into = lineal.load(tmp_path, "cpu", into=Mixed())

    data, _ = specified(model.first.weight, "fp8-block", "weight")
    assert torch.equal(stored["first.weight"][0].double(), data)
    assert not torch.equal(specified(model.first.weight.to(BF16), "fp8-block", "weight")[0], data)
    assert_same_bits(stored["left.weight"], model.left.weight.detach().to(BF16))
    wide = {key for key, tensor in stored.items() if tensor.dtype == torch.float32}
    assert wide == {k for k in stored if "scale" in k or "norm" in k} - {
        "turned.weight_scale",
        "norm.num_batches_tracked",
    }
    assert {p.dtype for n, p in into.named_parameters() if "norm" not in n} == {BF16}
    assert model.first.weight.dtype == into.norm.weight.dtype == torch.float32


def test_into_keeps_its_dtype_unless_one_is_given(tmp_path):
    lineal.save(frozen(mlp("cpu")), tmp_path)
    for dtype in (None, torch.float16):
        into = lineal.load(tmp_path, into=mlp("cpu").float(), dtype=dtype)
        assert {p.dtype for p in into.parameters()} == {dtype or torch.float32}


def test_a_transformers_model_is_saved_for_serving_in_another_dtype(tmp_path):
    model = lineal.convert(tiny("t5").float(), skip="*.wo")
    lineal.save(model, tmp_path, dtype=torch.float16)
    loaded, stored = lineal.load(tmp_path), tensors_in(tmp_path)

    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float16"
    assert loaded.dtype == stored["shared.weight"].dtype == torch.float16
    kept = "encoder.block.0.layer.1.DenseReluDense.wo.weight"
    assert_same_bits(loaded.get_parameter(kept), model.get_parameter(kept))


def test_a_dtype_that_cannot_hold_a_tensor_is_refused(tmp_path):
    model = lineal.convert(mlp("cpu"))
    model.register_buffer("mask", torch.tensor(torch.finfo(BF16).min, dtype=BF16))
    lineal.save(model, tmp_path / "masked", dtype=torch.float16)
    model[0].bias.data[0] = 1e6
    with pytest.raises(ValueError, match=r"0\.bias has values beyond the range of torch\.float16"):
        lineal.save(model, tmp_path / "large", dtype=torch.float16)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "vit", "mixtral"])
def test_into_takes_a_transformers_folder(kind, tmp_path):
    model = frozen(tiny(kind) if kind == "mixtral" else pruned(kind))
    lineal.save(model, tmp_path)
    into = lineal.load(tmp_path, into=tiny(kind, initializer_range=1.0))
    assert recipes(into) == recipes(model)
    assert_same_bits(logits(into), logits(model))


def test_into_takes_a_published_layout_with_its_input_scales(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}
    parts = {"weight_scale_inv": 2.0**-11, "activation_scale": 2.0**-7}
    write_foreign(
        tmp_path, tiny(), settings, lambda *_: {k: torch.tensor(v) for k, v in parts.items()}
    )
    into = lineal.load(tmp_path, into=tiny(initializer_range=1.0))
    assert lineal.explain(into)[0].note == "inputs by a stored scale"
    assert_same_bits(logits(into), logits(lineal.load(tmp_path)))

    expected = logits(lineal.sparse.sparsify(with_a_hole(into), 128))
    lineal.save(into, tmp_path / "sparse", dtype=BF16)
    assert_same_bits(logits(lineal.load(tmp_path / "sparse")), expected)
    assert tensors_in(tmp_path / "sparse")[WEIGHT.replace("weight", "input_scale")].itemsize == 4


def with_a_hole(model):
    model.get_parameter(WEIGHT).operand.data.view(torch.uint8)[:128] = 0
    return model


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("order", None, "lack order"),
        ("turned.weight", None, "no place for turned.weight_scale"),
        ("turned.weight_scale", None, "turned.weight_scale is missing"),
        ("spare", torch.ones(1), "no place for spare"),
        ("left.bias", torch.ones(64), r"left.bias in .* has shape \(64,\)"),
        ("left.weight", torch.ones(1, 128, 128).to(E4M3), "left.weight in .* is F8_E4M3"),
        ("turned.weight_scale", torch.full((128, 4), 255, dtype=torch.uint8), "NaN"),
        ("holed.weight_mask", torch.ones(2, 2, dtype=torch.bool), "keeps 4 blocks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_does_not_fit_is_named_before_into_changes(key, value, message, tmp_path):
    lineal.save(mixed(), tmp_path)
    with editing_tensors(tmp_path) as tensors:
        tensors.pop(key, None)
        tensors.update({} if value is None else {key: value})
    into = Mixed(seed=1)
    before = copy.deepcopy(into)
    with pytest.raises(ValueError, match=message):
        lineal.load(tmp_path, into=into, dtype=BF16)
    assert repr(into) == repr(before)
    torch.testing.assert_close(into.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_module_that_cannot_be_filled_is_named_with_the_cure(tmp_path):
    lineal.save(frozen(mlp("cpu")), tmp_path)
    hollow, tied, longer = mlp("meta"), mlp("cpu"), mlp("cpu").append(nn.Linear(128, 8))
    hollow.register_buffer("table", torch.ones(4, device="meta"), persistent=False)
    tied[2].bias = tied[0].bias
    for into, message in (
        (None, "into="),
        (hollow, "table of into is on the meta device.*init_empty_weights"),
        (frozen(mlp("cpu")), "pass a fresh module"),
        (longer, "lack 3.bias, 3.weight"),
        (mlp("cpu")[:1], "no place for 2.bias"),
        (tied, r"2.bias in .* has shape \(128,\)"),
    ):
        with pytest.raises(ValueError, match=message):
            lineal.load(tmp_path, into=into)
    with editing_json(tmp_path, "lineal.json") as manifest:
        manifest["version"] = 4
    with pytest.raises(ValueError, match=r"lineal\.json has format version 4"):
        lineal.load(tmp_path, into=mlp("cpu"))


def test_tensors_that_differ_are_not_loaded_into_a_tie(tmp_path):
    lineal.save(frozen(tiny(tie_word_embeddings=False)), tmp_path)
    with pytest.raises(ValueError, match=r"into ties .* but they differ"):
        lineal.load(tmp_path, into=tiny())


def test_a_plain_loader_does_not_take_a_modules_codes_for_its_weights(tmp_path):
    lineal.save(frozen(mlp("cpu"), "mxfp8"), tmp_path)
    lineal.save(frozen(mlp("cpu")), tmp_path, force=True)
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        mlp("cpu").load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)


def test_a_plain_module_needs_neither_transformers_nor_the_hub(tmp_path):
    program = (
        "import sys; sys.modules.update(transformers=None, huggingface_hub=None)\n"
        "import torch, lineal\n"
        "layer, x = lineal.Linear(32, 16), torch.randn(4, 32)\n"
        "lineal.save(layer, sys.argv[1])\n"
        "assert lineal.load(sys.argv[1], into=torch.nn.Linear(32, 16))(x).equal(layer(x))\n"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


def diffusion_transformer():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1}
    return diffusers.DiTTransformer2DModel(**sizes, sample_size=8, num_embeds_ada_norm=8).eval()


@torch.no_grad()
def denoised(model):
    latents = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    return model(latents, torch.tensor([1, 5]), torch.tensor([2, 3])).sample


def test_a_diffusers_model_comes_back_and_its_own_loader_refuses_the_folder(tmp_path):
    model = lineal.convert(diffusion_transformer())
    kind = type(model)
    lineal.save(model, tmp_path)
    into = lineal.load(tmp_path, into=kind.from_config(kind.load_config(tmp_path)))

    assert recipes(into) == recipes(lineal.freeze(model))
    assert_same_bits(denoised(into), denoised(model))
    with pytest.raises(OSError, match="no file named"):
        kind.from_pretrained(tmp_path)


@pytest.mark.parametrize("freezes", [False, True])
def test_a_diffusers_models_own_save_pretrained_writes_the_values(freezes, tmp_path):
    model = diffusion_transformer()
    model.transformer_blocks[0].ff.net[2].weight.data[:, :64] = 0
    lineal.convert(lineal.sparse.sparsify(model))
    (lineal.freeze(model) if freezes else model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)

    assert any(row.blocks for row in lineal.explain(model))
    for row in lineal.explain(model):
        ours, theirs = (each.get_submodule(row.name).weight for each in (model, loaded))
        assert torch.equal(ours, theirs)
