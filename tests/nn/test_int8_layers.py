"""Layers and experts in "int8", with each feature that one process can have."""

import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from fusion_support import Block, Mlp, assert_trains_alike, twins
from int8_support import assert_codes, assert_product, build, error, rotated, unconverted
from support import (
    BF16,
    assert_same_bits,
    assert_same_results,
    training_step,
    varied,
    varied_layer,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from weights_support import KINDS, inputs

import lineal
from lineal import Recipe

every_kind = pytest.mark.parametrize("kind", KINDS)
trainable_and_frozen = pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])


def step(model, x):
    return training_step(model, x, model.parameters())


@pytest.mark.parametrize("shape", [(1, 100, 40), (256, 128, 256), (200, 300, 130)], ids=str)
def test_each_of_the_three_products_rotates_along_its_sum(shape, family, device):
    rows, k, n = shape
    layer = varied_layer("int8", device, features=(k, n))
    x, dy = varied(rows, k, device=device), varied(rows, n, device=device)
    y, dx, dw, _ = training_step(layer, x, layer.parameters(), dy)
    assert_product(y, x, layer.weight, layer.bias)
    assert_product(dx, dy, layer.weight.T)
    assert_product(dw, dy.T, x.T)


def test_a_frozen_layer_keeps_its_output_and_turns_its_values_for_backward(device):
    layer = varied_layer("int8", device, features=(200, 130))
    x, dy = varied(20, 200, device=device), varied(20, 130, device=device)
    before, master = layer(x), layer.weight.detach().clone()
    y, dx = training_step(lineal.freeze(layer), x, [], dy)
    assert_same_bits(y, before)
    assert_codes(*layer.weight.operand[:2], master)
    assert layer.weight.shape == master.shape and error(layer.weight, master) < 0.01
    assert_product(dx, dy, layer.weight.clone().T)


@every_kind
@trainable_and_frozen
@pytest.mark.parametrize("options", [{}, {"weight_only": True}, {"quantize_weight_grad": False}])
def test_every_kind_of_weight_trains_near_float64(kind, frozen, options, device):
    model, exact = build(kind, frozen=False), unconverted(kind).double()
    lineal.convert(model, Recipe("int8", **options))
    model[1] = exact[1] = nn.Tanh()  # A rounding can flip a ReLU's gradient.
    model = (lineal.freeze(model) if frozen else model).to(device)
    got, expected = step(model, inputs().to(device)), step(exact, inputs().double())
    for ours, theirs in zip(got[: 2 if frozen else 3], expected, strict=False):
        assert error(ours.cpu(), theirs) < 0.03


def test_no_rotation_along_the_tokens_spans_two_experts(device):
    sizes = (0, 130, 1, 0, 70, 128)
    x, dy = (varied(sum(sizes) + 5, width, device=device) for width in (200, 72))
    x[130] *= 1000
    weight = varied(len(sizes) * 72, 200, device=device).view(-1, 72, 200).requires_grad_()
    ends = torch.tensor(sizes).cumsum(0).to(device, torch.int32)
    y, dx, dw = training_step(
        lambda x: lineal.grouped_linear(x, weight, ends, recipe="int8"), x, [weight], dy
    )
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if start == end:
            assert not dw[group].any()
            continue
        assert_product(y[start:end], x[start:end], weight[group])
        assert_product(dx[start:end], dy[start:end], weight[group].T)
        assert_product(dw[group], dy[start:end].T, x[start:end].T)
    assert not y[-5:].any() and not dx[-5:].any()


@pytest.mark.parametrize("inner", [40, 128])
def test_a_layer_of_experts_has_all_its_gradients(inner, device):
    def exact(x, gate_up, down, index, weights):
        gate, up = torch.einsum("th,tkih->tki", x, gate_up[index]).chunk(2, -1)
        return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, down[index], weights)

    weights, index = torch.rand(150, 3).to(device).topk(2)
    tensors = [torch.randn(3, 2 * inner, 200) / 14, torch.randn(3, 200, inner) / 8, weights]
    x, found = varied(150, 200, device=device, dtype=torch.float32), []
    for function, dtype in ((lineal.experts, x.dtype), (exact, torch.float64)):
        up, down, shares = (each.to(device, dtype).detach().requires_grad_() for each in tensors)
        options = {} if function is exact else {"recipe": "int8"}
        y = function(
            leaf := x.to(dtype).detach().requires_grad_(), up, down, index, shares, **options
        )
        found.append([y, *torch.autograd.grad(y, [leaf, up, down, shares], x.to(dtype))])
    assert all(error(ours, theirs) < 0.03 for ours, theirs in zip(*found, strict=True))


