"""What use_optimizer makes of a Trainer's subclass and arguments. One process, and no training loop."""

import inspect
import warnings

import pytest
import torch
from support.checking import assert_same_bits

from opforge import ops
from opforge.integrations.transformers import use_optimizer

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


@pytest.fixture
def make_trainer(tmp_path):
    def make(create_optimizer=None, **arguments):
        cls = type("Own", (transformers.Trainer,), {"create_optimizer": create_optimizer} if create_optimizer else {})
        model = torch.nn.ModuleDict({"body": torch.nn.Linear(3, 3), "head": torch.nn.Linear(3, 2)})
        return cls(model, transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to="none", **arguments))

    return make


def test_a_subclass_that_makes_torchs_optimizer_is_refused(make_trainer):
    def create_optimizer(self):
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        return self.optimizer

    use_optimizer(trainer := make_trainer(create_optimizer))
    with pytest.raises(TypeError, match=r"Own\.create_optimizer gave torch\.optim\.adamw\.AdamW"):
        trainer.create_optimizer()
    assert trainer.optimizer is None


def test_a_subclass_that_asks_for_the_class_gets_ours_with_its_own_groups(make_trainer):
    def create_optimizer(self):
        cls, keywords = self.get_optimizer_cls_and_kwargs(self.args)
        self.optimizer = cls(self.model["head"].parameters(), **keywords)

    use_optimizer(trainer := make_trainer(create_optimizer, learning_rate=0.5), ops.FusedLion, maximize=True)
    trainer.create_optimizer()
    (group,) = trainer.optimizer.param_groups
    assert type(trainer.optimizer) is ops.FusedLion
    assert (len(group["params"]), group["lr"], group["maximize"]) == (2, 0.5, True)


def test_a_subclass_that_makes_another_of_ours_warns(make_trainer):
    use_optimizer(trainer := make_trainer(lambda self: ops.FusedSGD(self.model.parameters())))
    with pytest.warns(UserWarning, match="made its own FusedSGD"):
        assert type(trainer.create_optimizer()) is ops.FusedSGD


def test_a_second_run_keeps_the_wrapped_optimizer(make_trainer):
    use_optimizer(trainer := make_trainer())
    trainer.optimizer = wrapped = trainer.accelerator.prepare(trainer.create_optimizer())
    assert trainer.create_optimizer() is wrapped


