"""Frozen, calibrated and compiled models over several ranks."""

import copy
from functools import partial

import pytest
import ranks
import torch
from parallel.blocks import (
    EXACT,
    PLAN,
    QUANTIZED,
    Stack,
    assert_agree,
    grid,
    held_bytes,
    line,
    step,
    tokens,
    twins,
    values,
    zero_blocks,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import lineal
from lineal.nn import freezing
from lineal.nn.weight import InputRule

both_ways = pytest.mark.parametrize("sequence_parallel", [False, True])


def frozen(model, recipe="fp8"):
    return lineal.freeze(lineal.convert(model, recipe))


def frozen_first(me, sequence_parallel):
    weight_only = lineal.Recipe("fp8-tensor", weight_only=True)
    for recipe in (weight_only, "fp8", "fp8-tensor", "fp8-block", "mxfp8"):
        (alone, model), x = twins(frozen(Stack(hidden=256), recipe)), tokens()
        other = frozen(Stack(hidden=256), recipe)
        if me.rank:
            model.load_state_dict(other.state_dict())
        plan = {"*.0.gate": "column", "*.0.up": "column", "*.0.down": "row"}
        plan = PLAN if sequence_parallel else plan  # The second block is then replicated.
        lineal.parallelize(model, line(me), plan, sequence_parallel=sequence_parallel)

        assert [row.frozen for row in lineal.explain(model)] == [True] * 6 + [False]
        assert_agree(values(model), values(alone), 0)
        for layer in (model.blocks[0].up, model.blocks[0].down):
            assert held_bytes(layer.weight) <= 0.52 * 256 * 64 + 4 * 64
        got = step(model, x)
        assert_agree(got, step(alone, x), EXACT if recipe is weight_only else QUANTIZED)
        assert_agree(step(copy.deepcopy(model), x), got, 0)
        model.load_state_dict(other.state_dict())
        assert_agree(values(model), values(other), 0)


@ranks.at_sizes(2)
@both_ways
def test_a_frozen_model_shards_with_the_first_ranks_codes(size, sequence_parallel):
    ranks.run(frozen_first, size, sequence_parallel)


def sharded_first(me, sequence_parallel):
    for is_sparse in (False, True):
        model, x = Stack(), tokens()
        model = lineal.sparse.sparsify(zero_blocks(model), 16) if is_sparse else model
        lineal.convert(model, include="head")
        lineal.parallelize(model, line(me), PLAN, sequence_parallel=sequence_parallel)
        y = model(x)
        assert all(row.frozen for row in lineal.explain(lineal.freeze(model)))
        assert torch.equal(model(x), y)
        stored = values(model)
        assert not any(row.frozen for row in lineal.explain(lineal.unfreeze(model)))
        assert_agree(values(model), stored, 0)
        assert step(model, x)["blocks.0.down.weight"].any()


@ranks.at_sizes(2)
@both_ways
def test_a_sharded_model_freezes_with_the_same_bits_and_unfreezes(size, sequence_parallel):
    ranks.run(sharded_first, size, sequence_parallel)


def calibrated(me, sequence_parallel):
    """A stored scale rounds a share as it rounds the whole, and this one clips."""
    alone, model = twins(frozen(Stack(), "fp8-tensor"))
    for each, scale in ((alone, 0.002), (model, 0.002 + me.rank)):
        for layer in each.blocks.modules():
            if isinstance(layer, nn.Linear):
                freezing.calibrate(layer, InputRule("tensor", True), torch.tensor([scale]))
    lineal.parallelize(model, line(me), PLAN, sequence_parallel=sequence_parallel)
    x = tokens()
    got, expected = step(model, x), step(alone, x)
    assert_agree({"y": got["y"]}, {"y": expected["y"]}, 100 * EXACT)
    assert_agree(got, expected, QUANTIZED)


@ranks.at_sizes(2)
@both_ways
def test_calibrated_layers_keep_the_first_ranks_input_scales(size, sequence_parallel):
    ranks.run(calibrated, size, sequence_parallel)


def cut_scales(me):
    model = frozen(Stack(hidden=384), "fp8-block")
    before = list(model.parameters())
    with pytest.raises(ValueError, match=r"192 of its 384 .* for each 128; .*lineal\.unfreeze"):
        lineal.parallelize(model, line(me), PLAN)
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), before, strict=True))
    x = tokens()
    expected = {"y": model(x)}
    lineal.freeze(lineal.parallelize(lineal.unfreeze(model), line(me), PLAN))
    assert_agree({"y": model(x)}, expected, QUANTIZED)


