"""A QuantizedTensor arrives with the values that its sender had, or is refused."""

import pytest
import ranks
import torch
from support import (
    FORMATS,
    assert_matmul,
    assert_same_copies,
    assert_same_values,
    rounded,
    values_of,
    varied,
)

import lineal
from lineal import quantize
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

BLOCK_FORMATS = ("fp8-block", "mxfp8")


def shards(me, shapes):
    """Each rank's tensor. Their sizes differ, so that another rank's scale would show."""
    return [
        varied(torch.Size(shape[:-1]).numel(), shape[-1], device=me.device).view(shape) * 3**rank
        for rank, shape in enumerate(shapes)
    ]


def exact(x, format, role="activation"):
    return rounded(x, format, role).view(x.shape)


def assert_holds(q, expected):
    assert (q.shape, q.dtype) == (expected.shape, torch.bfloat16)
    assert_same_values(values_of(wait(q)).view(q.shape), expected)


def gather_rows(me):
    sizes = [3, 0, 1, 2][: me.size]
    for format in (*FORMATS, "none"):
        for dim, lengths in ((0, None), (1, None), (0, sizes), (-2, sizes)):
            shapes = [[2, 2, 150] for _ in sizes]
            for shape, length in zip(shapes, lengths or (), strict=False):
                shape[dim] = length
            xs = shards(me, shapes)
            got = all_gather(quantize(xs[me.rank], format), dim, sizes=lengths)
            assert not got.rowwise.data.completed
            assert got.format == ("fp8" if format == "fp8-tensor" else format)
            assert_holds(got, torch.cat([exact(x, format) for x in xs], dim))


@ranks.every_size
def test_gathered_rows_keep_the_scales_of_their_own_rank(size):
    ranks.run(gather_rows, size)


def gather_whole_blocks(me):
    sizes = [256, 128, 128, 40][-me.size :]
    for format in BLOCK_FORMATS:
        for role in ("activation", "weight"):
            for dim in (0, 1):
                whole = varied(*[(sum(sizes), 150), (150, sum(sizes))][dim], device=me.device)
                q = quantize(whole.split(sizes, dim)[me.rank], format, role=role, columnwise=True)
                expected = quantize(whole, format, role=role, columnwise=True)
                assert_same_copies(wait(all_gather(q, dim, sizes=sizes)), expected)


@ranks.every_size
def test_shards_of_whole_blocks_gather_to_the_bits_of_the_whole_in_both_copies(size):
    ranks.run(gather_whole_blocks, size)


def move(me):
    n = me.size
    for format in (*FORMATS, "none"):
        xs = shards(me, [(n, 2, 150)] * n)
        qs = [quantize(x, format, columnwise=True) for x in xs]
        got, beside = wait(broadcast([qs[me.rank], xs[me.rank]], 1))
        assert_same_copies(got, qs[1])
        assert torch.equal(beside, xs[1])
        assert_same_copies(wait(permute(qs[me.rank], [*range(1, n), 0])), qs[me.rank - 1])

        q, values = quantize(xs[me.rank], format), [exact(x, format) for x in xs]
        assert_holds(all_to_all(q), torch.stack([x[me.rank] for x in values]))
        to_first = all_to_all(q, [n * (me.rank == 0)] * n, [n] + [0] * (n - 1))
        assert_holds(to_first, torch.cat(values)[: n * n * (me.rank == 0)])


@ranks.every_size
def test_broadcast_permute_and_all_to_all_move_every_format(size):
    ranks.run(move, size)


def multiply_what_arrives(me):
    for format in ("fp8", "fp8-block"):
        q = all_gather(quantize(shards(me, [(8, 150)] * me.size)[me.rank], format))
        weight = quantize(varied(128, 150, device=me.device), format, role="weight")
        assert_matmul(lineal.matmul_nt(q, weight), wait(q), weight)


@ranks.at_sizes(2)
def test_a_gathered_tensor_feeds_the_matmul_without_a_wait(size):
    ranks.run(multiply_what_arrives, size)


@ranks.on_one_gpu
def test_a_gathered_tensor_feeds_the_gpus_matmul():
    ranks.run(multiply_what_arrives, 2, device="cuda")


def refuse(me):
    x = torch.ones(me.size * 8, 48)
    both = quantize(x, "mxfp8", columnwise=True)
    damaged = quantize(x)
    damaged.rowwise = damaged.rowwise._replace(scale=torch.ones(1))
    for error, message, call in [
        (ValueError, "one scale for that whole length", lambda: all_gather(quantize(x), 1)),
        (ValueError, "blocks of 32, .* would cut", lambda: all_gather(quantize(x, "mxfp8"), 1)),
        (ValueError, "columnwise=False", lambda: all_gather(quantize(x[:8], columnwise=True))),
        (ValueError, "columnwise=False", lambda: all_to_all(both)),
        (ValueError, "span", lambda: all_to_all(quantize(x, "fp8-block", role="weight"))),
        (ValueError, "x's scale is", lambda: broadcast(damaged)),
        (TypeError, "dequantize", lambda: all_reduce(both)),
        (TypeError, "dequantize", lambda: reduce_scatter(both)),
    ]:
        with pytest.raises(error, match=message):
            call()


@ranks.every_size
def test_an_exchange_that_would_break_the_scales_is_refused(size):
    ranks.run(refuse, size)


def compile_a_gather(me):
    torch.compiler.reset()

    def function(x):
        qs = [quantize(x, format) for format in ("fp8-tensor", "mxfp8")]
        return broadcast(all_gather(qs))

    xs = shards(me, [(4, 64)] * me.size)
    with check_agreement():
        results = torch.compile(function, fullgraph=True)(xs[me.rank])
    for got, format in zip(results, ("fp8-tensor", "mxfp8"), strict=True):
        assert_holds(got, torch.cat([exact(x, format) for x in xs]))


@ranks.at_sizes(2)
def test_inductor_compiles_a_gather_of_quantized_tensors(size):
    ranks.run(compile_a_gather, size)
