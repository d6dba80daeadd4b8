import pytest
import ranks
import torch
from parallel.blocks import (
    EXACT,
    PLAN,
    QUANTIZED,
    Stack,
    assert_agree,
    line,
    step,
    tokens,
    twins,
    whole,
    zero_blocks,
)
from parallel.routes import counting, taking
from support import BF16, assert_all

import lineal
from lineal import sparse_ops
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
        with counting(sparse_ops, "sampled_matmul_nt") as weight_gradients:
            got = step(model, x)
        assert_agree(got, masked_step(dense, x), EXACT if recipe == "none" else QUANTIZED)
        assert weight_gradients.call_count == 6
        assert all("blocks of" in row.blocks for row in lineal.explain(model)[:6])

    torch.optim.AdamW(model.parameters()).step()
    for ours, theirs in zip(model.blocks.parameters(), dense.blocks.parameters(), strict=True):
        assert ours.dim() == 1 or torch.equal(whole(ours) == 0, theirs == 0)


@ranks.at_sizes(2, 3)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("recipe", ["none", "fp8", "mxfp8"])
def test_fp8_block_sparsity_and_tensor_parallelism_together(size, recipe, sequence_parallel):
    ranks.run(together, size, recipe, sequence_parallel)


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
    model, other = (lineal.parallelize(sparse(16), line(me), PLAN) for _ in range(2))
    with pytest.raises(ValueError, match="would cut the groups of 32"):
        lineal.convert(model, "mxfp8")
    model.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="not zero in the blocks that this sparse layer lacks"):
        model.load_state_dict(other.state_dict())


@ranks.at_sizes(2)
def test_cut_blocks_and_a_checkpoint_of_another_pattern_are_refused(size):
    ranks.run(refusals, size)
