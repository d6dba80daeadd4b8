"""Converted and sharded models under torch's own wrappers, styles and checkpoints."""

from functools import partial

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from parallel.blocks import (
    EXACT,
    PLAN,
    QUANTIZED,
    Block,
    Stack,
    assert_agree,
    gradients,
    grid,
    line,
    step,
    tokens,
    twins,
    values,
    whole,
    zero_blocks,
)
from parallel.routes import counting
from support import BF16, assert_all, ones_layer
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import lineal
from lineal.core import reference

both_ways = pytest.mark.parametrize("sequence_parallel", [False, True])


def sharded(model, mesh, sequence_parallel=True):
    return lineal.parallelize(model, mesh, PLAN, sequence_parallel=sequence_parallel)


def fully_sharded(model, mesh, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def averaged(model, batches):
    """The gradients that data parallelism should give."""
    model.zero_grad()
    for x in batches:
        model(x).square().mean().backward()
    return {name: gradient / len(batches) for name, gradient in gradients(model).items()}


def double(parameters):
    """An optimizer's step whose result is exact, so that FP8 rounds alike on both sides."""
    parameters = list(parameters)
    for parameter in parameters:
        parameter.grad = -parameter.detach()
    optimizer = torch.optim.SGD(parameters, 1.0)
    optimizer.step()
    optimizer.zero_grad()


def assert_trains_alike(wrapped, model, alone, batches, own):
    """A second step shows stale weights. `wrapped` calls `model` on its `own` batch."""
    for _ in range(2):
        wrapped(batches[own]).square().mean().backward()
        assert_agree(gradients(model), averaged(alone, batches), EXACT)
        double(model.parameters())
        double(alone.parameters())


def fsdp_alone(me, converts_first, is_sparse):
    model, batches = Stack(), [tokens() for _ in range(me.size)]
    alone, model = twins(lineal.sparse.sparsify(zero_blocks(model), 16) if is_sparse else model)
    steps = [lineal.convert, partial(fully_sharded, mesh=line(me))]
    for change in steps if converts_first else reversed(steps):
        change(model)
    with lineal.reuse_weights(model):
        assert_trains_alike(model, model, lineal.convert(alone), batches, me.rank)
    assert [row.recipe for row in lineal.explain(model)] == [lineal.Recipe()] * 6 + [None]


@ranks.at_sizes(3)
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("converts_first", [False, True])
def test_convert_works_before_or_after_fsdp2(size, converts_first, is_sparse):
    ranks.run(fsdp_alone, size, converts_first, is_sparse)


def fsdp_on_a_grid(me, sequence_parallel, is_sparse):
    mesh, model, batches = grid(), Stack(), [tokens(), tokens()]
    model = lineal.sparse.sparsify(zero_blocks(model), 16) if is_sparse else model
    alone, model = (sharded(m, mesh["tp"], sequence_parallel) for m in twins(lineal.convert(model)))
    fully_sharded(model, mesh["dp"])
    assert model.blocks[0].up.weight.device_mesh.ndim == 2
    with lineal.reuse_weights(model):
        assert_trains_alike(model, model, alone, batches, mesh["dp"].get_local_rank())


@ranks.at_sizes(4)
@pytest.mark.parametrize(
    ("sequence_parallel", "is_sparse"), [(False, False), (True, False), (True, True)]
)
def test_fsdp2_on_a_2d_mesh(size, sequence_parallel, is_sparse):
    ranks.run(fsdp_on_a_grid, size, sequence_parallel, is_sparse)


def mixed_precision(me):
    mesh, (plain, model), x = grid(), twins(Stack()), tokens()
    policy = MixedPrecisionPolicy(BF16, torch.float32)
    fully_sharded(lineal.convert(sharded(model, mesh["tp"])), mesh["dp"], mp_policy=policy)
    got = averaged(model, [x])
    assert {gradient.dtype for gradient in got.values()} == {torch.float32}
    assert_agree(got, averaged(plain, [x]), QUANTIZED)


@ranks.at_sizes(4)
def test_fsdp2_with_bf16_copies_of_fp32_weights(size):
    ranks.run(mixed_precision, size)


def ddp_alone(me):
    (alone, model), batches = twins(lineal.convert(Stack())), [tokens(), tokens()]
    assert_trains_alike(DistributedDataParallel(model), model, alone, batches, me.rank)


@ranks.at_sizes(2)
def test_ddp_averages_a_converted_models_gradients(size):
    ranks.run(ddp_alone, size)


def ddp_on_a_grid(me):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    model = sharded(Stack(), mesh["tp"])
    before = values(model)
    with pytest.raises(ValueError, match="use FSDP2"):
        DistributedDataParallel(model, device_mesh=mesh["dp"])
    assert_agree(values(model), before, 0)


@ranks.at_sizes(2)
def test_ddp_is_refused_a_sharded_model_which_keeps_its_values(size):
    ranks.run(ddp_on_a_grid, size)


def recomputed(me, sequence_parallel):
    model, x = sharded(lineal.convert(Stack()), line(me), sequence_parallel), tokens()
    expected = step(model, x)
    for reentrant in (False, True):
        model.call = partial(checkpoint, use_reentrant=reentrant)
        assert_agree(step(model, x), expected, 0)
        with lineal.reuse_weights(model):
            assert_agree(step(model, x), expected, 0)


@ranks.at_sizes(2)
@both_ways
def test_activation_checkpointing_gives_the_same_bits(size, sequence_parallel):
    ranks.run(recomputed, size, sequence_parallel)


def resumed(me, folder, saves, is_sparse):
    """Gives the weights after a second step of Adam. The first is taken only before saving."""
    model, x = Stack(), tokens()
    model = lineal.sparse.sparsify(zero_blocks(model), 16) if is_sparse else model
    if me.size == 4:
        mesh = grid()
        fully_sharded(sharded(model, mesh["tp"]), mesh["dp"])
    else:
        sharded(model, line(me))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if saves:
        averaged(model, [x])
        optimizer.step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if saves:
        dcp.save(state, checkpoint_id=folder)
    else:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    averaged(model, [x])
    optimizer.step()
    return {name: whole(parameter.detach()) for name, parameter in model.named_parameters()}


@ranks.at_sizes(4)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_distributed_checkpoint_resumes_at_another_world_size(size, is_sparse, tmp_path):
    expected = ranks.run(resumed, size, tmp_path, True, is_sparse)[0]
    assert_agree(ranks.run(resumed, 3, tmp_path, False, is_sparse)[0], expected, 100 * EXACT)


def torchs_styles(me, converts_first, layout):
    (plain, block), x = twins(Block(hidden=96 * me.size)), tokens()
    plain.norm = block.norm = torch.nn.Identity()
    plan = {name: ColwiseParallel(input_layouts=layout) for name in ("gate", "up")}
    plan["down"] = RowwiseParallel(output_layouts=layout)
    steps = [
        lineal.convert,
        partial(parallelize_module, device_mesh=line(me), parallelize_plan=plan),
    ]
    for change in steps if converts_first else reversed(steps):
        change(block)

    expected, shares = step(plain, x), 1 if layout is None else me.size
    expected |= {name: expected[name].chunk(shares, 1)[me.rank % shares] for name in ("y", "dx")}
    with counting(reference, "matmul_nt") as matmuls:
        got = step(block, x.chunk(shares, 1)[me.rank % shares])
    assert_agree({k: v if k == "y" else v / shares for k, v in got.items()}, expected, QUANTIZED)
    assert [call.args[0].scaling.name for call in matmuls.call_args_list] == ["row"] * 9


@ranks.at_sizes(3)
@pytest.mark.parametrize("layout", [None, Shard(1)])
@pytest.mark.parametrize("converts_first", [False, True])
def test_convert_works_under_torchs_own_styles(size, converts_first, layout):
    ranks.run(torchs_styles, size, converts_first, layout)


def torchs_row_bias(me):
    layer = ones_layer("fp8", me.device, bias=True)
    torch.nn.init.constant_(layer.bias, 64)
    y = parallelize_module(layer, line(me), RowwiseParallel())(torch.ones(16, 64, dtype=BF16))
    y.sum().backward()
    assert_all(y, 128 + 64)
    assert_all(whole(layer.bias.grad), 16)

    sparse = lineal.sparse.sparsify(zero_blocks(Stack()), 16).blocks[0].gate
    with pytest.raises(TypeError, match=r"lineal\.parallelize"):
        parallelize_module(sparse, line(me), ColwiseParallel())(tokens())


@ranks.at_sizes(2)
def test_under_torchs_styles_a_bias_is_added_once_and_sparse_layers_are_refused(size):
    ranks.run(torchs_row_bias, size)
