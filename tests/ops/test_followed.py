"""The catalog's optimizers against their own packages, element by element, and under the shared options."""

import copy

import pytest
import torch
from support.backends import needs_cuda
from support.checking import assert_same_bits, everything, exact
from support.peers import MODES, USUAL, Followed, assert_moved_alike, over
from support.storage import through_a_file

from opforge import ops

pytestmark = pytest.mark.filterwarnings("ignore:You are using weight_decay")
SHAPES = [(40, 33), (6, 50), (33,), (), (3, 5), (36, 8, 1, 1), (8, 34, 3, 3), (48, 16, 3, 3)]
PRODIGY, PRODIGY_PLUS = (next(each for each in USUAL if each.id == name) for name in ("prodigy", "prodigy_plus"))
WITH_NORMUON = [*USUAL, Followed("normuon", "NorMuon", {"lr": 0.02})]


def problem(device="cpu", dtype=torch.float32, shapes=SHAPES):
    """Weights, of which one tensor begins at 0 as an adapter's does."""
    generator = torch.Generator().manual_seed(0)
    starts = [torch.randn(shape, generator=generator).bfloat16() * (at != 1) for at, shape in enumerate(shapes)]
    return [torch.nn.Parameter(each.to(device, dtype)) for each in starts]


def groups_of(params):
    return [{"params": params[:3], "weight_decay": 0.05}, {"params": params[3:], "weight_decay": 0.0}]


def give_gradients(params, step):
    """Those of a noisy bowl, so that they follow the weights."""
    targets, noise = torch.Generator().manual_seed(1), torch.Generator().manual_seed(100 + step)
    for param in params:
        pull = torch.randn(param.shape, generator=targets) + 0.3 * torch.randn(param.shape, generator=noise)
        param.grad = (param.detach() - pull.to(param)) * (4 if step == 20 else 1)


def train(optimizer, steps, first=0):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in range(first, first + steps):
        give_gradients(params, step)
        optimizer.step()
        for group in optimizer.param_groups if step == 9 else ():
            group["lr"] = group["lr"] and group["lr"] * 0.8
    return [exact(param) for param in params]


@over(USUAL + MODES)
@pytest.mark.thorough_if(lambda backend, followed: backend.is_stand_in and followed.id != "prodigy")
def test_each_element_follows_the_package(backend, followed):
    # In float64 no package keeps any state in 16 bits.
    theirs = followed.make(groups_of(problem(dtype=torch.float64)), followed.theirs)
    ours = followed.make(groups_of(problem(backend.device)))
    steps = 12 if backend.is_stand_in else 30
    assert_moved_alike(train(ours, steps), train(theirs, steps), problem())
    # Factoring a convolution along its first two dimensions needs the fallback.
    is_mixed = followed.name == "ProdigyPlusScheduleFree" and followed.keywords.get("factored", True)
    assert ours.backends == {backend.name, *["foreach"] * is_mixed}
    for own, other in zip(ours.param_groups, theirs.param_groups, strict=True):
        if "d" in other:
            assert float(own["d"]) == pytest.approx(other["d"], rel=2e-4) and other["d"] > 1.5 * other["d0"]
        if "effective_lr" in other:
            assert float(own["effective_lr"]) == pytest.approx(other["effective_lr"], rel=2e-4)
    if hasattr(ours, "eval"):
        ours.eval(), theirs.eval()
        assert_moved_alike(train(ours, 0), train(theirs, 0), problem())


@pytest.mark.thorough_on_stand_ins
def test_prodigy_plus_follows_the_package_on_stems_and_patch_embeddings(backend):
    """Another dimension stands between the two largest, and the package averages along it."""
    shapes = [(40, 3, 7, 5), (33, 2, 5, 5), (34, 2, 6, 3), (32, 1, 3, 3), (36, 1, 10), (3, 2, 40)]
    theirs = PRODIGY_PLUS.make(problem(dtype=torch.float64, shapes=shapes), PRODIGY_PLUS.theirs)
    ours = PRODIGY_PLUS.make(problem(backend.device, shapes=shapes))
    assert_moved_alike(train(ours, 20), train(theirs, 20), problem(shapes=shapes))


@over(USUAL + MODES)
def test_the_packages_checkpoint_goes_on_here(followed):
    theirs = followed.make(groups_of(params := problem(dtype=torch.float64)), followed.theirs)
    starts = train(theirs, 14)
    ours = followed.make(groups_of([torch.nn.Parameter(each.detach().float()) for each in params]))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    assert_moved_alike(train(ours, 10, 14), train(theirs, 10, 14), starts)


