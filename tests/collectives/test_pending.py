"""A result waits by itself, acts as a tensor, and ends in an error if a peer never answers."""

import copy
import gc
import os
import pickle
import weakref
from datetime import timedelta

import pytest
import ranks
import torch
import torch.distributed as dist
from support import assert_same_bits
from torch._C._distributed_c10d import _get_work_registry_size
from torch.distributed._functional_collectives import all_reduce as torch_all_reduce
from torch.utils.checkpoint import checkpoint

import lineal
from lineal.collectives import all_gather, all_reduce, broadcast, reduce_scatter, wait


def average(me):
    """A pending result, and the values that it will have."""
    values = torch.arange(6.0, device=me.device).view(2, 3)
    return all_reduce(values + (2 * me.rank + 1 - me.size) * 12, "avg"), values


def stay_pending(me):
    y, values = average(me)
    assert (y.shape, y.dtype, y.device, y.stride()) == ((2, 3), values.dtype, me.device, (3, 1))
    views = [y.T, y[1], y.view(-1), y.detach(), y.unsqueeze(0), *y.split(2, 1)]
    assert not any(view.completed for view in (y, *views))
    assert torch.equal(views[0] + 1, values.T + 1)
    assert all(view.completed for view in (y, *views))
    assert torch.equal(views[-1], values[:, 2:])


@ranks.every_size
def test_a_result_and_its_views_are_pending_until_first_use(size):
    ranks.run(stay_pending, size)


def use_in_every_way(me):
    for use in (
        lambda y: y.tolist(),
        lambda y: y[1, 1].item(),
        lambda y: f"{y[1, 1]:.1f}",
        lambda y: y.cpu().numpy().tolist(),
        lambda y: torch.from_dlpack(y).tolist(),
        lambda y: copy.deepcopy(y).tolist(),
        lambda y: pickle.loads(pickle.dumps(y)).tolist(),
        lambda y: torch.cat([y, y]).tolist(),
        lambda y: torch.add(torch.ones_like(y), other=y).tolist(),
        lambda y: torch.nn.Parameter(y).tolist(),
        lambda y: (y[0].mul_(2), y.tolist())[1],
        lambda y: (torch.neg(y.clone(), out=y), y.tolist())[1],
        lambda y: y.view(torch.int32).tolist(),
        lambda y: all_gather(y).tolist(),
        lambda y: wait(y).data_ptr() == y.data_ptr() != 0,
    ):
        y, values = average(me)
        assert use(y) == use(values)
    with pytest.raises(TypeError, match=r"apply it to wait\(x\)"):
        average(me)[0].unsqueeze_(0)


@ranks.at_sizes(2)
def test_every_use_of_a_result_sees_its_values(size):
    ranks.run(use_in_every_way, size)


def wait_with_gradient(me):
    for waited in (wait, lambda y: y.wait(), lambda y: wait([y])[0], lambda y: wait(y[:])):
        x = torch.ones(3, device=me.device, requires_grad=True)
        y = waited(all_reduce(x))
        assert type(y) is torch.Tensor
        y.mul_(2).sum().backward()
        assert x.grad.tolist() == [2 * me.size] * 3
    assert wait(x) is x
    theirs = wait(torch_all_reduce(x.detach().cpu(), "sum", dist.group.WORLD))
    assert (type(theirs), theirs.tolist()) == (torch.Tensor, [me.size] * 3)


@ranks.every_size
def test_wait_gives_a_plain_tensor_that_keeps_its_gradient(size):
    ranks.run(wait_with_gradient, size)


def overwrite_what_backward_needs(me):
    for needs_gradient in (False, True):
        y = all_reduce(torch.ones(3, requires_grad=needs_gradient))
        loss = (y * torch.ones(3, requires_grad=True)).sum()
        wait(y).zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@ranks.at_sizes(2)
def test_autograd_notices_a_write_through_the_waited_tensor(size):
    ranks.run(overwrite_what_backward_needs, size)


def cross_modes(me):
    y, values = average(me)
    with torch.inference_mode():
        assert torch.equal(y, values)
        made_there, _ = average(me)
    assert not wait(y).is_inference()
    assert torch.equal(made_there.T * 2, values.T * 2)
    assert wait(made_there).is_inference()

    x = torch.ones(3, device=me.device, requires_grad=True)
    y = all_reduce(x)
    with torch.no_grad():
        assert not wait(y).requires_grad
    y.sum().backward()
    assert x.grad.tolist() == [me.size] * 3


