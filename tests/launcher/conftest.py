import pytest
import torch

from opforge.launcher import log, patches, trainers
from opforge.launcher.settings import Settings

bitsandbytes, schedulefree, transformers = map(pytest.importorskip, ("bitsandbytes", "schedulefree", "transformers"))


@pytest.fixture
def launched(monkeypatch):
    """Calling it patches the libraries in this process as `opforge run` would, until the test ends.

    Python cannot take `__new__` away from a class again, so the patches go on subclasses that stand in for theirs.
    """
    log.say.cache_clear()
    log.replaced.cache_clear()
    monkeypatch.setattr(bitsandbytes.optim.GlobalOptimManager, "_instance", None)

    def launch(optimizer=None, gpu_blocks=None, fuse_loss=False, **texts):
        settings = Settings(optimizer, {name: str(text) for name, text in texts.items()}, gpu_blocks, fuse_loss)
        for module in (torch.optim, bitsandbytes.optim, schedulefree):
            for name in [name for name in vars(module) if patches.is_replaced(module.__name__, name)]:
                cls = getattr(module, name)
                monkeypatch.setattr(module, name, type(name, (cls,), {"__module__": cls.__module__}))
            patches._redirect_optimizers(settings, module)
        monkeypatch.setattr(transformers.Trainer, "__init__", transformers.Trainer.__init__)
        trainers.patch(transformers.Trainer, settings)

    return launch
