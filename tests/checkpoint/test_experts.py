"""FP8 experts in folders: other writers' keep their codes, and all of lineal's are alike."""

import json
import pickle
import shutil

import pytest
import torch
import transformers
from checkpoint_support import (
    editing_json,
    editing_tensors,
    frozen,
    logits,
    plain_tensors,
    recipes,
    tensors_in,
)
from experts_support import EXPERTS, error, experts_of, mixture, output, stacks
from support import BF16, E4M3, assert_same_bits, held_bytes, scale_values, spread

import lineal
from lineal import Recipe
from lineal.integrations.transformers import LinealConfig
from lineal.tools.cli.main import main

pytestmark = pytest.mark.filterwarnings(
    "ignore:only lineal.load opens", "ignore:.*cannot use this folder"
)
BLOCK = "model.layers.0.mlp.experts"
FIRST = f"{BLOCK}.0.gate_proj"
WHOLE = 10**6
STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
CHANNEL = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "experts": {
            "targets": [r"re:.*\.experts\."],
            "weights": {"type": "float", "strategy": "channel"},
            "input_activations": {"type": "float", "strategy": "token", "dynamic": True},
        }
    },
}
WRITERS = {
    # The settings, the block of a scale, its name, and that of a static scale for inputs.
    "blocks": ({"quant_method": "fp8"}, (128, 128), "weight_scale_inv", None),
    "channel": (CHANNEL, (1, WHOLE), "weight_scale", None),
    "mxfp8": ({"quant_method": "mxfp8"}, (1, 32), "weight_scale_inv", None),
    "autofp8": (STATIC, (WHOLE, WHOLE), "weight_scale", "input_scale"),
    "modelopt": ({"quant_algo": "FP8"}, (WHOLE, WHOLE), "weight_scale", "input_scale"),
}
RECIPES = {"blocks": "fp8-block", "mxfp8": "mxfp8"}


