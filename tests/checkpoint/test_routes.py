"""Each way to open a folder gives its model or an error, whatever is wrong with the folder."""

import json
import shutil

import pytest
import torch
import transformers
from checkpoint_support import (
    LAYER,
    SCALE,
    WEIGHT,
    editing_json,
    editing_tensors,
    frozen,
    logits,
    tensors_in,
    tiny,
)
from support import E4M3, assert_same_bits
from tiny_model import VOCABULARY, byte_tokenizer

import lineal
from lineal.integrations.transformers import LinealConfig
from lineal.tools.cli.main import main

Llama = transformers.LlamaForCausalLM
BOM = "\ufeff"


def two_layers():
    return tiny(num_hidden_layers=2, vocab_size=VOCABULARY, attention_bias=True)


def by_load(folder):
    return lineal.load(folder)


def by_into(folder):
    config = Llama.config_class.from_pretrained(folder)
    return lineal.load(folder, into=Llama._from_config(config, dtype=torch.bfloat16))


def by_config(folder):
    return Llama.from_pretrained(folder, quantization_config=LinealConfig())


def by_quantize(folder):
    try:
        main(["quantize", str(folder), str(folder.parent / "out"), "--traceback"])
    except ValueError:
        assert not (folder.parent / "out").exists()
        raise
    return lineal.load(folder.parent / "out")


def by_try(folder):
    main(["try", str(folder), "--device=cpu", "--tokens=32", "--traceback"])


FOR_PLAIN = (by_config, by_quantize, by_try)
FOR_FP8 = (by_load, by_into)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("originals"), two_layers()
    model.save_pretrained(root / "plain")
    byte_tokenizer().save_pretrained(root / "plain")
    lineal.save(frozen(model), root / "fp8")
    return root, logits(model)


@pytest.fixture
def folder(route, originals, tmp_path):
    return shutil.copytree(originals[0] / ("fp8" if route in FOR_FP8 else "plain"), tmp_path / "in")


def routes(*functions):
    return pytest.mark.parametrize("route", functions)


@routes(*FOR_PLAIN)
@pytest.mark.parametrize("settings", ["modelopt", "hf_quant_config.json", None])
def test_fp8_codes_are_never_taken_for_values(route, folder, settings):
    with editing_tensors(folder) as tensors:
        tensors |= {WEIGHT: (tensors[WEIGHT] * 4096).to(E4M3), SCALE: torch.tensor(1 / 4096)}
    if settings == "modelopt":
        with editing_json(folder) as config:
            config["quantization_config"] = {"quant_method": settings, "quant_algo": "FP8"}
    elif settings:
        (folder / settings).write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(ValueError, match=r"already quantized|is F8_E4M3"):
        route(folder)


@routes(*FOR_PLAIN, *FOR_FP8)
@pytest.mark.parametrize("part", ["weight_scale_2", "pre_quant_scale", "lora_A.weight"])
def test_nothing_that_goes_with_a_weight_is_passed_over(route, folder, part):
    with editing_tensors(folder) as tensors:
        tensors[f"{LAYER}.{part}"] = torch.ones(1)
    with pytest.raises(ValueError, match=f"{LAYER}.{part}"):
        route(folder)


@pytest.mark.parametrize("form", ["pickle", "state_dict"])
def test_integer_codes_are_refused_however_transformers_gets_them(form, tmp_path):
    model = tiny()
    state = model.state_dict() | {WEIGHT: torch.ones(256, 128, dtype=torch.int8)}
    torch.save(state, tmp_path / "pytorch_model.bin")
    name, given = (tmp_path, None) if form == "pickle" else (None, state)
    with pytest.raises(ValueError, match=f"already quantized, as {WEIGHT} is torch.int8"):
        Llama.from_pretrained(
            name, config=model.config, state_dict=given, quantization_config=LinealConfig()
        )


