"""The format "int8" on tensors."""

import math

import pytest
import torch
from int8_support import assert_codes, assert_product, error, rotated, rounded
from support import BF16, LAYOUTS, assert_same_bits, assert_within, laid_out, values_of, varied

import lineal


def int8(x, **options):
    return lineal.quantize(x, "int8", **options)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (3, 100), (256, 128), (130, 385)], ids=str)
def test_both_copies_are_the_rounded_rotation_of_the_padded_rows(shape, dtype, device):
    x = varied(*shape, device=device, dtype=dtype)
    q = int8(x, columnwise=True)
    assert_codes(*q.rowwise[:2], x)
    assert_codes(*q.columnwise[:2], x.T)
    assert error(q.dequantize(), x) < 0.01 and error(q.T.dequantize(), x.T) < 0.01


@pytest.mark.parametrize("layout", LAYOUTS)
def test_leading_dimensions_layouts_and_out_change_no_bit(layout, device):
    x = laid_out(varied(6, 200, device=device), layout)
    expected = int8(x.contiguous())
    out = int8(x.new_zeros(2, 3, 200), columnwise=True)
    address = out.rowwise.data.data_ptr()
    int8(x.unflatten(0, (2, 3)), columnwise=True, out=out)
    assert (out.rowwise.data.shape, out.rowwise.data.data_ptr()) == ((2, 3, 256), address)
    assert_same_bits(out.rowwise.data.flatten(0, 1), expected.rowwise.data)
    assert_same_bits(out.dequantize().flatten(0, 1), expected.dequantize())


def test_dequantize_undoes_the_rotation(device):
    q = int8(varied(5, 300, device=device))
    exact = rotated(q.rowwise.data.double() * q.rowwise.scale)[:, :300]
    assert_within(q.dequantize(), exact, exact.abs() * 2.0**-22 + 1e-12)


def test_an_outlier_costs_its_neighbours_less_than_without_a_rotation(device):
    x = torch.randn(16, 1024).to(device)
    x[:, 7] = 100
    plain = (x * 1.27).round() / 1.27
    assert error(int8(x).dequantize(), x) < error(plain, x) / 8


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_nan_or_an_infinity_spoils_its_row_and_no_other(value, device):
    x, w = varied(4, 200, device=device), varied(8, 200, device=device)
    clean = lineal.matmul_nt(int8(x), int8(w))
    x[2, 199] = value
    q = int8(x)
    y = lineal.matmul_nt(q, int8(w))
    assert q.rowwise.scale[2].isnan() and not q.rowwise.data[2].any()
    assert y[2].isnan().all() and q.dequantize()[2].isnan().all()
    assert_same_bits(y[[0, 1, 3]], clean[[0, 1, 3]])


def test_zeros_stay_zeros_and_a_limit_caps_the_rotated_row(device):
    assert not int8(torch.zeros(2, 70, device=device)).dequantize().any()
    x = varied(4, 256, device=device)
    q = int8(x, amax_limit=0.25)
    exact = rotated(x).clamp(-0.25, 0.25)
    assert (q.rowwise.data * q.rowwise.scale - exact).abs().max() <= 0.25 / 253


@pytest.mark.parametrize("shape", [(0, 5, 9), (3, 0, 9), (3, 5, 0)], ids=str)
def test_an_empty_side_gives_an_empty_or_zero_product(shape, device):
    m, n, k = shape
    y = lineal.matmul_nt(*(int8(torch.ones(rows, k, device=device)) for rows in (m, n)))
    assert y.shape == (m, n) and not y.any()


@pytest.mark.parametrize("shape", [(1, 40, 100), (17, 130, 256), (200, 136, 1000)], ids=str)
def test_a_product_is_exact_in_every_mode(shape, family, device):
    m, n, k = shape
    x, w, bias = (varied(*size, device=device) for size in ((m, k), (n, k), (1, n)))
    a, b = int8(x), int8(w)
    assert_product(lineal.matmul_nt(a, b, bias[0]), x, w, bias[0])
    sums = (a.rowwise.data.cpu().long() @ b.rowwise.data.cpu().long().T).float().to(device)
    for mode in ("precise", "fast", "exact"):
        y = lineal.matmul_nt(a, b, out_dtype=torch.float32, accumulate=mode)
        assert_same_bits(y, sums * (a.rowwise.scale * b.rowwise.scale.T))


def test_a_sum_that_would_overflow_int32_is_cut_up(device):
    x = torch.zeros(2, 300_032, device=device)
    x[:, ::128] = 1
    q = int8(x)
    assert (q.rowwise.data == 127).all()
    torch.testing.assert_close(lineal.matmul_nt(q, q), x @ x.T, rtol=1e-6, atol=0)


@pytest.mark.parametrize("other", ["none", "fp8", "fp8-block", "mxfp8"])
def test_beside_another_format_it_counts_by_its_values(other, device):
    x, w = varied(20, 200, device=device), varied(30, 200, device=device)
    a, b = lineal.quantize(x, other), int8(w)
    left, right = values_of(a), rotated(rounded(w)[0])[:, :200]
    bound = 2.0**-7 * (left.abs() @ right.abs().T)
    assert_within(lineal.matmul_nt(a, b), left @ right.T, bound)
    assert_within(lineal.matmul_nt(b, a), right @ left.T, bound.T)


def test_padding_hides_no_mismatch_of_widths(device):
    a, b = (int8(varied(4, width, device=device)) for width in (100, 128))
    with pytest.raises(ValueError, match="128 columns but a has 100"):
        lineal.matmul_nt(a, b)


@pytest.mark.parametrize("size", [1e-8, 1e5])
def test_beside_fp16_it_keeps_its_range(size, device):
    x, w = torch.randn(40, 128).to(device) * size, torch.randn(72, 128).to(device, torch.float16)
    y = lineal.matmul_nt(int8(x), w, out_dtype=torch.float32)
    assert error(y, x.double() @ w.double().T) < 0.02
