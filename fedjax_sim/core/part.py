"""A part: a frozen dataclass with checked keyword arguments, which is also a JAX pytree."""

import dataclasses
import functools
import hashlib
import inspect
import typing
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, NoReturn, Self, TypeVar, dataclass_transform

import jax
import numpy as np

from fedjax_sim.core import arguments
from fedjax_sim.core.errors import ArgumentError, InputError, brief, suggest

T = TypeVar("T")
P = TypeVar("P", bound="Part")

_DEFINED: dict[str, type["Part"]] = {}
_HINTS: dict[type["Part"], dict[str, Any]] = {}


def argument(
    *, default: Any = dataclasses.MISSING, traced: bool | None = None, personal: bool = False
) -> Any:
    """Declares a part's argument where `name: type = default` does not say enough.

    Args:
        default: the value when none is given.
        traced: whether one compiled program serves all its values. By default floats, arrays and parts
            are traced, and whole numbers, text and the rest are not.
        personal: it holds a user's data, which a saved run keeps as a fingerprint unless asked.
    """
    return dataclasses.field(default=default, metadata={"traced": traced, "personal": personal})


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(argument,))
class Part:
    """One choice in an experiment. Subclasses list their arguments as annotated class attributes.

    The base class of a slot names the module that exports its parts: `class Task(Part, module="tasks")`.
    """

    module: ClassVar[str] = ""
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls, module: str | None = None) -> None:
        if module is not None:
            cls.module = module
        inherited = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
        for name in (vars(cls).keys() & inherited) - inspect.get_annotations(cls).keys():
            raise InputError(
                f"{cls.__name__} sets the argument {name} with no type; write `{name}: TYPE = ...`."
            )
        dataclasses.dataclass(init=False, repr=False, eq=False, frozen=True, kw_only=True)(cls)
        cls.__setattr__ = _refuse_change  # type: ignore[method-assign, assignment]
        jax.tree_util.register_pytree_node(cls, _flatten, functools.partial(_unflatten, cls))
        cls.__signature__ = inspect.Signature([_parameter(f) for f in dataclasses.fields(cls)])  # type: ignore[attr-defined]
        if module is None and not cls.__name__.startswith("_"):
            _DEFINED[cls.saved_name()] = cls

    def __init__(self, *positional: Any, **given: Any) -> None:
        cls = type(self)
        fields = _fields(cls)
        if positional:
            example = f"{next(iter(fields))}=..." if fields else ""
            raise ArgumentError(f"{cls.__name__} takes arguments by name; write {cls.__name__}({example}).")
        for name in given:
            cls.require_argument(name)
        for name, field in fields.items():
            value = given[name] if name in given else _default(field)
            if value is dataclasses.MISSING:
                wanted = arguments.describe(hints(cls)[name])
                raise ArgumentError(f"{cls.__name__} needs the argument {name}; give it {wanted}.")
            vars(self)[name] = cls._conform(name, value)
        self.check()

    def check(self) -> None:
        """Raises `InputError` if the arguments do not fit together. Never runs inside a trace."""

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for some arguments."""
        return changed(self, changes)

    @classmethod
    def require_argument(cls, name: str) -> None:
        """Raises `ArgumentError`, with the nearest name, unless the part has this argument."""
        if name not in hints(cls):
            untyped = name in vars(cls) and not cls.is_builtin()
            fix = f"give it a type, as in `{name}: float = ...`." if untyped else suggest(name, hints(cls))
            raise ArgumentError(f"{cls.__name__} has no argument {name!r}; {fix}")

    @classmethod
    def is_builtin(cls) -> bool:
        """Whether the library defines this part, and not a user."""
        return cls.__module__.partition(".")[0] == "fedjax_sim"

    @classmethod
    def saved_name(cls) -> str:
        """The name in saved files: `algorithms.FedAvg` for ours, and `module:Class` for a user's."""
        if cls.is_builtin():
            return f"{cls.module}.{cls.__name__}".lstrip(".")
        return f"{cls.__module__}:{cls.__qualname__}"

    @classmethod
    def wanted(cls) -> str:
        """What an argument of this type accepts, for a message."""
        return f"a part of fs.{cls.module} ({', '.join(part.__name__ for part in builtin_parts(cls))})"

    @classmethod
    def _conform(cls, name: str, value: Any) -> Any:
        label = f"{cls.__name__}'s {name}"
        if isinstance(value, type) and issubclass(value, Part):
            raise InputError(f"{label} is the class {value.__name__}; call it, as {value.__name__}().")
        try:
            return arguments.conform(value, hints(cls)[name])
        except arguments.Mismatch:
            wanted = arguments.describe(hints(cls)[name])
            raise InputError(f"{label} cannot be {brief(value)}; give it {wanted}.") from None

    @functools.cached_property
    def _identity(self) -> tuple[type, Hashable]:
        return type(self), _hashable(values(self))

    @functools.cached_property
    def _untraced(self) -> "_Untraced":
        return _Untraced(self)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Part) and self._identity == other._identity)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        shown = (f"{name}={show(value)}" for name, value in changed_values(self).items())
        return f"{type(self).__name__}({', '.join(shown)})"


