"""The rotary embedding's Function against float64."""

from functools import partial

import pytest
import torch
from rotary_support import BATCH, HEADS, TOKENS, tables
from support import BF16, assert_same_bits, assert_within
from torch.utils.flop_counter import FlopCounterMode

from lineal.core.norm_reference import RMS_FORMS
from lineal.kernels import replay
from lineal.kernels.recorder import Recorder
from lineal.nn.rotary import Formula, Norms, rotate

EPS = 1e-2


def heads(device, size, dtype=BF16):
    """Queries and keys, as columns of one matrix."""
    matrix = torch.randn(BATCH, TOKENS, sum(HEADS) + 1, size).to(device, dtype)
    return [x.requires_grad_() for x in matrix.transpose(1, 2).split([*HEADS, 1], 1)[:2]]


def norms_of(form, device, size, dtype=BF16):
    if form == "none":
        return Norms()
    weights = [(torch.rand(size) + 0.5).to(device, dtype).requires_grad_() for _ in HEADS]
    return Norms(*weights, form, EPS)


def exact(x, weight, cos, sin, adjacent, form):
    """One element at a time."""
    if weight is not None:
        x = x / (x.pow(2).mean(-1, keepdim=True) + EPS).sqrt() * (weight + (form == "one-plus"))
    columns, width = list(x.unbind(-1)), cos.shape[-1]
    for at in range(width):
        partner = at ^ 1 if adjacent else (at + width // 2) % width
        across = x[..., partner] * sin[:, None, :, at] * (-1 if at < partner else 1)
        columns[at] = x[..., at] * cos[:, None, :, at] + across
    return torch.stack(columns, -1)


def results(function, leaves, dys, order=1):
    outs = function(*leaves)
    dys = [dy.to(out.dtype) for dy, out in zip(dys, outs, strict=True)]
    found = torch.autograd.grad(outs, leaves, dys, create_graph=order == 2)
    if order == 2:
        found = torch.autograd.grad(sum(x.pow(2).sum() for x in found), leaves)
    return [*outs, *found]


def assert_as_in_float64(xs, cos, sin, formula, norms, step, order=1):
    def ours(q, k, *_):
        return rotate(q, k, cos, sin, formula, norms)

    def theirs(q, k, q_weight=None, k_weight=None):
        turn = partial(exact, cos=cos.double(), sin=sin.double(), adjacent=formula.adjacent)
        return turn(q, q_weight, form=norms.form), turn(k, k_weight, form=norms.form)

    leaves = [*xs, *(weight for weight in norms[:2] if weight is not None)]
    dys = [torch.randn(x.shape).to(x.device, x.dtype) for x in xs]
    wide = [x.detach().double().requires_grad_() for x in leaves]
    pairs = results(ours, leaves, dys, order), results(theirs, wide, dys, order)
    for got, expected in zip(*pairs, strict=True):
        assert_within(got, expected, expected.abs().amax(-1, keepdim=True) * step)


@pytest.mark.parametrize("form", ["none", *RMS_FORMS])
@pytest.mark.parametrize(
    ("size", "width", "adjacent", "dtype", "batch"),
    [
        (64, 64, False, BF16, 1),
        (80, 20, False, torch.float16, BATCH),
        (96, 48, True, torch.float32, BATCH),
    ],
)
def test_results_and_gradients_are_those_of_float64(
    form, size, width, adjacent, dtype, batch, device
):
    given = heads(device, size, dtype), *tables(device, width, dtype, batch)
    step = max(3 * torch.finfo(dtype).eps, 2.0**-18)
    assert_as_in_float64(*given, Formula(adjacent, True), norms_of(form, device, size, dtype), step)


def test_its_gradients_have_gradients(device):
    given = heads(device, 8, torch.float32), *tables(device, 8, torch.float32)
    norms = norms_of("round-first", device, 8, torch.float32)
    assert_as_in_float64(*given, Formula(), norms, 2.0**-14, order=2)


@pytest.mark.parametrize("form", ["none", "round-first"])
def test_gradients_of_any_strides_come_back_laid_out_as_a_projection_s_result(form, device):
    xs = heads(device, 16)
    outs = rotate(*xs, *tables(device), Formula(), norms_of(form, device, 16))
    dys = [torch.randn(1, *x.shape[1:]).to(device, BF16).expand_as(x) for x in xs]
    expected = torch.autograd.grad(outs, xs, [dy.contiguous() for dy in dys], retain_graph=True)
    assert all(dx.transpose(1, 2).is_contiguous() for dx in expected)
    for dims in ((0, 0), (1, 2), (0, 2), (2, 3)):
        laid_out = [dy.transpose(*dims).contiguous().transpose(*dims) for dy in dys]
        got = torch.autograd.grad(outs, xs, [laid_out[0], dys[1]], retain_graph=True)
        for ours, theirs in zip(got, expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=2.0**-7, atol=2.0**-20)


@pytest.mark.parametrize("form", ["none", "round-first"])
def test_backward_keeps_only_what_it_was_given(form, device):
    xs, given, norms = heads(device, 16), tables(device), norms_of(form, device, 16)
    q, _ = rotate(*xs, *given, Formula(), norms)
    saved = q.grad_fn.saved_tensors
    needed = given if form == "none" else (*xs, *norms[:2], *given)
    assert [x.data_ptr() for x in saved] == [x.data_ptr() for x in needed]


def test_keys_that_need_no_gradient_ask_for_none(device):
    q, k = heads(device, 16)
    outs = rotate(q, k.detach(), *tables(device), Formula(), Norms())
    assert [out.requires_grad for out in outs] == [True, False]


def test_a_dispatch_mode_changes_no_bit(device):
    xs, given, norms = heads(device, 16), tables(device), norms_of("one-plus", device, 16)
    step = partial(
        results, lambda q, k, *_: rotate(q, k, *given, Formula(), norms), [*xs, *norms[:2]], xs
    )
    with FlopCounterMode(display=False):
        watched = step()
    for got, expected in zip(watched, step(), strict=True):
        assert_same_bits(got, expected)


def test_a_tape_can_tell_columns_of_one_matrix_apart(device, monkeypatch):
    able, run = [], replay.run

    def watched(function, static, tensors):
        able.append(Recorder([x for x in tensors if x is not None]).can_tell_inputs_apart())
        return run(function, static, tensors)

    monkeypatch.setattr(replay, "run", watched)
    given, norms = tables(device), norms_of("round-first", device, 16)
    for _ in range(3):  # On a GPU, the last is a replay.
        assert_as_in_float64(heads(device, 16), *given, Formula(), norms, 2.0**-5)
    assert able == [True] * 6


OTHER_CALLS = {
    "tables with a gradient": lambda q, k, cos, sin: (q, k, cos, sin.requires_grad_()),
    "one position for all": lambda q, k, cos, sin: (q, k, cos[:, :1], sin[:, :1]),
    "tables without a batch": lambda q, k, cos, sin: (q, k, cos[0], sin[0]),
    "tables too narrow": lambda q, k, cos, sin: (q, k, cos[..., :8], sin[..., :8]),
    "two dtypes": lambda q, k, cos, sin: (q, k.float(), cos, sin),
    "float64": lambda *given: [x.double() for x in given],
    "no tokens": lambda *given: [x[..., :0, :] for x in given],
    "expanded heads": lambda q, k, cos, sin: (q, k[:, :1].expand_as(k), cos, sin),
    "two devices": lambda q, k, cos, sin: (q, k, cos.to("meta"), sin.to("meta")),
    "no keys": lambda q, k, cos, sin: (q, None, cos, sin),
}


@pytest.mark.parametrize("kind", OTHER_CALLS)
def test_other_calls_are_left_to_the_model(kind, device):
    given = OTHER_CALLS[kind](*heads(device, 16), *tables(device))
    assert rotate(*given, Formula(), Norms()) is None
