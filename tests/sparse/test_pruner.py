import copy
import gc
import io
from unittest import mock

import pytest
import ranks
import torch
from support import assert_same_results, spread
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lineal
from lineal.sparse import Pruner

BLOCK, END = 32, 8


def build(device, kind=torch.optim.AdamW, recipe=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 120)).to(device)
    if recipe is not None:
        lineal.convert(model, recipe)
    optimizer = kind(model.parameters(), lr=0.01)
    settings = {"start": 2, "end": END, "every": 2} | options
    return model, optimizer, Pruner(model, optimizer, 0.75, BLOCK, **settings)


def train(model, optimizer, pruner, steps, clip=None):
    """Each step's batch depends on its number alone."""
    device = next(model.parameters()).device
    for step in steps:
        x = torch.randn(96, 128, generator=torch.Generator().manual_seed(step)).to(device)
        optimizer.zero_grad()
        (model(x) - x[:, :120]).square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        pruner.step()


def masks(pruner):
    return pruner.state_dict()["masks"]


def test_sparsity_rises_on_a_cubic_schedule(device):
    run, seen = build(device), []
    for step in range(END + 2):
        train(*run, [step])
        seen.append(run[2].sparsity * 32)
    assert seen == [0, 0, 0, 17, 17, 23, 23, 24, 24, 24]


def test_the_smallest_blocks_go(device):
    layer = nn.Linear(64, 64, device=device)
    sizes = torch.tensor([[3.0, -4.0], [1.0, 2.0]], device=device)
    layer.weight.data = spread(sizes, (32, 32), (64, 64))
    pruner = Pruner(layer, torch.optim.SGD(layer.parameters()), 0.5, 32, end=1)
    pruner.step()
    assert pruner.finish().weight_blocks[:, 0, 0].tolist() == [3, -4]


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_adam_leaves_pruned_blocks_and_their_state_exactly_zero(device, options):
    run = model, optimizer, pruner = build(
        device, lambda *args, lr: torch.optim.AdamW(*args, lr, **options)
    )
    train(*run, range(END + 3))
    for name, mask in masks(pruner).items():
        weight = model.get_submodule(name).weight
        kept, state = spread(mask, (BLOCK, BLOCK), weight.shape), optimizer.state[weight]
        for array in (weight, state["exp_avg"], state["exp_avg_sq"]):
            assert torch.equal(array != 0, kept)


