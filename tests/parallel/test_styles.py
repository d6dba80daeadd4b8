import copy

import pytest
import ranks
import torch
from parallel.blocks import EXACT, QUANTIZED, Block, assert_agree, line, step, tokens, twins, whole
from parallel.routes import ROUTES, counting, taking
from support import BF16, FORMATS, assert_all
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

import lineal
from lineal import collectives, ops
from lineal.parallel import ColumnParallel, RowParallel, schedule, share_inputs


def styled(block, mesh, **options):
    plan = {"gate": ColumnParallel(**options), "up": ColumnParallel(**options)}
    return parallelize_module(block, mesh, plan | {"down": RowParallel(**options)})


def ones_linear(inputs, outputs, recipe, bias=False):
    layer = lineal.Linear(inputs, outputs, bias, dtype=BF16, recipe=recipe)
    for parameter in layer.parameters():
        nn.init.ones_(parameter)
    return layer


def whole_inputs(me):
    # No number of ranks divides 101.
    (plain, block), x = twins(Block(hidden=101)), tokens()
    styled(block, line(me))

    assert block.up.weight.placements == block.up.bias.placements == (Shard(0),)
    assert (block.down.weight.placements, block.down.bias.placements) == (
        (Shard(1),),
        (Replicate(),),
    )
    assert (
        isinstance(block.up, nn.Linear) and block.state_dict().keys() == plain.state_dict().keys()
    )
    assert_agree(step(block, x), step(plain, x), EXACT)
    assert_agree(step(lineal.convert(block), x), step(plain, x), QUANTIZED)


@ranks.every_size
def test_a_pair_of_styles_computes_what_one_rank_does(size):
    ranks.run(whole_inputs, size)


def sharded_inputs(me, route):
    (plain, block), x = twins(Block(hidden=101)), tokens()
    plain.norm = block.norm = nn.Identity()
    expected = step(plain, x)
    expected |= {name: expected[name].chunk(me.size, 1)[me.rank] for name in ("y", "dx")}
    with taking(route, me) as transport:
        share_inputs(styled(block, line(me), sequence_dim=1, transport=transport))
        with counting(schedule.Schedule, "_outgoing") as gathers:
            got = step(block, x.chunk(me.size, 1)[me.rank])
    # Each rank took the mean of its own tokens.
    assert_agree({k: v if k == "y" else v / me.size for k, v in got.items()}, expected, EXACT)
    # One serves both projections; backward has one for the row layer and one for its bias.
    assert gathers.call_count == 3


@ranks.at_sizes(3)
@pytest.mark.parametrize("route", ROUTES)
def test_projections_that_share_a_sharded_input_gather_it_once(size, route):
    ranks.run(sharded_inputs, size, route)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.changes = True
        self.first, self.second = ones_linear(128, 8, "none"), ones_linear(128, 8, "none")

    def forward(self, x):
        return self.first(x), self.second(x.mul_(2) if self.changes else x)


def changed_between(me):
    model = parallelize_module(Twice(), line(me), {"*": ColumnParallel(sequence_dim=0)})
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            first, second = share_inputs(model)(torch.ones(4, 128, dtype=BF16))
        assert_all(first, 128)
        assert_all(second, 256)
    model.changes = False
    with torch.inference_mode(), counting(schedule.Schedule, "_outgoing") as gathers:
        assert_all(model(torch.ones(4, 128, dtype=BF16))[1], 128)
    assert gathers.call_count == 1


@ranks.at_sizes(2)
def test_an_input_is_gathered_again_only_if_it_changed_between_two_projections(size):
    ranks.run(changed_between, size)


