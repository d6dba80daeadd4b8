"""Every rank builds all ranks' data from one seed, and holds its own results against float64."""

import os
import time
from datetime import timedelta

import pytest
import ranks
import torch
import torch.distributed as dist
from parallel.routes import ROUTES, SharedMemory, assert_near, counting, taking
from support import (
    BF16,
    FORMATS,
    TOLERANCE,
    as_matrix,
    assert_all,
    assert_product,
    assert_same_bits,
    assert_same_results,
    held_bytes,
    may_rebase,
    rounded,
    saved_by,
    varied,
)

import lineal
from lineal import Recipe, collectives
from lineal.parallel import (
    all_gather_linear,
    check_signals,
    linear_reduce_scatter,
    schedule,
    signalled,
)
from lineal.parallel.choice import transport_for

RECIPES = [
    *map(Recipe, [*FORMATS, "none"]),
    Recipe("fp8", weight_only=True),
    Recipe("fp8-block", quantize_weight_grad=False),
    Recipe("mxfp8", accumulate="exact"),
]
every_route = pytest.mark.parametrize("route", ROUTES)

PARTIAL_TOLERANCE = TOLERANCE + 2.0**-7
"""Each rank's term is rounded to bf16 before it is sent, and before that for each weight."""


def tensor(me, *shape):
    rows = torch.Size(shape[:-1]).numel()
    return varied(rows, shape[-1], device=me.device).view(shape)


def leaf(x):
    return x.detach().clone().requires_grad_()


def activations(x, recipe):
    return rounded(x, "none" if recipe.weight_only else recipe.format).view(x.shape)


def assert_sum(got, a, b, recipe, bias=None, tolerance=PARTIAL_TOLERANCE):
    rebased = [may_rebase(recipe.format, got.device, recipe.accumulate)] * 2
    assert_product(got, as_matrix(a), b, bias, rebased=rebased, tolerance=tolerance)


def columns(parts, recipe, *, sent):
    """A weight gradient's operand, from each rank's rows. What was `sent` is quantized twice."""
    format = recipe.format if recipe.quantize_weight_grad and not recipe.weight_only else "none"
    if sent:
        parts = [rounded(part, format).float().to(BF16) for part in parts]
        format = "fp8" if format == "fp8-tensor" else format
    return rounded(torch.cat([as_matrix(part) for part in parts]).T, format)


