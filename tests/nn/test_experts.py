"""A layer of experts, against float64 and against its own unfused steps."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import BF16, assert_same_bits, assert_same_results, held_bytes, randn, saved_by
from torch.utils.checkpoint import checkpoint

import lineal
from lineal import Recipe, ops
from lineal.core.recipe import stack_scaling
from lineal.nn import experts
from lineal.nn.stored import StoredWeight
from lineal.nn.weight import Adapter, weight_of

EXPERTS, TOP = 5, 2
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
FP8_ERROR = 0.09
"""Of a whole result. It has been through up to six roundings of about 2.7 % each."""


def problem(device, tokens=300, width=128, inner=128, dtype=BF16):
    """x, gate_up, down, index and weights. One expert is idle, and some slots have none."""
    x = randn(tokens, width, device=device, dtype=dtype)
    gate_up = randn(EXPERTS, 2 * inner, width, device=device, dtype=dtype) * width**-0.5
    down = randn(EXPERTS, width, inner, device=device, dtype=dtype) * inner**-0.5
    index = torch.tensor([0, 0, 0, 2, 3, 4, EXPERTS])[torch.randint(7, (tokens, TOP))].to(device)
    return [x, gate_up, down, index, torch.rand(tokens, TOP).to(device)]


def step(function, tensors, trained=None):
    """The output and the gradients of the floats, or of those at the positions `trained`."""
    trained = trained or [i for i, x in enumerate(tensors) if x.is_floating_point()]
    leaves = [x.detach().requires_grad_(i in trained) for i, x in enumerate(tensors)]
    y = function(*leaves)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(BF16).to(y)
    return [y.detach(), *torch.autograd.grad(y, [leaves[i] for i in trained], dy)]


def by_hand(x, gate_up, down, index, weights, activation="silu", biases=(0, 0), after=None):
    y = 0
    for expert in range(EXPERTS):
        first, last = (b if isinstance(b, int) else b[expert] for b in biases)
        gate, up = (x @ gate_up[expert].T + first).chunk(2, 1)
        rows = (ACTIVATIONS[activation](gate) * up) @ down[expert].T + last
        rows = rows if after is None else after(rows, index.new_full((len(x),), expert))
        y = y + rows * ((index == expert) * weights).sum(1, keepdim=True)
    return y


def in_float64(function, tensors):
    return step(function, [x.double() if x.is_floating_point() else x for x in tensors])


def assert_near(got, expected, error):
    for position, (ours, exact) in enumerate(zip(got, expected, strict=True)):
        assert (ours.double() - exact).norm() <= error * exact.norm(), position


def layer(**options):
    return lambda *tensors: lineal.experts(*tensors, **options)


def unfused(recipe):
    def run(x, gate_up, down, index, weights):
        stacks = (weight_of(stack, None, Recipe(recipe)) for stack in (gate_up, down))
        return experts.run(x, index, weights, *stacks, gate)

    def gate(wide):
        return F.silu(wide.chunk(2, 1)[0]) * wide.chunk(2, 1)[1]

    return run


@pytest.mark.parametrize("recipe", ["fp8", "fp8-block", "mxfp8"])
@pytest.mark.parametrize(
    "shape", [(300, 128, 128), (300, 72, 256), (40, 72, 40), (5, 128, 128)], ids=str
)
def test_the_output_and_all_gradients_are_right(recipe, shape, device, family):
    tensors = problem(device, *shape)
    got = step(layer(recipe=recipe), tensors)
    # A few tokens give the routing weights few terms, which may nearly cancel.
    assert_near(got, in_float64(by_hand, tensors), FP8_ERROR * (2 if shape[0] == 5 else 1))
    # Only elements that bf16 leaves on either side of an FP8 step differ.
    assert_near(got, [x.double() for x in step(unfused(recipe), tensors)], 0.025)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation, device):
    tensors = problem(device, dtype=torch.float32)
    expected = in_float64(lambda *tensors: by_hand(*tensors, activation), tensors)
    assert_near(step(layer(activation=activation, recipe="none"), tensors), expected, 1e-5)
    assert_near(step(layer(activation=activation), tensors), expected, FP8_ERROR)


@pytest.mark.parametrize("recipe", [Recipe(weight_only=True), Recipe(quantize_weight_grad=False)])
def test_recipes_that_need_the_gate_s_values(recipe, device):
    tensors = problem(device)
    assert_near(step(layer(recipe=recipe), tensors), in_float64(by_hand, tensors), FP8_ERROR)


@pytest.mark.parametrize("after", [None, lambda rows, expert: rows.tanh() + expert[:, None]])
def test_biases_adapters_and_a_step_after_the_expert(after, device):
    shapes = [(256,), (128,), (8, 128), (256, 8), (8, 128), (128, 8)]
    extras = [randn(EXPERTS, *shape, device=device, dtype=torch.float32) / 8 for shape in shapes]

    def ours(x, gate_up, down, index, weights, *extras):
        stacks = []
        for i, stack in enumerate((gate_up, down)):
            weight = weight_of(stack, extras[i], Recipe("none"))
            form = weight.form._replace(adapter=Adapter(0.5, 0.0, torch.float32))
            a, b = extras[2 + 2 * i : 4 + 2 * i]
            stacks.append(weight._replace(form=form, lora_a=a, lora_b=b))
        return experts.run(x, index, weights, *stacks, "silu", after)

    def exact(x, gate_up, down, index, weights, first, last, a, b, c, d):
        stacks = gate_up + b @ a / 2, down + d @ c / 2
        return by_hand(x, *stacks, index, weights, biases=(first, last), after=after)

    tensors = problem(device, dtype=torch.float32) + extras
    assert_near(step(ours, tensors), in_float64(exact, tensors), 1e-5)


def test_any_gradient_alone_has_the_same_bits(device):
    tensors, floats = problem(device), (0, 1, 2, 4)
    y, *gradients = step(lineal.experts, tensors)
    for trained in [*itertools.combinations(floats, 1), (0, 4)]:
        got = step(lineal.experts, tensors, trained)
        expected = [y, *(gradients[floats.index(i)] for i in trained)]
        if 4 in trained:  # Its terms are added tile by tile, and the tiles differ.
            torch.testing.assert_close(got.pop(), expected.pop(), rtol=1e-4, atol=1e-4)
        assert_same_results(got, expected)


@pytest.mark.parametrize("format", ["fp8", "fp8-block", "mxfp8"])
def test_frozen_stacks_keep_the_output_s_bits(format, device):
    tensors = problem(device)
    y, dx = step(layer(recipe=format), tensors, [0])
    for position in (1, 2):
        stack = tensors[position]
        codes = ops.quantize_one(stack, stack_scaling(Recipe(format), stack.shape))
        tensors[position] = StoredWeight.wrap(codes, stack.shape, BF16, False)
    frozen = step(layer(recipe=format), tensors, [0])
    assert_same_bits(frozen[0], y)
    assert_near(frozen[1:], [dx.double()], FP8_ERROR)


def test_backward_keeps_only_the_gate_s_input(device):
    x, gate_up, down, index, weights = problem(device)
    given = [each.requires_grad_() for each in (x, gate_up, down, weights)]
    saved = saved_by(lambda x: lineal.experts(x, gate_up, down, index, weights), x)
    kept = held_bytes(saved + given) - held_bytes(given)
    assert kept <= 1.03 * index.numel() * gate_up.shape[1] * x.itemsize


def test_a_nan_token_leaves_the_other_tokens_alone(device):
    tensors = problem(device)
    tensors[3][7] = 2
    clean = step(lineal.experts, tensors, [0, 4])
    tensors[0][7, 3] = torch.nan
    for got, expected in zip(step(lineal.experts, tensors, [0, 4]), clean, strict=True):
        assert got[7].isnan().all()
        got[7] = expected[7]
        assert_same_bits(got, expected)


@pytest.mark.parametrize("wrong", [-1, EXPERTS + 1, 2**32])
@pytest.mark.parametrize("function", [lineal.experts, unfused("fp8")], ids=["fused", "unfused"])
def test_an_index_out_of_range_gives_an_error_or_nan(wrong, function, device):
    tensors = problem(device)
    tensors[3][7] = wrong
    if device.type == "cpu":
        with pytest.raises(IndexError, match=f"holds {wrong}, but there are {EXPERTS} experts"):
            function(*tensors)
    else:
        for got in step(function, tensors, [0, 4]):
            assert got[7].isnan().all() and got.isnan().any(1).sum() == 1


@pytest.mark.parametrize("tokens", [0, 3])
def test_without_tokens_or_experts_all_is_zero(tokens, device):
    tensors = problem(device, tokens)
    tensors[3].fill_(EXPERTS)
    assert not any(result.any() for result in step(lineal.experts, tensors))


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (2, lambda down: down[1:], r"pass \[E, 2I, H\] and \[E, H, I\]"),
        (2, lambda down: down[..., 1:], r"pass \[E, 2I, H\] and \[E, H, I\]"),
        (2, lambda down: down.float(), "but down is torch.float32"),
        (3, lambda index: index[:, 0], r"both must be \[tokens, k\]"),
        (3, lambda index: index.float(), "torch.int64"),
        (4, lambda weights: weights.to("meta"), "move one of them"),
    ],
)
def test_a_bad_argument_is_named(position, change, message, device):
    tensors = problem(device)
    tensors[position] = change(tensors[position])
    with pytest.raises((ValueError, TypeError), match=message):
        lineal.experts(*tensors)


def test_checkpointing_compiling_and_repeating_change_no_bit(device, fresh_compiler):
    compiled = torch.compile(lineal.experts, fullgraph=True, dynamic=True, backend="aot_eager")
    functions = [lambda *tensors: checkpoint(lineal.experts, *tensors, use_reentrant=False)]
    for tokens in (300, 411):
        tensors = problem(device, tokens)
        expected = step(lineal.experts, tensors)
        for function in (*functions, compiled, *[lineal.experts] * 2):
            with torch._dynamo.config.patch(error_on_recompile=True):
                assert_same_results(step(function, tensors), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 300])
def test_a_cuda_graph_follows_a_new_routing(tokens, device):
    tensors, graph = problem(device, tokens), torch.cuda.CUDAGraph()
    step(lineal.experts, tensors)
    leaves = [x.requires_grad_(x.is_floating_point()) for x in tensors]

    def work():
        y = lineal.experts(*leaves)
        return [y.detach(), *torch.autograd.grad(y, [*leaves[:3], leaves[4]], y)]

    with torch.cuda.graph(graph):
        captured = work()
    tensors[3].copy_(problem(device, tokens)[3])
    graph.replay()
    assert_same_results(captured, work())
