"""A small model to shard, and the comparison of a sharded model with the one that it came from."""

import copy

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

PLAN = {"*.gate": "column", "*.up": "column", "*.down": "row"}
WIDTH, HIDDEN = 64, 192
EXACT, QUANTIZED = 1e-5, 0.12
"""Relative errors: of fp32 in another order, and of FP8 with scales that follow the shards."""


class Block(nn.Module):
    def __init__(self, hidden=HIDDEN):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, hidden, bias=False), nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


class Stack(nn.Module):
    """`call` runs a block, so that a test can checkpoint it."""

    def __init__(self, hidden=HIDDEN):
        super().__init__()
        self.blocks = nn.ModuleList([Block(hidden), Block(hidden)])
        self.head = nn.Linear(WIDTH, 10)
        self.call = None

    def get_output_embeddings(self):
        return self.head

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.call is None else self.call(block, x)
        return self.head(x)


def line(me):
    return DeviceMesh.from_group(torch.distributed.group.WORLD, me.device.type)


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def tokens(batch=2):
    """The same on every rank, and of a length that 2, 3 and 4 divide."""
    return torch.randn(batch, 12, WIDTH)


def twins(model):
    return model, copy.deepcopy(model)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def values(model):
    """Every Parameter as a whole, plain tensor."""
    return {name: whole(p.detach()).clone() for name, p in model.named_parameters()}


def held_bytes(tensor):
    """The memory behind this rank's part of a tensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.untyped_storage().nbytes()
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return sum(held_bytes(part) for part in parts if isinstance(part, torch.Tensor))


def step(model, x):
    """The output and every gradient, whole and by name."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = model(x)
    y.square().mean().backward()
    return {"y": y.detach(), "dx": x.grad} | gradients(model)


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.requires_grad}


def assert_agree(got, expected, tolerance):
    """Each eighth of each result is compared, so that one rank's wrong part cannot hide."""
    assert got.keys() == expected.keys()
    for name, want in expected.items():
        assert got[name].shape == want.shape, name
        for axis in {0, want.dim() - 1}:
            for ours, theirs in zip(got[name].chunk(8, axis), want.chunk(8, axis), strict=True):
                typical = want.norm() * (theirs.numel() / want.numel()) ** 0.5
                assert (ours - theirs).norm() <= tolerance * max(theirs.norm(), typical), name


def zero_blocks(model, side=16):
    """Zero about half of the blocks of each layer in `model.blocks`, and one whole row of them."""
    for layer in model.blocks.modules():
        if isinstance(layer, nn.Linear):
            kept = torch.rand([length // side for length in layer.weight.shape]) < 0.5
            kept[0] = False
            layer.weight.data *= kept.repeat_interleave(side, 0).repeat_interleave(side, 1)
    return model
