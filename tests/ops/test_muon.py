"""Muon against the singular value decomposition in float64, and against torch's own error."""

import pytest
import torch
from support import reference
from support.cases import CASE
from support.checking import Checked, assert_same_bits, clone_params, exact, give_grads, make_params
from torch import nn

from opforge import ops
from opforge.ops.engine import matrices, newton_schulz
from opforge.ops.engine.newton_schulz import NewtonSchulz
from opforge.ops.engine.plan import Planner
from opforge.ops.state import parameter as state

MUON = CASE["muon"]
USUAL = ((3.4445, -4.775, 2.0315),) * 5
STEEP = ((8.2, -23.1, 16.9), (4.1, -2.9, 0.53), (3.9, -2.86, 0.53), (3.3, -2.4, 0.48), (2.3, -1.6, 0.41))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def with_spectrum(kind, rows, columns):
    side = min(rows, columns)
    left, right = (torch.linalg.qr(torch.randn(size, side, dtype=torch.float64))[0] for size in (rows, columns))
    ranks = torch.arange(1, side + 1, dtype=torch.float64)
    values = {"flat": 1 + 0 * ranks, "power": 1 / ranks, "steep": 0.7**ranks, "rank 2": 1.0 * (ranks < 3)}[kind]
    return (left * values @ right.T).float()


def error(actual, expected):
    return float((exact(actual) - expected).norm() / expected.norm())


def step_of(cls, grad, **options):
    """The orthogonalized gradient, as one step from zero shows it."""
    param = nn.Parameter(torch.zeros_like(grad))
    param.grad = grad
    cls([param], lr=1.0, weight_decay=0.0, momentum=0.0, **options).step()
    return -param.detach() / max(1, grad.shape[-2] / grad.shape[-1]) ** 0.5


@pytest.mark.parametrize("kind", ["flat", "power", "steep", "rank 2"])
@pytest.mark.parametrize("shape", [(48, 48), (32, 160), (160, 32), *[(1024, 4096)] * (DEVICE == "cuda")], ids=str)
def test_it_is_closer_to_float64_than_torchs_even_in_fp16(kind, shape):
    grad = with_spectrum(kind, *shape).to(DEVICE)
    expected = reference.orthogonalized(exact(grad))
    theirs = error(step_of(torch.optim.Muon, grad), expected)
    assert error(step_of(ops.Muon, grad), expected) < theirs
    # A CPU works in fp32, so the products that a GPU makes are tried here directly.
    for work, written in (
        (NewtonSchulz(USUAL, None), (grad / grad.norm()).half()),
        (NewtonSchulz(USUAL, 1e-7), grad.bfloat16()),
    ):
        x = written[None].view(torch.float16)
        work.run(x, written.dtype, x.new_empty(work.room(*x.shape)))
        assert error(x[0], expected) < theirs * (1 if work.eps is None else 1.05)


@pytest.mark.parametrize("shape", [(24, 24), (16, 70), (150, 150), (400, 150)], ids=str)
@pytest.mark.parametrize(
    ("options", "triples"),
    [
        ({"ns_coefficients": STEEP}, STEEP),
        ({"ns_coefficients": [list(each) for each in STEEP], "ns_steps": 7}, STEEP + STEEP[-1:] * 2),
        ({"ns_coefficients": torch.tensor([1.5, -0.5, 0]), "ns_steps": 12}, [(1.5, -0.5, 0)] * 12),
        *(({"ns_steps": steps}, USUAL[:steps]) for steps in range(5)),
    ],
)
def test_coefficients_for_each_iteration(shape, options, triples, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_LEAST_SPLIT_SIDE", 150)
    grad = with_spectrum("power", *shape).to(DEVICE)
    limit = 1e-4 if DEVICE == "cpu" else 0.03
    assert error(step_of(ops.Muon, grad, **options), reference.orthogonalized(exact(grad), triples)) < limit


@pytest.mark.parametrize("shape", [(12, 20), (3, 12, 20)], ids=str)
@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e-9, 6e4, 1e30])
def test_any_scale_of_gradient(backend, shape, scale):
    (param,) = make_params([shape], backend)
    checked = Checked(MUON, backend, [param])
    param.grad = torch.randn_like(param) * scale
    checked.step()


def test_each_expert_has_its_own_norm_and_an_idle_one_only_decays(backend):
    (param,) = make_params([(4, 6, 20)], backend)
    checked = Checked(MUON, backend, [param])
    for _ in range(2):
        param.grad = torch.randn_like(param) * torch.tensor([1e3, 1e-5, 0, 1], device=param.device)[:, None, None]
        checked.step()


@pytest.mark.parametrize("flatten", [True, False])
def test_a_group_says_whether_to_flatten(backend, flatten):
    params = make_params([(4, 6, 5), (3, 2, 4, 9)], backend)
    checked = Checked(MUON, backend, params, [{"params": params, "flatten": flatten}])
    checked.options["flatten"] = flatten
    checked.run(2)


