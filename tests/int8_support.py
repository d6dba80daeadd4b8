"""The format "int8" in float64, sharing no code with lineal, and models that suit its blocks."""

import torch
import torch.nn.functional as F
from support import BF16, as_matrix, assert_within
from torch import nn
from weights_support import plain

import lineal

BLOCK = 128
ROTATION = (
    torch.tensor(
        [[(-1) ** (i & j).bit_count() for j in range(BLOCK)] for i in range(BLOCK)],
        dtype=torch.float64,
    )
    / BLOCK**0.5
)
TIE = 2.0**-12
"""In steps. fp32 sums may tip an element that is this near the middle between two codes."""


def rotated(x):
    x = as_matrix(x).double()
    blocks = F.pad(x, (0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    return (blocks @ ROTATION.to(x.device)).flatten(1)


def steps_and_scales(x):
    """The elements before they are rounded, and each row's scale."""
    turned = rotated(x)
    scale = (turned.abs().amax(1, keepdim=True) / 127).clamp_min(2.0**-126)
    return turned / scale, scale


def assert_codes(data, scale, x):
    steps, exact = steps_and_scales(x)
    assert (data.dtype, scale.dtype) == (torch.int8, torch.float32)
    assert as_matrix(data).shape == steps.shape
    torch.testing.assert_close(as_matrix(scale).double(), exact, rtol=2.0**-20, atol=0)
    assert (as_matrix(data) - steps).abs().max() <= 0.5 + TIE


def rounded(x):
    """The rotated row as it is quantized, and how far each element may be from that."""
    steps, scale = steps_and_scales(x)
    is_tied = ((steps - steps.floor()) - 0.5).abs() < TIE
    return steps.round() * scale, is_tied * scale


def assert_product(got, left, right, bias=None):
    """`got` is `left @ right.T + bias` of the two as they are quantized."""
    (a, a_slack), (b, b_slack) = rounded(left), rounded(right)
    bound = (a.abs() + a_slack) @ (b.abs() + b_slack).T * (1 + 2.0**-19) - a.abs() @ b.abs().T
    assert_within(as_matrix(got), a @ b.T + (0 if bias is None else bias.detach().double()), bound)


def error(got, exact):
    got, exact = got.detach().double(), exact.detach().double()
    return ((got - exact).norm() / exact.norm()).item()


def unconverted(kind="dense", seed=0, dtype=BF16):
    """As `weights_support.plain`, whose sparse blocks would cut the rotation."""
    if kind != "sparse":
        return plain(kind, seed, dtype)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(100, 280), nn.ReLU(), nn.Linear(280, 140)).to(dtype)
    model[2].weight.data[:128, 128:256] = model[2].weight.data[128:, :128] = 0
    return model


def build(kind="dense", seed=0, frozen=True, dtype=BF16):
    model = unconverted(kind, seed, dtype)
    if kind == "sparse":
        lineal.sparse.sparsify(model, BLOCK, skip="0")
    lineal.convert(model, "int8")
    return lineal.freeze(model) if frozen else model
