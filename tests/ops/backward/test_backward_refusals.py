"""What stepping during backward cannot get right is refused or reported, and the next step works."""

import copy
import gc
import itertools
import operator
import weakref
from contextlib import nullcontext

import pytest
import torch
from support.cases import ADAMW
from support.checking import assert_same_bits
from support.stepping_early import EAGER, assert_goes_on_as_an_ordinary_run, start
from support.training import Model, assert_runs_equal, twins
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("error:.*step_in_backward")
first_and_later = pytest.mark.parametrize("steps", [0, 1], ids=["first_step", "later_step"])
"""The first step of an fp32 model parks its gradients, and later ones update in backward."""


def fail_halfway(run):
    def fail(_):
        raise ZeroDivisionError

    with run.model.blocks[0][0].weight.register_hook(fail), pytest.raises(ZeroDivisionError):
        run.model(0).backward()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_grad_norm": 1.0}, ValueError, "clipping='running'"),
        ({"clipping": "global"}, ValueError, "'exact' or 'running'"),
        ({"bucket_bytes": 0}, ValueError, "bucket_bytes"),
        ({"bucket_bytes": "64MB"}, TypeError, "bucket_bytes"),
        ({"step_in_backward": "no"}, TypeError, "step_in_backward must be True or False"),
        ({"offload": "cpu"}, TypeError, "offload must be True or False"),
    ],
)
def test_options(options, error, message):
    with pytest.raises(error, match=message):
        start(**options)


def test_a_limit_that_is_set_later():
    optimizer = start().optimizer
    with pytest.raises(ValueError, match="clipping='running'"):
        optimizer.max_grad_norm = 1.0
    assert optimizer.max_grad_norm is None


def test_an_option_in_a_group_warns():
    with pytest.warns(UserWarning, match="'offload' has no effect. Pass it to the optimizer"):
        ADAMW.make([{"params": Model().parameters(), "offload": True}])


@first_and_later
@pytest.mark.parametrize("size", [1, 3000, 10**9])
def test_a_second_backward_accumulates_or_raises(size, steps):
    ordinary, early = twins(ADAMW, Model(), EAGER | {"bucket_bytes": size})
    for run in (ordinary, early):
        run.train(range(steps)).model(0).backward()
    if size == 10**9:
        for run in (ordinary, early):
            run.train([1])
        assert_runs_equal(ordinary, early)
        return
    deed = "updated it" if steps else "taken its gradient"
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"blocks\.2\.0\.\w+\) has a second gradient.*{deed}.*accumulating"):
            early.model(1).backward()
    early.optimizer.step()
    assert early.counts() == [steps + 1] * 7
    assert_goes_on_as_an_ordinary_run(early)


def test_accumulating_after_the_update_raises():
    run = start()
    run.model(0).backward()
    with run.optimizer.accumulating(), pytest.raises(RuntimeError, match="second gradient"):
        run.model(1).backward()


def test_a_weight_that_reentrant_segments_share():
    model = Model(layers=(0, 1, 0), reentrant=True)
    runs = twins(ADAMW, copy.deepcopy(model), EAGER | {"bucket_bytes": 10**9})
    assert_runs_equal(*(run.train(range(2)) for run in runs))
    run = start(model)
    with pytest.raises(RuntimeError, match=r"blocks\.0\.0.*use_reentrant=False"):
        run.train(range(1))
    assert run.counts() == [0] * 7


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("then", ["zero_grad", "step", "backward"])
def test_a_backward_that_raises_halfway(then, reentrant):
    run = start(Model(reentrant=reentrant)).train(range(1))
    fail_halfway(run)
    updated = run.counts().count(2)
    assert 0 < updated < 7
    with pytest.warns(UserWarning, match=rf"raised halfway.* {updated} of 7 parameters.*\(blocks\.2\.0\.weight\)"):
        if then == "backward":
            run.model.zero_grad()
            run.train([1])
        else:
            getattr(run.optimizer, then)()
    assert max(run.counts()) == 2 + (then == "backward")
    assert_goes_on_as_an_ordinary_run(run)


def test_discarding_or_saving_a_step_that_has_begun_is_reported():
    run = start().train(range(1))
    run.model(0).backward()
    with pytest.warns(UserWarning, match="saved before step.* 6 of 7"):
        run.optimizer.state_dict()
    with pytest.raises(RuntimeError, match=r"cannot discard.* 6 of 7.*accumulating"):
        run.optimizer.zero_grad()
    run.optimizer.zero_grad()
    assert_goes_on_as_an_ordinary_run(run)


