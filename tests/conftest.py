import inspect
import os
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings
from support.backends import BACKENDS, CUDA_STAND_IN, Backend

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the combinations that CI has no time for")
    parser.addoption("--wine", action="store_true", help="also run the tests that need Wine")


@pytest.fixture
def thorough(request):
    return request.config.getoption("thorough")


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def backends_of(item):
    return [value for value in parameters_of(item).values() if isinstance(value, Backend)]


def meets(item, condition):
    """Calls the condition with the parameters of the test that it names."""
    return condition(*(parameters_of(item)[name] for name in inspect.signature(condition).parameters))


def pytest_itemcollected(item):
    """Turns the conditional marks into `thorough` where they apply, so that `-m thorough` finds those tests too."""
    on_a_stand_in = any(backend.is_stand_in for backend in backends_of(item))
    if on_a_stand_in and item.get_closest_marker("thorough_on_stand_ins"):
        item.add_marker("thorough")
    if any(meets(item, *mark.args) for mark in item.iter_markers("thorough_if")):
        item.add_marker("thorough")


def is_left_out(item):
    if item.get_closest_marker("not_on_cuda_stand_in") and CUDA_STAND_IN in backends_of(item):
        return True
    return any(item.get_closest_marker(name) and not item.config.getoption(name) for name in ("thorough", "wine"))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """One cache for all workers, so that each kernel is built once. A developer may name a lasting one."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPFORGE_CACHE_DIR", os.environ.get("OPFORGE_TEST_CACHE", str(shared / "opforge-cache")))
        for name in ("OPFORGE_FALLBACK", "OPFORGE_CPU_ISA", "DS_ACCELERATOR"):
            patch.delenv(name, raising=False)
        if "PYTEST_XDIST_WORKER" in os.environ:
            torch.set_num_threads(1)  # idle OpenMP threads spin, and would starve the other workers
        yield


@pytest.fixture
def ctrl_c_interrupts():
    """A shell starts a background job with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps the first device and precision for the whole process, and would refuse a later test's."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.id)
def backend(request):
    with request.param.active():
        yield request.param


@pytest.fixture(params=[backend for backend in BACKENDS if backend.name != "foreach"], ids=lambda backend: backend.id)
def native(request):
    with request.param.active():
        yield request.param


@pytest.fixture
def tabled(native):
    if native.name == "mps":
        pytest.skip("Metal keeps no table, and dispatches each tensor apart")
    return native
