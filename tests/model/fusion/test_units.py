"""Only a module that computes the very function is fused, whatever its name and spelling."""

import enum
import os
import random
import types

import pytest
import torch
import torch.nn.functional as F
from fusion_support import ROWS, WIDTH, Mlp, RoundFirst, assert_alike, inputs, notes, twins
from support import assert_same_bits
from torch import nn

import lineal

Sign = enum.Enum("Sign", "PLUS MINUS")


class Preset:
    level = 1

    def __deepcopy__(self, memo):
        return self


PRESET = Preset()


class Off:
    level = 0

    def __bool__(self):
        return False


class Negating(nn.Identity):
    def __call__(self, x):
        return -super().__call__(x)


def with_forward(base, forward):
    """A module of a class that has the name of `base`, and its own forward."""
    module = type(base.__name__, (base,), {"forward": forward})()
    module.config, module.log = types.SimpleNamespace(limit=None), []
    module.sign, module.preset, module.off = Sign.MINUS, PRESET, Off()
    module.never, module.sometimes = nn.Dropout(0.0), nn.Dropout(0.5)
    module.negating = Negating()
    if base is RoundFirst:
        del module.never, module.sometimes, module.negating
    return module


def fused_beside_a_norm(module, device):
    return twins(nn.Sequential(module, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH)), device)


def limited(m, x):
    y = Mlp.forward(m, x)
    return y if m.config.limit is None else y.clamp(max=m.config.limit)


def negated_if(condition, m, x):
    return -Mlp.forward(m, x) if condition else Mlp.forward(m, x)


SAME_MLPS = {
    "up first": lambda m, x: m.down(m.up(x) * F.silu(m.gate(x))),
    "names swapped": lambda m, x: m.down(torch.mul(m.gate(x), F.gelu(m.up(x)))),
    "in-place activation": lambda m, x: m.down(F.silu(m.gate(x), inplace=True).mul(m.up(x))),
    "dropout of zero": lambda m, x: m.never(Mlp.forward(m, x)),
    "optional argument": lambda m, x, scale=None: Mlp.forward(m, x if scale is None else x * scale),
    "residual": lambda m, x: x + Mlp.forward(m, x),
    "by configuration": limited,
    "by an enum": lambda m, x: negated_if(m.sign is Sign.PLUS, m, x),
}


@pytest.mark.parametrize("name", SAME_MLPS)
def test_other_spellings_of_an_mlp_are_fused(name, device):
    (fused, plain), x = twins(with_forward(Mlp, SAME_MLPS[name]), device), inputs(device)
    assert notes(fused)["down"].startswith("down of a fused")
    assert_alike(fused(x), plain(x))


def test_an_extra_argument_or_a_changed_configuration_takes_effect(device):
    x = inputs(device)
    fused, plain = twins(with_forward(Mlp, SAME_MLPS["optional argument"]), device)
    assert_same_bits(fused(x, scale=2), plain(x, scale=2))
    fused, _ = twins(with_forward(Mlp, limited), device)
    fused.config.limit = 0.0
    assert fused(x).max() == 0
    assert "config.limit has changed" in notes(fused)["down"]
    fused, plain = twins(with_forward(Mlp, SAME_MLPS["by an enum"]), device)
    fused.sign = plain.sign = Sign.PLUS
    assert_same_bits(fused(x), plain(x))


NEGATE = False
SETTINGS = types.ModuleType("settings")
SETTINGS.negate, SETTINGS.act = False, F.silu


def is_negated():
    return NEGATE


class ByGlobal(Mlp):
    negate = False

    def forward(self, x):
        return negated_if(NEGATE, self, x)


class ByParent(ByGlobal):
    def forward(self, x):
        return super().forward(x)


