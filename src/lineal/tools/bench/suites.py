"""The suites by name."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lineal.tools.bench import (
    async_matmul,
    batches,
    compiled,
    decode,
    experts,
    integers,
    lora,
    matmul,
    memory,
    mlp,
    model,
    parallel,
    quantize,
    shapes,
    sparse,
    startup,
    step,
)
from lineal.tools.bench.contest import Bench, Case
from lineal.tools.bench.tables import Table


class Suite(NamedTuple):
    measure: Callable[[Bench], list[Case]]
    tables: Callable[[Sequence[Case]], list[Table]]
    by_default: bool = True
    profiles: bool = False
    """The profiler stays attached to its process, where it would slow later suites' launches."""


SUITES = {
    "matmul": Suite(matmul.measure_rowwise, matmul.rowwise_tables),
    "shapes": Suite(shapes.measure, shapes.tables),
    "block": Suite(matmul.measure_block, matmul.block_tables),
    "quantize": Suite(quantize.measure, quantize.tables),
    "mlp": Suite(mlp.measure, mlp.tables),
    "decode": Suite(decode.measure, decode.tables),
    "batches": Suite(batches.measure, batches.tables),
    "model": Suite(model.measure, model.tables),
    "compiled": Suite(compiled.measure, compiled.tables),
    "startup": Suite(startup.measure, startup.tables),
    "memory": Suite(memory.measure, memory.tables),
    "async": Suite(async_matmul.measure, async_matmul.tables),
    "parallel": Suite(parallel.measure, parallel.tables, by_default=False),
    "sparse": Suite(sparse.measure, sparse.tables),
    "lora": Suite(lora.measure, lora.tables),
    "int8": Suite(integers.measure, integers.tables),
    "step": Suite(step.measure, step.tables, profiles=True),
    "experts": Suite(experts.measure, experts.tables, profiles=True),
}
