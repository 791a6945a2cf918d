"""Under the launcher, another library's constructor gives our optimizer with that library's math."""

import copy
import inspect
import types

import bitsandbytes.optim as bnb
import pytest
import schedulefree
import torch
from support.peers import USUAL, over

from opforge import ops
from opforge.catalog import ENTRIES
from opforge.launcher import patches
from opforge.launcher.names import is_replaced
from opforge.launcher.settings import Settings

MODULES = {module.__name__: module for module in (torch.optim, bnb, schedulefree)}
EVERY_CLASS = [(library, name) for library in MODULES for name in dir(MODULES[library]) if is_replaced(library, name)]


def weights():
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape)) for shape in [(64, 80), (3, 5)]]


def change_from(make, is_sparse=False):
    params = weights()
    optimizer = make(params)
    getattr(optimizer, "train", int)()
    for _ in range(6):
        for param in params:
            # No gradient is near 0, where the errors of two 8-bit encodings would decide a sign or a quotient.
            grad = torch.rand_like(param) + 0.5
            param.grad = grad.to_sparse(1) if is_sparse else grad
        optimizer.step()
    return optimizer, [param.detach() - start.detach() for param, start in zip(params, weights(), strict=True)]


def keywords_for(cls):
    wanted = {"lr": 0.01, "weight_decay": 0.1, "t_alpha": 4, "t_beta3": 5, "warmup_steps": 2}
    # At a smaller rate, Adadelta's steps would be close to the spacing of the weights.
    wanted |= {"lr": 1.0} if cls.__name__ == "Adadelta" else {}
    wanted |= {"momentum": 0.8} if "SGD" in cls.__name__ else {}
    return {name: value for name, value in wanted.items() if name in inspect.signature(cls).parameters}


@pytest.mark.parametrize(("library", "name"), EVERY_CLASS)
def test_each_class_steps_as_its_library_does(launched, capsys, library, name):
    module = MODULES[library]
    # The reference of an 8-bit or paged class is its library's plain one, since only the storage differs.
    exact = getattr(module, name.removeprefix("Paged").replace("8bit", "32bit"))
    keywords, is_sparse = keywords_for(getattr(module, name)), name == "SparseAdam"
    _, expected = change_from(lambda params: exact(params, **keywords), is_sparse)
    signature = inspect.signature(getattr(module, name))
    launched()
    ours, actual = change_from(lambda params: getattr(module, name)(params, **keywords), is_sparse)
    assert isinstance(ours, ops.FusedOptimizer) and ours.backends == {"cpu"}
    assert inspect.signature(getattr(module, name)) == signature
    assert f"{library}.{name} is now opforge.ops.{type(ours).__name__}(" in capsys.readouterr().err
    assert (ours.param_groups[0].get("state_dtype") == "int8") == name.endswith("8bit")
    # torch's Muon multiplies in bf16. The small tensor keeps fp32 state in an 8-bit class.
    shares = [0.05, 0.05] if name == "Muon" else [0.05 if name.endswith("8bit") else 1e-4, 1e-4]
    for own, theirs, share in zip(actual, expected, shares, strict=True):
        torch.testing.assert_close(own, theirs, rtol=0, atol=share * float(theirs.abs().max()))


@over(USUAL)
def test_each_package_of_the_catalog_gives_our_class(followed, launched):
    library = next(each.replaces for each in ENTRIES if each.name == followed.name).partition(":")[0]
    theirs = type(followed.theirs.__name__, (followed.theirs,), {})
    module = types.ModuleType(library)
    setattr(module, theirs.__name__, theirs)
    patches._redirect_optimizers(Settings(), module)
    ours, actual = change_from(lambda params: followed.make(params, theirs))
    assert type(ours) is followed.ours and ours.backends == {"cpu"}
    torch.testing.assert_close(actual, change_from(followed.make)[1], rtol=0, atol=0)


def test_a_scheduler_cannot_give_bitsandbytes_rmsprop_a_momentum(launched):
    launched()
    optimizer = bnb.RMSprop(weights())
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20)
    with pytest.raises(ValueError, match="cycle_momentum=False"):
        optimizer.step()


def test_arguments_by_position_a_generator_and_set(launched):
    launched(state_dtype="int8", eps="1e-6")
    group = torch.optim.AdamW(iter(weights()), 0.5, (0.1, 0.2), 1e-3).param_groups[0]
    assert (group["lr"], group["betas"], group["eps"], group["state_dtype"]) == (0.5, (0.1, 0.2), 1e-6, "int8")
    assert len(group["params"]) == 2


def test_a_subclass_stays_theirs_and_can_be_copied(launched, capsys):
    launched()

    class Theirs(torch.optim.AdamW):
        def __init__(self, params, scale):
            super().__init__(params, lr=scale)

    assert type(copy.deepcopy(Theirs(weights(), 2.0))) is Theirs
    assert "Theirs stays as it is" in capsys.readouterr().err


def test_another_algorithm_takes_the_programs_keywords_or_refuses_them(launched):
    launched("lion", eps="")
    made = torch.optim.AdamW(weights(), lr=0.5, eps=1e-3, fused=True)
    assert type(made) is ops.FusedLion and made.defaults["lr"] == 0.5
    assert bnb.AdamW8bit(weights()).defaults["state_dtype"] == "int8"
    with pytest.raises(TypeError, match=r"amsgrad=True.*--set amsgrad="):
        torch.optim.AdamW(weights(), amsgrad=True)


def test_set_is_never_without_effect(launched):
    launched(weight_decay=0.3)
    with pytest.raises(ValueError, match="groups have their own weight_decay"):
        torch.optim.AdamW([{"params": weights(), "weight_decay": 0}])
    with pytest.raises(TypeError, match="--set weight_decay: Rprop"):
        torch.optim.Rprop(weights())


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("Adam", {"amsgrad": True}),
        ("AdamW8bit", {"args": object()}),
        ("SGD", {"dampening": 0.5, "lr": 1, "momentum": 0.9}),
        ("SGD", {"nesterov": True, "lr": 1, "momentum": 0.9}),
        ("RMSprop", {"momentum": 0.9}),
        ("Lion", {"optim_bits": 4}),
    ],
)
def test_a_keyword_of_bitsandbytes_that_would_change_the_math_is_refused(launched, name, keywords):
    launched()
    with pytest.raises(ValueError, match=next(iter(keywords))):
        getattr(bnb, name)(weights(), **keywords)


def test_an_override_of_one_parameter_is_refused_before_it_moves(launched):
    launched()
    table = torch.nn.Embedding(100, 64)
    optimizer, before = bnb.AdamW8bit(table.parameters()), table.weight.detach().clone()
    bnb.GlobalOptimManager.get_instance().register_module_override(table, "weight", {"optim_bits": 32})
    table.weight.grad = torch.ones_like(before)
    with pytest.raises(ValueError, match=r"optim_bits=32.*--set state_dtype=float32"):
        optimizer.step()
    assert torch.equal(table.weight, before)
    precise = bnb.AdamW32bit(table.parameters())
    precise.register_step_pre_hook(lambda *_: None)
    precise.step()
    assert not torch.equal(table.weight, before)
