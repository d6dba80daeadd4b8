"""Layers that read one tensor quantize it once, and never get a stale copy."""

import threading
import weakref
from functools import partial

import pytest
import torch
from fusion_support import (
    WIDTH,
    Attention,
    Block,
    assert_alike,
    assert_trains_alike,
    count_calls,
    counted_inputs,
    inputs,
    notes,
    step,
    twins,
)
from support import E4M3, assert_same_bits, assert_same_results, every_format, held_bytes, saved_by
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import lineal
from lineal import Recipe
from lineal.nn import shared_input

every_mode = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
with_or_without_norm = pytest.mark.parametrize("model", [Attention, Block])


@every_format
def test_projections_quantize_their_input_once_and_keep_their_bits(format, device, monkeypatch):
    (fused, plain), x = twins(Attention(), device, format), counted_inputs(device)
    assert_same_results(step(fused, x), step(plain, x))
    counts = count_calls(monkeypatch)
    fused(x)
    assert counts == {"rows": 2, "columns": 2}  # One for q, k and v, and one for o.
    assert notes(fused) == dict.fromkeys("qkv", "input quantized once for q, k, v") | {"o": None}


def test_projections_save_one_copy_between_them(device):
    (fused, _), x = twins(Attention(), device), inputs(device)
    assert held_bytes(t for t in saved_by(fused, x) if t.dtype == E4M3) == 2 * x.numel()


@every_format
def test_a_block_trains_as_its_unfused_twin(format, device):
    (fused, plain), x = twins(Block(), device, format), inputs(device).view(2, -1, WIDTH)
    assert_alike(fused(x), plain(x))
    assert_trains_alike(fused, plain, x, exact=False)


@every_mode
@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_a_norm_quantizes_for_the_layers_that_follow_it(format, mode, device, monkeypatch):
    (fused, plain), x = twins(Block(), device, format, frozen=True), counted_inputs(device)
    with mode():
        expected, counts = plain(x), count_calls(monkeypatch)
        assert_alike(fused(x), expected)
    assert counts == {"norm with copy": 2, "gated": 1, "rows": 1}  # The last is for o.
    assert notes(fused)["attention.v"] == "input quantized by norm1"


def with_new_data(x):
    for _ in range(3):  # A later tensor may get the memory of the first.
        x.data = -x
    return x


WRITES = {
    "in place": lambda x: x.neg_(),
    "through a view": lambda x: (x.view(-1)[::2].zero_(), x)[1],
    "through detach": lambda x: (x.detach().neg_(), x)[1],
    "by out": lambda x: torch.neg(x, out=x),
    "new data": with_new_data,
    "another tensor": lambda x: -x,
}


@every_mode
@with_or_without_norm
@pytest.mark.parametrize("write", WRITES)
def test_a_change_between_two_projections_is_seen(write, model, mode, device):
    (fused, plain), x = twins(model(), device, frozen=True), inputs(device)
    with mode():
        assert_alike(fused(x.clone(), WRITES[write]), plain(x.clone(), WRITES[write]))


class RawWriter(Attention):
    def forward(self, x):
        raw, q = x.data, self.q(x)
        raw.neg_()
        return q + self.k(x) + self.v(x)


def test_a_raw_write_in_the_parent_s_forward_divides_the_group(device):
    (fused, plain), x = twins(RawWriter(), device), inputs(device)
    assert_same_bits(fused(x.clone()), plain(x.clone()))
    assert (notes(fused)["q"], notes(fused)["k"]) == (None, "input quantized once for k, v")


def test_a_raw_write_in_a_branch_that_the_trace_missed_is_seen(device):
    class Sometimes(Attention):
        def forward(self, x, negate=False):
            q = self.q(x)
            if negate:
                x.data.neg_()
            return q + self.k(x) + self.v(x)

    model = nn.Sequential(Sometimes(), nn.RMSNorm(WIDTH))
    (fused, plain), x = twins(model, device), inputs(device)
    assert_same_bits(fused[0](x.clone(), True), plain[0](x.clone(), True))


