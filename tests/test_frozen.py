import copy
import dataclasses
import inspect
import pickle
from dataclasses import field

import pytest

from gpulock.frozen import frozen, frozen_unique
from gpulock.lockfile.model import Build, Package


def define(decorator):
    @decorator
    class Base:
        name: str
        secret: str = field(default="", repr=False)

    @decorator
    class Derived(Base):
        sizes: tuple = field(default_factory=tuple)

    return Base, Derived


def behaviour(base, derived):
    one, same, other = derived("a", "s", (1,)), derived(sizes=(1,), secret="s", name="a"), derived("b")
    changed = dataclasses.replace(one, name="c")
    compared = [one == same, one == other, base("b") == other, one == "a", len({one, same, other})]
    return [*map(repr, (one, other, changed, base("a"))), dataclasses.asdict(changed), *compared]


@pytest.mark.parametrize(("ours", "compares"), [(frozen, True), (frozen_unique, False)])
def test_they_behave_as_the_standard_ones(ours, compares):
    base, derived = define(ours)
    assert list(inspect.signature(derived).parameters) == ["name", "secret", "sizes"]
    assert behaviour(base, derived) == behaviour(*define(dataclasses.dataclass(frozen=True, eq=compares)))
    with pytest.raises(dataclasses.FrozenInstanceError):
        derived("a").name = "b"
    with pytest.raises(TypeError, match="name"):
        derived()


def test_they_can_be_copied_and_sent_to_another_process():
    package = Package("a", "1", build=Build(env={"X": "1"}))
    assert pickle.loads(pickle.dumps(package)) == copy.deepcopy(package) == package
    assert Build().env is not Build().env
