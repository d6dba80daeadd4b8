"""The plans for a few hundred tokens: each one that a shape could choose, and the choice."""

import pytest
import torch

from lineal.core.formats import SCALINGS
from lineal.kernels import plan
from lineal.kernels.gpu import Gpu, families_for
from lineal.tools.selftest.probes import MatmulProbe, operand_of

H100 = Gpu("hopper", 132)
PAIRS = [
    *(("row", "row"), ("int8", "int8"), ("1x128", "128x128"), ("mx-rebased", "mx")),
    *(("none", "row"), ("row", "mxfp4"), ("none", "mxfp4")),
]


def product_of(pair):
    return plan.Product(*(SCALINGS[name] for name in pair), torch.bfloat16, "precise")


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
    # Past an edge of each kind, with an odd number of steps; and too short for a second half.
    for shape in ((2 * chosen.tile_m + 5, 4496, 2688), (chosen.tile_m - 3, 208, 128)):
        MatmulProbe(*pair, shape).launch(dispatch, device)()


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (14336, 4096), (5120, 13824), (1024, 4096)])
def test_a_weight_needs_few_plans_for_any_token_count(pair, n, k):
    counts = [*range(1, 1100, 7), 2048, 4096]
    plans = {plan.plan_matmul(m, n, k, product_of(pair), H100) for m in counts}
    assert len(plans) <= (7 if pair in PAIRS[:4] else 11)


@pytest.mark.parametrize("pair", PAIRS[3:])
def test_a_weight_that_must_be_widened_or_shifted_makes_no_pass_through_memory(pair):
    for m in (17, 300, 1025, 2048 if pair[1] == "mx" else 100_000):
        assert plan.plan_matmul(m, 4096, 4096, product_of(pair), H100).streams


@pytest.mark.gpu
@pytest.mark.parametrize(("factor", "is_uneven"), [(1, 0), (0, 0), (2.0**-12, 1), (2.0**-125, 1)])
def test_only_a_small_block_that_is_not_zero_keeps_a_weight_from_shifting(
    factor, is_uneven, device
):
    if "hopper" not in families_for(device):
        pytest.skip("this GPU cannot run the hopper kernels")
    from lineal.kernels.rebase import survey

    weight = torch.randn(300, 400, device=device)
    weight[299, 352:384] *= factor
    uneven = torch.zeros(1, dtype=torch.int32, device=device)
    survey(operand_of(weight, "mx"), uneven)
    assert uneven.item() == is_uneven
