"""An offloaded run with changing lengths takes no more memory as it goes on, and returns all of it at its end."""

import gc
import random
import weakref

import pytest
import torch
from support.backends import needs_cuda
from support.compact import COMPACT
from support.offloading import WIDTH, Stack
from torch import nn

from opforge.accelerator import pinned
from opforge.memory import offload
from opforge.ops import AdamW

TOO_SHORT_TO_PARK, LONGEST = 2, 64
IN_BACKWARD = {"step_in_backward": True, "clipping": "running", "bucket_bytes": 3000}
SEGMENT_BYTES = 2 << 20
"""torch's allocator reserves this much at a time for small tensors. All of this model's fit into one segment."""


class ThinBlock(nn.Linear):
    """A step's time is the host's, and grows with the number of weights."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)

    def forward(self, hidden):
        return super().forward(hidden).tanh()


class Meter:
    def __init__(self, patch, device, stand_in):
        self.device, self._stand_in, self._mappings = device, stand_in, []
        pin = pinned.pin

        def listing(region, memory, device):
            self._mappings.append(weakref.ref(memory))
            return pin(region, memory, device)

        patch.setattr(pinned, "pin", listing)

    def held(self):
        """What must neither grow nor outlast the model. A mapping lives until its memory has been unpinned."""
        # A GPU's autograd thread may hold the last pass for a moment, and lets it go before it takes another.
        nothing = torch.empty(0, device=self.device, requires_grad=True)
        nothing.clone().backward(nothing.detach())
        for _ in range(2):  # A collected model lets its schedule go, which has cycles of its own.
            gc.collect()
        return {
            "bytes on the device": self._bytes_on_the_device(),
            "pinned bytes": pinned.bytes_held(),
            "mappings": sum(alive() is not None for alive in self._mappings),
        }

    def all(self):
        reserved = torch.cuda.memory_reserved(self.device) if self._stand_in is None else 0
        return self.held() | {"pinnings": len(self._mappings), "reserved": reserved, "objects": len(gc.get_objects())}

    def _bytes_on_the_device(self):
        if self._stand_in is None:
            torch.cuda.synchronize(self.device)
            return torch.cuda.memory_allocated(self.device)
        # The bus also knows the copies that only autograd holds, which Python cannot see.
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
        storages = [it.untyped_storage() for it in tensors if pinned.storage_address(it) and not pinned.holds(it)]
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values()) + self._stand_in.bytes_on_the_gpu


@pytest.fixture(params=["stand_in", pytest.param("cuda", marks=needs_cuda)])
def meter(request, monkeypatch):
    device = torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
    stand_in = request.getfixturevalue("stand_in") if request.param == "stand_in" else None
    # The objects of earlier tests then neither slow each collection nor return their memory in the middle of a count.
    gc.freeze()
    yield Meter(monkeypatch, device, stand_in)
    gc.unfreeze()


class Run:
    def __init__(self, device, activations, mode):
        model = Stack(3, reentrant=False, block=ThinBlock).bfloat16()
        self.model = offload(model, activations=activations, device=device)
        self.optimizer = AdamW(model.parameters(), max_grad_norm=1.0, **COMPACT, **mode)

    def train(self, lengths):
        for seed, length in enumerate(lengths):
            self.model(seed, length=length).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def warm_up(self):
        """Returns the bytes that the longest sequence has pinned."""
        self.train([TOO_SHORT_TO_PARK] * 3)
        before = pinned.bytes_held()
        self.train([LONGEST, 1, 17, 32, LONGEST])
        return pinned.bytes_held() - before


def growth(before, after):
    return {name: after[name] - before[name] for name in before if after[name] > before[name]}


@pytest.mark.parametrize(
    ("activations", "mode"), [(False, {}), (True, {}), (True, IN_BACKWARD)], ids=["plain", "parking", "in_backward"]
)
def test_memory_stays_flat_and_is_returned(meter, activations, mode, thorough):
    steps = 1000 if thorough or meter.device.type == "cuda" else 60
    # A first run makes what the process keeps for good, such as cuBLAS's workspace for each thread.
    Run(meter.device, activations, mode).warm_up()
    at_first = meter.held()

    run = Run(meter.device, activations, mode)
    parked_bytes, warm = run.warm_up(), meter.all()
    run.train([*random.Random(0).choices(range(1, LONGEST), k=steps - 1), LONGEST])
    late, backends, skipped = meter.all(), set(run.optimizer.backends), run.optimizer.skipped_steps
    del run
    at_last = meter.held()

    readings = f"at first {at_first}, warm {warm}, after {steps} steps {late}, at last {at_last}"
    assert (backends, skipped, parked_bytes > 0) == ({meter.device.type}, 0, activations), readings
    grown = growth(warm, late)
    # Anything that each step leaks is at least one object a step. Free blocks may be too scattered for a new length.
    assert grown.pop("objects", 0) < steps / 2 and grown.pop("reserved", 0) <= 2 * SEGMENT_BYTES, readings
    assert not grown, readings
    assert warm["mappings"] > at_first["mappings"] and not growth(at_first, at_last), readings
