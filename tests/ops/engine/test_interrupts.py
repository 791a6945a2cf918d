"""After Ctrl-C at any line of any method, no state is lost and the next step is right."""

import contextlib
import itertools
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
from support.cases import ADAMW, CASE, over
from support.checking import assert_same_bits, everything, make_params, run_steps

import opforge
from opforge import torch_private

PACKAGE = str(Path(opforge.__file__).parent)


pytestmark = pytest.mark.usefixtures("ctrl_c_interrupts")


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def lines_seen(stop_at=None, interrupt=press_ctrl_c):
    """Lists opforge's lines as they run, and calls `interrupt` before the one with this index."""
    seen = []

    def on_line(frame, event, _):
        if event == "line":
            seen.append((frame.f_code, frame.f_lineno))
            if len(seen) - 1 == stop_at:
                interrupt()
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        # A tracer can raise where no signal can, between a block and its exit. This undoes what such a block has set.
        with torch._C._EnableTorchFunction():
            yield seen
    finally:
        sys.settrace(previous)


def first_and_last_visits(seen):
    first, last = {}, {}
    for index, line in enumerate(seen):
        first.setdefault(line, index)
        last[line] = index
    return sorted({*first.values(), *last.values()})


class Run:
    """Two buckets, after one step. The old gradients are poisoned, so that a stale address shows."""

    def __init__(self, case, backend):
        torch.manual_seed(0)
        self.params = [torch.nn.Parameter(torch.randn(3, 2).to(backend.device)) for _ in range(3)]
        self.params[1].grad_dtype = torch.float16
        self.optimizer, self.old = case.make(self.params, max_grad_norm=1.0), []
        self.change(0)
        self.optimizer.step()

    def change(self, step):
        self.optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
        for index, param in enumerate(self.params):
            if param.grad is not None:
                self.old.append(param.grad.fill_(1000))
            param.grad = torch.full_like(param, 0.25 * step - index - 1, dtype=param.grad_dtype)

    def state(self):
        return everything(self.optimizer)


def is_same(actual, expected):
    return actual.keys() == expected.keys() and all(torch.equal(actual[key], expected[key]) for key in expected)


@over([ADAMW, CASE["lamb"], CASE["muon"]])
@pytest.mark.parametrize("replans", [False, True], ids=["steady", "replanning"])
@pytest.mark.thorough_if(lambda case, backend: case.id == "lamb" and backend.id in ("foreach", "metal_stand_in"))
def test_an_interrupted_step_happens_whole_or_not_at_all(case, backend, replans):
    if replans and (case is not ADAMW or backend.name not in ("cpu", "cuda") or backend.is_stand_in):
        pytest.skip("the planner is the same for every rule and driver")
    if case.id == "muon" and (backend.name not in ("cpu", "cuda") or backend.is_stand_in):
        pytest.skip("its stages are joined in the same way on every driver")

    def ready():
        run = Run(case, backend)
        run.change(1)
        if replans:
            run.params[0].data = run.params[0].detach().clone()
        return run

    outcomes = []
    for steps in (0, 1):
        run = ready()
        with lines_seen() as seen:
            for _ in range(steps):
                run.optimizer.step()
        between = run.state()
        run.optimizer.step()
        outcomes.append((between, run.state()))
    backend.assert_ran(run.optimizer)

    def is_own(line):
        """The other backends share all the lines but their driver's with the CPU, and Muon shares AdamW's."""
        if case.id == "muon":
            return Path(line[0].co_filename).stem in ("staged", "matrices", "newton_schulz", "step", "phases")
        return backend.name == "cpu" or is_drivers(line)

    places = [at for at in first_and_last_visits(seen) if is_own(seen[at])]
    happened = set()
    for at in places:
        run = ready()
        with contextlib.suppress(KeyboardInterrupt), lines_seen(stop_at=at):
            run.optimizer.step()
        state = run.state()
        whole = is_same(state, outcomes[1][0])
        assert whole or is_same(state, outcomes[0][0]), f"half a step at {seen[at]}"
        run.optimizer.step()
        assert is_same(run.state(), outcomes[whole][1]), f"the next step is wrong after {seen[at]}"
        assert torch.is_grad_enabled()
        happened.add(whole)
    assert happened == {False, True}


