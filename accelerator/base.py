"""What every accelerator answers."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch

from ..op_builder.builder import OpBuilder
from ..op_builder.registry import find_builder


class Accelerator(ABC):
    """A device family. The defaults describe one with a single device."""

    NAME: ClassVar[str]

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def device_name(self, device_index: int | None = None) -> str:
        return self.NAME if device_index is None else f"{self.NAME}:{device_index}"

    @abstractmethod
    def is_available(self) -> bool: ...

    def device_count(self) -> int:
        return int(self.is_available())

    def current_device(self) -> int:
        return 0

    def set_device(self, device_index: int) -> None:
        if device_index != 0:
            raise ValueError(f"{self.NAME} has only device 0, but device {device_index} was asked for")

    @abstractmethod
    def synchronize(self, device_index: int | None = None) -> None: ...

    @abstractmethod
    def supported_dtypes(self) -> list[torch.dtype]: ...

    def is_bf16_supported(self) -> bool:
        return torch.bfloat16 in self.supported_dtypes()

    def is_fp16_supported(self) -> bool:
        return torch.float16 in self.supported_dtypes()

    @abstractmethod
    def total_memory(self, device_index: int | None = None) -> int:
        """In bytes."""

    @abstractmethod
    def available_memory(self, device_index: int | None = None) -> int:
        """In bytes."""

    def communication_backend_name(self) -> str:
        return "gloo"

    def get_op_builder(self, name: str) -> type[OpBuilder]:
        """The builder class for this device, by class name ("FusedAdamBuilder") or op name ("fused_adam")."""
        return find_builder(name).for_backend(self.NAME)

    def create_op_builder(self, name: str) -> OpBuilder:
        return self.get_op_builder(name)()
