"""The documented numerics in float64, sharing no code with lineal, and checks built on them."""

import math

import pytest
import torch

import lineal

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
BF16 = torch.bfloat16

FORMATS = ("fp8", "fp8-tensor", "fp8-block", "mxfp8", "mxfp8-ocp")
every_format = pytest.mark.parametrize("format", FORMATS)

FEW_ROWS, MANY_ROWS = 16, 256
"""Row counts on either side of the GPU's switch from the few-row kernel to the streamed one."""
_UNSTREAMED_ROWS = [1100] if torch.cuda.is_available() else []
"""Past the streamed kernel's range, unless the weight must be widened or shifted."""
every_kernel = pytest.mark.parametrize("rows", [FEW_ROWS, MANY_ROWS, *_UNSTREAMED_ROWS])

TOLERANCE = 2.0**-9
DOMINATED_TOLERANCE = 2.0**-6
"""For sums in which one product dwarfs its neighbours."""


def randn(*shape, device, dtype=BF16):
    """Normal data that is the same on every device."""
    return torch.randn(shape).to(device, dtype)


def ones(*shape, device, dtype=BF16):
    return torch.ones(shape, device=device, dtype=dtype)


def varied(rows, columns, *, device, dtype=BF16):
    """Normal data whose size drifts along both axes, so that a misplaced scale shows."""
    down = torch.exp2(torch.rand(rows, 1) * 4 - 2)
    across = torch.exp2(torch.sin(torch.arange(columns) / 37))
    return (torch.randn(rows, columns) * down * across).to(device, dtype)


def every_finite_bf16(device):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16)
    return values[values.isfinite()].to(device)


def scale_edges():
    """fp32 values within two steps of each amax at which a scale changes, and the largest."""
    edges = torch.tensor([[448], [256]]) * power_of_two(torch.arange(-152, 120))
    near = edges.float().view(torch.int32).reshape(-1, 1) + torch.arange(-2, 3, dtype=torch.int32)
    largest = torch.full((16,), torch.finfo(torch.float32).max)
    return torch.cat([near.view(torch.float32).flatten(), largest])


LAYOUTS = ("transposed", "sliced", "stepped", "expanded", "offset")


def laid_out(matrix, layout):
    """The matrix as an awkward view amid NaN. "expanded" repeats the first row."""
    rows, columns = matrix.shape
    if layout == "expanded":
        return matrix[:1].expand(rows, columns)
    if layout == "transposed":
        view = matrix.new_empty(columns, rows).T
    elif layout == "sliced":
        view = matrix.new_full((rows + 2, columns + 7), math.nan)[1:-1, 3:-4]
    elif layout == "stepped":
        view = matrix.new_full((2 * rows, 2 * columns), math.nan)[::2, ::2]
    else:
        view = matrix.new_full((rows * columns + 1,), math.nan)[1:].view(rows, columns)
    return view.copy_(matrix)


def as_matrix(x):
    return x.detach().reshape(math.prod(x.shape[:-1]), x.shape[-1])


def block_shape(format, role, rows, columns):
    if format.startswith("mxfp8"):
        return 1, 32
    if format == "fp8-block":
        return (128 if role == "weight" else 1), 128
    return (max(rows, 1) if format == "fp8-tensor" else 1), max(columns, 1)


def block_amax(matrix, block):
    """The largest magnitude of each block of a matrix that is not empty."""
    (rows, columns), (height, width) = matrix.shape, block
    padded = torch.nn.functional.pad(matrix.abs(), (0, -columns % width, 0, -rows % height))
    return padded.unflatten(1, (-1, width)).amax(2).unflatten(0, (-1, height)).amax(1)


def spread(per_block, block, shape):
    """One entry for each element, from one for each block."""
    down, across = (
        torch.arange(length, device=per_block.device) // extent
        for length, extent in zip(shape, block, strict=True)
    )
    return per_block[down][:, across]


def round_to_e4m3(x):
    """Saturate, and round to the nearest of 8 steps a binade, ties to even."""
    x = x.clamp(-448, 448)
    step = power_of_two(torch.frexp(x).exponent.clamp_min(-5) - 4)
    return torch.round(x / step) * step


def power_of_two(exponent):
    """Exact in float64, which a GPU's `pow` does not promise."""
    return ((exponent.long() + 1023) << 52).view(torch.float64)


