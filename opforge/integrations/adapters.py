"""Keeps PEFT from turning 16-bit adapters into fp32 when a Trainer loads them."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def adapters_keeping_their_dtype(model: Any) -> Iterator[None]:
    """In fp32 the adapters would lose their masters and their pinned memory, and the job might no longer fit."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel) or "load_adapter" in vars(model):
        yield
        return
    model.load_adapter = functools.partial(_load_adapter, peft, model)
    try:
        yield
    finally:
        del model.load_adapter


def _load_adapter(peft: Any, model: Any, folder: str, name: str, **options: Any) -> Any:
    """PEFT's cast stays for a new adapter, and for one that was saved in fp32 and would otherwise be rounded."""
    saved = peft.load_peft_weights(folder, device="cpu").values()
    is_kept = name in model.peft_config and any(each.element_size() == 2 for each in saved)
    return type(model).load_adapter(model, folder, name, **{"autocast_adapter_dtype": not is_kept} | options)
