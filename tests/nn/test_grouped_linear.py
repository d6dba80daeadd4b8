"""`grouped_linear` is `linear` for each group, in all three products."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    BF16,
    LAYOUTS,
    assert_product,
    assert_same_bits,
    assert_same_results,
    assert_within,
    laid_out,
    rounded,
    training_step,
    varied,
)
from torch.utils.flop_counter import FlopCounterMode

import lineal
from lineal import Recipe

SIZES = (0, 300, 1, 0, 128, 70)
RECIPES = [Recipe(name) for name in ("fp8", "fp8-block", "mxfp8", "none")]
RECIPES += [Recipe(weight_only=True), Recipe(quantize_weight_grad=False)]
RECIPES += [Recipe(accumulate="exact")]


def problem(sizes, device, n=256, k=128, rest=5, dtype=BF16):
    """x, the weight, its bias, the ends and dy. Groups differ in size, so a shared scale shows."""
    rows, count = sum(sizes) + rest, len(sizes)
    x, dy = (varied(rows, width, device=device, dtype=dtype) for width in (k, n))
    weight = varied(count * n, k, device=device, dtype=dtype).view(count, n, k)
    weight = (weight * 4.0 ** -torch.arange(count, device=device)[:, None, None]).to(dtype)
    bias = varied(count, n, device=device, dtype=dtype)
    ends = torch.tensor(sizes).cumsum(0).to(device, torch.int32)
    return x, weight.requires_grad_(), bias.requires_grad_(), ends, dy


def step(x, weight, bias, ends, dy, recipe="fp8", function=lineal.grouped_linear):
    return training_step(
        lambda x: function(x, weight, ends, bias, recipe=recipe), x, [weight, bias], dy
    )


def assert_right(x, weight, bias, ends, dy, recipe):
    y, dx, dw, db = step(x, weight, bias, ends, dy, recipe)
    format = "none" if recipe.weight_only else recipe.format
    turned = format if recipe.quantize_weight_grad else "none"
    # A square block would span two weights, unless it divides them.
    role = "activation" if any(side % 128 for side in weight.shape[1:]) else "weight"
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        rows, drows, w = x[start:end], dy[start:end], weight[group]
        assert_product(
            y[start:end], rounded(rows, format), rounded(w, recipe.format, role), bias[group]
        )
        assert_product(dx[start:end], rounded(drows, format), rounded(w.T, recipe.format, role))
        assert_product(dw[group], rounded(drows.T, turned), rounded(rows.T, turned))
        assert_within(db[group], drows.double().sum(0), drows.double().abs().sum(0) * 2.0**-18)
    assert not y[ends[-1] :].any() and not dx[ends[-1] :].any()


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize("shape", [(256, 128), (200, 72)], ids=str)
def test_each_group_is_a_linear_layer(recipe, shape, device, family):
    assert_right(*problem(SIZES, device, *shape), recipe)


@pytest.mark.parametrize("recipe", RECIPES[:5], ids=str)
@pytest.mark.parametrize("sizes", [(3, 0, 0, 20, 1, 0), (3, 0, 0, 90, 1, 40)], ids=str)
def test_so_are_small_groups(recipe, sizes, device):
    assert_right(*problem(sizes, device, rest=0), recipe)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_and_odd_widths(dtype, device):
    assert_right(*problem(SIZES, device, 35, 19, dtype=dtype), Recipe())


@settings(max_examples=10)
@given(st.lists(st.sampled_from([0, 1, 63, 64, 65, 127, 128, 129, 257]), min_size=3, max_size=3))
def test_any_sizes(device, sizes):
    assert_right(*problem(sizes, device), Recipe())


@pytest.mark.parametrize("rest", [0, 7])
def test_without_any_row_in_a_group_all_is_zero(rest, device):
    assert not any(result.any() for result in step(*problem((0, 0), device, rest=rest)))


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_strides_change_no_bit(layout, device):
    x, weight, bias, ends, dy = problem(SIZES, device)
    turned = weight.detach().mT.contiguous().mT.requires_grad_()
    got = step(laid_out(x, layout), turned, bias, ends.long(), laid_out(dy, layout))
    assert_same_results(got, step(x, weight, bias, ends, dy))


@pytest.mark.parametrize("recipe", RECIPES[:4], ids=str)
def test_nan_stays_in_its_row_and_its_group(recipe, device):
    x, weight, bias, ends, dy = problem(SIZES, device, 200, 72)
    clean = step(x, weight, bias, ends, dy, recipe)
    x[299], dy[299], x[-1], dy[-1] = (torch.nan,) * 4
    weight.data[3] = torch.nan
    for got, expected, touched in zip(
        step(x, weight, bias, ends, dy, recipe), clean, (299, 299, 1, 1), strict=True
    ):
        assert got[touched].isnan().all()
        got[touched] = expected[touched]
        assert_same_bits(got, expected)


@pytest.mark.parametrize("ends", [(200, 100), (-1, 100), (100, 301), (100, 2**32 + 200)], ids=str)
def test_ends_that_make_no_sense_give_an_error_or_nan(ends, device):
    x, weight, bias, _, dy = problem((100, 200), device, rest=0)
    ends = torch.tensor(ends, device=device)
    if device.type == "cpu":
        with pytest.raises(ValueError, match="running sum"):
            step(x, weight, bias, ends, dy)
    else:
        assert all(result.isnan().all() for result in step(x, weight, bias, ends, dy))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"x": a["x"][None]}, ValueError, "flatten it"),
        (lambda a: {"weight": a["weight"][0]}, ValueError, "pass a stack"),
        (lambda a: {"weight": a["weight"].mT}, ValueError, "transpose it"),
        (lambda a: {"weight": a["weight"].float()}, TypeError, "cast one of them"),
        (lambda a: {"ends": a["ends"][1:]}, ValueError, "one end for each"),
        (lambda a: {"ends": a["ends"].tolist()}, TypeError, "torch.int32"),
        (lambda a: {"ends": a["ends"].to("meta")}, ValueError, "move one of them"),
        (lambda a: {"bias": a["bias"][0]}, ValueError, r"needs one that is \(6, 256\)"),
        (lambda a: {"recipe": "fp8-tensor"}, ValueError, "use the recipe 'fp8'"),
    ],
)
def test_a_bad_argument_is_named(change, error, message, device):
    arguments = dict(zip(("x", "weight", "bias", "ends"), problem(SIZES, device), strict=False))
    with pytest.raises(error, match=message):
        lineal.grouped_linear(**arguments | change(arguments))


def test_autocast_gives_each_gradient_the_dtype_of_its_tensor(device):
    with torch.autocast(device.type, BF16):
        results = step(*problem(SIZES, device, dtype=torch.float32))
    assert [result.dtype for result in results] == [BF16, *[torch.float32] * 3]


def test_one_compiled_graph_serves_every_routing(device, fresh_compiler):
    compiled = torch.compile(lineal.grouped_linear, fullgraph=True, backend="aot_eager")
    for sizes in (SIZES, SIZES[::-1]):
        arguments = problem(sizes, device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same_results(step(*arguments, function=compiled), step(*arguments))


def test_flops_are_counted(device):
    x, weight, _, ends, _ = problem(SIZES, device)
    with FlopCounterMode(display=False) as counter:
        lineal.grouped_linear(x.requires_grad_(), weight, ends).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * len(x) * weight[0].numel()
