import copy
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from parallel.blocks import (
    EXACT,
    PLAN,
    QUANTIZED,
    Stack,
    assert_agree,
    held_bytes,
    line,
    step,
    tokens,
    twins,
    values,
    whole,
    zero_blocks,
)
from parallel.routes import counting, taking
from support import BF16, assert_all

import lineal
from lineal import ops
from lineal.nn import sparse_weight
from lineal.parallel import all_gather_linear, linear_reduce_scatter


def masked_step(dense, x):
    """What a sparse model should give: no gradient in the blocks that are zero."""
    results = step(dense, x)
    return results | {
        name: results[name] * (p != 0) for name, p in dense.named_parameters() if p.dim() == 2
    }


def together(me, recipe, sequence_parallel):
    side = 32 if recipe == "mxfp8" else 16
    (dense, model), x = twins(zero_blocks(Stack(hidden=384), side)), tokens()
    if me.rank:
        zero_blocks(model, side)  # The pattern, like the values, is the first rank's.
    lineal.convert(lineal.sparse.sparsify(model, side), recipe)
    with taking("signalled", me) as transport:
        options = {"sequence_parallel": sequence_parallel, "transport": transport}
        lineal.parallelize(model, line(me), PLAN, **options)
        with counting(ops, "weight_gradient") as weight_gradients:
            got = step(model, x)
        assert_agree(got, masked_step(dense, x), EXACT if recipe == "none" else QUANTIZED)
        assert sum(call.args[3] is not None for call in weight_gradients.call_args_list) == 6
        assert all("blocks of" in row.blocks for row in lineal.explain(model)[:6])

    torch.optim.AdamW(model.parameters()).step()
    for ours, theirs in zip(model.blocks.parameters(), dense.blocks.parameters(), strict=True):
        assert ours.dim() == 1 or torch.equal(whole(ours) == 0, theirs == 0)


@ranks.at_sizes(2, 3)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("recipe", ["none", "fp8", "mxfp8"])
def test_fp8_block_sparsity_and_tensor_parallelism_together(size, recipe, sequence_parallel):
    ranks.run(together, size, recipe, sequence_parallel)


def sharded(model, me):
    return lineal.parallelize(model, line(me), PLAN)


def optimized(me):
    x = tokens()
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        dense, model = twins(zero_blocks(Stack()))
        sharded(lineal.sparse.sparsify(model, 16), me)
        masks = [p != 0 if p.dim() == 2 else 1 for p in dense.parameters()]
        ours, theirs = (
            torch.optim.AdamW(m.parameters(), eps=1e-4, **options) for m in (model, dense)
        )
        for _ in range(2):
            for each in (model, dense):
                each.zero_grad()
                each(x).square().mean().backward()
            for parameter, mask in zip(dense.parameters(), masks, strict=True):
                parameter.grad *= mask
            expected = torch.nn.utils.clip_grad_norm_(dense.parameters(), 0.1)
            theirs.step()
            with mock.patch.object(sparse_weight, "to_matrix", side_effect=AssertionError):
                foreach = options.get("foreach")
                norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)
                ours.step()
            torch.testing.assert_close(whole(norm), expected)
            assert_agree(values(model), values(dense), EXACT)
        weight = model.blocks[0].up.weight
        share = 4 * int(weight.to_local().count_nonzero())
        for tensor in (weight, weight.grad, ours.state[weight]["exp_avg"]):
            assert held_bytes(tensor) < share + 1024 < 0.7 * 4 * 96 * 64


@ranks.at_sizes(2)
def test_a_rank_holds_clips_and_optimizes_only_its_kept_blocks(size):
    ranks.run(optimized, size)


def any_order(me):
    recipe = lineal.Recipe("fp8", weight_only=True)
    dense, x = lineal.convert(zero_blocks(Stack()), recipe), tokens()
    steps = {"z": lambda m: lineal.sparse.sparsify(m, 16), "p": lambda m: sharded(m, me)}
    steps["f"] = lineal.freeze
    alone = lineal.freeze(twins(dense)[1])
    for order in ("zfp", "fzp", "fpz", "pzf", "pfz"):
        model = twins(dense)[1]
        for letter in order:
            steps[letter](model)
        assert all(row.frozen and row.blocks for row in lineal.explain(model)[:6]), order
        kept = dense.blocks[0].up.weight.chunk(2)[me.rank].count_nonzero()
        assert held_bytes(model.blocks[0].up.weight) < kept + 1536 < 96 * 64
        assert_agree(step(model, x), step(alone, x), QUANTIZED)
        if order.index("f") < order.index("p"):
            assert_agree({"y": model(x)}, {"y": alone(x)}, EXACT)

    dense, model = twins(zero_blocks(Stack()))
    lineal.sparse.sparsify(sharded(model, me), 16)
    assert_agree(step(model, x), masked_step(dense, x), EXACT)


@ranks.at_sizes(2)
def test_sparsify_freeze_and_parallelize_work_in_any_order(size):
    ranks.run(any_order, size)


