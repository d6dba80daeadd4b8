import pytest


@pytest.fixture
def choose_dense(device, monkeypatch):
    """Overrule the plan's choice between the sparse kernels and the dense ones."""

    def choose(dense):
        if device.type == "cuda":
            monkeypatch.setattr("lineal.kernels.dispatch.dense_is_faster", lambda *_: dense)

    return choose
