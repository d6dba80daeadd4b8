"""Fixtures for every test. The same files run on the GPU when there is one."""

import os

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
        # An output as small as a test's would go to the portable kernel whatever its rows.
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