def random_matrix(shape, block):
    """Codes, scales as a writer stores them, and the values that they stand for."""
    codes = (torch.randn(shape) * 64).clamp(-448, 448).to(E4M3)
    grid = [-(-length // side) for length, side in zip(shape, block, strict=True)]
    if block[1] == 32:
        scale = torch.randint(112, 118, grid, dtype=torch.uint8)
        factors = torch.exp2(scale.double() - 127)
    else:
        factors = scale_values(scale := (torch.rand(grid) + 0.5) / 2048)
    values = codes.double() * spread(factors, tuple(map(min, block, shape)), shape)
    return codes, scale.reshape(()) if block[0] == WHOLE else scale, values


def publish(folder, writer="blocks", kind="qwen3_moe", inner=128):
    """A folder with one FP8 matrix after another. Returns the codes and values of each stack."""
    settings, block, scale_name, input_name = WRITERS[writer]
    mixture(kind, width=256, inner=inner).save_pretrained(folder)
    with editing_json(folder) as config:
        config["quantization_config"] = settings
    gate, up, down = ("w1", "w3", "w2") if kind == "mixtral" else ("gate_", "up_", "down_")
    expected = {}
    with editing_tensors(folder) as tensors:
        for stack, parts in {"gate_up_proj": (gate, up), "down_proj": (down,)}.items():
            names = [f".experts.{index}.{part}" for index in range(EXPERTS) for part in parts]
            made = []
            for key in [key for name in names for key in tensors if name in key]:
                made.append(random_matrix(tensors[key].shape, block))
                tensors[key], tensors[key.replace("weight", scale_name)], _ = made[-1]
                if input_name:
                    tensors[key.replace("weight", input_name)] = torch.rand(()) + 0.1
            expected[stack] = torch.cat([m[0] for m in made]), torch.cat([m[2] for m in made])
    return expected


def assert_holds(experts, expected):
    for stack, (codes, values) in expected.items():
        weight = getattr(experts, stack)
        upright = weight.dequantize(torch.float32)
        upright = upright.mT if experts.is_transposed else upright
        assert_same_bits(weight.operand.data.cpu(), codes)
        assert_same_bits(upright.flatten(0, 1).cpu(), values.float())


def assert_same_folders(got, expected):
    ours, theirs = tensors_in(got), tensors_in(expected)
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert_same_bits(ours[key], tensor)
    assert settings_in(got) == settings_in(expected)


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("writer", "kind", "inner"),
    [
        ("blocks", "qwen3_moe", 256),
        ("blocks", "deepseek_v3", 192),  # Blocks of the stack would span gate and up,
        ("blocks", "mixtral", 72),  # and here two experts.
        ("channel", "mixtral", 40),
        ("mxfp8", "qwen3_moe", 64),
        ("autofp8", "mixtral", 40),
        ("modelopt", "qwen3_moe", 40),
    ],
)
def test_published_matrices_keep_their_bytes_when_loaded_and_saved(
    writer, kind, inner, tmp_path, device
):
    expected = publish(tmp_path / "theirs", writer, kind, inner)
    model = lineal.load(tmp_path / "theirs", device)
    experts, plain = experts_of(model), experts_of(mixture(kind, device, width=256, inner=inner))
    assert_holds(experts, expected)
    assert experts.recipe == Recipe(RECIPES.get(writer, "fp8"))
    assert held_bytes(plain_tensors(experts)) < 0.6 * held_bytes(plain.parameters())
    plain.load_state_dict({key: x.dequantize() for key, x in experts.named_parameters()})
    assert error(output(experts), output(plain)) < 0.08

    lineal.save(pickle.loads(pickle.dumps(model)), tmp_path / "ours")
    theirs, ours = tensors_in(tmp_path / "theirs"), tensors_in(tmp_path / "ours")
    assert len(ours) == len(theirs)
    for key in (key for key in theirs if ".experts." in key):
        assert_same_bits(ours[key.removesuffix("_inv")].flatten(), theirs[key].flatten())
    assert_same_bits(logits(lineal.load(tmp_path / "ours", device)), logits(model))


def test_new_values_are_saved_with_scales_of_their_own(tmp_path):
    publish(tmp_path / "theirs", "autofp8", inner=40)
    model = lineal.load(tmp_path / "theirs")
    experts_of(model).down_proj.copy_(torch.randn(EXPERTS, 256, 40) / 10)
    lineal.save(model, tmp_path / "ours")

    stored = tensors_in(tmp_path / "ours")
    assert stored[f"{FIRST}.weight_scale"].shape == (40, 1) and f"{FIRST}.input_scale" not in stored
    assert_same_bits(logits(lineal.load(tmp_path / "ours")), logits(model))


def test_unfrozen_experts_are_saved_one_by_one_as_they_came(tmp_path):
    publish(tmp_path / "theirs", kind="mixtral")
    lineal.unfreeze(lineal.load(tmp_path / "theirs")).save_pretrained(tmp_path / "ours")
    assert "model.layers.0.block_sparse_moe.experts.3.w3.weight" in tensors_in(tmp_path / "ours")


def vision_language():
    """Its published stacks are [E, K, N], and transformers turns them."""
    text = mixture(width=256, inner=128).config.to_dict()
    text["rope_parameters"]["mrope_section"] = [4, 6, 6]
    del text["model_type"]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 256, "num_heads": 2}
    vision = {"depth": 1, "num_position_embeddings": 4, "patch_size": 2, **sizes}
    text["moe_intermediate_size"] = 384
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision | {"deepstack_visual_indexes": []}
    )
    return transformers.Qwen3VLMoeForConditionalGeneration._from_config(config, dtype=BF16)


