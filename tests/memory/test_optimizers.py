"""Our optimizers on an offloaded model: where the state lives, who updates it, and stepping in backward."""

import copy
import io
import warnings

import pytest
import torch
from support.cases import ADAMW, CASE, over
from support.checking import assert_same_bits, everything
from support.compact import COMPACT
from support.offloading import Stack, assert_same, live_pinned_bytes, snapshot

from opforge.accelerator import pinned
from opforge.memory import offload
from opforge.ops.state import cpu_share

pytestmark = pytest.mark.filterwarnings("error:.*step_in_backward")
EARLY = {"step_in_backward": True, "bucket_bytes": 3000}
modes = pytest.mark.parametrize("mode", [{}, EARLY], ids=["after", "in_backward"])
rules = over([CASE[name] for name in ("adamw", "lamb", "adafactor", "muon", "schedule_free")])


def train(model, optimizer, steps):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def program_of(case, **options):
    def program(model):
        optimizer = case.make(model.parameters(), lr=0.01, **options)
        train(model, optimizer, range(3))
        assert optimizer.backends == {model.head.weight.device.type}
        return [everything(optimizer)]

    return program


@modes
@rules
def test_each_kind_of_rule(place, case, mode):
    assert_same(*place.twins(Stack(reentrant=False), gpu_blocks=1), program_of(case, **mode))


@modes
def test_compact_state_with_clipping(place, mode):
    clipping = {"max_grad_norm": 0.05} | ({"clipping": "running"} if mode else {})
    assert_same(*place.twins(Stack().bfloat16()), program_of(ADAMW, **COMPACT, **mode, **clipping))


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["none", "new", "reentrant"])
def test_in_backward_with_a_tied_head_changing_orders_and_accumulation(place, reentrant):
    def program(model):
        optimizer = ADAMW.make(model.parameters(), **EARLY)
        for step, order in enumerate([None, [4, 3, 2, 1, 0], [1, 3], [2, 0, 4], None]):
            if step == 3:
                with optimizer.accumulating(), warnings.catch_warnings(action="ignore"):
                    model(9).backward()
            model(step, order).backward()
            optimizer.step()
        return [everything(optimizer)]

    model = Stack(reentrant=reentrant)
    model.head.weight = model.embedding.weight
    assert_same(*place.twins(model), program)


def test_in_backward_on_the_fallback(place, monkeypatch):
    monkeypatch.setenv("OPFORGE_FALLBACK", "always")

    def program(model):
        train(model, optimizer := ADAMW.make(model.parameters(), **EARLY), range(3))
        assert optimizer.backends == {"foreach"}

    assert_same(*place.twins(Stack()), program)


@pytest.mark.parametrize("reentrant", [None, False], ids=["none", "new"])
def test_in_backward_no_gradient_reaches_the_host_and_no_weight_is_fetched_a_third_time(stand_in, reentrant):
    model = offload(Stack(12, reentrant).bfloat16(), device="cpu")
    weights = sum(param.nbytes for param in model.parameters() if pinned.holds(param))
    optimizer = ADAMW.make(model.parameters(), **COMPACT, step_in_backward=True, bucket_bytes=1)
    held = live_pinned_bytes()
    train(model, optimizer, range(2))
    assert pinned.bytes_held() - held <= 1.5 * weights
    before = stand_in.bytes_fetched, stand_in.bytes_sent
    train(model, optimizer, [2])
    assert 3 * weights < stand_in.bytes_fetched - before[0] <= 3.5 * weights
    assert 2 * weights < stand_in.bytes_sent - before[1] <= 2.5 * weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_in_backward_the_gpu_holds_a_few_blocks_also_after_steps_that_were_not_staged(stand_in, dtype):
    """An fp32 model's first step is parked, and an accumulated one is updated in step()."""
    model = offload(Stack(24, reentrant=False).to(dtype), device="cpu")
    block = sum(param.nbytes for param in model.blocks[0].parameters())
    optimizer = ADAMW.make(model.parameters(), step_in_backward=True, bucket_bytes=1)
    train(model, optimizer, [0])
    with optimizer.accumulating(), warnings.catch_warnings(action="ignore"):
        train(model, optimizer, [1])
    sent = stand_in.bytes_sent
    train(model, optimizer, [2])
    assert stand_in.bytes_sent - sent > 60 * block and stand_in.most_bytes_on_the_gpu < 12 * block


def test_a_backward_that_raises_leaves_each_weight_with_its_state(place):
    """A weight whose step was counted has its update, though that was still on its way when backward raised."""

    def fail(_):
        raise ZeroDivisionError

    resident, offloaded = place.twins(Stack())
    ordinary, early = ADAMW.make(resident.parameters()), ADAMW.make(offloaded.parameters(), **EARLY)
    train(resident, ordinary, [0])
    train(offloaded, early, [0])
    before = everything(ordinary)
    train(resident, ordinary, [1])
    with offloaded.blocks[0].up.bias.register_hook(fail), pytest.raises(ZeroDivisionError):
        offloaded(1).backward()
    with pytest.warns(UserWarning, match="raised halfway"):
        early.zero_grad()
    actual, after = everything(early), everything(ordinary)
    counts = {key: int(actual[f"{key.partition('.')[0]}.step"]) for key in actual}
    assert set(counts.values()) == {1, 2}
    assert_same_bits(actual, {key: (before if count == 1 else after)[key] for key, count in counts.items()})


