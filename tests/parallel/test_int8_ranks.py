"""The format "int8" on several ranks, whose shares may cut its rotation."""

import copy

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from fusion_support import Mlp
from int8_support import build, error, unconverted
from support import assert_same_bits, assert_same_results, training_step, varied
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from weights_support import inputs

import lineal
from lineal import collectives

PLAN = {"gate": "column", "up": "column", "down": "row"}


def line(me):
    return init_device_mesh("cpu", (me.size,), mesh_dim_names=("tp",))


def mlp(hidden, seed=0):
    torch.manual_seed(seed)
    return Mlp(bias=True, width=100, hidden=hidden)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def trains(me, overlaps):
    """Shares of 128 are whole blocks, and shares of 100 are not."""
    for hidden in (256, 200):
        for frozen in (False, True):
            exact, model = mlp(hidden).double(), lineal.convert(mlp(hidden), "int8")
            x = torch.randn(2, 20, 100)
            lineal.fuse(lineal.parallelize(model, line(me), PLAN, sequence_parallel=overlaps))
            model = lineal.freeze(model) if frozen else model
            got = training_step(model, x, [model.gate.weight, model.down.weight])
            expected = training_step(exact, x.double(), [exact.gate.weight, exact.down.weight])
            assert len(got) == (2 if frozen else 4)
            for ours, theirs in zip(got, expected, strict=False):
                assert error(whole(ours), theirs) < 0.03


@ranks.sharing(2)
@pytest.mark.parametrize("overlaps", [False, True], ids=["tensor", "sequence"])
def test_each_rank_rotates_its_own_share(overlaps):
    ranks.run(trains, 2, overlaps)


def cuts_codes(me):
    for hidden in (256, 255):
        model = lineal.freeze(lineal.convert(mlp(hidden), "int8"))
        sharded, x = lineal.parallelize(copy.deepcopy(model), line(me), PLAN), torch.randn(8, 100)
        for ours, theirs in zip(sharded.parameters(), model.parameters(), strict=True):
            assert torch.equal(whole(ours), theirs)
        assert error(sharded(x), model(x)) < 0.02
    model = lineal.freeze(lineal.convert(mlp(200), "int8"))
    with pytest.raises(ValueError, match=r"100 of its 200 .* 128 rotated .* lineal\.unfreeze"):
        lineal.parallelize(model, line(me), PLAN)
    lineal.freeze(lineal.parallelize(lineal.unfreeze(model), line(me), PLAN))
    assert error(model(x), mlp(200)(x)) < 0.03


@ranks.sharing(2)
def test_frozen_codes_are_cut_between_rotations_and_refused_inside_one():
    ranks.run(cuts_codes, 2)


def gathers(me):
    from transformers.pytorch_utils import Conv1D

    models = [(build(kind), inputs()) for kind in ("dense", "sparse", "experts")]
    width = 100 if me.size == 1 else 128 * me.size
    turned = lineal.freeze(lineal.convert(nn.Sequential(Conv1D(40, width)), "int8"))
    models.append((turned, torch.randn(8, width)))
    for model, x in models:
        sharded = fully_shard(copy.deepcopy(model), mesh=line(me))
        assert torch.equal(sharded[0].weight.full_tensor(), model[0].weight)
        for _ in range(2):
            assert_same_results(training_step(sharded, x, []), training_step(model, x, []))
    if me.size > 1:
        with pytest.raises(ValueError, match="rotated together; use a mesh of another size"):
            fully_shard(build("conv1d"), mesh=line(me))
        model = build("conv1d")
        fully_shard(model, mesh=line(me), ignored_params={model[0].weight, model[2].weight})
        assert_same_bits(model(inputs()), build("conv1d")(inputs()))


@ranks.at_sizes(1, 2, 3)
def test_fsdp_keeps_every_bit_of_a_frozen_model(size):
    ranks.run(gathers, size)


def saves(me, folder):
    x = torch.randn(8, 100, generator=torch.Generator().manual_seed(0))
    for hidden in (256, 200):
        plain, here = mlp(hidden), folder / str(hidden)
        expected = lineal.freeze(lineal.convert(mlp(hidden), "int8"))
        trainer = lineal.parallelize(lineal.convert(mlp(hidden), "int8"), line(me), PLAN)
        lineal.save(trainer, here / "trainable")
        assert_same_bits(lineal.load(here / "trainable", into=mlp(hidden, 1))(x), expected(x))

        dcp.save(trainer.state_dict(), checkpoint_id=here / "dcp")
        server = lineal.freeze(lineal.convert(mlp(hidden, 1), "int8"))
        dcp.load(state := server.state_dict(), checkpoint_id=here / "dcp")
        server.load_state_dict(state)
        assert_same_bits(server(x), expected(x))

        lineal.freeze(trainer).load_state_dict(expected.state_dict())
        assert error(trainer(x), plain(x)) < 0.03
        lineal.save(trainer, here / "frozen")
        loaded = lineal.load(here / "frozen", into=mlp(hidden, 1))
        assert torch.equal(loaded.up.weight, expected.up.weight)
        assert error(loaded.down.weight, plain.down.weight) < 0.015
    for kind in ("dense", "sparse", "experts"):
        lineal.save(fully_shard(build(kind), mesh=line(me)), folder / kind)
        loaded = lineal.load(folder / kind, into=unconverted(kind, 1))
        assert_same_bits(loaded(inputs()), build(kind)(inputs()))


@ranks.sharing(2)
def test_shards_are_saved_and_loaded_wherever_they_are_cut(tmp_path):
    ranks.run(saves, 2, tmp_path)


def exchanges(me):
    torch.manual_seed(0)
    x = varied(4 * me.size, 100, device="cpu")
    own = lineal.quantize(x.chunk(me.size)[me.rank], "int8")
    gathered = collectives.wait(collectives.all_gather(own))
    assert_same_bits(gathered.dequantize(), lineal.quantize(x, "int8").dequantize())
    with pytest.raises(ValueError, match="gather before quantizing"):
        collectives.all_gather(own, dim=1)


@ranks.sharing(2)
def test_quantized_rows_travel_with_their_padding():
    ranks.run(exchanges, 2)
