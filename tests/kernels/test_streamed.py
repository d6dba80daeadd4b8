"""The plans for a few hundred tokens: each one that a shape could choose, and the choice."""

import itertools

import pytest
import torch

import lineal
from lineal.core.formats import SCALINGS, STREAMED
from lineal.kernels import plan
from lineal.kernels.gpu import Gpu, families_for
from lineal.ops.dispatch import backend_for
from lineal.tools.selftest.evidence import operand_of, poisoned, random_matrix, verify_product
from lineal.tools.selftest.probes import MatmulProbe

H100 = Gpu("hopper", 132)
PAIRS = [
    *(("row", "row"), ("int8", "int8"), ("1x128", "128x128"), ("mx-rebased", "mx")),
    *(("none", "row"), ("row", "mxfp4"), ("none", "mxfp4")),
]


def product_of(pair):
    accumulate = STREAMED if pair[1] == "mx" else "precise"
    return plan.Product(*(SCALINGS[name] for name in pair), torch.bfloat16, accumulate)


def candidates():
    return [
        pytest.param(pair, each, id=f"{' by '.join(pair)}: {each}, {each.registers}")
        for pair in PAIRS
        for each in plan.candidate_plans(product_of(pair), H100)
        if each.streams
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("pair", "chosen"), candidates())
def test_each_candidate_matches_the_reference(pair, chosen, device, monkeypatch):
    if "hopper" not in families_for(device):
        pytest.skip("this GPU cannot run the hopper kernels")
    from lineal.kernels import dispatch

    monkeypatch.setattr(dispatch, "plan_matmul", lambda *_: chosen)
    # Past an edge of each kind, with an odd number of steps; too short for a second half; and with
    # parts that have no token.
    tokens, options = chosen.tile_m, (False, True) if pair[1] == "mx" else (False,)
    shapes = (2 * tokens + 5, 4496, 2688), (tokens - 3, 208, 128), (tokens // 3, 208, 2688)
    for shape, massive, uneven in itertools.product(shapes, options, options):
        MatmulProbe(*pair, shape, massive=massive, uneven=uneven).launch(dispatch, device)()


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (14336, 4096), (5120, 13824), (1024, 4096)])
def test_a_weight_needs_few_plans_for_any_token_count(pair, n, k):
    counts = [*range(1, 1100, 7), 2048, 4096]
    plans = {plan.plan_matmul(m, n, k, product_of(pair), H100) for m in counts}
    assert len(plans) <= (7 if pair in PAIRS[:4] else 11)


@pytest.mark.parametrize("pair", PAIRS[3:])
def test_a_weight_that_must_be_widened_or_shifted_makes_no_pass_through_memory(pair):
    for m in (17, 300, 1025, 100_000):
        assert plan.plan_matmul(m, 4096, 4096, product_of(pair), H100).streams


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4", lineal.Recipe("fp8", weight_only=True)])
def test_a_frozen_layer_needs_no_memory_for_a_copy_of_its_weight(recipe, device):
    if "hopper" not in families_for(device):
        pytest.skip("this GPU cannot run the hopper kernels")
    plain = torch.nn.Sequential(torch.nn.Linear(8192, 8192, device=device, dtype=torch.bfloat16))
    x = random_matrix(1500, 8192, torch.bfloat16, device)
    expected = lineal.convert(plain, recipe)(x).detach()
    layer = lineal.freeze(plain)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        y = layer(x)
    assert torch.cuda.max_memory_allocated() - before < y.nbytes + x.nbytes
    assert torch.equal(y, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [8704, 4224, 1040], ids=["in vectors", "in words", "in bytes"])
@pytest.mark.parametrize("tokens", [40, 300])
@pytest.mark.parametrize("side", ["token", "weight"])
def test_an_mxfp8_block_far_under_its_neighbours_counts_wherever_it_is(side, tokens, k, device):
    for first in (0, k // 64 * 32 + 32, (k - 1) // 32 * 32):
        x, weight = (random_matrix(rows, k, torch.float32, device) for rows in (tokens, 2000))
        small, other = (x, weight) if side == "token" else (weight, x)
        is_kept = torch.arange(k, device=device) // 32 == first // 32
        small[-2, is_kept] *= 2.0**-40
        other[::2, ~is_kept] = 0
        check_mxfp8(x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [40, 300])
@pytest.mark.parametrize("largest", [0, 100])
@pytest.mark.parametrize("seen", range(4))
def test_each_of_four_distant_mxfp8_blocks_counts(seen, largest, tokens, device):
    x, weight = (random_matrix(rows, 4224, torch.float32, device) for rows in (tokens, 2000))
    powers = torch.tensor([0.0, -3, -20, -40, -60, -torch.inf], device=device) + largest
    choices = torch.randint(len(powers), (2000, 4224 // 32), device=device)
    weight *= powers[choices].exp2().repeat_interleave(32, 1)
    x[:, torch.arange(4224, device=device) // 32 != 64 + seen] = 0
    x[5, 0] = 2.0**14
    check_mxfp8(x, weight)


@pytest.mark.gpu
def test_a_tiny_mxfp8_block_meets_a_huge_one_without_overflow(device):
    x, weight = (random_matrix(rows, 1024, torch.float32, device) for rows in (70, 200))
    x[:, :32] *= 2.0**100
    weight[:, :32] *= 2.0**-50
    weight[:, 32:] *= 2.0**70
    check_mxfp8(x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("power", [-110, 110])
def test_huge_and_tiny_mxfp8_scales_cancel(power, device):
    x, weight = (random_matrix(rows, 1024, torch.float32, device).abs() for rows in (70, 200))
    check_mxfp8(x * 2.0**-power, weight * 2.0 ** (power + 10))


@pytest.mark.gpu
def test_an_mxfp4_block_counts_down_to_its_limit_and_is_zero_beyond(device):
    if "hopper" not in families_for(device):
        pytest.skip("this GPU cannot run the hopper kernels")
    codes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
    shifts = torch.arange(200, device=device)
    weight = torch.cat([codes, -codes]).repeat(200, 8) * 2.0**90
    weight[:, 64:96] = torch.ldexp(weight[:, 64:96].double(), -shifts[:, None]).float()
    got = product(operand_of(torch.eye(128, device=device), "row"), operand_of(weight, "mxfp4"))
    weight[27:, 64:96] = 0
    torch.testing.assert_close(got, weight.T, rtol=1e-6, atol=0)


def product(a, b):
    out = poisoned((len(a.data), len(b.data)), torch.float32, a.data.device)
    backend_for(out).matmul_nt(a, b, None, out, "precise")
    return out


def check_mxfp8(x, weight):
    a, b = operand_of(x, "mx-rebased"), operand_of(weight, "mx")
    got = product(a, b)
    verify_product(got, a, b, None, None)
    assert torch.equal(got, product(a, b))
