"""Which builders exist."""

from . import optimizers
from .builder import Builder


def all_builders() -> list[type[Builder]]:
    declared = vars(optimizers).values()
    return [cls for cls in declared if isinstance(cls, type) and issubclass(cls, Builder) and hasattr(cls, "NAME")]


def find_builder(name: str) -> type[Builder] | None:
    """Looks a builder up by its class name ("FusedAdamBuilder") or its op's name ("fused_adam")."""
    return next((cls for cls in all_builders() if name in (cls.__name__, cls.NAME)), None)