def specified(x, format, role="activation", amax_limit=None):
    """The data and scales that the documentation gives for `x`, as float64 matrices."""
    x = as_matrix(x).double()
    block = block_shape(format, role, *x.shape)
    amax = block_amax(x, block)
    finite = amax.isfinite()
    if amax_limit is not None:
        amax = amax.clamp_max(_fp32(torch.tensor(amax_limit, dtype=torch.float64)).item())
    if format == "mxfp8":
        mantissa, exponent = torch.frexp(_fp32(amax * _fp32(amax.new_tensor(1 / 448))))
        exponent = torch.where(mantissa == 0, -127, exponent - (mantissa == 0.5).int())
        scale = power_of_two(exponent.clamp(-127, 127))
    elif format == "mxfp8-ocp":
        exponent = torch.where(amax == 0, -127, torch.frexp(amax).exponent - 9)
        scale = power_of_two(exponent.clamp(-127, 127))
    else:
        scale = _fp32(amax / torch.full_like(amax, 448)).clamp_min(2.0**-126)
    scale = torch.where(finite, scale, math.nan)
    inverse = _fp32(torch.ones_like(scale) / scale)
    return round_to_e4m3(_fp32(x * spread(inverse, block, x.shape))), scale


def _fp32(x):
    return x.float().double()


def rounded(x, format, role="activation"):
    """The float64 matrix of the values that `x` has once it is quantized."""
    if format == "none" or x.numel() == 0:
        return as_matrix(x).double()
    data, scale = specified(x, format, role)
    return data * spread(scale, block_shape(format, role, *data.shape), data.shape)


def scale_values(scale):
    if scale.dtype != E8M0:
        return scale.double()
    exponent = scale.view(torch.uint8).int()
    return torch.where(exponent == 255, math.nan, power_of_two(exponent - 127))


def values_of(q):
    """The float64 matrix that a plain tensor, or the rowwise copy of a quantized one, holds."""
    if isinstance(q, torch.Tensor):
        return as_matrix(q).double()
    data = as_matrix(q.rowwise.data.float()).double()
    if q.rowwise.scale is None or data.numel() == 0:
        return data
    block = block_shape(q.format, q.role, *data.shape)
    return data * spread(as_matrix(scale_values(q.rowwise.scale)), block, data.shape)


def moved(q, device):
    """A quantized tensor's rowwise copy on another device, without any padding."""
    copy = q.rowwise._replace(data=q.rowwise.data.to(device), scale=q.rowwise.scale.to(device))
    return lineal.QuantizedTensor(q.shape, q.dtype, q.format, q.role, copy, None)


def bits(x):
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]
    return x.detach().view(integer)


def assert_same_bits(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    torch.testing.assert_close(bits(got), bits(expected).to(got.device), rtol=0, atol=0)


def assert_same_values(got, expected):
    torch.testing.assert_close(got, expected.to(got.device), rtol=0, atol=0, equal_nan=True)


def assert_same_copies(got, expected):
    for name in ("rowwise", "columnwise"):
        ours, theirs = getattr(got, name), getattr(expected, name)
        assert (ours is None) == (theirs is None), name
        if ours is not None:
            assert_same_bits(ours.data, theirs.data)
            if theirs.scale is not None:
                assert ours.scale.dtype == theirs.scale.dtype
                assert_same_values(scale_values(ours.scale), scale_values(theirs.scale))


def assert_quantized(q, x, amax_limit=None):
    """Every copy in `q` is the documented quantization of `x`, and on a GPU has the CPU's bits."""
    assert (q.shape, q.dtype, q.device) == (x.shape, x.dtype, x.device)
    for copy, source in ((q.rowwise, x), (q.columnwise, as_matrix(x).T)):
        if copy is None:
            continue
        data, scale = specified(source, q.format, q.role, amax_limit)
        assert (copy.data.shape, copy.data.dtype) == (source.shape, E4M3)
        assert copy.scale.dtype == (E8M0 if q.format.startswith("mxfp8") else torch.float32)
        assert_same_values(as_matrix(scale_values(copy.scale)), scale)
        assert_same_values(as_matrix(copy.data.float()).double(), data)
    if x.is_cuda:
        wanted = {"rowwise": q.rowwise is not None, "columnwise": q.columnwise is not None}
        on_cpu = lineal.quantize(x.cpu(), q.format, role=q.role, amax_limit=amax_limit, **wanted)
        assert_same_copies(q, on_cpu)


def may_rebase(format, device, accumulate="precise"):
    return format.startswith("mxfp8") and device.type == "cuda" and accumulate != "exact"


def assert_product(got, a, b, bias=None, *, rebased=(False, False), tolerance=TOLERANCE):
    """Every element of `got` is `a @ b.T + bias`, for float64 matrices, within `tolerance` of
    `|a| @ |b|.T` plus one rounding. A `rebased` operand may move 2^-10 of each block's amax."""
    left, right = (
        x.abs() + spread(block_amax(x, (1, 32)), (1, 32), x.shape) * 2.0**-10
        if moves and x.numel()
        else x.abs()
        for x, moves in zip((a, b), rebased, strict=True)
    )
    bound = (1 + tolerance) * (left @ right.T) - a.abs() @ b.abs().T
    assert_within(as_matrix(got), a @ b.T + (0 if bias is None else bias.detach().double()), bound)


def assert_within(got, exact, bound):
    """Every element is within `bound` and one rounding of `exact`, and NaN just where that is."""
    assert got.shape == exact.shape
    info = torch.finfo(got.dtype)
    rounding = (exact.abs() + bound).clamp_min(info.smallest_normal) * (info.eps / 2 + 2.0**-23)
    error = (got.detach().double() - exact).abs()
    wrong = torch.where(exact.isnan(), ~got.isnan(), ~(error <= bound + rounding))
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong, the last at "
            f"{tuple(wrong.nonzero()[-1].tolist())}; at {first} came {got[first].item()} for "
            f"{exact[first].item()} +- {(bound + rounding)[first].item()}"
        )


