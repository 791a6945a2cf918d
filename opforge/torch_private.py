"""Every private name of torch that opforge uses. tests/test_torch_private.py says which one has moved.

Modules that must import without torch import this one inside their functions.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch, _pytree

from .system import HERE

disable_dynamo = _disable_dynamo
"""Unlike torch.compiler.disable, this decorator does not import the compiler until the function is called."""

copy_each: Callable[[Sequence[Tensor], Sequence[Tensor]], object] = torch._foreach_copy_  # type: ignore[assignment]
add_to_each: Callable[[Sequence[Tensor], Sequence[int]], object] = torch._foreach_add_  # type: ignore[assignment]

increment_versions: Callable[[Sequence[Tensor]], None] = torch._C._increment_version
"""torch.autograd.graph.increment_version calls this function."""

inference_mode: Callable[[bool], contextlib.AbstractContextManager[None]] = torch._C._InferenceMode
"""Unlike torch.inference_mode, this context is left in C, so an interrupt cannot keep the thread in it."""

dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack
has_function_mode: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
"""These three functions are quick. While all answer 0 or False, so does `is_tracing`."""

have_one_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]

profiled_range: Callable[[str, Any], Any] = torch._C._profiler._RecordFunctionFast
"""A context in which the profiler sees an operator with that name and those inputs."""


def is_tracing() -> bool:
    """Whether this thread's operators are recorded or faked, as by make_fx, and not merely watched."""
    keys = torch._C._TorchDispatchModeKey
    modes = (torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))
    return is_jit_tracing() or any(modes) or torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Turns on autograd and version counters, which are off inside an operator's kernel."""
    keys, exclude, is_off = (
        torch._C.DispatchKey,
        torch._C._SetExcludeDispatchKeyGuard,
        torch.is_inference_mode_enabled(),
    )
    with exclude(keys.AutogradFunctionality, is_off), exclude(keys.ADInplaceOrView, False):
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Inside it no mode, subclass, transform or graph of autograd sees an operation, and new tensors are ordinary.

    Selective checkpointing, for one, would otherwise expect the same operations again when it recomputes.
    """
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        inference_mode(False),
        torch.no_grad(),
    ):
        yield


def saved_tensor_hooks() -> Any:
    """The innermost pair of hooks on saved tensors. It is None if there is none, and False if none is allowed."""
    autograd: Any = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled():
        return False
    return autograd._top_saved_tensors_default_hooks(False)


def keeps_graph() -> bool:
    """Whether the backward pass that is running has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_transforming() -> bool:
    """Whether a transform of torch.func or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def leave_uncompiled(function: Any) -> None:
    """Makes torch.compile run the function as it is whenever Python calls it, and yet compile what it calls.

    A caller that is being traced still traces into it.
    """
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def wrap_compiled_call(module: torch.nn.Module, around: Callable[..., Any]) -> bool:
    """If `module.compile()` has been called, this puts `around(module, call, ...)` around the compiled call."""
    if (compiled := module._compiled_call_impl) is not None and getattr(compiled, "func", None) is not around:
        module._compiled_call_impl = functools.partial(around, module, compiled)
    return compiled is not None


REPLICATE = "_replicate_for_data_parallel"
"""DataParallel calls this method of each module for a shallow copy."""


def is_inside_ddp() -> bool:
    """Whether the forward pass of a DistributedDataParallel is running."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def current_cuda_stream(device_index: int) -> int:
    """The stream's handle, in a tenth of the time that torch.cuda.current_stream() takes."""
    stream: int = torch._C._cuda_getCurrentRawStream(device_index)
    return stream


def call_once_cuda_is_initialized(callback: Callable[[], object]) -> None:
    torch.cuda._lazy_call(callback)


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


COMPILERS_WRAPPER = "torch._dynamo.external_utils"
"""The module of the function that torch.compile puts around what it is given."""


