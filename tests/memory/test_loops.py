"""Whatever a program does with an offloaded model, it gets the bits that it would get with the model on the device."""

import contextlib
import copy
import functools
import pickle
import random

import pytest
import torch
from support.checking import assert_same_bits
from support.offloading import WIDTH, Block, Stack, assert_at_home, assert_same, snapshot, training
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from opforge.accelerator import pinned
from opforge.memory import offload
from opforge.ops import AdamW

each_checkpointing = pytest.mark.parametrize("reentrant", [None, False, True], ids=["none", "new", "reentrant"])


def call(model, seed):
    return model(seed)


@each_checkpointing
@pytest.mark.parametrize("gpu_blocks", [0, 2])
def test_blocks_that_are_skipped_repeated_and_reordered(place, reentrant, gpu_blocks):
    def loss_of(model, seed):
        chance = random.Random(seed)
        return model(seed, chance.choices(range(5), k=chance.randrange(8)), length=chance.randrange(1, 40))

    models = place.twins(Stack(reentrant=reentrant), gpu_blocks=gpu_blocks, activations=True)
    assert_same(*models, training(loss_of, steps=3, batches=3))


@each_checkpointing
def test_two_forwards_before_a_backward(place, reentrant):
    def program(model):
        first, second = model(0), model(1, [4, 2, 0])
        with torch.no_grad():
            between = model(2)
        (first + second).backward(retain_graph=True)
        first.backward()
        return [between]

    assert_same(*place.twins(Stack(reentrant=reentrant), activations=True), program)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 8), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))

    def forward(self, hidden):
        share, chosen = self.router(hidden).softmax(-1).max(-1)
        rows = [self.experts[at](row) for row, at in zip(hidden, chosen.tolist(), strict=True)]
        return hidden + share[:, None] * torch.stack(rows)


@each_checkpointing
def test_experts_that_get_no_token(place, reentrant):
    resident, offloaded = place.twins(Stack(3, reentrant, Experts))
    assert_same(resident, offloaded, training(lambda model, seed: model(seed, length=3)))
    assert any(param.grad is None for param in offloaded.parameters())


@each_checkpointing
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("is_in_backward", [False, True])
def test_after_an_exception(place, reentrant, error, is_in_backward):
    def fail(*_):
        raise error

    def program(model):
        model(0).backward()
        part = model.blocks[1].down
        with (
            part.bias.register_hook(fail) if is_in_backward else part.register_forward_hook(fail),
            pytest.raises(error),
        ):
            model(1).backward()
        seen = snapshot(model)
        for param in model.parameters():
            param.grad.data.mul_(0.5)
            param.data.add_(0.01)
        model(2).backward()
        assert_at_home(model)
        return [seen]

    assert_same(*place.twins(Stack(reentrant=reentrant), activations=True), program)


