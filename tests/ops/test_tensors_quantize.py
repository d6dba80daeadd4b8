"""`quantize` and `QuantizedTensor`."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    E4M3,
    FORMATS,
    LAYOUTS,
    assert_quantized,
    assert_same_bits,
    assert_same_copies,
    assert_same_values,
    every_finite_bf16,
    every_format,
    laid_out,
    ones,
    randn,
    scale_edges,
    scale_values,
    values_of,
    varied,
)

import lineal

every_scaling = pytest.mark.parametrize(
    ("format", "role"), [*((format, "activation") for format in FORMATS), ("fp8-block", "weight")]
)
REQUESTS = [
    {"rowwise": True, "columnwise": False},
    {"rowwise": False, "columnwise": True},
    {"rowwise": True, "columnwise": True},
]


def both(x, format, role="activation", **options):
    return lineal.quantize(x, format, role=role, columnwise=True, **options)


@every_scaling
@pytest.mark.parametrize("shape", [(256, 128), (273, 250)], ids=str)
def test_both_copies_have_the_documented_bits(format, role, shape, device, family):
    x = varied(*shape, device=device)
    assert_quantized(both(x, format, role), x)


@every_scaling
def test_each_copy_alone_has_the_bits_that_it_has_beside_the_other(format, role, device):
    x = varied(256, 128, device=device)
    together = both(x, format, role)
    rows = lineal.quantize(x, format, role=role)
    columns = lineal.quantize(x, format, role=role, rowwise=False, columnwise=True)
    assert rows.columnwise is None and columns.rowwise is None
    rows.columnwise = columns.columnwise
    assert_same_copies(rows, together)


@every_scaling
def test_every_finite_bf16_value_rounds_as_documented(format, role, device, family):
    # In order of their bits, neighbours are alike and each block's amax is another value.
    values = every_finite_bf16(device)
    x = torch.cat([values, values.new_zeros(256)]).view(512, 128)
    assert_quantized(both(x, format, role), x)


@every_format
def test_every_bf16_value_that_e4m3_spans_rounds_to_nearest_even(format, device, family):
    values = every_finite_bf16(device)
    x = torch.cat([values.clamp(-448, 448), values.new_zeros(256)]).view(4096, 16)
    x = torch.cat([x, torch.full_like(x, 448)], 1).view(1024, 128)
    q = lineal.quantize(x, format)
    assert (scale_values(q.rowwise.scale) == 1).all()
    assert_quantized(q, x)


@every_format
def test_fp32_amax_at_the_edges_of_the_scale_range_is_scaled_as_documented(format, device):
    x = (scale_edges()[:, None] * torch.linspace(-1, 0.9, 128)).to(device)
    assert_quantized(both(x, format), x)


@every_format
def test_fp16_is_read_without_loss(format, device):
    x = varied(256, 128, device=device, dtype=torch.float16)
    x[0], x[1] = 65504, 2.0**-24
    assert_quantized(both(x, format), x)


@pytest.mark.parametrize(
    ("format", "shape"),
    [("fp8", (48, 16384)), ("fp8", (3, 70001)), ("fp8", (20001, 40)), ("fp8-tensor", (1100, 2050))],
    ids=str,
)
def test_an_amax_in_the_last_element_of_a_long_matrix_is_found(format, shape, device):
    x = randn(*shape, device=device)
    x[-1, -1] = -100
    assert_quantized(both(x, format), x)


@every_format
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_gives_the_bits_of_its_contiguous_copy(format, layout, device):
    x = laid_out(varied(256, 128, device=device), layout)
    assert_same_copies(both(x, format, "weight"), both(x.contiguous(), format, "weight"))


@every_format
@given(
    leading=st.lists(st.integers(1, 20), max_size=2),
    columns=st.integers(1, 300),
    layout=st.sampled_from(LAYOUTS),
    role=st.sampled_from(["activation", "weight"]),
    copies=st.sampled_from(REQUESTS),
)
def test_any_shape_and_strides_give_the_documented_bits(
    format, device, leading, columns, layout, role, copies
):
    torch.manual_seed(0)
    matrix = laid_out(varied(math.prod(leading), columns, device=device), layout)
    x = matrix.view(*leading, columns)
    assert_quantized(lineal.quantize(x, format, role=role, **copies), x)


@every_format
def test_a_row_of_three_is_scaled_like_any_other(format, device):
    q = lineal.quantize(torch.tensor([1, 2, 4], dtype=BF16, device=device), format)
    largest = 256 if format.startswith("mxfp8") else 448
    assert q.rowwise.data.float().tolist() == [largest / 4, largest / 2, largest]


@pytest.mark.parametrize(
    ("format", "role", "rowwise", "columnwise"),
    [
        ("fp8", "activation", (3, 91, 1), (250, 1)),
        ("fp8-tensor", "activation", (1, 1), (1, 1)),
        ("fp8-block", "activation", (3, 91, 2), (250, 3)),
        ("fp8-block", "weight", (3, 2), (2, 3)),
        ("mxfp8", "weight", (3, 91, 8), (250, 9)),
    ],
)
def test_leading_dimensions_count_as_rows(format, role, rowwise, columnwise, device):
    x = varied(273, 250, device=device).view(91, 3, 250).transpose(0, 1)
    q = both(x, format, role)
    assert (q.rowwise.scale.shape, q.columnwise.scale.shape) == (rowwise, columnwise)
    assert_quantized(q, x)


@every_scaling
@pytest.mark.parametrize("shape", [(0, 128), (16, 0), (0, 0), (0,), (2, 0, 128)], ids=str)
def test_an_empty_tensor_keeps_its_shape_and_has_no_nan_scale(format, role, shape, device):
    q = both(ones(*shape, device=device), format, role)
    assert q.dequantize().shape == q.rowwise.data.shape == shape
    for copy in (q.rowwise, q.columnwise):
        assert scale_values(copy.scale).isfinite().all()


@every_scaling
def test_zeros_get_the_smallest_scale(format, role, device, family):
    q = both(torch.zeros(256, 128, dtype=BF16, device=device), format, role)
    for copy in (q.rowwise, q.columnwise):
        assert not copy.data.float().any()
        assert (scale_values(copy.scale) == 2.0 ** (-127 if "mx" in format else -126)).all()


@every_scaling
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_nan_or_infinity_makes_the_scale_of_its_block_nan(format, role, poison, device, family):
    x = varied(273, 250, device=device)
    x[130, 249] = poison
    q = both(x, format, role)
    for copy in (q.rowwise, q.columnwise):
        assert scale_values(copy.scale).isnan().sum() == 1
    assert_quantized(q, x)


@every_scaling
def test_amax_limit_saturates_what_lies_above_it(format, role, device):
    x = varied(256, 128, device=device)
    q = both(x, format, role, amax_limit=1.7)
    assert values_of(q).abs().max() <= 1.75 < x.abs().max()
    assert_quantized(q, x, amax_limit=1.7)


@every_format
def test_amax_limit_does_not_hide_an_infinity(format, device):
    x = varied(256, 128, device=device)
    x[3, 5] = math.inf
    assert scale_values(both(x, format, amax_limit=1.7).rowwise.scale).isnan().sum() == 1


@every_scaling
def test_dequantize_is_data_times_scale(format, role, device, family):
    q = both(varied(273, 250, device=device), format, role)
    assert_same_values(q.dequantize(), values_of(q).float())


@every_format
@pytest.mark.parametrize("dtype", [BF16, torch.float64], ids=str)
def test_dequantize_gives_the_dtype_asked_for_and_keeps_nan(format, dtype, device):
    x = varied(256, 128, device=device)
    x[0] *= 2.0**-125
    if format != "fp8-tensor":
        x[5, 7] = math.inf
    q = lineal.quantize(x, format)
    assert_same_values(q.dequantize(dtype), values_of(q).float().to(dtype))


@every_format
def test_a_columnwise_copy_alone_dequantizes_to_the_original_shape(format, device):
    x = varied(273, 250, device=device).view(3, 91, 250)
    q = lineal.quantize(x, format, rowwise=False, columnwise=True)
    assert_same_values(q.dequantize(), values_of(q.T).T.reshape(x.shape).float())


@every_format
def test_the_transpose_swaps_the_copies(format, device):
    x = varied(256, 128, device=device)
    q = both(x, format)
    assert q.T.rowwise.data.data_ptr() == q.columnwise.data.data_ptr()
    assert_quantized(q.T, x.T)


def test_the_format_none_keeps_the_values_in_memory_of_its_own(device):
    x = randn(16, 128, device=device)
    original = x.clone()
    q = both(x, "none")
    assert_same_bits(q.dequantize(BF16), x)
    both(-x, "none", out=q)
    assert_same_bits(q.columnwise.data, -original.T)
    assert_same_bits(x, original)


@every_format
def test_no_gradient_flows_through_quantize(format, device):
    q = lineal.quantize(randn(256, 128, device=device).requires_grad_(), format)
    assert not (q.rowwise.data.requires_grad or q.dequantize().requires_grad)


@every_format
@pytest.mark.parametrize(("before", "after"), list(itertools.product(REQUESTS, REQUESTS)))
def test_out_ends_with_exactly_the_copies_asked_for(format, before, after, device):
    q = lineal.quantize(varied(256, 128, device=device), format, **before)
    kept = {name: getattr(q, name) for name in before if before[name] and after[name]}
    x = varied(256, 128, device=device)
    assert lineal.quantize(x, format, out=q, **after) is q
    assert_same_copies(q, lineal.quantize(x, format, **after))
    for name, copy in kept.items():
        assert getattr(q, name).data.data_ptr() == copy.data.data_ptr()
        assert getattr(q, name).scale.data_ptr() == copy.scale.data_ptr()


@every_scaling
@pytest.mark.parametrize("shape", [(2, 128, 128), (3, 91, 250)], ids=str)
def test_out_full_of_nan_is_overwritten_in_place(format, role, shape, device):
    q = both(ones(*shape, device=device) * math.nan, format, role)
    held = lineal.QuantizedTensor(**vars(q))
    x = randn(*shape, device=device)
    both(x, format, role, out=q)
    assert_quantized(held, x)


@every_format
def test_out_writes_nothing_beside_its_own_elements(format, device):
    x = varied(273, 250, device=device)
    q = lineal.quantize(x, format)
    canvas = torch.full((275, 256), 7, dtype=torch.uint8, device=device)
    q.rowwise = q.rowwise._replace(data=canvas.view(E4M3)[1:-1, :250])
    assert_quantized(lineal.quantize(x, format, out=q), x)
    canvas[1:-1, :250] = 7
    assert (canvas == 7).all()


@every_format
def test_out_made_in_inference_mode_can_be_refilled_outside_it(format, device):
    for shape in ((256, 128), (273, 250)):
        with torch.inference_mode():
            q = lineal.quantize(ones(*shape, device=device), format)
        x = varied(*shape, device=device)
        assert_quantized(both(x, format, out=q), x)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (16, {"format": "fp8-block"}, r"\(256, 128\).*\(16, 128\)"),
        (256, {"format": "mxfp8"}, "'fp8-block'.*'mxfp8'"),
        (256, {"format": "fp8-block", "role": "weight"}, "role"),
    ],
)
def test_a_mismatched_out_is_refused_and_left_as_it_was(rows, options, message, device):
    x = varied(256, 128, device=device)
    q = both(x, "fp8-block")
    with pytest.raises(ValueError, match=message):
        lineal.quantize(ones(rows, 128, device=device), out=q, **options)
    assert q.columnwise is not None
    assert_quantized(q, x)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "fp4"}, ValueError, "'fp4'.*'mxfp8'"),
        ({"format": None}, TypeError, "format"),
        ({"role": "gradient"}, ValueError, "'gradient'.*'activation'"),
        ({"x": [1.0]}, TypeError, "list"),
        ({"x": torch.ones(4, dtype=torch.int64)}, TypeError, "int64"),
        ({"x": torch.ones(4, dtype=torch.float64)}, TypeError, "float64"),
        ({"x": torch.ones(4).to(E4M3)}, TypeError, "float8"),
        ({"x": torch.eye(4).to_sparse()}, TypeError, "sparse"),
        ({"x": torch.tensor(1.0)}, ValueError, "dimension"),
        ({"rowwise": False}, ValueError, "no copy"),
        ({"amax_limit": 0}, ValueError, "amax_limit"),
        ({"amax_limit": math.nan}, ValueError, "amax_limit"),
        ({"amax_limit": torch.tensor(1.0)}, TypeError, "amax_limit"),
        ({"out": torch.ones(4, 4)}, TypeError, "out is a Tensor"),
        ({"out": lineal.quantize(torch.ones(4, 4, device="meta"))}, ValueError, "meta.*cpu"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        lineal.quantize(**{"x": torch.ones(4, 4), **arguments})


def test_dequantize_refuses_an_integer_dtype():
    with pytest.raises(TypeError, match="int8"):
        lineal.quantize(torch.ones(4, 4)).dequantize(torch.int8)


@pytest.mark.parametrize("format", ["none", "fp8"])
def test_dequantized_values_outlive_a_refill(format, device):
    x = torch.ones(4, 32, device=device)
    q = lineal.quantize(x, format)
    values = q.dequantize()
    lineal.quantize(2 * x, format, out=q)
    torch.testing.assert_close(values, x)