@pytest.mark.parametrize(("wish", "is_pinned"), [(None, True), (True, True), (False, False)])
@modes
def test_state_lives_where_its_parameter_does_unless_told_otherwise(place, wish, is_pinned, mode):
    model = offload(Stack(), gpu_blocks=1, device=place.device)
    train(model, optimizer := ADAMW.make(model.parameters(), offload=wish, **mode), range(2))
    staying, travelling = (optimizer.state[model.blocks[at].up.weight]["exp_avg"] for at in (0, 1))
    assert pinned.holds(travelling) == is_pinned
    assert pinned.holds(staying) == bool(wish and place.device.type == "cuda")


@pytest.fixture
def cpu_takes_half(monkeypatch):
    monkeypatch.setattr(cpu_share, "_SMALLEST_ELEMENTS", 1)
    monkeypatch.setattr(cpu_share, "cpu_fraction", lambda: 0.5)


def on_the_cpu(optimizer):
    return [param for param, state in optimizer.state.items() if pinned.holds(state["step"])]


@over([ADAMW, CASE["lion"], CASE["nadam"]])
def test_the_cpus_share_of_a_step(place, cpu_takes_half, case):
    resident, offloaded = place.twins(Stack(8))
    optimizers = [case.make(model.parameters(), lr=0.01, max_grad_norm=0.05) for model in (resident, offloaded)]
    for model, optimizer in zip((resident, offloaded), optimizers, strict=True):
        for step in range(4):
            optimizer.zero_grad()
            model(step).backward()
            for param in model.parameters() if step == 2 else ():
                param.grad = param.grad.clone()  # The CPU cannot reach these.
            optimizer.step()
    torch.testing.assert_close(*map(everything, optimizers), rtol=1e-5, atol=1e-7)
    assert optimizers[1].backends == {"cpu", place.device.type}
    sizes = [
        sum(map(torch.numel, it)) for it in (on_the_cpu(optimizers[1]), filter(pinned.holds, offloaded.parameters()))
    ]
    assert 0.45 < sizes[0] / sizes[1] < 0.55


def test_the_pinning_bar_ends_at_its_total_when_the_cpu_takes_a_share(stand_in, cpu_takes_half, monkeypatch):
    bars, new_bar = [], pinned.tqdm
    monkeypatch.setattr(pinned, "tqdm", lambda **options: bars.append(new_bar(**options)) or bars[-1])
    model = offload(Stack(8), device="cpu")
    optimizer = ADAMW.make(model.parameters())
    model(0).backward()
    optimizer.step()
    assert on_the_cpu(optimizer) and len(bars) == 2
    assert all(bar.n == bar.total > 0 for bar in bars)


def test_without_a_compiler_the_gpu_takes_the_whole_step_and_nothing_warns(place, cpu_takes_half, monkeypatch):
    if place.device.type == "cpu":
        pytest.skip("the stand-in has no other kernels than the CPU's")
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("OPFORGE_CPU_ISA", "baseline")
    assert_same(*place.twins(Stack()), program_of(CASE["adamax"]))


@modes
def test_saving_and_resuming(place, cpu_takes_half, mode):
    def start():
        model = offload(Stack().bfloat16(), gpu_blocks=1, device=place.device)
        return model, ADAMW.make(model.parameters(), lr=0.01, **COMPACT, **mode)

    (model, optimizer), (other, resumed) = start(), start()
    train(model, optimizer, range(2))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    assert weights["head.weight"].is_cpu
    held = live_pinned_bytes()
    other.load_state_dict(weights)
    resumed.load_state_dict(state)
    state_bytes = sum(it.nbytes for each in resumed.state.values() for it in each.values() if pinned.holds(it))
    assert 0 < pinned.bytes_held() - held <= state_bytes
    train(model, optimizer, range(2, 4))
    train(other, resumed, range(2, 4))
    assert_same_bits(everything(resumed), everything(optimizer))
    assert bool(on_the_cpu(resumed)) == (not mode)


def test_a_checkpoint_moves_between_an_offloaded_and_a_resident_model(place, cpu_takes_half):
    models = place.twins(Stack().bfloat16())
    for source, target in (models, models[::-1]):
        train(source, optimizer := ADAMW.make(source.parameters(), **COMPACT), range(2))
        target.load_state_dict(source.state_dict())
        (loaded := ADAMW.make(target.parameters(), **COMPACT)).load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert_same_bits(everything(loaded), everything(optimizer))


def test_averages_a_skipped_step_and_a_loss_scale(place):
    def program(model):
        optimizer = ADAMW.make(model.parameters(), ema_decay=0.5, max_grad_norm=0.05)
        scaler, seen = torch.amp.GradScaler(place.device.type), []
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(model(step) * (torch.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            with optimizer.averaged(), torch.no_grad():
                seen += [model(7), snapshot(model)]
        return [seen, everything(optimizer)]

    assert_same(*place.twins(Stack()), program)
