"""The registered operators that tracers see in place of direct calls."""

import pytest
import torch
from support import BF16, varied
from torch.utils._pytree import tree_leaves, tree_map_only

import lineal
from lineal import ops
from lineal.core.formats import SCALINGS
from lineal.core.gate import Gate
from lineal.core.pattern import pattern_of

QUANTIZING = [name for name in SCALINGS if name != "none"]
WITH_FP8_INPUTS = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
"""opcheck's test of the schema does arithmetic on the inputs, which FP8 lacks."""


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """Collects each of lineal's operators with its arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "lineal":
            self.seen.append((func, args))
        return func(*args, **(kwargs or {}))


def calls_of(work):
    with Calls() as calls:
        work()
    assert calls.seen
    return calls.seen


@pytest.mark.parametrize("scaling", QUANTIZING)
@pytest.mark.parametrize("copies", [(True, False), (False, True), (True, True)], ids=str)
def test_quantize_is_a_sound_operator(scaling, copies, device):
    x, wanted = varied(17, 250, device=device), dict(rowwise=copies[0], columnwise=copies[1])
    for operator, arguments in calls_of(lambda: ops.quantize(x, SCALINGS[scaling], **wanted)):
        torch.library.opcheck(operator, arguments, rtol=0, atol=0)


@pytest.mark.parametrize("format", ["fp8", "fp8-block", "mxfp8"])
def test_dequantize_and_the_matmul_are_sound_operators(format, device):
    a, b = (lineal.quantize(varied(rows, 250, device=device), format) for rows in (17, 33))
    bias = varied(1, 33, device=device)[0]
    for operator, arguments in calls_of(lambda: (a.dequantize(), lineal.matmul_nt(a, b, bias))):
        torch.library.opcheck(operator, arguments, test_utils=WITH_FP8_INPUTS)


@pytest.mark.parametrize("name", ["row", "tensor", "1x128", "mx-rebased"])
@pytest.mark.parametrize("flat", [False, True])
def test_every_fake_describes_its_operator_s_results(name, flat, device):
    x, scaling = varied(250, 128, device=device), SCALINGS[name]
    pattern = pattern_of(torch.eye(2, dtype=torch.bool, device=device), (128, 128), (64, 64))

    def work():
        _, columns = ops.quantize(x, scaling, columnwise=True, flat=flat)
        for kept in (None, pattern):
            ops.weight_gradient(columns, columns, [128, 128, 250], kept, BF16, "precise")
        statistics = ops.normalize(x, x, x[0], x[1], 1e-2, "centred", BF16, SCALINGS["none"])[1]
        ops.norm_gradients(x, statistics, x[0], x, x, "centred", True, True, True)
        ops.quantize_gated(Gate(x, x, x, "silu"), scaling, True, True, flat, True, BF16)
        for gate in (Gate(x, x, None, "silu"), Gate(x, None, x[:, :64], "silu", merged=True)):
            ops.quantize_gated(gate, scaling, True, True, flat)
            ops.write_gated(gate)
        ops.quantize_static(x, torch.ones(1, device=device))

    for operator, arguments in calls_of(work):
        on_meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), arguments)
        results = (tree_leaves(operator(*each)) for each in (arguments, on_meta))
        for real, fake in zip(*results, strict=True):
            assert (real.shape, real.stride(), real.dtype) == (
                fake.shape,
                fake.stride(),
                fake.dtype,
            )


@pytest.mark.parametrize("name", ["row", "tensor", "1x128", "mx-rebased"])
@pytest.mark.parametrize("tokens", [1, 17, 256, 273])
def test_flat_copies_give_the_bits_of_ordinary_ones(name, tokens, device):
    dy, x = varied(tokens, 96, device=device), varied(tokens, 250, device=device)
    results = []
    for flat in (False, True):
        copies = [ops.quantize(m, SCALINGS[name], columnwise=True, flat=flat)[1] for m in (dy, x)]
        results.append(ops.weight_gradient(*copies, [96, 250, tokens], None, BF16, "precise"))
    assert torch.equal(*results)
