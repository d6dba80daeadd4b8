"""Stored weights mean what they did only while layers compute as in the first release."""

import pytest
from released_support import (
    FORMATS,
    MODES,
    V1,
    assert_as_released,
    calibrated_bits,
    dense_bits,
    fused_bits,
)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("format", [*FORMATS, "none"])
def test_a_dense_layer_keeps_its_output_and_gradients(format, mode):
    assert_as_released(dense_bits(format, mode), f"bits-{format}-{mode}")


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_fused_mlp_keeps_its_output_and_gradients(format, frozen):
    assert_as_released(fused_bits(format, frozen), f"bits-{format}-fused{'-frozen' * frozen}")


@pytest.mark.parametrize("name", ["static", "limited"])
def test_a_calibrated_layer_keeps_its_output_and_gradient(name):
    assert_as_released(calibrated_bits(V1 / "folders" / name), f"bits-{name}")