def test_a_bad_option_stops_backward_before_any_update():
    run = start()
    run.optimizer.param_groups[0]["eps"] = -1.0
    with pytest.raises(ValueError, match="eps"):
        run.model(0).backward()
    assert run.counts() == [0] * 7


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9),
        lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False),
        lambda model: torch.nn.utils.clip_grad_value_(model.parameters(), 0.1),
        lambda model: model.zero_grad(),
        lambda model: setattr(model.embedding, "grad", model.embedding.grad / 2),
        lambda model: setattr(model.blocks[2][0].bias, "grad", torch.ones(24)),
    ],
)
@first_and_later
def test_editing_gradients_after_backward_is_reported(edit, steps):
    run = start().train(range(steps))
    run.model(0).backward()
    edit(run.model)
    with pytest.raises(RuntimeError, match=r"changed between backward.*clipping='running'"):
        run.optimizer.step()
    assert max(run.counts()) == steps + 1
    assert_goes_on_as_an_ordinary_run(run)


@pytest.mark.parametrize(
    "use",
    [
        lambda layer: torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.1),
        lambda layer: setattr(layer.weight, "grad", None),
        lambda layer: layer.weight.data.zero_(),
        torch.no_grad()(lambda layer: torch._foreach_mul_([layer.weight], 0.5)),
        lambda layer: layer(torch.ones(24)),
    ],
)
def test_touching_an_updated_layer_before_the_step_is_reported(use):
    run = start()
    for touches in (False, True):
        run.model(0).backward()
        assert [param.shape for param in run.model.parameters() if param.requires_grad and param.numel()]
        if touches:
            use(run.model.blocks[2][0])
        with pytest.warns(UserWarning, match=r"blocks\.2\.0.* was used between") if touches else nullcontext():
            run.optimizer.step()
    assert {type(param) for param in run.model.parameters()} == {torch.nn.Parameter}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("read", [torch.detach, lambda weight: weight.data, torch.no_grad()(torch.clone)])
def test_a_checkpoint_that_reads_a_weight_without_its_gradient(read, reentrant):
    run = start().train(range(1))
    first, middle, last = run.model.blocks

    def backward():
        inputs = torch.ones(24, requires_grad=True)
        hidden = checkpoint(lambda each: (first(each) @ read(last[0].weight)).tanh(), inputs, use_reentrant=reentrant)
        last(middle(hidden)).sum().backward()

    with pytest.raises(RuntimeError, match=r"blocks\.2\.0\.weight\) is needed again"):
        backward()
    assert run.counts()[:3] == [1] * 3
    with pytest.warns(UserWarning, match="raised halfway"):
        run.optimizer.zero_grad()
    backward()
    assert last[0].weight.grad is not None and last[0].bias.grad is None


def test_another_try_after_a_failure_between_reentrant_segments():
    run = start().train(range(1))
    hidden = torch.ones(24, requires_grad=True) * 2
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        checkpoint(torch.nn.Sequential(*run.model.blocks), hidden, use_reentrant=True).sum().backward()
    run.model.zero_grad()
    with pytest.warns(UserWarning, match="raised halfway.* 5 of 7"):
        run.train([0])
    assert_goes_on_as_an_ordinary_run(run)


def test_a_compiled_backward_steps_once_and_a_second_one_raises():
    ordinary, early = twins(ADAMW, Model(), EAGER)

    def compiled_backward():
        loss = early.model(0)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()

    compiled_backward()
    with pytest.raises(RuntimeError, match="second gradient"):
        compiled_backward()
    early.optimizer.step()
    assert_runs_equal(ordinary.train([0]), early)


def test_a_later_hook_may_edit_its_gradient():
    def clamp(param):
        param.grad.clamp_(-0.01, 0.01)

    runs = twins(ADAMW, Model(), EAGER)
    for run in runs:
        for param in run.model.parameters():
            param.register_post_accumulate_grad_hook(clamp)
    assert_runs_equal(*(run.train(range(2)) for run in runs))


def test_zeroing_in_place_warns():
    with pytest.warns(UserWarning, match="set_to_none=True"):
        start().optimizer.zero_grad(set_to_none=False)


def test_a_tensor_rate_that_is_edited_after_backward_is_reported():
    run = start(lr=torch.tensor(0.1))
    run.model(0).backward()
    run.optimizer.param_groups[0]["lr"].mul_(0.5)
    with pytest.warns(UserWarning, match="a step late"):
        run.optimizer.step()


def test_a_rate_that_is_set_after_backward_is_reported_and_splits_no_step():
    ordinary, early = twins(ADAMW, Model(), EAGER)
    early.model(0).backward()
    early.optimizer.param_groups[0]["lr"] = 0.5
    with pytest.warns(UserWarning, match="a step late"):
        early.optimizer.step()
    assert_runs_equal(ordinary.train([0]), early)