def awkward_cuts(me):
    """One output for two ranks; then 32 tokens and 128 features, which cut blocks of scales."""
    mesh = line(me)
    for recipe in (*FORMATS, "none"):
        for style, shape, rows, gathers in (
            (ColumnParallel(gather_output=True), (16, 1), 16, 1),
            (RowParallel(split_input=True), (1, 16), 16, 1),
            (RowParallel(split_input=True), (128, 128), 32, 1),
            (ColumnParallel(sequence_dim=0), (128, 128), 16, 2),
        ):
            layer = parallelize_module(ones_linear(*shape, recipe, bias=True), mesh, style)
            x = torch.ones(rows, shape[0], dtype=BF16, requires_grad=True)
            y = layer(x)
            y.sum().backward()
            assert y.shape == (rows * gathers, shape[1] // gathers)
            assert_all(y, shape[0] + 1)
            assert_all(x.grad, shape[1])
            assert_all(whole(layer.weight.grad), rows * gathers)
            assert_all(whole(layer.bias.grad), rows * gathers)


@ranks.at_sizes(2)
def test_empty_shards_and_cut_scale_blocks_give_one_ranks_values(size):
    ranks.run(awkward_cuts, size)


def reused(me):
    x = torch.ones(16, 128, dtype=BF16)
    for dim in (None, 0):
        style = ColumnParallel(sequence_dim=dim)
        layer = parallelize_module(ones_linear(128, 256, "fp8"), line(me), style)
        with lineal.reuse_weights(layer):
            layer(x.clone().requires_grad_()).sum().backward()
            with counting(ops, "quantize") as quantizations:
                layer(x.clone().requires_grad_()).sum().backward()
            assert all(call.args[0].shape != (128, 128) for call in quantizations.call_args_list)
            with torch.no_grad():
                layer.weight.mul_(2)
            assert_all(layer(x), 256)
        layer.weight.data.mul_(2)
        assert_all(layer(x), 512)
        assert_all(copy.deepcopy(layer)(x), 512)


@ranks.at_sizes(2)
def test_a_reused_weight_is_quantized_once_and_its_changes_are_seen(size):
    ranks.run(reused, size)


def explained(me, route):
    with taking(route, me) as transport:
        block = styled(Block(), line(me), sequence_dim=1, transport=transport)
        return [row.exchange for row in lineal.explain(block)], repr(lineal.explain(block))


@ranks.at_sizes(2)
@pytest.mark.parametrize(
    ("route", "path", "gate_overlap"),
    [
        ("distributed", "torch.distributed", "chunk by chunk"),
        ("signalled", "symmetric memory", "inside one kernel"),
    ],
)
def test_explain_names_the_same_path_on_every_rank(size, route, path, gate_overlap):
    first, second = ranks.run(explained, size, route)
    assert first == second and first[0][0] in first[1]
    assert first[0] == [
        f"column-parallel on 2 ranks: all-gather by {path}, overlapped {gate_overlap}",
        f"column-parallel on 2 ranks: all-gather by {path}, overlapped chunk by chunk",
        f"row-parallel on 2 ranks: reduce-scatter by {path}, overlapped chunk by chunk",
    ]


def refusals(me):
    mesh, x = line(me), torch.ones(4, 16)
    layer = parallelize_module(nn.Linear(16, 16), mesh, ColumnParallel(sequence_dim=0))
    for module, error, message in (
        (nn.Embedding(4, 4), TypeError, "only linear layers"),
        (layer, ValueError, "sharded already"),
    ):
        with pytest.raises(error, match=message):
            parallelize_module(module, mesh, RowParallel())
    with pytest.raises(TypeError, match="to_local"):
        layer(DTensor.from_local(x, mesh, [Shard(0)]))
    with collectives.check_agreement(), pytest.raises(ValueError, match=r"\[4, 16\]\n.*\[3, 16\]"):
        layer(x[me.rank :])


@ranks.at_sizes(2)
def test_what_cannot_be_sharded_or_gathered_is_refused(size):
    ranks.run(refusals, size)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sequence_dim": -1}, ValueError, "holds the features"),
        ({"sequence_dim": "1"}, TypeError, "an integer"),
        ({"sequence_dim": 1, "gather_output": True}, ValueError, "cannot be sequence-parallel"),
        ({"transport": "nvlink"}, ValueError, "unknown transport"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        ColumnParallel(**options)
