"""The streams and graphs in which buckets run."""

import pytest
import torch
from support.backends import needs_cuda
from support.cases import ADAMW
from support.training import Model, assert_runs_equal, step_eagerly_and_by_graph, twins
from torch.cuda import green_contexts

from opforge.accelerator import streams


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that refuses")
def test_where_torch_refuses_a_green_context_buckets_get_a_plain_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: ("plain", device))
    device = torch.device("cuda", 0)
    assert streams._narrow_stream.__wrapped__(device) == ("plain", device)


@needs_cuda
def test_offloaded_buckets_run_on_a_part_of_the_gpu():
    driver = pytest.importorskip("cuda.bindings.driver")
    ones = torch.ones(8, device="cuda:0")
    try:
        green_contexts.GreenContext.create(num_sms=16, device_id=0)
    except RuntimeError as error:
        pytest.skip(f"torch has no green context here: {error}")
    stream = streams._narrow_stream(ones.device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert float(ones.sum()) == 8
    _, context = driver.cuStreamGetGreenCtx(stream.cuda_stream)
    _, resource = driver.cuGreenCtxGetDevResource(context, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    assert resource.sm.smCount == 16


@needs_cuda
def test_a_graph_goes_on_learning_the_shares_of_running_clipping():
    options = {"step_in_backward": True, "bucket_bytes": 1, "clipping": "running", "max_grad_norm": 0.1}
    eager, graphed = twins(ADAMW, Model().cuda(), {}, **options)
    step_eagerly_and_by_graph(eager, graphed, torch.randn(4, 24).cuda(), steps=4)
    assert_runs_equal(eager, graphed)
    assert graphed.optimizer.state_dict()["param_groups"] == eager.optimizer.state_dict()["param_groups"]
