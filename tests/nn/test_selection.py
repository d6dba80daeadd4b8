"""Which layers `convert` takes and which it leaves."""

import pytest
import torch
from support import assert_same_bits
from torch import nn

import lineal


def converted(model):
    return [row.name for row in lineal.explain(model) if row.recipe]


def modules(**children):
    return nn.ModuleDict(children)


def linear():
    return nn.Linear(8, 8)


def small_model():
    blocks = [modules(up=linear(), gate=linear()) for _ in range(2)]
    model = modules(blocks=nn.ModuleList(blocks), head=linear())
    model.get_output_embeddings = lambda: model["head"]
    return model


BLOCKS = ["blocks.0.up", "blocks.0.gate", "blocks.1.up", "blocks.1.gate"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, BLOCKS),
        ({"skip": "*.gate"}, BLOCKS[::2]),
        ({"skip": "blocks.0"}, BLOCKS[2:]),
        ({"skip": ("blocks.0", "*.1.up")}, BLOCKS[3:]),
        ({"include": "head"}, [*BLOCKS, "head"]),
        ({"include": "*", "skip": "head"}, BLOCKS),
    ],
)
def test_globs_choose_the_layers(arguments, expected):
    assert converted(lineal.convert(small_model(), **arguments)) == expected


def test_a_head_inside_a_wrapper_is_left_alone():
    assert converted(lineal.convert(modules(inner=small_model()))) == [f"inner.{n}" for n in BLOCKS]


def test_a_stack_of_blocks_beside_the_backbone_is_no_head():
    class Pretrained(nn.ModuleDict):
        base_model_prefix = "model"

    blocks = [modules(norm=nn.LayerNorm(8), fc=linear(), out=linear()) for _ in range(2)]
    model = Pretrained(
        {
            "model": Pretrained({"mlp": modules(fc=linear())}),
            "decoder": modules(layers=nn.ModuleList(blocks), out=linear()),
            "boxes": nn.ModuleList([nn.Sequential(linear(), linear()) for _ in range(2)]),
        }
    )
    stack = [f"decoder.layers.{i}.{name}" for i in range(2) for name in ("fc", "out")]
    assert converted(lineal.convert(model)) == ["model.mlp.fc", *stack]


def test_a_head_once_included_follows_later_recipes():
    model = lineal.convert(lineal.convert(small_model(), include="head"), "mxfp8")
    assert model["head"].recipe.format == "mxfp8"


def test_a_layer_is_skipped_by_any_of_its_names():
    shared = linear()
    model = modules(first=shared, second=shared, other=linear())
    assert converted(lineal.convert(model, skip="second")) == ["other"]


@pytest.mark.parametrize("name", ["gate", "router"])
def test_a_router_is_left_alone_unless_included_and_the_gates_of_experts_are_not(name):
    model = modules(**{name: linear()}, experts=nn.ModuleList([modules(gate=linear())]))
    assert converted(lineal.convert(model)) == ["experts.0.gate"]
    assert "router" in lineal.explain(model)[0].note
    assert converted(lineal.convert(model, include=name)) == [name, "experts.0.gate"]


class Shifted(nn.Linear):
    def forward(self, input):
        return super().forward(input) + 1


def with_replaced_forward():
    layer = linear()
    layer.forward = torch.neg
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Shifted(8, 8), "Shifted has its own forward"),
        (with_replaced_forward, "forward was replaced"),
        (lambda: nn.utils.parametrizations.weight_norm(linear()), "parametrized"),
        (lambda: nn.LazyLinear(8), "lazy"),
    ],
)
def test_a_layer_that_cannot_be_converted_is_left_and_explain_says_why(make, reason):
    model = modules(odd=make(), ordinary=linear())
    kind = type(model["odd"])
    lineal.convert(model, include="odd")
    assert type(model["odd"]) is kind and converted(model) == ["ordinary"]
    assert reason in lineal.explain(model)[0].note


class QuietAttention(nn.MultiheadAttention):
    def forward(self, *inputs):
        return super().forward(*inputs, need_weights=False)


@pytest.mark.parametrize("attention", [nn.MultiheadAttention, QuietAttention])
def test_attention_that_never_calls_its_linear_is_left_alone(attention):
    model, x = modules(attention=attention(8, 2), other=linear()), torch.randn(4, 8)
    expected = model["attention"](x, x, x)[0]
    assert converted(lineal.freeze(lineal.convert(model))) == ["other"]
    assert_same_bits(model["attention"](x, x, x)[0], expected)
