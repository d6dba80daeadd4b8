"""Calls that differ are an error on every rank."""

import subprocess
import sys

import pytest
import ranks
import torch
import torch.distributed as dist

import lineal
from lineal.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    check_agreement,
    permute,
    reduce_scatter,
    wait,
)
from lineal.collectives.ledger import FIRST_CALLS, LAG, PERIOD
from lineal.parallel import all_gather_linear


def disagree(me):
    n, x = me.size, torch.ones(me.size, 2, device=me.device)
    ones, ring, more = [1] * n, [*range(1, n), 0], [1, 2, 1, 1][:n]
    q, mx = (lineal.quantize(x.cpu(), format) for format in ("fp8", "mxfp8"))
    # What rank 1 calls, what the others call, and how the error shows each.
    for odd, usual, odd_words, usual_words in [
        (lambda: all_reduce(x[:, :1]), lambda: all_reduce(x), f"[{n}, 1]", f"[{n}, 2]"),
        (lambda: all_reduce(x.half()), lambda: all_reduce(x), "float16", "float32"),
        (lambda: all_reduce(x, "max"), lambda: all_reduce(x), "op='max'", "op='sum'"),
        (lambda: all_reduce(x, "mean"), lambda: all_reduce(x), "op='mean'", "op='sum'"),
        (lambda: all_gather(x), lambda: all_reduce(x), "all_gather", "all_reduce"),
        (lambda: all_reduce([]), lambda: all_reduce([x]), "nothing", "float32"),
        (lambda: all_reduce(x.clone().requires_grad_()), lambda: all_reduce(x), "grad", "32 ["),
        (lambda: all_gather(x[0], 1), lambda: all_gather(x, 1), "[2]", f"[{n}, 2]"),
        (lambda: all_gather(mx), lambda: all_gather(q), "as mxfp8", "as fp8"),
        (lambda: broadcast(x, 1), lambda: broadcast(x), "src=1", "src=0"),
        (lambda: permute(x, ones), lambda: permute(x, ring), str(ones), str(ring)),
        (
            lambda: all_gather(x[:2], sizes=ones),
            lambda: all_gather(x[:1], sizes=ones),
            f"sends {[2] * n}",
            f"expects {ones}",
        ),
        (
            lambda: reduce_scatter(x, sizes=[0, 2, 1, 1][:n]),
            lambda: reduce_scatter(x, sizes=ones),
            "sends [0, 2",
            f"sends {ones}",
        ),
        (
            lambda: all_to_all(x, more, ones),
            lambda: all_to_all(x, ones, ones),
            f"expects {more}",
            f"expects {ones}",
        ),
        (lambda: all_to_all(x, ones), lambda: all_to_all(x), f"expects {ones}", "equal lengths"),
    ]:
        with check_agreement(), pytest.raises(ValueError, match="the ranks disagree") as caught:
            odd() if me.rank == 1 else usual()
        lines = str(caught.value).splitlines()[1:]
        assert len(lines) == n
        for rank, line in enumerate(lines):
            assert f"rank {rank}: " in line
            assert (odd_words if rank == 1 else usual_words) in line, line
    assert all_reduce(x).tolist() == [[n, n]] * n


@ranks.every_size
def test_every_rank_sees_the_difference_and_the_group_stays_usable(size):
    ranks.run(disagree, size)


@ranks.on_one_gpu
def test_calls_on_cuda_tensors_are_compared():
    ranks.run(disagree, 2, device="cuda")