@over(USUAL)
def test_a_checkpoint_of_another_algorithm_is_refused_both_ways(followed):
    theirs, adamw = followed.make(problem(), followed.theirs), torch.optim.AdamW(problem())
    train(theirs, 2), train(adamw, 2)
    with pytest.raises(ValueError, match="checkpoint"):
        followed.make(problem()).load_state_dict(adamw.state_dict())
    with pytest.raises(ValueError, match="checkpoint"):
        ops.AdamW(problem()).load_state_dict(theirs.state_dict())


COMPACT = {"state_dtype": "int8", "master_bits": 24, "min_8bit_size": 200, "max_grad_norm": 30.0, "ema_decay": 0.9}


@over(WITH_NORMUON)
@pytest.mark.parametrize("options", [{}, COMPACT], ids=["default", "compact"])
@pytest.mark.thorough_if(lambda backend: backend.is_stand_in or backend.id == "gpu_foreach")
def test_resuming_and_copying_give_the_same_bits(backend, followed, options):
    def make():
        return followed.make(groups_of(problem(backend.device, torch.bfloat16, [(8, 128), *SHAPES[2:6]])), **options)

    whole, resumed = make(), make()
    train(whole, 7)
    twin, checkpoint = copy.deepcopy(whole), through_a_file(whole.state_dict())
    for own, saved in zip(
        *([p for it in each.param_groups for p in it["params"]] for each in (resumed, whole)), strict=True
    ):
        own.data.copy_(saved)
    resumed.load_state_dict(checkpoint)
    for each in (whole, twin, resumed):
        train(each, 4, 7)
    assert backend.name in whole.backends
    assert_same_bits([everything(twin), everything(resumed)], [everything(whole)] * 2)


@over(WITH_NORMUON)
@pytest.mark.thorough_if(lambda backend, followed: backend.is_stand_in and followed != PRODIGY)
def test_a_skipped_step_leaves_no_trace(backend, followed):
    def run(skips):
        optimizer = followed.make(params := problem(backend.device, shapes=SHAPES[:4]), max_grad_norm=1e9)
        train(optimizer, 3)
        if skips:
            params[2].grad[0] = torch.nan
            optimizer.step()
        train(optimizer, 3, 3)
        return everything(optimizer), float(optimizer.param_groups[0].get("d", 0))

    assert_same_bits(run(skips=True), run(skips=False))


@over([each for each in WITH_NORMUON if each != PRODIGY])
def test_stepping_in_backward_gives_the_same_weights(followed):
    def run(**options):
        optimizer = followed.make(groups_of(params := problem(shapes=SHAPES[:6])), **options)
        for _ in range(15):
            sum((param - 1).square().sum() for param in params).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [exact(param) for param in params], [float(group.get("d", 0)) for group in optimizer.param_groups]

    torch.testing.assert_close(run(step_in_backward=True, bucket_bytes=1000), run(), rtol=1e-6, atol=1e-6)


def test_prodigy_refuses_to_step_in_backward():
    with pytest.raises(ValueError, match="needs a sum over all parameters"):
        ops.Prodigy(problem(), step_in_backward=True)


@over(WITH_NORMUON)
@pytest.mark.thorough_if(lambda followed: followed.id not in ("prodigy", "came", "adan"))
def test_8_bit_state_follows_fp32_beside_dead_and_outlying_elements(followed):
    def run(**options):
        generator = torch.Generator().manual_seed(0)
        target, sizes = torch.randn(2, 64, 128, generator=generator)
        sizes = (sizes * 1.5).exp() * 1e-3
        sizes[:, ::7], sizes[::9, 3] = 0, 1.0
        optimizer = followed.make([param := torch.nn.Parameter(torch.zeros(64, 128))], **options)
        for step in range(1500):
            param.grad = sizes * (param.detach() - target + 2 * torch.randn(64, 128, generator=generator))
            param.grad[:, 5] *= step < 100
            optimizer.step()
        assert optimizer.backends == {"cpu"}
        return param.detach(), float((sizes * (param.detach() - target).square()).sum()), optimizer.param_groups[0]

    (weights, loss, group), (fp32_weights, fp32_loss, fp32_group) = run(state_dtype="int8"), run()
    assert loss < 1.1 * fp32_loss and weights.abs().max() < 1.2 * fp32_weights.abs().max()
    assert float(group.get("d", 1)) == pytest.approx(float(fp32_group.get("d", 1)), rel=0.1)
    assert_same_bits(weights[:, ::7] == 0, fp32_weights[:, ::7] == 0)


