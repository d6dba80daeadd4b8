"""`fuse` on whole models: what stays as it was, copies, and the compiler."""

import copy
import inspect
import pickle

import pytest
import torch
from fusion_support import (
    WIDTH,
    Block,
    Mlp,
    OnePlus,
    assert_alike,
    inputs,
    notes,
    round_last,
    step,
    twins,
)
from support import BF16, assert_same_bits, assert_same_results, mlp
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import lineal


def test_names_parameters_hooks_and_signatures_stay(device):
    model, seen = lineal.convert(Block().to(device, BF16)), []
    model.mlp.register_forward_hook(lambda module, *_: seen.append(module))

    def outline():
        kinds = [(type(m).__name__, inspect.signature(m.forward)) for m in model.modules()]
        return repr(model), kinds, list(model.state_dict()), list(map(id, model.parameters()))

    before = outline()
    assert lineal.fuse(model) is model and outline() == before and not seen
    assert isinstance(model, Block) and isinstance(model.mlp, Mlp)
    model(inputs(device))
    assert seen == [model.mlp]


def test_fuse_and_freeze_work_in_either_order_and_twice(device):
    first, second = twins(Block(), device, frozen=True)
    kind, x = type(first), inputs(device)
    lineal.fuse(second), lineal.fuse(first)
    assert type(first) is type(second) is kind and notes(first) == notes(second)
    assert_same_bits(first(x), second(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_stands_alone(duplicate, device):
    (fused, _), x = twins(Block(round_last), device), inputs(device)
    twin, expected = duplicate(fused), step(fused, x)
    assert repr(lineal.explain(twin)) == repr(lineal.explain(fused))
    for parameter in fused.parameters():
        nn.init.zeros_(parameter)
    assert_same_results(step(twin, x), expected)


def test_a_model_on_the_meta_device_is_fused_and_runs():
    with torch.device("meta"):
        model = lineal.fuse(lineal.convert(Block()))
        assert model(torch.empty(2, 40, WIDTH)).shape == (2, 40, WIDTH)
    assert notes(model)["mlp.down"] == "down of a fused silu MLP"


def test_a_forward_patched_on_the_class_takes_effect(device):
    class Patched(Mlp):
        pass

    (fused, plain), x = twins(Patched(), device), inputs(device)
    Patched.forward = lambda m, x: m.down(m.gate(x) * m.act(m.up(x)))
    assert_same_bits(fused(x), plain(x))
    assert "call lineal.fuse again" in notes(fused)["up"]
    assert notes(lineal.fuse(fused))["up"] == "gate of a fused silu MLP"
    assert_alike(fused(x), plain(x))


def test_a_forward_replaced_on_the_module_is_left_and_explained(device):
    model = lineal.convert(Block().to(device, BF16))
    model.mlp.forward = lambda x: -x
    assert "its forward was replaced" in notes(lineal.fuse(model))["mlp.down"]
    del model.mlp.forward
    assert notes(lineal.fuse(model))["mlp.down"] == "down of a fused silu MLP"
    model.mlp.forward = lambda x: -x
    assert "its forward was replaced" in notes(model)["mlp.down"]


def test_fuse_says_when_there_is_nothing_to_fuse(device):
    with pytest.raises(TypeError, match="model is a str"):
        lineal.fuse("model")
    with pytest.raises(ValueError, match=r"call lineal\.convert\(model\) first"):
        lineal.fuse(Block())
    with pytest.warns(UserWarning, match="fuse changed no module"):
        lineal.fuse(lineal.convert(mlp(device)))


@pytest.mark.usefixtures("fresh_compiler")
class TestCompiler:
    @pytest.mark.parametrize(
        ("format", "frozen"), [("fp8", False), ("fp8-block", False), ("mxfp8", True)]
    )
    def test_one_fused_graph_trains_on_every_token_count(self, format, frozen, device):
        fused, _ = twins(Block(OnePlus), device, format, frozen=frozen)
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(fused, backend=counter, fullgraph=True, dynamic=True)
        for rows in (273, 17, 256):
            x = inputs(device, rows)
            with torch._dynamo.config.patch(error_on_recompile=True):
                assert_alike(step(fused, x, compiled), step(fused, x), exact=not x.is_cuda)
        code = counter.graphs[-1].print_readable(print_output=False)
        assert "lineal.quantize_gated" in code and "lineal.normalize" in code

    def test_a_compiled_block_sees_writes_and_later_changes(self, device):
        (fused, plain), x = twins(Block(), device, frozen=True), inputs(device)
        compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
        with torch.inference_mode():
            assert_alike(compiled(x, torch.neg_), plain(x, torch.neg_))
            for name, attribute, value in (("norm1", "eps", 9.0), ("mlp", "act", nn.Tanh())):
                for model in (fused, plain):
                    setattr(model.get_submodule(name), attribute, value)
                assert_alike(compiled(x, torch.neg_), plain(x, torch.neg_))

    @pytest.mark.gpu
    def test_inductor_trains_a_fused_block(self, device):
        (fused, _), x = twins(Block(), device), inputs(device)
        compiled = torch.compile(fused, fullgraph=True)
        assert_alike(step(fused, x, compiled), step(fused, x), exact=False)

    def test_a_fused_block_exports(self, device):
        (fused, _), x = twins(Block(), device, frozen=True), inputs(device)
        with torch.no_grad():
            assert_alike(torch.export.export(fused, (x,)).module()(x), fused(x))
