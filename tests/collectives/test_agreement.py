"""With checking on, calls that differ are an error on every rank."""

import subprocess
import sys

import pytest
import ranks
import torch

import lineal
from lineal.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    check_agreement,
    permute,
    reduce_scatter,
)
from lineal.collectives.agreement import is_checking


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
    assert not is_checking()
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


def test_a_plain_import_reaches_the_collectives_and_checks_only_inside_the_scope():
    script = """
import sys, lineal
assert "lineal.collectives" not in sys.modules
with lineal.collectives.check_agreement():
    assert lineal.collectives.agreement.is_checking()
assert not lineal.collectives.agreement.is_checking()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)
