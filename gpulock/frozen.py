"""Frozen dataclasses that cost little to define.

`dataclass(frozen=True)` compiles six methods for each class as its module is imported, which over the seventy classes
of a command took a third of its start. Here only `__init__` is compiled, at its first use. The classes are still
dataclasses to `replace`, `asdict` and type checkers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):  # `typing` has it from Python 3.11
        return lambda decorator: decorator


T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """Equal when their fields are."""
    made: Any = frozen_unique(cls)
    values = attrgetter(*(each.name for each in fields(made)))
    made.__eq__ = lambda self, other: values(self) == values(other) if type(other) is type(self) else NotImplemented
    made.__hash__ = lambda self: hash(values(self))
    return cls


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def frozen_unique(cls: type[T]) -> type[T]:
    """Compared by identity."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would work one out from the signature
    made: Any = dataclass(init=False, repr=False, eq=False)(cls)
    made.__init__, made.__repr__ = _CompiledOnUse(cls), _shown
    made.__setattr__ = made.__delattr__ = _refuse
    return cls


class _CompiledOnUse:
    def __init__(self, cls: Any) -> None:
        self._cls = cls

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        self._cls.__init__ = initialiser = _initialiser(self._cls)
        return initialiser.__get__(instance, owner)


def _initialiser(cls: Any) -> Callable[..., None]:
    names: dict[str, Any] = {"_MISSING": MISSING}
    parameters, lines = ["self"], ["_own = self.__dict__"]
    for each in fields(cls):
        name = value = each.name
        if each.default_factory is not MISSING:
            names[f"_{name}"], value = each.default_factory, f"_{name}() if {name} is _MISSING else {name}"
            parameters.append(f"{name}=_MISSING")
        else:
            names[f"_{name}"] = each.default
            parameters.append(name if each.default is MISSING else f"{name}=_{name}")
        lines.append(f"_own[{name!r}] = {value}")
    exec(f"def __init__({', '.join(parameters)}): {'; '.join(lines)}", names)
    initialiser: Callable[..., None] = names["__init__"]
    initialiser.__qualname__ = f"{cls.__qualname__}.__init__"
    return initialiser


def _shown(self: Any) -> str:
    parts = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(parts)})"


def _refuse(self: object, name: str, *_: object) -> NoReturn:
    raise FrozenInstanceError(f"cannot change {name!r} of a {type(self).__qualname__}")
