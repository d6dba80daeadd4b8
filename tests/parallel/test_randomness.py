"""Dropout in a sharded model draws as in one process, whatever the ranks' seeds."""

import copy
from functools import partial
from unittest import mock

import pytest
import ranks
import torch
import torch.nn.functional as F
from parallel.blocks import PLAN, Block, Stack, assert_agree, line, step, tokens, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

import lineal
from lineal.parallel import randomness

both_ways = pytest.mark.parametrize("sequence_parallel", [False, True])


class DropPath(nn.Module):
    def forward(self, x):
        self.kept = F.dropout(x.new_ones(len(x), 1, 1), 0.5, self.training)
        return x * self.kept


class Dropping(Block):
    def __init__(self):
        super().__init__()
        self.after, self.path = nn.Dropout(), DropPath()

    def forward(self, x):
        normed = self.norm(x)
        hidden = F.dropout(self.gate(normed) * self.up(normed), 0.5, self.training)
        y = self.after(self.down(hidden))
        self.masks = hidden == 0, y == 0
        return x + self.path(y)


def dropping(me, sequence_parallel):
    model = Stack()
    model.blocks = nn.ModuleList([Dropping(), Dropping()])
    model.head = nn.Sequential(nn.Dropout(), model.head)
    model.to(me.device)
    return lineal.parallelize(model, line(me), PLAN, sequence_parallel=sequence_parallel)


def replicas(model):
    return [p.to_local().detach() for p in model.parameters() if p.placements[0].is_replicate()]


def own_seeds(me, how):
    model, x = dropping(me, how == "sequence-parallel"), tokens()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    backends = {"cuda": "nccl"} if how == "without a backend for the host" else {"cpu": "gloo"}
    with mock.patch.object(randomness, "backends_of", lambda _: backends):
        for count in range(3):
            torch.manual_seed(10 * count + me.rank)
            model(x).square().mean().backward()
            optimizer.step()
    return replicas(model)


@ranks.at_sizes(2)
@pytest.mark.parametrize("how", ["eager", "sequence-parallel", "without a backend for the host"])
def test_replicas_stay_equal_with_a_seed_for_each_rank(size, how):
    first, second = ranks.run(own_seeds, size, how)
    assert first and all(map(torch.equal, first, second))


def masks(me, sequence_parallel, compiled=False):
    model, x, found = dropping(me, sequence_parallel), tokens(16).to(me.device), []
    function = torch.compile(lambda x: model(x), backend="eager", disable=not compiled)
    torch.manual_seed(me.rank * compiled)
    for _ in range(2):
        function(x)
        found += [(*block.masks, block.path.kept) for block in model.blocks]
    torch.compiler.reset()
    return found


def are_independent(first, second):
    return 0.45 < (first == second).float().mean() < 0.55


def assert_masks_follow_the_shares(sequence_parallel, first, second):
    for ours, theirs in zip(first, second, strict=True):
        assert are_independent(ours[0], theirs[0])
        assert (are_independent if sequence_parallel else torch.equal)(ours[1], theirs[1])
        assert torch.equal(ours[2], theirs[2])
    assert all(are_independent(first[0][0], later[0]) for later in first[1:])


@ranks.at_sizes(2)
@both_ways
def test_with_one_seed_shares_have_their_own_masks_and_whole_tensors_one(size, sequence_parallel):
    assert_masks_follow_the_shares(sequence_parallel, *ranks.run(masks, size, sequence_parallel))


@ranks.at_sizes(2)
def test_the_compiler_gives_such_masks_too(size):
    assert_masks_follow_the_shares(False, *ranks.run(masks, size, False, True))


def one_graph(me):
    x = tokens()

    def compiled(model):
        torch.compiler.reset()
        return torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(x)

    with pytest.raises(Exception, match="compile without fullgraph=True, or set that dropout"):
        compiled(model := dropping(me, False))
    with (
        mock.patch.object(randomness, "is_capturing", lambda _: True),
        pytest.raises(RuntimeError, match="in place of your own CUDA graph"),
    ):
        model(x)
    torch.manual_seed(me.rank)
    model = nn.Sequential(Block(), nn.Dropout())
    return compiled(lineal.parallelize(model, line(me), PLAN)).detach()


@ranks.at_sizes(2)
def test_one_graph_takes_dropout_of_whole_tensors_and_refuses_that_of_shares(size):
    assert torch.equal(*ranks.run(one_graph, size))


@ranks.on_one_gpu
@both_ways
def test_a_gpus_generator_gives_such_masks_too(sequence_parallel):
    found = ranks.run(masks, 2, sequence_parallel, device="cuda")
    assert_masks_follow_the_shares(sequence_parallel, *found)


def over_nccl(me):
    model, x = dropping(me, False), tokens().to(me.device)
    return model(x).isfinite().all().item(), len(randomness._HOST_GROUPS)


@pytest.mark.gpu
def test_a_group_with_only_nccl_gets_one_for_the_host():
    with ranks.Pool(1, "cuda", backend="nccl") as pool:
        assert pool.run(over_nccl) == [(True, 1)]


def recomputed(me, sequence_parallel):
    model, x, results = dropping(me, sequence_parallel), tokens(8), []
    for model.call in (None, *(partial(checkpoint, use_reentrant=way) for way in (False, True))):
        torch.manual_seed(me.rank)
        results.append(step(model, x))
        assert_agree(results[-1], results[0], 0)


@ranks.at_sizes(2)
@both_ways
def test_a_seed_and_a_checkpoint_give_the_same_masks_again(size, sequence_parallel):
    ranks.run(recomputed, size, sequence_parallel)


def sampled(me):
    from tiny_model import tiny_model

    plain, model = twins(tiny_model())
    lineal.parallelize(model, line(me))
    text, options = torch.randint(256, (2, 5)), {"max_new_tokens": 6, "do_sample": True}
    torch.manual_seed(0)
    expected = plain.generate(text, **options)
    for each in (model, copy.deepcopy(model)):
        torch.manual_seed(me.rank)
        assert torch.equal(each.generate(text, **options), expected)
    with pytest.raises(ValueError, match="need the same batch"):
        model.generate(text + me.rank, max_new_tokens=1)


@ranks.at_sizes(2)
def test_every_rank_samples_the_first_ranks_tokens(size):
    pytest.importorskip("transformers")
    ranks.run(sampled, size)


def adapter_masks(me):
    import peft

    model, x = lineal.parallelize(Stack(), line(me), PLAN, sequence_parallel=True), tokens(8)
    model(x)
    config = peft.LoraConfig(r=4, target_modules=["up", "down"], lora_dropout=0.5)
    model, found, dropout = peft.get_peft_model(model, config), [], torch.native_dropout
    with mock.patch.object(
        torch, "native_dropout", lambda *a: found.append(dropout(*a)) or found[-1]
    ):
        model(x)
    return [mask for _, mask in found]


@ranks.at_sizes(2)
def test_an_adapter_has_its_own_masks_on_each_rank(size):
    pytest.importorskip("peft")
    first, second = ranks.run(adapter_masks, size)
    assert len(first) == 4 and all(map(are_independent, first, second))