@trainable_and_frozen
def test_fusion_rounds_its_sources_as_the_unfused_model_does(frozen, device):
    fused, plain = twins(Mlp(bias=True, width=100, hidden=200), device, "int8", frozen=frozen)
    assert all(row.fusion for row in lineal.explain(fused))
    assert_trains_alike(fused, plain, varied(150, 100, device=device))
    fused, plain = twins(Block(), device, "int8", frozen=frozen)
    assert_trains_alike(fused, plain, varied(150, 128, device=device), exact=False)


def test_a_head_with_its_loss_is_near_float64(device):
    x, target = varied(700, 100, device=device), torch.randint(300, (700,)).to(device)
    weight = (varied(300, 100, device=device) / 16).requires_grad_()
    exact = weight.detach().double().requires_grad_()
    got = training_step(
        lambda x: lineal.linear_cross_entropy(x, weight, target, recipe="int8"), x, [weight]
    )
    expected = training_step(lambda x: F.cross_entropy(x @ exact.T, target), x.double(), [exact])
    assert all(error(ours, theirs) < 0.03 for ours, theirs in zip(got, expected, strict=True))


@trainable_and_frozen
def test_a_sparse_layer_gives_the_bits_of_its_dense_twin(frozen, device):
    sparse, dense = build("sparse", frozen=frozen), lineal.convert(unconverted("sparse"), "int8")
    dense = lineal.freeze(dense) if frozen else dense
    x = inputs().to(device)
    assert_same_results(step(sparse.to(device), x)[:2], step(dense.to(device), x)[:2])
    if frozen:
        assert_same_bits(lineal.sparse.sparsify(dense, 128, skip="0")(x), sparse(x))
    else:
        assert_same_bits(sparse[2].weight_blocks.grad[0], dense[2].weight.grad[:128, :128])


@pytest.mark.parametrize("block", [64, (128, 32)], ids=str)
def test_blocks_that_cut_the_rotation_are_refused_with_those_that_fit(block):
    message = r"rotated together in 'int8'; use block sides from \(128,\)"
    with pytest.raises(ValueError, match=message):
        lineal.convert(lineal.sparse.sparsify(unconverted("sparse"), block, skip="0"), "int8")
    with pytest.raises(ValueError, match=message):
        lineal.sparse.sparsify(lineal.convert(unconverted("sparse"), "int8"), block, skip="0")


@pytest.mark.usefixtures("fresh_compiler")
@trainable_and_frozen
def test_one_graph_trains_on_every_token_count_with_the_bits_of_eager(frozen, device):
    layer = varied_layer("int8", device, features=(100, 200))
    counter = CompileCounterWithBackend("aot_eager")
    layer = lineal.freeze(layer) if frozen else layer
    function = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for rows in (273, 16, 128, 256):
        x = varied(rows, 100, device=device)
        assert_same_results(training_step(function, x, layer.parameters()), step(layer, x))
    assert counter.frame_count == 1


@every_kind
def test_states_pickles_and_copies_keep_every_bit(kind, device):
    model, x, file = build(kind).to(device), inputs().to(device), io.BytesIO()
    torch.save([model.state_dict(), build(kind, frozen=False).state_dict()], file)
    others = [copy.deepcopy(model)]
    for state in torch.load(io.BytesIO(file.getvalue()), weights_only=True):
        others.append(build(kind, seed=1).to(device))
        others[-1].load_state_dict(state)
    torch.save(model, file := io.BytesIO())
    others.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    for other in others:
        assert_same_results(step(other, x), step(model, x))


