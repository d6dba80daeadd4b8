"""The numerics against outside oracles, and the bound on rebasing."""

import math

import pytest
import torch
from support import (
    BF16,
    E4M3,
    as_matrix,
    assert_same_bits,
    assert_same_values,
    block_amax,
    block_shape,
    every_finite_bf16,
    every_format,
    scale_edges,
    scale_values,
    spread,
    values_of,
    varied,
)

import lineal
from lineal.core import reference


def bf16_blocks():
    """Blocks of 32 in which every finite bf16 value is the amax once, and a lesser element once."""
    values = every_finite_bf16("cpu")
    as_amax = values[:, None].float() * torch.linspace(1, -0.9, 32)
    shuffled = values[values.float().abs().argsort(stable=True)].view(-1, 32, 4).transpose(1, 2)
    return torch.cat([as_amax.to(BF16), shuffled.reshape(-1, 32)])


def fp32_blocks():
    return scale_edges()[:, None] * torch.linspace(1, -0.9, 32)


def bf16_beside_448():
    """At a scale of one, every bf16 value that E4M3 spans is rounded as it stands."""
    values = every_finite_bf16("cpu").clamp(-448, 448).view(-1, 16)
    return torch.cat([values, torch.full_like(values, 448)], 1)


def quantized_blocks(x, format, device):
    """The data and the scales of blocks of 32, computed in rows of 128 on `device`."""
    copy = lineal.quantize(x.view(-1, 128).to(device), format).rowwise
    return copy.data.cpu().view(-1, 32), scale_values(copy.scale).cpu().reshape(-1, 1)


@every_format
@pytest.mark.parametrize(
    "blocks",
    [lambda: every_finite_bf16("cpu"), bf16_beside_448, fp32_blocks],
    ids=["bf16", "bf16 unscaled", "fp32 edges"],
)
def test_elements_round_as_in_gfloat(format, blocks, device):
    gfloat = pytest.importorskip("gfloat")
    formats = pytest.importorskip("gfloat.formats")
    x = blocks().reshape(-1, 128)
    copy = lineal.quantize(x.to(device), format).rowwise
    inverse = (1 / as_matrix(scale_values(copy.scale)).cpu()).float()
    scaled = x.float() * spread(inverse, block_shape(format, "activation", *x.shape), x.shape)
    expected = gfloat.round_ndarray(formats.format_info_ocp_e4m3, scaled.double().numpy(), sat=True)
    assert_same_values(copy.data.float().double(), torch.from_numpy(expected))


def test_ocp_scales_are_those_of_gfloat_over_their_whole_range(device):
    gfloat = pytest.importorskip("gfloat")
    x = fp32_blocks()
    expected = [float(gfloat.compute_scale_amax(8, block)) for block in x.double().numpy()]
    assert quantized_blocks(x, "mxfp8-ocp", device)[1].flatten().tolist() == expected


def test_the_mxfp8_scale_is_the_smallest_that_saturates_no_bf16_value(device):
    x = bf16_blocks()
    scale = quantized_blocks(x, "mxfp8", device)[1]
    largest = x.double().abs().amax(1, keepdim=True) / scale
    assert (largest <= 448).all()
    assert ((largest > 224) | (scale == 2.0**-127)).all()


@pytest.mark.parametrize(("format", "mode"), [("mxfp8", "RCEIL"), ("mxfp8-ocp", "FLOOR")])
def test_mxfp8_has_the_bits_of_torchao(format, mode, device):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = bf16_blocks()
    data, scale = quantized_blocks(x, format, device)
    their_scale, their_data = mx.to_mx(x, E4M3, 32, mx.ScaleCalculationMode[mode])
    # torchao mishandles the smallest scale; gfloat covers it.
    sound = scale[:, 0] > 2.0**-127
    assert sound.float().mean() > 0.95
    assert_same_values(scale[sound], scale_values(their_scale)[sound])
    assert_same_bits(data.view(torch.uint8)[sound], their_data.view(torch.uint8)[sound])


def spread_out_blocks():
    sizes = torch.exp2(torch.randint(-20, 1, (64, 8)).float()).repeat_interleave(32, 1)
    x = varied(64, 250, device="cpu", dtype=torch.float32) * sizes[:, :250]
    x[0, :32] = 0
    return x


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8-ocp"])
def test_rebasing_moves_no_element_by_more_than_its_bound(format):
    q = lineal.quantize(spread_out_blocks(), format)
    before = values_of(q)
    q.rowwise = reference.rebase(q.rowwise)
    movement = (values_of(q) - before).abs()
    assert movement.any()
    assert (movement <= 2.0**-10 * spread(block_amax(before, (1, 32)), (1, 32), q.shape)).all()


def test_rebasing_gives_ordinary_data_one_scale_a_row_and_keeps_nan():
    x = varied(64, 250, device="cpu")
    x[0, :32], x[1, 40] = 0, math.inf
    scale = scale_values(reference.rebase(lineal.quantize(x, "mxfp8").rowwise).scale)
    assert_same_values(scale, scale[:, :1].expand_as(scale))
    assert scale[:, 0].isnan().nonzero().tolist() == [[1]]
