"""Rules that are written in C++ (csrc/common/rule.h), and their adapter to the drivers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..rules.program import Measure, Program, SlotLayout
from .sources import CSRC, inline_includes

MOST_SLOTS = 4
_MOST_COEFFICIENTS = 15


@dataclass(frozen=True)
class Rule:
    """An optimizer's math in C++.

    Args:
        header: the C++ header; a relative path resolves against the builder's own package.
        name: the class template that the header defines.
        hyperparameters: the fields of `Hyper` that the rule reads, beside `weight_decay`.
        fallback: the same math in torch, as a class or as "module:Class".
        needs_norms: the rule measures two norms of each tensor before it updates.
    """

    header: str | Path
    name: str
    hyperparameters: tuple[str, ...] = ()
    fallback: str | type | None = None
    needs_norms: bool = False

    def __post_init__(self) -> None:
        for identifier in (self.name, *self.hyperparameters):
            if not re.fullmatch(r"[A-Za-z_]\w*", identifier, flags=re.ASCII):
                raise ValueError(f"{identifier!r} is not a C++ identifier. Use letters, digits and underscores.")

    @property
    def fields(self) -> tuple[str, ...]:
        return ("weight_decay", *self.hyperparameters)


class CppProgram(Program):
    """With `row_state`, the last slot holds one value a row, and the rule is given each row's mean square."""

    reads_formats = True

    def __init__(self, rule: Rule, header: Path, include_paths: Sequence[Path], slots: int, row_state: bool) -> None:
        if slots > MOST_SLOTS:
            raise ValueError(f"a rule in C++ can keep at most {MOST_SLOTS} state tensors, but this one keeps {slots}")
        self.rule, self.name = rule, rule.name
        self.slots = tuple(
            SlotLayout(f"state{at}", "row" if row_state and at == slots - 1 else "element") for at in range(slots)
        )
        self.measures = (Measure((True, True)),) if rule.needs_norms else ()
        self.number_count = len(rule.fields)
        self.coefficient_count = 2 * _MOST_COEFFICIENTS  # before and after adapt()
        self.row_mean_count = int(row_state)
        self.has_ratio, self.has_fallback = rule.needs_norms, rule.fallback is not None
        self.text = inline_includes(CSRC / "common/rule_adapter.h")
        self._header, self._include_paths = header, [*include_paths, CSRC]

    def prelude(self) -> str:
        values = ", ".join(f"in.numbers[{at}]" for at in range(self.number_count))
        return "\n".join(
            [
                f"#define OPFORGE_RULE {self.name}",
                f"#define OPFORGE_HYPERPARAMETERS {', '.join(self.rule.fields)}",
                f"#define OPFORGE_HYPER_VALUES {values}",
                f"#define OPFORGE_NEEDS_NORMS {int(self.rule.needs_norms)}",
                inline_includes(CSRC / "common/rule.h"),
                inline_includes(self._header, self._include_paths),
            ]
        )
