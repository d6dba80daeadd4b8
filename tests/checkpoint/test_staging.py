"""What replacing a checkpoint keeps, also if it fails."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from checkpoint_support import files_in, frozen, logits, tiny
from support import assert_same_bits, mlp
from tiny_model import byte_tokenizer

import lineal
from lineal.checkpoint import staging


@pytest.fixture(scope="module")
def old():
    return frozen(tiny())


@pytest.fixture(scope="module")
def new():
    return frozen(tiny(), "mxfp8")


@pytest.fixture
def folder(old, tmp_path):
    lineal.save(old, tmp_path / "model", max_shard_size=100_000, tokenizer=byte_tokenizer())
    return tmp_path / "model"


@pytest.fixture(params=["local", "networked"])
def file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    if request.param == "networked":
        monkeypatch.setattr(os, "link", unsupported)
        monkeypatch.setattr(os, "fsync", unsupported)
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)


def contents(folder):
    return {path.relative_to(folder): data for path, data in files_in(folder).items()}


@pytest.mark.usefixtures("file_system")
def test_only_force_replaces_a_model_and_then_nothing_but_the_model(folder, new):
    mine = ("optimizer.pt", "trainer_state.json", "README.md", ".gitattributes", "my.model")
    for name in (*mine, "hf_quant_config.json", "pytorch_model.bin"):
        (folder / name).write_text(name)
    (folder / "link").symlink_to("nowhere")
    before = contents(folder)
    with pytest.raises(FileExistsError, match="force"):
        lineal.save(new, folder)
    assert contents(folder) == before

    lineal.save(new, folder, force=True)
    after, kept = contents(folder), {*mine, "tokenizer.json", "tokenizer_config.json"}
    written = {"config.json", "generation_config.json", "model.safetensors"}
    assert set(map(str, after)) == kept | written and (folder / "link").is_symlink()
    assert all(after[Path(name)] == before[Path(name)] for name in kept)
    assert list(folder.parent.iterdir()) == [folder]
    assert_same_bits(logits(lineal.load(folder)), logits(new))


def test_force_keeps_the_config_that_a_user_put_beside_a_plain_module(tmp_path):
    lineal.save(lineal.Linear(4, 4), tmp_path)
    (tmp_path / "config.json").write_text("mine")
    lineal.save(lineal.Linear(4, 4), tmp_path, force=True)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_an_old_tokenizer_does_not_mix_with_a_new_one(folder, new):
    (folder / "chat_template.jinja").write_text("old")
    lineal.save(new, folder, tokenizer=byte_tokenizer(), force=True)
    assert not (folder / "chat_template.jinja").exists()


@pytest.mark.parametrize("name", ["ema.safetensors", "checkpoint-500/optimizer.pt"])
def test_force_refuses_a_folder_with_further_models(folder, new, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).touch()
    before = contents(folder)
    with pytest.raises(FileExistsError, match=f"such as {Path(name).parts[0]}"):
        lineal.save(new, folder, force=True)
    assert contents(folder) == before


def test_force_does_not_touch_what_is_no_checkpoint(new, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    for destination in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(FileExistsError):
            lineal.save(new, destination, force=True)
    assert files_in(tmp_path) == {tmp_path / "config.json": b"mine"}


@pytest.mark.usefixtures("file_system")
def test_a_kill_at_any_step_leaves_the_old_or_the_new_checkpoint(
    folder, old, new, tmp_path_factory, monkeypatch
):
    (folder / "optimizer.pt").write_text("mine")
    disks, rename = [], os.rename

    def then_copy_the_disk(step):
        def run(*arguments):
            result = step(*arguments)
            disks.append(shutil.copytree(folder.parent, tmp_path_factory.mktemp("disk") / "root"))
            return result

        return run

    with monkeypatch.context() as patches:
        patches.setattr(Path, "rename", then_copy_the_disk(rename))
        patches.setattr(staging, "_exchange", then_copy_the_disk(staging._exchange))
        lineal.save(new, folder, force=True)

    assert disks
    for left in (disk / "model" for disk in disks):
        got = logits(lineal.load(left))
        assert torch.equal(got, logits(old)) or torch.equal(got, logits(new))
        lineal.save(new, left, force=True)
        assert (left / "optimizer.pt").read_text() == "mine"


def test_every_file_is_on_the_disk_before_the_old_ones_go(folder, new, monkeypatch):
    synced, shard = set(), next(folder.glob("*.safetensors"))
    monkeypatch.setattr(os, "fsync", lambda file: shard.exists() and synced.add(os.fstat(file)[1]))
    lineal.save(new, folder, force=True, tokenizer=byte_tokenizer())
    assert {path.stat().st_ino for path in (folder, *folder.iterdir())} <= synced


@pytest.mark.parametrize("moment", ["writing", "renaming"])
def test_an_interrupted_save_leaves_the_destination_as_it_was(moment, folder, new, monkeypatch):
    before, tokenizer, rename = files_in(folder.parent), byte_tokenizer(), Path.rename

    def interrupt(path, *arguments):
        if Path(path).name == "new":
            raise KeyboardInterrupt
        return rename(path, *arguments)

    owner = (tokenizer, "save_pretrained") if moment == "writing" else (Path, "rename")
    monkeypatch.setattr(*owner, interrupt)
    monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    with pytest.raises(KeyboardInterrupt):
        lineal.save(new, folder, tokenizer=tokenizer, force=True)
    assert files_in(folder.parent) == before and list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("large", ["transformers", "module", "tokenizer"])
def test_a_full_disk_is_an_oserror_and_changes_nothing(large, folder, new):
    resource = pytest.importorskip("resource")
    models = {"transformers": new, "module": frozen(mlp("cpu")), "tokenizer": lineal.Linear(4, 4)}
    before, limits = files_in(folder.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write {folder}.*disk full"):
            lineal.save(models[large], folder, tokenizer=byte_tokenizer(), force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in(folder.parent) == before


def test_whoever_may_read_the_config_may_read_the_weights(folder):
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
