"""What is public is kept for good, so a change to this file is a promise or a break."""

import argparse
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle

import lineal
from lineal.tools.cli.main import COMMANDS

PUBLIC = """
lineal
  Linear(in_features, out_features, bias=True, device=None, dtype=None, *, recipe='fp8')
    forward(input, is_first_microbatch=None)
    recipe
  QuantizedTensor
    T
    columnwise
    dequantize(dtype=torch.float32)
    device
    dtype
    format
    role
    rowwise
    shape
  Recipe(format='fp8', accumulate='precise', weight_only=False, quantize_weight_grad=True)
    accumulate
    format
    quantize_weight_grad
    weight_only
  collectives
  convert(model, recipe='fp8', *, skip=(), include=(), only=())
  diagnose(model, *inputs, **named)
  experts(x, gate_up, down, index, weights, *, activation='silu', recipe='fp8')
  explain(model, *, tokens=4096)
  freeze(model)
  fuse(model, *, loss=False)
  grouped_linear(x, weight, ends, bias=None, *, recipe='fp8')
  linear(x, weight, bias=None, *, recipe='fp8')
  linear_cross_entropy(x, weight, target, bias=None, *, recipe='none', ignore_index=-100, \
reduction='mean')
  load(name, device=None, *, into=None, dtype=None, revision=None, trust_remote_code=False)
  matmul_nt(a, b, bias=None, *, out=None, out_dtype=None, accumulate='precise')
  parallel
  parallelize(model, mesh, plan=None, *, sequence_parallel=False, sequence_dim=-2, \
transport='auto')
  quantize(x, format='fp8', *, role='activation', rowwise=True, columnwise=False, \
amax_limit=None, out=None)
  reuse_weights(model)
  save(model, folder, *, dtype=None, tokenizer=None, force=False, max_shard_size='5GB')
  sparse
  unfreeze(model)
lineal.sparse
  PackedWeight
    block
    mask
    to_dense()
    to_sparse_bsr(blocksize=None)
    values()
  Pruner(model, optimizer, sparsity, block=64, *, start=0, end, every=None, include=None, \
skip=(), regrow=0.0, group=None)
    finish()
    load_state_dict(state_dict)
    sparsity
    state_dict()
    step()
  bsr_dense_mm(bsr, dense, *, out=None)
  pack(weight, block=None, *, mask=None)
  sparsify(model, block=64, *, skip=())
lineal.collectives
  all_gather(x, dim=0, group=None, *, sizes=None)
  all_reduce(x, op='sum', group=None)
  all_to_all(x, output_sizes=None, input_sizes=None, group=None)
  broadcast(x, src=0, group=None)
  check_agreement()
  permute(x, destinations, group=None)
  reduce_scatter(x, op='sum', dim=0, group=None, *, sizes=None)
  wait(x)
lineal.parallel
  ColumnParallel(*, sequence_dim=None, gather_output=False, transport='auto')
  RowParallel(*, sequence_dim=None, split_input=False, transport='auto')
  SignalTimeout
  all_gather_linear(x, weights, dim=0, group=None, *, recipe='none', sizes=None, transport='auto')
  async_matmul_nt(a, b, signals, pivot=0, *, out=None, timeout=30.0, accumulate='precise')
  check_signals()
  linear_reduce_scatter(x, weight, bias=None, dim=0, op='sum', group=None, *, recipe='none', \
sizes=None, transport='auto')
  share_inputs(model)
lineal.integrations.peft
  adapt(model)
lineal.integrations.transformers
  LinealConfig(recipe='fp8', *, skip=(), include=(), initialize=())
"""
OPTIONS = {
    "try": "model --recipe --skip --text --device --tokens --sequence-length --speed-tokens --json",
    "quantize": "source destination --recipe --weight-only --skip --include --force --revision "
    "--trust-remote-code",
    "bench": "suites --json --check-only --markdown",
    "check": "--ranks",
}
WITHOUT_CONSTRUCTOR = ("QuantizedTensor", "PackedWeight", "SignalTimeout")
OVERRIDES = ("forward", "to_dense", "to_sparse_bsr", "values")
"""Methods that torch's class has too, but with other arguments or another meaning."""


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def added_names(value, plain):
    inherited = set(dir(plain)).difference(OVERRIDES)
    return [name for name in dir(value) if not name.startswith("_") and name not in inherited]


def instances():
    """By class, an instance and the plain object whose members are not lineal's."""
    model = nn.Linear(64, 64)
    pruner = lineal.sparse.Pruner(model, torch.optim.SGD(model.parameters()), 0.5, end=1)
    return {
        "Linear": (lineal.Linear(1, 1), nn.Linear(1, 1)),
        "QuantizedTensor": (lineal.quantize(torch.ones(1, 1)), object),
        "Recipe": (lineal.Recipe(), object),
        "PackedWeight": (lineal.sparse.pack(torch.ones(64, 64)), torch.Tensor),
        "Pruner": (pruner, object),
        "ColumnParallel": (lineal.parallel.ColumnParallel(), ParallelStyle),
        "RowParallel": (lineal.parallel.RowParallel(), ParallelStyle),
        "SignalTimeout": (lineal.parallel.SignalTimeout(), TimeoutError),
    }


def surface(module_name):
    module, examples = importlib.import_module(module_name), instances()
    yield module_name
    for name in sorted(module.__all__):
        value = getattr(module, name)
        is_called = callable(value) and name not in WITHOUT_CONSTRUCTOR
        yield f"  {name}{signature(value) if is_called else ''}"
        for key in added_names(*examples[name]) if name in examples else ():
            member = getattr(examples[name][0], key)
            yield f"    {key}{signature(member) if inspect.ismethod(member) else ''}"


def test_the_public_names_and_signatures_are_the_promised_ones():
    pytest.importorskip("peft")
    promised = PUBLIC.strip().splitlines()
    modules = [line for line in promised if not line.startswith(" ")]
    assert [line for module in modules for line in surface(module)] == promised


def test_completion_offers_only_public_names():
    assert added_names(lineal, object) == sorted(lineal.__all__)


def test_an_explanation_has_the_promised_fields():
    rows = lineal.explain(lineal.Linear(1, 1))
    assert added_names(rows, tuple) == ["norms"]
    fields = {"name", "shape", "recipe", "frozen", "kernel", "note", "blocks", "exchange", "fusion"}
    assert set(added_names(rows[0], object)) == fields


def test_a_diagnosis_has_the_promised_fields():
    rows = lineal.diagnose(lineal.Linear(1, 1), torch.ones(1))
    assert added_names(rows, tuple) == []
    assert added_names(rows[0], object) == ["name", "note", "share"]


def test_the_commands_have_the_promised_options():
    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"lineal.tools.cli.{command}_command").add_arguments(parser)
        found[command] = " ".join(" ".join(a.option_strings) or a.dest for a in parser._actions)
    assert found == OPTIONS


def test_there_is_one_environment_variable():
    sources = [path.read_text("utf-8") for path in Path(lineal.__file__).parent.rglob("*.py")]
    assert set(re.findall(r"\bLINEAL_[A-Z_]+", "".join(sources))) == {"LINEAL_KERNELS"}