def transposed(me):
    from transformers.pytorch_utils import Conv1D

    dense, x = torch.nn.Sequential(Conv1D(96, 64), Conv1D(64, 96)), tokens()
    dense[0].weight.data[:16, 16:64] = dense[1].weight.data[32:, :16] = 0
    model = lineal.sparse.sparsify(twins(dense)[1], 16)
    lineal.parallelize(model, line(me), {"0": "column", "1": "row"})
    assert_agree(values(model), values(dense), 0)
    assert_agree(step(model, x), masked_step(dense, x), EXACT)
    model.load_state_dict(dense.state_dict())
    assert_agree({"y": lineal.freeze(lineal.convert(model))(x)}, {"y": dense(x)}, QUANTIZED)


@ranks.at_sizes(2)
def test_a_sparse_conv1d_is_sharded_in_its_own_layout(size):
    pytest.importorskip("transformers")
    ranks.run(transposed, size)


def reloaded(me, folder):
    (dense, model), x = twins(zero_blocks(Stack())), tokens()
    sharded(lineal.sparse.sparsify(model, 16), me)
    expected = masked_step(dense, x)
    other = sharded(lineal.sparse.sparsify(zero_blocks(Stack()), 16), me)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    with pytest.raises(dcp.CheckpointException, match="outside the kept blocks"):
        dcp.load(other.state_dict(), checkpoint_id=folder)

    for fresh in (sharded(Stack(), me), other):
        fresh.load_state_dict(model.state_dict())
        assert_agree(step(fresh, x), expected, EXACT)
    whole_state = lineal.sparse.sparsify(copy.deepcopy(dense), 16).state_dict()
    for start in (zero_blocks(Stack()), Stack()):
        fresh = sharded(lineal.sparse.sparsify(start, 16), me)
        fresh.load_state_dict(whole_state)
        assert_agree(step(fresh, x), expected, EXACT)
    early, late = sharded(lineal.sparse.sparsify(Stack(), 16), me), sharded(Stack(), me)
    for fresh in (early, lineal.sparse.sparsify(late, 16)):
        state = fresh.state_dict()
        dcp.load(state, checkpoint_id=folder)
        fresh.load_state_dict(state)
        assert_agree(step(fresh, x), expected, EXACT)
        assert held_bytes(fresh.blocks[0].up.weight) == held_bytes(model.blocks[0].up.weight)

    frozen = sharded(lineal.freeze(lineal.convert(lineal.sparse.sparsify(dense, 16))), me)
    dcp.save(frozen.state_dict(), checkpoint_id=folder / "frozen")
    fresh = lineal.freeze(lineal.convert(lineal.sparse.sparsify(Stack(), 16)))
    for each in (sharded(fresh, me), lineal.freeze(lineal.convert(model))):
        state = each.state_dict()
        dcp.load(state, checkpoint_id=folder / "frozen")
        each.load_state_dict(state)
        assert_agree(values(each), values(frozen), 0)


@ranks.at_sizes(2)
def test_a_sharded_sparse_state_brings_its_pattern_to_a_fresh_model(size, tmp_path):
    ranks.run(reloaded, size, tmp_path)


def packed_weights(me):
    """Rank 0 keeps the upper left block alone, and rank 1 none at all."""
    dense = torch.zeros(128, 128, dtype=BF16)
    dense[:64, :64] = 1 - me.rank
    for recipe in ("none", "fp8", "fp8-block", "mxfp8"):
        weight = lineal.sparse.pack(dense).requires_grad_()
        x = torch.ones(16, 128, dtype=BF16, requires_grad=True)
        y, full = all_gather_linear(x, [weight, torch.ones_like(dense)], recipe=recipe)
        z = linear_reduce_scatter(x, weight, recipe=recipe)
        (y.sum() + z.sum()).backward()

        assert_all(full, 128)
        assert_all(y[:, :64], 64 * (1 - me.rank))
        assert_all(z[:, :64], 64)
        assert_all(x.grad[:, :64], 64 + 64 * (1 - me.rank))
        assert not (y[:, 64:].any() or z[:, 64:].any() or x.grad[:, 64:].any())
        assert_all(weight.grad.to_dense()[:64, :64], (32 + 16) * (1 - me.rank))


@ranks.at_sizes(2)
def test_the_exchanges_take_packed_weights_that_differ_between_ranks(size):
    ranks.run(packed_weights, size)


def refusals(me):
    def sparse(side):
        return lineal.sparse.sparsify(zero_blocks(Stack(), side), side)

    with pytest.raises(ValueError, match="96 of its 192 features, which cuts its blocks of 64"):
        lineal.parallelize(sparse(64), line(me), PLAN)
    with pytest.raises(ValueError, match="cannot be packed: each rank would get 96"):
        lineal.sparse.sparsify(sharded(zero_blocks(Stack(), 64), me), 64)
    model = sharded(sparse(16), me)
    with pytest.raises(ValueError, match="would cut the groups of 32"):
        lineal.convert(model, "mxfp8")
    state = values(model)
    model.load_state_dict(state)
    state["blocks.0.up.weight"][0, 0] = 1  # Only the first rank's part has this.
    with pytest.raises(RuntimeError, match="not zero in the blocks that this sparse layer lacks"):
        model.load_state_dict(state)


@ranks.at_sizes(2)
def test_cut_blocks_and_values_in_absent_blocks_are_refused(size):
    ranks.run(refusals, size)
