"""What `offload()` moves and refuses, how much crosses the bus, and how much is held at once."""

import copy
import gc
import itertools
import re
import types

import psutil
import pytest
import torch
from support.backends import needs_cuda
from support.checking import assert_same_bits
from support.offloading import Block, Stack, assert_at_home, assert_same, live_pinned_bytes, snapshot, training
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from opforge.accelerator import pinned
from opforge.memory import offload
from opforge.memory.blocks import repeated_layers
from opforge.ops import AdamW

COMPACT = {"state_dtype": "int8", "master_bits": 24, "min_8bit_size": 1}


def pinned_names(model):
    return {name for name, param in model.named_parameters() if pinned.holds(param)}


def pinned_bytes(module):
    return sum(param.nbytes for param in module.parameters() if pinned.holds(param))


def test_the_model_keeps_its_class_parameters_keys_and_gradients(place):
    model = Stack()
    model(0).backward()
    params, before = list(model.parameters()), snapshot(model)
    assert type(offload(model, device=place.device)) is Stack
    assert all(a is b for a, b in zip(model.parameters(), params, strict=True))
    assert {param.device for param in params} == {place.device}
    assert_same_bits({name: each.cpu() for name, each in snapshot(model).items()}, before)
    assert_at_home(model)


def test_which_weights_travel(stand_in):
    def weights(*blocks):
        return {f"blocks.{at}.{name}.weight" for at in blocks for name in ("up", "down")}

    ends, model = {"embedding.weight", "head.weight"}, Stack(6)
    assert pinned_names(offload(model, device="cpu")) == ends | weights(*range(6))
    assert pinned_names(offload(model, gpu_blocks=2, device="cpu")) == ends | weights(1, 2, 4, 5)
    assert pinned_names(offload(model, blocks=model.blocks, gpu_blocks=3, device="cpu")) == weights(1, 3, 5)
    assert pinned_names(offload(model, blocks=[model.head, model.blocks[4]], device="cpu")) == weights(4) | {
        "head.weight"
    }


def test_offloading_again_after_the_model_was_moved_away(place):
    resident, offloaded = place.twins(Stack())
    assert_same(resident, offloaded, training(Stack.__call__))
    for model in (resident, offloaded):
        model.double().cpu().float()
    assert not pinned_names(offloaded)
    assert_same(resident.to(place.device), offload(offloaded, device=place.device), training(Stack.__call__))
    assert pinned_names(offloaded)


def test_blocks_in_nested_lists_sequences_and_dictionaries():
    pairs = nn.ModuleList(nn.ModuleList([nn.Linear(2, 2), nn.Identity(), nn.LayerNorm(2)]) for _ in range(2))
    stem, named = nn.Sequential(nn.Conv1d(1, 1, 1), nn.BatchNorm1d(1)), nn.ModuleDict({"0": Block(), "1": Block()})
    found = repeated_layers(nn.ModuleDict({"stem": stem, "pairs": pairs, "named": named}))
    assert [type(each) for each in found] == [nn.Linear, nn.LayerNorm] * 2 + [Block] * 2


def test_without_a_bus_the_model_is_only_moved():
    model = offload(Stack(), device="cpu")
    assert not pinned_names(model) and "forward" not in vars(model)
    assert (
        offload(Stack()).head.weight.device.type
        == (torch.accelerator.current_accelerator(True) or torch.device("cpu")).type
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda model: {"gpu_blocks": 6}, ValueError, "from 0 to 5"),
        (lambda model: {"gpu_blocks": -1}, ValueError, "from 0 to 5"),
        (lambda model: {"gpu_blocks": 0.5}, TypeError, "number of blocks"),
        (lambda model: {"activations": "yes"}, TypeError, "activations"),
        (lambda model: {"blocks": "blocks"}, TypeError, "modules of the model"),
        (lambda model: {"blocks": Block}, TypeError, "modules of the model"),
        (lambda model: {"blocks": []}, ValueError, "no module that has parameters"),
        (lambda model: {"blocks": [Block()]}, ValueError, "no part of the model"),
        (lambda model: {"blocks": [model.blocks[0], model.blocks[0].up]}, ValueError, "blocks.0.up lies inside"),
    ],
)
def test_bad_arguments(stand_in, options, error, message):
    model = Stack()
    with pytest.raises(error, match=message):
        offload(model, device="cpu", **options(model))
    assert not pinned_names(model)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Stack().state_dict(), TypeError, "torch.nn.Module"),
        (lambda: Stack().to("meta"), ValueError, "embedding.weight has no values"),
        (lambda: nn.LazyLinear(3), ValueError, "weight has no values"),
        (lambda: nn.DataParallel(Stack()), RuntimeError, "DataParallel.*CPUOffloadPolicy"),
    ],
)
def test_bad_models(make, error, message):
    with pytest.raises(error, match=message):
        offload(make())


