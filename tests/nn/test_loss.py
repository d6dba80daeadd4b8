"""`linear_cross_entropy`, against float64 on the whole logits."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, assert_same_bits, randn, rounded, saved_by
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lineal
from lineal import linear_cross_entropy

WIDTH, CLASSES = 32, 200
ONE_CHUNK, CHUNKS = 70, 1100
FP16, FP32 = torch.float16, torch.float32
each_length = pytest.mark.parametrize("tokens", [ONE_CHUNK, CHUNKS])
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def problem(tokens, device, dtype=FP32, classes=CLASSES):
    """x, the weight and the bias, and targets of which every fifth is ignored."""
    x, weight, bias = (
        randn(*shape, device=device, dtype=dtype)
        for shape in ((2, tokens // 2, WIDTH), (classes, WIDTH), (classes,))
    )
    target = torch.randint(classes, (2, tokens // 2)).to(device)
    target[:, ::5] = -100
    return [each.requires_grad_() for each in (x, weight / 4, bias)], target


def fused(x, weight, bias, target, **options):
    return linear_cross_entropy(x, weight, target, bias, **options)


def exact(x, weight, bias, target, **options):
    logits = F.linear(x.double(), weight.double(), bias.double())
    losses = F.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)
    return losses.view(target.shape) if losses.dim() else losses


def results(function, tensors, target, factor=0.3, **options):
    """The loss and its gradients. A loss for each token gets a factor for each."""
    loss = function(*tensors, target, **options)
    factors = factor * torch.arange(loss.numel(), device=loss.device).view(loss.shape).cos()
    return loss, *torch.autograd.grad(loss, [t for t in tensors if t.requires_grad], factors)


def widened(tensors):
    return [each.detach().double().requires_grad_(each.requires_grad) for each in tensors]


def error(got, expected):
    assert got.shape == expected.shape
    return ((got.double() - expected).norm() / expected.norm()).item()


def assert_right(tensors, target, tolerance, function=fused, **options):
    got = results(function, tensors, target, **options)
    assert got[0].dtype == FP32
    expected = results(exact, widened(tensors), target, **options)
    assert max(error(*pair) for pair in zip(got, expected, strict=True)) < tolerance


@each_length
@each_reduction
@pytest.mark.parametrize(("dtype", "tolerance"), [(FP32, 1e-5), (BF16, 8e-3), (FP16, 1e-3)])
def test_the_loss_and_its_gradients_are_right(tokens, reduction, dtype, tolerance, device):
    assert_right(*problem(tokens, device, dtype), tolerance, reduction=reduction)


@each_length
@each_reduction
@pytest.mark.parametrize("trained", range(3))
def test_any_one_tensor_trains_alone(tokens, reduction, trained, device):
    tensors, target = problem(tokens, device)
    for index, tensor in enumerate(tensors):
        tensor.requires_grad_(index == trained)
    assert_right(tensors, target.clamp_min(0), 1e-5, reduction=reduction, ignore_index=0)


@each_length
def test_autocast_multiplies_in_its_dtype_and_gives_fp32_masters_their_gradients(tokens, device):
    tensors, target = problem(tokens, device)
    with torch.autocast(device.type, BF16):
        assert_right(tensors, target, 1e-2)
        loss = fused(*tensors, target)
    assert_same_bits(loss, fused(*(each.to(BF16) for each in tensors), target))


def test_the_sum_over_chunks_is_rounded_once(device):
    tensors, target = problem(40 * 512, device, BF16, classes=16)
    gradients = results(fused, tensors, target)
    expected = results(exact, widened(tensors), target)
    # Rounding each of 40 partial sums to bf16 gives 0.008.
    assert error(gradients[2], expected[2]) < 0.004


@each_length
def test_fp16_keeps_small_probabilities_for_a_grad_scaler(tokens, device):
    (x, weight, bias), target = problem(tokens, device, FP16)
    bias = torch.where(torch.arange(CLASSES, device=device) < 100, 0, -13).to(FP16)
    tensors, target = [x, weight, bias], target.clamp_max(99)
    got = results(fused, tensors, target, 2.0**16)[2]
    expected = results(exact, widened(tensors), target, 2.0**16)[2]
    assert got.isfinite().all()
    assert error(got[100:], expected[100:]) < 0.01


@each_length
@pytest.mark.parametrize(
    "recipe",
    [
        *("fp8", "fp8-block", "mxfp8"),
        lineal.Recipe(weight_only=True),
        lineal.Recipe(quantize_weight_grad=False),
    ],
    ids=str,
)
def test_a_recipe_computes_as_the_layer_does(tokens, recipe, device):
    def layered(x, weight, bias, target):
        logits = lineal.linear(x, weight, bias, recipe=recipe)
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())

    tensors, target = problem(tokens, device)
    got, expected = (
        results(fused, tensors, target, recipe=recipe),
        results(layered, tensors, target),
    )
    assert error(got[0], expected[0]) < 1e-5
    # Chunks have scales of their own, and gradients are quantized before they are scaled.
    assert max(map(error, got, expected)) < (0.01 if tokens == ONE_CHUNK else 0.06)


@each_length
def test_a_quantized_weight_keeps_its_format(tokens, device):
    (x, weight, bias), target = problem(tokens, device)
    layer = lineal.Linear(WIDTH, CLASSES, device=device)
    layer.load_state_dict({"weight": weight, "bias": bias})
    values = rounded(weight, "fp8", "weight")
    expected = results(exact, [*widened([x]), values, *widened([bias])], target)
    for frozen in (lineal.freeze(layer).weight, lineal.quantize(weight.detach(), role="weight")):
        loss = linear_cross_entropy(x, frozen, target, bias)
        assert error(loss, expected[0]) < 1e-3
        assert error(torch.autograd.grad(0.3 * loss, x)[0], expected[1]) < 0.05


@each_length
def test_a_sparse_weight_gets_the_gradient_of_its_blocks(tokens, device):
    (x, weight, bias), target = problem(tokens, device, classes=192)
    mask = torch.arange(24, device=device).view(12, 2) % 3 > 0
    mask = mask.repeat_interleave(16, 0).repeat_interleave(16, 1)
    packed = lineal.sparse.pack(weight.detach() * mask, 16).requires_grad_()
    loss, dx, dw, db = results(fused, [x, packed, bias], target)
    expected = list(results(exact, widened([x, packed.to_dense(), bias]), target))
    expected[2] *= mask
    assert max(map(error, (loss, dx, dw.to_dense(), db), expected)) < 1e-3


@each_length
@each_reduction
def test_a_retained_graph_gives_the_same_gradients_again(tokens, reduction, device):
    tensors, target = problem(tokens, device)
    loss = fused(*tensors, target, reduction=reduction).mul_(3).sum()
    first = torch.autograd.grad(loss, tensors, retain_graph=True)
    for pair in zip(first, torch.autograd.grad(loss, tensors), strict=True):
        torch.testing.assert_close(*pair, rtol=1e-5, atol=1e-5)


@each_length
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(tokens, reentrant, device):
    tensors, target = problem(tokens, device, BF16)
    expected = torch.autograd.grad(fused(*tensors, target), tensors)
    checkpoint(fused, *tensors, target, use_reentrant=reentrant).backward()
    for tensor, gradient in zip(tensors, expected, strict=True):
        assert_same_bits(tensor.grad, gradient)


@pytest.mark.parametrize("tokens", [0, ONE_CHUNK, CHUNKS])
@pytest.mark.parametrize("recipe", ["none", "fp8"])
def test_a_mean_of_no_tokens_is_nan_with_zero_gradients_as_in_torch(tokens, recipe, device):
    tensors, target = problem(tokens, device)
    loss, *gradients = results(fused, tensors, target.fill_(-100), recipe=recipe)
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients)


@each_length
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_runs_without_autograd(tokens, mode, device):
    tensors, target = problem(tokens, device)
    with mode():
        loss = fused(*tensors, target.int().T.contiguous().T, reduction="none")
        assert error(loss, exact(*tensors, target, reduction="none")) < 1e-6


@each_reduction
def test_no_more_than_a_chunk_of_logits_is_ever_made_or_saved(reduction, device, monkeypatch):
    (x, weight, bias), target = problem(4096, device, classes=400)
    make, rows = lineal.ops.loss.head_logits, []
    monkeypatch.setattr(
        lineal.ops.loss, "head_logits", lambda x, *rest: rows.append(len(x)) or make(x, *rest)
    )
    results(fused, [x, weight, bias], target, reduction=reduction)
    assert rows == [512] * (16 if reduction == "none" else 8)
    saved = saved_by(lambda x: fused(x, weight, bias, target, reduction=reduction), x)
    assert max(tensor.numel() for tensor in saved) == x.numel()


def test_a_step_counts_as_three_matmuls(device):
    tensors, target = problem(ONE_CHUNK, device)
    with FlopCounterMode(display=False) as counter:
        assert_right(tensors, target, 1e-5)
    assert counter.get_total_flops() == 2 * (3 * 2 * ONE_CHUNK * WIDTH * CLASSES)  # With `exact`.


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_compiled_graph_takes_any_token_count(reduction, device, fresh_compiler):
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (ONE_CHUNK, CHUNKS):
            assert_right(*problem(tokens, device), 1e-5, compiled, reduction=reduction)


@pytest.mark.parametrize("wrong", [-1, CLASSES, 2**32])
def test_a_target_out_of_range_is_an_error_or_on_a_gpu_nan(wrong, device):
    tensors, target = problem(ONE_CHUNK, device)
    target[1, 1] = wrong
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"holds {wrong}, but the head has {CLASSES} classes"):
            fused(*tensors, target)
    else:
        losses = fused(*tensors, target, reduction="none")
        assert torch.equal(losses.isnan(), target == wrong)


def test_bad_arguments_are_named(device):
    (x, weight, bias), target = problem(ONE_CHUNK, device)
    good = {"x": x, "weight": weight, "target": target, "bias": bias}
    for change, kind, message in [
        ({"x": x.double()}, TypeError, "x is torch.float64"),
        ({"x": x.to(BF16)}, TypeError, "use torch.autocast"),
        ({"weight": weight.T}, ValueError, "transpose it"),
        ({"weight": weight[:0], "bias": None}, ValueError, "no rows"),
        ({"bias": bias[1:]}, ValueError, "one entry for each"),
        ({"target": target.float()}, TypeError, "as an integer"),
        ({"target": target.tolist()}, TypeError, "pass a torch.Tensor"),
        ({"target": target.T}, ValueError, "one class for each row"),
        ({"target": target.to("meta")}, ValueError, "move it there"),
        ({"reduction": "max"}, ValueError, "unknown reduction"),
        ({"ignore_index": None}, TypeError, "pass an integer"),
    ]:
        with pytest.raises(kind, match=message):
            linear_cross_entropy(**good | change)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(linear_cross_entropy(**good), x, create_graph=True)


@pytest.mark.gpu
@each_length
def test_a_cuda_graph_replays_it(tokens, device):
    tensors, target = problem(tokens, device, BF16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(fused, tensors, target)
        with torch.cuda.graph(graph, stream=stream):
            got = results(fused, tensors, target)
        target.copy_(target.flip(1))
        graph.replay()
        for pair in zip(got, results(fused, tensors, target), strict=True):
            assert_same_bits(*pair)
