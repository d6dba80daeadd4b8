"""The suite `compiled`: the fused Llama beside bf16 and torchao, under torch.compile."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor, nn

from lineal.tools.bench import llama, peers
from lineal.tools.bench.changes import Change, converted, unchanged
from lineal.tools.bench.checks import Check
from lineal.tools.bench.contest import Bench, Case, Contender
from lineal.tools.bench.llama import SIZES, Sizes
from lineal.tools.bench.model import FUSED, PLAIN
from lineal.tools.bench.tables import Table, side_by_side
from lineal.tools.bench.timing import Call

COMPILED = "bf16, compiled"
ROWWISE, TENSORWISE = "torchao rowwise, compiled", "torchao tensorwise, compiled"
FUSED_COMPILED = f"{FUSED}, compiled"


def measure(bench: Bench, sizes: Sizes = SIZES, backend: str = "inductor") -> list[Case]:
    model = llama.build(sizes, bench.device)
    x, dy = (bench.normal(sizes.sequences, sizes.length, sizes.width) for _ in range(2))

    def contest(
        title: str,
        work: Callable[[nn.Module], list[Tensor]],
        check: Check,
        changes: dict[str, Change],
    ) -> Case:
        def prepare(name: str) -> list[Call]:
            changed = changes[name](deepcopy(model))
            if name not in (PLAIN, FUSED):
                _compile_layers(changed, backend)
            return [partial(work, changed)]

        ours = (PLAIN, FUSED, FUSED_COMPILED)
        contenders = [
            Contender(name, partial(prepare, name), check, name in ours, graph=False)
            for name in changes
        ]
        return bench.contest(f"{title}, {sizes}", contenders, llama.ROUNDS)

    training = contest(
        "training step",
        partial(llama.training_step, x=x, dy=dy),
        llama.training_check(model, x, dy),
        {
            PLAIN: unchanged,
            COMPILED: unchanged,
            ROWWISE: peers.torchao_training,
            TENSORWISE: partial(peers.torchao_training, recipe="tensorwise"),
            **dict.fromkeys((FUSED, FUSED_COMPILED), partial(converted, fused=True)),
        },
    )
    # A cache would make each layer's code depend on its index, and so be compiled again.
    prefill = partial(llama.prefill, x=x, cache=False)
    inference = contest(
        "prefill",
        prefill,
        llama.close_to({"the output": prefill(model.eval())[0]}),
        {
            PLAIN: unchanged,
            COMPILED: unchanged,
            ROWWISE: peers.torchao_inference,
            **dict.fromkeys((FUSED, FUSED_COMPILED), partial(converted, fused=True, frozen=True)),
        },
    )
    return [training, inference]


def tables(cases: Sequence[Case]) -> list[Table]:
    title = "Llama beside torch.compile: ms (speed against eager bf16)"
    return [side_by_side(title, cases, PLAIN, 1000)]


def _compile_layers(model: Any, backend: str) -> None:
    """The layers share one compiled graph. `fullgraph` forbids a quiet return to eager code."""
    for layer in model.layers:
        layer.compile(backend=backend, fullgraph=True, dynamic=False)
