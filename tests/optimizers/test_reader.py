"""The readers take short cuts through torch's records. They must miss nothing that asking torch would show."""

import collections
import weakref

import pytest
import torch

from opforge.ops.runtime import bucket, describe

CHANGES = {
    "new memory": lambda t: setattr(t, "data", t.clone()),
    "another dtype": lambda t: setattr(t, "data", t.view(torch.int32)),
    "transposed": lambda t: t.transpose_(0, 1),
    "last sizes swapped": lambda t: t.transpose_(-1, -2),
    "another offset": lambda t: t.as_strided_(t.shape, t.stride(), 1),
    "one more dimension": lambda t: t.unsqueeze_(-1),
    "resized": lambda t: t.resize_(1, *t.shape[1:]),
    "another storage": lambda t: t.set_(t.clone().untyped_storage(), 0, t.shape),
    "storage shrunk": lambda t: t.untyped_storage().resize_(4),
    "storage grown": lambda t: t.untyped_storage().resize_(1 << 20),
    "storage shared": lambda t: t.share_memory_(),
    "negated lazily": lambda t: torch._C._set_neg(t, True),
    "swapped": lambda t: torch.utils.swap_tensors(t, t.clone()),
}


def tensor_of(shape):
    return torch.empty(0).set_(torch.zeros(100).untyped_storage(), 0, shape)


@pytest.fixture
def reader(describer):
    return bucket.reader()


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 1, 2, 2), (2, 2, 1, 1, 2, 2)], ids=len)
@pytest.mark.parametrize("at", [0, 9, 10, 19])
def test_a_seal_breaks_at_every_change(reader, change, shape, at):
    tensors = [tensor_of(shape) for _ in range(20)]
    arguments = tensors[:10], [{"slot": each} for each in tensors[10:]], ["slot"]
    known = reader.describe(*arguments)
    seal = reader.confirm(*arguments, known, 0)
    assert seal and reader.confirm(*arguments, known, seal) == seal
    CHANGES[change](tensors[at])
    assert not reader.confirm(*arguments, known, seal)


def test_memory_that_a_lazy_clone_shares_is_not_written(reader):
    tensor = torch.zeros(100)
    known = reader.describe([tensor], [], [])
    seal = reader.confirm([tensor], [], [], known, 0)
    clone = torch._lazy_clone(tensor)
    assert not reader.confirm([tensor], [], [], known, seal)
    assert tensor.data_ptr() != clone.data_ptr()


def test_a_change_that_does_not_matter_keeps_the_description(reader):
    tensor = torch.zeros(100)
    known = reader.describe([tensor], [], [])
    seal = reader.confirm([tensor], [], [], known, 0)
    assert reader.confirm([tensor.requires_grad_()], [], [], known, seal) not in (0, seal)


@pytest.mark.parametrize(
    "state", [None, {}, {"slot": 1.0}, {"slot": None}, {"slot": torch.zeros(3).to_sparse()}], ids=str
)
def test_what_is_no_longer_a_dense_tensor_is_not_confirmed(reader, state):
    tensors, states = [torch.zeros(3)], [{"slot": torch.zeros(3)}]
    known = reader.describe(tensors, states, ["slot"])
    seal = reader.confirm(tensors, states, ["slot"], known, 0)
    try:
        is_confirmed = reader.confirm(tensors, [state], ["slot"], known, seal)
    except describe.UNDESCRIBABLE:
        is_confirmed = False
    assert not is_confirmed


def test_a_seal_spares_the_description(reader):
    tensors = [torch.zeros(2, 2, 2, 2, 2)]
    seal = reader.confirm(tensors, [], [], reader.describe(tensors, [], []), 0)
    assert reader.confirm(tensors, [], [], None, seal) == seal


class ByName(dict):
    """As some libraries' wrappers of `optimizer.state`, whose entries are not the dictionary's own."""

    def get(self, key):
        return {"wrapped": self[key]}

    def values(self):
        return map(self.get, self)


@pytest.mark.parametrize("kind", [dict, lambda items: collections.defaultdict(dict, items), ByName])
@pytest.mark.parametrize("order", ["kept", "reversed", "last two swapped", "with a stranger"])
def test_gradients_and_state_are_found_in_any_order(reader, kind, order):
    params = [torch.zeros(2, requires_grad=True) for _ in range(40)]
    for param in params[::3]:
        param.grad = torch.ones(2)
    keys = {
        "kept": params,
        "reversed": params[::-1],
        "last two swapped": [*params[:-2], params[-1], params[-2]],
        "with a stranger": [*params[:20], torch.zeros(2), *params[20:]],
    }[order]
    state = kind((key, {"owner": id(key)}) for key in keys)
    grads, states = reader.grads_and_states(params, state)
    assert list(map(id, grads)) == [id(param.grad) for param in params]
    assert states == [state.get(param) for param in params]


def test_gathering_keeps_no_reference_and_passes_errors_on(reader):
    params = [torch.zeros(2, requires_grad=True) for _ in range(40)]
    params[0].grad, state = torch.ones(2), {params[0]: {}}
    assert reader.grads_and_states(params, state)[1] == [{}] + [None] * 39
    grad = weakref.ref(params[0].grad)
    params[0].grad = None
    assert grad() is None
    with pytest.raises(AttributeError, match="grad"):
        reader.grads_and_states([*params, "no tensor", *params], state)


def test_versions_advance_as_in_python(reader):
    def versions_after(count_changes):
        with torch.inference_mode():
            without_a_counter = torch.zeros(2)
        base = torch.zeros(4)
        params = [torch.nn.Parameter(torch.zeros(2)), torch.zeros(2), base[:2], base[2:], without_a_counter]
        count_changes(params, [base, None, base, base, base])
        return [each._version for each in (*params[:2], base)]

    assert versions_after(reader.count_changes) == versions_after(describe.IN_PYTHON.count_changes) == [1, 0, 2]
