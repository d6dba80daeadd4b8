"""In "int8" a token's result has the same bits at any batch size, in whichever kernel."""

import functools

import pytest
import torch
from experts_support import EXPERTS, TOP, routed, stacks
from fusion_support import Mlp
from support import BF16, assert_same_bits, varied, varied_layer
from torch import nn

import lineal
from lineal.core.formats import FORMATS
from lineal.kernels import plan
from lineal.kernels.gpu import FAMILIES, Gpu, gpu_of

_INT8 = plan.Product(*FORMATS["int8"], BF16, "precise")
_H100_MULTIPROCESSORS = 132

pytestmark = pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])


def sizes(device):
    """The width and the most tokens. On a GPU they reach the largest tiles."""
    return (4096, 2100) if device.type == "cuda" else (256, 140)


def counts(device, plans):
    """The token counts on either side of each change in `plans(tokens, gpu)`."""
    own, most = gpu_of(device) if device.type == "cuda" else None, sizes(device)[1]
    gpus = [own] if own else [Gpu(family, _H100_MULTIPROCESSORS) for family in FAMILIES]
    found = [[plans(tokens, gpu) for gpu in gpus] for tokens in range(1, most + 1)]
    lasts = [tokens for tokens in range(1, most) if found[tokens - 1] != found[tokens]]
    assert len(lasts) >= 2
    return sorted({1, 128, 129, *lasts, *(tokens + 1 for tokens in lasts)})


def dense_plans(shapes, tokens, gpu):
    return [
        (
            plan.plan_matmul(tokens, n, k, _INT8, gpu),
            plan.plan_gate(tokens, n, k, _INT8, gpu),
            plan.one_launch_is_faster(tokens, n * k, _INT8.a, is_eager=False),
            plan.one_launch_is_faster(tokens, n * k, _INT8.a, is_eager=True),
        )
        for shape in shapes
        for n, k in (shape, shape[::-1])
    ]


def assert_invariant(module, batch, token_counts):
    def step(x, *routing):
        y = module(x := x.detach().requires_grad_(), *routing)
        return y, torch.autograd.grad(y, x, y.detach())[0]

    whole = step(*batch)
    for tokens in token_counts:
        # The last tokens, so that each has another place than in the whole batch.
        part = [each[-tokens:].clone() for each in batch]
        # On a GPU the second call records its launches, and the third replays them.
        for _ in range(3 if part[0].is_cuda else 1):
            for ours, theirs in zip(step(*part), whole, strict=True):
                assert_same_bits(ours, theirs[-tokens:])
            with torch.no_grad():
                assert_same_bits(module(*part), whole[0][-tokens:])


def prepared(module, frozen):
    module = lineal.convert(module, "int8")
    return lineal.freeze(module) if frozen else module


@pytest.mark.parametrize("columns", [200, 512])
def test_a_layer(columns, frozen, family, device):
    width, most = sizes(device)
    layer = prepared(varied_layer("int8", device, features=(columns, width)), frozen)
    plans = functools.partial(dense_plans, [(width, columns)])
    assert_invariant(layer, [varied(most, columns, device=device)], counts(device, plans))


def test_a_fused_mlp(frozen, family, device):
    hidden, most = sizes(device)
    mlp = lineal.fuse(prepared(Mlp(bias=True, hidden=hidden).to(device, BF16), frozen))
    assert all(row.fusion for row in lineal.explain(mlp))
    plans = functools.partial(dense_plans, [(hidden, 128), (2 * hidden, 128)])
    assert_invariant(mlp, [varied(most, 128, device=device)], counts(device, plans))


def test_a_layer_of_experts(frozen, family, device):
    inner, most = sizes(device)
    experts = prepared(nn.Sequential(stacks(device=device, width=128, inner=inner)), frozen)[0]

    def plans(tokens, gpu):
        shapes = (2 * inner, 128), (128, 2 * inner), (128, inner), (inner, 128)
        return [plan.plan_grouped(tokens * TOP, EXPERTS, *shape, _INT8, gpu) for shape in shapes]

    assert_invariant(experts, routed(experts, most), counts(device, plans))