@ranks.at_sizes(2)
def test_a_cut_through_a_block_of_scales_is_an_error_whose_cure_works(size):
    ranks.run(cut_scales, size)


def generating(me):
    from tiny_model import tiny_model

    text, options = torch.randint(256, (2, 8)), {"max_new_tokens": 3, "pad_token_id": 256}
    recipe = lineal.Recipe("fp8", weight_only=True)
    conv1d = {"*.mlp.c_fc": "column", "*.mlp.c_proj": "row"}
    for model, plan in ((tiny_model(num_attention_heads=4), None), (tiny_model("gpt2"), conv1d)):
        alone, model = twins(frozen(model.eval(), recipe))
        lineal.parallelize(model, line(me), plan)
        with torch.inference_mode():
            assert_agree({"y": model(text).logits}, {"y": alone(text).logits}, 10 * EXACT)
        assert torch.equal(model.generate(text, **options), alone.generate(text, **options))


@ranks.at_sizes(2)
def test_a_frozen_sharded_model_generates_what_one_rank_does(size):
    pytest.importorskip("transformers")
    ranks.run(generating, size)


def under_fsdp(me):
    mesh = grid()
    for is_sparse in (False, True):
        model, x = Stack(), tokens()
        model = lineal.sparse.sparsify(zero_blocks(model), 16) if is_sparse else model
        alone, model = (lineal.parallelize(m, mesh["tp"], PLAN) for m in twins(frozen(model)))
        fully_shard(model, mesh=mesh["dp"])
        assert [row.frozen for row in lineal.explain(model)] == [True] * 6 + [False]
        assert held_bytes(model.blocks[0].up.weight) < 0.3 * 192 * 64
        assert_agree(step(model, x), step(alone, x), EXACT)


@ranks.at_sizes(4)
def test_a_frozen_sharded_model_stays_frozen_under_fsdp2(size):
    ranks.run(under_fsdp, size)


def torchs_styles(me):
    (alone, model), x = twins(frozen(Stack())), tokens()
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model.blocks[0], line(me), plan)
    assert_agree(values(model), values(alone), 0)
    assert_agree(step(model, x), step(alone, x), QUANTIZED)


@ranks.at_sizes(2)
def test_torchs_own_styles_shard_a_frozen_layers_values(size):
    ranks.run(torchs_styles, size)


def whole_graph(me, kind):
    model, x = Stack(), tokens()
    model = lineal.sparse.sparsify(zero_blocks(model), 16) if "sparse" in kind else model
    model = frozen(model) if "frozen" in kind else lineal.convert(model)
    model = lineal.fuse(model) if "fused" in kind else model
    plan = PLAN | {"head": "column-gather"}
    eager, model = (lineal.parallelize(m, line(me), plan) for m in twins(model))
    expected = step(eager, x)
    graphs = []

    def kept(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    model.compile(backend=aot_autograd(fw_compiler=kept), fullgraph=True)
    for _ in range(2):
        assert_agree(step(model, x), expected, EXACT)
    # One for each block in each direction, and one behind the head.
    assert [code.count("functional.all_reduce") for code in graphs] == [2, 3]
    torch.compiler.reset()


@ranks.at_sizes(2)
@pytest.mark.parametrize("kind", ["trainable", "frozen fused", "sparse", "frozen sparse"])
def test_without_sequence_parallelism_a_model_compiles_as_one_graph(size, kind):
    ranks.run(whole_graph, size, kind)


def recomputing_graph(me):
    (eager, model), x = (lineal.parallelize(m, line(me), PLAN) for m in twins(Stack())), tokens()
    model.call = partial(checkpoint, use_reentrant=False)
    model.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert_agree(step(model, x), step(eager, x), EXACT)
    torch.compiler.reset()


@ranks.at_sizes(2)
def test_one_graph_takes_checkpointed_blocks_with_torchs_setting_for_hooks(size):
    ranks.run(recomputing_graph, size)


def overlapped_graph(me):
    model = lineal.parallelize(Stack(), line(me), PLAN, sequence_parallel=True)
    with pytest.raises(Exception, match="overlapped exchanges use streams"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(tokens())
    torch.compiler.reset()


@ranks.at_sizes(2)
def test_one_graph_with_sequence_parallelism_is_an_error_with_the_reason(size):
    ranks.run(overlapped_graph, size)