def compiled_whole_from() -> list[str] | None:
    """While torch.compile(fullgraph=True) traces: the modules of the functions that it is in, outermost first."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    root: Any = InstructionTranslator.current_tx()
    if not root.one_graph:
        return None
    modules: list[str] = []
    frame = root.output.current_tx
    while frame is not None:
        modules.insert(0, frame.f_globals.get("__name__", ""))
        frame = frame.parent
    return modules


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


@functools.cache
def parallel_for() -> ctypes.c_void_p:
    """torch's stable C function that runs a range on its threads; null if it has none."""
    library = HERE.torch_library(torch._C.__file__)
    return ctypes.cast(getattr(library, "torch_parallel_for", None) or 0, ctypes.c_void_p)


def operator_names() -> set[str]:
    """The name of every registered operator, as "namespace::name"."""
    return set(torch._C._dispatch_get_all_op_names())


def is_namespace_defined(namespace: str) -> bool:
    """Whether a TORCH_LIBRARY block has claimed the namespace."""
    try:
        torch._C._dispatch_library("DEF", namespace, "").reset()
    except RuntimeError:
        return True
    return False


OPTIMIZER_INIT_ONLY = ("_warned_capturable_if_run_uncaptured",)
"""Attributes that torch's Optimizer sets in its constructor, but not in a copy."""


NOTES_ITS_CALLS, WAS_CALLED = "_wrapped_by_lr_sched", "_opt_called"
"""A scheduler wraps a step that lacks the first attribute, to set the second on its optimizer."""


def load_state_dict_hooks(optimizer: Any) -> tuple[list[Any], list[Any]]:
    """The hooks that run before a load and the hooks that run after it, each in order."""
    before, after = optimizer._optimizer_load_state_dict_pre_hooks, optimizer._optimizer_load_state_dict_post_hooks
    return list(before.values()), list(after.values())


def local_shard(dtensor: Any) -> Any:
    """A DTensor's local shard. Unlike to_local(), it is the same object every time, and autograd does not see it."""
    shard = dtensor._local_tensor
    # The result of a redistribution may still be in flight.
    return shard.wait() if type(shard).__name__ == "AsyncCollectiveTensor" else shard


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse tensor that need not be coalesced."""
    return tensor._indices(), tensor._values()


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Whether the tensor is a zero without memory. Autograd makes such gradients, for example behind sgn()."""
    return tensor._is_zerotensor()


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """Whether either generation of FSDP gathers and frees the module's parameters."""
    return getattr(module, "_is_fsdp_managed_module", False)


def reshard_fsdp2_owners(params: Iterable[Tensor]) -> None:
    """Makes the FSDP2 modules that own these parameters drop their gathered weights, and so see changes to the shards.

    A root keeps its gathered weights after a forward pass that no backward pass follows.
    """
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None or not hasattr(fsdp, "FSDPModule"):
        return
    from torch.distributed._composable_state import _module_state_mapping

    changed = set(map(id, params))
    modules: list[Any] = [module for module in _module_state_mapping if isinstance(module, fsdp.FSDPModule)]
    for module in modules:
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        if any(id(each.sharded_param) in changed for group in groups if group for each in group.fsdp_params):
            module.reshard()


def is_view(tensor: Tensor) -> bool:
    """Whether autograd knows the tensor as a view of another. torch.compile can trace this question."""
    return tensor._base is not None


def version_of(tensor: Tensor) -> int:
    """The tensor's version counter, which rises whenever the tensor is changed in place."""
    return tensor._version


def call_plainly(function: Any, arguments: Any, keywords: Any) -> Any:
    """Calls a function of torch without asking subclasses, for a `__torch_function__` that only watches."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*arguments, **keywords or {})


map_instances: Callable[[type, Callable[[Any], Any], Any], Any] = _pytree.tree_map_only
"""Applies a function to the instances of a class, wherever they stand in nested lists, tuples and dictionaries."""

leaves_of: Callable[[Any], list[Any]] = _pytree.tree_leaves
"""Everything that stands in nested lists, tuples and dictionaries."""

FakeTensor, FakeTensorMode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
"""A fake tensor has a device, a dtype and a geometry, but no memory."""

DispatchMode = _python_dispatch.TorchDispatchMode
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
"""With these keys, an operator's `redispatch` runs its kernel for the CPU, whatever its tensors are."""


