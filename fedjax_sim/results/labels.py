"""Short labels that tell the values of a swept path apart."""

import collections
import dataclasses
import itertools
import numbers
import os
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_sim.core.part import Part, fingerprint
from fedjax_sim.results.unread import UnreadSetting

_MOST_LISTED = 20


def is_number(value: Any) -> bool:
    """Whether a value has a place on a number line."""
    return isinstance(value, (float, int, numbers.Real)) and not isinstance(value, bool)


def is_scalar(value: Any) -> bool:
    """Whether a table can hold a value as it is."""
    return value is None or isinstance(value, (float, int, str, numbers.Real))


def unboxed(value: Any) -> Any:
    """A NumPy or JAX scalar as Python's own."""
    return np.asarray(value).item() if getattr(value, "shape", None) == () else value


def below(name: str, paths: Collection[str]) -> list[str]:
    """The paths that lie below `name`, starting from there."""
    return [path.removeprefix(f"{name}.") for path in paths if path.startswith(f"{name}.")]


def identity(value: Any, hidden: Collection[str] = ()) -> Any:
    """A key that equal values share. The paths in `hidden` have their own columns, and do not count."""
    if isinstance(value, (float, int, str)):
        return value
    if isinstance(value, np.ndarray):
        return np.ndarray, fingerprint(value)
    if isinstance(value, list | tuple):
        return tuple(map(identity, value))
    if isinstance(value, Part) and not hidden:
        return value
    if (children := _children(value, hidden)) is not None:
        keys = frozenset((name, identity(child, below(name, hidden))) for name, child in children.items())
        return type(value), keys
    return value if isinstance(value, Hashable) else (type(value), id(value))


def labels(values: Sequence[Any], hidden: Collection[str] = ()) -> list[str]:
    """A label for each value. Values share one only if they are equal."""
    objects = {id(value): value for value in values}
    keys = {place: identity(value, hidden) for place, value in objects.items()}
    distinct = {keys[id(value)]: value for value in values}
    drafts = {key: _draft(value) for key, value in distinct.items()}
    examples = {type(value): value for value in distinct.values()}
    kinds = [kind for kind, value in examples.items() if _children(value, hidden) is not None]
    for kind in kinds:
        alike = {key: value for key, value in distinct.items() if type(value) is kind}
        drafts.update(zip(alike, _calls(list(alike.values()), hidden), strict=True))
    repeats = collections.Counter(drafts.values())
    taken, counters = set(repeats), {draft: itertools.count(1) for draft in repeats if repeats[draft] > 1}
    for key, draft in drafts.items():
        if repeats[draft] > 1:
            numbered = (f"{draft} #{number}" for number in counters[draft])
            drafts[key] = repr(key) if is_number(key) else next(t for t in numbered if t not in taken)
            taken.add(drafts[key])
    return [drafts[keys[id(value)]] for value in values]


def listed(texts: Iterable[str]) -> str:
    """The distinct texts, for a message. Of many it has the first, the last and their number."""
    distinct = list(dict.fromkeys(texts))
    if len(distinct) <= _MOST_LISTED:
        return ", ".join(distinct)
    return f"{', '.join(distinct[: _MOST_LISTED - 1])}, ..., {distinct[-1]} ({len(distinct):,} in all)"


def _children(value: Any, hidden: Collection[str]) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return {str(name): child for name, child in value.items() if name not in hidden}
    if not dataclasses.is_dataclass(value) or isinstance(value, type | UnreadSetting):
        return None
    # Flax adds `parent` to every module; it is no argument of the user's.
    names = [f.name for f in dataclasses.fields(value) if isinstance(value, Part) or f.name != "parent"]
    return {name: getattr(value, name) for name in names if name not in hidden}


def _calls(alike: Sequence[Any], hidden: Collection[str]) -> list[str]:
    """Labels for values of one class: its name, and the arguments in which they differ."""
    children = [_children(value, hidden) or {} for value in alike]
    is_dict = isinstance(alike[0], Mapping)
    shown: list[list[str]] = [[] for _ in alike]
    for name in dict.fromkeys(name for each in children for name in each):
        column = [each.get(name) for each in children]
        texts = labels(column, below(name, hidden))
        if len(set(texts)) > 1 or (is_dict and len(alike) == 1):
            for arguments, child, text in zip(shown, column, texts, strict=True):
                if child is not None:
                    arguments.append(f"{name}={text}")
    if is_dict:
        return ["{" + ", ".join(arguments) + "}" for arguments in shown]
    kind = type(alike[0]).__name__
    return [f"{kind}({', '.join(arguments)})" if arguments else kind for arguments in shown]


def _draft(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e7 else f"{value:.4g}"
    if is_scalar(value) or isinstance(value, UnreadSetting | os.PathLike):
        return str(value)
    if isinstance(value, np.ndarray):
        if value.ndim == 1 and value.size <= 4:
            return f"[{', '.join(map(_draft, value.tolist()))}]"
        return f"array {'x'.join(map(str, value.shape))}"
    if isinstance(value, list | tuple):
        if len(value) > 6:
            return f"({_draft(value[0])}, {_draft(value[1])}, ..., {_draft(value[-1])})"
        return f"({', '.join(map(_draft, value))}{',' * (len(value) == 1)})"
    return getattr(value, "__name__", type(value).__name__)
