"""Compact state under every dense rule, and on the inputs that have broken other 8-bit optimizers."""

import inspect
import math

import pytest
import torch
from support.cases import ADAMW, CASE, over
from support.checking import assert_same_bits, clone_params, everything, exact, give_grads, make_params, run_steps
from support.compact import BLOCK, COMPACT, EIGHT_BIT, CheckedCompact, encodings, quantization_step
from support.traced import ADABELIEF, CAUTIOUS

from opforge import ops

SHAPES = [(), (0,), (1,), (3, BLOCK), (37, 19), (2, 3, 5, 7), (4100,)]
RULES = [CASE[name] for name in ("amsgrad", "lars", "lamb", "lion", "adagrad", "nesterov")] + [
    ADABELIEF,
    CAUTIOUS,
]


@over(RULES)
def test_every_dense_rule_matches_its_reference(case, backend):
    CheckedCompact(case, backend, make_params(SHAPES, backend, torch.bfloat16), **COMPACT).run()


@pytest.mark.parametrize(
    "dtype, options",
    [
        (torch.float32, COMPACT),
        (torch.float64, EIGHT_BIT),
        (torch.float16, COMPACT),
        (torch.bfloat16, {**EIGHT_BIT, "stochastic_rounding": True}),
        (torch.bfloat16, {"master_bits": 32}),
        (torch.bfloat16, {**COMPACT, "max_grad_norm": 0.5, "maximize": True, "grad_multiplier": 3.0}),
    ],
    ids=["fp32", "fp64", "fp16", "stochastic", "split alone", "clipped"],
)
def test_dtypes_and_options(backend, dtype, options):
    CheckedCompact(ADAMW, backend, make_params(SHAPES, backend, dtype), **options).run()


def test_any_size_and_offset(backend):
    sizes = [1, 7, 127, 128, 129, 255, 2047, 2048, 2049, 16383, 16385]
    flat, grads = torch.randn(2, sum(sizes) + 2 * len(sizes)).to(backend.device, torch.bfloat16)
    params, untouched, start = [], torch.ones(len(flat), dtype=torch.bool), 1
    for size in sizes:
        params.append(flat[start : start + size].detach().requires_grad_())
        params[-1].grad, untouched[start : start + size] = grads[start : start + size], False
        start += size + 2
    before, checked = exact(flat), CheckedCompact(ADAMW, backend, params, **COMPACT)
    aligned = ADAMW.make(clone_params(params), **COMPACT)
    for _ in range(2):
        grads.copy_(torch.randn(len(grads)))
        checked.step()
        for twin, param in zip(aligned.param_groups[0]["params"], params, strict=True):
            twin.grad = param.grad.clone()
        aligned.step()
    assert_same_bits(exact(flat)[untouched], before[untouched])
    assert_same_bits(everything(checked.optimizer), everything(aligned))


@pytest.mark.parametrize(
    "view, is_native",
    [
        (lambda values: values.contiguous(memory_format=torch.channels_last), True),
        (lambda values: values.flatten(1).t(), False),
        (lambda values: values[:, ::2], False),
    ],
    ids=["channels last", "transposed", "with gaps"],
)
def test_any_layout(backend, view, is_native):
    param = view(torch.randn(9, 8, 3, 5).to(backend.device, torch.bfloat16)).detach().requires_grad_()
    checked = CheckedCompact(ADAMW, backend, [param], **COMPACT)
    for _ in range(2):
        give_grads([param])
        checked.step(backends=None if is_native else {"foreach"})
    param.grad = torch.randn(param.shape[::-1]).to(param).permute(*reversed(range(param.dim())))
    checked.step(backends={"foreach"})


def test_a_tensor_larger_than_a_fallback_batch(backend):
    if backend.is_stand_in:
        pytest.skip("too slow there")
    CheckedCompact(ADAMW, backend, make_params([(1031, 4099)], backend, torch.bfloat16), **COMPACT).run(2)


def test_grad_scaler_unscales_and_skips(backend):
    params = make_params(SHAPES, backend)
    checked, scaler = CheckedCompact(ADAMW, backend, params, **COMPACT), torch.amp.GradScaler(backend.device)
    checked.optimizer.defaults["fused"] = True
    for overflows in (False, True, False):
        checked.optimizer.zero_grad()
        scaler.scale(sum((param * torch.randn_like(param)).sum() for param in params)).backward()
        if overflows:
            params[-1].grad[0], before = math.inf, everything(checked.optimizer)
            scaler.step(checked.optimizer)
            assert_same_bits(everything(checked.optimizer), before)
        else:
            checked.step(unscale=1 / scaler.get_scale(), run=lambda: scaler.step(checked.optimizer))
        scaler.update()