def test_data_parallel_is_refused_after_offloading_too(stand_in):
    with pytest.raises(RuntimeError, match=r"DataParallel.*CUDA_VISIBLE_DEVICES"):
        offload(Stack(), device="cpu")._replicate_for_data_parallel()


def with_available(patch, count):
    patch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=count))


def test_a_system_that_stops_pinning_leaves_the_model_as_it_was(place, monkeypatch):
    model, pin, calls = Stack(), pinned.pin, itertools.count()
    model(0).backward()
    before, held = snapshot(model), live_pinned_bytes()

    def refuse_the_ninth(*arguments):
        if next(calls) == 8:
            raise OSError("Cannot allocate memory")
        return pin(*arguments)

    monkeypatch.setattr(pinned, "pin", refuse_the_ninth)
    with pytest.raises(MemoryError, match=r"offload\(\) needs .* refused to pin"):
        offload(model, device=place.device)
    assert_same_bits(snapshot(model), before)
    assert pinned.bytes_held() <= held and "forward" not in vars(model)


def test_weights_in_a_file_need_room_and_those_in_memory_bring_their_own(stand_in, monkeypatch, tmp_path):
    torch.save(Stack().state_dict(), tmp_path / "weights")
    mapped = Stack()
    mapped.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
    with_available(monkeypatch, 30_000)
    total = pinned_bytes(offload(Stack(), device="cpu"))
    with pytest.raises(MemoryError, match=rf"\({total:,} bytes\), but the host can give only.* 3 more gpu_blocks"):
        offload(mapped, device="cpu")
    assert pinned_names(offload(mapped, gpu_blocks=3, device="cpu"))


def test_the_optimizer_says_what_would_fit_before_any_work(stand_in, monkeypatch):
    model = offload(Stack(8).bfloat16(), device="cpu")
    with_available(monkeypatch, available := int(2.6 * pinned_bytes(model)))
    with pytest.raises(MemoryError, match=r"gradients and the optimizer's state needs.*state_dtype='int8'") as refusal:
        AdamW(model.parameters(), master_weights=True)
    more = int(re.search(r"(\d+) more gpu_blocks", str(refusal.value))[1])
    AdamW(model.parameters(), **COMPACT)
    for count, fits in [(more, True), (more - 1, False)]:
        with_available(monkeypatch, 2**40)
        smaller = offload(Stack(8).bfloat16(), gpu_blocks=count, device="cpu")
        with_available(monkeypatch, available + pinned_bytes(model) - pinned_bytes(smaller))
        try:
            AdamW(smaller.parameters(), master_weights=True)
        except MemoryError:
            assert not fits
        else:
            assert fits


def test_gradients_that_would_not_fit_are_refused_at_the_first_forward(stand_in, monkeypatch):
    model = offload(Stack(), device="cpu")
    with_available(monkeypatch, 1000)
    with torch.no_grad():
        model(0)
    with pytest.raises(MemoryError, match=r"keeping the gradients needs.*step_in_backward"):
        model(0)


def test_averaging_says_so_if_the_host_cannot_keep_the_trained_weights(stand_in, monkeypatch):
    model = offload(Stack(), device="cpu")
    optimizer = AdamW(model.parameters(), ema_decay=0.5)
    model(0).backward()
    optimizer.step()
    with_available(monkeypatch, 1000)
    with pytest.raises(MemoryError, match=r"during averaged\(\)"), optimizer.averaged():
        pass


def test_slow_pinning_shows_progress(stand_in, monkeypatch, capsys):
    offload(Stack(), device="cpu")
    assert not capsys.readouterr().err
    monkeypatch.setattr(pinned, "_SECONDS_WITHOUT_PROGRESS", 0)
    model = offload(Stack(), device="cpu")
    assert "opforge: pinning" in capsys.readouterr().err
    optimizer = AdamW(model.parameters())
    model(0).backward()
    optimizer.step()
    assert "opforge: pinning" in capsys.readouterr().err
    AdamW(model.parameters()).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert "opforge: pinning" in capsys.readouterr().err


