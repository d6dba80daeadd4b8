"""The checks that other tests rely on can fail."""

import math

import pytest
import torch
from support import BF16, E4M3, E8M0, assert_all, assert_product, randn


@pytest.mark.parametrize("dtype", [BF16, torch.float32, E4M3, E8M0], ids=str)
def test_fresh_memory_is_poisoned(dtype, device):
    assert torch.empty(4, 16, dtype=dtype, device=device).cpu().float().isnan().all()


@pytest.mark.parametrize("error", [1.0, math.nan, math.inf])
def test_one_wrong_element_fails_the_check_of_a_product(error, device):
    a, b = randn(256, 128, device=device).double(), randn(128, 128, device=device).double()
    product = (a @ b.T).to(BF16)
    assert_product(product, a, b)
    product[200, 100] += error
    with pytest.raises(AssertionError, match="1 of 32768"):
        assert_product(product, a, b, rebased=(True, True))


def test_the_next_bf16_value_fails_the_check_of_a_constant(device):
    with pytest.raises(AssertionError):
        assert_all(torch.tensor([128, 129], dtype=BF16, device=device), 128)
