"""Finds the native kernel for a device, program and variant, or decides on the fallback."""

import contextlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from ...accelerator import get_accelerator
from ...op_builder import BuildError, IncompatibleError, OptimizerBuilder, loading, switches
from ...op_builder.optimizers import codegen
from ...op_builder.optimizers.staged import stages_of
from ...op_builder.optimizers.variants import Variant
from ...op_builder.toolchains.cuda_module import start_bindings
from ...rules.program import Program
from .base import Driver
from .cpu import CpuDriver
from .cuda import CudaDriver
from .mps.driver import MetalDriver
from .operands import Operands

DRIVERS: dict[str, type[Driver]] = {"cpu": CpuDriver, "cuda": CudaDriver, "mps": MetalDriver}

Wanted = tuple[torch.device, Program, Variant]


class Native(NamedTuple):
    driver: Driver
    library: Any


class _Failure(NamedTuple):
    error: BuildError
    memo: loading.Memo
    """Failures that share this memo warn only once."""
    backend: str


def driver_for(device: torch.device) -> Driver:
    if device.type not in DRIVERS:
        raise IncompatibleError(
            f"there are no native kernels for {device.type} tensors",
            "Set OPFORGE_FALLBACK=always to silence this.",
        )
    return DRIVERS[device.type](device)


def home_device(builder: OptimizerBuilder) -> torch.device:
    """Returns the device for which the builder's `load()` builds its kernels."""
    kind = builder.BACKEND or get_accelerator().device_name()
    if kind == "cuda":
        return torch.device(kind, torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return torch.device(kind, 0) if kind == "mps" else torch.device(kind)


def _stages(device: torch.device, program: Program, variant: Variant) -> list[Wanted]:
    return [(device, *stage) for stage in stages_of(program, variant, device.type == "cpu")]


class Library:
    """Holds one builder's kernels, on whichever devices its tensors turn out to be."""

    def __init__(self, builder: OptimizerBuilder, verbose: bool = False) -> None:
        self.builder = builder
        self._verbose = verbose
        self._policy = loading.policy(has_fallback=True)
        self._found: dict[Wanted, Native | None] = {}
        self._offered: dict[Wanted, bool] = {}

    def native_for(self, operands: Operands) -> Native | None:
        """Returns the kernel for these operands, or None for the fallback. Call `require` for their variant first."""
        kind, rows = operands.member.kind, operands.member.rows
        native = self._for_rows_of(rows.width if rows else 0, kind[:3])
        if native is None or not kind.addressable:
            return None
        if (refusal := native.driver.refusal(operands)) is not None:
            self._fall_back(refusal, loading.memo(kind.runs_on, refusal.cause), native.driver.name)
            return None
        return native

    def serving(self, wanted: Wanted, width: int = 0) -> str:
        """Returns the name that `backends` reports for a variant that has been required, on rows of this width."""
        native = self._for_rows_of(width, wanted)
        return "foreach" if native is None else native.driver.name

    def _for_rows_of(self, width: int, wanted: Wanted) -> Native | None:
        native = self._found[wanted]
        return native if native is not None and native.driver.takes_rows_of(width, wanted[2]) else None

    def offers(self, wanted: Wanted) -> bool:
        """Whether there is a native kernel, for a caller who has another way. It builds one, and does not complain."""
        if wanted not in self._offered:
            device, program, variant = wanted
            self._offered[wanted] = isinstance(self._obtain(device, program, [variant]).get(variant), Native)
        return self._offered[wanted]

    def require(self, wanted: Iterable[Wanted]) -> None:
        """Loads or builds what is missing. The variants of one device and program are built together."""
        missing: dict[tuple[torch.device, Program], list[Variant]] = {}
        needed = {each: _stages(*each) for each in wanted if each not in self._found}
        for device, program, variant in dict.fromkeys(stage for stages in needed.values() for stage in stages):
            if (device, program, variant) not in self._found:
                missing.setdefault((device, program), []).append(variant)
        self._build_side_by_side(missing)
        for (device, program), variants in missing.items():
            obtained = self._obtain(device, program, variants)
            for failure in (each for each in obtained.values() if isinstance(each, _Failure)):
                self._fall_back(*failure)
            found = {variant: each for variant, each in obtained.items() if isinstance(each, Native)}
            self._found |= {(device, program, variant): found.get(variant) for variant in variants}
        for each, stages in needed.items():
            if len(stages) > 1:
                first, second = map(self._found.__getitem__, stages)
                self._found[each] = first and second and Native(first.driver, (first.library, second.library))

    def _build_side_by_side(self, missing: Mapping[tuple[torch.device, Program], list[Variant]]) -> None:
        """Fills the memos of several CUDA programs at once, such as a rule's for matrices and for vectors.

        A host compiler is left out: Ctrl-C could kill it under a thread, which would remember that as a failed build.
        """
        for_cuda = {key: variants for key, variants in missing.items() if DRIVERS.get(key[0].type) is CudaDriver}
        if len(for_cuda) < 2 or not self._policy.builds:
            return
        # The caller builds what is left, and meets any error itself. There may be no GPU, or no new threads at exit.
        with contextlib.suppress(Exception), ThreadPoolExecutor(switches.max_jobs()) as pool:
            for (device, program), variants in for_cuda.items():
                start_bindings(device)
                pool.submit(self._obtain, device, program, variants)

    def _obtain(
        self, device: torch.device, program: Program, variants: list[Variant]
    ) -> dict[Variant, Native | _Failure]:
        if not self._policy.builds:
            return {}
        try:
            driver = driver_for(device)
            circumstances = (device, driver.name, *driver.circumstances())
            memo = loading.memo(codegen.source(program, (), driver.name), *circumstances)
        except BuildError as error:
            return dict.fromkeys(variants, _Failure(error, loading.memo(device, error.cause), device.type))

        def absent() -> list[Variant]:
            return [variant for variant in variants if variant not in memo.loaded]

        with memo.lock:
            try:
                if absent():
                    memo.loaded |= driver.load_ready(self.builder, program, absent())
                if absent() and memo.failure is None:
                    memo.loaded |= driver.build(self.builder, program, absent(), self._verbose)
            except BuildError as error:
                memo.failure = error.with_traceback(None)
        # A fault of the machine fails all of an op's programs alike, so they share one warning.
        shared = loading.memo(*circumstances)
        libraries = {variant: memo.loaded.get(variant, memo.failure) for variant in variants}
        return {
            variant: _Failure(each, shared, driver.name) if isinstance(each, BuildError) else Native(driver, each)
            for variant, each in libraries.items()
        }

    def _fall_back(self, failure: BuildError, memo: loading.Memo, backend: str) -> None:
        op = f"{self.builder.name} for {backend}"
        loading.fall_back(failure, op, memo, allowed=self._policy.falls_back, substitute="The slower foreach fallback")
