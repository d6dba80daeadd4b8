"""The flat form in which compiled graphs hold the weight gradient's operands."""

import pytest
import torch
from support import BF16, assert_same_bits, varied

from lineal import ops
from lineal.core.formats import SCALINGS
from lineal.nn import packed


@pytest.mark.parametrize("name", ["tensor", "row", "1x128", "mx-rebased"])
@pytest.mark.parametrize("tokens", [0, 17, 273])
def test_packed_copies_give_the_bits_of_ordinary_ones(name, tokens, device):
    scaling, matrices = SCALINGS[name], [varied(tokens, n, device=device) for n in (256, 128)]
    a, b = (ops.quantize_one(x, scaling, columnwise=True) for x in matrices)
    expected = ops.matmul_nt(a, b, None, BF16, "precise")
    a, b = (packed.quantize(x, scaling, rowwise=False)[1] for x in matrices)
    assert_same_bits(packed.matmul_nt(a, b, (256, 128, tokens), BF16, "precise"), expected)


@pytest.mark.parametrize("name", ["tensor", "row", "1x128", "mx-rebased"])
def test_the_fake_operators_describe_the_real_ones(name, device):
    x, checks = varied(273, 250, device=device), ("test_faketensor",)
    operators = torch.ops.lineal
    torch.library.opcheck(operators.quantize_packed.default, (x, name, True), test_utils=checks)
    copy = operators.quantize_packed(x, name, False)
    arguments = (*copy, *copy, name, 250, 250, 273, BF16, "precise")
    torch.library.opcheck(operators.matmul_packed.default, arguments, test_utils=checks)