def check_gather(me, transport, recipe, shape, dim=0, sizes=None, widths=(48, 130)):
    lengths = sizes or [shape[dim] // me.size] * me.size
    # The shards differ in size, so that one shard's scale on another's rows shows.
    shards = [x * 3**rank for rank, x in enumerate(tensor(me, *shape).split(lengths, dim))]
    weights = [[tensor(me, n, shape[-1]) for n in widths] for _ in range(me.size)]
    dys = [[tensor(me, *shape[:-1], n) for n in widths] for _ in range(me.size)]
    x, mine = leaf(shards[me.rank]), [leaf(weight) for weight in weights[me.rank]]

    ys = all_gather_linear(x, mine, dim, recipe=recipe, sizes=sizes, transport=transport)
    torch.autograd.backward(ys, dys[me.rank])

    sent = torch.cat([activations(shard, recipe) for shard in shards], dim)
    for y, weight, dy in zip(ys, mine, dys[me.rank], strict=True):
        assert (y.shape, y.dtype, y.is_contiguous()) == (dy.shape, BF16, True)
        assert_sum(y, sent, rounded(weight, recipe.format, "weight"), recipe, None, TOLERANCE)
        dy_columns = columns(dy.split(lengths, dim), recipe, sent=False)
        assert_sum(weight.grad, dy_columns, columns(shards, recipe, sent=True), recipe)
    left = torch.cat([activations(dy, recipe) for each in dys for dy in each], -1)
    right = torch.cat([rounded(w.T, recipe.format, "weight") for each in weights for w in each], 1)
    assert_sum(x.grad, left.split(lengths, dim)[me.rank], right, recipe)


def check_scatter(me, transport, recipe, shape, dim=0, sizes=None, width=130, op="sum"):
    lengths = sizes or [shape[dim] // me.size] * me.size
    xs = [tensor(me, *shape) * 3**rank for rank in range(me.size)]
    weights = [tensor(me, width, shape[-1]) for _ in range(me.size)]
    dy = tensor(me, *shape[:-1], width)
    x, weight, bias = leaf(xs[me.rank]), leaf(weights[me.rank]), leaf(tensor(me, 1, width)[0] * 99)
    divisor, mine = me.size if op == "avg" else 1, dy.split(lengths, dim)[me.rank]

    y = linear_reduce_scatter(
        x, weight, bias, dim, op, recipe=recipe, sizes=sizes, transport=transport
    )
    y.backward(mine)

    assert (y.shape, y.dtype) == (mine.shape, BF16)
    left = torch.cat([activations(each, recipe) for each in xs], -1).split(lengths, dim)[me.rank]
    right = torch.cat([rounded(each, recipe.format, "weight") for each in weights], 1)
    assert_sum(y, left / divisor, right, recipe, bias)
    parts = (dy / divisor).split(lengths, dim)
    sent = torch.cat([activations(part, recipe) for part in parts], dim)
    assert_sum(x.grad, sent, rounded(weight.T, recipe.format, "weight"), recipe, None, TOLERANCE)
    x_columns = columns(x.split(lengths, dim), recipe, sent=False)
    assert_sum(weight.grad, columns(parts, recipe, sent=True), x_columns, recipe)
    assert_near(bias.grad, as_matrix(dy).double().sum(0), 0.004)


def every_recipe(me, route):
    with taking(route, me) as transport:
        for recipe in RECIPES:
            check_gather(me, transport, recipe, (20 * me.size, 160))
            check_scatter(me, transport, recipe, (20 * me.size, 160))


@ranks.every_size
@every_route
def test_outputs_and_gradients_in_every_recipe(size, route):
    ranks.run(every_recipe, size, route)


def every_shape(me, route):
    uneven = [7, 0, 30, 1][: me.size]
    cases = [
        ((2, 4 * me.size, 16), 1, None),
        ((2, 3, 6 * me.size, 2, 33), -3, None),
        ((1, 16 * me.size, 64), 1, None),
        ((sum(uneven), 3, 40), 0, uneven),
        ((3, sum(uneven), 250), -2, uneven),
    ]
    with taking(route, me) as transport:
        for recipe in map(Recipe, ["none", "fp8-tensor", "fp8-block", "mxfp8"]):
            for shape, dim, sizes in cases:
                check_gather(me, transport, recipe, shape, dim, sizes)
                check_scatter(me, transport, recipe, shape, dim, sizes, op="avg")


@ranks.every_size
@pytest.mark.parametrize("route", ["distributed", "signalled"])
def test_any_dimension_with_uneven_and_empty_shards(size, route):
    ranks.run(every_shape, size, route)


def many_rows(me, route):
    with taking(route, me) as transport:
        for check in (check_gather, check_scatter):
            check(me, transport, Recipe("fp8-block"), (4096, 32), sizes=[1366, 1365, 1365])


@ranks.at_sizes(3)
@pytest.mark.parametrize("route", ["distributed", "symmetric"])
def test_4096_rows_on_three_ranks(size, route):
    ranks.run(many_rows, size, route)


def nothing(me, route):
    with taking(route, me) as transport:
        for recipe in ("none", "fp8", "mxfp8"):
            for m, n, k in ((0, 8, 8), (4, 0, 8), (4, 8, 0)):
                x, weight = (leaf(torch.ones(rows, k)) for rows in (m, n))
                bias, options = torch.full((n,), 5.0), {"recipe": recipe, "transport": transport}
                (y,) = all_gather_linear(x, [weight], **options)
                z = linear_reduce_scatter(x, weight, bias, **options)
                (y.sum() + z.sum()).backward()
                assert torch.equal(y, torch.zeros(2 * m, n))
                assert torch.equal(z, bias.expand(m // 2, n))
                assert not x.grad.any() and not weight.grad.any()


@ranks.at_sizes(2)
@every_route
def test_empty_products(size, route):
    ranks.run(nothing, size, route)


def one_late(me, route):
    """Each call has its own values, so a chunk left by the call before or after it shows."""
    torch.manual_seed(me.rank)
    xs, weight = [tensor(me, 64 * me.size, 256) for _ in range(3)], tensor(me, 256, 256)

    def calls(transport, pause):
        results = []
        for x in xs:
            time.sleep(pause)
            results += all_gather_linear(x, [weight], recipe="fp8", transport=transport)
            results += all_gather_linear(-x, [weight], recipe="fp8", transport=transport)
            results += [
                linear_reduce_scatter(sign * x, weight, recipe="fp8", transport=transport)
                for sign in (1, -1)
            ]
        return results

    with taking(route, me) as transport:
        expected = calls(transport, 0)
        SharedMemory.dawdle = pause = 0.02 * (me.rank == 1)
        try:
            assert_same_results(calls(transport, pause), expected)
        finally:
            SharedMemory.dawdle = 0
    if me.device.type == "cpu":
        assert_same_results(calls("distributed", 0), expected)


@ranks.every_size
@every_route
def test_a_late_rank_and_calls_back_to_back_give_the_same_bits(size, route):
    ranks.run(one_late, size, route)


def sums(me, route):
    def total(terms, dtype, op="sum"):
        x = torch.full((me.size, 1), terms[me.rank], dtype=dtype)
        return linear_reduce_scatter(x, x.new_ones(1, 1), op=op, transport=transport).item()

    with taking(route, me) as transport:
        assert total([256, 1, 1, -256], BF16) == 2
        assert total([2.0**25, 1, -(2.0**25), 1], torch.float32) == 1
        assert total([40000] * 4, torch.float16, "avg") == 40000


@ranks.at_sizes(4)
@pytest.mark.parametrize("route", ["distributed", "symmetric"])
def test_partial_results_are_summed_in_fp32_in_rank_order(size, route):
    ranks.run(sums, size, route)


def traffic(me):
    x, weights = leaf(tensor(me, 8, 1024)), [leaf(tensor(me, 16, 1024)) for _ in range(3)]
    with counting(collectives, "all_to_all") as sends:
        ys = all_gather_linear(x, weights, recipe="fp8")
        assert [call.args[0].nbytes for call in sends.call_args_list] == [8 * 1040] * (me.size - 1)
        sum(ys).sum().backward()
        assert sends.call_count == 2 * (me.size - 1)
    saved = saved_by(lambda x: all_gather_linear(x, weights, recipe="fp8"), x)
    assert held_bytes(saved) - held_bytes(weights) == me.size * 8 * 1040

    with counting(schedule, "multiply_into") as matmuls:
        (y,) = all_gather_linear(x, weights[:1])
    order = [call.args[3].storage_offset() // (8 * 16) for call in matmuls.call_args_list]
    assert order == [(me.rank + step) % me.size for step in range(me.size)]
    with taking("signalled", me) as transport, counting(signalled, "multiply") as kernel:
        assert_same_bits(all_gather_linear(x, weights[:1], transport=transport)[0], y)
    assert kernel.call_args.args[4] == me.rank


@ranks.at_sizes(3)
def test_one_fp8_message_serves_all_weights_and_the_local_chunk_goes_first(size):
    ranks.run(traffic, size)


def some_gradients(me):
    def ones(rows, needs_grad=False, dtype=BF16):
        return torch.ones(rows, 128, dtype=dtype, requires_grad=needs_grad)

    for recipe in ("fp8", Recipe(quantize_weight_grad=False)):
        frozen = lineal.quantize(ones(128), "fp8-block", role="weight")
        for x, weight in ((ones(16, True), frozen), (ones(16), ones(128, True))):
            all_gather_linear(x, [weight], recipe=recipe)[0].sum().backward()
            linear_reduce_scatter(x, weight, recipe=recipe).sum().backward()
            assert_all(*((x.grad, 256 + 128) if weight is frozen else (weight.grad, 32 + 16)))

    x, used, unused = ones(16, True), ones(128, True), ones(128, True)
    y, _ = all_gather_linear(x, [used, unused])
    for _ in range(2):
        assert_all(*torch.autograd.grad(y.sum(), [used], retain_graph=True), 32)
        assert_all(*torch.autograd.grad(y.sum(), [x], retain_graph=True), 256)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(y.sum(), [x], create_graph=True)

    for recipe in ("none", "fp8"):
        x, weight = ones(16, True, torch.float32), ones(128, True, torch.float32)
        with torch.autocast("cpu", BF16):
            (y,) = all_gather_linear(x, [weight], recipe=recipe)
            z = linear_reduce_scatter(y.relu_(), weight, recipe=recipe).relu_()
        z.sum().backward()
        assert (y.dtype, z.dtype, x.grad.dtype) == (BF16, BF16, torch.float32)
        assert_all(z, 2 * 128 * 128)
        assert_all(weight.grad, 2 * 32 * 128)
        with torch.inference_mode():
            assert_all(all_gather_linear(x, [weight], recipe=recipe)[0], 128)


@ranks.at_sizes(2)
def test_frozen_weights_partial_backward_passes_and_autocast(size):
    ranks.run(some_gradients, size)


def poisoned(me):
    x, weight = torch.ones(4, 128, dtype=BF16), torch.ones(8, 128, dtype=BF16)
    x[3, 0] = torch.inf if me.rank == 1 else 1
    (y,) = all_gather_linear(x, [weight], recipe="fp8")
    z = linear_reduce_scatter(x, weight, recipe="fp8")
    return y.isnan().all(1).tolist(), z.isnan().all(1).tolist()


@ranks.at_sizes(2)
def test_an_infinity_on_one_rank_reaches_the_rows_that_it_feeds(size):
    gathered = [False] * 7 + [True]
    assert ranks.run(poisoned, size) == [(gathered, [False, False]), (gathered, [False, True])]


def refusals(me):
    x, weight = torch.ones(3, 16), torch.ones(8, 16)
    for arguments, error, message in [
        ({"weights": weight}, TypeError, r"\[weight\]"),
        ({"weights": []}, ValueError, "empty"),
        ({"weights": [weight, weight.T]}, ValueError, "8 columns but x has 16"),
        ({"weights": [weight.half()]}, TypeError, "cast one"),
        ({"x": x[0]}, ValueError, "needs rows"),
        ({"dim": -1}, ValueError, "holds the features"),
        ({"dim": 2}, ValueError, "dim is 2"),
        ({"sizes": [4, 4]}, ValueError, "its x has 3"),
        ({"sizes": [3]}, ValueError, "all 2 ranks"),
        ({"sizes": [3.0, 3]}, TypeError, "integers"),
        ({"transport": "nvlink"}, ValueError, "unknown transport"),
    ]:
        with pytest.raises(error, match=message):
            all_gather_linear(**{"x": x, "weights": [weight]} | arguments)
    for arguments, message in [
        ({}, "pass sizes="),
        ({"sizes": [1, 1]}, "sums to 2"),
        ({"op": "max"}, "unknown op"),
        ({"bias": x[0]}, "bias has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            linear_reduce_scatter(x, weight, **arguments)


@ranks.at_sizes(2)
def test_bad_arguments_are_named_before_anything_is_sent(size):
    ranks.run(refusals, size)


def abandoned(me, route, fate):
    group, x = dist.new_group(timeout=timedelta(seconds=3)), torch.ones(4, 16)
    with taking(route, me) as transport:
        all_gather_linear(x, [x], group=group, transport=transport)
        if me.rank == 1:
            return os._exit(1) if fate == "dies" else None
        with pytest.raises(RuntimeError):
            all_gather_linear(x, [x], group=group, transport=transport)
    return "raised"


@pytest.mark.parametrize(("route", "fate"), [("distributed", "dies"), ("symmetric", "stalls")])
def test_a_rank_that_is_lost_gives_an_error_within_the_groups_time_limit(route, fate):
    with ranks.Pool(2) as pool:
        assert pool.outcomes(abandoned, route, fate, limit=60)[0] == "raised"


GPU_LIMIT = 60
"""Seconds, with the start and the compiles. The ranks are then killed, and so is what spins."""


def moved_bytes(me):
    with taking("symmetric", me):
        transport = transport_for(dist.group.WORLD, me.device, "symmetric")
        for rows in (3, 5000):
            move_bytes(me, transport, rows)


def move_bytes(me, transport, rows):
    """No kernel of lineal's runs here."""
    message = torch.full((2, rows, 256), me.rank + 1, dtype=torch.uint8, device=me.device)
    with transport.gather(message.unbind()) as (wait, signals):
        wait(1 - me.rank)
    assert signals.tolist() == [1, 1]
    assert [chunk.unique().tolist() for chunk in message] == [[1], [2]]
    with transport.scatter([rows] * 2, 256, BF16) as (send, receive):
        send(1 - me.rank, message[me.rank].to(BF16))
        assert receive()[1 - me.rank].unique().tolist() == [2 - me.rank]


@ranks.at_sizes(2)
def test_the_symmetric_workspace_grows(size):
    ranks.run(moved_bytes, size)


@ranks.on_one_gpu
def test_symmetric_memory_moves_chunks_between_two_processes_on_one_gpu():
    ranks.run(moved_bytes, 2, device="cuda", limit=GPU_LIMIT)


def on_the_gpu(me, route, format):
    with taking(route, me) as transport, counting(signalled, "multiply") as kernel:
        for shape, dim, sizes in (((512, 256), 0, None), ((2, 256, 256), 1, [160, 96])):
            check_gather(me, transport, Recipe(format), shape, dim, sizes, widths=(256, 256))
            check_scatter(me, transport, Recipe(format), shape, dim, sizes, width=256)
    check_signals()
    return kernel.call_count


@ranks.on_one_gpu
@pytest.mark.parametrize("format", ["none", "fp8"])
@pytest.mark.parametrize("route", ["symmetric", "distributed"])
def test_two_processes_on_one_gpu(route, format, device):
    feeds_kernel = route == "symmetric" and lineal.kernels.gpu_of(device).family == "hopper"
    calls = ranks.run(on_the_gpu, 2, route, format, device="cuda", limit=GPU_LIMIT)
    assert calls == [2 * feeds_kernel] * 2


@ranks.on_one_gpu
def test_a_late_process_on_one_gpu_gives_the_same_bits():
    ranks.run(one_late, 2, "symmetric", device="cuda", limit=GPU_LIMIT)