def test_channels_last_stays_native_and_other_layouts_are_right(backend):
    convolution = nn.Parameter(torch.randn(6, 5, 3, 3).to(backend.device, memory_format=torch.channels_last))
    Checked(MUON, backend, [convolution]).run(2)
    params = [nn.Parameter(torch.randn(shape).to(backend.device).mT) for shape in ((5, 9), (2, 5, 9))]
    checked = Checked(MUON, backend, params)
    give_grads(params)
    checked.step({"foreach"})


def test_batches_are_bounded_and_gradients_may_come_and_go(backend, monkeypatch):
    for module in (state, matrices):
        monkeypatch.setattr(module, "batch_elements", lambda device: 100)
    counts, run = [], NewtonSchulz.run
    monkeypatch.setattr(NewtonSchulz, "run", lambda self, x, *rest: counts.append(len(x)) or run(self, x, *rest))
    params = make_params([(4, 8)] * 7 + [(5, 4, 8), (20, 30)], backend)
    checked = Checked(MUON, backend, params, [{"params": params[:2], "lr": 0.03}, {"params": params[2:]}]).run(1)
    assert counts == [3, 3, 1, 3, 2, 1]
    monkeypatch.setattr(Planner, "_revise", None)
    for step in range(3):
        give_grads(params)
        for param in params[step::2]:
            param.grad = None
        checked.step()


def test_bf16_momentum_is_not_changed_by_the_normalizing(backend):
    Checked(CASE["muon_plain"], backend, make_params([(8, 12)], backend, torch.bfloat16)).run(3)


def test_the_adamw_groups_are_adamw(backend):
    ours = make_params([(4, 4), (5,), (3, 7)], backend)
    theirs = clone_params(ours[1:])
    groups = [{"params": ours[:1]}, {"params": ours[1:], "use_muon": False, "betas": (0.8, 0.9)}]
    optimizer, adamw = ops.Muon(groups, lr=0.1), ops.AdamW(theirs, lr=0.1, betas=(0.8, 0.9), weight_decay=0.1)
    for _ in range(2):
        give_grads(ours)
        for own, other in zip(ours[1:], theirs, strict=True):
            other.grad = own.grad
        optimizer.step()
        adamw.step()
    backend.assert_ran(optimizer)
    assert_same_bits(ours[1:], theirs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_steps": 100}, "ns_steps"),
        ({"ns_steps": 2.5}, "whole number"),
        ({"ns_coefficients": (1, 2)}, "3 finite numbers"),
        ({"ns_coefficients": "abc"}, "3 finite numbers"),
        ({"ns_coefficients": [(1, 2, float("nan"))]}, "3 finite numbers"),
        ({"ns_coefficients": [(1, 2, 3)] * 6}, "6 triples, but ns_steps is 5"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ops.Muon([nn.Parameter(torch.ones(2, 2))], **options)


def test_a_vector_that_is_thawed_later_gets_adamw():
    matrix, vector = nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2), requires_grad=False)
    optimizer, twin = ops.Muon([matrix, vector]), nn.Parameter(torch.ones(2))
    give_grads([matrix, vector.requires_grad_()])
    twin.grad = vector.grad
    optimizer.step()
    torch.optim.AdamW([twin], weight_decay=0.1).step()
    torch.testing.assert_close(vector, twin)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token, self.pos_embed = nn.Parameter(torch.ones(1, 1, 4)), nn.Parameter(torch.ones(5, 4))
        self.tokens, self.frozen = nn.Embedding(9, 4), nn.Linear(4, 4).requires_grad_(False)
        self.audio, self.image, self.norm = nn.Conv1d(4, 4, 3), nn.Conv2d(4, 4, 3), nn.LayerNorm(4)
        self.experts, self.experts_bias = nn.Parameter(torch.ones(2, 4, 8)), nn.Parameter(torch.ones(2, 8))
        self.attention, self.head = nn.MultiheadAttention(4, 2), nn.Linear(4, 9)


def names_by_group(model, **options):
    names = {param: name for name, param in model.named_parameters()}
    groups = ops.muon_groups(model, **options)
    assert sum(len(group["params"]) for group in groups) == sum(param.requires_grad for param in names)
    return [(sorted(names[param] for param in group.pop("params")), group) for group in groups]


def test_muon_groups():
    hidden = ["attention.in_proj_weight", "attention.out_proj.weight", "experts", "image.weight"]
    first, second, third = names_by_group(model := Mixed(), lr=0.5)
    assert [first, second] == [(hidden, {"use_muon": True}), (["audio.weight"], {"use_muon": True, "flatten": True})]
    assert third[1] == {"use_muon": False, "lr": 0.5}
    assert names_by_group(model, head=model.image)[0][0] == [*hidden[:3], "head.weight"]
    model.get_output_embeddings = lambda: model.image
    assert names_by_group(nn.Sequential(model))[0][0][-1] == "0.head.weight"
    with pytest.raises(TypeError, match="the model itself"):
        ops.muon_groups(model.parameters())


