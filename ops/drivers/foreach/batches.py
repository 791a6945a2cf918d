"""A batch: a bounded part of a launch's tensors, which is read and written as flat tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from ....formats.blocks import BLOCK, headers_key
from ..operands import Kind, Operands


class ElementBatch(ABC):
    """A batch's tensors are named "param", "grad" and by their keys in the state.

    An operand is known by its place in the launch.
    """

    shape: tuple[int, ...]
    """The shape of what `read` returns for the elements."""

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """Returns the values in their stored dtype. They may be the user's own memory."""

    @abstractmethod
    def writer(self, name: str, values: Tensor) -> Callable[[], object]:
        """A call that stores the values, and that is safe to repeat."""

    @abstractmethod
    def spread(self, per_operand: Tensor) -> Tensor:
        """Repeats each operand's value for each of its elements."""

    @abstractmethod
    def indices(self) -> Tensor:
        """Each element's place in its parameter's memory, modulo 2^32."""

    @abstractmethod
    def split(self, values: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yields each operand's place and its share of the values."""

    def aliases(self, values: Tensor) -> bool:
        """Whether `values` may lie in the memory of an operand."""
        return False

    def read_columns(self, sums: Sequence[Tensor | None], index: int) -> Tensor:
        raise NotImplementedError("only a batch of rows has columns")

    def with_stack_means(self) -> "ElementBatch":
        """The same batch, in which a column's state and sums read as their means over its stack of matrices."""
        raise NotImplementedError("only a batch of rows has columns")

    def add_columns(self, sums: Sequence[Tensor | None], index: int, values: Tensor) -> None:
        raise NotImplementedError("only a batch of rows has columns")


def names_of(kind: Kind) -> list[str]:
    """The names of the tensors that a batch cuts up. Those with one value a tensor or a block are left whole."""
    headers = (headers_key(kind.keys[at]) for at in kind.variant.blocked)
    left_out = {"step", *(kind.keys[at] for at in kind.program.slots_per("tensor")), *headers}
    return ["param", "grad", *(key for key in kind.keys if key not in left_out)]


def untracked(tensors: list[Tensor]) -> list[Tensor]:
    """Views of the tensors that autograd does not track."""
    return [each.detach() if each.requires_grad else each for each in tensors]


def headers_of(operands: Operands, start: int, size: int) -> dict[str, Tensor]:
    """The headers of the blocks that hold these elements, by their keys."""
    keys, own = operands.member.kind.keys, slice(start // BLOCK, -(-(start + size) // BLOCK))
    return {headers_key(keys[at]): each[own] for at, each in operands.headers.items()}
