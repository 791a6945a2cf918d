"""The optimizers that follow another package.

A row gives one its builder, and so its line in the report and its DS_BUILD_* switch, and its place in the launcher.
This module imports nothing, since the launcher reads it in every process of a program.
"""

from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    """Of the class in opforge.ops."""
    op: str
    rule: str
    """The module in opforge/rules/builtin, and the name there."""
    replaces: str | None = None
    """The class that `opforge run` turns into ours, in a module that exports it."""
    steps_vectors_by_adamw: bool = False
    """Its builder then holds AdamW's kernels too, as Muon's does."""


ENTRIES = (
    Entry("Adan", "fused_adan", "adam_variants:adan", "timm.optim:Adan"),
    Entry("ADOPT", "fused_adopt", "adam_variants:adopt", "timm.optim:Adopt"),
    Entry("CAME", "fused_came", "factored:came", "came_pytorch:CAME"),
    Entry("NorMuon", "fused_normuon", "muon:normuon", steps_vectors_by_adamw=True),
    Entry("Prodigy", "fused_prodigy", "prodigy:prodigy", "prodigyopt:Prodigy"),
    Entry(
        "ProdigyPlusScheduleFree",
        "fused_prodigy_plus_schedule_free",
        "prodigy:prodigy_plus",
        "prodigyplus:ProdigyPlusScheduleFree",
    ),
    Entry(
        "RAdamScheduleFree",
        "fused_radam_schedule_free",
        "averaging:schedule_free_radam",
        "schedulefree:RAdamScheduleFree",
    ),
    Entry("StableAdamW", "fused_stable_adamw", "adam_variants:stable_adamw", "optimi:StableAdamW"),
    Entry(
        "TransformersAdafactor",
        "fused_transformers_adafactor",
        "factored:transformers_adafactor",
        "transformers.optimization:Adafactor",
    ),
)
