"""The fused norms against float64, and against the module's own forward."""

import pytest
import torch
from fusion_support import (
    LAYER_NORMS,
    NORMS,
    ROWS,
    WIDTH,
    RoundFirst,
    assert_alike,
    assert_trains_alike,
    count_calls,
    inputs,
    twins,
)
from support import (
    BF16,
    assert_same_bits,
    assert_within,
    held_bytes,
    saved_by,
    training_step,
    varied,
)
from torch import nn
from torch.nn.utils import parametrize

import lineal

FORMS = NORMS | LAYER_NORMS | {"bare": lambda width=WIDTH: nn.RMSNorm(width, 1e-2, False)}
every_form = pytest.mark.parametrize("form", FORMS)
both_kinds = pytest.mark.parametrize("form", ["round-first", "layer norm"])


def norm_twins(norm, device, dtype=BF16):
    model = nn.Sequential(norm, nn.ReLU(), nn.Linear(WIDTH, WIDTH))
    return [twin[0] for twin in twins(model, device, dtype=dtype)]


@every_form
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
def test_the_result_and_all_gradients_are_those_of_float64(form, dtype, device, monkeypatch):
    (norm, _), counts = norm_twins(FORMS[form](250), device, dtype), count_calls(monkeypatch)
    x, dy = (varied(6 * 11, 250, device=device, dtype=dtype).view(6, 11, 250) / 8 for _ in range(2))
    x += x.std(-1, keepdim=True)
    parameters = [each.detach().double().requires_grad_() for each in norm.parameters()]

    def exact(x):
        weight, bias = (*parameters, *(1, 0)[len(parameters) :])
        x = x - x.mean(-1, keepdim=True) if form in LAYER_NORMS else x
        gain = weight + (form == "one-plus")
        return x / (x.pow(2).mean(-1, keepdim=True) + 1e-2).sqrt() * gain + bias

    y, *gradients = training_step(norm, x, norm.parameters(), dy)
    exact_y, *exact_gradients = training_step(exact, x.double(), parameters, dy.double())
    step = max(torch.finfo(dtype).eps, 2.0**-20)
    assert_within(y, exact_y, (exact_y.abs() + (1 if form in LAYER_NORMS else 2.0**-12)) * step)
    for ours, theirs in zip(gradients, exact_gradients, strict=True):
        assert_within(ours, theirs, theirs.abs().amax(-1, keepdim=True) * step)
    assert counts == {"norm": 1}


@every_form
def test_it_rounds_where_the_module_does(form, device):
    (fused, plain), x = norm_twins(FORMS[form](), device), inputs(device)
    # Rounding at another step changes a quarter of the elements.
    assert (fused(x) != plain(x)).float().mean() <= (0.01 if x.is_cuda else 0)


def test_torch_s_default_eps_is_kept(device):
    fused, plain = norm_twins(nn.RMSNorm(WIDTH), device)
    x = inputs(device) * 1e-4
    assert_alike(fused(x), plain(x))


def test_it_saves_its_input_and_one_number_a_row(device):
    (norm, _), x = norm_twins(RoundFirst(), device), inputs(device)
    assert held_bytes(saved_by(norm, x)) == x.nbytes + norm.weight.nbytes + 4 * ROWS


@pytest.mark.parametrize("trained", ["input", "weight", "bias"])
def test_each_gradient_can_be_asked_for_alone(trained, device):
    results, x = [], inputs(device).requires_grad_(trained == "input")
    for norm in norm_twins(FORMS["layer norm"](), device):
        leaf = getattr(norm.requires_grad_(False), trained, x).requires_grad_()
        results.append(torch.autograd.grad(norm(x).mul_(2).sum(), leaf))
    assert_alike(*results, exact=False)


@both_kinds
def test_second_derivatives_and_transforms_stay_right(form, device):
    results, x = [], inputs(device, dtype=torch.float32).requires_grad_()
    for norm in norm_twins(FORMS[form](), device, torch.float32):
        (dx,) = torch.autograd.grad(norm(x).pow(3).sum(), x, create_graph=True)
        second = torch.autograd.grad(dx.pow(2).sum(), (x, *norm.parameters()))
        results.append([*second, torch.vmap(norm)(x), *torch.func.jvp(norm, (x,), (x.cos(),))])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_layer_norm_takes_a_transposed_input(device, monkeypatch):
    (fused, plain), x = norm_twins(FORMS["layer norm"](), device), inputs(device).T.contiguous().T
    counts = count_calls(monkeypatch)
    assert_trains_alike(fused, plain, x, exact=False)
    assert counts == {"norm": 1} and fused(x).stride() == plain(x).stride()


def test_a_norm_without_a_weight_still_refuses_another_width(device):
    norm, _ = norm_twins(FORMS["bare layer norm"](), device)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        norm(inputs(device).view(-1, 2 * WIDTH))


def test_other_layouts_and_dtypes_get_the_module_s_own_result(device):
    (fused, plain), x = norm_twins(RoundFirst(), device), inputs(device)
    for odd in (x.T.contiguous().T, x.float(), x.double(), x[:0], x[:, :1].contiguous()):
        assert_same_bits(fused(odd), plain(odd))
        assert fused(odd).stride() == plain(odd).stride()


@every_form
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_gives_the_module_s_own_dtype(form, device):
    for held, dtype in ((BF16, BF16), (torch.float32, BF16), (torch.float32, torch.float32)):
        (fused, plain), x = norm_twins(FORMS[form](), device, held), inputs(device, dtype=dtype)
        with torch.autocast(device.type, BF16):
            assert_alike(fused(x), plain(x), exact=False)


def test_changes_after_fuse_take_effect_and_are_explained(device):
    model = nn.Sequential(RoundFirst(), RoundFirst(), RoundFirst(), nn.Linear(WIDTH, WIDTH))
    fused, plain = twins(model, device)
    for twin in (fused, plain):
        twin[0].eps = 4.0
        parametrize.register_parametrization(twin[1], "weight", nn.Tanh())
        twin[2].weight = nn.Parameter(-twin[2].weight.detach())
    x = inputs(device)
    for ours, theirs in zip(fused[:3], plain[:3], strict=True):
        assert_alike(ours(x), theirs(x))
    assert lineal.explain(fused).norms == {
        "0": "eps has changed; call lineal.fuse again",
        "1": "its weight is computed from other tensors",
        "2": None,
    }
    assert lineal.explain(lineal.fuse(fused)).norms["0"] is None
    assert_alike(fused[0](x), plain[0](x))
