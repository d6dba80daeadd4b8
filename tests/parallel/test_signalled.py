import math
import threading
import time

import pytest
import torch
from support import FORMATS, assert_matmul, assert_same_bits, laid_out, ones, randn, varied

import lineal
from lineal.parallel import SignalTimeout, async_matmul_nt, check_signals


def operands(format, device, shape=(300, 256, 256)):
    m, n, k = shape
    a, b = varied(m, k, device=device), varied(n, k, device=device)
    if format == "none":
        return a, b
    return lineal.quantize(a, format), lineal.quantize(b, format, role="weight")


def ready(count, device):
    return torch.ones(count, dtype=torch.int32, device=device)


@pytest.mark.parametrize("format", [*FORMATS, "none"])
def test_any_chunk_size_and_pivot_give_the_product(format, device):
    a, b = operands(format, device)
    for chunks, pivot in ((1, 0), (3, 2), (7, 4), (400, 399)):
        assert_matmul(async_matmul_nt(a, b, ready(chunks, device), pivot), a, b)


def test_fp16_operands(device):
    a, b = (x.half() for x in operands("none", device))
    assert_matmul(async_matmul_nt(a, b, ready(3, device), 1), a, b)


def test_blocks_of_scales_may_span_the_chunks(device):
    a = lineal.quantize(varied(300, 256, device=device), "fp8-block", role="weight")
    b = lineal.quantize(varied(256, 256, device=device), "fp8-block", role="weight")
    assert_matmul(async_matmul_nt(a, b, ready(7, device), 3), a, b)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "offset"])
def test_out_is_never_read_and_may_have_any_layout(layout, device):
    a, b = operands("none", device)
    signals = ready(3, device).view(torch.uint32)
    out = torch.full((300, 256), math.nan, dtype=a.dtype, device=device)
    out = out if layout == "contiguous" else laid_out(out, layout)
    assert async_matmul_nt(a, b, signals, out=out) is out
    assert_same_bits(out.contiguous(), async_matmul_nt(a, b, signals))


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_products(shape, device):
    m, n, k = shape
    got = async_matmul_nt(ones(m, k, device=device), ones(n, k, device=device), ready(2, device))
    assert_same_bits(got, torch.zeros(m, n, dtype=got.dtype))


@pytest.mark.parametrize("format", ["none", "fp8", "fp8-block"])
@pytest.mark.parametrize("columns", [256, 8400], ids=["short tiles", "tall tiles"])
def test_a_chunk_is_read_only_after_its_signal(format, columns, device):
    source, b = operands(format, device, (300, columns, 256))
    expected = async_matmul_nt(source, b, ready(3, device))
    poison = torch.full((300, 256), math.nan, dtype=expected.dtype, device=device)
    a = poison if format == "none" else lineal.quantize(poison, format)
    pairs = [(a, source)]
    if format != "none":
        pairs = list(zip(a.rowwise[:2], source.rowwise[:2], strict=True))
    streams = torch.get_device_module(device)
    signals, side = ready(3, device), streams.Stream()

    def deliver(pairs, pause):
        with streams.stream(side):
            for chunk in (0, 2, 1):
                time.sleep(pause)
                for destination, values in pairs:
                    destination.split(100)[chunk].copy_(values.split(100)[chunk])
                signals[chunk].fill_(1)

    # A GPU cannot load the copies' kernels while the matmul waits, so they run once before.
    decoys = [(torch.empty_like(destination), values) for destination, values in pairs]
    streams.synchronize()
    deliver(decoys, 0)
    streams.synchronize()
    signals.zero_()
    streams.synchronize()
    feeder = threading.Thread(target=deliver, args=(pairs, 0.02))
    feeder.start()
    got = async_matmul_nt(a, b, signals, 1, timeout=10)
    feeder.join()
    check_signals()
    assert_same_bits(got, expected)


@pytest.mark.parametrize("reporter", ["next call", "check_signals"])
def test_a_signal_that_never_comes_gives_nan_and_then_an_error(reporter, device):
    a, b = operands("none", device)
    signals = ready(3, device)
    signals[2] = 0
    got = async_matmul_nt(a, b, signals, timeout=0.05)
    assert got[200:].isnan().all()
    assert_matmul(got[:100], a[:100], b)
    with pytest.raises(SignalTimeout, match="wrote NaN"):
        check_signals() if reporter == "check_signals" else async_matmul_nt(a, b, signals)
    assert_matmul(async_matmul_nt(a, b, ready(3, device)), a, b)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"signals": [1, 1]}, TypeError, "signals is a list"),
        (lambda x: {"signals": x[0]}, TypeError, "torch.int32"),
        (lambda x: {"signals": x.int()}, ValueError, "contiguous vector"),
        (lambda x: {"signals": x.int()[:, 0]}, ValueError, "contiguous vector"),
        (lambda x: {"signals": x.int()[0, :0]}, ValueError, "contiguous vector"),
        (lambda x: {"signals": ready(2, "meta")}, ValueError, "move signals"),
        (lambda x: {"pivot": 2}, ValueError, "from 0 to 1"),
        (lambda x: {"pivot": 0.0}, TypeError, "pivot"),
        (lambda x: {"timeout": math.inf}, ValueError, "finite"),
        (lambda x: {"timeout": None}, TypeError, "timeout"),
        (lambda x: {"a": x[None]}, ValueError, "matrix"),
        (lambda x: {"b": x[:, :8]}, ValueError, "8 columns"),
        (lambda x: {"b": x.half()}, TypeError, "cast b"),
        (lambda x: {"out": x[:4]}, ValueError, "out has shape"),
        (lambda x: {"out": x.clone().requires_grad_()}, ValueError, "gradient"),
    ],
)
def test_bad_arguments_are_named(change, error, message, device):
    x = randn(16, 16, device=device)
    with pytest.raises(error, match=message):
        async_matmul_nt(**{"a": x, "b": x, "signals": ready(2, device)} | change(x))
