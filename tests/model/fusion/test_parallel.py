"""Fused models on several ranks."""

import pytest
import ranks
import torch
from fusion_support import Block, assert_near, count_calls, inputs, twins
from parallel.blocks import gradients, line
from torch.distributed.fsdp import fully_shard

import lineal

PLAN = {"*.q": "column", "*.k": "column", "*.v": "column", "*.o": "row"}
PLAN |= {"*.gate": "column", "*.up": "column", "*.down": "row"}


def assert_train_alike(fused, plain, device):
    """Returns which fused quantizers ran."""
    x, results = inputs(device, 32, torch.float32).requires_grad_(), []
    with pytest.MonkeyPatch.context() as patch:
        counts = count_calls(patch)
        for model in (fused, plain):
            y = model(x)
            y.square().sum().backward()
            results.append([y, *gradients(model).values()])
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs, 0.01)
    return counts


def parallelized(me, fuses_first, sequence_parallel):
    torch.manual_seed(0)
    fused, plain = twins(Block(), me.device, dtype=torch.float32)
    if not fuses_first:
        fused = lineal.convert(Block())
        fused.load_state_dict(plain.state_dict())
    for model in (fused, plain):
        lineal.parallelize(model, line(me), PLAN, sequence_parallel=sequence_parallel)
    if not fuses_first:
        lineal.fuse(fused)
    counts = assert_train_alike(fused, plain, me.device)
    assert (counts["gated"], counts["gradients"]) == (1, 1)
    assert counts.get("norm", 0) + counts.get("norm with copy", 0) == 2


@ranks.at_sizes(2)
@pytest.mark.parametrize("fuses_first", [False, True])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_tensor_parallel_block_stays_fused(size, fuses_first, sequence_parallel):
    ranks.run(parallelized, size, fuses_first, sequence_parallel)


def fully_sharded(me):
    torch.manual_seed(0)
    models = [fully_shard(m, mesh=line(me)) for m in twins(Block(), me.device, dtype=torch.float32)]
    counts = assert_train_alike(*models, me.device)
    assert counts == {"norm with copy": 2, "gated": 1, "gradients": 1}


@ranks.at_sizes(2)
def test_a_fully_sharded_block_stays_fused(size):
    ranks.run(fully_sharded, size)