@pytest.mark.parametrize(
    ("kind", "writer", "suffix", "halves"),
    [
        ("qwen3_moe", "blocks", "_scale_inv", 1),
        ("qwen3_moe", "blocks", "_scale_inv", 2),
        ("qwen3_moe", "autofp8", "_scale_inv", 2),
        ("qwen3_moe", "mxfp8", "_scale_inv", 1),
        ("vision", "blocks", "_scale_inv", 1),
        ("vision", "channel", "_scale", 1),
        ("gpt_oss", "modelopt", "_weight_scale", 1),
    ],
)
def test_published_stacks_keep_their_bytes(kind, writer, suffix, halves, tmp_path):
    settings, block, _, input_name = WRITERS[writer]
    inner = 72 if halves == 2 else 64  # With 72, halves have as many blocks as the whole would.
    model = vision_language() if kind == "vision" else mixture(kind, width=256, inner=inner)
    model.save_pretrained(tmp_path, save_original_format=False)
    name = next(name for name, _ in model.named_modules() if name.endswith(".experts"))
    with editing_json(tmp_path) as config:
        sizes = {"weight_block_size": None} if writer == "autofp8" else {}
        config["quantization_config"] = settings | sizes
    expected = {}
    with editing_tensors(tmp_path) as tensors:
        for stack, parts in (("gate_up_proj", halves), ("down_proj", 1)):
            key = f"{name}.{stack}"
            rows, columns = tensors[key].shape[1:][:: -1 if kind == "gpt_oss" else 1]
            made = [random_matrix((rows // parts, columns), block) for _ in range(EXPERTS * parts)]
            codes, scale, values = (torch.stack(each) for each in zip(*made, strict=True))
            expected[stack] = codes.flatten(0, 1), values.flatten(0, 1)
            codes = codes.view(EXPERTS, rows, columns)
            if scale.dim() == 3 or halves == 2:
                scale = scale.view(EXPERTS, -1, scale.shape[-1] if scale.dim() == 3 else 1)
            if kind != "qwen3_moe":
                codes, scale = codes.mT, scale.mT if writer == "blocks" else scale
            tensors[key], tensors[key + suffix] = codes.contiguous(), scale.contiguous()
            if input_name:
                tensors[f"{key}_{input_name}"] = torch.rand(EXPERTS) + 0.1
    loaded = lineal.load(tmp_path)
    assert_holds(loaded.get_submodule(name), expected)

    lineal.save(loaded, tmp_path / "again")
    assert_holds(lineal.load(tmp_path / "again").get_submodule(name), expected)
    if input_name:
        saved = tensors_in(tmp_path / "again")[f"{name}.2.down_proj.input_scale"]
        assert saved == tensors[f"{name}.down_proj_input_scale"][2]


def test_what_transformers_quantizes_and_saves_keeps_its_bytes(tmp_path, monkeypatch):
    """Some releases unstack the codes and not the scales, and others drop a scale's side of 1."""
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)  # It wants a GPU.
    mixture("mixtral", width=256, inner=128).save_pretrained(tmp_path / "plain")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=transformers.FineGrainedFP8Config()
    )
    theirs.save_pretrained(tmp_path / "theirs")

    for name, weight in experts_of(lineal.load(tmp_path / "theirs")).named_parameters():
        for ours, key in zip(weight.operand[:2], (name, f"{name}_scale_inv"), strict=True):
            assert_same_bits(ours, getattr(experts_of(theirs), key).data.flatten(0, 1))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    publish(folder := tmp_path_factory.mktemp("published"))
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"0.gate_proj.weight": None}, "holds 1 matrices .* for expert 0"),
        ({"9.down_proj.weight": torch.ones(256, 128).to(E4M3)}, "for expert 9, .* needs 0"),
        ({"1.up_proj.weight": torch.ones(256, 128).to(E4M3)}, r"1\.up_proj\.weight .* has shape"),
        ({"1.up_proj.weight_scale_inv": None}, r"1\.up_proj\.weight_scale_inv .*is missing"),
        ({"1.up_proj.weight_scale_inv": torch.ones(2, 1)}, r"of shape \(1, 2\)"),
        ({"2.down_proj.weight_scale_inv": torch.full((2, 1), torch.nan)}, "holds NaN"),
        ({"2.down_proj.weight_scale_2": torch.ones(1)}, "weight_scale_2, for which"),
    ],
)
def test_a_damaged_expert_is_named(change, message, published, tmp_path):
    with editing_tensors(folder := shutil.copytree(published, tmp_path / "copy")) as tensors:
        for key, tensor in change.items():
            tensors.pop(f"{BLOCK}.{key}", None)
            tensors |= {} if tensor is None else {f"{BLOCK}.{key}": tensor}
    with pytest.raises(ValueError, match=message):
        lineal.load(folder)