EDITS = {
    "clip": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "zero_in_place": lambda model: model.zero_grad(set_to_none=False),
    "zero_data": lambda model: [param.grad.data.zero_() for param in model.parameters()],
    "assign_gradients": lambda model: [setattr(it, "grad", torch.ones_like(it)) for it in model.parameters()],
    "torch_optimizer": lambda model: torch.optim.Adam(model.parameters(), fused=True).step(),
    "write_data": lambda model: [param.data.mul_(0.9) for param in model.parameters()],
    "assign_data": lambda model: setattr(model.blocks[0].up.weight, "data", model.blocks[0].up.weight.data * 2),
    "new_parameter": lambda model: setattr(model.head, "weight", nn.Parameter(model.head.weight * 2)),
    "tie": lambda model: setattr(model.head, "weight", model.embedding.weight),
    "load": lambda model: model.load_state_dict(Stack().state_dict()),
    "freeze": lambda model: model.blocks[3].requires_grad_(False),
    "convert": lambda model: model.double(),
    "call_a_part": lambda model: model.blocks[2].up(model.embedding.weight).sum().backward(),
    "weight_penalty": lambda model: sum(param.square().sum() for param in model.parameters()).backward(),
    "move_in_place": lambda model: model.to(model.head.bias.device),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_use_that_no_wrapper_sees(place, name):
    def program(model):
        for seed in range(3):
            model(seed).backward()
            model(seed)  # It leaves copies for a backward pass that never comes.
            EDITS[name](model)

    assert_same(*place.twins(Stack(reentrant=False)), program)


def test_gradients_that_are_zeroed_between_forward_and_backward(place):
    def program(model):
        for seed in range(3):
            loss = model(seed)
            for param in (each for each in model.parameters() if each.grad is not None):
                param.grad.data.zero_()
            loss.backward()

    assert_same(*place.twins(Stack()), program)


@pytest.mark.parametrize("options", [{}, {"step_in_backward": True, "bucket_bytes": 1}], ids=["after", "in_backward"])
def test_weights_that_are_edited_between_forward_and_backward(place, options):
    def program(model):
        optimizer = AdamW(model.parameters(), **options)
        for seed in range(3):
            loss = model(seed)
            for param in model.parameters():
                param.data.mul_(0.5)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_same(*place.twins(Stack()), program)


def test_a_transform_of_torch_func(place):
    def program(model):
        hidden = model.embedding.weight.detach().clone()
        return [torch.func.grad(lambda given: model.blocks[1](given).sum())(hidden).detach()]

    assert_same(*place.twins(Stack()), program)


def test_a_gradient_that_the_user_holds_keeps_its_values_and_its_identity(place):
    def program(model):
        model(0).backward()
        held = [param.grad for param in model.parameters()]
        model(1).backward()
        assert all(param.grad is grad for param, grad in zip(model.parameters(), held, strict=True))
        model.zero_grad()
        model(2).backward()
        return held

    assert_same(*place.twins(Stack()), program)


def test_hooks_see_and_edit_whole_gradients(place):
    def program(model):
        seen, params = [], list(model.parameters())
        for param in params:
            param.register_hook(lambda grad: grad * 2)
            param.register_post_accumulate_grad_hook(lambda own: own.grad.clamp_(-0.01, 0.01) is None or None)
        last = model.blocks[0].up.weight
        last.register_hook(lambda _: seen.extend(it.grad.mul_(3).clone() for it in params if it.grad is not None))
        for seed in range(2):
            model(seed).backward()
        return seen

    assert_same(*place.twins(Stack()), program)


def test_autograd_grad_and_second_derivatives(place):
    def program(model):
        model(0).backward()
        grads = torch.autograd.grad(model(1), list(model.parameters()), create_graph=True)
        sum(each.square().sum() for each in grads).backward()
        assert_at_home(model)
        return [each.detach() for each in grads], snapshot(model)

    # On a GPU two threads number this graph's nodes, so that even one model does not repeat its order of sums.
    (expected, close_to), (first, second) = map(program, place.twins(Stack()))
    assert_same_bits(first, expected)
    torch.testing.assert_close(second, close_to)


@pytest.mark.parametrize("reentrant", [None, False])
def test_autocast(place, reentrant):
    def loss_of(model, seed):
        with torch.autocast(place.device.type, torch.bfloat16):
            return model(seed)

    assert_same(*place.twins(Stack(reentrant=reentrant)), training(loss_of))


class Reading(nn.Module):
    """MultiheadAttention reads its projection's weight without calling it, and a convolution saves its own."""

    def __init__(self):
        super().__init__()
        self.attention, self.convolution = nn.MultiheadAttention(WIDTH, 2), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))

    def forward(self, hidden):
        return self.normed(self.convolution(self.attention(hidden, hidden, hidden)[0].T).T) + hidden


class CheckpointedInside(Block):
    def forward(self, hidden):
        return checkpoint(super().forward, hidden, use_reentrant=False)


class GivenSlices(Block):
    def forward(self, hidden):
        return torch.cat([hidden, super().forward(hidden)], 1)[:, WIDTH:]


