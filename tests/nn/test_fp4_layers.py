"""Layers and experts with 4-bit weights."""

import copy
import io

import pytest
import support
import torch
import torch.nn.functional as F
from fp4_support import both_formats, error, rounded
from fusion_support import Mlp
from support import (
    BF16,
    assert_product,
    assert_same_bits,
    assert_same_results,
    assert_same_values,
    held_bytes,
    training_step,
    varied,
    varied_layer,
)
from torch import nn
from weights_support import build, inputs, plain

import lineal
from lineal import Recipe

pytestmark = both_formats
every_kind = pytest.mark.parametrize("kind", ["dense", "conv1d", "experts"])


@pytest.mark.parametrize("weight_only", [False, True])
def test_all_three_products_are_right_and_freezing_keeps_their_bits(format, weight_only, device):
    layer = varied_layer(Recipe(format, weight_only=weight_only), device, features=(100, 72))
    x, dy = varied(9, 100, device=device), varied(9, 72, device=device)
    values, side = rounded(layer.weight, format), "none" if weight_only else "fp8"
    y, dx, dw = training_step(layer, x, [layer.weight], dy)
    assert_product(y, support.rounded(x, side), values, layer.bias)
    assert_product(dx, support.rounded(dy, side), support.rounded(values.T, "fp8"))
    assert_product(dw, support.rounded(dy.T, side), support.rounded(x.T, side))

    with lineal.reuse_weights(layer):
        assert_same_results(training_step(layer, x, [layer.weight], dy), [y, dx, dw])
    copies = lineal.quantize(layer.weight, format, role="weight", columnwise=True)
    for function in (
        lambda x: lineal.linear(x, copies, layer.bias, recipe=layer.recipe),
        lineal.freeze(layer),
    ):
        assert_same_results(training_step(function, x, [], dy), [y, dx])
    assert_same_values(layer.weight.double(), values)


def test_a_frozen_weight_takes_little_more_than_four_bits(format):
    layer = lineal.freeze(lineal.Linear(4096, 8, recipe=format))
    bits = held_bytes(layer.weight.operand[:2]) * 8 / layer.weight.numel()
    assert bits == {"mxfp4": 4.25, "nvfp4": 4.53125}[format]


def test_each_expert_is_a_layer_of_its_own(format, device):
    weight = varied(3 * 24, 40, device=device).view(3, 24, 40)
    weight = (weight * weight.new_tensor([1, 2.0**-20, 1])[:, None, None]).requires_grad_()
    x, dy = varied(12, 40, device=device), varied(12, 24, device=device)
    ends = torch.tensor([5, 12, 12], dtype=torch.int32, device=device)
    y, dx, dw = training_step(
        lambda x: lineal.grouped_linear(x, weight, ends, recipe=format), x, [weight], dy
    )
    for index, rows in enumerate((slice(0, 5), slice(5, 12))):
        values, fp8 = rounded(weight[index], format), lambda x: support.rounded(x, "fp8")
        assert_product(y[rows], fp8(x[rows]), values)
        assert_product(dx[rows], fp8(dy[rows]), fp8(values.T))
        assert_product(dw[index], fp8(dy[rows].T), fp8(x[rows].T))


@pytest.fixture
def on_device(device):
    with device:
        yield


def test_fused_modules_and_the_loss_follow_float64(format, on_device):
    model, x = lineal.convert(Mlp(bias=True, width=100, hidden=72), format), torch.randn(8, 100)
    exact, target = Mlp(bias=True, width=100, hidden=72).double(), torch.arange(8)
    exact.load_state_dict(lineal.freeze(model).state_dict())
    shapes = (2, 256, 100), (2, 100, 128), (8, 100)
    gate_up, down, head = (torch.randn(shape) / 8 for shape in shapes)
    index, shares = torch.arange(2).expand(8, 2), torch.rand(8, 2)

    def experts(x):
        gate, up = (x @ rounded(gate_up, format).mT).chunk(2, -1)
        return (F.silu(gate) * up @ rounded(down, format).mT * shares.T[..., None]).sum(0)

    for ours, theirs in (
        (lineal.fuse(model), exact),
        (lambda x: lineal.experts(x, gate_up, down, index, shares, recipe=format), experts),
        (
            lambda x: lineal.linear_cross_entropy(x, head, target, recipe=format),
            lambda x: F.cross_entropy(x @ rounded(head, format).T, target),
        ),
    ):
        pairs = zip(training_step(ours, x, []), training_step(theirs, x.double(), []), strict=True)
        assert all(error(*pair) < 0.09 for pair in pairs)