@first_and_later
@pytest.mark.parametrize("clipping", [{}, {"clipping": "running", "max_grad_norm": 1.0}], ids=["unclipped", "clipped"])
@pytest.mark.parametrize("then", ["optimizer.zero_grad", "model.zero_grad", "optimizer.step"])
def test_a_nan_loss_moves_nothing_and_can_be_discarded(backend, then, clipping, steps):
    model = Model().to(backend.device)
    clean, spoiled = (start(copy.deepcopy(model), **clipping).train(range(steps)) for _ in range(2))
    (spoiled.model(5) * torch.nan).backward()
    operator.attrgetter(then)(spoiled)()
    assert_runs_equal(*(run.train(range(1, 3)) for run in (clean, spoiled)))
    assert spoiled.optimizer.skipped_steps == (then == "optimizer.step")
    backend.assert_ran(spoiled.optimizer)


def test_a_report_leaves_out_the_buckets_that_were_skipped():
    run = start().train(range(1))
    with run.model.blocks[1][0].weight.register_hook(lambda grad: grad * torch.inf):
        run.model(0).backward()
    with pytest.raises(RuntimeError, match=r"cannot discard.* 5 of 7"):
        run.optimizer.zero_grad()
    assert run.counts() == [1, 2, 2, 1, 2, 2, 2]


def test_a_copy_that_is_made_before_the_step_is_plain():
    run = start().train(range(1))
    run.model(0).backward()
    assert {type(param) for param in copy.deepcopy(run.model).parameters()} == {torch.nn.Parameter}


def reading_a_later_weight(model, read):
    first, middle, last = model.blocks
    return last(middle(first(torch.ones(24)) @ read(last[0].weight))).sum()


@first_and_later
def test_an_earlier_layer_that_saves_a_later_weights_data(steps):
    ordinary, early = (run.train(range(steps)) for run in twins(ADAMW, Model(), EAGER))
    gc.collect()
    with pytest.raises(RuntimeError, match=r"blocks\.2\.0\.weight\) was read again.*clone"):
        reading_a_later_weight(early.model, lambda weight: weight.data).backward()
    assert_same_bits(early.model.blocks[0].state_dict(), ordinary.model.blocks[0].state_dict())


def test_a_copy_of_a_later_weight_and_aliases_that_backward_does_not_read_are_fine():
    runs = twins(ADAMW, Model(), EAGER)
    for run, step in itertools.product(runs, range(4)):
        held = run.model.state_dict() if step == 1 else None
        reading_a_later_weight(run.model, lambda weight: weight.detach().clone()).backward(retain_graph=step == 2)
        del held
        run.optimizer.step()
        run.optimizer.zero_grad()
    assert_runs_equal(*runs)


def test_an_alias_that_dies_with_the_graph_of_a_reentrant_segment_is_fine():
    def keep_alias(layer, _, output):
        if output.grad_fn is not None:
            output.grad_fn.metadata["weight"] = layer.bias.data

    runs = twins(ADAMW, Model(reentrant=True), EAGER)
    for run in runs:
        run.model.blocks[2][0].register_forward_hook(keep_alias)
    assert_runs_equal(*(run.train(range(2)) for run in runs))


def test_weights_in_one_buffer_and_aliases_that_are_collected_in_backward_are_fine():
    flat, collected = twins(ADAMW, Model(), EAGER), twins(ADAMW, Model(), EAGER)
    for run in flat:
        torch.nn.utils.vector_to_parameters(
            torch.nn.utils.parameters_to_vector(run.model.parameters()).detach(), run.model.parameters()
        )
    for run in collected:
        cycle = run.model.state_dict()
        cycle["itself"], holder = cycle, [cycle]
        run.model.blocks[0][0].bias.register_hook(lambda grad, holder=holder: (holder.clear(), gc.collect(), grad)[2])
        del cycle
        run.train([0])
    assert_runs_equal(*collected)
    assert_runs_equal(*(run.train(range(2)) for run in flat))


def test_dropping_the_optimizer_removes_its_hooks():
    run = start().train(range(1))
    model, before = run.model, copy.deepcopy(run.model.state_dict())
    gc.collect()
    gc.disable()
    try:
        del run
        model(0).backward()
    finally:
        gc.enable()
    assert_same_bits(model.state_dict(), before)
    assert all(param.grad is not None and not param._post_accumulate_grad_hooks for param in model.parameters())


def test_the_hooks_do_not_keep_replaced_parameters_alive():
    run = start()
    old, run.model = weakref.ref(run.model.embedding), Model()
    run.optimizer.param_groups[0]["params"] = list(run.model.parameters())
    assert old() is None
    run.optimizer.zero_grad()
    run.model(0).backward()
    assert sum(param.grad is not None for param in run.model.parameters()) == 1


def test_a_newer_optimizer_takes_over():
    ordinary, old = twins(ADAMW, Model(), EAGER)
    new = start(old.model).train(range(2))
    assert_runs_equal(ordinary.train(range(2)), new)
    assert old.counts() == [0] * 7
    with pytest.raises(RuntimeError, match="a newer optimizer"):
        old.optimizer.step()
    del new
    gc.collect()
    assert old.train(range(2)).counts() == [2] * 7