_ATOMS = (Part, float, int, str)


def hints(cls: type[Part]) -> dict[str, Any]:
    """The annotation of each of a part's arguments."""
    if cls not in _HINTS:
        annotations = typing.get_type_hints(cls, include_extras=True)
        _HINTS[cls] = {field.name: annotations[field.name] for field in dataclasses.fields(cls)}
    return _HINTS[cls]


def values(part: Part) -> dict[str, Any]:
    """A part's arguments by name."""
    own = vars(part)
    return {name: own[name] for name in _fields(type(part))}


def changed(part: P, changes: Mapping[str, Any]) -> P:
    """A checked copy with other values. It conforms only those, since a sweep makes one for each run."""
    cls = type(part)
    if cls.__init__ is not Part.__init__:
        return cls(**{**values(part), **changes})
    copy = object.__new__(cls)
    vars(copy).update(values(part))
    for name, value in changes.items():
        cls.require_argument(name)
        vars(copy)[name] = cls._conform(name, value)
    copy.check()
    return copy


@functools.cache
def _fields(cls: type[Part]) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls)}


def changed_values(part: Part) -> dict[str, Any]:
    """The arguments that are not at their defaults."""
    return {
        field.name: getattr(part, field.name)
        for field in dataclasses.fields(part)
        if not same(getattr(part, field.name), _default(field))
    }


def same(first: Any, second: Any) -> bool:
    """Whether two values of an argument are equal, with arrays compared by their contents."""
    if isinstance(first, np.ndarray) != isinstance(second, np.ndarray):
        return False
    return _hashable(first) == _hashable(second)


def show(value: Any) -> str:
    """An argument's value as it would be typed; a large array by its shape."""
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= 16 else f"<array {'x'.join(map(str, value.shape))}>"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {show(item)}" for key, item in value.items()) + "}"
    return value.__qualname__ if inspect.isroutine(value) else repr(value)


def builtin_parts(base: type[Part] = Part) -> list[type[Part]]:
    """The library's parts that can stand where `base` is asked for."""
    return [cls for cls in _DEFINED.values() if cls.is_builtin() and issubclass(cls, base)]


def defined_part(saved_name: str) -> type[Part] | None:
    """The class with this saved name, if this process has defined it."""
    return _DEFINED.get(saved_name)


def fingerprint(array: np.ndarray) -> str:
    """The SHA-256 of an array's type, shape and contents."""
    plain = np.ascontiguousarray(array.astype(str) if array.dtype.kind in "OMm" else array)
    digest = hashlib.sha256(f"{plain.dtype.str}{plain.shape}".encode())
    digest.update(plain.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def returned(value: Any, kind: type[T], part: Part, method: str) -> T:
    """What a part's method returned. Raises `InputError` unless it is of this kind."""
    if not isinstance(value, kind):
        found = "an array" if isinstance(value, jax.Array) else type(value).__name__.removesuffix("Type")
        raise InputError(f"{type(part).__name__}.{method} returned {found}; return a {kind.__name__}.")
    return value


def _refuse_change(part: Part, name: str, value: Any) -> NoReturn:
    raise dataclasses.FrozenInstanceError(
        f"Cannot set {name}, as {type(part).__name__} is frozen; declare an argument as `{name}: TYPE = ...` "
        "in the class, change one with replace(), and keep an algorithm's state in its Server or Report."
    )


def _hashable(value: Any) -> Hashable:
    if value is None or isinstance(value, _ATOMS):
        return value
    if isinstance(value, np.ndarray):
        return "array", fingerprint(value)
    if isinstance(value, Mapping):
        return "dict", frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return value


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    default = _default(field)
    shown = inspect.Parameter.empty if default is dataclasses.MISSING else default
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=shown)


def _is_traced(field: dataclasses.Field[Any], value: Any) -> bool:
    declared = field.metadata.get("traced")
    return isinstance(value, float | np.ndarray | Part) if declared is None else declared


class _Untraced:
    """The arguments that a program is compiled for, as JAX's hashable record of a pytree node."""

    def __init__(self, part: Part) -> None:
        fields, given = _fields(type(part)), values(part)
        self.traced = tuple(name for name, value in given.items() if _is_traced(fields[name], value))
        self.values = {name: value for name, value in given.items() if name not in self.traced}
        self.key = _hashable(self.values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Untraced) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


def _flatten(part: Part) -> tuple[list[Any], _Untraced]:
    return [getattr(part, name) for name in part._untraced.traced], part._untraced


def _unflatten(cls: type[Part], untraced: _Untraced, children: Any) -> Part:
    # The children may be tracers, which no check can read, so this goes round `__init__`.
    part = object.__new__(cls)
    vars(part).update(untraced.values, _untraced=untraced)
    vars(part).update(zip(untraced.traced, children, strict=True))
    return part