def test_experts_that_are_fp8_in_part_are_dequantized_with_a_warning(tmp_path):
    _, values = publish(tmp_path)["gate_up_proj"]
    with editing_tensors(tmp_path) as tensors:
        del tensors[f"{BLOCK}.1.down_proj.weight_scale_inv"]
        tensors[f"{BLOCK}.1.down_proj.weight"] = torch.ones(256, 128, dtype=BF16)
    with pytest.warns(
        UserWarning, match=f"{3 * EXPERTS - 1} FP8 weights .* experts of mixed schemes"
    ):
        model = lineal.load(tmp_path)
    assert_same_bits(experts_of(model).gate_up_proj.data.flatten(0, 1), values.float().to(BF16))


@pytest.mark.parametrize(
    ("kind", "recipe", "inner", "skip"),
    [
        ("mixtral", "fp8", 40, "*.1.mlp.experts"),
        ("qwen3_moe", "fp8-block", 192, "*.q_proj"),
        ("deepseek_v3", "fp8-block", 128, "*.self_attn"),
        ("gpt_oss", "mxfp8", 64, "*.q_proj"),
    ],
)
def test_every_way_to_quantize_gives_one_folder(kind, recipe, inner, skip, tmp_path):
    model, plain = mixture(kind, inner=inner, num_hidden_layers=2), tmp_path / "plain"
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path)  # A router may now be fp32.
    model.save_pretrained(plain, max_shard_size="200KB")  # An expert's matrices are apart.
    options = [f"--recipe={recipe}", f"--skip={skip}"]
    assert main(["quantize", str(plain), str(tmp_path / "streamed"), *options]) == 0
    model = type(model).from_pretrained(plain)
    lineal.save(lineal.convert(model, recipe, skip=skip), tmp_path / "converted")
    lineal.freeze(model).save_pretrained(tmp_path / "own")
    direct = type(model).from_pretrained(plain, quantization_config=LinealConfig(recipe, skip=skip))
    layer = direct.model.layers[0]
    direct.model.layers[0] = torch.compile(layer, backend="eager")  # It changes the keys.
    lineal.save(direct, tmp_path / "direct")
    direct.model.layers[0] = layer

    for name in ("converted", "own", "direct"):
        assert_same_folders(tmp_path / name, tmp_path / "streamed")
    fresh = type(model)._from_config(model.config, dtype=BF16)
    for loaded in (direct, *(lineal.load(tmp_path / "streamed", into=x) for x in (None, fresh))):
        assert recipes(loaded) == recipes(model)
        assert_same_bits(logits(loaded), logits(model))
    assert settings_in(tmp_path / "own")["lineal"]["version"] == 2


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_alone_come_back_from_a_folder_of_their_own(kind, tmp_path, device):
    experts = lineal.convert(stacks(kind, device), "fp8-block")
    lineal.save(experts, tmp_path)
    loaded = lineal.load(tmp_path, device, into=stacks(kind, "meta"))
    assert_same_bits(output(loaded), output(experts))


def test_experts_that_train_beside_sparse_layers_keep_their_recipe(tmp_path):
    model = mixture()
    model.model.layers[0].self_attn.o_proj.weight.data[:32] = 0
    lineal.convert(lineal.sparse.sparsify(model, 32), "mxfp8").save_pretrained(tmp_path)
    assert tensors_in(tmp_path)[f"{FIRST}.weight"].dtype == BF16
    assert_same_bits(output(experts_of(lineal.load(tmp_path))), output(experts_of(model)))


def test_transformers_refuses_experts_that_it_would_leave_random(tmp_path):
    pytest.importorskip("compressed_tensors")
    for model, name in ((vision_language(), "need_lineal_load"), (mixture("gpt_oss"), "needs-lin")):
        lineal.save(frozen(model), tmp_path / name)
        with pytest.raises(ValueError, match=name):
            type(model).from_pretrained(tmp_path / name)