def traffic(bus, work):
    before = bus.bytes_fetched, bus.bytes_sent
    work()
    return bus.bytes_fetched - before[0], bus.bytes_sent - before[1]


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["none", "new", "reentrant"])
def test_each_byte_crosses_the_bus_no_more_often_than_it_must(stand_in, reentrant):
    model = offload(Stack(12, reentrant), device="cpu")
    block, head, everything = pinned_bytes(model.blocks[0]), pinned_bytes(model.head), pinned_bytes(model)
    # The head and the last block are still there when backward begins, and the embedding is never fetched.
    weights = head + 23 * block
    assert traffic(stand_in, lambda: model(0).backward()) == (weights, everything)
    assert traffic(stand_in, lambda: model(1).backward()) == (weights + everything, everything)
    assert stand_in.most_bytes_on_the_gpu <= 6 * block and stand_in.bytes_on_the_gpu == 0
    assert traffic(stand_in, torch.no_grad()(lambda: model(2))) == (head + 12 * block, 0)
    assert stand_in.bytes_on_the_gpu == 0
    model.requires_grad_(False).embedding.requires_grad_().zero_grad()
    assert traffic(stand_in, lambda: model(3).backward()) == (weights, pinned_bytes(model.embedding))


def test_every_block_is_fetched_while_an_earlier_one_computes(stand_in):
    model, was_asked_for = offload(Stack(6, reentrant=False), device="cpu"), []
    for block in model.blocks:
        block.register_forward_pre_hook(lambda own, _: was_asked_for.append(id(own.up.weight) in stand_in.weights))
    model(0).backward()
    assert was_asked_for == [True] * 12


def test_a_head_that_is_read_without_being_called_is_on_the_gpu(stand_in):
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = nn.Sequential(Block(), Block()), nn.Linear(24, 37)

        def get_output_embeddings(self):
            return self.head

        def forward(self, hidden):
            self.backbone(hidden)
            return pinned.holds(self.head.weight)

    model = offload(Fused(), device="cpu")
    assert not model(torch.randn(2, 24)) and pinned.holds(model.head.weight)


@pytest.mark.parametrize("reentrant", [False, True])
def test_parked_activations_leave_the_gpu_and_reuse_their_pages(stand_in, reentrant):
    model, inputs = offload(Stack(8, reentrant), activations=True, device="cpu"), []
    for block in model.blocks:
        block.register_forward_pre_hook(lambda _, given: inputs.append(StorageWeakRef(given[0].untyped_storage())))
    loss = model(0, length=50)
    assert [each.expired() for each in inputs] == [True] * 6 + [False] * 2
    loss.backward()
    held = live_pinned_bytes()
    for length in (3, 50, 17, 41):
        model(0, length=length).backward()
    assert pinned.bytes_held() <= held


def test_dropping_the_model_returns_its_pinned_memory(place):
    held = live_pinned_bytes()
    model = offload(Stack(reentrant=False), activations=True, device=place.device)
    training(Stack.__call__)(model)
    assert pinned.bytes_held() > held + 2 * pinned_bytes(model)
    del model
    assert live_pinned_bytes() == held


@needs_cuda
@pytest.mark.parametrize("options", [{}, {"step_in_backward": True, "bucket_bytes": 1}], ids=["after", "in_backward"])
def test_the_gpu_holds_a_few_blocks_however_far_the_host_runs_ahead(options):
    model = offload(nn.Sequential(*(nn.Linear(2048, 2048, dtype=torch.bfloat16) for _ in range(64))))
    optimizer, block = AdamW(model.parameters(), **COMPACT, **options), pinned_bytes(model[0])
    for step in range(3):
        if step == 1:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_reserved()
        torch.cuda._sleep(10**8)
        model(torch.ones(8, 2048, dtype=torch.bfloat16, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.cuda.max_memory_reserved() - before < 24 * block


@needs_cuda
def test_a_model_that_is_collected_during_a_capture_does_not_break_it():
    model, count = offload(Stack()), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del model
        gc.collect()
        count += 1
    graph.replay()
    assert count.item() == 1
