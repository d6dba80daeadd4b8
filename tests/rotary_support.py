"""Rotary functions as models write them, and a small attention that calls one."""

import torch
import torch.nn.functional as F
from fusion_support import twins
from support import BF16
from torch import nn

import lineal
from lineal.ops import rotary as ops

BATCH, TOKENS, WIDTH, HEADS = 2, 5, 32, (4, 2)


def swapped(x):
    middle = x.shape[-1] // 2
    return torch.cat([-x[..., middle:], x[..., :middle]], dim=-1)


def woven(x):
    return torch.stack([-x[..., 1::2], x[..., 0::2]], dim=-1).flatten(-2)


def whole(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + swapped(q) * sin, k * cos + swapped(k) * sin


def sine_first(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return swapped(q) * sin + q * cos, swapped(k) * sin + k * cos


def in_part(q, k, cos, sin):
    n = cos.unsqueeze(1).shape[-1]
    first, second = whole(q[..., :n], k[..., :n], cos, sin)
    return torch.cat([first, q[..., n:]], dim=-1), torch.cat([second, k[..., n:]], dim=-1)


def narrowed(q, k, cos, sin):
    first, second = whole(q, k, cos, sin)
    return first.to(q.dtype), second.to(k.dtype)


def adjacent_in_fp32(q, k, cos, sin):
    cos, sin, a, b = cos.unsqueeze(1), sin.unsqueeze(1), q.float(), k.float()
    return (a * cos + woven(a) * sin).type_as(q), (b * cos + woven(b) * sin).type_as(q)


def repeated(table):
    return table[..., : table.shape[-1] // 2].repeat_interleave(2, dim=-1)


def adjacent_by_pairs(q, k, cos, sin):
    cos, sin = repeated(cos.unsqueeze(1)), repeated(sin.unsqueeze(1))
    return q * cos + woven(q) * sin, k * cos + woven(k) * sin


embed = whole
"""The global that `Attention` calls."""


class Attention(nn.Module):
    def __init__(self, size=16, norm=None):
        super().__init__()
        self.size = size
        self.q, self.k = (nn.Linear(WIDTH, heads * size) for heads in HEADS)
        self.o = nn.Linear(HEADS[0] * size, WIDTH)
        self.q_norm, self.k_norm = (norm and norm(size) for _ in HEADS)

    def turned(self, x, cos, sin):
        return self(x, cos, sin, attends=False)

    def forward(self, x, cos, sin, attends=True):
        shape = (*x.shape[:-1], -1, self.size)
        q, k = self.q(x).view(shape), self.k(x).view(shape)
        if self.q_norm is not None:
            q = self.q_norm(q)
            k = self.k_norm(k)
        q = q.transpose(1, 2)
        k = k.transpose(1, 2)
        q, k = embed(q, k, cos, sin)
        if not attends:
            return q, k
        mixed = F.scaled_dot_product_attention(q, k, k, enable_gqa=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


def attention_twins(module, device, dtype=BF16):
    """Unquantized, so that no FP8 rounding magnifies a last place."""
    return twins(module, device, "none", dtype=dtype)


def tables(device, columns=16, dtype=BF16, batch=BATCH):
    """The two columns of a pair differ, so that a mix-up shows."""
    angles = torch.randn(batch, TOKENS, columns).to(device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def inputs(device, columns=16, dtype=BF16, batch=BATCH):
    x = torch.randn(BATCH, TOKENS, WIDTH).to(device, dtype)
    return x, *tables(device, columns, dtype, batch)


def count_rotations(monkeypatch):
    """The form of the norms in each fused forward from now on."""
    seen, real = [], ops.rotate

    def counted(*arguments):
        seen.append(arguments[-2])
        return real(*arguments)

    monkeypatch.setattr(ops, "rotate", counted)
    monkeypatch.setattr(lineal.kernels.replay, "run", lambda function, *given: function(*given))
    return seen


def rotary_lines(model):
    return [line for line in repr(lineal.explain(model)).splitlines() if "rotary embedding" in line]
