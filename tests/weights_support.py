"""Small models of every kind of weight. No side is a multiple of 128, nor of three."""

import torch
from experts_support import EXPERTS, TOP, stacks
from support import BF16
from torch import nn

import lineal

KINDS = ("dense", "conv1d", "sparse", "experts")


class Mixture(nn.Module):
    """Experts that are stored transposed and have biases, behind a fixed routing."""

    def __init__(self, count=EXPERTS):
        super().__init__()
        self.experts = stacks("gpt_oss", seed=None, width=100, inner=40, num_local_experts=count)

    @property
    def weight(self):
        return self.experts.gate_up_proj

    def forward(self, x):
        shares, index = x[:, : self.experts.num_experts].detach().sigmoid().topk(TOP)
        return self.experts(x, index, shares)


def plain(kind="dense", seed=0, dtype=BF16):
    """Each seed has other values, and for "sparse" other zero blocks, but as many."""
    torch.manual_seed(seed)
    if kind == "conv1d":
        from transformers.pytorch_utils import Conv1D

        return nn.Sequential(Conv1D(280, 100), nn.ReLU(), Conv1D(40, 280)).to(dtype)
    if kind == "experts":
        return nn.Sequential(Mixture(), nn.ReLU(), nn.Linear(100, 40)).to(dtype)
    model = nn.Sequential(nn.Linear(100, 280), nn.ReLU(), nn.Linear(280, 40)).to(dtype)
    if kind == "sparse":
        down, across = torch.arange(280) // 32, torch.arange(100) // 32
        model[0].weight.data[(down[:, None] + across + seed) % 2 == 0] = 0
    return model


def build(kind="dense", format="fp8", seed=0, frozen=True, dtype=BF16):
    model = plain(kind, seed, dtype)
    if kind == "sparse":
        lineal.sparse.sparsify(model, 32, skip="2")
    lineal.convert(model, format)
    if format == "fp8-tensor" and isinstance(model[0], Mixture):
        lineal.convert(model[0], "fp8")
    return lineal.freeze(model) if frozen else model


def inputs():
    return torch.randn(8, 100, generator=torch.Generator().manual_seed(7)).to(BF16)
