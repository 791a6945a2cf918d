"""The three device families."""

import psutil
import torch

from .base import Accelerator


class CPUAccelerator(Accelerator):
    NAME = "cpu"

    def device_name(self, device_index: int | None = None) -> str:
        return self.NAME

    def is_available(self) -> bool:
        return True

    def set_device(self, device_index: int) -> None:
        """Launchers pass each process its local rank, and all of them share the one CPU."""

    def synchronize(self, device_index: int | None = None) -> None:
        """CPU work is done when its call returns."""

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, torch.bfloat16, torch.float64]

    def total_memory(self, device_index: int | None = None) -> int:
        return int(psutil.virtual_memory().total)

    def available_memory(self, device_index: int | None = None) -> int:
        return int(psutil.virtual_memory().available)


class CUDAAccelerator(Accelerator):
    NAME = "cuda"

    def is_available(self) -> bool:
        # device_count() asks NVML, which unlike is_available() leaves a later fork usable.
        return self.device_count() > 0

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def current_device(self) -> int:
        return torch.cuda.current_device()

    def set_device(self, device_index: int) -> None:
        torch.cuda.set_device(device_index)

    def synchronize(self, device_index: int | None = None) -> None:
        torch.cuda.synchronize(device_index)

    def supported_dtypes(self) -> list[torch.dtype]:
        bf16 = self.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        return [torch.float32, torch.float16, *([torch.bfloat16] if bf16 else []), torch.float64]

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1]

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0]

    def communication_backend_name(self) -> str:
        return "nccl"


class MPSAccelerator(Accelerator):
    NAME = "mps"

    def is_available(self) -> bool:
        return bool(torch.backends.mps.is_available())

    def synchronize(self, device_index: int | None = None) -> None:
        torch.mps.synchronize()

    def supported_dtypes(self) -> list[torch.dtype]:
        bf16 = self.is_available() and torch.backends.mps.is_macos_or_newer(14, 0)
        return [torch.float32, torch.float16, *([torch.bfloat16] if bf16 else [])]

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.mps.recommended_max_memory()

    def available_memory(self, device_index: int | None = None) -> int:
        return max(0, self.total_memory() - torch.mps.driver_allocated_memory())