@routes(by_config)
def test_a_key_mapping_gives_renamed_tensors_their_place(route, folder, originals):
    with editing_tensors(folder) as tensors:
        tensors[WEIGHT.replace("up_proj", "wide")] = tensors.pop(WEIGHT)
    options = {"key_mapping": {"wide": "up_proj"}, "quantization_config": LinealConfig()}
    assert_same_bits(logits(Llama.from_pretrained(folder, **options)), originals[1])


@routes(*FOR_PLAIN, *FOR_FP8)
@pytest.mark.parametrize(
    ("change", "lost"),
    [({"num_hidden_layers": 1}, r"layers\.1\."), ({"attention_bias": False}, r"k_proj\.bias")],
    ids=["layer", "bias"],
)
def test_a_config_that_leaves_out_stored_tensors_is_refused(route, folder, change, lost):
    with editing_json(folder) as config:
        config |= change | {"num_nextn_predict_layers": 1}
    with pytest.raises(ValueError, match=lost):
        route(folder)


@routes(by_config, by_quantize, *FOR_FP8)
def test_a_prediction_layer_and_other_known_extras_are_passed_over(route, folder, originals):
    extras = ["2.eh_proj.weight", "2.mlp.up_proj.weight", "0.self_attn.rotary_emb.inv_freq"]
    with editing_tensors(folder) as tensors:
        tensors |= {f"model.layers.{key}": torch.ones(4, 4) for key in extras}
        tensors |= {} if route is by_into else {"score.weight": torch.ones(2, 128)}
    assert_same_bits(logits(route(folder)), originals[1])


@routes(by_load, by_quantize, by_try)
@pytest.mark.parametrize(
    "change", [{"dtype": "bf16"}, {"num_attention_heads": 0}, {"hidden_act": "SILU"}], ids=str
)
def test_a_bad_setting_is_named_with_its_file(route, folder, change):
    with editing_json(folder) as config:
        config |= change
    with pytest.raises(ValueError, match=rf"config\.json: .*{json.dumps(change)[1:-1]}"):
        route(folder)


@routes(by_load, by_quantize)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_byte_order_mark_changes_nothing(route, folder, originals, encoding):
    with editing_json(folder, "generation_config.json") as settings:
        settings["max_new_tokens"] = 3
    for path in folder.glob("*.json"):
        path.write_text(BOM + path.read_text("utf-8"), encoding)
    model = route(folder)

    assert_same_bits(logits(model), originals[1])
    assert transformers.GenerationConfig.from_pretrained(saved(model, folder)).max_new_tokens == 3
    if route is by_quantize:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder.parent / "out")
        assert tokenizer.encode("é") == byte_tokenizer().encode("é")


def saved(model, folder):
    lineal.save(model, folder.parent / "saved")
    return folder.parent / "saved"


@routes(by_load, by_quantize)
@pytest.mark.parametrize("text", ['{"max_new_tokens": 3', '{"max_new_tokens": -3}'])
def test_bad_generation_settings_are_named(route, folder, text):
    (folder / "generation_config.json").write_text(text)
    with pytest.raises(ValueError, match=r"in.generation_config\.json"):
        route(folder)


@routes(*FOR_PLAIN)
def test_a_truncated_shard_is_named(route, folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=str(path)):
        route(folder)


@routes(*FOR_FP8)
def test_the_scales_of_a_kv_cache_outlive_loading_and_saving(route, folder):
    scheme = {"type": "float", "num_bits": 8, "strategy": "attn_head", "symmetric": True}
    scales = {f"model.layers.1.self_attn.{part}_scale": torch.rand(2, 1, 1) for part in "kv"}
    with editing_json(folder) as config, editing_tensors(folder) as tensors:
        config["quantization_config"]["kv_cache_scheme"] = scheme
        tensors |= scales
    model = route(folder)
    model.save_pretrained(folder.parent / "own")

    for again in (saved(model, folder), folder.parent / "own"):
        with editing_json(again) as config:
            assert config["quantization_config"]["kv_cache_scheme"] == scheme
        for key, scale in scales.items():
            assert_same_bits(tensors_in(again)[key], scale)
