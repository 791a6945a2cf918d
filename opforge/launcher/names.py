"""The optimizers that the launcher replaces, by the module that exports them."""

import re

BITSANDBYTES = "bitsandbytes.optim"
REPLACED = {
    "torch.optim": re.compile(
        "Adadelta|Adafactor|Adagrad|Adam|Adamax|AdamW|ASGD|Muon|NAdam|RAdam|RMSprop|Rprop|SGD|SparseAdam"
    ),
    BITSANDBYTES: re.compile(
        "(?P<paged>Paged)?(?P<kind>Adagrad|Adam|AdamW|AdEMAMix|Lion|RMSprop|SGD)((?P<bits>8|32)bit)?"
    ),
    "schedulefree": re.compile("AdamWScheduleFree"),
}
