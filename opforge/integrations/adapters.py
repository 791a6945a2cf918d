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


def _load_adapter(peft: Any, model: Any, /, model_id: str, adapter_name: str, *args: Any, **options: Any) -> Any:
    load = functools.partial(type(model).load_adapter, model, model_id, adapter_name, *args)
    if adapter_name not in model.peft_config:
        return load(**options)
    saved = peft.load_peft_weights(model_id, device="cpu")
    live = peft.get_peft_model_state_dict(model, adapter_name=adapter_name, save_embedding_layers=False)
    if any(saved[key].element_size() > live[key].element_size() for key in saved.keys() & live.keys()):
        load(**options)  # PEFT casts to fp32 only after it has loaded, so the second load brings the low bits.
    return load(**{"autocast_adapter_dtype": False} | options)
