"""4-bit weights as tensors: their rounding, their bytes and their products."""

import pytest
import support
import torch
from fp4_support import BLOCKS, both_formats, rounded, scales_for, stored_values, unpacked
from support import (
    BF16,
    E4M3,
    assert_product,
    assert_same_bits,
    assert_same_values,
    every_finite_bf16,
    varied,
)
from torch.utils.flop_counter import FlopCounterMode

import lineal


def quantized(x, format, **options):
    return lineal.quantize(x, format, role="weight", **options)


@both_formats
def test_every_bf16_value_is_rounded_as_gfloat_rounds_it(format):
    gfloat, formats = pytest.importorskip("gfloat"), pytest.importorskip("gfloat.formats")

    def nearest(kind, x):
        return torch.from_numpy(gfloat.round_ndarray(kind, x.numpy(), sat=True))

    values, block = every_finite_bf16("cpu"), BLOCKS[format]
    # Each value under a scale of 1 and under others, and then beside its like.
    small = values[values.abs() <= 6]
    small = small[: len(small) // (block - 1) * (block - 1)].view(-1, block - 1)
    cases = [torch.nn.functional.pad(small, (0, 1), value=top) for top in (6, 6.75, 7, 9)]
    for x in (*cases, values[values.abs() < 2.0**127].view(-1, block)):
        scales, copy = scales_for(x, format), quantized(x, format).rowwise
        elements = nearest(formats.format_info_ocp_e2m1, (x / scales).where(scales > 0, 0))
        assert_same_values(unpacked(copy.data), elements)
        assert_same_values(quantized(x, format).dequantize(torch.float64), elements * scales)
        if format == "nvfp4":
            divisor = copy.scale[0, -4:].view(torch.float32).double()
            wanted = x.abs().amax(1).double() * divisor / 6
            ours = copy.scale[:, 0].view(E4M3).double()
            assert_same_values(ours, nearest(formats.format_info_ocp_e4m3, wanted))


@both_formats
@pytest.mark.parametrize("shape", [(5, 64), (7, 101), (1, 1)], ids=str)
def test_the_bytes_are_laid_out_as_published_and_padded_with_zeros(format, shape, device):
    x, blocks = varied(*shape, device=device), -(-shape[1] // BLOCKS[format])
    data, scale, *_ = quantized(x, format).rowwise
    if format == "mxfp4":
        values = stored_values(data, scale.view(torch.uint8))
    else:
        factor = 1 / scale[:, -4:].contiguous().view(torch.float32).double()
        values = stored_values(data, scale[:, :blocks].view(E4M3), factor)
    assert data.shape == (shape[0], blocks * BLOCKS[format] // 2)
    assert_same_values(values[:, : shape[1]], rounded(x, format))
    assert not values[:, shape[1] :].any()


@both_formats
def test_values_survive_bf16_and_a_second_quantization(format, device):
    once = quantized(varied(40, 100, device=device), format)
    assert_same_values(quantized(once.dequantize(BF16), format).dequantize(), once.dequantize())


@both_formats
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_just_its_block(format, bad, device):
    x = torch.ones(3, 64, device=device)
    x[1, 3], x[2] = bad, 0
    expected = rounded(x.nan_to_num(1, 1), format).float()
    expected[1, : BLOCKS[format]] = torch.nan
    assert_same_values(quantized(x, format).dequantize(), expected)
    y = lineal.matmul_nt(x.new_zeros(1, 64), quantized(x, format))
    assert y.isnan().tolist() == [[False, True, False]]


@both_formats
def test_a_limit_saturates_and_out_is_refilled(format, device):
    x = varied(4, 64, device=device) * 8
    out = quantized(torch.zeros(4, 64, device=device), format, columnwise=True)
    quantized(x, format, columnwise=True, out=out)
    assert_same_values(out.T.dequantize(torch.float64), rounded(x.T, format))
    capped = quantized(x, format, amax_limit=1.5).dequantize(torch.float64)
    assert_same_values(capped, rounded(x.clamp(-1.5, 1.5), format))


@both_formats
@pytest.mark.parametrize("left", ["none", "fp8", "mxfp8"])
@pytest.mark.parametrize("sizes", [(9, 20, 100), (0, 4, 32), (3, 0, 32), (3, 4, 0)], ids=str)
def test_a_product_is_that_of_the_values(format, left, sizes, device):
    m, n, k = sizes
    x, weight = varied(m, k, device=device), varied(n, k, device=device)
    bias = torch.randn(n, device=device)
    with FlopCounterMode(display=False) as counter:
        y = lineal.matmul_nt(lineal.quantize(x, left), quantized(weight, format), bias)
    values = rounded(weight, format) if weight.numel() else weight.double()
    assert_product(y, support.rounded(x, left), values, bias)
    assert counter.get_total_flops() == 2 * m * n * (k + -k % BLOCKS[format])


@both_formats
@pytest.mark.gpu
def test_the_gpu_gives_every_bf16_value_the_bits_that_the_cpu_does(format, device, family):
    values = every_finite_bf16("cpu")
    for x in (values.view(-1, 128), values[torch.randperm(len(values))].view(-1, 128)):
        for part in (x, x.where(x.abs() < 7, 0), x.where(x.abs() < 2.0**-110, 0)):
            ours, theirs = (quantized(part.to(where), format).rowwise for where in (device, "cpu"))
            assert_same_bits(ours.data.cpu(), theirs.data)
            assert_same_bits(ours.scale.cpu(), theirs.scale)


@pytest.mark.parametrize("left", ["none", "fp8"])
@pytest.mark.parametrize("size", [-100, 0, 80])
def test_a_small_block_counts_where_its_large_neighbours_meet_zeros(left, size, device, family):
    x, weight = varied(40, 256, device=device), varied(72, 256, device=device) * 2.0**size
    x[:, 32:], weight[:, :32] = 0, weight[:, :32] * 2.0**-16
    y = lineal.matmul_nt(lineal.quantize(x, left), quantized(weight, "mxfp4"))
    assert_product(y, support.rounded(x, left), rounded(weight, "mxfp4"))
