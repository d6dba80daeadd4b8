"""4-bit weights on several ranks, whose shares may cut their blocks."""

import copy

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from fp4_support import BLOCKS, error
from fusion_support import Mlp
from support import assert_same_bits, assert_same_results, training_step
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from weights_support import build, inputs, plain

import lineal

PLAN = {"gate": "column", "up": "column", "down": "row"}


def line(me):
    return init_device_mesh("cpu", (me.size,), mesh_dim_names=("tp",))


def mlp(hidden=128, seed=0):
    """The ranks' shares differ in size, and so would their divisors."""
    torch.manual_seed(seed)
    model = Mlp(bias=True, width=100, hidden=hidden)
    model.down.weight.data[:, hidden // 2 :] /= 4
    model.up.weight.data[hidden // 2 :] /= 4
    return model


def frozen(model, format):
    return lineal.freeze(lineal.convert(model, format))


def assert_same_weights(got, expected):
    for ours, theirs in zip(got.parameters(), expected.parameters(), strict=True):
        assert torch.equal(ours.full_tensor() if hasattr(ours, "placements") else ours, theirs)


def cuts(me, folder):
    x = torch.randn(2, 8, 100, generator=torch.Generator().manual_seed(0))
    for format in BLOCKS:
        whole = frozen(mlp(), format)
        before = lineal.parallelize(frozen(mlp(), format), line(me), PLAN)
        after = frozen(lineal.parallelize(mlp(), line(me), PLAN, sequence_parallel=True), format)
        for name, model in (("before", before), ("after", after)):
            assert_same_weights(model, whole)
            results = training_step(model, x, []), training_step(whole, x, [])
            assert all(error(*pair) < 0.08 for pair in zip(*results, strict=True))
            lineal.save(model, folder / format / name)
            assert_same_weights(lineal.load(folder / format / name, into=mlp(seed=1)), whole)

        trainer = lineal.parallelize(mlp(), line(me), PLAN)
        dcp.save(trainer.state_dict(), checkpoint_id=folder / format / "dcp")
        server = frozen(mlp(seed=1), format)
        dcp.load(state := server.state_dict(), checkpoint_id=folder / format / "dcp")
        server.load_state_dict(state)
        assert_same_weights(server, whole)
        with pytest.raises(ValueError, match=r"100 of its 200 .* packed .* lineal\.unfreeze"):
            lineal.parallelize(frozen(mlp(200), format), line(me), PLAN)


@ranks.sharing(2)
def test_freezing_before_or_after_sharding_gives_the_same_values(tmp_path):
    ranks.run(cuts, 2, tmp_path)


def gathers(me, folder):
    from transformers.pytorch_utils import Conv1D

    for format in BLOCKS:
        turned = frozen(nn.Sequential(Conv1D(40, 32 * me.size)), format)
        cases = [(kind, build(kind, format), inputs()) for kind in ("dense", "experts")]
        for kind, model, x in (*cases, (None, turned, torch.randn(8, 32 * me.size))):
            sharded = fully_shard(copy.deepcopy(model), mesh=line(me))
            assert torch.equal(sharded[0].weight.full_tensor(), model[0].weight)
            for _ in range(2):
                assert_same_results(training_step(sharded, x, []), training_step(model, x, []))
            if kind is not None:
                lineal.save(sharded, folder / format / kind)
                loaded = lineal.load(folder / format / kind, into=plain(kind, 1))
                assert_same_bits(loaded(x), model(x))
        with pytest.raises(ValueError, match="packed together; use a mesh of another size"):
            fully_shard(build("conv1d", format), mesh=line(me))


@ranks.at_sizes(2, 3)
def test_fsdp_keeps_every_bit_of_a_frozen_model(size, tmp_path):
    ranks.run(gathers, size, tmp_path)
