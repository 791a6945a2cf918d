"""The small host library that reads many tensors' addresses and layouts in one call."""

from .host_compiler import HostToolchain
from .sources import CSRC, inline_includes
from .toolchain import Unit


def tensor_reader_unit() -> Unit:
    return Unit("tensor_reader", inline_includes(CSRC / "host/tensor_reader.cpp"), HostToolchain(["baseline"]))