@pytest.mark.parametrize("failing", range(4), ids=["weights", "exp_avg", "exp_avg_sq", "step"])
def test_a_write_that_fails_once_in_the_fallback_updates_no_weight_twice(failing, monkeypatch):
    def stepped(copy_each):
        param = torch.nn.Parameter(torch.arange(4.0))
        param.grad, optimizer = torch.ones(4), ADAMW.make([param])
        monkeypatch.setattr(torch_private, "copy_each", copy_each)
        try:
            optimizer.step()
        except torch.OutOfMemoryError:
            optimizer.step()
        assert optimizer.backends == {"foreach"}
        return everything(optimizer)

    def fail_once(targets, sources):
        if next(calls) == failing:
            raise torch.OutOfMemoryError
        copy_each(targets, sources)

    monkeypatch.setenv("OPFORGE_FALLBACK", "always")
    calls, copy_each = itertools.count(), torch_private.copy_each
    assert_same_bits(stepped(fail_once), stepped(copy_each))
    assert next(calls) > 4  # one has failed and been repeated


def is_drivers(line):
    file = line[0].co_filename
    return (
        any(name in file for name in ("drivers", "cuda_module", "phases")) and "traced" not in file
    )  # that one changes nothing


METHODS = {
    "load_state_dict": lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "add_param_group": lambda optimizer: optimizer.add_param_group({"params": [torch.ones(2, requires_grad=True)]}),
    "init_from_master": lambda optimizer: optimizer.init_from_master(),
    "the first step": lambda optimizer: optimizer.step(),
}


@pytest.mark.parametrize("name", METHODS)
def test_no_other_method_loses_state(name):
    def ready():
        param = torch.nn.Parameter(torch.arange(4.0).bfloat16())
        param.grad = torch.ones_like(param)
        optimizer = ADAMW.make([param], master_weights=True)
        if name != "the first step":
            optimizer.step()
        return param, optimizer

    def after_the_second_step(param, optimizer):
        while float(optimizer.state[param].get("step", 0)) < 2:
            optimizer.step()
        return {"param": param.detach(), **optimizer.state[param]}

    expected = after_the_second_step(*ready())
    _, optimizer = ready()
    with lines_seen() as seen:
        METHODS[name](optimizer)
    for at in first_and_last_visits(seen):
        param, optimizer = ready()
        with contextlib.suppress(KeyboardInterrupt), lines_seen(stop_at=at):
            METHODS[name](optimizer)
        assert is_same(after_the_second_step(param, optimizer), expected), seen[at]


def lend_averages(optimizer):
    with optimizer.averaged():
        pass


@pytest.mark.parametrize("action", [lend_averages, lambda optimizer: optimizer.eval()], ids=["averaged", "eval"])
def test_an_interrupted_swap_of_the_weights_is_whole_or_undone(action):
    def ready():
        params = [torch.nn.Parameter(torch.arange(4.0).to(dtype)) for dtype in (torch.bfloat16, torch.float32)]
        optimizer = CASE["schedule_free"].make(params, ema_decay=0.5, master_weights=True)
        run_steps(optimizer, 3)
        return optimizer

    def state(optimizer):
        return everything(optimizer) | {"mode": torch.tensor(optimizer.param_groups[0]["train_mode"])}

    before, optimizer = state(ready()), ready()
    with lines_seen() as seen:
        action(optimizer)
    after = state(optimizer)
    for at in first_and_last_visits(seen):
        optimizer = ready()
        with contextlib.suppress(KeyboardInterrupt), lines_seen(stop_at=at):
            action(optimizer)
        assert is_same(state(optimizer), before) or is_same(state(optimizer), after), seen[at]
        optimizer.train()
        optimizer.step()


def test_threads_that_share_an_optimizer_read_no_freed_gradient(native, request):
    """One thread's step is held at a line, while another steps and then frees its gradient."""
    if native.is_stand_in:
        pytest.skip("a stand-in runs one launch at a time")
    (param,) = make_params([(5,)], native)
    optimizer, spoiled = CASE["sgd"].make([param], lr=2**-6, weight_decay=0), []
    param.data.zero_()

    def give_gradient():
        memory = torch.ones_like(param)
        param.grad = memory.detach()
        spoil = weakref.finalize(param.grad, lambda: spoiled.append(memory.fill_(1e30)))
        # The last gradient outlives this test, and its finalizer would run in the middle of another.
        request.addfinalizer(spoil.detach)

    def train():
        give_gradient()
        optimizer.step()
        give_gradient()

    def held_at(line, pool):
        others = []

        def let_the_other_run():
            others.append(pool.submit(train))
            wait(others, timeout=0.02)  # it may rightly be waiting for this step to end

        with lines_seen(line, let_the_other_run):
            optimizer.step()
        return [each.result() for each in others]

    train()
    with ThreadPoolExecutor(1) as pool:
        assert sum(1 for _ in itertools.takewhile(lambda line: held_at(line, pool), itertools.count(0, 5))) > 10
    native.assert_ran(optimizer)
    assert_same_bits(param.detach(), torch.full_like(param, -(2**-6) * float(optimizer.state[param]["step"])))
