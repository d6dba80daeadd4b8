"""The ranks of a sharded model need the same batch."""

import dataclasses

import pytest
import ranks
import torch
from parallel.blocks import PLAN, Stack, line, tokens

import lineal


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    labels: torch.Tensor


class Classifier(Stack):
    def forward(self, batch):
        return super().forward(batch.x).gather(-1, batch.labels[..., None])


def own_batches(me, sequence_parallel):
    model = lineal.parallelize(Classifier(), line(me), PLAN, sequence_parallel=sequence_parallel)
    x, labels = tokens(), torch.randint(9, (2, 12))
    one_label = labels.clone()
    one_label[1, 5] += me.rank
    for batch, index in (
        (Batch(x.roll(me.rank, 0), labels), 0),
        (Batch(x[me.rank :], labels[me.rank :]), 0),
        (Batch(x, one_label), 1),
    ):
        with pytest.raises(ValueError, match=f"in this call, input tensor {index}.* same batch"):
            model(batch)
    with torch.no_grad():
        for _ in range(5):
            model(Batch(x * (1 + 1e-6 * me.rank), labels))
        with pytest.raises(ValueError, match="in an earlier call, input tensor 1"):
            for _ in range(64):
                model(Batch(x, one_label))


@ranks.at_sizes(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_batches_that_differ_are_an_error_at_once_in_the_first_calls_and_soon_in_later_ones(
    size, sequence_parallel
):
    ranks.run(own_batches, size, sequence_parallel)


def compiled_batches(me):
    model = lineal.parallelize(Classifier(), line(me), PLAN)
    function = torch.compile(lambda batch: model(batch), backend="eager", fullgraph=True)
    x, labels = tokens(), torch.randint(8, (2, 12))
    function(Batch(x, labels))
    with pytest.raises(ValueError, match="in this call, input tensor 1"):
        function(Batch(x, labels + me.rank))
    torch.compiler.reset()


@ranks.at_sizes(2)
def test_a_compiled_call_compares_the_same_tensors(size):
    ranks.run(compiled_batches, size)
