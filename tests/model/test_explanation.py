"""`explain`."""

import pytest
from support import every_format, mlp
from torch import nn

import lineal
from lineal import Recipe


def test_the_table_has_each_layer_with_its_recipe_and_kernel_or_reason():
    model = lineal.freeze(lineal.convert(mlp("cpu"), Recipe("mxfp8", "fast"), skip="2"))
    assert str(lineal.explain(model)).splitlines() == [
        "layer  out x in   recipe                            kernel, or reason",
        "-----  ---------  --------------------------------  -----------------",
        "0      256 x 128  mxfp8, fast accumulation, frozen  reference (cpu)",
        "2      128 x 256  left alone                        it matches skip=",
        "1 of 2 converted, with 49.7% of the parameters",
    ]


def test_a_reason_goes_once_the_layer_is_converted():
    model = mlp("cpu")
    assert lineal.explain(model)[1].note == "convert has not seen it"
    lineal.convert(lineal.convert(model, skip="2"))
    assert lineal.explain(model)[1].note == ""


def test_the_format_none_claims_no_kernel_of_ours():
    assert lineal.explain(lineal.Linear(4, 4, recipe="none"))[0].kernel == "torch's own matmul"


def test_a_model_without_linears_has_an_empty_table():
    assert str(lineal.explain(nn.ReLU())).endswith("0 of 0 converted, with 0.0% of the parameters")


def test_the_weights_of_attention_are_listed_as_left_alone():
    rows = lineal.explain(lineal.convert(nn.TransformerEncoderLayer(8, 2, 16)))
    left = {row.name: row.note for row in rows if row.recipe is None}
    assert list(left) == ["self_attn.in_proj_weight", "self_attn.out_proj"]
    assert all("MultiheadAttention" in note for note in left.values())


def test_a_layer_that_its_encoder_would_bypass_is_flagged_until_convert_sees_the_encoder():
    model = nn.TransformerEncoderLayer(8, 2, 16)
    model.linear1 = lineal.Linear(8, 16)
    assert "eval mode" in lineal.explain(model)[2].note
    assert lineal.explain(lineal.convert(model))[2].note == ""


@pytest.mark.gpu
@every_format
def test_the_kernel_depends_on_the_token_count(format, device):
    layer = lineal.convert(mlp(device), format)
    kernels = {lineal.explain(layer, tokens=tokens)[0].kernel for tokens in (1, 4096)}
    assert len(kernels) == 2 and not any("reference" in kernel for kernel in kernels)


@pytest.mark.parametrize("tokens", [0, 1.5, True])
def test_a_bad_token_count_is_named(tokens):
    with pytest.raises(ValueError, match="tokens"):
        lineal.explain(mlp("cpu"), tokens=tokens)
