"""`lineal.save` of sharded models, and sharding after `load(into=)`."""

import copy
from unittest import mock

import pytest
import ranks
import torch
from checkpoint_support import logits, tensors_in, tiny
from experts_support import stacks
from support import BF16, assert_same_bits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.pytorch_utils import Conv1D

import lineal

FORMATS = ("fp8", "fp8-tensor", "fp8-block", "mxfp8")
MESHES = {}
"""A new mesh makes new process groups, so a test's cases share one."""


def build(sparse=False, turned=False, seed=0, width=384):
    """Shards cut the blocks of "fp8-block", and a rank keeps none of some rows."""
    torch.manual_seed(seed)
    kind = (lambda k, n: Conv1D(n, k)) if turned else nn.Linear
    model = nn.Sequential(kind(128, width), nn.ReLU(), kind(width, 128), nn.LayerNorm(128))
    if sparse:
        up, down = (model[i].weight.data.T if turned else model[i].weight.data for i in (0, 2))
        up[:64], down[:64, : width // 2], down[64:, -64:] = 0, 0, 0
        lineal.sparse.sparsify(model, 64)
    return model


def shard(model, how, size):
    shape = {"fsdp": (size, 1), "tp": (1, size), "both": (size // 2, 2)}[how]
    mesh = MESHES.get(shape) or init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    MESHES[shape] = mesh
    if how != "fsdp":
        lineal.parallelize(model, mesh["tp"], {"0": "column", "2": "row"})
    return model if how == "tp" else fully_shard(model, mesh=mesh["dp"])


def assert_same_folders(got, expected):
    ours, theirs = tensors_in(got), tensors_in(expected)
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert_same_bits(ours[key], tensor)
    for path in expected.glob("*.json"):
        assert (got / path.name).read_text() == path.read_text()


def saves_as_unsharded(me, how, freezes, folder):
    MESHES.clear()
    cases = [(format, sparse, False) for format in FORMATS for sparse in (False, True)]
    # parallelize cuts no frozen block of scales.
    width = 256 if freezes and how != "fsdp" else 384
    cases = cases[::3] if how == "both" else cases
    for case in [*cases, ("fp8", False, True), ("mxfp8", True, True), ("none", True, False)]:
        model, here = lineal.convert(build(*case[1:], width=width), case[0]), folder / str(case)
        if me.rank == 0:  # The others wait for it in the next save.
            lineal.save(model, here / "whole", dtype=BF16)
        model = shard(lineal.freeze(model) if freezes else model, how, me.size)
        model(torch.ones(2, 128))  # FSDP2 leaves the root's weights gathered.
        lineal.save(model, here / "sharded", dtype=BF16)
        assert_same_folders(here / "sharded", here / "whole")


@pytest.mark.parametrize("freezes", [False, True], ids=["trainable", "frozen"])
@pytest.mark.parametrize(
    ("how", "size"),
    [pytest.param(h, n, marks=ranks.sharing(n)) for h, n in (("fsdp", 2), ("tp", 2), ("both", 4))],
)
def test_a_sharded_module_gives_the_bytes_of_the_whole_one(how, size, freezes, tmp_path):
    ranks.run(saves_as_unsharded, size, how, freezes, tmp_path)


def loads_then_shards(me, folder):
    MESHES.clear()
    model = lineal.convert(build(sparse=True), "mxfp8")
    lineal.save(model, folder / str(me.rank))
    x = torch.randn(4, 128)
    for how in ("fsdp", "tp"):
        loaded = lineal.load(folder / str(me.rank), into=build().to("meta"))
        torch.testing.assert_close(shard(loaded, how, me.size)(x), model(x), rtol=0, atol=1e-4)

    # Frozen after sharding, the halves of a row have scales of their own.
    plain = build()
    model = lineal.freeze(shard(lineal.convert(copy.deepcopy(plain)), "tp", me.size))
    lineal.save(model, folder / "late")
    loaded = lineal.load(folder / "late", into=build(seed=1))
    assert torch.equal(loaded[0].weight, model[0].weight.full_tensor())
    assert (loaded[2].weight - plain[2].weight).norm() < 0.05 * plain[2].weight.norm()


@ranks.sharing(2)
def test_a_loaded_module_can_be_sharded_and_a_sharded_one_frozen_and_saved(tmp_path):
    ranks.run(loads_then_shards, 2, tmp_path)


def saves_a_transformers_model(me, folder):
    model = lineal.convert(tiny())
    expected = logits(model)
    if me.rank == 0:
        lineal.save(model, folder / "whole")
    mesh = init_device_mesh("cpu", (me.size,))
    for name in ("fsdp", "tp"):
        sharded = copy.deepcopy(model)
        if name == "fsdp":
            fully_shard(sharded.model.layers[0], mesh=mesh)
            fully_shard(sharded, mesh=mesh)
        else:
            lineal.parallelize(sharded, mesh)
        lineal.save(sharded, folder / name)
        assert_same_folders(folder / name, folder / "whole")
    assert_same_bits(logits(lineal.load(folder / "fsdp")), expected)


@ranks.sharing(2)
def test_a_sharded_transformers_model_gives_the_folder_of_the_whole_one(tmp_path):
    ranks.run(saves_a_transformers_model, 2, tmp_path)


def saves_experts(me, folder):
    mesh = init_device_mesh("cpu", (me.size,))
    cases = [("qwen3_moe", "fp8-block", 128, 3), ("gpt_oss", "mxfp8", 40, 4)]
    for kind, recipe, inner, count in [*cases, ("mixtral", "fp8", 40, 1)]:
        counts = dict.fromkeys(("num_experts", "num_local_experts"), count)
        for freezes in (False, True):
            experts = lineal.convert(stacks(kind, width=128, inner=inner, **counts), recipe)
            here = folder / f"{kind}-{freezes}"
            if me.rank == 0:
                lineal.save(experts, here / "whole")
            fully_shard(lineal.freeze(experts) if freezes else experts, mesh=mesh)
            lineal.save(experts, here / "sharded")
            assert_same_folders(here / "sharded", here / "whole")


@ranks.sharing(2)
def test_sharded_experts_give_the_bytes_of_the_whole_ones(tmp_path):
    ranks.run(saves_experts, 2, tmp_path)


def fails_together(me, folder):
    MESHES.clear()
    model = shard(lineal.convert(build()), "fsdp", me.size)
    lineal.save(model, folder / "first")
    with pytest.raises(FileExistsError, match="force"):
        lineal.save(model, folder / "first")
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        lineal.save(model, folder / "second", dtype=torch.int8 if me.rank else None)
    full = mock.patch("safetensors.torch.save_file", side_effect=OSError("disk full"))
    with full, pytest.raises(OSError, match="disk full"):
        lineal.save(model, folder / "second")
    if me.rank:
        model[0].weight.data.to_local()[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"0\.weight holds NaN"):
        lineal.save(model, folder / "second")
    assert [path.name for path in folder.iterdir()] == ["first"]


@ranks.sharing(2)
def test_every_rank_raises_what_one_of_them_meets(tmp_path):
    ranks.run(fails_together, 2, tmp_path)
