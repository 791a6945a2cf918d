"""Finds the native kernel for a device and variant, or decides on the fallback and says so once."""

import os
import pkgutil
import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...accelerator import get_accelerator
from ...op_builder import BuildError, FallbackWarning, IncompatibleError, OptimizerBuilder, switches
from ...op_builder.variants import Variant
from .launch import Backend
from .operands import Operands

BACKENDS = {
    "cpu": f"{__package__}.cpu:CpuBackend",
    "cuda": f"{__package__}.cuda:CudaBackend",
    "mps": f"{__package__}.mps.backend:MetalBackend",
}


@dataclass
class _Outcome:
    """What this process has learnt about one source on one device. A failed build is not tried again."""

    libraries: dict[Variant, Any] = field(default_factory=dict)
    """A variant that failed alone has its BuildError here."""
    failure: BuildError | None = None
    warned: set[tuple[str, str]] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


_outcomes: dict[tuple[Any, ...], _Outcome] = {}


def _forget_locks() -> None:
    """A thread that was building does not exist in a forked child, and would never release its lock."""
    for outcome in _outcomes.values():
        outcome.lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_locks)


def backend_for(device: torch.device) -> Backend:
    if device.type not in BACKENDS:
        raise IncompatibleError(
            f"there are no native kernels for {device.type} tensors",
            "Set OPFORGE_FALLBACK=always to silence this.",
        )
    backend: Backend = pkgutil.resolve_name(BACKENDS[device.type])(device)
    return backend


def home_device(builder: OptimizerBuilder) -> torch.device:
    """Where `load()` builds at once."""
    kind = builder.BACKEND or get_accelerator().device_name()
    if kind == "cuda":
        return torch.device(kind, torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return torch.device(kind, 0) if kind == "mps" else torch.device(kind)


def readiness(builder: OptimizerBuilder) -> str:
    return backend_for(home_device(builder)).readiness(builder)


class Kernels:
    """One builder's kernels, on whichever devices its tensors turn out to be."""

    def __init__(self, builder: OptimizerBuilder, verbose: bool = False) -> None:
        self.builder = builder
        self._verbose = verbose
        self._policy = switches.fallback_policy()
        self._found: dict[tuple[torch.device, Variant], tuple[Backend, Any] | None] = {}

    def native_for(self, operands: Operands) -> tuple[Backend, Any] | None:
        """The backend and library for tensors whose variant has been required; None means the fallback."""
        device = operands.param.device
        native = self._found[device, operands.variant]
        if native is None or not operands.is_addressable():
            return None
        if (refusal := native[0].refusal(operands)) is not None:
            self._fall_back(_outcomes.setdefault((device, refusal.cause), _Outcome()), refusal, native[0].name)
            return None
        return native

    def serving(self, device: torch.device, variant: Variant) -> str:
        """What `backends` reports for a variant that has been required."""
        native = self._found[device, variant]
        return "foreach" if native is None else native[0].name

    def require(self, wanted: Iterable[tuple[torch.device, Variant]]) -> None:
        """Loads or builds what is missing, each device's variants together."""
        missing: dict[torch.device, list[Variant]] = {}
        for device, variant in dict.fromkeys(wanted):
            if (device, variant) not in self._found:
                missing.setdefault(device, []).append(variant)
        for device, variants in missing.items():
            found = {} if self._policy == "always" else self._obtain(device, variants)
            self._found |= {(device, variant): found.get(variant) for variant in variants}

    def _obtain(self, device: torch.device, variants: list[Variant]) -> dict[Variant, tuple[Backend, Any]]:
        try:
            backend = backend_for(device)
            key = (device, self.builder.source(backend.name, ()), *backend.circumstances())
        except BuildError as error:
            self._fall_back(_outcomes.setdefault((device, error.cause), _Outcome()), error, device.type)
            return {}
        outcome = _outcomes.setdefault(key, _Outcome())

        def absent() -> list[Variant]:
            return [variant for variant in variants if variant not in outcome.libraries]

        with outcome.lock:
            try:
                if absent():
                    outcome.libraries |= backend.load_ready(self.builder, absent())
                if absent() and outcome.failure is None:
                    outcome.libraries |= backend.build(self.builder, absent(), self._verbose)
            except BuildError as error:
                outcome.failure = error.with_traceback(None)
        if absent() and outcome.failure is not None:
            self._fall_back(outcome, outcome.failure, backend.name)
        found = {}
        for variant in variants:
            library = outcome.libraries.get(variant)
            if isinstance(library, BuildError):
                self._fall_back(outcome, library, backend.name)
            elif library is not None:
                found[variant] = (backend, library)
        return found

    def _fall_back(self, outcome: _Outcome, failure: BuildError, backend: str) -> None:
        error = type(failure)(failure.cause, failure.remedy, failure.log, f"{self.builder.name} for {backend}")
        if self._policy == "never" or self.builder.RULE.fallback is None:
            raise error from failure.__cause__
        # Variants that fail in the same way share a remedy, and so a warning.
        if (self.builder.name, failure.remedy) not in outcome.warned:
            outcome.warned.add((self.builder.name, failure.remedy))
            message = f"opforge {error} The slower foreach fallback runs instead (OPFORGE_FALLBACK=never raises)."
            warnings.warn(message, FallbackWarning, stacklevel=2)