def disagree_when_compiled(me):
    torch.compiler.reset()
    compiled = torch.compile(all_reduce, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(torch.ones(4)).tolist() == [me.size] * 4
    with check_agreement():
        assert compiled(torch.ones(4)).tolist() == [me.size] * 4
        with pytest.raises(ValueError, match=r"(?s)rank 0: .*\[4\].*rank 1: .*\[5\]"):
            compiled(torch.ones(4 + me.rank))


@ranks.at_sizes(2)
def test_the_check_runs_on_every_call_of_a_compiled_function(size):
    ranks.run(disagree_when_compiled, size)


def disagree_at_first(me):
    group, x, odd = dist.new_group(), torch.ones(2, 3), me.rank == 1
    for call, words in [
        (lambda: all_reduce(x.half() if odd else x.bfloat16(), group=group), r"\.bfloat.*\.float"),
        (lambda: all_reduce(x.T if odd else x, group=group), r"\[2, 3\].*\[3, 2\]"),
        (lambda: all_gather([x, x.int() if odd else x], group=group)[0], "float32.*int32"),
        (lambda: all_gather_linear(x[odd:], [x], group=group), r"\[2, 3\].*\[1, 3\]"),
    ]:
        with pytest.raises(ValueError, match=f"(?s)disagree.*{words}"):
            wait(call())
    assert all_reduce(x, group=group).unique().tolist() == [me.size]


@ranks.at_sizes(2, 3)
def test_a_difference_in_a_groups_first_calls_is_an_error_before_any_use(size):
    ranks.run(disagree_at_first, size)


def disagree_in_size(me):
    x = torch.ones(2 + me.rank)
    with pytest.raises(ValueError, match=r"(?s)\[2\].*\[3\]"):
        wait(all_reduce(x))
    with pytest.raises(ValueError, match="new process group"):
        all_reduce(torch.ones(2))


def test_a_difference_on_which_gloo_would_abort_is_an_error_and_ends_the_group():
    with ranks.Pool(2) as pool:
        pool.run(disagree_in_size)


def disagree_later(me, fault):
    group, x, odd = dist.new_group(), torch.ones(2, 3), me.rank == 1
    sent, expected = [[1, 1], [2, 0]][me.rank], [[1, 2], [1, 0]][me.rank]
    with pytest.raises(ValueError, match=r"disagree; discard .*check_agreement"):
        for made in range(2 * PERIOD + LAG):
            wrong = odd and made == PERIOD + 1
            if made % 2 == 0:
                wait(all_to_all(x, expected, sent, group))
            elif fault == "lengths":
                # Rows of nothing, so that the backend sees no difference.
                wait(all_to_all(x[:, :0], [1 + wrong, 1], [1, 1], group))
            else:
                wait(all_reduce(x.T if wrong else x, group=group))
    return made + 1


@ranks.at_sizes(2)
@pytest.mark.parametrize("fault", ["shape", "lengths"])
def test_one_later_difference_is_an_error_at_the_next_checksum(size, fault):
    assert ranks.run(disagree_later, size, fault) == [2 * PERIOD + LAG] * 2


def leave_out_backward(me):
    group, x = dist.new_group(), torch.ones(2, requires_grad=me.rank == 0)
    y = wait(all_reduce(x, group=group))
    assert y.tolist() == [2, 2]
    with pytest.raises(ValueError, match="rank 0: backward"):
        y.sum().backward() if me.rank == 0 else wait(all_reduce(x, group=group))


def test_ranks_may_differ_in_requires_grad_until_one_goes_backward():
    with ranks.Pool(2) as pool:
        pool.run(leave_out_backward)


def run_ahead(me):
    group, store = dist.new_group(), dist.distributed_c10d._get_default_store()
    key, calls = f"ahead-{group.group_name}", FIRST_CALLS + PERIOD + LAG
    if me.rank == 1:
        store.wait([key])
    results = [all_reduce(torch.tensor(index), group=group) for index in range(calls)]
    store.set(key, "")
    assert torch.stack(results).tolist() == list(range(0, 2 * calls, 2))


@ranks.at_sizes(2)
def test_no_call_waits_for_a_peer(size):
    ranks.run(run_ahead, size)


def compile_on_one_rank(me):
    torch.compiler.reset()
    group, x = dist.new_group(), torch.ones(2)
    compiled = torch.compile(all_reduce, fullgraph=True, backend="aot_eager")
    assert (compiled if me.rank else all_reduce)(x, "sum", group).tolist() == [2, 2]
    for _ in range(PERIOD + LAG):
        wait(all_gather(x, group=group))


@ranks.at_sizes(2)
def test_a_rank_may_compile_what_another_runs_eagerly(size):
    ranks.run(compile_on_one_rank, size)


def test_a_plain_import_reaches_the_collectives():
    script = """
import sys, lineal
assert "lineal.collectives" not in sys.modules
lineal.collectives.check_agreement
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)
