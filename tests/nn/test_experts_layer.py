"""transformers' modules of experts, converted and frozen, against their own forward in float64."""

import copy
import pickle

import pytest
import torch
from experts_support import EXPERTS, error, output, routed, stacks
from support import BF16, E4M3, assert_same_bits, assert_same_results, rounded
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


def other_experts(name, kind, **sizes):
    """From an architecture that only some releases of transformers have."""
    transformers = pytest.importorskip("transformers")
    module = pytest.importorskip(f"transformers.models.{kind}.modeling_{kind}")
    config = transformers.AutoConfig.for_model(kind, experts_implementation="eager", **sizes)
    experts = getattr(module, name)(config)
    for weight in experts.parameters():
        weight.data = torch.randn(weight.shape) / 8
    return experts


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("NemotronHExperts", "nemotron_h", "n_routed_experts"),
        ("ErgoExperts", "ergo", "num_experts"),
    ],
    ids=["no gate", "a norm after the expert"],
)
def test_other_kinds_of_experts_are_right(name, kind, count, device):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 48, count: EXPERTS}
    assert_follows_float64(
        other_experts(name, kind, num_experts_per_tok=2, **sizes).to(device, BF16)
    )


@pytest.mark.parametrize("activation", ["silu", "swish", "gelu", "gelu_pytorch_tanh", "relu2"])
def test_a_gate_is_fused_only_while_it_is_known(activation, device):
    experts = stacks(device=device, inner=128, hidden_act=activation)
    assert_follows_float64(experts)
    assert ("fused gate" in lineal.explain(experts)[0].kernel) == (activation != "relu2")
    with experts.act_fn.register_forward_hook(lambda module, x, y: y * 0):
        assert not output(experts).any()
    experts._apply_gate = lambda wide: wide.chunk(2, 1)[0] * 0
    assert not output(experts).any()


@both_layouts
def test_an_index_past_the_last_expert_means_none(kind, device):
    experts = frozen(kind, device)
    x, index, shares = routed(experts)
    elsewhere = index % 2 == 0
    expected = experts(x, index, shares.masked_fill(elsewhere, 0))
    assert torch.equal(experts(x, index.masked_fill(elsewhere, EXPERTS), shares), expected)


@both_layouts
@pytest.mark.parametrize("format", ["fp8", "fp8-block"])
def test_experts_can_be_pushed_one_by_one(kind, format, device):
    sizes = {"width": 128, "inner": 128}
    source, server = stacks(kind, device, **sizes), frozen(kind, device, format, seed=1, **sizes)
    for key, stack in source.state_dict().items():
        for e, matrix in enumerate(stack):
            server.state_dict()[key][e] = matrix
    assert_same_bits(output(server), output(lineal.convert(source, format)))


@both_layouts
def test_a_part_of_one_expert_can_be_written(kind, device):
    experts = frozen(kind, device)
    expected = experts.down_proj.clone()
    for stack in (experts.down_proj, expected):
        stack[1][:, 8:16].zero_()
    assert error(experts.down_proj, expected) < 0.02
    assert not experts.down_proj[1, :, 8:16].any()
    assert torch.equal(experts.down_proj[2:], expected[2:])


def test_bare_codes_are_not_taken_for_values():
    state = {key: x.to(E4M3) for key, x in stacks().state_dict().items()}
    for experts in (frozen(), lineal.convert(stacks())):
        with pytest.raises(RuntimeError, match=r"lineal\.load"):
            experts.load_state_dict(state)


@both_layouts
def test_unfrozen_experts_train_from_their_values(kind, device):
    experts, expected = frozen(kind, device), lineal.convert(stacks(kind, device))
    expected.load_state_dict(experts.state_dict())
    assert_same_results(step(lineal.unfreeze(experts)), step(expected))


@both_layouts
def test_reused_stacks_are_quantized_once_and_follow_a_change(kind, device):
    experts = lineal.convert(stacks(kind, device))
    expected = step(experts)
    with lineal.reuse_weights(experts):
        assert_same_results(step(experts), expected)
        experts.down_proj.data.zero_()  # A raw write, which only a new quantization would show.
        assert_same_results(step(experts), expected)
        with torch.no_grad():
            experts.down_proj.neg_()
        changed = output(experts)
    assert_same_bits(changed, output(experts))


@both_layouts
def test_autocast_leaves_the_output_in_the_inputs_dtype(kind, device):
    experts = stacks(kind, device, dtype=torch.float32)
    exact = step(copy.deepcopy(experts).double())
    with torch.autocast(device.type, BF16):
        got = step(lineal.convert(experts))
    assert {x.dtype for x in got} == {torch.float32}
    assert max(map(error, got, exact)) < FP8_ERROR


def test_the_format_none_is_transformers_own_and_one_scale_for_all_is_refused(device):
    experts = lineal.convert(stacks(device=device), "none")
    assert_same_results(step(lineal.freeze(experts)), step(stacks(device=device)))
    with pytest.raises(ValueError, match='give them "fp8"'):
        experts.recipe = "fp8-tensor"