@pytest.mark.parametrize(
    "cls, options, arguments, dropped",
    [
        (ops.FusedLion, {}, {"adam_beta2": 0.95}, ["adam_beta2"]),
        (ops.FusedSGD, {}, {"adam_epsilon": 0.1, "optim": "adafactor"}, ["adam_epsilon, optim"]),
        (ops.AdamW, {"eps": 0.5}, {"adam_epsilon": 0.1, "optim_args": "a=1"}, ["adam_epsilon, optim_args"]),
        (ops.AdamW, {}, {"adam_beta1": 0.5, "optim": "adamw_torch"}, []),
        (ops.FusedLion, {}, {}, []),
    ],
)
def test_arguments_that_were_set_and_are_dropped_warn(make_trainer, cls, options, arguments, dropped):
    use_optimizer(trainer := make_trainer(**arguments), cls, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.create_optimizer()
    messages = [str(each.message) for each in caught if "TrainingArguments" in str(each.message)]
    assert [message.split(": ")[1].split(".")[0] for message in messages] == dropped


def test_a_constructor_that_only_its_signature_describes(make_trainer):
    class Generated(ops.AdamW):
        __signature__ = inspect.signature(ops.AdamW)

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    use_optimizer(trainer := make_trainer(adam_beta1=0.5), Generated)
    assert trainer.create_optimizer().defaults["betas"] == (0.5, 0.999)


def test_lars_excludes_by_name(make_trainer):
    trainer = make_trainer(learning_rate=0.5, weight_decay=0.25)
    use_optimizer(trainer, ops.FusedLARS, adapt=False, exclude_from_weight_decay=["head"])
    optimizer, weights = trainer.create_optimizer(), [layer.weight for layer in trainer.model.values()]
    expected = [weights[0].detach() * 0.875, weights[1].detach().clone()]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    assert optimizer.backends == {"cpu"}
    assert_same_bits(weights, expected)


def test_stepping_in_backward_needs_running_clipping_or_none(make_trainer):
    with pytest.raises(ValueError, match=r"clipping='running'.*TrainingArguments\(max_grad_norm=0\)"):
        use_optimizer(make_trainer(), step_in_backward=True)
    (trainer := make_trainer(max_grad_norm=0)).accelerator.scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(ValueError, match="bf16=True"):
        use_optimizer(trainer, step_in_backward=True)


def test_stepping_in_backward_names_the_version_that_lets_it_clip(make_trainer, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_clip_grad_norm", raising=False)
    with pytest.raises(ValueError, match=r"Install transformers>=5\.3"):
        use_optimizer(make_trainer(), step_in_backward=True, clipping="running")
    use_optimizer(make_trainer(max_grad_norm=0), step_in_backward=True)


@pytest.mark.parametrize("keyword", ["params", "optimizer_dict"])
def test_the_groups_and_keywords_of_a_subclass_are_kept_for_each_trial(make_trainer, keyword):
    extra = torch.nn.Parameter(torch.zeros(2))

    def get_optimizer_cls_and_kwargs(args, model):
        cls, keywords = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        return cls, keywords | {keyword: [{"params": [extra]}], "lr": 2 * args.learning_rate, "eps": 0.5, "kahan": True}

    trainer = make_trainer()
    type(trainer).get_optimizer_cls_and_kwargs = staticmethod(get_optimizer_cls_and_kwargs)
    use_optimizer(trainer, eps=0.25)
    for rate in (0.5, 0.125):
        trainer.optimizer, trainer.args.learning_rate = None, rate
        with pytest.warns(UserWarning, match=r"keywords of Own\.get_optimizer_cls_and_kwargs: kahan\."):
            (group,) = trainer.create_optimizer().param_groups
        assert (group["params"], group["lr"], group["eps"], group["fused"]) == ([extra], 2 * rate, 0.25, None)


def test_muon_gets_the_trainers_groups_divided_and_its_adamw_gets_the_adam_arguments(make_trainer):
    trainer = make_trainer(weight_decay=0.3, adam_beta1=0.7, adam_epsilon=1e-3)
    use_optimizer(trainer, ops.Muon, momentum=0.5)
    with warnings.catch_warnings(action="error"):
        trainer.create_optimizer()
    names = {param: name for name, param in trainer.model.named_parameters()}
    keys = ("use_muon", "weight_decay", "eps", "betas")
    assert [
        ([names[each] for each in group["params"]], *map(group.get, keys)) for group in trainer.optimizer.param_groups
    ] == [
        (["body.weight"], True, 0.3, 1e-7, None),
        (["head.weight"], False, 0.3, 1e-3, (0.7, 0.999)),
        (["body.bias", "head.bias"], False, 0.0, 1e-3, (0.7, 0.999)),
    ]


def test_ademamix_keeps_its_third_beta(make_trainer):
    use_optimizer(trainer := make_trainer(adam_beta1=0.7), ops.AdEMAMix)
    trainer.create_optimizer()
    assert trainer.optimizer.defaults["betas"] == (0.7, 0.999, 0.9999)


def test_errors_name_parameters_as_the_model_does(make_trainer):
    use_optimizer(trainer := make_trainer())
    optimizer, bias = trainer.create_optimizer(), trainer.model["head"].bias
    bias.grad = torch.ones(2).to_sparse()
    with pytest.raises(RuntimeError, match=r"the gradient of parameter 3 \(head\.bias\) is sparse"):
        optimizer.step()
    assert not any("param_names" in group for group in optimizer.state_dict()["param_groups"])


def test_a_parameter_that_the_constructor_refuses_is_named_too(make_trainer):
    trainer = make_trainer()
    trainer.model["head"].weight.data = trainer.model["head"].weight.data.to(torch.float8_e5m2)
    use_optimizer(trainer)
    with pytest.raises(TypeError, match=r"parameter 1 \(head\.weight\) is torch\.float8"):
        trainer.create_optimizer()


@pytest.mark.filterwarnings("error")
def test_the_trainers_adafactor_becomes_ours_with_the_same_options(make_trainer):
    theirs = make_trainer(optim="adafactor").create_optimizer()
    use_optimizer(trainer := make_trainer(optim="adafactor"))
    assert type(ours := trainer.create_optimizer()) is ops.TransformersAdafactor
    assert {name: ours.defaults[name] for name in theirs.defaults} == theirs.defaults


def test_adams_betas_do_not_reach_an_optimizer_to_which_they_mean_something_else(make_trainer):
    use_optimizer(trainer := make_trainer(), ops.CAME)
    assert trainer.create_optimizer().defaults["eps"] == (1e-30, 1e-16)