def test_packed_layers_go_on_training_as_the_masked_ones_would(device):
    masked, packed = build(device), build(device)
    train(*masked, range(END + 3))
    train(*packed, range(END))
    model, optimizer, pruner = packed
    assert pruner.finish() is model
    train(*packed, range(END, END + 3))
    for index in (0, 2):
        blocks = model[index].weight_blocks
        assert blocks.shape == optimizer.state[blocks]["exp_avg"].shape == (8, BLOCK, BLOCK)
        weight = model[index].weight.to_dense()
        torch.testing.assert_close(weight, masked[0][index].weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize("regrow", [0.0, 0.5])
def test_a_clipped_step_is_the_same_before_and_after_finish(regrow, device):
    runs, steps = [build(device, torch.optim.SGD, regrow=regrow) for _ in range(2)], []
    for run in runs:
        train(*run, range(END), clip=0.01)
    runs[1][2].finish()
    for run in runs:
        train(*run, [END], clip=0.01)
        steps.append(run[0][2].bias.grad)
    torch.testing.assert_close(*steps, atol=0, rtol=1e-3)


def test_regrowth_reads_the_sum_of_the_microbatches_that_clipping_does_not_see(device):
    layer = nn.Linear(64, 16, bias=False, device=device)
    layer.weight.data = spread(torch.arange(1.0, 5, device=device)[None], (16, 16), (16, 64))
    optimizer = torch.optim.SGD(layer.parameters(), 0.0)
    pruner = Pruner(layer, optimizer, 0.5, 16, end=100, every=1, regrow=0.9)
    for _ in range(40):
        pruner.step()
    for sizes in ([9.0, 2, 0, 0], [-9.0, 2, 0, 0]):
        layer(torch.tensor(sizes, device=device).repeat_interleave(16)).sum().backward()
    assert not layer.weight.grad.any()
    optimizer.step()
    pruner.step()
    assert masks(pruner)[""].tolist() == [[0, 1, 0, 1]]


@pytest.mark.parametrize("is_dropped", [False, True])
def test_an_unfinished_pruner_lets_another_optimizer_train_every_block(is_dropped, device):
    model, *rest = build(device)
    train(model, *rest, range(END))
    if is_dropped:
        del rest
        gc.collect()
    train(model, torch.optim.SGD(model.parameters(), 0.1), mock.Mock(), range(2))
    assert model[2].weight.all()


def test_a_second_pruner_goes_on_where_an_unfinished_one_stopped(device):
    run = model, optimizer, _ = build(device)
    train(*run, range(END))
    second = Pruner(model, optimizer, 0.875, 32, end=1)
    train(model, optimizer, second, range(1))
    train(second.finish(), optimizer, second, range(1))
    assert model[2].weight_blocks.shape == (4, 32, 32)


def test_a_converted_model_is_pruned_and_frozen(device):
    run = model, _, pruner = build(device, recipe="fp8")
    train(*run, range(END))
    x = torch.randn(96, 128, device=device)
    expected = model(x)
    lineal.freeze(pruner.finish())
    assert (model(x) - expected).norm() < 0.02 * expected.norm()
    rows = [(row.frozen, row.blocks) for row in lineal.explain(model)]
    assert rows == [(True, "8 of 32 blocks of 32x32")] * 2


@pytest.mark.parametrize(("regrow", "expected"), [(0.0, [0, 0, 1, 1]), (0.9, [0, 1, 0, 1])])
def test_a_pruned_block_of_large_gradient_regrows_from_zero(device, regrow, expected):
    layer = nn.Linear(64, 16, bias=False, device=device)
    layer.weight.data = spread(torch.arange(1.0, 5, device=device)[None], (16, 16), (16, 64))
    optimizer = torch.optim.SGD(layer.parameters(), 0.0)
    pruner = Pruner(layer, optimizer, 0.5, 16, end=100, every=1, regrow=regrow)
    for step in range(41):
        layer.weight.grad = None
        if step == 40:
            assert masks(pruner)[""].tolist() == [[0, 0, 1, 1]]
            layer.weight.grad = torch.ones_like(layer.weight)
            layer.weight.grad[:, 16:32] = 5
        optimizer.step()
        pruner.step()
    assert masks(pruner)[""].tolist() == [expected]
    assert not layer.weight[:, :32].any()


@pytest.mark.parametrize("stop", [1, 5, END, END + 1])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(device, stop):
    def advance(run, steps):
        for step in steps:
            train(*run, [step])
            if step + 1 == END:
                run[2].finish()

    whole, first, second = (build(device, regrow=0.5) for _ in range(3))
    advance(whole, range(END + 3))
    advance(first, range(stop))
    file = io.BytesIO()
    torch.save([part.state_dict() for part in first], file)
    states = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    for index in (2, 0, 1):
        second[index].load_state_dict(states[index])
    advance(second, range(stop, END + 3))
    assert_same_results(*(run[0].state_dict().values() for run in (second, whole)))


def prune_as_replicas(me, is_wrapped):
    model, *_ = build(me.device)
    optimizer, wrapper = torch.optim.AdamW(model.parameters()), DistributedDataParallel(model)
    pruner = Pruner(
        wrapper if is_wrapped else model, optimizer, 0.75, BLOCK, end=4, every=1, regrow=0.5
    )
    with torch.no_grad():  # As rounding can, this makes the ranks disagree on the largest blocks.
        model[2].weight[:, 32 * me.rank : 32 * me.rank + 32] *= 2
    train(wrapper, optimizer, pruner, range(me.rank * 10, me.rank * 10 + 4))
    pruner.finish()
    with pytest.raises(RuntimeError, match=r"wrap its \.module in a new one"):
        train(wrapper, optimizer, pruner, [0])
    found = copy.deepcopy(masks(pruner))
    train(DistributedDataParallel(model), optimizer, pruner, range(me.rank * 10, me.rank * 10 + 2))
    return [*found.values(), *model.state_dict().values()]


@ranks.at_sizes(2)
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_replicas_prune_alike_and_go_on_in_step(is_wrapped, size):
    assert_same_results(*ranks.run(prune_as_replicas, size, is_wrapped))


def test_the_head_is_left_unless_it_is_included(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64))
    model.get_output_embeddings = lambda: model[2]
    optimizer = torch.optim.SGD(model.parameters())
    for options, names in [({}, "01"), ({"skip": "0"}, "1"), ({"include": "2"}, "2")]:
        assert list(masks(Pruner(model, optimizer, 0.5, 16, end=1, **options))) == list(names)


