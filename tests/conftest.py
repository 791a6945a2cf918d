import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support.backends import BACKENDS, CUDA_STAND_IN

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Files and tests that would be slow on the CUDA stand-in, and reach no CUDA code that the others miss.
NOT_ON_THE_CUDA_STAND_IN = {
    "test_bad_input.py",
    "test_checkpoints.py",
    "test_compact_checkpoints.py",
    "test_a_compiled_training_step_equals_eager_and_compiles_once",
    "test_ten_thousand_steps_in_flat_memory",
    "test_tensors_larger_than_a_fallback_batch",
    "test_twenty_thousand_tensors",
}


def pytest_collection_modifyitems(items):
    def is_left_out(item):
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        on_the_stand_in = any(value is CUDA_STAND_IN for value in parameters)
        return on_the_stand_in and {item.path.name, item.originalname} & NOT_ON_THE_CUDA_STAND_IN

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


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.id)
def backend(request):
    with request.param.active():
        yield request.param


@pytest.fixture(params=[backend for backend in BACKENDS if backend.name != "foreach"], ids=lambda backend: backend.id)
def native(request):
    with request.param.active():
        yield request.param


@pytest.fixture(params=["compiled", "python"])
def describer(request, monkeypatch):
    """Each of the two ways in which a step reads its tensors' addresses and layouts."""
    from opforge.ops.runtime import bucket, describe

    if request.param == "python":
        monkeypatch.setattr(bucket, "reader", lambda: describe.describe_in_python)
    else:
        assert bucket.reader() is not describe.describe_in_python
