"""`Recipe`."""

import dataclasses

import pytest

from lineal import Recipe


def test_the_defaults_are_precise_and_quantize_everything():
    assert Recipe() == Recipe("fp8", "precise", weight_only=False, quantize_weight_grad=True)


def test_a_recipe_is_an_immutable_value():
    assert len({Recipe("mxfp8"), Recipe("mxfp8"), Recipe("mxfp8", "fast")}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        Recipe().format = "mxfp8"


def test_its_text_names_what_differs_from_the_defaults():
    assert str(Recipe("mxfp8")) == "mxfp8"
    assert (
        str(Recipe("fp8", "fast", True, False))
        == "fp8, fast accumulation, weight only, unquantized weight gradient"
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"format": "FP8"}, ValueError, "'FP8'.*'fp8'"),
        ({"format": 8}, TypeError, "format"),
        ({"accumulate": "slow"}, ValueError, "'slow'.*'exact'"),
        ({"weight_only": "no"}, TypeError, "weight_only"),
        ({"quantize_weight_grad": None}, TypeError, "quantize_weight_grad"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        Recipe(**arguments)