@every_kind
def test_copies_states_and_pickles_keep_the_bits(format, kind):
    model, file = build(kind, format), io.BytesIO()
    expected = training_step(build(kind, format, frozen=False), inputs(), [])
    torch.save(model, file)
    file.seek(0)
    twins = [model, copy.deepcopy(model), torch.load(file, weights_only=False)]
    for state in (model.state_dict(), plain(kind).state_dict()):
        twins.append(build(kind, format, seed=1))
        twins[-1].load_state_dict(state)
    for twin in twins:
        assert_same_results(training_step(twin, inputs(), []), expected)
    other = plain(kind, seed=1)
    other.load_state_dict(model.state_dict())
    got, master = (m[0].weight if kind == "dense" else m[0].weight.mT for m in (other, plain(kind)))
    assert_same_values(got.double(), rounded(master, format))


@pytest.mark.parametrize("where", [(0, 3, 9), (1, 32, 64), (1, 64, 100), (1, 5, 41)], ids=str)
def test_any_range_is_read_and_written(format, where):
    weight, (dim, start, stop) = build("dense", format)[0].weight, where
    values, part = weight.clone(), weight.detach().narrow(dim, start, stop - start)
    assert_same_values(part.clone(), values.narrow(dim, start, stop - start))
    new = torch.randn(part.shape).to(BF16) / 8
    part.copy_(new)
    values.narrow(dim, start, stop - start).copy_(new)
    assert_same_values(weight.double(), rounded(values, format))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_model_has_the_eager_bits(format):
    model = build("experts", format)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_results(training_step(compiled, inputs(), []), training_step(model, inputs(), []))


@pytest.mark.parametrize("size", [0.007, 0.05, 3])
def test_an_adapter_trains_through_the_weight_and_a_merge_keeps_it(format, size, on_device):
    peft = pytest.importorskip("peft")
    from lineal.integrations.peft import adapt

    base = lineal.freeze(lineal.convert(nn.Sequential(nn.Linear(200, 128, False)), format))
    before, x = base[0].weight.double(), torch.randn(8, 200)
    config = peft.LoraConfig(r=8, lora_alpha=8, target_modules=["0"], init_lora_weights=False)
    model = adapt(peft.get_peft_model(base, config))
    a, b = (p for p in model.parameters() if p.requires_grad)
    b.data *= size * before.norm() / (b @ a).norm().item()
    halves = [half.detach().double().requires_grad_() for half in (a, b)]
    exact = training_step(lambda x: x @ (before + halves[1] @ halves[0]).T, x.double(), halves)
    for ours, theirs in zip(training_step(model, x, [a, b]), exact, strict=True):
        assert error(ours, theirs) < 0.06

    update = (b @ a).detach().double()
    change = model.merge_and_unload()[0].weight.double() - before
    assert float((change * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.02)
    assert error(before + change, before + update) < (0.06 if size < 0.01 else 0.2)


def test_small_updates_survive_after_unfreeze(format):
    layer, x = lineal.freeze(lineal.Linear(256, 256, recipe=format)), torch.randn(4, 256)
    before, y = layer.weight.double(), layer(x)
    lineal.unfreeze(layer)(x).sum().backward()
    assert_same_bits(layer(x), y)
    update = torch.randn_like(before) * before.std() / 50
    change = rounded(layer.weight + update, format) - before
    assert float((change * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.1)


def test_sparsity_is_refused_with_its_cure(format):
    sparse = lineal.sparse.sparsify(plain("sparse"), 32, skip="2")
    dense = build("dense", format, frozen=False)
    for call in (
        lambda: lineal.convert(sparse, format),
        lambda: lineal.sparse.sparsify(build("dense", format), 32),
        lambda: lineal.sparse.Pruner(dense, torch.optim.SGD(dense.parameters()), 0.5, 32, end=2),
        lambda: lineal.linear(inputs(), lineal.sparse.pack(plain()[0].weight, 32), recipe=format),
    ):
        with pytest.raises(ValueError, match='cannot be block-sparse; keep it dense, or use "fp8"'):
            call()
