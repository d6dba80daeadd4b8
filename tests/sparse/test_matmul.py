"""`bsr_dense_mm`."""

import math

import pytest
import torch
from sparse_support import blocks_of, random_mask, sparse_matrix
from support import LAYOUTS, TOLERANCE, assert_same_bits, assert_within, laid_out, randn

from lineal.sparse import bsr_dense_mm, pack

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* (beta state|implicitly disabled)")
SHAPE, BLOCK = (256, 384), (64, 64)


def assert_matmul(got, left, right):
    left, right = left.detach().double(), right.detach().double()
    assert_within(got, left @ right, left.abs() @ right.abs() * TOLERANCE)


def batch_of(batch, device, index=torch.int64):
    """Matrices with patterns of their own, as one dense and one BSR tensor."""
    matrices = [sparse_matrix(SHAPE, BLOCK, device) for _ in range(math.prod(batch))]
    each = [matrix.to_sparse_bsr(BLOCK) for matrix in matrices]
    parts = zip(
        *((x.crow_indices().to(index), x.col_indices().to(index), x.values()) for x in each),
        strict=True,
    )
    stacked = (torch.stack(part).view(*batch, *part[0].shape) for part in parts)
    bsr = torch.sparse_bsr_tensor(*stacked, (*batch, *SHAPE))
    return torch.stack(matrices).view(bsr.shape), bsr


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("sparse_batch", "dense_batch"),
    [
        ((), ()),
        ((), (2, 3)),
        ((3,), ()),
        ((3,), (3,)),
        ((1,), (2,)),
        ((2, 1), (3,)),
        ((3,), (2, 1)),
        ((2, 1, 2), (2, 3, 1)),
        ((1,), (0,)),
    ],
    ids=str,
)
def test_batches_broadcast(device, sparse_batch, dense_batch, index):
    matrices, bsr = batch_of(sparse_batch, device, index)
    dense = randn(*dense_batch, SHAPE[1], 80, device=device)
    assert_matmul(bsr_dense_mm(bsr, dense), matrices, dense)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_of_either_operand_changes_no_bit(device, layout):
    _, bsr = batch_of((), device)
    dense = laid_out(randn(SHAPE[1], 80, device=device), layout)
    values = laid_out(bsr.values().flatten(0, 1), layout).unflatten(0, (-1, BLOCK[0]))
    strided, compact = (
        torch.sparse_bsr_tensor(bsr.crow_indices(), bsr.col_indices(), blocks, SHAPE)
        for blocks in (values, values.contiguous())
    )
    got, expected = bsr_dense_mm(strided, dense), bsr_dense_mm(compact, dense.contiguous())
    assert_same_bits(got.contiguous(), expected.contiguous())


@pytest.mark.parametrize("columns", [16, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_long_row_of_small_blocks_is_summed_whole(device, choose_dense, dtype, columns):
    choose_dense(False)
    ones = torch.ones(256, 256, device=device, dtype=dtype)
    dense = (torch.arange(65536, device=device).view(256, 256) / 65536)[:, :columns].to(dtype)
    product = bsr_dense_mm(ones.to_sparse_bsr(16), dense)
    assert product[0, 0] == 127.5
    assert_matmul(product, ones, dense)


@pytest.mark.parametrize(("n", "k", "m"), [(0, 64, 8), (64, 0, 8), (64, 64, 0), (64, 64, 8)])
def test_nothing_to_multiply_gives_zeros(device, n, k, m):
    product = bsr_dense_mm(pack(torch.zeros(n, k, device=device)), torch.ones(k, m, device=device))
    assert torch.equal(product, torch.zeros(n, m, device=device))


def test_both_operands_get_gradients(device):
    mask = random_mask(SHAPE, BLOCK)
    matrix = sparse_matrix(SHAPE, BLOCK, device, mask=mask)
    weight, dense = pack(matrix).requires_grad_(), randn(SHAPE[1], 256, device=device)
    dy = randn(SHAPE[0], 256, device=device)
    bsr_dense_mm(weight, dense.requires_grad_()).backward(dy)
    assert_matmul(dense.grad, matrix.T, dy)
    left, right = dy.double(), dense.detach().double().T
    exact, size = (blocks_of(x, mask, BLOCK) for x in (left @ right, left.abs() @ right.abs()))
    assert_within(weight.grad.values(), exact, size * TOLERANCE)


def test_out_is_filled_and_returned(device):
    matrices, bsr = batch_of((2,), device)
    dense = randn(SHAPE[1], 80, device=device)
    out = dense.new_full((2, SHAPE[0], 80), torch.nan)
    assert bsr_dense_mm(bsr, dense, out=out) is out
    assert_matmul(out, matrices, dense)


def test_bad_arguments_are_named(device):
    matrices, bsr = batch_of((2,), device)
    dense = randn(SHAPE[1], 80, device=device)
    for error, message, call in [
        (TypeError, "to_sparse_bsr", lambda: bsr_dense_mm(matrices, dense)),
        (ValueError, r"must be \[..., 384, M\]", lambda: bsr_dense_mm(bsr, dense.T)),
        (ValueError, r"must be \[..., 384, M\]", lambda: bsr_dense_mm(bsr, dense[:, 0])),
        (TypeError, "cast one of them", lambda: bsr_dense_mm(bsr, dense.float())),
        (ValueError, "move one of them", lambda: bsr_dense_mm(bsr, dense.to("meta"))),
        (ValueError, "equal or 1", lambda: bsr_dense_mm(bsr, dense.expand(3, -1, -1))),
        (ValueError, "the product is", lambda: bsr_dense_mm(bsr, dense, out=dense)),
        (ValueError, "blocks of 8x8", lambda: bsr_dense_mm(matrices[0].to_sparse_bsr(8), dense)),
    ]:
        with pytest.raises(error, match=message):
            call()