def test_muon_groups_finds_a_parametrized_head_and_leaves_gains_to_adamw():
    head = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(6, 7))
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 6), head, torch.nn.LayerNorm((3, 7)))
    hidden, _ = ops.muon_groups(model)
    assert [*map(id, hidden["params"])] == [id(model[0].weight), id(model[1].weight)]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("adjust_lr_fn", "wide", "tall"), [(None, 1, 2), ("spectral_unclamped", 0.5, 2), ("match_rms_adamw", 0.8, 0.8)]
)
def test_the_scale_is_that_of_the_matrix_that_a_weight_stands_for(backend, adjust_lr_fn, wide, tall, transposed):
    params = make_params([(4, 16), (16, 4), (3, 4, 16)], backend)
    give_grads(params)
    before = [exact(param).clone() for param in params]
    options = {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.0, "ns_steps": 0, "adjust_lr_fn": adjust_lr_fn}
    optimizer = ops.Muon([{"params": params, "transposed": transposed}], **options)
    optimizer.step()
    backend.assert_ran(optimizer)
    for param, old, scale in zip(params, before, (tall, wide, tall) if transposed else (wide, tall, wide), strict=True):
        step = scale * exact(param.grad) / exact(param.grad).norm(dim=(-2, -1), keepdim=True)
        # A GPU holds the normalized matrices of a stack in bf16.
        torch.testing.assert_close(old - exact(param), step, rtol=1e-5 if DEVICE == "cpu" else 0.01, atol=1e-5)


class Conv1D(nn.Module):
    """GPT-2's layer, which computes x @ weight."""

    def __init__(self, outputs, inputs):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(inputs, outputs))


def with_members(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def model_of_many_kinds():
    def table(*shape):
        return nn.Parameter(torch.ones(shape))

    adapter = {name: nn.ParameterDict({"default": table(2, 4)}) for name in ("lora_embedding_A", "lora_embedding_B")}
    return with_members(
        tokens=with_members(base_layer=nn.Embedding(4, 4).requires_grad_(False), **adapter),
        c_fc=Conv1D(16, 4),
        mlp=with_members(gate=nn.Linear(4, 8, bias=False)),
        moe=with_members(gate=nn.Linear(4, 2, bias=False), experts=with_members(up=table(2, 8, 4))),
        oss=with_members(
            router=with_members(weight=table(2, 4)), experts=with_members(up=table(2, 4, 8), is_transposed=True)
        ),
        mixer=with_members(A_log=table(8, 4)),
        upsample=nn.ConvTranspose1d(4, 4, 3, bias=False),
        head=nn.Linear(4, 9, bias=False),
    )


def test_muon_groups_knows_what_is_no_hidden_matrix_and_what_is_transposed():
    adapters = ["tokens.lora_embedding_A.default", "tokens.lora_embedding_B.default"]
    assert names_by_group(model_of_many_kinds()) == [
        (["mlp.gate.weight", "moe.experts.up"], {"use_muon": True}),
        (["c_fc.weight", "oss.experts.up"], {"use_muon": True, "transposed": True}),
        (["upsample.weight"], {"use_muon": True, "flatten": True, "transposed": True}),
        (["head.weight", "mixer.A_log", "moe.gate.weight", "oss.router.weight", *adapters], {"use_muon": False}),
    ]


def test_hidden_gives_the_groups_of_a_checkpoint_that_had_more_matrices_in_muon():
    model = model_of_many_kinds()
    matrices = [param for param in model.parameters() if param.requires_grad][:-2]
    groups = [{"params": matrices}, {"params": [model.upsample.weight], "flatten": True}]
    saver = ops.Muon([*groups, {"params": [model.head.weight], "use_muon": False}])
    give_grads([*matrices, model.upsample.weight, model.head.weight])
    saver.step()
    with pytest.raises(ValueError, match="the groups that it was saved with"):
        ops.Muon(ops.muon_groups(model)).load_state_dict(saver.state_dict())
    loader = ops.Muon(ops.muon_groups(model, hidden=[*matrices, model.upsample.weight]))
    assert not any("transposed" in group for group in loader.param_groups)  # a distributed checkpoint would lack it
    loader.load_state_dict(saver.state_dict())
    for param in (*matrices, model.upsample.weight):
        assert torch.equal(loader.state[param]["momentum_buffer"], saver.state[param]["momentum_buffer"])
    with pytest.raises(ValueError, match="parameters of the model"):
        ops.muon_groups(model, hidden=[model.head])


def test_a_checkpoint_that_says_nothing_of_transposing_leaves_it_on():
    model = nn.Sequential(Conv1D(16, 4), nn.Linear(16, 2, bias=False))
    saver = ops.Muon([{"params": [model[0].weight]}, {"params": [model[1].weight], "use_muon": False}])
    loader = ops.Muon(ops.muon_groups(model))
    loader.load_state_dict(saver.state_dict())
    assert loader.param_groups[0]["transposed"] is True
