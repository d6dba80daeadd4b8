"""The first updates after `unfreeze` are not rounded away."""

import pickle

import pytest
import ranks
import torch
from support import assert_same_bits, assert_same_results, every_format
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from weights_support import KINDS, build, inputs

import lineal


def step(model, size):
    """One step down a fixed gradient, by `size` times each weight's norm."""
    weights, generator = [p for p in model.parameters() if p.dim() > 1], torch.Generator()
    for weight in weights:
        weight.grad = weight.detach().clone()
        shard = getattr(weight.grad, "_local_tensor", weight.grad)
        shard = getattr(shard, "_blocks", shard)
        shard.copy_(torch.randn(shard.shape, generator=generator) * shard.std().item() * size)
    torch.optim.SGD(weights, 1.0).step()


def assert_follows_a_step(model, x):
    """Outputs move as far along a step of 0.7 % as they do without quantization."""
    layers, outputs = [m for m in model.modules() if hasattr(m, "recipe")], []
    before = model(x)
    step(model, 0.0)
    assert_same_bits(model(x), before)
    format = layers[0].recipe.format
    for _ in range(2):
        for recipe in ("none", lineal.Recipe(format, weight_only=True)):
            for layer in layers:
                layer.recipe = recipe
            outputs.append(model(x).detach().double())
        step(model, 0.007)
    wanted, got = outputs[2] - outputs[0], outputs[3] - outputs[1]
    assert 0.8 < (wanted * got).sum() / wanted.square().sum() < 1.2


@every_format
@pytest.mark.parametrize("kind", KINDS)
def test_the_forward_follows_a_small_step(kind, format, device):
    model = lineal.unfreeze(build(kind, format, dtype=torch.float32)[:1].to(device))
    assert_follows_a_step(pickle.loads(pickle.dumps(model)), torch.eye(100, device=device))


@pytest.mark.parametrize("change", ["values", "recipe"])
def test_weights_that_rounding_does_not_hold_back_take_exactly_their_step(change):
    model = lineal.unfreeze(build())
    if change == "values":
        model.load_state_dict(build(frozen=False).state_dict())
    else:
        lineal.convert(model, "none")
    before = model[0].weight.clone()
    step(model, 0.0)
    assert_same_bits(model[0].weight, before)


@pytest.mark.parametrize("kind", KINDS)
def test_a_loop_without_an_optimizer_finds_the_weights_as_a_step_would(kind, device):
    ours, theirs = (lineal.unfreeze(build(kind).to(device)) for _ in range(2))
    for loss in [ours(inputs().to(device)).sum() for _ in range(2)]:
        loss.backward()
    torch.optim.SGD(theirs.parameters(), 0.0).step()
    assert_same_results(ours.parameters(), theirs.parameters())


def test_a_compiled_step_is_a_first_step_too():
    model = lineal.unfreeze(build())
    before, optimizer = model[0].weight.clone(), torch.optim.SGD(model.parameters(), 0.0)
    model[0].weight.grad = torch.ones_like(before)
    torch.compile(optimizer.step, backend="eager")()
    assert not torch.equal(model[0].weight, before)


def sharded(me, format):
    line = init_device_mesh("cpu", (me.size,))
    grid = init_device_mesh("cpu", (me.size, 1), mesh_dim_names=("dp", "tp"))
    for tensor, data in ((line, None), (None, line), (grid["tp"], grid["dp"])):
        torch.manual_seed(0)
        model = lineal.convert(nn.Sequential(nn.Linear(128, 256)), format)
        if tensor is not None:
            lineal.parallelize(model, tensor, {"0": "column-gather"})
        lineal.unfreeze(lineal.freeze(model))
        if data is not None:
            fully_shard(model, mesh=data, reshard_after_forward=True)
        assert_follows_a_step(model, torch.eye(128))


@ranks.at_sizes(2)
@pytest.mark.parametrize("format", ["fp8", "fp8-tensor"])
def test_a_sharded_forward_follows_it_too(size, format):
    ranks.run(sharded, size, format)
