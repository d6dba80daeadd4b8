"""Small modules for `fuse`, and the comparison of a fused model with its unfused twin."""

import copy
from collections import Counter
from functools import partial

import torch
import torch.nn.functional as F
from support import BF16, assert_same_bits, training_step, varied
from torch import nn

import lineal
from lineal.kernels import replay

WIDTH, HIDDEN, ROWS = 128, 256, 256
ACTIVATIONS = {"silu": nn.SiLU(), "gelu": nn.GELU(), "gelu_tanh": nn.GELU("tanh")}


class Mlp(nn.Module):
    def __init__(self, activation="silu", bias=False, width=WIDTH, hidden=HIDDEN):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias)
        self.up = nn.Linear(width, hidden, bias)
        self.down = nn.Linear(hidden, width, bias)
        self.act = copy.deepcopy(ACTIVATIONS[activation])

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class RoundFirst(nn.Module):
    def __init__(self, width=WIDTH, eps=1e-2):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(width) + 0.5), eps

    def normalised(self, x):
        x = x.float()
        return x * (self.eps + x.square().mean(dim=-1, keepdim=True)).rsqrt()

    def forward(self, x):
        return self.weight * self.normalised(x).type_as(x)


class OnePlus(RoundFirst):
    def forward(self, x):
        return ((self.weight.float() + 1) * self.normalised(x)).to(dtype=x.dtype)


def round_last(width=WIDTH, eps=1e-2):
    norm = nn.RMSNorm(width, eps)
    nn.init.uniform_(norm.weight, 0.5, 1.5)
    return norm


def layer_norm(width=WIDTH, eps=1e-2, **options):
    norm = nn.LayerNorm(width, eps, **options)
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return norm


NORMS = {"round-first": RoundFirst, "round-last": round_last, "one-plus": OnePlus}
LAYER_NORMS = {
    "layer norm": layer_norm,
    "layer norm without bias": partial(layer_norm, bias=False),
    "bare layer norm": partial(layer_norm, elementwise_affine=False),
}


class Attention(nn.Module):
    """Three projections of one input. With `between`, a branch that no trace takes runs it."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, between=None):
        q = self.q(x)
        if between is not None:
            x = between(x)
        k, v = self.k(x), self.v(x)
        return self.o(torch.sigmoid(q * k) * v)


class Block(nn.Module):
    def __init__(self, norm=RoundFirst):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = norm(), Attention(), norm(), Mlp()

    def forward(self, x, between=None):
        x = x + self.attention(self.norm1(x), between)
        return x + self.mlp(self.norm2(x))


def twins(model, device, recipe="fp8", *, frozen=False, dtype=BF16):
    """The model fused, and a copy that is only converted."""
    model = lineal.convert(model.to(device, dtype), recipe)
    plain, fused = copy.deepcopy(model), lineal.fuse(model)
    return (lineal.freeze(fused), lineal.freeze(plain)) if frozen else (fused, plain)


def inputs(device, rows=ROWS, dtype=BF16):
    return varied(rows, WIDTH, device=device, dtype=dtype)


def assert_near(got, expected, tolerance):
    """The whole is within `tolerance`, and no row is far off, as a misplaced scale would be."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    error, expected = got.detach().double() - expected.detach().double(), expected.detach().double()
    assert error.norm() <= tolerance * expected.norm()
    typical = expected.norm(dim=-1).mean()
    assert (error.norm(dim=-1) <= 4 * tolerance * (expected.norm(dim=-1) + typical)).all()


def assert_alike(got, expected, *, exact=True):
    """The same bits on the CPU. A GPU's exp and sums differ from torch's in the last place, as
    does a norm's gradient anywhere, and that can tip an FP8 value further on to its neighbour."""
    if isinstance(got, torch.Tensor):
        got, expected = [got], [expected]
    for ours, theirs in zip(got, expected, strict=True):
        if theirs is None:
            assert ours is None
        elif exact and not ours.is_cuda:
            assert_same_bits(ours, theirs)
        else:
            assert_near(ours, theirs, 0.03 if exact else 0.06)


def step(model, x, function=None):
    return training_step(model if function is None else function, x, model.parameters())


def assert_trains_alike(fused, plain, x, *, exact=True):
    assert_alike(step(fused, x), step(plain, x), exact=exact)


def count_calls(monkeypatch):
    """Count the quantizers that run from now on, by kind. "rows" and "columns" count the copies
    that the ordinary one makes of matrices with `ROWS + 16` rows, which no weight has."""
    counts = Counter()

    def watch(module, name, count):
        real = getattr(module, name)

        def counted(*arguments, **options):
            counts.update(count(*arguments, **options))
            return real(*arguments, **options)

        monkeypatch.setattr(module, name, counted)

    def copies(x, scaling, *, rowwise=True, columnwise=False, **_):
        is_counted = len(x) == ROWS + 16 and scaling.name != "none"
        return ["rows"] * rowwise + ["columns"] * columnwise if is_counted else []

    def norm(*arguments):
        return ["norm" if arguments[-1].name == "none" else "norm with copy"]

    for module in (lineal.ops, lineal.ops.operations):
        watch(module, "quantize", copies)
    watch(lineal.ops, "quantize_gated", lambda g, *_: ["gated" if g.dh is None else "gradients"])
    watch(lineal.ops, "write_gated", lambda *_: ["written"])
    watch(lineal.ops, "normalize", norm)
    monkeypatch.setattr(replay, "run", lambda function, *arguments: function(*arguments))
    return counts


def counted_inputs(device, dtype=BF16):
    return inputs(device, ROWS + 16, dtype)


def notes(model):
    return {row.name: row.fusion for row in lineal.explain(model)}


def exact_activation(gate, activation):
    if activation == "silu":
        return gate / (1 + torch.exp(-gate))
    return F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")