@pytest.mark.parametrize(("columns", "bound"), [(256, 0.002), (200, 0.008)])
def test_values_that_are_quantized_again_stay_near_and_unchanged_ones_keep_codes(columns, bound):
    source, other = (
        lineal.freeze(varied_layer("int8", "cpu", features=(columns, 64))) for _ in "ab"
    )
    values, codes = source.weight.clone(), source.weight.operand.data.clone()
    for layer in (source, other):
        layer.weight.copy_(values)
    assert_same_bits(source.weight.operand.data, codes)
    assert error(other.weight, values) < bound


@every_kind
def test_fp8_and_int8_exchange_values_and_never_codes(kind):
    ours, theirs = build(kind), build(kind, seed=1, frozen=False)
    lineal.freeze(lineal.convert(theirs, "fp8")).load_state_dict(ours.state_dict())
    back = build(kind, seed=2)
    back.load_state_dict(theirs.state_dict())
    assert error(theirs(inputs()), ours(inputs())) < 0.1
    assert error(back(inputs()), ours(inputs())) < 0.1


def test_another_tools_int8_codes_are_refused():
    layer = lineal.freeze(lineal.Linear(128, 8, False, recipe="int8"))
    state = {"weight": torch.ones(8, 128, dtype=torch.int8), "weight_scale": torch.ones(8, 1)}
    with pytest.raises(RuntimeError, match="weight_rotated_scale is missing"):
        layer.load_state_dict(state, strict=False)
    with pytest.raises(TypeError, match="codes without their scale"):
        layer.weight.copy_(state["weight"])


@pytest.mark.parametrize("kind", ["dense", "conv1d"])
@pytest.mark.parametrize("edge", [100, 128])
def test_ranges_read_and_write_wherever_they_cut_the_rotation(kind, edge):
    layer, master = build(kind)[2], unconverted(kind, seed=1)[2].weight.detach()
    weight, values = layer.weight.detach()._alias(), layer.weight.clone()
    dim = int(kind == "dense")
    for (start, length), rows in itertools.product([(0, edge), (edge, 280 - edge)], (0, 20)):
        ours, old, new = (
            x.narrow(dim, start, length).narrow(1 - dim, rows, 20) for x in (weight, values, master)
        )
        if start == rows == 0:
            assert torch.equal(ours, old)
        ours.detach().copy_(new)
    assert_codes(*layer.weight.operand[:2], master if dim else master.T)


@pytest.mark.parametrize("adapts", [False, True])
def test_an_adapter_trains_and_a_merge_keeps_its_small_update(adapts):
    peft = pytest.importorskip("peft")
    from lineal.integrations.peft import adapt

    config = peft.LoraConfig(r=8, target_modules=["2"], init_lora_weights=False)
    model = peft.get_peft_model(build(dtype=torch.float32), config)
    layer = (adapt(model) if adapts else model).base_model.model[2]
    before, update = layer.base_layer.weight.clone(), layer.get_delta_weight("default").detach()
    x = torch.randn(8, 280)
    _, dx, *gradients = step(layer, x)
    total = (before + update).double()
    assert error(dx, F.linear(x.double(), total, layer.bias.double()) @ total) < 0.03
    assert len(gradients) == 2 and all(gradient.any() for gradient in gradients)

    factor = float(0.003 * before.norm() / update.norm())
    layer.scaling["default"] *= factor
    moved, update = model.merge_and_unload()[2].weight - before, update * factor
    assert (moved * update).sum() / update.square().sum() == pytest.approx(1, abs=0.02)
    assert (moved - update).norm() < 0.01 * before.norm()


def test_a_small_step_after_unfreeze_is_not_rounded_away():
    layer = lineal.unfreeze(
        lineal.freeze(varied_layer("int8", "cpu", features=(512, 256), dtype=torch.float32))
    )

    def quantized():
        return rotated(lineal.quantize(layer.weight, "int8").dequantize())

    before, update = (
        quantized(),
        torch.randn(256, 512) * layer.weight.detach().std(1, True, True) / 500,
    )
    layer.weight.grad = -update
    torch.optim.SGD([layer.weight], 1.0).step()
    moved, update = quantized() - before, rotated(update)
    assert (moved * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1)


def test_the_weight_cache_changes_no_bit(device):
    model, x = build("experts", frozen=False).to(device, BF16), inputs().to(device)
    expected = step(model, x)
    with lineal.reuse_weights(model):
        for _ in range(2):
            assert_same_results(step(model, x), expected)