def changeable(way, patch):
    """An MLP, and a call that makes its forward negate."""
    flag, options, name = False, {}, "LINEAL_TEST_NEGATE"

    def set_flag():
        nonlocal flag
        flag = True

    def asking(condition):
        return with_forward(Mlp, lambda m, x: negated_if(condition(m), m, x))

    def setting(target, key, value=True):
        setter = patch.setitem if isinstance(target, dict) else patch.setattr
        return lambda: setter(target, key, value)

    set_global, held = setting(globals(), "NEGATE"), Mlp()
    del held.act
    held.act = lambda x: -F.silu(x) if NEGATE else F.silu(x)
    return {
        "global": lambda: (ByGlobal(), set_global),
        "parent's global": lambda: (ByParent(), set_global),
        "helper's global": lambda: (asking(lambda _: is_negated()), set_global),
        "activation's global": lambda: (held, set_global),
        "helper": lambda: (
            asking(lambda _: is_negated()),
            setting(globals(), "is_negated", lambda: 1),
        ),
        "closure": lambda: (asking(lambda _: flag), set_flag),
        "object": lambda: (asking(lambda _: SETTINGS.negate), setting(SETTINGS, "negate")),
        "operator": lambda: (
            with_forward(Mlp, lambda m, x: m.down(SETTINGS.act(m.gate(x)) * m.up(x))),
            setting(SETTINGS, "act", F.relu),
        ),
        "class": lambda: (asking(lambda _: ByGlobal.negate), setting(ByGlobal, "negate")),
        "dict": lambda: (asking(lambda _: options.get("on")), setting(options, "on")),
        "default": lambda: (asking(lambda _, o=options: bool(o)), setting(options, "on")),
        "environment": lambda: (asking(lambda _: os.getenv(name)), lambda: patch.setenv(name, "1")),
    }[way]()


WATCHED = ["global", "parent's global", "helper's global", "activation's global", "helper"]
WATCHED += ["closure", "object", "operator", "class"]


@pytest.mark.parametrize("way", [*WATCHED, "dict", "default", "environment"])
def test_state_outside_the_module_is_followed_or_else_it_is_not_fused(way, monkeypatch, device):
    module, change = changeable(way, monkeypatch)
    (fused, plain), x = fused_beside_a_norm(module, device), inputs(device)
    before = plain[0](x)
    assert ("down of a fused" if way in WATCHED else "cannot be watched") in notes(fused)["0.down"]
    change()
    assert not torch.equal(plain[0](x), before)
    assert_same_bits(fused[0](x), plain[0](x))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_mlp_follows_a_global(monkeypatch, device):
    (fused, plain), x = twins(ByGlobal(), device, frozen=True), inputs(device)
    compiled = torch.compile(fused, backend="eager", fullgraph=True)
    for value in (False, True):
        monkeypatch.setitem(globals(), "NEGATE", value)
        assert_alike(compiled(x), plain(x))


def detached_gate(m, x):
    with torch.no_grad():
        gate = m.gate(x)
    return m.down(m.act(gate) * m.up(x))


def without_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return Mlp.forward(m, x)


def remembering(m, x):
    m.last = Mlp.forward(m, x)
    return m.last


def scaled_in_place(m, x):
    up = m.up(x)
    up *= 2
    return m.down(m.act(m.gate(x)) * up)


def hiding_its_branch(m, x):
    try:
        sign = -1 if x.sum() > 0 else None
    except Exception:
        sign = None
    return Mlp.forward(m, x) if sign is None else -Mlp.forward(m, x)


OTHER_MLPS = {
    "relu": lambda m, x: m.down(F.relu(m.gate(x)) * m.up(x)),
    "sum": lambda m, x: m.down(m.act(m.gate(x)) + m.up(x)),
    "a clamp that seldom bites": lambda m, x: m.down(m.act(m.gate(x).clamp(max=1e4)) * m.up(x)),
    "scaled residual": lambda m, x: 2 * x + Mlp.forward(m, x),
    "dropout inside": lambda m, x: m.down(m.sometimes(F.silu(m.gate(x)) * m.up(x))),
    "only in training": lambda m, x: Mlp.forward(m, x) if m.training else -Mlp.forward(m, x),
    "only in bf16": lambda m, x: Mlp.forward(m, -x if x.dtype is torch.float16 else x),
    "only for few rows": lambda m, x: Mlp.forward(m, x if x.shape[0] < 9999 else -x),
    "only for non-tensors": lambda m, x: Mlp.forward(m, -x if isinstance(x, torch.Tensor) else x),
    "logging": lambda m, x: (m.log.append(x), Mlp.forward(m, x))[1],
    "detached gate": detached_gate,
    "without autocast": without_autocast,
    "remembering": remembering,
    "scaled in place": scaled_in_place,
    "hiding its branch": hiding_its_branch,
    "by an enum": lambda m, x: negated_if(m.sign == Sign.MINUS, m, x),
    "by identity": lambda m, x: negated_if(m.preset is PRESET, m, x),
    "by equality": lambda m, x: negated_if(m.preset.level and m.preset == PRESET, m, x),
    "by truth": lambda m, x: negated_if(m.off.level or not m.off, m, x),
    "by type": lambda m, x: negated_if(type(m.act) is nn.SiLU, m, x),
    "under autocast": lambda m, x: negated_if(torch.is_autocast_enabled(), m, x),
    "by grad mode": lambda m, x: negated_if(torch.is_grad_enabled() != m.training, m, x),
    "by torch's chance": lambda m, x: negated_if(m.training and torch.rand(()) < 1e-6, m, x),
    "by Python's chance": lambda m, x: negated_if(m.training and random.random() < 1e-6, m, x),
    "by torch's state": lambda m, x: negated_if(torch.get_num_threads() < 0, m, x),
    "by two modes": lambda m, x: negated_if(m.training != m.act.training, m, x),
    "a child with its own call": lambda m, x: m.negating(Mlp.forward(m, x)),
}


