"""Layers that every call applies to its input are one stage, and otherwise unchanged."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fusion_support import WIDTH, RoundFirst, inputs, layer_norm, notes, step, twins
from support import E4M3, assert_same_bits, assert_same_results, every_format, held_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import lineal
from lineal.nn import chain

JOINED = "one stage with q, k, v"


class Straight(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, width) for width in (WIDTH, 64, 64))

    def forward(self, x, uses="qkv"):
        q, k, v = self.q(x).view(-1, 2, 64), self.k(x), self.v(x)
        return sum(map({"q": q.sum(1), "k": k.softmax(-1), "v": v}.get, uses))


class Layer(nn.Module):
    def __init__(self, norm=RoundFirst):
        super().__init__()
        self.norm, self.attention = norm(), Straight()

    def forward(self, x, call=lambda module, x: module(x)):
        return call(self.attention, self.norm(x))


@pytest.fixture
def stages(monkeypatch):
    """How many weights each chain has had."""
    found, real = [], chain.run
    monkeypatch.setattr(
        chain, "run", lambda x, ws, *rest: found.append(len(ws)) or real(x, ws, *rest)
    )
    return found


@every_format
@pytest.mark.parametrize("frozen", [False, True])
def test_they_are_one_stage_with_the_results_of_three(format, frozen, device, stages):
    (fused, plain), x = twins(Straight(), device, format, frozen=frozen), inputs(device)
    assert all(JOINED in note for note in notes(fused).values())
    assert_same_results(step(fused, x), step(plain, x))
    with torch.inference_mode():
        assert_same_bits(fused(x=x[:3].clone()), plain(x[:3]))
    assert stages == [3, 1, 1, 1] * 2


@pytest.mark.parametrize("uses", ["q", "kv"])
def test_a_layer_whose_result_is_not_used_gets_no_gradient(uses, device):
    results, values = [], inputs(device)
    for model in twins(Straight(), device):
        x = values.clone().requires_grad_()
        model(x, uses).sum().backward()
        results.append([x.grad, *(each.grad for each in model.parameters())])
    assert [each is None for each in results[0]] == [each is None for each in results[1]]
    assert_same_results(*([each for each in result if each is not None] for result in results))


CHANGES = {
    "hook": lambda model: model.k.register_forward_hook(lambda *arguments: -arguments[-1]),
    "other recipe": lambda model: lineal.convert(model.v, "mxfp8"),
    "unquantized": lambda model: lineal.convert(model, "none"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_change_they_run_apart(change, device, stages):
    (fused, plain), x = twins(Straight(), device), inputs(device)
    CHANGES[change](fused)
    CHANGES[change](plain)
    assert_same_results(step(fused, x), step(plain, x))
    assert 3 not in stages and JOINED not in str(notes(fused))


def test_a_result_needs_a_gradient_only_if_it_would_alone(device, stages):
    fused, _ = twins(Straight(), device)
    fused.k.requires_grad_(False)
    assert not fused(inputs(device), "k").requires_grad


class Writes(Straight):
    def forward(self, x):
        x.data.mul_(2)
        return self.q(x), self.k(x), self.v(x).softmax(-1)


class Helped(Straight):
    def help(self, x):
        return x

    def forward(self, x):
        return self.q(x), self.k(self.help(x)), self.v(x).softmax(-1)


class Twice(Straight):
    def forward(self, x):
        return self.q(x), self.k(x), self.q(x).softmax(-1)


class Branches(Straight):
    def forward(self, x, memory=None):
        return self.q(x), self.k(x if memory is None else memory), self.v(x).softmax(-1)


@pytest.mark.parametrize("kind", [Branches, Writes, Helped, Twice])
def test_nothing_is_made_ahead_of_a_branch_a_write_or_unknown_code(kind, device):
    fused, _ = twins(nn.Sequential(kind(), RoundFirst()), device)
    assert "one stage" not in str(notes(fused))


class Heads(Straight):
    def forward(self, x):
        return self.q(x), self.k(x), self.v(x)


def test_heads_can_each_have_a_backward_pass(device):
    (fused, plain), x = twins(Heads(), device), inputs(device)
    for y in (*fused(x), *plain(x)):
        y.sum().backward()
    assert_same_results(*([each.grad for each in m.parameters()] for m in (fused, plain)))


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_the_hook_of_an_unused_weight_does_not_run(register, device):
    (fused, _), seen = twins(Straight(), device), []
    getattr(fused.v.weight, register)(seen.append)
    fused(inputs(device), "qk").sum().backward()
    assert not seen


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["attention", "all"])
def test_checkpointing_keeps_the_bits(part, reentrant, device):
    (fused, _), x = twins(Layer(), device), inputs(device)
    again = partial(checkpoint, use_reentrant=reentrant)
    function = partial(again, fused) if part == "all" else partial(fused, call=again)
    assert_same_results(step(fused, x, function), step(fused, x))


def fp8_bytes_kept(y):
    """By the one stage behind `y`. A saved-tensor hook would change what it keeps."""
    node = y.grad_fn
    while not hasattr(node, "chain"):
        node = next(each for each, _ in reversed(node.next_functions) if each is not None)
    return held_bytes(
        each for each in node.saved_tensors if each is not None and each.dtype == E4M3
    )


@pytest.mark.parametrize("norm", [RoundFirst, layer_norm])
def test_backward_gets_a_normed_input_back_from_the_norm(norm, device):
    (fused, _), x = twins(Layer(norm), device), inputs(device)
    assert fp8_bytes_kept(fused(x)) == 0
    assert fp8_bytes_kept(fused.attention(x)) == x.numel()
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: kept, lambda kept: kept):
        expected = step(fused, x)
    assert_same_results(step(fused, x), expected)


def test_backward_gets_the_result_of_attention_back_from_it(device):
    layer = lineal.convert(nn.Linear(WIDTH, WIDTH).to(device, torch.bfloat16))

    def attend(x, copied=False):
        heads = x.view(1, -1, 2, 64).transpose(1, 2)
        y = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(x.shape)
        return layer(y.clone() if copied else y)

    x = inputs(device).requires_grad_()
    assert (fp8_bytes_kept(attend(x)), fp8_bytes_kept(attend(x, True))) == (0, x.numel())
    got, expected = step(layer, x, attend), step(layer, x, partial(attend, copied=True))
    assert_same_results(got[2:], expected[2:])
