"""Time every candidate plan beside the chosen one, on a Hopper GPU: the data of `kernels/costs`.

    python scripts/time_plans.py fp8-block mxfp4 fp8+weight_only --layers 4096x4096 --tokens 64 256

Each line is one frozen layer in a CUDA graph, with cold weights and its quantizer, as multiples
of bf16's speed. Every result is checked against float64 first.
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from lineal import ops
from lineal.core.formats import FORMATS, Scaling
from lineal.core.operand import Operand
from lineal.core.recipe import Recipe, activation_scaling, weight_scaling
from lineal.kernels import matmul
from lineal.kernels.gpu import Gpu, gpu_for
from lineal.kernels.plan import FEW_ROWS, MatmulPlan, Product, candidate_plans, plan_matmul
from lineal.tools.bench import batches, runner
from lineal.tools.bench.checks import product_check, unquantized_check
from lineal.tools.bench.contest import Bench, Case, Contender
from lineal.tools.bench.tables import ratio_cell, speedup

_WEIGHT_ONLY = "+weight_only"
_ROUNDS = 2


def candidates(
    m: int, n: int, k: int, product: Product, gpu: Gpu
) -> Iterator[tuple[str, MatmulPlan]]:
    chosen = plan_matmul(m, n, k, product, gpu)
    yield f"chosen {chosen}", chosen
    for plan in candidate_plans(product, gpu):
        if plan.tile_m < 3 * max(m, FEW_ROWS):
            yield f"{plan}{', twins' * (plan.tenants > 1)}", plan


def measure(bench: Bench, recipe: str, m: int, n: int, k: int) -> Case:
    settings = Recipe(recipe.removesuffix(_WEIGHT_ONLY), weight_only=recipe.endswith(_WEIGHT_ONLY))
    of_x, of_weight = activation_scaling(settings), weight_scaling(settings)
    x, weight = bench.normal(m, k), bench.normal(n, k)
    a, b = ops.quantize_one(x, of_x), ops.quantize_one(weight, of_weight)
    plains = [weight.clone() for _ in range(bench.copies_past_cache(weight.nbytes))]
    copies = [
        ops.quantize_one(weight, of_weight) for _ in range(bench.copies_past_cache(b.data.nbytes))
    ]
    calls = [partial(_plain, x, each) for each in plains]
    contenders = [Contender(batches.PLAIN, calls.copy, unquantized_check(x, weight))]
    check = product_check(a, b)
    for name, plan in candidates(m, n, k, matmul.product_of(a, b, "precise"), gpu_for(x)):
        calls = [partial(_planned, x, of_x, each, plan) for each in copies]
        contenders.append(Contender(name, calls.copy, check))
    return bench.contest(f"{recipe} {m}, {n}, {k}", contenders, _ROUNDS)


def line_of(case: Case) -> str:
    cells = [
        f"{name} {ratio_cell(speedup(case, name, [batches.PLAIN]))}"
        if entry["status"] == "ok"
        else f"{name} {entry['status']}: {entry['reason']}"
        for name, entry in case["entries"].items()
    ]
    return " | ".join([case["name"], *cells[1:]])


def _plain(x: Tensor, weight: Tensor) -> list[Tensor]:
    return [x @ weight.T]


def _planned(x: Tensor, scaling: Scaling, weight: Operand, plan: MatmulPlan) -> list[Tensor]:
    out = x.new_empty((len(x), len(weight.data)))
    matmul.run(ops.quantize_one(x, scaling), weight, None, out, plan, gpu_for(x))
    return [out]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [name + end for name in FORMATS if name != "none" for end in ("", _WEIGHT_ONLY)]
    parser.add_argument("recipes", nargs="+", choices=[n for n in names if "int8+" not in n])
    layers = [f"{inputs}x{outputs}" for inputs, outputs in batches.LAYERS]
    parser.add_argument("--layers", nargs="+", default=layers, metavar="INPUTSxOUTPUTS")
    parser.add_argument("--tokens", nargs="+", default=batches.TOKENS, type=int)
    given, bench = parser.parse_args(arguments), runner.on_gpu()
    for recipe, layer, tokens in itertools.product(given.recipes, given.layers, given.tokens):
        inputs, outputs = map(int, layer.split("x"))
        print(line_of(measure(bench, recipe, tokens, outputs, inputs)), flush=True)


if __name__ == "__main__":
    main()
