"""`reuse_weights` and `is_first_microbatch`."""

import contextlib
import copy
import functools
import gc
import itertools
import pickle
import weakref

import pytest
import torch
from support import (
    BF16,
    FORMATS,
    assert_all,
    assert_same_results,
    every_format,
    every_kernel,
    mlp,
    ones,
    ones_layer,
    training_step,
    varied,
    varied_layer,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import lineal
from lineal import ops

MODES = (torch.no_grad, torch.inference_mode, torch.enable_grad)
FLAGS = (None, True, False)


@pytest.fixture
def copies_made(monkeypatch):
    """Call it with a layer to learn which copies of its weight were made since the last call."""
    made, quantize = [], ops.quantize

    def spy(x, scaling, **options):
        copies = quantize(x, scaling, **options)
        names = itertools.compress(("rowwise", "columnwise"), copies)
        made.extend((x.data_ptr(), name) for name in names)
        return copies

    def report(layer):
        names = [name for address, name in made if address == layer.weight.data_ptr()]
        made.clear()
        return names

    monkeypatch.setattr(ops, "quantize", spy)
    monkeypatch.setattr(ops.operations, "quantize", spy)
    return report


@pytest.fixture(params=["scope", "flag"])
def reusing(request):
    """Wrap a layer in a function that reuses its weight, by each of the two interfaces."""
    with contextlib.ExitStack() as scopes:

        def wrap(layer):
            if request.param == "flag":
                return functools.partial(layer, is_first_microbatch=False)
            scopes.enter_context(lineal.reuse_weights(layer))
            return layer

        yield wrap


def call(layer, x, mode, flag=None):
    function = functools.partial(layer, is_first_microbatch=flag)
    if mode is torch.enable_grad:
        return training_step(function, x, layer.parameters())
    with mode():
        return [function(x)]


@every_format
@pytest.mark.parametrize("scoped", [False, True], ids=["no scope", "scope"])
@pytest.mark.parametrize("changes", [False, True], ids=["one recipe", "two recipes"])
def test_every_order_of_calls_matches_a_layer_without_cache(format, scoped, changes, device):
    second = FORMATS[FORMATS.index(format) - 1] if changes else format
    layer, x = varied_layer(format, device, features=(128, 128)), varied(16, 128, device=device)
    weights = itertools.cycle(enumerate(varied(3 * 128, 128, device=device).chunk(3)))
    expected = {}

    for calls in itertools.product(itertools.product(MODES, FLAGS), repeat=2):
        layer = copy.deepcopy(layer)
        steps = zip([*calls, (torch.enable_grad, False)], (format, second, second), strict=True)
        with lineal.reuse_weights(layer) if scoped else contextlib.nullcontext():
            for position, ((mode, flag), recipe) in enumerate(steps):
                layer.recipe = recipe
                # Wherever no reuse is promised, a raw write must show, now and in later calls.
                if position == 0 or flag or (flag is None and not scoped):
                    index, weight = next(weights)
                    layer.weight.data.copy_(weight)
                if (index, recipe) not in expected:
                    expected[index, recipe] = call(copy.deepcopy(layer), x, torch.enable_grad)
                results = call(layer, x, mode, flag)
                same = [
                    (a == b).all() for a, b in zip(results, expected[index, recipe], strict=False)
                ]
                assert torch.stack(same).all(), (calls, position)


@every_format
@every_kernel
@pytest.mark.parametrize("mode", MODES[:2])
def test_training_after_validation_has_its_gradient(format, rows, mode, device):
    x = ones(rows, 128, device=device)
    for first, second in itertools.product(FLAGS, FLAGS):
        layer = ones_layer(format, device)
        call(layer, x, mode, first)
        _, dx = training_step(functools.partial(layer, is_first_microbatch=second), x, [], x)
        assert_all(dx, 128)


@every_format
@pytest.mark.parametrize("mode", MODES[:2])
def test_each_copy_is_made_once_and_only_when_needed(format, mode, device, reusing, copies_made):
    layer, x = varied_layer(format, device), varied(256, 128, device=device)
    function = reusing(layer)
    with mode():
        function(x)
        function(x)
    assert copies_made(layer) == ["rowwise"]
    training_step(function, x, [])
    assert copies_made(layer) == ["columnwise"]
    training_step(function, x, [])
    assert copies_made(layer) == []


@pytest.mark.parametrize("flag", [None, True])
def test_without_reuse_every_step_quantizes(flag, device, copies_made):
    layer, x = varied_layer("fp8", device), varied(256, 128, device=device)
    for _ in range(2):
        call(layer, x, torch.enable_grad, flag)
        assert copies_made(layer) == ["rowwise", "columnwise"]


def by_optimizer(layer, **options):
    layer.weight.grad = -torch.ones_like(layer.weight)
    torch.optim.AdamW([layer.weight], lr=1, weight_decay=0, **options).step()


def by_master_weights(layer):
    master = nn.Parameter(layer.weight.detach().float())
    master.grad = -torch.ones_like(master)
    torch.optim.SGD([master], lr=1).step()
    layer.weight.data.copy_(master)


def by_to(layer):
    layer.weight.data.fill_(2)
    layer.to(BF16)


def twos(layer):
    return torch.full_like(layer.weight, 2)


WAYS_TO_DOUBLE = {
    "fused AdamW": functools.partial(by_optimizer, fused=True),
    "foreach AdamW": functools.partial(by_optimizer, foreach=True),
    "master weights": by_master_weights,
    "in place": lambda layer: layer.weight.detach().mul_(2),
    "load_state_dict": lambda layer: layer.load_state_dict({"weight": twos(layer)}),
    "assign": lambda layer: layer.load_state_dict({"weight": twos(layer)}, assign=True),
    "new Parameter": lambda layer: setattr(layer, "weight", nn.Parameter(twos(layer))),
    "new data": lambda layer: setattr(layer.weight, "data", twos(layer)),
    "to": by_to,
}


@every_format
@pytest.mark.parametrize("way", WAYS_TO_DOUBLE)
def test_a_changed_weight_is_noticed_with_or_without_reuse(format, way, device, reusing):
    x = ones(16, 128, device=device)
    for wrap in (reusing, lambda layer: layer):
        layer = ones_layer(format, device)
        function = wrap(layer)
        training_step(function, x, [])
        WAYS_TO_DOUBLE[way](layer)
        for result in training_step(function, x, [], x):
            assert_all(result, 256)


def test_new_data_at_the_address_of_the_old_is_noticed(device, reusing):
    layer, x = ones_layer("fp8", device), ones(16, 128, device=device)
    function = reusing(layer)
    for value in (1, 2, 4, 8):
        # Releasing the old data first lets the allocator give its address to the new.
        layer.weight.data = x.new_empty(0)
        layer.weight.data = x.new_full((128, 128), value)
        assert_all(function(x), 128 * value)


@pytest.mark.parametrize("error", [None, KeyError])
def test_the_end_of_the_scope_empties_the_cache(error, device):
    layer, x = ones_layer("fp8", device), ones(16, 128, device=device)
    with contextlib.suppress(KeyError), lineal.reuse_weights(layer):
        layer(x)
        if error:
            raise error
    layer.weight.data.fill_(2)
    assert_all(layer(x, is_first_microbatch=False), 256)
    layer.weight.data.fill_(4)
    assert_all(layer(x), 512)


def test_reuse_goes_on_after_an_inner_scope_ends(device, copies_made):
    layer, x = ones_layer("fp8", device), ones(16, 128, device=device)
    with lineal.reuse_weights(layer):
        with lineal.reuse_weights(layer):
            pass
        layer(x)
        layer(x)
    assert copies_made(layer) == ["rowwise"]


@every_format
def test_a_refresh_leaves_a_pending_backward_its_own_weight(format, device):
    layer = ones_layer(format, device)
    early, late = (ones(16, 128, device=device).requires_grad_() for _ in range(2))
    pending = layer(early, is_first_microbatch=True)
    layer.weight.data.fill_(2)
    (pending + layer(late, is_first_microbatch=True)).sum().backward()
    assert_all(early.grad, 128)
    assert_all(late.grad, 256)
    assert_all(layer.weight.grad, 32)


@every_format
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_may_recompute_after_the_scope_has_ended(format, reentrant, device):
    model, x = lineal.convert(mlp(device), format), varied(256, 128, device=device)

    def forward(x):
        with lineal.reuse_weights(model):
            return checkpoint(model, x, use_reentrant=reentrant)

    results = training_step(forward, x, model.parameters())
    assert_same_results(results, training_step(model, x, model.parameters()))


def test_a_parametrized_weight_is_computed_once_a_call_and_never_stale(device, reusing):
    class Doubling(nn.Module):
        factor = 1

        def forward(self, weight):
            self.factor *= 2
            return weight * self.factor

    layer, x, doubling = ones_layer("fp8", device), ones(16, 128, device=device), Doubling()
    nn.utils.parametrize.register_parametrization(layer, "weight", doubling)
    function, doubling.factor = reusing(layer), 1
    assert_all(function(x), 256)
    assert_all(function(x), 512)


def test_the_cache_is_in_no_state_dict_or_pickle(device):
    layer = ones_layer("fp8", device)
    size = len(pickle.dumps(layer))
    layer(ones(16, 128, device=device).requires_grad_(), is_first_microbatch=True)
    assert list(layer.state_dict()) == ["weight"]
    assert len(pickle.dumps(layer)) == size


def test_the_cache_does_not_keep_a_deleted_layer_s_weight_alive(device):
    layer = ones_layer("fp8", device)
    layer(ones(16, 128, device=device), is_first_microbatch=True)
    weight = weakref.ref(layer.weight)
    del layer
    gc.collect()
    assert weight() is None


def test_a_model_without_converted_layers_is_an_error():
    with pytest.raises(ValueError, match=r"lineal\.convert"), lineal.reuse_weights(mlp("cpu")):
        pass
