"""Every block size in every dtype and format, through all three products of a training step.

On a GPU most cases compile kernels of their own. `-k quick` takes one case of each kind.
"""

import itertools

import pytest
import torch
from sparse_support import check_step, random_mask
from support import BF16, FORMATS

from lineal import Recipe

SIDES = (16, 32, 64, 128)
SHAPE = (3 * 128 - 24, 5 * 128 - 40)
"""The edges cut blocks of every size."""
FEW, SOME, MANY = 5, 40, 300
"""Token counts, each of which has tiles of its own."""
KINDS = {
    "bf16": ("none", BF16),
    "fp16": ("none", torch.float16),
    "fp32": ("none", torch.float32),
    **{format: (format, BF16) for format in FORMATS if format != "mxfp8-ocp"},
    "weight-only": (Recipe(weight_only=True), BF16),
}
QUICK = {
    *(("bf16", (side, side), MANY) for side in SIDES),
    *((kind, (128, 128), MANY) for kind in KINDS),
    ("bf16", (128, 128), FEW),
    ("bf16", (128, 64), MANY),
    ("bf16", (16, 64), FEW),
    ("bf16", (64, 64), SOME),
    ("fp8", (64, 64), MANY),
    ("fp8", (32, 16), MANY),
    ("fp8", (128, 128), FEW),
    ("fp8-block", (64, 128), MANY),
    ("mxfp8", (32, 64), FEW),
}


def cases():
    every = itertools.product(KINDS, itertools.product(SIDES, SIDES), (FEW, MANY))
    for case in sorted(QUICK.union(every)):
        kind, (height, width), tokens = case
        if kind != "mxfp8" or min(height, width) >= 32:
            group = "quick" if case in QUICK else "exhaustive"
            yield pytest.param(*case, id=f"{group}-{kind}-{height}x{width}-{tokens}")


def uneven_mask(block):
    """An empty block row and column, a last row that is otherwise full, and short ones."""
    mask = random_mask(SHAPE, block, kept=0.3)
    mask[-1] = True
    mask[1] = mask[:, 1] = False
    return mask


@pytest.mark.parametrize(("kind", "block", "tokens"), list(cases()))
def test_the_sparse_kernels_train_as_the_dense_matrix(device, choose_dense, kind, block, tokens):
    choose_dense(False)
    recipe, dtype = KINDS[kind]
    mask = uneven_mask(block)
    check_step(device, recipe, shape=SHAPE, block=block, rows=tokens, mask=mask, dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["none", "fp8"], ids="quick-{}".format)
def test_the_dense_kernels_give_absent_blocks_no_gradient(device, choose_dense, format):
    choose_dense(True)
    check_step(device, format, shape=SHAPE, block=(32, 16), rows=MANY, mask=uneven_mask((32, 16)))


@pytest.mark.parametrize("format", ["none", "fp8"], ids="quick-{}".format)
def test_each_family_walks_more_tiles_than_a_gpu_holds_at_once(device, family, format):
    side, block = (3072 if device.type == "cuda" else 256), (128, 128)
    mask = random_mask((side, side), block, kept=0.3)
    mask[0], mask[-1] = True, False
    check_step(device, format, shape=(side, side), block=block, rows=side - 100, mask=mask)