@ranks.at_sizes(2)
def test_the_mode_of_the_first_use_does_not_change_a_result(size):
    ranks.run(cross_modes, size)


def recompute(me):
    def block(x):
        return reduce_scatter(all_gather(x).sin(), "avg").cos()

    x = torch.randn(me.size, 2, 3)[me.rank].requires_grad_()
    (expected,) = torch.autograd.grad(block(x).sum(), x)
    for reentrant in (False, True):
        x.grad = None
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
        assert_same_bits(x.grad, expected)


@ranks.at_sizes(3)
def test_activation_checkpointing_gives_the_same_gradient(size):
    ranks.run(recompute, size)


def feed_a_layer(me):
    xs = torch.randn(me.size, 8, 128).to(me.device, torch.bfloat16)
    weight = torch.randn(128, 128).to(me.device, torch.bfloat16)
    for use in (
        lambda x: lineal.quantize(x).dequantize(),
        lambda x: lineal.linear(x, weight),
        lambda x: lineal.matmul_nt(x, weight),
    ):
        assert_same_bits(use(all_gather(xs[me.rank])), use(xs.flatten(0, 1)))


@ranks.at_sizes(2)
def test_lineals_own_functions_take_a_pending_result(size):
    ranks.run(feed_a_layer, size)


def enter_a_compiled_function(me):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def compiled(y):
        return wait(y) * all_reduce(y, "avg")

    for _ in range(2):
        y, values = average(me)
        assert torch.equal(compiled(y), values.square())
    x = torch.ones(3, requires_grad=True)
    compiled(all_reduce(x)).sum().backward()
    assert x.grad.tolist() == [2 * me.size**2] * 3


@ranks.at_sizes(2)
def test_a_compiled_function_takes_a_pending_result(size):
    ranks.run(enter_a_compiled_function, size)


def never_use(me):
    gc.collect()
    before = _get_work_registry_size()
    inputs = [torch.ones(me.size, device=me.device, requires_grad=i % 2 == 1) for i in range(20)]
    calls = [all_reduce, all_gather, reduce_scatter, broadcast, lambda x: all_gather([x, x])[0][1:]]
    results = [call(x) for call, x in zip(calls * 4, inputs, strict=True)]
    assert _get_work_registry_size() == before + 20
    references = [weakref.ref(x) for x in inputs + results]
    del inputs, results
    assert _get_work_registry_size() == before
    assert all(reference() is None for reference in references)


@ranks.every_size
def test_results_that_are_never_used_leak_nothing(size):
    ranks.run(never_use, size)


@ranks.on_one_gpu
@pytest.mark.parametrize(
    "check", [stay_pending, use_in_every_way, wait_with_gradient, feed_a_layer, never_use]
)
def test_results_on_the_gpu_act_alike(check):
    ranks.run(check, 2, device="cuda")


def expect_an_error(y):
    with pytest.raises(RuntimeError):
        y.sum()
    with pytest.raises(RuntimeError, match="failed earlier"):
        y.sum()
    return "refused"


def lose_a_rank(me):
    if me.rank == 1:
        os._exit(3)
    return expect_an_error(all_reduce(torch.ones(4)))


@pytest.mark.parametrize("size", ranks.SIZES)
def test_a_rank_that_dies_is_an_error_on_the_others(size):
    with ranks.Pool(size) as pool:
        pool.run(shorten_the_time_limit)
        outcomes = pool.outcomes(lose_a_rank, limit=60)
    assert "exit code 3" in str(outcomes.pop(1))
    assert outcomes == ["refused"] * (size - 1)


def shorten_the_time_limit(me):
    """Only once all have started, which can take long on a busy machine."""
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))


def miss_a_call(me):
    return "absent" if me.rank == 1 else expect_an_error(all_gather(torch.ones(4)))


def test_a_rank_that_never_calls_is_an_error_within_the_time_limit():
    with ranks.Pool(2) as pool:
        pool.run(shorten_the_time_limit)
        assert pool.run(miss_a_call, limit=60) == ["refused", "absent"]
