"""Block-sparse matrices and layers for tests, and their checks in float64."""

import torch
from support import (
    BF16,
    as_matrix,
    assert_layer_product,
    assert_product,
    assert_same_bits,
    assert_within,
    randn,
    rounded,
    spread,
    training_step,
    varied,
)

import lineal

SHAPE, BLOCK = (256, 384), (64, 64)


def random_mask(shape, block, kept=0.5):
    """With that share of the blocks, at least one of them kept and one absent."""
    down, across = (-(-length // side) for length, side in zip(shape, block, strict=True))
    count = min(max(round(kept * down * across), 1), down * across - 1)
    return (torch.randperm(down * across) < count).view(down, across)


def sparse_matrix(shape, block, device, *, mask=None, dtype=BF16):
    mask = random_mask(shape, block) if mask is None else mask
    values = varied(*shape, device=device, dtype=dtype) / 16
    return torch.where(spread(mask.to(device), block, shape), values, 0)


def linear_with(matrix, bias=True):
    """A plain nn.Linear whose weight is a copy of `matrix`."""
    layer = torch.nn.Linear(*reversed(matrix.shape), bias, matrix.device, matrix.dtype)
    layer.weight = torch.nn.Parameter(matrix.clone())
    return layer


def sparse_layer(matrix, block, recipe="none"):
    return lineal.convert(lineal.sparse.sparsify(linear_with(matrix), block), recipe)


def blocks_of(matrix, mask, block):
    """The blocks that `mask` keeps, in row-major order and padded with zeros."""
    (down, across), (height, width) = mask.shape, block
    padded = matrix.new_zeros(down * height, across * width)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded.view(down, height, across, width).transpose(1, 2)[mask.to(matrix.device)]


def assert_sparse_step(results, x, matrix, mask, block, bias, dy, recipe):
    """The output and the gradients are those of the dense `matrix`, but for its absent blocks."""
    y, dx, dw, db = results
    assert (y.shape, dx.shape) == (dy.shape, x.shape)
    assert_layer_product(y, x, matrix, recipe, bias)
    assert_layer_product(dx, dy, matrix.T, recipe)
    format = recipe.format if recipe.quantize_weight_grad and not recipe.weight_only else "none"
    left, right = rounded(as_matrix(dy).T, format), rounded(as_matrix(x).T, format)
    exact, size = (
        blocks_of(product, mask, block) for product in (left @ right.T, left.abs() @ right.abs().T)
    )
    assert_within(dw, exact, size * 2.0**-9)
    sums = as_matrix(dy).double()
    assert_within(db, sums.sum(0), sums.abs().sum(0) * 2.0**-20)


def assert_unquantized_product(got, x, matrix, bias=None):
    assert_product(got, as_matrix(x).double(), matrix.detach().double(), bias)


def check_step(device, recipe, *, shape=SHAPE, block=BLOCK, rows=256, mask=None, dtype=BF16):
    mask = random_mask(shape, block) if mask is None else mask
    matrix = sparse_matrix(shape, block, device, mask=mask, dtype=dtype)
    layer = sparse_layer(matrix, block, recipe)
    x, dy = (randn(rows, length, device=device, dtype=dtype) for length in reversed(shape))
    results = training_step(layer, x, layer.parameters(), dy)
    assert_sparse_step(results, x, matrix, mask, block, layer.bias, dy, layer.recipe)
    with torch.no_grad():
        assert_same_bits(layer(x), results[0])