def writing(write):
    class Writing(Block):
        def forward(self, hidden):
            with torch.no_grad():
                write(self.up.weight)
            return super().forward(hidden)

    return Writing


BLOCKS = {
    "reading": Reading,
    "checkpointed_inside": CheckpointedInside,
    "writing": writing(lambda weight: weight.mul_(0.9)),
    "writing_data": writing(lambda weight: weight.data.mul_(0.9)),
    "writing_data_later": writing(lambda weight: weight.data.clamp_(-0.21, 0.21)),
    "given_slices": GivenSlices,
    "assigning_data": writing(lambda weight: setattr(weight, "data", weight.data * 0.9)),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_unusual_blocks(place, name):
    assert_same(*place.twins(Stack(4, block=BLOCKS[name]), activations=True), training(call))


def test_a_parent_that_writes_a_later_blocks_data(place):
    def program(model):
        model.blocks[0].register_forward_hook(lambda *_: model.blocks[1].up.weight.data.mul_(0.9) is None or None)
        return training(call)(model)

    assert_same(*place.twins(Stack()), program)


def test_selective_checkpointing(place):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def loss_of(model, seed):
        return checkpoint(model, seed, use_reentrant=False, context_fn=contexts)

    assert_same(*place.twins(Stack()), training(loss_of))


@pytest.mark.parametrize("written", ["weight", "activation"])
def test_a_write_to_a_saved_tensor_is_still_refused(place, written):
    for model in place.twins(Stack()):
        outputs = []
        model.blocks[1].norm.register_forward_hook(lambda *given, outputs=outputs: outputs.append(given[2]))
        loss = model(0)
        (outputs[0] if written == "activation" else model.blocks[1].up.weight).detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_sparse_gradients(place):
    model = Stack()
    model.embedding.sparse = True
    assert_same(*place.twins(model), lambda model: [model(seed).backward() for seed in range(2)] and None)


@pytest.mark.parametrize("when", ["before", "after", "wrapped", "whole"])
@pytest.mark.parametrize("reentrant", [None, False], ids=["none", "new"])
def test_compiled_blocks(place, when, reentrant):
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile_blocks(model, **options):
        for at, block in enumerate(model.blocks):
            if when == "wrapped":
                model.blocks[at] = torch.compile(block, backend=compiler, **options)
            else:
                block.compile(backend=compiler, **options)

    torch.compiler.reset()
    offloaded = Stack(10, reentrant)
    resident = copy.deepcopy(offloaded).to(place.device)
    compile_blocks(resident)
    if when in ("before", "wrapped"):
        compile_blocks(offloaded, fullgraph=True)
    offload(offloaded, device=place.device)
    if when == "after":
        compile_blocks(offloaded)
    if when == "whole":
        offloaded.compile(backend=compiler)
    seen = []
    for model in (resident, offloaded):
        graphs.clear()
        torch.compiler.reset()
        seen.append([training(call)(model), snapshot(model)])
    torch.testing.assert_close(*seen, **{"rtol": 0, "atol": 0} if when != "whole" else {})
    if (when, reentrant) != ("whole", False):  # torch compiles nothing inside a checkpoint that it could not trace.
        assert sum("tanh" in each.code for each in graphs) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_an_ordinary_model_of_its_own(place, duplicate):
    resident, offloaded = place.twins(Stack())
    copied = duplicate(offloaded).to(place.device)
    offloaded.blocks[0].up.weight.data.zero_()
    assert not any(map(pinned.holds, copied.parameters()))
    assert_same(resident, copied, training(call))


def test_on_a_stream_of_the_users(place):
    def program(model):
        if place.device.type == "cpu":
            return training(call)(model)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), contextlib.ExitStack() as ending:
            ending.callback(torch.cuda.synchronize)
            return training(call)(model)

    assert_same(*place.twins(Stack(reentrant=False), activations=True), program)
