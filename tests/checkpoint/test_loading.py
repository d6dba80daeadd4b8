"""What `lineal.load` does with bad folders, and what it holds afterwards."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from checkpoint_support import (
    LAYER,
    SCALE,
    WEIGHT,
    editing_json,
    editing_tensors,
    frozen,
    logits,
    plain_tensors,
    tensors_in,
    tiny,
)
from support import BF16, E4M3, assert_same_bits, held_bytes

import lineal

NORM = "model.norm.weight"
INDEX = "model.safetensors.index.json"
GROUP = "config_groups.group_0"


@pytest.fixture
def folder(tmp_path):
    lineal.save(frozen(tiny()), tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def sharded(tmp_path):
    lineal.save(frozen(tiny()), tmp_path / "sharded", max_shard_size=40_000)
    return tmp_path / "sharded"


def complaint(folder, **options):
    with pytest.raises(ValueError) as caught:
        lineal.load(folder, **options)
    return str(caught.value)


def test_shards_give_the_model_of_one_file(folder, sharded):
    assert len(list(sharded.glob("*.safetensors"))) > 3
    assert_same_bits(logits(lineal.load(sharded)), logits(lineal.load(folder)))


def test_the_model_holds_the_checkpoints_size_and_needs_no_file(folder):
    size = held_bytes(tensors_in(folder).values())
    model = lineal.load(folder)
    expected = logits(model)
    path = folder / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))

    assert held_bytes(plain_tensors(model)) < 1.01 * size
    assert model.lm_head.weight is model.model.embed_tokens.weight and not model.training
    assert_same_bits(logits(model), expected)


def test_a_model_loaded_in_inference_mode_still_trains(folder):
    with torch.inference_mode():
        model = lineal.load(folder)
    tokens = torch.arange(8)[None]
    model(tokens, labels=tokens).loss.backward()
    assert model.model.layers[0].input_layernorm.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("length", [0, 4, 100, -1])
def test_a_truncated_shard_is_named(sharded, length):
    path = sorted(sharded.glob("*.safetensors"))[1]
    path.write_bytes(path.read_bytes()[:length])
    assert f"cannot read {path}" in complaint(sharded)


def test_a_missing_shard_is_named(sharded):
    path = sorted(sharded.glob("*.safetensors"))[1]
    path.unlink()
    assert f"cannot read {path}" in complaint(sharded)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (SCALE, None, "is missing"),
        (SCALE, torch.ones(1, 256), "shape (1, 256)"),
        (SCALE, torch.ones(1), "shape (1,)"),
        (SCALE, torch.ones(256, 1, dtype=torch.uint8), "is U8"),
        (SCALE, torch.full((256, 1), torch.nan), "NaN"),
        (WEIGHT, None, "would be random"),
        (WEIGHT, torch.ones(256, 128, dtype=BF16), "is BF16"),
        (WEIGHT, torch.ones(256, 128).to(torch.float8_e5m2), "is F8_E5M2"),
        (WEIGHT, torch.ones(256, 64).to(E4M3), "shape (256, 64)"),
        (f"{LAYER}.weight_zero_point", torch.ones(256, 1), "not zero"),
        (NORM, None, "would be random"),
        (NORM, torch.ones(64), "shape (64,)"),
        (NORM, torch.ones(128, dtype=torch.int8), "is I8"),
        ("model.embed_tokens.weight", None, "would be random"),
        ("model.embed_tokens.weight", torch.ones(64, 128).to(E4M3), "no group"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_or_misshapen_tensor_is_named_with_its_folder(folder, key, value, message):
    with editing_tensors(folder) as tensors:
        tensors.pop(key, None)
        tensors.update({} if value is None else {key: value})
    text = complaint(folder)
    assert message in text and key in text and str(folder) in text


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("quant_method", "gptq", "unknown quant_method 'gptq'"),
        ("format", "pack-quantized", "unknown format 'pack-quantized'"),
        ("lineal.version", 4, "format version 4"),
        ("config_groups", None, "malformed"),
        ("ignore", ["re:("], "no regular expression"),
        ("ignore", ["lm_head", "re:.*up_proj"], "ignores it"),
        ("transform_config", {"config_groups": {}}, "rotations"),
        (f"{GROUP}.weights.type", "int", f"{GROUP}.weights is int8"),
        (f"{GROUP}.weights.num_bits", 4, f"{GROUP}.weights is float4"),
        (f"{GROUP}.weights.symmetric", False, "asymmetric"),
        (f"{GROUP}.weights.group_size", 64, "'group_size': 64"),
        (f"{GROUP}.input_activations.dynamic", False, "static"),
    ],
)
def test_an_unknown_scheme_or_version_is_named_with_its_file(folder, key, value, message):
    with editing_json(folder) as settings:
        *path, last = ["quantization_config", *key.split(".")]
        for part in path:
            settings = settings[part]
        settings[last] = value
    text = complaint(folder)
    assert message in text and "config.json" in text


@pytest.mark.parametrize("name", ["../model/model.safetensors", "ABSOLUTE", "weights.bin", 3])
def test_a_shard_is_a_safetensors_file_in_the_folder(folder, sharded, name):
    with editing_json(sharded, INDEX) as index:
        name = str(folder / "model.safetensors") if name == "ABSOLUTE" else name
        index["weight_map"][NORM] = name
    assert "must be a .safetensors file in the same folder" in complaint(sharded)


def test_a_pickle_is_not_read(folder):
    torch.save(tensors_in(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "reads no pickles" in complaint(folder)


def test_code_in_the_folder_runs_only_on_request(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.syspath_prepend(tmp_path / "hf")
    expected, mark = logits(lineal.load(folder)), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig): model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM): config_class = OwnConfig\n"
    )
    with editing_json(folder) as config:
        classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
        config.update(model_type="own", architectures=["OwnModel"], auto_map=classes)

    assert "trust_remote_code=True" in complaint(folder) and not mark.exists()
    assert_same_bits(logits(lineal.load(folder, trust_remote_code=True)), expected)
    assert mark.exists()


def test_a_hub_name_fetches_one_commit_and_no_pickle_or_code(sharded, tmp_path, monkeypatch):
    snapshot, revisions = tmp_path / "0123abc", []
    for name in ("pytorch_model.bin", "own.py", "spare.safetensors"):
        (sharded / name).touch()

    def download(name, revision, allow_patterns):
        revisions.append(revision)
        snapshot.mkdir(exist_ok=True)
        for path in (path for pattern in allow_patterns for path in sharded.glob(pattern)):
            shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model = lineal.load("someone/model", revision="v1")

    assert_same_bits(logits(model), logits(frozen(tiny())))
    assert revisions == ["v1", "0123abc"]
    left = {path.name for path in sharded.iterdir()} - {path.name for path in snapshot.iterdir()}
    assert left == {"pytorch_model.bin", "own.py", "spare.safetensors"}


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_hub_name_opens_offline_from_what_from_pretrained_has_cached(
    is_listed, sharded, tmp_path, monkeypatch
):
    cache, commit = tmp_path / "models--someone--model", "a" * 40
    snapshot = shutil.copytree(sharded, cache / "snapshots" / commit)
    for part in ("refs", "trees"):
        (cache / part).mkdir()
    (cache / "refs/main").write_text(commit)
    if is_listed:
        names = ["LICENSE", *(path.name for path in snapshot.iterdir())]
        tree = {"format_version": 1, "files": {n: {"size": 1, "blob_id": commit} for n in names}}
        (cache / f"trees/{commit}.json").write_text(json.dumps(tree))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same_bits(logits(lineal.load("someone/model")), logits(frozen(tiny())))

    shard = min(snapshot.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises((OSError, ValueError), match=f"{shard.name}|check the name, the connection"):
        lineal.load("someone/model")


def test_what_is_no_fp8_checkpoint_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("nobody/no-model", tmp_path / "absent"):
        with pytest.raises(OSError, match="is no folder"):
            lineal.load(name)
    assert "not a folder with a config.json" in complaint(tmp_path)
    tiny().save_pretrained(tmp_path)
    assert "lineal quantize" in complaint(tmp_path)
    assert "cannot use the device 'cuda:99'" in complaint(tmp_path, device="cuda:99")
    (tmp_path / "config.json").write_text("{")
    assert "config.json is not JSON" in complaint(tmp_path)
