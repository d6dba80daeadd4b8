"""Fixtures for every test. The same files run on the GPU when there is one."""

import gc
import os
import warnings

import pytest
import torch
from hypothesis import HealthCheck, settings

from lineal.kernels import replay
from lineal.kernels.gpu import families_for, force_family
from lineal.kernels.plan import FEW_ROWS, plan_matmul

pytest.register_assert_rewrite("support")

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    # On a GPU most examples compile a kernel.
    max_examples=3 if DEVICE.type == "cuda" else 25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores.
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_collection_finish():
    """Modules and tests last to the end, so garbage collections need not walk them."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type != "cuda":
        pytest.skip("needs a CUDA GPU")


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        metafunc.parametrize("family", families_for(DEVICE) or ["reference"], indirect=True)


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def family(request, monkeypatch):
    """Run the test once on each family of kernels that this device can run."""
    if request.param == "hopper":
        # An output as small as a test's would take the smallest tile whatever its rows.
        monkeypatch.setattr(
            "lineal.kernels.dispatch.plan_matmul",
            lambda m, n, *rest: plan_matmul(m, n if m <= FEW_ROWS else max(n, 6144), *rest),
        )
    if request.param == "reference":
        yield request.param
    else:
        with force_family(request.param):
            yield request.param


@pytest.fixture(autouse=True)
def seeded_with_poisoned_memory():
    """In deterministic mode `torch.empty` fills with NaN, so what a kernel skips shows."""
    torch.manual_seed(0)
    torch.set_deterministic_debug_mode("warn")
    torch.utils.deterministic.fill_uninitialized_memory = True
    yield
    torch.set_deterministic_debug_mode("default")


@pytest.fixture(autouse=True)
def without_earlier_tapes():
    """A tape would repeat the plans and the patches of the test that recorded it."""
    replay.forget()


@pytest.fixture
def fresh_compiler():
    """Keep one test's graphs from counting against another's limit of recompiles."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def quick_cpu_matmuls():
    """On a CPU without bf16 instructions torch's own bf16 matmul is many times slower than
    one in fp32 that is rounded once, which has the same precision."""

    def through_fp32(operator):
        def kernel(*tensors, **factors):
            dtype = tensors[0].dtype
            if all(tensor.dtype == torch.bfloat16 for tensor in tensors):
                tensors = [tensor.float() for tensor in tensors]
            # The overload with `out` keeps torch's kernel.
            return operator(*tensors, **factors, out=tensors[0].new_empty(0)).to(dtype)

        return kernel

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator in (torch.mm, torch.addmm):
                library.impl(operator.__name__, through_fp32(operator), "CPU")
        yield
