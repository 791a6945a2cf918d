import pytest
import torch
from support import bus_stand_in
from support.backends import needs_cuda
from support.offloading import Place, slow_down

from opforge.accelerator import pinned
from opforge.memory import parking

PLACES = [
    "stand_in",
    pytest.param("late_stand_in", marks=pytest.mark.thorough),
    pytest.param("cuda_slow_bus", marks=needs_cuda),
    pytest.param("cuda_slow_compute", marks=needs_cuda),
]


@pytest.fixture(autouse=True)
def tiny_weights_travel(monkeypatch):
    monkeypatch.setattr(pinned, "SMALLEST_BYTES", 256)
    monkeypatch.setattr(parking, "PAGE_BYTES", 1024)


@pytest.fixture
def stand_in(monkeypatch, request):
    bus = bus_stand_in.route_cpu_tensors(monkeypatch, seed=request.node.name)
    yield bus
    assert not bus.faults


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    """A device whose bus has bad timing."""
    if request.param.startswith("cuda"):
        slow_down(monkeypatch, bus_is_slow=request.param == "cuda_slow_bus")
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            yield Place(torch.device("cuda", 0))
        return
    bus = bus_stand_in.route_cpu_tensors(monkeypatch, request.node.name, 0.3 if request.param == "stand_in" else 0)
    yield Place(torch.device("cpu"))
    assert not bus.faults