def updates(backend, grads, **options):
    """Adam's steps at a rate of 1."""
    param = torch.zeros(grads.shape[1:], device=backend.device, requires_grad=True)
    optimizer, steps = ops.Adam([param], lr=1.0, **options), []
    for grad in grads:
        param.grad = grad.to(backend.device)
        optimizer.step()
        steps.append(exact(param))
        param.detach().zero_()
    backend.assert_ran(optimizer)
    return torch.stack(steps)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("pattern", ["one outlier", "a spike", "rare rows", "constant beside a spike"])
def test_large_neighbours_make_no_update_explode(backend, pattern):
    grads = 1e-4 * torch.randn(120, 16, 16)
    if pattern == "one outlier":
        grads[:, ::8, 0] *= 1e8
    elif pattern == "rare rows":
        grads[:, 1:] *= torch.rand(120, 15, 1) < 0.03
        grads[:, 0] *= 1e4
    else:
        grads = grads if pattern == "a spike" else grads[:1].repeat(120, 1, 1)
        grads[30, ::8, 0] = 1e6
    ours, theirs = updates(backend, grads, **EIGHT_BIT), updates(backend, grads)
    # The most that any gradients can make Adam step by, after t steps.
    t, ratio = torch.arange(1, 121, dtype=torch.float64)[:, None, None], 0.9**2 / 0.999
    bound = 0.1 / (1 - 0.9**t) * ((1 - 0.999**t) / 0.001 * (1 - ratio**t) / (1 - ratio)).sqrt()
    assert (ours.abs() <= torch.maximum(bound * (1 + 1e-5), 2 * theirs.abs())).all()
    assert ours.abs().max() <= bound.max()
    assert (ours[theirs == 0] == 0).all(), "a row that has had no gradient must not move"
    assert relative_error(ours, theirs) < 0.25


def test_gradients_of_any_size_behave_alike(backend):
    sizes = torch.tensor([1e-15, 1e-8, 1.0, 1e8, 1e15])
    grads = torch.randn(60, len(sizes), 2 * BLOCK) * sizes[:, None]
    ours, theirs = (updates(backend, grads, eps=1e-30, **options) for options in (EIGHT_BIT, {}))
    assert all(relative_error(ours[:, at], theirs[:, at]) < 0.04 for at in range(len(sizes)))


@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e25])
def test_one_bad_gradient_spoils_what_it_does_in_fp32_and_no_more(backend, poison):
    grads = torch.randn(6, 2 * BLOCK)
    grads[2, 5] = poison
    ours, theirs = updates(backend, grads, **EIGHT_BIT), updates(backend, grads)
    assert torch.equal(ours.isfinite(), theirs.isfinite())
    assert (ours - theirs).nan_to_num().abs().max() < 0.1


@pytest.mark.parametrize("oddity", [0.0, math.nan, 1e25, 1e6])
def test_a_block_does_not_depend_on_its_neighbours(backend, oddity):
    """The CPU encodes several blocks together, and on a GPU several share a warp."""
    blocks = 67
    start, *grads = torch.randn(4, blocks, BLOCK).to(backend.device, torch.bfloat16)

    def by_block(is_odd):
        param = start.clone().requires_grad_()
        optimizer = ADAMW.make([param], **COMPACT)
        for grad in grads:
            param.grad = grad.clone()
            param.grad[is_odd, 77] = oddity
            optimizer.step()
        backend.assert_ran(optimizer)
        tensors = optimizer.state[param] | {"param": param.detach()}
        return {key: each.cpu().view(blocks, -1) for key, each in tensors.items() if key != "step"}

    is_odd = torch.rand(blocks) < 0.5
    mixed, odd, usual = by_block(is_odd), by_block(is_odd | True), by_block(is_odd & False)
    assert_same_bits(mixed, {key: torch.where(is_odd[:, None], odd[key], usual[key]) for key in mixed})


@pytest.mark.parametrize("spread", [0.05, 2.0])
@pytest.mark.thorough_if(lambda backend: backend.id == "foreach")
def test_moments_decay_by_less_than_a_code_a_step(backend, spread):
    """Rounded to nearest they would not move at all."""
    if backend.is_stand_in:
        pytest.skip("too slow there")
    param = torch.zeros(8 * BLOCK, device=backend.device, requires_grad=True)
    param.grad = (torch.randn(param.shape) * spread).exp().to(backend.device)
    optimizer = ops.Adam([param], betas=(0.999, 0.999), **EIGHT_BIT)
    optimizer.step()
    first = {name: exact(value) for name, value in optimizer.full_state(param).items()}
    param.grad.zero_()
    for _ in range(1000):
        optimizer.step()
    ratios = {name: exact(value) / first[name] / 0.999**1000 for name, value in optimizer.full_state(param).items()}
    assert float(ratios["exp_avg"].mean()) == pytest.approx(1, abs=0.03)
    code = float((quantization_step("squares", first["exp_avg_sq"], {}) / first["exp_avg_sq"]).mean())
    assert float(ratios["exp_avg_sq"].mean()) == pytest.approx(1, abs=min(code, 0.015))