@pytest.mark.parametrize("name", OTHER_MLPS)
def test_a_look_alike_of_an_mlp_keeps_its_own_forward(name, device):
    fused, plain = fused_beside_a_norm(with_forward(Mlp, OTHER_MLPS[name]), device)
    assert notes(fused)["0.down"].startswith("not fused as an MLP: its forward ")
    assert fused[0].log == [] and not hasattr(fused[0], "last")
    x = inputs(device)
    assert_same_bits(fused.eval()[0](x), plain.eval()[0](x))


def root_mean(x, eps, dim=-1):
    return torch.rsqrt((x * x).mean([dim], True) + eps)


OTHER_NORMS = {
    "in the input's dtype": lambda m, x: x * root_mean(x, m.eps) * m.weight,
    "over rows": lambda m, x: (x.float() * root_mean(x.float(), m.eps, 0)).to(x.dtype) * m.weight,
    "centred": lambda m, x: RoundFirst.forward(m, x - x.mean(-1, keepdim=True)),
    "two plus": lambda m, x: (m.normalised(x) * (2 + m.weight.float())).to(x.dtype),
    "one plus, rounded": lambda m, x: (m.normalised(x) * (1 + m.weight)).to(x.dtype),
    "left in fp32": lambda m, x: m.normalised(x) * m.weight,
    "always bf16": lambda m, x: m.normalised(x).to(torch.bfloat16) * m.weight,
    "layer norm with a bias alone": lambda m, x: F.layer_norm(x, (WIDTH,), None, m.weight),
    "layer norm of all rows": lambda m, x: F.layer_norm(x, x.shape) * m.weight,
    "layer norm of two dimensions": lambda m, x: F.layer_norm(x, (ROWS, WIDTH)),
}


@pytest.mark.parametrize("name", OTHER_NORMS)
def test_a_look_alike_of_a_norm_keeps_its_own_forward(name, device):
    fused, plain = fused_beside_a_norm(with_forward(RoundFirst, OTHER_NORMS[name]), device)
    reason = "its forward is not exactly that of a known norm"
    assert f"\n1 of 2 norms fused\n0 is not fused: {reason}\n" in repr(lineal.explain(fused))
    x = inputs(device)
    assert_same_bits(fused[0](x), plain[0](x))


SAME_NORMS = [
    lambda m, x: (root_mean(x.type(torch.float32), 0.5) * x.float()).to(x.dtype) * m.weight,
    lambda m, x: F.layer_norm(x, m.weight.shape, m.weight, None, 0.5),
]


@pytest.mark.parametrize("forward", SAME_NORMS)
def test_another_spelling_of_a_norm_is_fused(forward, device):
    (fused, plain), x = (
        fused_beside_a_norm(with_forward(RoundFirst, forward), device),
        inputs(device),
    )
    assert lineal.explain(fused).norms["0"] is None
    assert_alike(fused[0](x), plain[0](x))


def test_a_norm_wider_than_the_kernel_is_left(device):
    fused, _ = fused_beside_a_norm(nn.RMSNorm(16385), device)
    assert lineal.explain(fused).norms["0"] == "it is wider than 16384"
