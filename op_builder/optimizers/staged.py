"""The kernels that a StagedProgram needs."""

from ...formats.masters import Weights
from ...formats.plain import Plain
from ...rules.program import Program
from ...rules.staged import StagedProgram
from .variants import Variant


def stages_of(program: Program, variant: Variant, on_cpu: bool) -> list[tuple[Program, Variant]]:
    """Returns the program and the variant of each stage. A program that is not staged is its own only stage.

    A GPU multiplies in float16, whose range suffices once a matrix has been divided by its norm.
    """
    if not isinstance(program, StagedProgram):
        return [(program, variant)]
    worked_in = variant.math_dtype if on_cpu or variant.math_dtype == "float64" else "float16"
    written_in = "bfloat16" if program.stacked and worked_in == "float16" else worked_in
    first, second, count = program.first, program.second, len(program.first.slots)
    return [
        (
            first,
            variant._replace(weights=Weights(Plain(written_in)), slots=variant.slots[:count], rows=first.walks_rows),
        ),
        (second, variant._replace(grad=Plain(worked_in), slots=variant.slots[count:], rows=second.walks_rows)),
    ]
