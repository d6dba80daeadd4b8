"""The registered operators, which compilers and dispatch modes see."""

import pytest
import torch
from support import BF16, randn, varied

from lineal import ops
from lineal.core.formats import SCALINGS

every_scaling = pytest.mark.parametrize(
    "scaling", ["tensor", "row", "1x128", "128x128", "mx", "mx-rebased", "mx-ocp"]
)
# The check of schemas compares inputs with allclose, which takes no float8.
WITH_FP8_INPUTS = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")


@pytest.mark.parametrize("count", [3, 8, 11])
def test_terms_are_added_in_fp32_from_first_to_last(count, device):
    # fp32 loses a one beside 2^24, and bf16 would lose it beside 256 too.
    columns = [[2.0**24, 1, -(2.0**24)], [256, 1, -256], [1, 2, 4]]
    terms = torch.zeros(count, 3, dtype=BF16, device=device)
    terms[[0, -2, -1]] = torch.tensor(columns, dtype=BF16, device=device).T
    assert ops.sum_in_order(terms.unbind(), BF16).tolist() == [0, 1, 7]


@every_scaling
def test_quantize_passes_opcheck(scaling, device):
    arguments = (varied(273, 250, device=device), scaling, True, True, None)
    torch.library.opcheck(torch.ops.lineal.quantize.default, arguments, rtol=0, atol=0)


@every_scaling
def test_dequantize_passes_opcheck(scaling, device):
    data, scale, _ = ops.quantize_one(varied(273, 250, device=device), SCALINGS[scaling])
    arguments = (data, scale, scaling, torch.float32)
    torch.library.opcheck(
        torch.ops.lineal.dequantize.default, arguments, test_utils=WITH_FP8_INPUTS
    )


@pytest.mark.parametrize(
    "scalings", [("row", "row"), ("1x128", "128x128"), ("mx-rebased", "mx"), ("none", "row")]
)
def test_matmul_nt_passes_opcheck(scalings, device):
    a, b = (
        ops.quantize_one(varied(rows, 250, device=device), SCALINGS[scaling])
        for rows, scaling in zip((273, 250), scalings, strict=True)
    )
    arguments = (*a[:2], scalings[0], *b[:2], scalings[1], randn(250, device=device))
    torch.library.opcheck(
        torch.ops.lineal.matmul_nt.default,
        (*arguments, BF16, "precise"),
        test_utils=WITH_FP8_INPUTS,
    )