def test_small_steps_add_up_in_a_split_master(backend):
    param = torch.ones(1000, dtype=torch.bfloat16, device=backend.device, requires_grad=True)
    param.grad = torch.ones_like(param)
    steps, lr = (64 if backend.is_stand_in else 320), 2.0**-20  # a sixteenth of the master's last bit
    optimizer = ops.FusedSGD([param], lr=lr, master_bits=24)
    for _ in range(steps):
        optimizer.step()
    moved = (1 - exact(optimizer.full_state(param)["master"])) / lr
    assert float(moved.mean()) == pytest.approx(steps, rel=0.01) and (moved - steps).abs().max() <= 2 * 16


def bytes_a_parameter(optimizer, param):
    return (2 * param.nbytes + sum(each.nbytes for each in optimizer.state[param].values())) / param.numel()


def test_which_tensors_are_compact_and_what_they_cost():
    small, large, embedding = (
        torch.ones(size, dtype=torch.bfloat16, requires_grad=True) for size in (4095, 4096, 8192)
    )
    groups = [{"params": [small, large]}, {"params": [embedding], "state_dtype": None}]
    optimizer = ops.AdamW(groups, state_dtype=torch.int8, master_bits=24)
    run_steps(optimizer, 1)
    assert [round(bytes_a_parameter(optimizer, each), 2) for each in (small, large, embedding)] == [13, 7.06, 13]


@pytest.mark.parametrize("spelling", [torch.int8, "int8", "INT8", "torch.int8", "8bit"])
def test_spellings_of_int8(spelling):
    assert ops.AdamW([torch.ones(1, requires_grad=True)], state_dtype=spelling).defaults["state_dtype"] == "int8"


@pytest.mark.parametrize(
    "cls, options, named",
    [
        (ops.AdamW, {"master_bits": 16}, "24, 32 or None"),
        (ops.AdamW, {"master_bits": 0}, "24, 32 or None"),
        (ops.AdamW, {"master_bits": True}, "integer"),
        (ops.AdamW, {"min_8bit_size": -1}, "negative"),
        (ops.AdamW, {"state_dtype": torch.uint8}, "int8"),
        (ops.SparseAdam, {"state_dtype": "int8"}, "RowWiseSparseAdam"),
        (ops.RowWiseSparseAdam, {"state_dtype": "int8"}, "bfloat16"),
        (ops.AdamW8bit, {"is_paged": True}, "is_paged"),
        (ops.AdamW8bit, {"percentile_clipping": 5}, "max_grad_norm"),
        (ops.AdamW8bit, {"optim_bits": 4}, "8 or 32"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(cls, options, named):
    with pytest.raises((ValueError, TypeError), match=named):
        cls([torch.ones(2, 2, requires_grad=True)], **options)


def test_a_sparse_rule_takes_a_split_master(backend):
    (table,) = make_params([(9, 21)], backend, torch.bfloat16)
    (twin,) = clone_params([table])
    split = ops.SparseAdam([table], master_bits=32, stochastic_rounding=False)
    plain = ops.SparseAdam([twin], master_weights=True, stochastic_rounding=False)
    for ids in ([1, 4, 4], [0, 4, 8]):
        grad = torch.sparse_coo_tensor([ids], torch.randn(3, 21), (9, 21), check_invariants=True)
        table.grad = twin.grad = grad.to(table)
        split.step()
        plain.step()
    backend.assert_ran(split)
    assert_same_bits(split.full_state(table), plain.full_state(twin))


def test_adamw8bit_is_adamw_with_two_options(backend):
    positional = [each.name for each in inspect.signature(ops.AdamW8bit).parameters.values()][:10]
    assert " ".join(positional) == "params lr betas eps weight_decay amsgrad optim_bits args min_8bit_size is_paged"
    params = make_params([(99,), (100,)], backend, torch.bfloat16)
    spelled = ops.AdamW(clone_params(params), 0.1, state_dtype="int8", stochastic_rounding=True, min_8bit_size=100)
    optimizer = ops.AdamW8bit(params, 0.1, min_8bit_size=100)
    for each in (spelled, optimizer):
        run_steps(each, 2)
    assert_same_bits(everything(optimizer), everything(spelled))
    assert [len(encodings(optimizer.state[param])) for param in params] == [0, 2]
