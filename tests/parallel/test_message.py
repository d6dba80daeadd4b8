import pytest
import torch
from support import BF16, FORMATS, assert_same_bits, varied

from lineal import ops
from lineal.core.formats import UNSCALED
from lineal.core.operand import has_aligned_rows
from lineal.core.recipe import Recipe, activation_scaling
from lineal.parallel.message import Layout


def layout_of(format, columns):
    return Layout(columns, activation_scaling(Recipe(format)), BF16)


@pytest.mark.parametrize("format", [*FORMATS, "none"])
@pytest.mark.parametrize("columns", [250, 256])
def test_a_message_holds_each_shard_as_it_was_quantized(format, columns, device):
    layout = layout_of(format, columns)
    shards = [varied(5, columns, device=device) * size for size in (1, 1000)]
    message = layout.empty(10, device)
    for chunk, shard in zip(message.split(5), shards, strict=True):
        layout.write(chunk, shard)
    alone = [ops.dequantize(ops.quantize_one(x, layout.scaling), torch.float32) for x in shards]
    assert has_aligned_rows(layout.operand(message).data)
    assert_same_bits(ops.dequantize(layout.operand(message), torch.float32), torch.cat(alone))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("columns", [1024, 4096, 14336])
def test_fp8_rows_take_little_more_than_half_the_bytes(format, columns):
    assert layout_of(format, columns).pitch <= 0.53 * Layout(columns, UNSCALED, BF16).pitch
