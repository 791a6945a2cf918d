"""What only the stand-in can show of the CUDA driver without a GPU. The shared tests run on it too."""

import threading
from unittest import mock

import pytest
import torch
from released.frozen_runs import digests_of
from support.backends import CUDA_STAND_IN, needs_cuda_stand_in
from support.cases import ADAMW, CASE
from support.checking import Checked, assert_same_bits, give_grads, make_params
from support.compact import EIGHT_BIT
from support.cuda_stand_in import compiler
from support.cuda_stand_in.memory import bounds_checked

pytestmark = needs_cuda_stand_in


@pytest.mark.parametrize(
    "run", ["amsgrad-each_option", "lamb-each_option", "row_wise-each_option", "caffe2-rowwise_sparse_adam"]
)
def test_kernels_stay_inside_live_tensors(run):
    with CUDA_STAND_IN.active():
        unwatched = digests_of(run, "cpu", "cuda")
        with bounds_checked():
            assert digests_of(run, "cpu", "cuda") == unwatched


@pytest.mark.parametrize("tensors", [30, 50, 900])
def test_a_table_travels_in_one_small_parcel_one_large_one_or_several(tensors):
    with CUDA_STAND_IN.active():
        Checked(CASE["lars"], CUDA_STAND_IN, make_params([(7,)] * tensors, CUDA_STAND_IN)).run(2)


def test_a_new_thread_is_given_a_context():
    with CUDA_STAND_IN.active():
        checked = Checked(ADAMW, CUDA_STAND_IN, make_params([(70,)], CUDA_STAND_IN)).run(1)
        give_grads(checked.params)
        thread = threading.Thread(target=checked.optimizer.step)
        checked.step(run=lambda: (thread.start(), thread.join()))


@pytest.mark.parametrize("has_threads", [True, False])
def test_the_programs_for_matrices_and_vectors_compile_side_by_side_or_else_in_turn(has_threads, monkeypatch, tmp_path):
    both_compile, compile_alone = threading.Barrier(2 if has_threads else 1, timeout=120), compiler.compile_cuda
    monkeypatch.setattr(compiler, "compile_cuda", lambda *given: (both_compile.wait(), compile_alone(*given)))
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("MAX_JOBS", "2")
    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError("can't create new thread")))
    with CUDA_STAND_IN.active():
        Checked(CASE["adafactor"], CUDA_STAND_IN, make_params([(9, 12), (7,)], CUDA_STAND_IN)).run(2)


def test_a_gpu_without_a_bfloat16_conversion_gets_the_same_bits():
    results = []
    for capability in (75, 90):
        with CUDA_STAND_IN.active(capability=capability):
            torch.manual_seed(0)
            params = make_params([(5000,)], CUDA_STAND_IN, torch.bfloat16)
            results.append(Checked(CASE["lion"], CUDA_STAND_IN, params).run().params)
    assert_same_bits(*results)


@pytest.mark.parametrize(("l2_mib", "chunks_ahead"), [(3, 16), (50, 256), (96, 256)])
def test_the_prefetch_distance_follows_the_l2_cache(l2_mib, chunks_ahead):
    """The stand-in drops prefetches, so here the kernel writes its distance over the gradient instead."""
    prefetch = "ahead = start + u32(job.chunks_ahead) * OPFORGE_CHUNK;"
    report = f"{prefetch} __syncthreads(); *(float*)grad = float((ahead - start) / OPFORGE_CHUNK);"
    with CUDA_STAND_IN.active(l2_bytes=l2_mib << 20, mutation=(prefetch, report)):
        (param,) = make_params([(128,)], CUDA_STAND_IN)
        give_grads([param])
        optimizer = CASE["lion"].make([param], **EIGHT_BIT)
        optimizer.step()
    CUDA_STAND_IN.assert_ran(optimizer)
    assert param.grad[0] == chunks_ahead
