"""The small host library that reads many tensors' addresses and layouts in one call."""

from .sources import CSRC, inline_includes
from .toolchains.base import Unit
from .toolchains.host import HostToolchain


def tensor_reader_unit() -> Unit:
    return Unit("tensor_reader", inline_includes(CSRC / "host/tensor_reader.cpp"), HostToolchain(["baseline"]))
