"""The bus's stand-in catches the mistakes that a real bus would only sometimes show."""

import pytest
import torch
from support import bus_stand_in
from support.offloading import Place, Stack, assert_same, training

from opforge.accelerator import bus, pinned


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(pinned, "SMALLEST_BYTES", 256)
    return bus_stand_in.route_cpu_tensors(monkeypatch)


@pytest.mark.parametrize("direction", ["fetch", "send"])
def test_a_copy_that_is_not_waited_for(stand_in, monkeypatch, direction):
    start = stand_in.start

    def start_and_never_wait(target, source, is_upload):
        wait = start(target, source, is_upload)
        return int if is_upload == (direction == "fetch") else wait

    monkeypatch.setattr(stand_in, "start", start_and_never_wait)
    with pytest.raises(AssertionError):
        assert_same(*Place(torch.device("cpu")).twins(Stack()), training(Stack.__call__))
        assert not stand_in.faults


def test_memory_that_is_freed_before_its_copy(stand_in, monkeypatch):
    home = pinned.empty_like(torch.ones(99), stand_in.device).fill_(1)
    stand_in.fetch(home)
    assert stand_in.fetch(home).wait().eq(1).all() and not stand_in.faults
    monkeypatch.setattr(bus, "_await_in", lambda *_: None)
    stand_in.fetch(home)
    stand_in.fetch(home).wait()
    assert stand_in.faults
