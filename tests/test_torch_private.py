"""Each private name of torch that opforge relies on, tried alone, so that a failure says which one has moved."""

import re
from pathlib import Path

import pytest
import torch
from support.backends import needs_cuda
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import opforge
from opforge import torch_private


def test_foreach_operations():
    targets = [torch.zeros(2, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)]
    torch_private.copy_each(targets, [torch.ones_like(each) for each in targets])
    torch_private.add_to_each(targets, [1, 2])
    assert [each.tolist() for each in targets] == [[2, 2], [3]]


def test_inference_mode():
    with torch_private.inference_mode(True):
        assert torch.is_inference_mode_enabled()
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def test_the_guard_of_tensors():
    guard = torch_private.guard_of([torch.zeros(2, 2)])
    other = torch.ones(2, 2)
    assert guard(other)
    unlike = other.T, other[:1], other.int(), other.to("meta"), other._neg_view(), other.to_sparse(), None
    assert not any(map(guard, unlike))


def test_the_identity_of_a_tensors_contents():
    first, second = torch.zeros(2), torch.zeros(2)
    before = list(map(torch_private.contents_id, (first, second)))
    torch.utils.swap_tensors(first, second)
    assert list(map(torch_private.contents_id, (second, first))) == before and before[0] != before[1]


def test_turning_torch_function_off():
    with torch.device("meta"), torch_private.without_torch_function():
        assert torch.zeros(1).is_cpu


def test_disabling_dynamo():
    assert torch_private.disable_dynamo(lambda: 3)() == 3


def test_the_dispatchers_tables():
    assert "aten::add.Tensor" in torch_private.operator_names()
    assert torch_private.is_namespace_defined("aten") and not torch_private.is_namespace_defined("nobodys")


def test_sparse_and_symbolic_gradients():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    assert [part.tolist() for part in torch_private.sparse_parts(sparse)] == [[[1, 1]], [2, 3]]
    leaf = torch.ones(2, requires_grad=True)
    leaf.sgn().sum().backward()
    assert torch_private.is_symbolic_zero(leaf.grad) and not torch_private.is_symbolic_zero(leaf)


def test_the_optimizers_own_fields():
    optimizer = torch.optim.SGD([torch.ones(1)])
    optimizer.register_load_state_dict_pre_hook(print)
    optimizer.register_load_state_dict_post_hook(len)
    assert torch_private.load_state_dict_hooks(optimizer) == ([print], [len])
    assert all(hasattr(optimizer, name) for name in torch_private.OPTIMIZER_INIT_ONLY)


def test_what_a_hook_asks_of_autograd():
    leaf, seen = torch.ones(2, requires_grad=True), []
    leaf.register_hook(lambda grad: grad * torch_private.call_after_backward(lambda: seen.append("end")))
    leaf.register_post_accumulate_grad_hook(lambda _: seen.append(torch_private.current_backward() >= 0))
    leaf.register_post_accumulate_grad_hook(lambda _: seen.append("AccumulateGrad" in torch_private.current_node()))
    leaf.sum().backward()
    assert seen == [True, True, "end"] and torch_private.current_backward() == -1
    assert torch_private.version_of(leaf.grad) < torch_private.version_of(leaf.grad.mul_(2))


def test_the_hooks_of_a_swapped_tensor():
    leaf, seen = torch.ones(2, requires_grad=True), []
    assert not torch_private.gradient_hooks(leaf)
    handle = leaf.register_post_accumulate_grad_hook(lambda _: seen.append(torch_private.is_accumulating_a_gradient()))
    torch.utils.swap_tensors(leaf, torch.ones(2, requires_grad=True))
    torch_private.reconnect_gradient_hooks(leaf)
    leaf.sum().backward()
    assert seen == [True] and handle.id in torch_private.gradient_hooks(leaf)
    assert not torch_private.is_accumulating_a_gradient()


def test_who_holds_a_weight():
    weight = torch.nn.Parameter(torch.ones(2))
    assert torch_private.alias_count(weight.untyped_storage()) == 0
    kept = [weight.data, weight + 1]
    assert torch_private.alias_count(weight.untyped_storage()) == 1 and not torch_private.is_saved_for_backward(weight)
    kept.append(weight.sin())
    assert torch_private.is_saved_for_backward(weight) and not torch_private.was_compiled_with(weight)
    torch.compile(lambda: weight + 1, backend="eager")()
    assert torch_private.was_compiled_with(weight)