@pytest.mark.parametrize("name", ["norm1", "attention", "attention.k"])
def test_a_hook_s_raw_write_is_seen(name, device):
    def negate(module, arguments, output=None):
        (arguments[0] if output is None else output).data.neg_()

    (fused, plain), x = twins(Block(), device), inputs(device)
    for model in (fused, plain):
        module = model.get_submodule(name)
        (module.register_forward_hook if name == "norm1" else module.register_forward_pre_hook)(
            negate
        )
    with torch.no_grad():
        assert_alike(fused(x), plain(x))
    assert "norm1" not in notes(fused)["attention.q"]


def test_a_layer_with_its_own_forward_may_write_to_its_input(device):
    class Writer(lineal.Linear):
        def forward(self, x):
            x.data.neg_()
            return super().forward(x)

    model = Attention()
    model.k = Writer(WIDTH, WIDTH)
    (fused, plain), x = twins(model, device), inputs(device)
    assert_same_bits(fused(x.clone()), plain(x.clone()))
    assert notes(fused)["v"] == "input not shared: k is a Writer with a forward of its own"


def test_nothing_is_shared_beyond_the_parent_s_call(device):
    (fused, plain), x = twins(Block(), device), inputs(device)
    normed = fused.norm1(x)
    for _ in range(2):
        normed.data.neg_()
        assert_same_bits(fused.attention(normed), plain.attention(normed))


def test_the_input_and_its_copy_are_released_after_the_last_reader(device):
    (fused, _), watched, alive = twins(Block(), device), [], []

    def watch(x):
        copy = shared_input.shared_by(fused.attention.k, x)._copies[0]
        watched.extend(weakref.ref(t.untyped_storage()) for t in (x, copy))
        return x

    fused.mlp.register_forward_pre_hook(lambda *_: alive.extend(ref() for ref in watched))
    fused(inputs(device), watch)
    assert alive == [None, None]


def test_an_interrupt_closes_the_scope_and_other_threads_never_see_it(device):
    (fused, _), seen = twins(Block(), device), []

    def look():
        seen.append(shared_input.shared_by(fused.attention.k, inputs(device)) is not None)

    def interrupt(x):
        look()
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fused(inputs(device), interrupt)
    look()
    assert seen == [True, False, False]


@pytest.mark.parametrize(
    "recipe",
    [Recipe("mxfp8"), Recipe(weight_only=True), Recipe(quantize_weight_grad=False)],
    ids=str,
)
def test_readers_with_different_needs_each_get_theirs(recipe, device):
    fused, plain = twins(Attention(), device)
    for model in (fused, plain):
        model.k.recipe = recipe
        lineal.freeze(model.q)
    x = inputs(device)
    assert_same_results(step(fused, x), step(plain, x))


class Checkpointed(nn.Module):
    def __init__(self, inner, **options):
        super().__init__()
        self.inner, self.options = inner, options

    def forward(self, *arguments):
        return checkpoint(self.inner, *arguments, **self.options)


def selective():
    return create_selective_checkpoint_contexts([torch.ops.lineal.matmul_nt.default])


@pytest.mark.parametrize("name", ["", "norm1", "attention", "attention.k", "mlp"])
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": selective},
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing_any_module_keeps_the_results(name, options, device):
    (fused, _), x = twins(Block(), device), inputs(device)
    expected = step(fused, x)
    if name:
        fused.set_submodule(name, Checkpointed(fused.get_submodule(name), **options))
    got = step(fused, x, fused if name else partial(checkpoint, fused, **options))
    # A reentrant checkpoint may add up the gradients of the shared input in another order.
    assert_alike(got, expected, exact=not options["use_reentrant"])


def test_a_projection_recomputed_outside_the_scope_saves_what_it_saved_inside(device):
    def recomputed(x):
        results.append(checkpoint(fused.attention.k, x, use_reentrant=False))
        return x

    (fused, _), results = twins(Block(), device), []
    for between in (recomputed, lambda x: (results.append(fused.attention.k(x)), x)[1]):
        fused(inputs(device).fill_(1).tril(), between)
    weight = fused.attention.k.weight
    assert_same_results(*(torch.autograd.grad(y.sum(), weight) for y in results))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 256])
def test_a_cuda_graph_replays_on_new_input(rows, device):
    (fused, plain), x = twins(Block(), device, frozen=True), inputs(device, rows)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad():
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            fused(x)
        with torch.cuda.graph(graph, stream=stream):
            y = fused(x)
        for _ in range(2):
            x.copy_(inputs(device, rows))
            graph.replay()
            assert_alike(y, plain(x))
