import pytest
import torch

from lineal.tools.bench import timing
from lineal.tools.bench.checks import WrongResult, bits_check
from lineal.tools.bench.contest import Bench, Contender


def test_the_host_timer_gives_microseconds_a_call(monkeypatch, device):
    seconds = [0.0]

    def call():
        seconds[0] += 7e-6
        return [torch.zeros(1, device=device)]

    monkeypatch.setattr(timing.time, "perf_counter", lambda: seconds[0])
    assert timing.host_timer([call], None, False)() == pytest.approx(7)


@pytest.mark.gpu
@pytest.mark.parametrize("timer", [timing.cuda_timer, timing.no_timer])
def test_work_that_escapes_the_graph_is_caught(device, timer):
    x = torch.ones(8, device=device)
    y = x.clone()

    def call():
        x.neg().neg()
        return [y] if torch.cuda.is_current_stream_capturing() else [y.copy_(x)]

    with pytest.raises(WrongResult):
        timer([call], bits_check({"y": x}), True)


@pytest.mark.gpu
def test_a_peer_that_breaks_its_capture_leaves_the_device_usable(device):
    x = torch.ones(8, device=device)
    check, stream = bits_check({"y": x}), torch.cuda.current_stream()
    contenders = [
        Contender("waits for the device", lambda: [lambda: [x * x[0].item()]], check),
        Contender("ours", lambda: [lambda: [x * x]], check, ours=True),
        Contender("ours, eager", lambda: [lambda: [x * x]], check, ours=True, graph=False),
    ]
    entries = Bench(device, 2**15).contest("case", contenders, rounds=1)["entries"]

    assert [entry["status"] for entry in entries.values()] == ["failed", "ok", "ok"]
    assert entries["ours"]["microseconds"] > 0
    assert torch.cuda.current_stream() == stream
    torch.cuda.empty_cache()
    assert torch.randn(8, device=device).isfinite().all()
