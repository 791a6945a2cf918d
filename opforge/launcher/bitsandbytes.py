"""Says in our keywords what an optimizer of bitsandbytes computes."""

import contextvars
import importlib
import inspect
from typing import Any

from torch import nn

from ..ops import FusedOptimizer, RMSprop
from .names import BITSANDBYTES, BITSANDBYTES_NAME

TRAINERS_MODEL = contextvars.ContextVar[nn.Module | None]("TRAINERS_MODEL", default=None)
"""It is set while a Trainer makes its optimizer. The Trainer gives that model's embeddings 32-bit state."""

_OUR_NAMES = {"Adam": "AdamW", "Lion": "FusedLion"}
"""bitsandbytes' Adam decays as its AdamW does."""
_RENAMED = {"t_alpha": "alpha_warmup", "t_beta3": "beta3_warmup"}
_ONLY_VALUES = {"args": None, "percentile_clipping": 100, "block_wise": True}
_NOT_IN_ITS_KERNELS = ("amsgrad", "dampening", "nesterov", "centered", "lr_decay", "initial_accumulator_value")


def translate(
    original: Any, params: Any, given: dict[str, Any], *, keeps_defaults: bool
) -> tuple[str, Any, dict[str, Any]]:
    """Returns the name of our class, its parameters and its keywords. Their defaults differ from ours."""
    parts = BITSANDBYTES_NAME.fullmatch(original.__name__)
    assert parts is not None
    declared = inspect.signature(original.__init__).parameters.values()
    defaults = {each.name: each.default for each in declared if each.default is not each.empty}
    keywords = (defaults if keeps_defaults else {}) | given
    unused = [*_NOT_IN_ITS_KERNELS, *(["momentum"] if parts["kind"] == "RMSprop" else [])]
    groups = [each for each in params if isinstance(each, dict)]
    for name, only in (dict.fromkeys(unused, 0) | _ONLY_VALUES).items():
        for value in [keywords.pop(name, only), *(group[name] for group in groups if name in group)]:
            if value != only:
                cause = "bitsandbytes itself does not apply it" if name in unused else "opforge has nothing like it"
                raise ValueError(f"{original.__name__} was given {name}={value!r}, but {cause}. Leave it out.")
    if name := next((name for name in _RENAMED for group in groups if name in group), ""):
        raise ValueError(f"a group of {original.__name__} has its own {name}. Give that to the constructor instead.")
    bits = int(parts["bits"] or keywords.get("optim_bits", 32))
    if bits not in (8, 32):
        raise ValueError(f"optim_bits must be 8 or 32, but got {bits}")
    keywords.pop("optim_bits", None)
    own: dict[str, Any] = {"state_dtype": "int8" if bits == 8 else "float32"}
    if keywords.pop("is_paged", False) or parts["paged"]:
        own["offload"] = True
    own |= {_RENAMED.get(name, name): value for name, value in keywords.items()}
    if bits == 8 and (model := TRAINERS_MODEL.get()) is not None:
        params = _with_embeddings_apart(groups or [{"params": params}], model)
    return _OUR_NAMES.get(parts["kind"], parts["kind"]), params, own


def _with_embeddings_apart(groups: list[dict[str, Any]], model: nn.Module) -> list[dict[str, Any]]:
    tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
    kept, apart = [], []
    for group in groups:
        params = list(group["params"])
        kept.append(group | {"params": [each for each in params if each not in tables]})
        if own := [each for each in params if each in tables]:
            apart.append(group | {"params": own, "state_dtype": "float32"})
    return kept + apart


def refuse_overrides(optimizer: FusedOptimizer) -> None:
    """GlobalOptimManager changes single parameters' options before the first step, and a scheduler the groups'."""
    has_stepped = False

    # The hook cannot remove itself, since torch is iterating over the hooks when it runs.
    def check(stepping: Any, *_: Any) -> None:
        nonlocal has_stepped
        if not has_stepped:
            _require_no_override(stepping)
        has_stepped = True
        if isinstance(stepping, RMSprop) and any(group["momentum"] for group in stepping.param_groups):
            raise ValueError(
                "a scheduler has given RMSprop a momentum, which bitsandbytes itself does not apply. "
                "Pass cycle_momentum=False to the scheduler."
            )

    _require_no_override(optimizer)
    optimizer.register_step_pre_hook(check)


def _require_no_override(optimizer: FusedOptimizer) -> None:
    manager = importlib.import_module(BITSANDBYTES).GlobalOptimManager.get_instance()
    overrides = dict(manager.pid2config)
    overrides |= {id(getattr(owner, name)): own for owner, name, own in manager.module_weight_config_triple}
    for group in optimizer.param_groups:
        held = group | {"optim_bits": 8 if group.get("state_dtype") == "int8" else 32}
        for param in group["params"]:
            for key, value in overrides.get(id(param), {}).items():
                if held.get(key) != value:
                    remedy = "--set state_dtype=float32" if (key, value) == ("optim_bits", 32) else "a group of its own"
                    raise ValueError(
                        f"bitsandbytes' GlobalOptimManager sets {key}={value!r} for a parameter of shape "
                        f"{tuple(param.shape)}, but opforge has options only for whole groups. Use {remedy}."
                    )
