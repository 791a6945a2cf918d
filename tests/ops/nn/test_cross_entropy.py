"""The head's loss against the whole logits in float64."""

import math
import sys
from unittest import mock

import pytest
import torch
from support.backends import DEVICES, needs_cuda
from support.losses import device, kernel_calls, relative_error  # noqa: F401
from torch.nn import functional

from opforge.ops import linear_cross_entropy
from opforge.ops.nn import kernels, sweep

# ruff: noqa: F811

ERRORS = {torch.float64: 1e-13, torch.float32: 2e-6, torch.bfloat16: 8e-3, torch.float16: 1e-3}
"""For each dtype, the error that an element may have, as a share of the tensor's largest."""


def make(device, rows=37, width=16, classes=101, dtype=torch.float32, bias=True, ignored=0.2):
    tensors = [torch.randn(rows, width), torch.randn(classes, width) / width**0.5, torch.randn(classes)][: 2 + bias]
    target = torch.randint(classes, (rows,)).masked_fill_(torch.rand(rows) < ignored, -100)
    return [each.to(device, dtype).requires_grad_() for each in tensors], target.to(device)


def ours(tensors, target, function=linear_cross_entropy, **options):
    return function(*tensors[:2], target, linear_bias=tensors[2] if tensors[2:] else None, **options)


def reference(tensors, target, softcap=None, logit_scale=1.0, **options):
    logits = functional.linear(*tensors) * logit_scale
    return functional.cross_entropy(softcap * (logits / softcap).tanh() if softcap else logits, target, **options)


def outcome(loss, tensors, upstream=1.0):
    return [loss, *torch.autograd.grad((loss * upstream).sum(), [each for each in tensors if each.requires_grad])]


def expected_of(tensors, target, upstream=1.0, **options):
    precise = [each.detach().double().requires_grad_(each.requires_grad) for each in tensors]
    return outcome(reference(precise, target, **options), precise, upstream)


def assert_matches(actual, expected, dtype):
    for own, right in zip(actual, expected, strict=True):
        scale = float(right.detach().nan_to_num().abs().max()) if right.numel() else 0
        torch.testing.assert_close(own.double(), right, rtol=0, atol=ERRORS[dtype] * scale, equal_nan=True)


