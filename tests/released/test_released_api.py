"""Every call that the API of commit 8925844 allowed, as api.json records it, still means the same."""

import json
from pathlib import Path

import pytest
from api_surface import command_words, parameters_of, resolve

API = json.loads(Path(__file__).with_name("api.json").read_text())
IN_THE_CHANGELOG = {
    "opforge.integrations.transformers:use_optimizer": ["optimizer_class=<class 'opforge.ops.adam.AdamW'>"],
}


def breaks(released, present):
    """The parameters that would make an old call fail, or change its meaning."""

    def positional(parameters):
        return [each for each in parameters if each[0] not in ":*"]

    def serves(old, new):
        kept = (old, old.lstrip("/:"))  # a parameter may come to be passed both ways
        return new in kept or new.partition("=")[0] in kept  # and may gain a default

    slots = positional(present)
    moved = [old for at, old in enumerate(positional(released)) if at >= len(slots) or not serves(old, slots[at])]
    lost = [old for old in released if old[0] in ":*" and not any(serves(old, new) for new in present)]
    required = [new for new in present if "=" not in new and new[0] != "*"]
    return moved + lost + [new for new in required if not any(serves(old, new) for old in released)]


@pytest.mark.parametrize(
    ("present", "broken"),
    [
        (lambda a, b=1, *, c=2, **more: None, []),
        (lambda a=0, b=1, c=2, d=3, *, e=4, **more: None, []),
        (lambda a, d=3, b=1, *, c=2, **more: None, ["b=1"]),
        (lambda a, b=2, *, c=2, **more: None, ["b=1"]),
        (lambda a, *, b=1, c=2, **more: None, ["b=1"]),
        (lambda a, /, b=1, *, c=2, **more: None, ["a", "/a"]),
        (lambda a, b=1, *, c=2, d, **more: None, [":d"]),
        (lambda a, b=1: None, [":c=2", "**"]),
    ],
)
def test_only_optional_additions_pass_as_compatible(present, broken):
    assert breaks(["a", "b=1", ":c=2", "**"], parameters_of(present)) == broken


def test_aliases_name_the_same_thing():
    assert [path for path, home in API["aliases"].items() if resolve(path) is not resolve(home)] == []


@pytest.mark.parametrize("path", API["signatures"])
def test_a_signature_is_kept(path, monkeypatch):
    monkeypatch.setenv("OPFORGE_FALLBACK", "always")  # load() then builds nothing
    assert breaks(API["signatures"][path], parameters_of(resolve(path))) == IN_THE_CHANGELOG.get(path, [])


@pytest.mark.parametrize("path", API["bases"])
def test_a_class_keeps_its_bases_and_all_their_members(path):
    cls, owner = resolve(path), path
    assert issubclass(cls, resolve(API["bases"][path]))
    while owner in API["bases"]:
        for name, parameters in API["members"].get(owner, {}).items():
            assert hasattr(cls, name)
            assert parameters is None or breaks(parameters, parameters_of(getattr(cls, name))) == [], name
        owner = API["bases"][owner]


def test_constants_keep_their_values():
    assert json.loads(json.dumps({path: resolve(path) for path in API["values"]})) == API["values"]


@pytest.mark.parametrize("command", API["commands"])
def test_a_command_keeps_its_flags(command):
    assert set(command_words(command)) >= set(API["commands"][command])