def test_what_a_kernels_call_asks():
    torch_private.increment_versions([tensor := torch.ones(2)])
    assert torch_private.version_of(tensor) == 1
    assert not torch_private.dispatch_mode_count() and not torch_private.is_profiling()
    with FlopCounterMode(display=False):
        assert torch_private.dispatch_mode_count() == 1 and not torch_private.is_tracing()
    with FakeTensorMode(), torch.device("cpu"):
        assert torch_private.is_tracing() and torch_private.has_function_mode() and not torch_private.is_jit_tracing()
    assert torch_private.have_one_storage(tensor, tensor[1:]) and not torch_private.have_one_storage(
        tensor, +1 * tensor
    )
    with torch.profiler.profile() as profile, torch_private.profiled_range("ours", (tensor,)):
        assert torch_private.is_profiling()
    assert "ours" in [event.name for event in profile.events()]
    assert torch_private.parallel_for()


def test_what_a_scheduler_leaves_on_an_optimizer():
    torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.SGD([torch.ones(1)]), 1)
    optimizer.step()
    assert getattr(optimizer.step, torch_private.NOTES_ITS_CALLS) and getattr(optimizer, torch_private.WAS_CALLED)


def test_what_a_step_asks_while_it_is_traced():
    seen = []
    ask = torch.compiler.assume_constant_result(lambda: seen.append(torch_private.compiled_whole_from()))
    for fullgraph in (False, True):
        torch._dynamo.reset()
        torch.compile(lambda x: (ask(), x + 1)[1], fullgraph=fullgraph, backend="eager")(torch.ones(1))
    assert seen == [None, [__name__]]
    with pytest.raises(Exception, match="our reason"):
        torch.compile(lambda: torch_private.break_graph("our reason"), fullgraph=True, backend="eager")()


def test_the_names_of_devices_that_may_be_absent():
    assert callable(torch.cuda._lazy_call) and callable(torch.mps._get_default_mps_generator)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_the_marks_of_sharded_tensors():
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened
    from torch.distributed.tensor import DTensor

    _set_fsdp_flattened(tensor := torch.ones(1))
    assert torch_private.is_flattened_by_fsdp1(tensor) and hasattr(DTensor, "_local_tensor")


@needs_cuda
def test_the_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_private.current_cuda_stream(stream.device_index) == stream.cuda_stream


def test_unobserved_work():
    with FlopCounterMode(display=False) as counter, torch.inference_mode(), torch_private.unobserved():
        product = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0 and not (product.requires_grad or product.is_inference())


def test_who_packs_saved_tensors():
    assert torch_private.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, float):
        assert torch_private.saved_tensor_hooks() == (abs, float)
    with torch.autograd.graph.disable_saved_tensors_hooks("refused"):
        assert torch_private.saved_tensor_hooks() is False


def test_running_around_what_is_compiled():
    seen = []

    def around(module, call, *arguments):
        seen.append(torch.compiler.is_dynamo_compiling())
        return call(*arguments)

    module = torch.nn.Tanh()
    assert not torch_private.wrap_compiled_call(module, around)
    module.compile(backend="eager")
    assert all(torch_private.wrap_compiled_call(module, around) for _ in range(2))
    module(torch.ones(1))
    torch_private.leave_uncompiled(around)
    torch.compile(around, backend="eager")(None, torch.sin, torch.ones(1))
    assert seen == [False, False]


def test_a_tensor_without_memory():
    class Shaped(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise AssertionError("no operator should have run")

    tensor = torch_private.tensor_without_memory(Shaped, torch.empty(2, 3, device="meta"), torch.device("cpu"))
    torch_private.take_geometry(tensor, torch.empty(2, 3).T)
    assert (tensor.shape, tensor.stride(), tensor.is_cpu) == ((3, 2), (1, 3), True)
    assert torch_private.map_instances(Shaped, len, {"a": [tensor, "b"]}) == {"a": [3, "b"]}


def test_fake_tensors_and_dispatch_modes():
    seen = []

    class Watching(torch_private.DispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            seen.append(torch_private.writes_to_an_argument(operator))
            return operator.redispatch(torch_private.CPU_KERNELS, *arguments)

    ones = torch.ones(2)
    with Watching():
        total = ones.add(ones).neg_()
    assert seen == [False, True] and total.tolist() == [-2, -2]
    with torch_private.FakeTensorMode():
        assert type(torch.empty(2**50)) is torch_private.FakeTensor
    assert torch_private.leaves_of({"a": [1, (2,)]}) == [1, 2]


def test_no_other_module_uses_a_private_name():
    private = re.compile(
        r"torch(\.\w+)*\._(?!_)|from torch\S* import _|\._(cdata|local_tensor|values\(|indices\(|is_\w+tensor)"
    )
    root = Path(opforge.__file__).parent
    files = [
        path for folder in (root, *root.iterdir()) for path in folder.rglob("*.py") if path.stem != "torch_private"
    ]
    assert len(files) > 100 and [path.name for path in files if private.search(path.read_text())] == []


def test_views():
    tensor = torch.zeros(2, 2)
    assert torch_private.is_view(tensor[1]) and not torch_private.is_view(tensor)