def check(tensors, target, upstream=1.0, **options):
    actual = outcome(ours(tensors, target, **options), tensors, upstream)
    assert_matches(actual, expected_of(tensors, target, upstream, **options), tensors[0].dtype)
    assert actual[0].dtype == torch.promote_types(tensors[0].dtype, torch.float32)


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks have 8 rows of fp32, or 16 of 16 bits."""
    for name, value in {"_CHUNK_BYTES": 1, "_LEAST_BYTES_FOR_A_CLASS": 32, "_ROW_TILE": 4}.items():
        monkeypatch.setattr(sweep, name, value)


OPTIONS = [
    {},
    {"reduction": "sum", "label_smoothing": 0.1},
    {"reduction": "none", "softcap": 2.0},
    {"softcap": 3.0, "logit_scale": 0.7, "label_smoothing": 0.3},
    {"logit_scale": -0.5, "label_smoothing": 1.0},
]


@pytest.mark.parametrize("dtype", ERRORS, ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options) or "plain")
def test_each_option(device, small_chunks, dtype, options):
    # cuBLAS may round twice for each chunk. Scaling would add to that in bf16, and has an exact test of its own.
    factor = 0.25 if dtype == torch.bfloat16 else 0.3
    for ignored, bias in [(0.2, True), (0.0, False)]:
        tensors, target = make(device, dtype=dtype, ignored=ignored, bias=bias)
        check(tensors, target, torch.rand(len(target), device=device) if options is OPTIONS[2] else factor, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [1, 2, 7, 8, 31, 33, 1025, 16391, 50257, 151937])
def test_vocabularies_of_any_size(device, dtype, classes, request):
    if (sys.platform, dtype, classes) == ("win32", torch.float32, 16391):
        request.applymarker(pytest.mark.xfail(reason="the input's gradient has 2.03 times torch's error", strict=False))
    tensors, target = make(device, rows=4, width=8, classes=classes, dtype=dtype, ignored=0)
    target[0], target[1] = 0, classes - 1
    actual, expected = outcome(ours(tensors, target), tensors), expected_of(tensors, target)
    of_input, right, torchs = actual.pop(1), expected.pop(1), outcome(reference(tensors, target), tensors)[1]
    assert_matches(actual, expected, dtype)
    # The input's gradient is torch's sum over all classes, whose own error grows with their number.
    assert (of_input - right).abs().max() <= max(ERRORS[dtype] * right.abs().max(), 2 * (torchs - right).abs().max())


@pytest.mark.parametrize("rows", [0, 9])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_with_every_label_ignored_it_is_as_torch_and_takes_no_product(device, rows, reduction):
    with kernel_calls() as calls:
        check(*make(device, rows=rows, ignored=2), reduction=reduction)
    assert not calls.called


def test_ignored_rows_and_frozen_tensors_cost_no_products(device):
    tensors, target = make(device, rows=40, classes=128, bias=False, ignored=0.5)
    kept = int((target != -100).sum())
    for trained, products in [((True, True), 3), ((True, False), 2), ((False, True), 2)]:
        for tensor, is_trained in zip(tensors, trained, strict=True):
            tensor.requires_grad_(is_trained)
        with mock.patch.object(sweep, "_add_product", wraps=sweep._add_product) as spy:
            check(tensors, target)
        sizes = [call.args[1].numel() * call.args[2].shape[1] for call in spy.call_args_list]
        assert sizes == [kept * 16 * 128] * products


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_it_takes_one_product(device, mode):
    tensors, target = make(device, classes=128, bias=False)
    with mode(), mock.patch.object(sweep, "_add_product", wraps=sweep._add_product) as spy:
        loss = ours(tensors, target)
    assert spy.call_count == 1 and not loss.requires_grad
    assert_matches([loss], expected_of(tensors, target)[:1], torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_logits_beyond_the_range_of_fp16(device, dtype):
    hidden, weight = (300 * torch.eye(rows, 8, dtype=dtype, device=device) for rows in (6, 11))
    tensors = [hidden.requires_grad_(), weight.requires_grad_()]
    assert functional.linear(hidden.half(), weight.half()).isinf().any()
    check(tensors, torch.tensor([0, 1, 3, 2, 10, -100], device=device))


def test_scaling_rounds_once(device):
    values, factor = torch.randn(1003, device=device).bfloat16(), torch.tensor(0.3, device=device)
    expected = (values.float() * factor).bfloat16()
    kernels.scale_unless_by_one(values, factor)
    assert torch.equal(values, expected)


def test_a_class_that_the_bias_masks(device):
    tensors, target = make(device)
    tensors[2].data[:40] = -math.inf
    check(tensors, target.clamp(min=40))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_row_that_is_not_finite_spoils_the_loss(device, value):
    tensors, target = make(device, ignored=0)
    tensors[0].data[3, 2] = value
    loss, _, of_weight, _ = outcome(ours(tensors, target), tensors)
    assert loss.isnan() and of_weight.isnan().any()


def test_a_loss_scale_saves_small_fp16_gradients(device):
    """Unscaled, the gradient of a class that no row has is far below the smallest fp16 number."""
    tensors, target = make(device, rows=512, classes=4099, dtype=torch.float16, bias=False, ignored=0)
    tensors[0].data *= 2**-6
    of_weight = outcome(ours(tensors, target % 9), tensors, 2.0**20)[2]
    assert relative_error(of_weight[9:], expected_of(tensors, target % 9, 2.0**20)[2][9:]) < 1e-3
    assert outcome(ours(tensors, target), tensors, 2.0**40)[2].isinf().any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("hidden_is_cast", [False, True])
def test_autocast(device, small_chunks, dtype, hidden_is_cast):
    tensors, target = make(device)
    tensors = [each.detach().to(dtype).float().requires_grad_() for each in tensors]
    with torch.autocast(device, dtype), kernel_calls() as calls:
        loss = ours([tensors[0].to(dtype) if hidden_is_cast else tensors[0], *tensors[1:]], target)
    assert loss.dtype == torch.float32
    assert calls.call_args.args[0].dtype == (torch.float32 if (device, dtype) == ("cpu", torch.float16) else dtype)
    assert_matches(outcome(loss, tensors), expected_of(tensors, target), dtype)


def test_the_error_does_not_grow_with_the_number_of_chunks(device, small_chunks):
    for rows in (128, 1024):
        tensors, target = make(device, rows=rows, dtype=torch.bfloat16, bias=False, ignored=0)
        assert relative_error(outcome(ours(tensors, target), tensors)[2], expected_of(tensors, target)[2]) < 0.005


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_retain_graph(device, reduction):
    tensors, target = make(device)
    loss = ours(tensors, target, reduction=reduction).sum()
    (3 * loss).backward(retain_graph=True)
    (2 * loss).backward()
    expected = expected_of(tensors, target, 5.0, reduction=reduction)[1:]
    assert_matches([each.grad for each in tensors], expected, torch.float32)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_second_derivative_is_refused():
    tensors, target = make("cpu")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ours(tensors, target), tensors, create_graph=True)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda *given: ours(given, target), tuple(tensors), tuple(tensors))


def test_any_leading_dimensions_strides_and_integers(device):
    (hidden, weight), target = make(device, rows=24, bias=False)
    expected = expected_of([hidden, weight], target, reduction="none")
    strided = [each.detach().T.contiguous().T.requires_grad_() for each in (hidden, weight)]
    loss = linear_cross_entropy(strided[0].view(4, 6, 16), strided[1], target.view(4, 6).int(), reduction="none")
    assert loss.shape == (4, 6)
    assert_matches(outcome(loss.flatten(), strided), expected, torch.float32)
    one = linear_cross_entropy(hidden[0], weight, target[0], reduction="none", ignore_index=None)
    assert_matches([one], [expected[0][0]], torch.float32)


def test_an_ignore_index_that_is_a_class(device):
    tensors, target = make(device, classes=3, ignored=0)
    check(tensors, target, ignore_index=1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def test_compiled_whole(device, reduction, compiler):
    torch.compiler.reset()
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, dynamic=True, backend=compiler)
    for rows in (21, 34):
        tensors, target = make(device, rows=rows)
        options = {"reduction": reduction, "softcap": 4.0}
        with kernel_calls() as calls:
            actual = outcome(ours(tensors, target, compiled, **options), tensors, 0.3)
        assert calls.call_count == (1 if reduction == "mean" else 2)
        assert_matches(actual, expected_of(tensors, target, 0.3, **options), torch.float32)


@pytest.mark.parametrize("stray", [-1, 101, 2**32])
def test_a_target_out_of_range(device, stray):
    tensors, target = make(device)
    target[5] = stray
    with pytest.raises(IndexError, match=f"target {stray} is out of range.* 101 classes"):
        ours(tensors, target)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": torch.rand(37, 101)}, TypeError, "class indices"),
        ({"target": torch.zeros(36, dtype=torch.long)}, ValueError, "for each row"),
        ({"target": [0] * 37}, TypeError, "must be a tensor"),
        ({"linear_weight": torch.randn(16, 101)}, ValueError, r"\(classes, width\)"),
        ({"linear_weight": torch.randn(101, 16).bfloat16()}, TypeError, "one dtype"),
        ({"linear_weight": torch.zeros(101, 16, dtype=torch.int8)}, TypeError, "Convert it"),
        ({"linear_weight": torch.randn(101, 16, device="meta")}, ValueError, "Move it"),
        ({"linear_bias": torch.randn(100)}, ValueError, r"\(101,\)"),
        ({"reduction": "Mean"}, ValueError, "'mean', 'sum' or 'none'"),
        ({"label_smoothing": 1.5}, ValueError, "between 0 and 1"),
        ({"softcap": 0}, ValueError, "None for no cap"),
        ({"softcap": "30"}, TypeError, "softcap must be a number"),
        ({"label_smoothing": None}, TypeError, "label_smoothing must be a number"),
        ({"logit_scale": math.nan}, ValueError, "finite"),
        ({"logit_scale": torch.ones((), requires_grad=True)}, TypeError, "multiply input"),
    ],
)
def test_bad_input(changes, error, message):
    (hidden, weight), target = make("cpu", bias=False)
    with pytest.raises(error, match=message):
        linear_cross_entropy(**{"input": hidden, "linear_weight": weight, "target": target} | changes)


@needs_cuda
@pytest.mark.parametrize("has_largest_chunks", [False, True])
def test_more_logits_than_32_bits_can_count(monkeypatch, has_largest_chunks):
    if has_largest_chunks:
        monkeypatch.setattr(sweep, "_CHUNK_BYTES", 2**40)
    tensors, target = make("cuda", rows=16_640, width=64, classes=131_073, dtype=torch.bfloat16, bias=False, ignored=0)
    assert len(target) * len(tensors[1]) > 2**31
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = outcome(ours(tensors, target, reduction="sum"), tensors)
    assert has_largest_chunks or torch.cuda.max_memory_allocated() - before < (4096 * 2 + 64 * 8) * 131_136
    pieces = zip(tensors[0].split(640), target.split(640), strict=True)
    losses, of_rows, of_weight = zip(
        *(expected_of([x, tensors[1]], y, reduction="sum") for x, y in pieces), strict=True
    )
    assert_matches(actual, [sum(losses), torch.cat(of_rows), sum(of_weight)], torch.bfloat16)
    assert kernels.loaded().backend("cuda") == "cuda"


@needs_cuda
def test_in_a_cuda_graph():
    tensors, target = make("cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        outcome(ours(tensors, target), tensors)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = outcome(ours(tensors, target), tensors)
    target.copy_(make("cuda", ignored=0.6)[1])
    graph.replay()
    assert_matches(actual, expected_of(tensors, target), torch.float32)
    target[0] = 101
    graph.replay()
    assert actual[0].isnan() and actual[2].isnan().all()