@over([PRODIGY, PRODIGY_PLUS])
@pytest.mark.parametrize("options", [{}, {"master_bits": 24, "state_dtype": "int8"}], ids=["default", "compact"])
def test_d_on_bf16_weights_follows_that_on_fp32(followed, options):
    def d_on(dtype, **options):
        train(optimizer := followed.make(problem(dtype=dtype, shapes=[(128, 256)] * 2), d0=1e-6, **options), 150)
        return float(optimizer.param_groups[0]["d"])

    assert 0.5 < d_on(torch.bfloat16, **options) / d_on(torch.float32) < 2


def test_prodigys_8_bit_state_takes_about_8_bytes():
    train(optimizer := ops.Prodigy(params := problem(shapes=[(128, 256)]), state_dtype="int8"), 1)
    assert sum(each.nbytes for each in optimizer.state[params[0]].values()) / params[0].numel() < 8.2


def test_d_can_be_logged_assigned_and_joined():
    optimizer, logged = PRODIGY.make(params := problem(shapes=SHAPES[:3])), []
    assert optimizer.param_groups[0]["d"] == 1e-4
    for step in range(8):
        train(optimizer, 1, step)
        logged.append(optimizer.param_groups[0]["d"])
    assert float(logged[0]) == 1e-4 < logged[-1] and type(optimizer.state_dict()["param_groups"][0]["d"]) is float
    optimizer.add_param_group({"params": problem(shapes=[(5,)]), "lr": 0.0})
    assert optimizer.param_groups[1]["d"] == logged[-1]
    optimizer.param_groups[0].update(d=0.5, d_max=0.5)
    *_, frozen = train(optimizer, 1, 8)
    assert [float(group["d"]) for group in optimizer.param_groups] == [0.5, 0.5]
    assert_same_bits(frozen, exact(problem(shapes=[(5,)])[0]))
    with pytest.raises(ValueError, match="the same d_coef"):
        ops.Prodigy([{"params": params[:1]}, {"params": params[1:], "d_coef": 2.0}])


JOINED = pytest.mark.parametrize(
    ("followed", "keywords"), [(PRODIGY, {}), (PRODIGY_PLUS, {"split_groups": False})], ids=["prodigy", "plus"]
)


@JOINED
def test_scaling_d_in_every_group_scales_it_once(backend, followed, keywords):
    def run(cls, params):
        optimizer = followed.make([{"params": [each]} for each in params], cls, **keywords)
        train(optimizer, 8)
        before = float(optimizer.param_groups[0]["d"])
        for group in optimizer.param_groups:
            group["d"] *= 0.5
        assert [float(group["d"]) for group in optimizer.param_groups] == [before / 2] * 3
        return train(optimizer, 3, 8)

    expected = run(followed.theirs, problem(dtype=torch.float64, shapes=SHAPES[:3]))
    assert_moved_alike(run(followed.ours, problem(backend.device, shapes=SHAPES[:3])), expected, problem()[:3])


def test_a_group_that_has_just_been_added_has_a_d_of_its_own():
    train(optimizer := PRODIGY.make(problem(shapes=SHAPES[:1])), 2)
    optimizer.add_param_group({"params": problem(shapes=[(5,)])})
    first, added = optimizer.param_groups
    added["d"] *= 2
    assert added["d"] == 2 * first["d"]


@JOINED
@pytest.mark.parametrize("edit", [{"d_coef": 0.1}, {"betas": (0.5, 0.9)}], ids=str)
def test_groups_that_come_to_estimate_differently_are_refused_at_the_step(followed, keywords, edit):
    before = train(optimizer := followed.make(groups_of(problem()), **keywords), 2)
    optimizer.param_groups[0].update(edit)
    with pytest.raises(ValueError, match=r"must have the same .* every group"):
        optimizer.step()
    assert_same_bits(train(optimizer, 0), before)
    optimizer.param_groups[1].update(edit)
    assert not torch.equal(train(optimizer, 1, 2)[0], before[0])


@over([PRODIGY, PRODIGY_PLUS])
def test_a_checkpoint_restores_rounding_to_nearest(followed):
    def make(**options):
        return followed.make(problem(dtype=torch.bfloat16, shapes=SHAPES[:3]), **options)

    whole, resumed = make(stochastic_rounding=False), make()
    resumed.load_state_dict(through_a_file(whole.state_dict()))
    assert_same_bits(train(resumed, 5), train(whole, 5))


def test_prodigy_counts_only_parameters_with_a_gradient_and_waits_out_a_rate_of_zero(backend):
    def run(cls, params):
        optimizer = PRODIGY.make(params, cls, use_bias_correction=True, d0=0.01)
        for step in range(10):
            optimizer.param_groups[0]["lr"] = min(1.0, step / 3)
            give_gradients(params, step)
            params[step % 3].grad = None
            optimizer.step()
        return [exact(param) for param in params]

    starts = problem(shapes=SHAPES[:3])
    expected = run(PRODIGY.theirs, problem(dtype=torch.float64, shapes=SHAPES[:3]))
    assert_moved_alike(run(ops.Prodigy, problem(backend.device, shapes=SHAPES[:3])), expected, starts)