def assert_matmul(got, a, b, bias=None, *, accumulate="precise", tolerance=TOLERANCE):
    """`got` is right for `matmul_nt(a, b, bias)`."""
    assert got.shape == (*a.shape[:-1], b.shape[0])
    rebased = [may_rebase(getattr(x, "format", "none"), got.device, accumulate) for x in (a, b)]
    assert_product(got, values_of(a), values_of(b), bias, rebased=rebased, tolerance=tolerance)


def assert_all(got, value):
    """Every element is `value`, which is a sum of products of one sign."""
    exact = torch.full(got.shape, float(value), dtype=torch.float64, device=got.device)
    assert_within(got, exact, exact.abs() * TOLERANCE)


def ones_layer(recipe, device, *, bias=False, dtype=BF16):
    """128 x 128 ones. On a row of ones its output is 128, and so is the gradient of the sum."""
    layer = lineal.Linear(128, 128, bias, device, dtype, recipe=recipe)
    torch.nn.init.ones_(layer.weight)
    return layer


def varied_layer(recipe, device, *, features=(128, 256), dtype=BF16):
    layer = lineal.Linear(*features, device=device, dtype=dtype, recipe=recipe)
    with torch.no_grad():
        layer.weight.copy_(varied(*layer.weight.shape, device=device, dtype=dtype) / 16)
    return layer


def mlp(device):
    """A small model that is not converted."""
    layers = torch.nn.Linear(128, 256), torch.nn.ReLU(), torch.nn.Linear(256, 128)
    return torch.nn.Sequential(*layers).to(device, BF16)


def training_step(function, x, parameters, dy=None):
    """The output, then the gradients of `x` and of each parameter. By default dy is the output."""
    x, parameters = x.detach().requires_grad_(), [p for p in parameters if p.requires_grad]
    for parameter in parameters:
        parameter.grad = None
    y = function(x)
    y.backward(y.detach() if dy is None else dy)
    return [y.detach(), x.grad, *(parameter.grad for parameter in parameters)]


def assert_same_results(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert_same_bits(ours, theirs)


def assert_layer_product(got, left, right, recipe, bias=None):
    """`got` is right for activations or gradients `left` times a weight `right`, by `recipe`."""
    format = "none" if recipe.weight_only else recipe.format
    rebased = [may_rebase(name, got.device, recipe.accumulate) for name in (format, recipe.format)]
    a, b = rounded(left, format), rounded(right, recipe.format, "weight")
    assert_product(got, a, b, bias, rebased=rebased)


def assert_training_step(results, x, weight, bias, dy, recipe):
    """The output and all three gradients are what `recipe` gives in float64."""
    y, dx, dw, db = results
    assert (y.shape, dx.shape) == (dy.shape, x.shape)
    assert_layer_product(y, x, weight, recipe, bias)
    assert_layer_product(dx, dy, weight.T, recipe)
    format = recipe.format if recipe.quantize_weight_grad and not recipe.weight_only else "none"
    x, dy = as_matrix(x), as_matrix(dy)
    rebased = [may_rebase(format, x.device, recipe.accumulate)] * 2
    assert_product(dw, rounded(dy.T, format), rounded(x.T, format), rebased=rebased)
    assert_within(db, dy.double().sum(0), dy.double().abs().sum(0) * 2.0**-20)


def held_bytes(tensors):
    """The memory that these tensors keep alive."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def saved_by(function, x):
    """The tensors that autograd saves during `function(x)`."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        function(x)
    return saved
