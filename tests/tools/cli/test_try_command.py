import json
import math
import sys

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_model import POSITIONS, VOCABULARY, save_tiny_model

from lineal.core.formats import FORMATS
from lineal.tools.cli.main import main
from lineal.tools.cli.try_command import DEFAULT_MODEL

WEIGHT = "model.layers.1.mlp.up_proj.weight"
QUICK = ("--tokens", 64, "--speed-tokens", 64)


@pytest.fixture
def folder(tmp_path):
    return save_tiny_model(tmp_path / "model")


@pytest.fixture
def output_of(capsys):
    def run(*arguments):
        assert main(["try", "--traceback", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def error_of(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["try", "--device", "cpu", *map(str, arguments)]) == 1
        out, error = capsys.readouterr()
        assert out == ""
        assert len(error.splitlines()) == 1
        return error

    return run


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")


def test_every_format_is_a_recipe(folder, output_of):
    report = json.loads(output_of(folder, *QUICK, "--device=cpu", "--json", "--recipe", *FORMATS))
    assert (report["version"], report["tokens"]) == (2, 64)
    trials = {trial["recipe"]: trial for trial in report["recipes"]}
    assert list(trials) == list(FORMATS)
    unquantized = trials.pop("none")
    assert unquantized["kl_divergence"] == 0
    assert {key: unquantized[key] for key in report["original"]} == report["original"]
    assert len({trial["kl_divergence"] for trial in trials.values()}) == len(trials)
    for trial in trials.values():
        assert 0 < trial["kl_divergence"] < 0.05
        shares = [row["share"] for row in trial["diagnosis"]]
        assert len(shares) == 14 and sum(shares) == pytest.approx(1) and min(shares) > 0
        assert list(trial["left_alone"]) == ["lm_head"]


def test_weight_memory_counts_frozen_bytes_scales_and_tied_weights_once(tmp_path, output_of):
    folder = save_tiny_model(tmp_path, tie_word_embeddings=True)
    report = json.loads(output_of(folder, *QUICK, "--device=cpu", "--json"))
    linears, rows = 2 * (4 * 64 * 64 + 3 * 64 * 96), 2 * (5 * 64 + 2 * 96)
    others = VOCABULARY * 64 + 5 * 64
    assert report["original"]["weight_bytes"] == 2 * (linears + others)
    assert report["recipes"][0]["weight_bytes"] == linears + 4 * rows + 2 * others


def test_the_report_names_the_layer_that_quantization_ruins_and_skip_spares_it(folder, output_of):
    def add_outlier(weights):
        # The column meets only zeros, yet sets the scale of every row.
        weights["model.layers.1.post_attention_layernorm.weight"][0] = 0
        weights[WEIGHT][:, 0] = 1e5

    edit_weights(folder, add_outlier)
    worst = output_of(folder, *QUICK, "--device=cpu").split("lose most accuracy")[1]
    name = WEIGHT.removesuffix(".weight")
    assert worst.splitlines()[3].split()[0] == name

    report = json.loads(output_of(folder, *QUICK, "--device=cpu", "--json", "--skip", name))
    assert report["skip"] == [name]
    assert [trial["recipe"] for trial in report["recipes"]] == ["fp8", "int8"]
    for trial in report["recipes"]:
        assert "skip" in trial["left_alone"][name] and trial["kl_divergence"] < 0.05


def test_the_cpu_report_claims_no_speed(folder, output_of):
    text = output_of(folder, *QUICK, "--device=cpu")
    assert "14 of 14 layers are too small to gain speed at 64 tokens\nThis is an estimate" in text
    assert "too small to gain speed at 64 tokens\n  estimated for an H100: a gain in" in text
    assert "measured here" not in text and "reference (cpu)" in text
    assert "tokens/s" not in text


@pytest.mark.gpu
def test_a_gpu_is_the_default_and_is_timed_on_its_kernels(folder, output_of):
    report = json.loads(output_of(folder, *QUICK, "--json", "--recipe", "fp8"))
    (trial,) = report["recipes"]
    assert (report["device"], report["dtype"]) == (torch.cuda.get_device_name(), "bfloat16")
    assert 0 < trial["kl_divergence"] < 0.05
    assert trial["speed"].keys() == {"prefill", "decode", "training"}
    assert "reference" not in json.dumps(trial["kernels"])


def test_a_short_text_is_used_whole(folder, tmp_path, output_of):
    (tmp_path / "text").write_text("0123456789" * 3)
    report = json.loads(output_of(folder, "--device=cpu", "--json", "--text", tmp_path / "text"))
    assert report["tokens"] == 31


def test_the_default_model_keeps_its_accuracy_in_fp8_and_more_of_it_in_int8(output_of):
    url = huggingface_hub.hf_hub_url(DEFAULT_MODEL, "config.json")
    try:
        huggingface_hub.get_session().head(url, timeout=5)
    except Exception as error:  # Its class depends on the hub client's HTTP library.
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    report = json.loads(output_of("--json", "--tokens", 256))
    assert report["original"]["perplexity"] < 30
    fp8, int8 = (trial["kl_divergence"] for trial in report["recipes"])
    assert 0.001 < fp8 <= 0.03 and 0 < int8 < fp8 / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "fp8", "fp4"], "unknown recipe 'fp4'; use one of 'fp8'"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--skip", "*.absent"], "matches no"),
        (["--tokens", 0], "--tokens is 0"),
        (["--speed-tokens", -1], "--speed-tokens is -1"),
        (["--sequence-length", 1], "--sequence-length is 1"),
        (["--sequence-length", POSITIONS + 1], f"at most {POSITIONS}"),
    ],
)
def test_a_bad_option_is_named(folder, error_of, options, message):
    assert message in error_of(folder, *options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"brief", "too short"),
        (b"\x89PNG\r\n", "not Unicode text"),
    ],
)
def test_an_unusable_text_is_refused(folder, tmp_path, error_of, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert message in error_of(folder, "--text", tmp_path / "text")


def test_a_missing_model_is_named(tmp_path, error_of, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("nobody/no-model", tmp_path / "absent"):
        assert f"{name} is no folder" in error_of(name)
    assert "not a folder with a config.json" in error_of(tmp_path)


def test_offline_a_cached_model_is_tried_and_a_half_fetched_one_named(
    tmp_path, output_of, error_of, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    cached, commit = tmp_path / "models--someone--model", "a" * 40
    folder = save_tiny_model(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    assert "perplexity" in output_of("someone/model", "--device=cpu", "--tokens=16")

    (folder / "model.safetensors").unlink()
    assert "check the name, the connection" in error_of("someone/model")


def test_missing_extras_are_named(error_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'needs transformers; install lineal with its "try" extra' in error_of()


@pytest.mark.parametrize("kind", ["bert", "bart", "t5", "vit"])
def test_a_model_that_is_not_causal_is_refused(tmp_path, error_of, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    assert "not a causal language model" in error_of(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "already quantized"),
        ({"vocab_size": 100}, "but the model has 100"),
        ({"intermediate_size": 128}, "but the model needs (64, 128)"),
        ({"hidden_size": "wide"}, "cannot load the configuration"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "own code"),
    ],
)
def test_an_unfit_configuration_is_refused(folder, error_of, changes, message):
    edit_config(folder, **changes)
    assert message in error_of(folder)


def test_missing_weights_are_never_made_up(folder, error_of):
    edit_weights(folder, lambda weights: weights.pop(WEIGHT))
    assert f"lack {WEIGHT}, which would be random" in error_of(folder)


def test_a_model_that_gives_nan_by_itself_is_refused(folder, error_of):
    edit_weights(folder, lambda weights: weights[WEIGHT].fill_(math.nan))
    assert "before any conversion" in error_of(folder, *QUICK)


def test_pickled_weights_are_not_read(folder, error_of):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "model.safetensors" in error_of(folder)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_missing_tokenizer_is_named(tmp_path, error_of, kind):
    for path in list(save_tiny_model(tmp_path, kind).glob("tokenizer*")):
        path.unlink()
    assert "tokenizer" in error_of(tmp_path).replace(str(tmp_path), "")