@pytest.mark.parametrize(
    "mode", [{"use_speed": True}, {"eps": None}, {"use_schedulefree": False}, {"fused_back_pass": True}]
)
def test_the_other_modes_of_prodigy_plus_are_refused_by_name(mode):
    with pytest.raises(ValueError, match=next(iter(mode))):
        ops.ProdigyPlusScheduleFree(problem(), **mode)


def test_transformers_schedule_reads_the_rate_of_our_adafactor():
    optimization = pytest.importorskip("transformers.optimization")

    def rates(cls):
        optimizer = cls(problem(shapes=SHAPES[:1]), warmup_init=True)
        schedule = optimization.AdafactorSchedule(optimizer)
        train(optimizer, 3)
        return list(map(float, schedule.get_lr()))

    assert rates(ops.TransformersAdafactor) == pytest.approx(rates(USUAL[-1].theirs), rel=1e-5)


@pytest.mark.parametrize("own", [{"d0": 1e-4}, {"d_coef": 0.5}, {"betas": (0.9, 0.9)}, {"prodigy_steps": 5}], ids=str)
def test_joined_groups_of_prodigy_plus_must_estimate_alike(own):
    def groups():
        return [{"params": problem(), "lr": 0.5}, {"params": problem(), **own}]

    ops.ProdigyPlusScheduleFree(groups())
    with pytest.raises(ValueError, match=r"split_groups=False, .* must have the same"):
        ops.ProdigyPlusScheduleFree(groups(), split_groups=False)


def test_stable_adamw_reads_the_keys_of_optimis_groups():
    followed = next(each for each in MODES if each.id == "stable_adamw_decoupled")

    def run(cls, dtype):
        first, second = groups_of(problem(dtype=dtype))
        optimizer = followed.make([first | {"max_lr": 0.5, "beta1": 0.5}, second | {"beta2": 0.8}], cls)
        train(optimizer, 6)
        optimizer.param_groups[0].update(max_lr=0.1, beta1=0.7)
        return train(optimizer, 6, 6)

    assert_moved_alike(run(followed.ours, torch.float32), run(followed.theirs, torch.float64), problem())
    optimizer = ops.StableAdamW([{"params": problem(dtype=torch.bfloat16), "kahan_sum": True}], lr=0.01)
    train(optimizer, 1)
    assert all("master_low" in entry for entry in optimizer.state.values())


def test_transformers_adafactor_needs_a_rate_in_each_group_unless_it_chooses_its_own():
    ops.TransformersAdafactor([{"params": problem(), "lr": None}])
    optimizer = ops.TransformersAdafactor([{"params": problem(), "lr": 0.01}], relative_step=False)
    with pytest.raises(ValueError, match="there is no rate but lr"):
        optimizer.add_param_group({"params": problem()})
    assert len(optimizer.param_groups) == 1


@over([each for each in USUAL if each.id in ("adan", "adopt", "radam_schedule_free")])
def test_our_checkpoint_goes_on_in_the_package_and_comes_back(followed):
    ours = followed.make(groups_of(params := problem()))
    starts = train(ours, 14)
    theirs = followed.make(groups_of([torch.nn.Parameter(each.detach().clone()) for each in params]), followed.theirs)
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    assert_moved_alike(train(ours, 5, 14), train(theirs, 5, 14), starts)
    starts = train(theirs, 20, 19)
    back = followed.make(groups_of([torch.nn.Parameter(each.float()) for each in starts]))
    back.load_state_dict(through_a_file(theirs.state_dict()))
    assert_moved_alike(train(back, 5, 39), train(theirs, 5, 39), starts)


def test_the_names_that_people_try_first():
    assert (ops.Lion, ops.LAMB, ops.LARS) == (ops.FusedLion, ops.FusedLamb, ops.FusedLARS)


@needs_cuda
@over([PRODIGY, PRODIGY_PLUS])
def test_a_step_waits_for_nothing_and_can_be_replayed(followed):
    def make():
        optimizer = followed.make(groups_of(params := problem("cuda", shapes=SHAPES[:5])))
        train(optimizer, 2)
        return optimizer, params

    (eager, _), (replayed, _) = make(), make()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(6):
            eager.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed.step()
    for _ in range(6):
        graph.replay()
    assert_same_bits(everything(replayed), everything(eager))
    assert replayed.param_groups[1]["d"] == eager.param_groups[1]["d"] > followed.keywords["d0"]
