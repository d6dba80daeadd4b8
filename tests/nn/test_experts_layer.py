"""transformers' modules of experts, converted and frozen, against their own forward in float64."""

import copy
import pickle

import pytest
import torch
from experts_support import EXPERTS, error, output, routed, stacks
from support import BF16, assert_same_bits, rounded
from torch import nn

import lineal
from lineal.nn.stored import StoredWeight

FP8_ERROR = 0.1
"""Of a whole result, after up to six roundings of about 2.7 % each."""
both_layouts = pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])


def frozen(kind="qwen3_moe", device="cpu", format="fp8", **options):
    return lineal.freeze(lineal.convert(stacks(kind, device, **options), format))


def step(experts):
    """The output, and the gradients of the input, the routing weights and each Parameter."""
    x, index, shares = routed(experts)
    leaves = [x.requires_grad_(), shares.requires_grad_()]
    y = experts(x, index, shares)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    trained = [p for p in experts.parameters() if p.requires_grad]
    return [y, *torch.autograd.grad(y, leaves + trained, dy)]


def assert_follows_float64(plain, recipe="fp8"):
    exact = step(copy.deepcopy(plain).double())
    got = step(lineal.convert(plain, recipe))
    errors = [error(*pair) for pair in zip(got, exact, strict=True)]
    assert errors[0] > 0.015 and max(errors) < FP8_ERROR, errors


@both_layouts
@pytest.mark.parametrize("format", ["fp8", "fp8-block", "mxfp8"])
def test_the_output_and_all_gradients_are_right_and_freezing_keeps_the_bits(kind, format, device):
    experts = stacks(kind, device)
    assert_follows_float64(experts, format)
    expected = output(experts)
    lineal.freeze(experts)
    assert type(experts.gate_up_proj) is type(experts.down_proj) is StoredWeight
    assert_same_bits(output(experts), expected)


@both_layouts
def test_a_frozen_stack_reads_as_its_experts_quantized_one_by_one(kind, device):
    plain, experts = stacks(kind, device), frozen(kind, device)
    turn = (lambda x: x.T) if plain.is_transposed else (lambda x: x)
    for e, matrix in enumerate(experts.gate_up_proj):
        expected = turn(rounded(turn(plain.gate_up_proj[e]), "fp8", "weight")).float().to(BF16)
        for got in (matrix, experts.gate_up_proj[e - EXPERTS], experts.gate_up_proj.clone()[e]):
            assert_same_bits(got.clone(), expected)


@both_layouts
@pytest.mark.parametrize("make", [stacks, frozen])
def test_copies_pickles_and_casts_keep_the_result(kind, make, device):
    experts = lineal.convert(make(kind, device))
    expected = output(experts)
    for other in (copy.deepcopy(experts), pickle.loads(pickle.dumps(experts))):
        assert type(other) is type(experts)
        assert_same_bits(output(other.float().cpu().to(device, BF16)), expected)
        assert type(other.down_proj) is type(experts.down_proj)


@both_layouts
@pytest.mark.parametrize("assign", [False, True])
def test_states_pass_between_plain_converted_and_frozen_experts(kind, assign, device):
    source, expected = frozen(kind, device), output(frozen(kind, device))
    for state in (source.state_dict(), stacks(kind, device).state_dict()):
        target = frozen(kind, device, seed=1)
        target.load_state_dict(state, assign=assign)
        assert type(target.down_proj) is StoredWeight
        assert_same_bits(output(target), expected)
    for target in (stacks(kind, device, seed=1), lineal.convert(stacks(kind, device, seed=1))):
        target.load_state_dict(source.state_dict(), assign=assign)
        assert_same_bits(target.down_proj.clone(), source.down_proj.clone())
    assert type(target.down_proj) is nn.Parameter
