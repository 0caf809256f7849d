"""Where each kind of part goes in an experiment, and which part or user's object a name stands for."""

import collections
import functools
import importlib.util
import pathlib
import re
import sys
import typing
from collections.abc import Iterator
from typing import Annotated, Any

from fedjax_sim.core.arguments import ArrayTree, alternatives, describe
from fedjax_sim.core.description import import_code
from fedjax_sim.core.errors import InputError, brief, suggest
from fedjax_sim.core.part import Part, builtin_parts, hints
from fedjax_sim.experiment import Experiment
from fedjax_sim.tasks import Classification

DEFAULT_TASK = Classification
TASK_FLAGS = ("data", "partition", "model", "validation_fraction")


def kinds(hint: Any) -> list[Any]:
    """The members of a union annotation, without the limits that `Annotated` puts on them."""
    found = []
    for one in alternatives(hint):
        is_limited = typing.get_origin(one) is Annotated and one is not ArrayTree
        found += kinds(typing.get_args(one)[0]) if is_limited else [one]
    return found


def bases(hint: Any) -> list[type[Part]]:
    """The kinds of part that an annotation accepts."""
    return [kind for kind in kinds(hint) if isinstance(kind, type) and issubclass(kind, Part)]


def fitting(hint: Any) -> list[type[Part]]:
    """The library's parts that an annotation accepts."""
    return [cls for base in bases(hint) for cls in builtin_parts(base)]


def flag_paths() -> dict[str, str]:
    """The flags that describe an experiment, each with the path that it sets."""
    return {
        "task": "task",
        **{name: f"task.{name}" for name in TASK_FLAGS},
        **{name: name for name in hints(Experiment)},
    }


def spelling(path: str) -> str:
    """What to type in front of a value to put it at a path."""
    flags = {flag_path: name for name, flag_path in flag_paths().items()}
    return f"--{flags[path]}=" if path in flags else f"--set={path}="


def possible_paths() -> Iterator[tuple[str, Any]]:
    """The paths that the library's parts can have, shortest first, each with its annotation.

    A part that fits several places has its arguments listed under the first.
    """
    waiting: collections.deque[tuple[str, type[Part]]] = collections.deque([("", Experiment)])
    seen: set[type[Part]] = set()
    while waiting:
        prefix, cls = waiting.popleft()
        for name, hint in hints(cls).items():
            yield prefix + name, hint
            new = [part for part in fitting(hint) if part not in seen]
            waiting += [(f"{prefix}{name}.", part) for part in new]
            seen.update(new)


@functools.cache
def slots() -> dict[type[Part], list[str]]:
    """Each kind of part, with the paths where it fits. Those that have a flag come first."""
    found: dict[type[Part], list[str]] = {}
    for path, hint in possible_paths():
        for base in bases(hint):
            if path not in found.setdefault(base, []):
                found[base].append(path)
    order = list(dict.fromkeys([*flag_paths().values(), *(paths[0] for paths in found.values())]))
    return dict(sorted(found.items(), key=lambda slot: order.index(slot[1][0])))


def paths_for(cls: type[Part]) -> list[str]:
    """The paths where a part fits."""
    return [path for base, paths in slots().items() if issubclass(cls, base) for path in paths]


def search_current_folder() -> None:
    """Puts the current folder on Python's path. Call it only when the user has asked for their own code."""
    if str(pathlib.Path.cwd()) not in sys.path:
        sys.path.insert(0, str(pathlib.Path.cwd()))


def is_import_path(name: str) -> bool:
    """Whether a name is of the user's code, as `models.X` is if they have a `models.py`."""
    module, dot, _ = name.partition(".")
    if not dot or not _is_dotted(name) or module in ("fs", "fedjax_sim"):
        return False
    search_current_folder()
    is_also_ours = any(module == cls.module for cls in builtin_parts())
    return not is_also_ours or importlib.util.find_spec(module) is not None


def find(name: str, hint: Any) -> Any:
    """The class or object with this name, for an argument with this annotation."""
    if mistyped := re.fullmatch(r"(\w+)\.py(?:\.(\w+))?", name):
        raise InputError(f"An import path has no .py; write {mistyped[1]}.{mistyped[2] or 'MyClass'}.")
    found = import_code(name) if is_import_path(name) else _builtin(name, hint)
    cls = found if isinstance(found, type) else type(found)
    if issubclass(cls, Part) and hint is not Any and not issubclass(cls, tuple(bases(hint))):
        paths = paths_for(cls)
        fix = f"write {spelling(paths[0])}{name}" if paths else f"give {describe(hint)}"
        raise InputError(f"{cls.__name__} does not belong here; {fix}.")
    return found


def _builtin(name: str, hint: Any) -> type[Part]:
    """The library's part with this name in any letter case. Those that fit the annotation come first."""
    accepted = builtin_parts() if hint is Any else fitting(hint)
    last = name.rpartition(".")[2] if _is_dotted(name) else name
    for cls in accepted + builtin_parts():
        if cls.__name__.lower() == last.lower():
            return cls
    advice = suggest(last, [cls.__name__ for cls in accepted])
    if hint is not Any and not advice.startswith("did you mean"):
        advice = f"give {describe(hint)}."
    own = f" One of your own, in my_file.py, is my_file.{name}." if name.isidentifier() else ""
    raise InputError(f"There is no part {brief(name)}; {advice}{own}")


def _is_dotted(name: str) -> bool:
    return all(word.isidentifier() for word in name.split("."))