def writes_to_an_argument(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


CAST_AND_FRESH_VIEW = (torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default)
"""The operators behind `Tensor.to`, and behind a `reshape` that has had to copy."""


def tensor_without_memory(cls: type[Tensor], shaped: Tensor, device: torch.device) -> Any:
    """An instance with the dtype and geometry of `shaped`, whose class must answer every operator itself."""
    geometry = shaped.shape, shaped.stride(), shaped.storage_offset()
    tensor = Tensor._make_wrapper_subclass(cls, *geometry, dtype=shaped.dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def take_geometry(without_memory: Tensor, other: Tensor) -> None:
    """Gives a tensor of `tensor_without_memory` the shape and strides of another."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd():
        torch.ops.aten.as_strided_.default(without_memory, other.shape, other.stride(), other.storage_offset())


def count_foreach_edits(dtensor: Tensor) -> None:
    """Makes `version_of` rise at in-place foreach operations too, which it does not for a DTensor."""
    if type(dtensor) is torch.distributed.tensor.DTensor:
        dtensor.__class__ = _counting_class(type(dtensor))


@functools.cache
def _counting_class(base: type) -> Any:
    def call(_: type, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")).startswith("_foreach_") and name.endswith("_"):
            torch.autograd.graph.increment_version(arguments[0])
        return call_plainly(function, arguments, keywords)

    return type(base.__name__, (base,), {"__slots__": (), "__torch_function__": classmethod(call)})


def current_backward() -> int:
    """A number for the backward pass that is running, or -1. One that runs inside another has its own."""
    return torch._C._current_graph_task_id()


def current_node() -> str | None:
    """The name of the node of backward that this thread is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else str(node.name())


def is_accumulating_a_gradient() -> bool:
    """Whether the gradient hook that is running was called by autograd itself."""
    return _is_backward_compiled() or "AccumulateGrad" in (current_node() or "")


def _is_backward_compiled() -> bool:
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "in_compiled_autograd_region", False)


def call_after_backward(callback: Callable[[], None]) -> bool:
    """Calls `callback` when this backward pass ends, unless the pass raises.

    Returns False for a compiled pass, which calls no callback.
    """
    if _is_backward_compiled():
        return False
    torch.autograd.Variable._execution_engine.queue_callback(callback)
    return True


def gradient_hooks(tensor: Tensor) -> Container[int]:
    """The ids of the handles that `register_post_accumulate_grad_hook` has returned, and that are still in force."""
    return tensor._post_accumulate_grad_hooks or ()


def reconnect_gradient_hooks(tensor: Tensor) -> None:
    """Tells autograd of the tensor's hooks again. After `swap_tensors` only the Python object still lists them."""
    tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def contents_id(tensor: Tensor) -> int:
    """A number that stands for what the Python object wraps, and so changes at `swap_tensors`. It is only compared."""
    return tensor._cdata


def alias_count(storage: torch.UntypedStorage) -> int:
    """The number of tensors that use the storage, less one. The storage's own Python object is not counted."""
    return torch._C._storage_Use_Count(storage._cdata) - 2


def is_saved_for_backward(param: Tensor) -> bool:
    """During backward, whether anything holds the parameter or a view of it, beside Python and its own leaf node."""
    return bool(param._use_count() > 2)  # type: ignore[attr-defined]


def was_compiled_with(param: Tensor) -> bool:
    """Whether torch.compile has traced a graph that takes the parameter."""
    return hasattr(param, "_dynamo_static_input_type")


without_torch_function: Any = torch._C.DisableTorchFunction
"""A context in which neither a mode nor a subclass can answer in place of torch. It is entered and left in C."""


def guard_of(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether as many other tensors have these types, dispatch keys, dtypes, devices and geometry.

    The test holds no tensor, and looks at no address, offset or storage. It also fails if `requires_grad` or the
    thread's own dispatch keys differ, or if it is given one tensor twice.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check
