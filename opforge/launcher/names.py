"""The optimizers that the launcher replaces, by the module that exports them."""

import re

from ..catalog import ENTRIES

BITSANDBYTES = "bitsandbytes.optim"
BITSANDBYTES_NAME = re.compile(
    "(?P<paged>Paged)?(?P<kind>Adagrad|Adam|AdamW|AdEMAMix|Lion|RMSprop|SGD)((?P<bits>8|32)bit)?"
)
_OF_TORCH = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Muon NAdam RAdam RMSprop Rprop SGD SparseAdam"
_OURS = {f"torch.optim:{name}": name for name in _OF_TORCH.split()}
_OURS |= {"schedulefree:AdamWScheduleFree": "AdamWScheduleFree"}
_OURS |= {entry.replaces: entry.name for entry in ENTRIES if entry.replaces}
LIBRARIES = {BITSANDBYTES, *(place.partition(":")[0] for place in _OURS)}


def is_replaced(library: str, name: str) -> bool:
    return bool(BITSANDBYTES_NAME.fullmatch(name)) if library == BITSANDBYTES else f"{library}:{name}" in _OURS


def our_name(library: str, name: str) -> str:
    return _OURS[f"{library}:{name}"]
