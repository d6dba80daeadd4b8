"""The probes of `lineal check` that need several ranks. Each runs on all of the default group.

Every rank draws all ranks' data from one seed. Its entries are 1 and -1, which every format
holds exactly, and each round has new ones, so a chunk that is stale or early shows.
"""

import copy
import functools
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lineal import collectives
from lineal.collectives.groups import resolve_group
from lineal.parallel import all_gather_linear, check_signals, linear_reduce_scatter
from lineal.parallel.choice import all_ballots, symmetric_obstacle, transport_for
from lineal.parallel.models import parallelize
from lineal.tools.bench.checks import WrongResult, bits_check, segment_check, unquantized_check
from lineal.tools.bench.processes import on_all_ranks

ROWS, COLUMNS = 256, 512
"""Of each rank's input, and its weight."""
_LATE_SECONDS = 0.02


def run_probes(device: torch.device) -> list[bool]:
    """Whether each passed. The first rank prints a line for each."""
    torch.manual_seed(0)
    group, passed = resolve_group(), []
    say = functools.partial(print, flush=True) if group.rank() == 0 else lambda line: None
    obstacle = symmetric_obstacle(all_ballots(group, device, "auto"))
    chosen = transport_for(group, device, "auto").name
    reason = f", since {obstacle}" if obstacle else ""
    say(f'{group.size()} ranks over {dist.get_backend()}; "auto" takes {chosen}{reason}')
    for name, probe in _probes(device, ["distributed", "symmetric"][: 1 if obstacle else 2]):
        try:
            probe()
        except WrongResult as error:
            say(f"FAILED  {name}: {error}")
            passed.append(False)
        else:
            say(f"ok      {name}")
            passed.append(True)
    return passed


def _probes(
    device: torch.device, transports: list[str]
) -> Iterator[tuple[str, Callable[[], None]]]:
    yield "all_reduce, all_gather and all_to_all", functools.partial(_collectives, device)
    for transport in transports:
        for recipe in ("none", "fp8"):
            name = f"gather and scatter, transport={transport!r}, recipe={recipe!r}"
            yield name, functools.partial(_linears, device, transport, recipe, False)
    if "symmetric" in transports and device.type == "cuda":
        yield (
            "the last in a CUDA graph",
            functools.partial(_linears, device, "symmetric", "fp8", True),
        )
    yield "a model under parallelize, with dropout", functools.partial(_model, device)


def _collectives(device: torch.device) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    xs = _signs(device, size, size, COLUMNS)
    expected = {"the sum": xs.sum(0), "the gather": xs.flatten(0, 1), "the exchange": xs[:, rank]}
    calls = collectives.all_reduce, collectives.all_gather, collectives.all_to_all
    on_all_ranks(bits_check(expected))(collectives.wait([call(xs[rank]) for call in calls]))


def _linears(device: torch.device, transport: str, recipe: str, captured: bool) -> None:
    """Rounds follow one another with no wait, and in each another rank is late."""
    rank, size = dist.get_rank(), dist.get_world_size()
    weights = _signs(device, size, COLUMNS, COLUMNS)
    rounds = _signs(device, size + 1, size, size * ROWS, COLUMNS)
    x = rounds[-1, rank].clone()

    def exchange() -> list[Tensor]:
        return [
            *all_gather_linear(x[:ROWS], [weights[rank]], recipe=recipe, transport=transport),
            linear_reduce_scatter(x, weights[rank], recipe=recipe, transport=transport),
        ]

    call, results = _captured(exchange) if captured else exchange, []
    for late, xs in enumerate(rounds):
        time.sleep(_LATE_SECONDS * (late == rank))
        x.copy_(xs[rank])
        results.append([y.clone() for y in call()])

    def check(_: object) -> None:
        for xs, (gathered, scattered) in zip(rounds, results, strict=True):
            unquantized_check(xs[:, :ROWS].flatten(0, 1), weights[rank])([gathered])
            own = xs[:, rank * ROWS : (rank + 1) * ROWS]
            unquantized_check(torch.cat(list(own), 1), torch.cat(list(weights), 1))([scattered])

    on_all_ranks(check)(())
    check_signals()


def _model(device: torch.device) -> None:
    first, second = (nn.Linear(COLUMNS, COLUMNS, bias=False, device=device) for _ in range(2))
    whole = nn.Sequential(first, nn.Dropout(), second, nn.Dropout()).eval()
    for layer in (first, second):
        layer.weight.data = _signs(device, COLUMNS, COLUMNS).float()
    mesh = DeviceMesh.from_group(resolve_group(), device.type)
    model = parallelize(copy.deepcopy(whole), mesh, {"0": "column", "2": "row"})
    x = _signs(device, ROWS, COLUMNS).float()
    on_all_ranks(segment_check({"the output": whole(x)}))([model(x)])
    torch.manual_seed(dist.get_rank())
    dropped = model.train()(x).detach()
    expected = collectives.wait(collectives.broadcast(dropped, 0))
    on_all_ranks(bits_check({"the output after dropout": expected}))([dropped])


def _captured(call: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()

    def replay() -> list[Tensor]:
        graph.replay()
        return results

    return replay


def _signs(device: torch.device, *shape: int) -> Tensor:
    return (torch.randint(2, shape, dtype=torch.int8) * 2 - 1).to(device, torch.bfloat16)
