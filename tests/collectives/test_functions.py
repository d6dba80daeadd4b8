"""Values and gradients of the collectives, against the same arithmetic in one process."""

import math
from functools import partial

import pytest
import ranks
import torch
import torch.distributed as dist
from support import E4M3, E8M0, LAYOUTS, assert_same_bits, assert_same_values, laid_out
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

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

REDUCTIONS = {
    "sum": torch.sum,
    "avg": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
DTYPES = (
    *FLOATS,
    E4M3,
    torch.float8_e5m2,
    E8M0,
    torch.int64,
    torch.int16,
    torch.uint16,
    torch.uint8,
    torch.bool,
    torch.complex64,
)


def everyones(me, *shape, dtype=torch.float32):
    """Small integers for each rank, with zeros and ties. All ranks draw the same ones."""
    return torch.randint(-2, 3, (me.size, *shape)).to(me.device, dtype)


def uneven(size):
    return [3, 0, 1, 2][:size]


def shifted(size):
    return [(rank + 1) % size for rank in range(size)]


def same(got, expected):
    assert (got.shape, got.dtype, got.device) == (expected.shape, expected.dtype, expected.device)
    assert_same_values(wait(got), expected)


def movements(me):
    """Pairs: a call on this rank's x of [size, 6, ...], and every rank's result from all x."""
    n, sizes = me.size, uneven(me.size)

    def runs(sender):
        """How many rows `sender` has for each rank. The last rank gets none."""
        return [(sender + 2 * receiver) % 2 * (receiver < n - 1) for receiver in range(n)]

    def routed(xs):
        parts = [x[: sum(runs(r))].split(runs(r)) for r, x in enumerate(xs)]
        return [torch.cat([part[r] for part in parts]) for r in range(n)]

    mine, arriving = runs(me.rank), [runs(sender)[me.rank] for sender in range(n)]
    return [
        (all_gather, lambda xs: [torch.cat(list(xs))] * n),
        (lambda x: all_gather(x, 1), lambda xs: [torch.cat(list(xs), 1)] * n),
        (lambda x: all_gather(x, -1), lambda xs: [torch.cat(list(xs), -1)] * n),
        (
            lambda x: all_gather(each(x, lambda y: y[:, : sizes[me.rank]]), 1, sizes=sizes),
            lambda xs: [torch.cat([x[:, :k] for x, k in zip(xs, sizes, strict=True)], 1)] * n,
        ),
        (all_to_all, lambda xs: list(xs.transpose(0, 1))),
        (lambda x: all_to_all(each(x, lambda y: y[: sum(mine)]), arriving, mine), routed),
        (lambda x: broadcast(x, 1 % n), lambda xs: [xs[1 % n]] * n),
        (lambda x: permute(x, shifted(n)), lambda xs: [xs[r - 1] for r in range(n)]),
    ]


def reductions(me, op):
    n, sizes, reduce = me.size, uneven(me.size), REDUCTIONS[op]
    total = sum(sizes)
    return [
        (lambda x: all_reduce(x, op), lambda xs: [reduce(xs, 0)] * n),
        (lambda x: reduce_scatter(x, op), lambda xs: reduce(xs, 0).chunk(n)),
        (
            lambda x: reduce_scatter(each(x, lambda y: y.transpose(0, -1)), op, -1),
            lambda xs: reduce(xs, 0).transpose(0, -1).chunk(n, -1),
        ),
        (
            lambda x: reduce_scatter(each(x, lambda y: y[:, :total]), op, 1, sizes=sizes),
            lambda xs: reduce(xs, 0)[:, :total].split(sizes, 1),
        ),
    ]


def every_call(me):
    return movements(me) + [pair for op in REDUCTIONS for pair in reductions(me, op)]


def each(x, function):
    return [function(y) for y in x] if isinstance(x, list) else function(x)


def move_every_dtype(me):
    for dtype in DTYPES:
        top = 2 if dtype == torch.bool else 256
        raw = torch.randint(top, (me.size, me.size, 6, 3 * dtype.itemsize), dtype=torch.uint8)
        raw = raw.to(me.device)
        for call, expected in movements(me):
            got = call(raw[me.rank].view(dtype))
            assert (got.dtype, got.completed) == (dtype, False)
            assert got.shape == wait(got).shape
            assert wait(got).is_contiguous()
            wanted = expected(raw)[me.rank]
            same(wait(got).reshape(-1).view(torch.uint8), wanted.reshape(-1))


def reduce_with_every_op(me):
    for op in REDUCTIONS:
        integers = () if op == "avg" else (torch.int64, torch.int16, torch.int8)
        complexes = (torch.complex64,) if op in ("sum", "avg") else ()
        for dtype in (*FLOATS, E4M3, *integers, *complexes):
            xs = everyones(me, me.size, 6, 3, dtype=torch.float64).cpu()
            xs = xs * (1 + 2j) if dtype.is_complex else xs
            for call, expected in reductions(me, op):
                got = call(xs[me.rank].to(dtype).to(me.device))
                wanted = expected(xs)[me.rank].to(dtype)
                assert (got.completed, got.device) == (False, me.device)
                if dtype == E4M3:
                    got, wanted = got.float(), wanted.float()
                torch.testing.assert_close(wait(got).cpu(), wanted)
    flags = torch.tensor([me.rank == 0, True, False], device=me.device)
    assert all_reduce(flags, "max").tolist() == [True, True, False]
    assert all_reduce(flags, "min").tolist() == [me.size == 1, True, False]


def differentiate(me):
    for call, expected in every_call(me):
        xs = everyones(me, me.size, 6, 3, dtype=torch.float64).requires_grad_()
        ys = expected(xs)
        weights = [torch.randn(y.shape, dtype=y.dtype).to(me.device) for y in ys]
        sum((y * weight).sum() for y, weight in zip(ys, weights, strict=True)).backward()
        x = xs[me.rank].detach().requires_grad_()
        y = call(x)
        assert not y.completed
        y.backward(weights[me.rank])
        assert type(x.grad) is torch.Tensor
        torch.testing.assert_close(x.grad, xs.grad[me.rank])


class Messages(TorchDispatchMode):
    """Collects the tensors that native collectives are given."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "_c10d_functional" and "wait" not in func.name():
            self.sent.append(args[0])
        return func(*args, **(kwargs or {}))


def coalesce(me):
    for index, (call, _) in enumerate(every_call(me)):
        kinds = [(3, torch.bfloat16), (1, torch.float64), (0, torch.bfloat16), (5, torch.bfloat16)]
        xs = [everyones(me, me.size, 6, width, dtype=dtype)[me.rank] for width, dtype in kinds]
        alone = [x.clone().requires_grad_(i != 0) for i, x in enumerate(xs)]
        together = [x.clone().requires_grad_(i != 0) for i, x in enumerate(xs)]
        with Messages() as messages:
            got = call(together)
        assert len(messages.sent) == (1 if index < len(movements(me)) else 2)
        wire = "cpu" if dist.get_backend() == "gloo" else "cuda"
        assert all(message.device.type == wire for message in messages.sent)
        assert [y.requires_grad for y in got] == [False, True, True, True]
        wanted = [call(x) for x in alone]
        for ys in (got, wanted):
            (ys[1].square().sum() + ys[3].square().sum()).backward()
        for i in range(len(xs)):
            same(got[i], wait(wanted[i]))
            assert wait(got[i]).storage_offset() == 0
        same(together[1].grad, alone[1].grad)
        same(together[3].grad, alone[3].grad)
    assert all_reduce([]) == all_gather([]) == []
    assert type(broadcast((xs[0], xs[1]))) is tuple


def change_the_input(me):
    for call, expected in every_call(me):
        xs = everyones(me, me.size, 6, 3)
        x = xs[me.rank].clone()
        # The others join only once rank 0 has its result in hand and has changed its input.
        store, key = dist.distributed_c10d._get_default_store(), f"changed-{torch.rand(1).item()}"
        if me.rank:
            store.wait([key])
        y = call(x)
        x.fill_(math.nan)
        if me.rank == 0:
            store.set(key, "")
        torch.testing.assert_close(wait(y), expected(xs)[me.rank])


def keep_nan(me):
    for dtype in (*FLOATS, E4M3):
        for op, other in (("max", me.size - 1), ("min", 0)):
            for nan in (math.nan, -math.nan):
                x = torch.tensor([nan if me.rank == 1 % me.size else 1, me.rank]).to(
                    me.device, dtype
                )
                wanted = torch.tensor([math.nan, other], device=me.device)
                same(all_reduce(x, op).float(), wanted)
                same(reduce_scatter(x.expand(me.size, 2), op)[0].float(), wanted)
    edges = torch.tensor([-math.inf, -3e38, -1e-45, 1e-45, 3e38, math.inf], device=me.device)
    xs = torch.stack([edges.roll(rank) for rank in range(me.size)])
    same(all_reduce(xs[me.rank], "max"), xs.amax(0))
    same(all_reduce(xs[me.rank], "min"), xs.amin(0))


def average_extremes(me):
    for dtype, value in (
        (torch.float16, 40000),
        (torch.float16, 2**-24),
        (torch.bfloat16, 3e38),
        (torch.float32, 2.0**127),
        (E4M3, 448),
    ):
        x = torch.full((me.size,), float(value)).to(me.device, dtype)
        assert_same_bits(wait(all_reduce(x, "avg")), x)
        assert_same_bits(wait(reduce_scatter(x, "avg")), x[:1])
    if me.size > 1:
        assert all_reduce(x).float().isnan().all(), "a float8 sum must not hide its overflow"


def agree(me):
    with check_agreement():
        for call, expected in every_call(me):
            xs = everyones(me, me.size, 6, 3)
            torch.testing.assert_close(wait(call(xs[me.rank])), expected(xs)[me.rank])


def differentiate_float8(me):
    for call, _ in every_call(me):
        x = everyones(me, me.size, 6, 3)[me.rank]
        leaves = x.to(E4M3).requires_grad_(), x.requires_grad_()
        for leaf in leaves:
            call(leaf).float().sum().backward()
        torch.testing.assert_close(leaves[0].grad.float(), x.grad, rtol=2**-4, atol=0)


@ranks.every_size
class TestOnEveryWorldSize:
    def test_every_dtype_moves_bit_for_bit(self, size):
        ranks.run(move_every_dtype, size)

    def test_reductions_match_one_process(self, size):
        ranks.run(reduce_with_every_op, size)

    def test_gradients_match_one_process(self, size):
        ranks.run(differentiate, size)

    def test_a_list_is_one_message_with_the_results_of_separate_calls(self, size):
        ranks.run(coalesce, size)

    def test_a_call_returns_before_the_others_join_and_keeps_the_values_of_then(self, size):
        ranks.run(change_the_input, size)

    def test_nan_on_one_rank_wins_max_and_min(self, size):
        ranks.run(keep_nan, size)

    def test_an_average_neither_overflows_nor_underflows(self, size):
        ranks.run(average_extremes, size)

    def test_calls_that_agree_pass_the_check(self, size):
        ranks.run(agree, size)


@ranks.at_sizes(3)
def test_float8_tensors_have_gradients(size):
    ranks.run(differentiate_float8, size)


ON_ANY_DEVICE = (
    move_every_dtype,
    reduce_with_every_op,
    differentiate,
    coalesce,
    change_the_input,
    keep_nan,
    average_extremes,
    agree,
)


@ranks.on_one_gpu
@pytest.mark.parametrize("check", ON_ANY_DEVICE)
def test_cuda_tensors_cross_gloo_by_way_of_the_host(check):
    ranks.run(check, 2, device="cuda")


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "gloo"), pytest.param("cuda", "nccl", marks=pytest.mark.gpu)]
)
def test_a_group_of_one_rank_works(device, backend):
    with ranks.Pool(1, device, backend=backend) as pool:
        for check in ON_ANY_DEVICE:
            pool.run(check)


def gradients_of_broadcast_and_average(me):
    x, y = torch.ones(2, requires_grad=True), torch.ones(me.size, requires_grad=True)
    (broadcast(x, 1).sum() * (me.rank + 1) + reduce_scatter(y, "avg").sum()).backward()
    return x.grad.tolist(), y.grad.tolist()


@ranks.every_size
def test_broadcast_sums_gradients_on_its_source_and_avg_divides_them(size):
    for rank, (dx, dy) in enumerate(ranks.run(gradients_of_broadcast_and_average, size)):
        assert dx == [size * (size + 1) / 2 if rank == 1 else 0] * 2
        assert dy == pytest.approx([1 / size] * size)


def differentiate_twice(me):
    x = torch.full((2,), me.rank + 1.0, requires_grad=True)
    (slope,) = torch.autograd.grad(all_gather(x).pow(3).sum(), x, create_graph=True)
    slope.sum().backward()
    same(x.grad, 6 * me.size * x.detach())


@ranks.at_sizes(3)
def test_gradients_have_gradients(size):
    ranks.run(differentiate_twice, size)


def odd_shapes(me):
    xs = everyones(me, 1, 3, 4)
    same(all_gather(xs[me.rank], -1), torch.cat(list(xs), -1))
    same(reduce_scatter(torch.cat(list(xs), -1), dim=-1), xs[me.rank] * me.size)

    scalars = everyones(me)
    x = scalars[me.rank].clone().requires_grad_()
    same(all_reduce(x), scalars.sum())
    same(broadcast(x, 1), scalars[1])
    same(permute(x, shifted(me.size)), scalars[me.rank - 1])
    same(all_gather(x), scalars)
    all_gather(x).sum().backward()
    assert x.grad == me.size

    for call, expected in every_call(me):
        empty = everyones(me, me.size, 6, 0)
        same(call(empty[me.rank]), expected(empty)[me.rank])
        for layout in LAYOUTS:
            views = [laid_out(x, layout) for x in everyones(me, me.size, 6)]
            torch.testing.assert_close(
                wait(call(views[me.rank])), expected(torch.stack(views))[me.rank]
            )

    z = torch.tensor([1 + 2j])
    same(all_gather(z.conj()), torch.tensor([1 - 2j] * me.size))
    assert all_gather([z.conj().imag, z])[0].tolist() == [-2] * me.size


@ranks.every_size
def test_scalars_empty_tensors_views_and_negative_dims_work(size):
    ranks.run(odd_shapes, size)


def under_autocast(me):
    for call, expected in every_call(me):
        xs = everyones(me, me.size, 6, 3, dtype=torch.float16)
        with torch.autocast("cpu", torch.bfloat16):
            got = wait(call([xs[me.rank], xs[me.rank]]))
        torch.testing.assert_close(got[1], expected(xs)[me.rank])


@ranks.at_sizes(2)
def test_autocast_changes_nothing(size):
    ranks.run(under_autocast, size)


def share_4096_rows(me):
    sizes = [1366, 1365, 1365]
    whole = torch.randn(4096, 8)
    same(all_gather(whole.split(sizes)[me.rank], sizes=sizes), whole)
    same(reduce_scatter(whole * (me.rank == 1), sizes=sizes), whole.split(sizes)[me.rank])


@ranks.at_sizes(3)
def test_three_ranks_share_4096_rows(size):
    ranks.run(share_4096_rows, size)


def back_to_back(me, late):
    """Many calls in flight at once, used in reverse. The late rank starts after all others."""
    x = torch.randn(me.size, me.size, 6, 3)[me.rank]
    store = dist.distributed_c10d._get_default_store()
    if me.rank == late:
        store.wait([f"started-{late}-{rank}" for rank in range(me.size) if rank != late])
    results = [call(x) for call, _ in every_call(me)]
    store.set(f"started-{late}-{me.rank}", "")
    return wait(results[::-1])


@ranks.every_size
def test_a_late_rank_changes_no_bit(size):
    first, second = (ranks.run(back_to_back, size, late) for late in (0, size - 1))
    for ours, theirs in zip(first, second, strict=True):
        for got, expected in zip(ours, theirs, strict=True):
            assert not got.isnan().any()
            assert_same_bits(got, expected)


def refuse(me):
    x, n = torch.ones(me.size, 5), me.size
    ones = [1] * n
    for error, message, call in [
        (ValueError, "only output_sizes .* give both", lambda: all_to_all(x, ones)),
        (ValueError, "only input_sizes .* give both", lambda: all_to_all(x, None, ones)),
        (ValueError, "add up to", lambda: all_to_all(x, [2] * n, [2] * n)),
        (ValueError, "sends itself 1 rows but expects 2", lambda: all_to_all(x, [2] * n, ones)),
        (ValueError, "give input_sizes", lambda: all_to_all(x.T)),
        (ValueError, "no dim 0", lambda: all_to_all(x[0, 0])),
        (ValueError, "unknown op 'mean'", lambda: all_reduce(x, "mean")),
        (TypeError, "unknown op", lambda: all_reduce(x, dist.ReduceOp.SUM)),
        (TypeError, "int64, which has no 'avg'", lambda: all_reduce(x.long(), "avg")),
        (TypeError, "bool, which has no 'sum'", lambda: all_reduce(x.bool())),
        (TypeError, "complex64, which has no 'max'", lambda: all_reduce(x.cfloat(), "max")),
        (TypeError, "no backend reduces", lambda: all_reduce(x.to(torch.uint16))),
        (TypeError, "holds a float", lambda: all_reduce([x, 1.0])),
        (TypeError, "dense", lambda: all_reduce(x.to_sparse())),
        (ValueError, "one device", lambda: all_reduce([x, x.to("meta")])),
        (ValueError, "no dim 2; use one from -2 to 1", lambda: all_gather(x, 2)),
        (TypeError, "dim is a ProcessGroup", lambda: all_gather(x, dist.group.WORLD)),
        (ValueError, "length 5 along dim 1", lambda: all_gather(x, 1, sizes=ones)),
        (ValueError, f"each of {n} ranks", lambda: all_gather(x, sizes=[n])),
        (ValueError, "0 or more", lambda: reduce_scatter(x, sizes=[-1, 3, *ones[2:]])),
        (TypeError, "sizes is a Tensor", lambda: all_gather(x, sizes=torch.tensor(ones))),
        (TypeError, "entry of sizes is a float", lambda: all_gather(x, sizes=[1.0] * n)),
        (ValueError, "cannot share equally; give sizes", lambda: reduce_scatter(x, dim=1)),
        (ValueError, "add up to 5", lambda: reduce_scatter(x, dim=1, sizes=ones)),
        (ValueError, f"src is {n}", lambda: broadcast(x, n)),
        (ValueError, "src is -1", lambda: broadcast(x, -1)),
        (ValueError, "name each rank", lambda: permute(x, ones)),
        (ValueError, "name each rank", lambda: permute(x, [0])),
    ]:
        with pytest.raises(error, match=message):
            call()
    same(all_reduce(x), x * n)


@ranks.every_size
def test_bad_arguments_are_refused_before_anything_is_sent(size):
    ranks.run(refuse, size)


def outcome(function, x):
    leaf = x.detach().requires_grad_()
    ys = wait(function(leaf))
    sum(y.square().sum() for y in ys if y.requires_grad).backward()
    return [*(y.double() for y in ys), leaf.grad]


def compile_everything(me):
    """One graph, so that the compiler starts once."""
    torch.compiler.reset()
    calls = [call for call, _ in movements(me)[2:] + reductions(me, "avg")[2:]]
    small = everyones(me, 1, 3, dtype=E4M3)[me.rank]

    def function(x):
        ys = [call(x * 2) for call in calls] + [wait(all_reduce(x, "max"))]
        return ys + all_reduce([x, x]) + all_gather([small, x], 1) + broadcast([small, x])

    x = everyones(me, me.size, 6, 5)[me.rank]
    compiled = torch.compile(function, fullgraph=True)
    torch.testing.assert_close(outcome(compiled, x), outcome(function, x), rtol=1e-5, atol=1e-5)


@ranks.at_sizes(2)
def test_inductor_gives_the_eager_values_and_gradients_in_one_graph(size):
    ranks.run(compile_everything, size)


def compile_calls_that_look_alike(me):
    """Each pair is one and the same call as rank 1 sees it, but not as rank 0 does."""
    torch.compiler.reset()

    def function(x):
        own = x[: 2 * (me.rank == 0)]
        gathers = [all_gather(own * factor, sizes=[2, 0]) for factor in (2, 3)]
        copies = [broadcast(x.detach() * k if me.rank == 0 else torch.zeros(2)) for k in (2, 3)]
        return [*gathers, *copies, reduce_scatter(x, sizes=[2, 0])]

    # This backend has Inductor's passes over the graph, without its slow C++ compiler.
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager_decomp_partition")
    x = torch.tensor([1.0, 5.0]) + me.rank
    torch.testing.assert_close(outcome(compiled, x), outcome(function, x))


@ranks.at_sizes(2)
def test_the_compiler_merges_no_calls_on_a_rank_that_has_nothing_to_send(size):
    ranks.run(compile_calls_that_look_alike, size)


def compile_for_any_width(me):
    torch.compiler.reset()

    def function(x):
        return [reduce_scatter(all_gather(x, -1), "avg"), permute(x, shifted(me.size))]

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    for width, stance in ((5, "default"), (7, "fail_on_recompile")):
        x = everyones(me, me.size, width)[me.rank].clone()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(outcome(compiled, x), outcome(function, x))


@ranks.at_sizes(2)
def test_a_graph_with_dynamic_shapes_serves_other_lengths(size):
    ranks.run(compile_for_any_width, size)


def compile_with_lengths_from_data(me):
    torch.compiler.reset()

    def function(x, counts):
        received, sent = counts[:, me.rank].tolist(), counts[me.rank].tolist()
        sizes = counts.sum(0).tolist()
        y, _ = all_to_all([x, x.int()], received, sent)
        return [reduce_scatter(all_gather(y.sin(), sizes=sizes), sizes=sizes)]

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    x = everyones(me, 3, 4)[me.rank].clone()
    for counts, stance in (([[1, 2], [3, 0]], "default"), ([[0, 3], [0, 3]], "fail_on_recompile")):
        got, expected = (partial(f, counts=torch.tensor(counts)) for f in (compiled, function))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(outcome(got, x), outcome(expected, x))
    with pytest.raises(RuntimeError, match="Runtime assertion"):
        outcome(partial(compiled, counts=torch.tensor([[1, 1], [1, 1]])), x)


@ranks.at_sizes(2)
def test_a_graph_takes_lengths_from_tolist_and_asserts_them(size):
    ranks.run(compile_with_lengths_from_data, size)


def compile_one_exchange(me):
    torch.compiler.reset()

    def function(x):
        return reduce_scatter(all_gather(x, -1).square(), "avg", -1) * 2

    x = everyones(me, 2, 3)[me.rank].clone().requires_grad_()
    y = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    y.sum().backward()
    same(y.detach(), 2 * x.detach().square())
    same(x.grad, 4 * x.detach())


@ranks.on_one_gpu
def test_a_compiled_graph_takes_cuda_tensors_through_the_host():
    ranks.run(compile_one_exchange, 2, device="cuda")


def refuse_tangents(me):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        with pytest.raises(NotImplementedError, match="forward mode AD"):
            all_reduce(x)
        same(all_reduce(torch.ones(2)), torch.full((2,), float(me.size)))


@ranks.at_sizes(2)
def test_forward_mode_tangents_are_refused_and_not_dropped(size):
    ranks.run(refuse_tangents, size)
