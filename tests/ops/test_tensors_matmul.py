"""`matmul_nt`, against the dequantized operands in float64."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    DOMINATED_TOLERANCE,
    E4M3,
    E8M0,
    FORMATS,
    LAYOUTS,
    assert_all,
    assert_matmul,
    assert_same_bits,
    assert_same_values,
    every_format,
    every_kernel,
    laid_out,
    moved,
    ones,
    randn,
    values_of,
    varied,
)

import lineal


def operands(x, weight, format):
    return lineal.quantize(x, format), lineal.quantize(weight, format, role="weight")


def operands_from_cpu(x, weight, format, device):
    """For unusual shapes, each of which would compile a quantizer of its own."""
    return [moved(q, device) for q in operands(x, weight, format)]


def product(x, weight, format, bias=None, **options):
    return lineal.matmul_nt(*operands(x, weight, format), bias, **options)


@every_format
@every_kernel
def test_every_element_is_within_the_tolerance(format, rows, device, family):
    x, weight = varied(rows, 1024, device="cpu"), varied(384, 1024, device="cpu")
    a, b = operands_from_cpu(x, weight, format, device)
    y = lineal.matmul_nt(a, b)
    assert (y.dtype, y.device) == (BF16, device)
    assert_matmul(y, a, b)
    assert_same_bits(lineal.matmul_nt(a, b), y)


@every_format
@pytest.mark.parametrize("rows", [17, 273])
def test_ragged_sizes_with_a_bias_are_within_the_tolerance(format, rows, device, family):
    a, b = operands(varied(rows, 250, device=device), varied(250, 250, device=device), format)
    bias = 8 * randn(250, device=device)
    assert_matmul(lineal.matmul_nt(a, b, bias), a, b, bias)


@every_format
@pytest.mark.parametrize("shape", [(1, 250, 250), (17, 1, 250), (273, 1, 250), (65, 250, 1)])
def test_a_size_of_one_works(format, shape, device):
    m, n, k = shape
    x, weight = varied(m, k, device="cpu"), varied(n, k, device="cpu")
    a, b = operands_from_cpu(x, weight, format, device)
    bias = randn(n, device=device)
    assert_matmul(lineal.matmul_nt(a, b, bias), a, b, bias)


@every_format
@given(m=st.integers(1, 300), n=st.integers(1, 300), k=st.integers(1, 600))
def test_any_shape_is_within_the_tolerance(format, device, m, n, k):
    torch.manual_seed(0)
    x, weight = varied(m, k, device="cpu"), varied(n, k, device="cpu")
    a, b = operands_from_cpu(x, weight, format, device)
    bias = randn(n, device=device)
    assert_matmul(lineal.matmul_nt(a, b, bias), a, b, bias)


@every_format
@every_kernel
def test_one_signed_data_over_a_long_sum_is_within_the_tolerance(format, rows, device, family):
    x, weight = torch.rand(rows, 16384).to(BF16), torch.rand(128, 16384).to(BF16)
    a, b = operands_from_cpu(x, weight, format, device)
    assert_matmul(lineal.matmul_nt(a, b), a, b)


@every_format
@every_kernel
def test_a_dominant_product_is_within_the_wider_tolerance(format, rows, device, family):
    x, weight = (torch.rand(n, 128).to(device, BF16) for n in (rows, 128))
    x[:, 0] = weight[:, 0] = 100
    a, b = operands(x, weight, format)
    assert_matmul(lineal.matmul_nt(a, b), a, b, tolerance=DOMINATED_TOLERANCE)


@every_format
@every_kernel
def test_small_integers_with_power_of_two_scales_are_exact(format, rows, device):
    a, b = operands_from_cpu(torch.ones(rows, 384), torch.ones(256, 384), format, device)
    for q in (a, b):
        q.rowwise.data.copy_(torch.randint(-3, 4, q.shape).float().to(E4M3))
        scale = q.rowwise.scale
        scale.copy_(torch.exp2(torch.randint(-1, 2, scale.shape).float()).to(scale.dtype))
    assert_same_values(lineal.matmul_nt(a, b), (values_of(a) @ values_of(b).T).float())


@every_format
@every_kernel
def test_exact_accumulation_loses_no_more_than_fp32_does(format, rows, device):
    x, weight = torch.rand(rows, 384), torch.rand(256, 384)
    x[:, :32] *= 2.0**-7
    x[:, 40] = 30
    a, b = operands_from_cpu(x, weight, format, device)
    y = lineal.matmul_nt(a, b, accumulate="exact")
    assert_matmul(y, a, b, accumulate="exact", tolerance=2.0**-15)


@every_format
@every_kernel
def test_fast_accumulation_is_within_the_tolerance_on_normal_data(format, rows, device):
    x, weight = randn(rows, 1024, device="cpu"), randn(384, 1024, device="cpu")
    a, b = operands_from_cpu(x, weight, format, device)
    assert_matmul(lineal.matmul_nt(a, b, accumulate="fast"), a, b)


# "mxfp8-ocp" differs from "mxfp8" only in how it is made.
@pytest.mark.parametrize(
    ("left", "right"), list(itertools.permutations([*FORMATS[:4], "plain"], 2))
)
@every_kernel
def test_operands_may_differ_in_format(left, right, rows, device):
    x, weight = varied(rows, 384, device="cpu"), varied(256, 384, device="cpu")
    a, b = (
        matrix.to(device)
        if format == "plain"
        else moved(lineal.quantize(matrix, format, role=role), device)
        for matrix, format, role in ((x, left, "activation"), (weight, right, "weight"))
    )
    assert_matmul(lineal.matmul_nt(a, b), a, b)


@pytest.mark.parametrize("roles", [("weight", "activation"), ("activation", "activation")])
def test_blocks_of_either_role_may_stand_on_either_side(roles, device, family):
    a, b = (lineal.quantize(varied(273, 250, device=device), "fp8-block", role=r) for r in roles)
    assert_matmul(lineal.matmul_nt(a, b), a, b)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
@every_kernel
def test_a_plain_operand_is_used_as_it_is(dtype, rows, device):
    # Each element lies just under a tie of bf16, so a detour through it loses 2^-8 of the sum.
    x = torch.full((rows, 128), 1 + 2.0**-8 - 2.0**-10, device=device).to(dtype)
    b = lineal.quantize(ones(128, 128, device=device))
    y = lineal.matmul_nt(x, b)
    assert y.dtype == dtype
    assert_matmul(y, x, b)


def test_unquantized_operands_of_two_dtypes_work(device):
    a = lineal.quantize(randn(16, 128, device=device), "none")
    b, bias = randn(128, 128, device=device, dtype=torch.float32), randn(128, device=device)
    y = lineal.matmul_nt(a, b, bias)
    assert y.dtype == BF16
    assert_matmul(y, a, b, bias)


@every_kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_out_dtype_and_a_strided_bias_of_another_dtype_are_honoured(dtype, rows, device):
    a, b = operands(varied(rows, 128, device=device), varied(128, 128, device=device), "fp8")
    bias = randn(256, device=device, dtype=torch.float32)[1::2]
    y = lineal.matmul_nt(a, b, bias, out_dtype=dtype)
    assert y.dtype == dtype
    assert_matmul(y, a, b, bias)


@every_format
def test_a_transposed_weight_gives_the_bits_of_its_contiguous_copy(format, device):
    m, n, k = (4096, 2048, 1024) if device.type == "cuda" else (512, 256, 128)
    x, weight = randn(m, k, device=device), randn(k, n, device=device).T
    a, b = operands(x, weight, format)
    y = lineal.matmul_nt(a, b)
    assert_same_bits(y, product(x, weight.contiguous(), format))
    assert_matmul(y, a, b)


@every_format
@every_kernel
@pytest.mark.parametrize("layout", ["transposed", "sliced", "stepped", "offset"])
def test_data_and_scales_may_have_any_strides(format, rows, layout, device):
    a, b = operands(varied(rows, 128, device=device), varied(128, 128, device=device), format)
    expected = lineal.matmul_nt(a, b)
    for q in (a, b):
        data, scale = (laid_out(part, layout) for part in (q.rowwise.data, q.rowwise.scale))
        q.rowwise = q.rowwise._replace(data=data, scale=scale)
    assert_same_bits(lineal.matmul_nt(a, b), expected)


@every_kernel
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_plain_operand_may_have_any_strides(rows, layout, device):
    x = laid_out(varied(rows, 128, device=device), layout)
    b = lineal.quantize(varied(128, 128, device=device))
    assert_same_bits(lineal.matmul_nt(x, b), lineal.matmul_nt(x.contiguous(), b))


@every_format
@every_kernel
def test_out_full_of_nan_leaves_no_trace(format, rows, device, family):
    out = ones(rows, 128, device=device) * math.nan
    y = product(ones(rows, 128, device=device), ones(128, 128, device=device), format, out=out)
    assert y is out
    assert_all(out, 128)


@pytest.mark.parametrize("rows", [17, 273])
@pytest.mark.parametrize("layout", ["transposed", "sliced", "stepped", "offset"])
def test_out_may_be_a_view_and_nothing_beside_it_is_written(rows, layout, device, family):
    a, b = operands(varied(rows, 250, device=device), varied(250, 250, device=device), "fp8")
    bias = randn(250, device=device)
    out = laid_out(ones(rows, 250, device=device), layout)
    lineal.matmul_nt(a, b, bias, out=out)
    assert_matmul(out, a, b, bias)
    assert (~out._base.isnan()).sum() == out.numel()


@every_kernel
def test_out_may_be_an_operand(rows, device):
    x, b = varied(rows, 128, device=device), lineal.quantize(varied(128, 128, device=device))
    expected = lineal.matmul_nt(x, b)
    assert_same_bits(lineal.matmul_nt(x, b, out=x), expected)


def test_a_backward_that_saved_out_notices_the_write(device):
    out, factor = ones(16, 128, device=device), ones(16, 128, device=device).requires_grad_()
    loss = (out * factor).sum()
    product(ones(16, 128, device=device), ones(128, 128, device=device), "fp8", out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8-ocp"])
@every_kernel
def test_bytes_after_the_mxfp8_scales_are_not_read(format, rows, device, family):
    x, weight = ones(rows, 160, device="cpu"), ones(128, 160, device="cpu")
    a, b = operands_from_cpu(x, weight, format, device)
    for q in (a, b):
        scale = q.rowwise.scale.view(torch.uint8)
        memory = torch.cat([scale.flatten(), scale.new_full((4096,), 0xFF)])
        q.rowwise = q.rowwise._replace(scale=memory[: scale.numel()].view(-1, 5).view(E8M0))
    assert_all(lineal.matmul_nt(a, b), 160)


@every_format
@every_kernel
def test_zeros_give_zero(format, rows, device, family):
    x, weight = ones(rows, 128, device=device), ones(128, 128, device=device)
    x[3] = 0
    y = product(x, weight, format)
    assert not y[3].any()
    assert_all(torch.cat([y[:3], y[4:]]), 128)
    assert not product(x, weight * 0, format).any()


@every_format
@every_kernel
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_or_infinity_spoils_just_the_outputs_it_feeds(format, rows, poison, device, family):
    x, weight = ones(rows, 128, device=device), ones(128, 128, device=device)
    x[3, 70] = poison
    y = product(x, weight, format)
    assert y[3].isnan().all()
    assert_all(torch.cat([y[:3], y[4:]]), math.nan if format == "fp8-tensor" else 128)

    weight[5, 70] = poison
    a, b = operands(torch.ones_like(x), weight, format)
    y = lineal.matmul_nt(a, b)
    assert y[:, 5].isnan().all()
    assert_matmul(y, a, b)


@every_format
@every_kernel
@pytest.mark.parametrize(("left", "right"), [(1e-30, 1), (1e30, 1), (1e30, 1e-30), (1e-30, 1e30)])
def test_tiny_and_huge_values_survive(format, rows, left, right, device, family):
    x, weight = ones(rows, 128, device=device) * left, ones(128, 128, device=device) * right
    a, b = operands(x, weight, format)
    y = lineal.matmul_nt(a, b)
    assert_matmul(y, a, b)
    assert y[0, 0].item() == pytest.approx(128 * left * right, rel=0.2, abs=0)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8-ocp"])
@every_kernel
@pytest.mark.parametrize("side", ["a", "b"])
def test_an_mxfp8_outlier_does_not_flush_the_other_blocks(format, rows, side, device, family):
    x, weight = ones(rows, 128, device=device), ones(128, 128, device=device)
    spiked, blind = (x, weight) if side == "a" else (weight, x)
    spiked[0, 0], blind[:, 0] = 2**20, 0
    y = product(x, weight, format)
    y = y if side == "a" else y.T
    assert_all(y[0], 96)
    assert_all(y[1:], 127)


@every_kernel
def test_mxfp8_blocks_of_very_different_size_are_within_the_tolerance(rows, device, family):
    # The sizes cancel, so that every block matters to the sum.
    sizes = torch.exp2(torch.randint(-40, 40, (32,)).float()).repeat_interleave(32)
    x, weight = torch.randn(rows, 1024) * sizes, torch.randn(384, 1024) / sizes
    a, b = operands_from_cpu(x.to(BF16), weight.to(BF16), "mxfp8", device)
    assert_matmul(lineal.matmul_nt(a, b), a, b)


@every_format
@pytest.mark.parametrize("leading", [(), (2, 4, 2)], ids=str)
def test_leading_dimensions_are_kept(format, leading, device):
    a, b = operands(randn(*leading, 128, device=device), randn(128, 128, device=device), format)
    y = lineal.matmul_nt(a, b)
    assert_matmul(y, a, b)
    assert_same_bits(lineal.matmul_nt(a, b, out=torch.empty_like(y)), y)


@every_format
@pytest.mark.parametrize(
    "shape", [(0, 128, 128), (16, 0, 128), (16, 128, 0), (256, 128, 0)], ids=str
)
def test_empty_sizes_give_what_torch_gives(format, shape, device, family):
    m, n, k = shape
    x, weight, bias = ones(m, k, device=device), ones(n, k, device=device), randn(n, device=device)
    assert_same_values(product(x, weight, format, bias), bias.expand(m, n))
    assert_same_values(product(x, weight, format), x.new_zeros(m, n))


@every_format
def test_columnwise_copies_give_the_product_of_the_transposes(format, device):
    a, b = (lineal.quantize(varied(256, 128, device=device), format, columnwise=True) for _ in "ab")
    assert_matmul(lineal.matmul_nt(a.T, b.T), a.T, b.T)


@every_format
def test_autocast_changes_nothing(format, device):
    a, b = operands(varied(16, 128, device=device), varied(128, 128, device=device), format)
    expected = lineal.matmul_nt(a, b)
    with torch.autocast(device.type, torch.float16):
        assert_same_bits(lineal.matmul_nt(a, b), expected)


@pytest.mark.gpu
def test_an_output_past_two_to_the_31_elements_is_filled(device):
    x, weight = ones(32769, 128, device=device), ones(65536, 128, device=device)
    out = torch.empty(32769, 65536, dtype=BF16, device=device)
    for format in FORMATS[:4]:
        product(x, weight, format, out=out.fill_(math.nan))
        assert [extreme.item() for extreme in out.aminmax()] == [128, 128], format
    del out
    torch.cuda.empty_cache()


@pytest.mark.gpu
@every_format
@every_kernel
def test_work_runs_on_the_current_stream(format, rows, device):
    x, weight = ones(rows, 128, device=device), ones(128, 128, device=device)
    product(x, weight, format)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # A kernel on any other stream would read x before it is doubled.
        torch.cuda._sleep(20_000_000)
        y = product(x.mul_(2), weight, format)
    stream.synchronize()
    assert_all(y, 256)


@pytest.mark.gpu
@every_format
@every_kernel
def test_the_host_never_waits_for_the_gpu(format, rows, device):
    x, weight = ones(rows, 128, device=device), ones(128, 128, device=device)
    product(x, weight, format)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = product(x, weight, format)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all(y, 128)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_format
@every_kernel
def test_work_runs_on_the_device_of_its_tensors(format, rows):
    y = product(ones(rows, 128, device="cuda:1"), ones(128, 128, device="cuda:1"), format)
    assert (y.device.index, torch.cuda.current_device()) == (1, 0)
    assert_all(y, 128)


def quantized(*shape, device="cpu", **options):
    return lineal.quantize(torch.ones(shape, device=device), **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": quantized(8, 250)}, ValueError, "250 columns.*32"),
        ({"b": quantized(2, 8, 32)}, ValueError, "matrix"),
        ({"b": quantized(8, 32, device="meta")}, ValueError, "meta.*cpu"),
        ({"a": quantized(4, 32, rowwise=False, columnwise=True)}, ValueError, "a has no rowwise"),
        ({"b": quantized(32, 8).T}, ValueError, "b has no rowwise.*columnwise=True"),
        ({"a": None}, TypeError, "NoneType"),
        ({"a": torch.tensor(1.0)}, ValueError, "dimension"),
        ({"a": torch.ones(4, 32).to(E4M3)}, TypeError, "float8"),
        ({"bias": torch.ones(4)}, ValueError, r"bias.*\(4,\).*8"),
        ({"bias": torch.ones(8, dtype=torch.int32)}, TypeError, "bias.*int32"),
        ({"bias": torch.ones(8, device="meta")}, ValueError, "bias.*meta"),
        ({"out": torch.ones(8, 4)}, ValueError, r"\(8, 4\).*\(4, 8\)"),
        ({"out": torch.ones(4, 8, device="meta")}, ValueError, "out.*meta"),
        ({"out": torch.ones(4, 8, requires_grad=True)}, ValueError, "gradient"),
        ({"out": torch.ones(4, 8), "out_dtype": BF16}, TypeError, "out_dtype"),
        ({"out_dtype": torch.int8}, TypeError, "int8"),
        ({"accumulate": "quick"}, ValueError, "'quick'.*'precise'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        lineal.matmul_nt(**{"a": quantized(4, 32), "b": quantized(8, 32), **arguments})


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"scale": None}, "scale is missing"),
        ({"scale": torch.ones(3, 1)}, r"scale.*\(3, 1\).*\(4, 1\)"),
        ({"scale": torch.ones(4, 1, dtype=BF16)}, "scale.*bfloat16"),
        ({"scale": torch.ones(4, 1, device="meta")}, "scale.*meta"),
        ({"data": torch.ones(4, 32)}, "data.*float32"),
    ],
)
def test_replaced_data_or_scales_are_checked_before_a_kernel_reads_them(part, message):
    a = quantized(4, 32)
    a.rowwise = a.rowwise._replace(**part)
    with pytest.raises(ValueError, match=message):
        lineal.matmul_nt(a, quantized(8, 32))
