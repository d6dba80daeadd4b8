import pytest
import torch
import transformers
from checkpoint_support import (
    FAMILIES,
    WEIGHT,
    editing_tensors,
    files_in,
    frozen,
    frozen_names,
    logits,
    tensors_in,
    tiny,
)
from support import assert_same_bits, every_format
from tiny_model import byte_tokenizer

import lineal
from lineal.tools import streaming
from lineal.tools.cli.main import main


@pytest.fixture
def source(tmp_path):
    tiny().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def quantize(*arguments):
    return main(["quantize", *map(str, arguments)])


@every_format
@pytest.mark.filterwarnings("ignore:.*cannot use this folder")
def test_streamed_shards_hold_the_bytes_that_save_writes(format, tmp_path, out, monkeypatch):
    monkeypatch.setattr(streaming, "_STRIP_ELEMENTS", 5000)
    model = tiny(intermediate_size=300)
    model.save_pretrained(tmp_path / "source", max_shard_size=100_000)
    assert quantize(tmp_path / "source", out, "--recipe", format) == 0
    lineal.save(frozen(model, format), tmp_path / "saved")

    streamed, saved = tensors_in(out), tensors_in(tmp_path / "saved")
    assert len(list(out.glob("*.safetensors"))) > 2 and streamed.keys() == saved.keys()
    for key, tensor in saved.items():
        assert_same_bits(streamed[key], tensor)
    assert_same_bits(logits(lineal.load(out)), logits(model))


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_loads_as_its_frozen_model(kind, tmp_path, out, capsys):
    model = tiny(kind)
    model.save_pretrained(tmp_path / "source")
    assert quantize(tmp_path / "source", out) == 0
    assert_same_bits(logits(lineal.load(out)), logits(frozen(model)))
    printed = capsys.readouterr()
    assert ("router" in printed.out) == (kind == "mixtral")
    assert ("only lineal.load opens" in printed.err) == (kind == "gpt2")


def test_options_apply_and_the_tokenizer_comes_along(source, out, capsys):
    byte_tokenizer().save_pretrained(source)
    (source / "pytorch_model.bin").touch()
    assert quantize(source, out, "--skip", "*.self_attn", "--skip=*.up_proj", "--weight-only") == 0

    model = lineal.load(out)
    assert [name.rpartition(".")[2] for name in frozen_names(model)] == ["gate_proj", "down_proj"]
    assert model.model.layers[0].mlp.down_proj.recipe == lineal.Recipe(weight_only=True)
    assert "2 of 8 layers" in capsys.readouterr().out
    assert len(transformers.AutoTokenizer.from_pretrained(out)) == len(byte_tokenizer())
    assert not (out / "pytorch_model.bin").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "int4"], "unknown recipe 'int4'"),
        (["--skip", "mlp"], "matches no linear layer"),
        (["--skip", "*"], "no linear layer is left"),
        (["--include", "lm_head"], "lm_head shares its weight"),
    ],
)
@pytest.mark.filterwarnings("ignore:convert changed no layer")
def test_a_bad_option_is_named(source, out, capsys, options, message):
    assert quantize(source, out, *options) == 1
    assert message in capsys.readouterr().err and not out.exists()


@pytest.mark.parametrize(
    "value",
    [None, torch.ones(128, 256), torch.full((256, 128), torch.nan), torch.ones(256, 128).char()],
    ids=["missing", "misshapen", "nan", "int8"],
)
def test_a_bad_weight_is_named_and_the_old_checkpoint_stays(source, out, tmp_path, capsys, value):
    assert quantize(source, out) == 0
    with editing_tensors(source) as tensors:
        del tensors[WEIGHT]
        tensors.update({} if value is None else {WEIGHT: value})
    before = files_in(tmp_path)
    assert quantize(source, out, "--force") == 1
    assert WEIGHT in capsys.readouterr().err and files_in(tmp_path) == before


def test_nothing_is_overwritten_without_force_and_the_source_never(source, out, tmp_path, capsys):
    assert quantize(source, out) == 0
    before = files_in(tmp_path)
    for arguments, message in (
        ([source, out], "--force"),
        ([source, source, "--force"], "the source itself"),
        ([source, tmp_path, "--force"], "other things than one checkpoint"),
        ([out, tmp_path / "twice"], "already quantized"),
    ):
        assert quantize(*arguments) == 1
        assert message in capsys.readouterr().err
    assert files_in(tmp_path) == before
    assert quantize(source, out, "--force", "--recipe", "mxfp8") == 0
    assert lineal.explain(lineal.load(out))[0].recipe.format == "mxfp8"


def test_an_interrupt_leaves_nothing_behind(source, out, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(streaming, "write_settings", interrupt)
    assert quantize(source, out) == 130
    assert list(tmp_path.iterdir()) == [source]