def test_an_optimizer_inside_accelerates_wrapper_is_reached(device):
    accelerate = pytest.importorskip("accelerate")
    layer = nn.Linear(64, 64)
    inner = torch.optim.SGD(layer.parameters(), momentum=0.9)
    optimizer = accelerate.Accelerator(device_placement=False).prepare(inner)
    pruner = Pruner(layer, optimizer, 0.5, 32, end=1)
    for _ in range(2):
        layer(torch.ones(64)).sum().backward()
        optimizer.step()
        pruner.step()
    assert layer.weight.count_nonzero() == 2 * 32 * 32
    assert inner.state[pruner.finish().weight_blocks]["momentum_buffer"].shape == (2, 32, 32)


def make_pruner_with_sharded_state(me):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    layer = nn.Linear(64, 64)
    optimizer = ZeroRedundancyOptimizer(layer.parameters(), torch.optim.AdamW)
    with pytest.raises(TypeError) as error:
        Pruner(layer, optimizer, 0.5, 32, end=1)
    return str(error.value)


@ranks.at_sizes(2)
def test_an_optimizer_that_shards_its_state_is_refused(size):
    assert all(
        "shards its state" in text for text in ranks.run(make_pruner_with_sharded_state, size)
    )


def test_adafactors_state_is_packed_and_steps_much_as_before(device):
    steps = []
    for packs in (False, True):
        run = model, _, pruner = build(device, torch.optim.Adafactor)
        train(*run, range(END))
        before = model[0].weight.detach().clone()
        if packs:
            pruner.finish()
        train(*run, [END])
        steps.append((model[0].weight.detach().to_dense() - before).flatten())
    assert torch.cosine_similarity(*steps, dim=0) > 0.95


def test_state_that_cannot_be_packed_stops_the_next_step_but_not_finish(device):
    run = _, optimizer, pruner = build(device)
    train(*run, range(END))
    next(iter(optimizer.state.values()))["absmax"] = torch.ones(7)
    pruner.finish()
    with pytest.raises(RuntimeError, match=r"state\.clear"):
        train(*run, [END])
    optimizer.state.clear()
    train(*run, [END])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sparsity": 1.0}, ValueError, "sparsity is 1.0"),
        ({"sparsity": float("nan")}, ValueError, "sparsity is nan"),
        ({"regrow": -0.1}, ValueError, "regrow is -0.1"),
        ({"block": 24}, ValueError, "block is 24"),
        ({"block": 16}, ValueError, r"\(32, 64, 128\)"),
        ({"start": 5}, ValueError, "end is 5; pass at least 6"),
        ({"every": 0}, ValueError, "every is 0"),
        ({"end": 0.5}, TypeError, "number of steps"),
        ({"include": "typo"}, ValueError, "typo"),
        ({"skip": "*"}, ValueError, "no linear layer to prune"),
        ({"optimizer": None}, TypeError, "pass a torch Optimizer"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, ValueError, "does not train"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    model = nn.Sequential(lineal.Linear(64, 64, recipe="mxfp8"))
    arguments = {"optimizer": torch.optim.SGD(model.parameters()), "sparsity": 0.5, "end": 5}
    with pytest.raises(error, match=message):
        Pruner(model, **arguments | options)


def test_finishing_early_and_foreign_state_are_refused(device):
    *_, pruner = build(device)
    with pytest.raises(ValueError, match="only 0 of end=8 steps"):
        pruner.finish()
    for state, message in [
        (pruner.state_dict() | {"version": 2}, "version 2"),
        (build(device, every=1)[2].state_dict(), "the same arguments"),
        (build(device, skip="0")[2].state_dict(), "the state has no mask"),
    ]:
        with pytest.raises(ValueError, match=message):
            pruner.load_state_dict(state)
