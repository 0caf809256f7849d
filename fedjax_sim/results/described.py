"""Reads experiments by path, also saved ones that cannot be rebuilt without a user's code or arrays."""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from fedjax_sim.core import paths
from fedjax_sim.core.description import Encoder, decode, encode
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.part import Part, defined_part, values
from fedjax_sim.storage import manifest


@dataclasses.dataclass(eq=False)
class UnreadExperiment:
    """An experiment's description, which is decoded when it is first asked for."""

    description: Any
    arrays: Mapping[str, np.ndarray]
    trust_code: bool

    @functools.cached_property
    def value(self) -> Any:
        return decode(self.description, self.arrays, self.trust_code)


@dataclasses.dataclass(frozen=True)
class UnreadSetting:
    """A swept value that is known only by its label in tables."""

    label: str
    description: Any = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return self.label


def describe(value: Any, encoder: Encoder, personal: bool = False) -> Any:
    """`encoder.encode`, except that a stand-in keeps the description that it was loaded with."""
    if isinstance(value, UnreadExperiment):
        encoder.arrays.update(value.arrays)
    if isinstance(value, UnreadExperiment | UnreadSetting):
        return value.description
    return encoder.encode(value, personal)


def without_data(experiment: Any, with_loss: bool, is_personal: bool, with_init: bool) -> Any:
    """As much of an experiment as it takes to apply its model. Of a saved one, no more is decoded."""
    if not isinstance(experiment, UnreadExperiment):
        return experiment
    whole = experiment.description
    stand_ins = getattr(defined_part(whole["task"]["part"]), "stand_ins", {})
    unused = {"metrics", "scores", *["loss"] * (not with_loss), *["init", "reinit"] * (not with_init)}
    task = {name: value for name, value in whole["task"].items() if name not in unused} | stand_ins
    parts = {"part": whole["part"], "task": task, "seed": whole["seed"]}
    # A user's own algorithm is imported only where it matters.
    if with_loss or is_personal or ":" not in whole["algorithm"]["part"]:
        parts["algorithm"] = whole["algorithm"]
    return decode(parts, experiment.arrays, experiment.trust_code)


def value_at(experiment: Any, path: str) -> Any:
    """The value at a path, or None if there is no such path. A label stands for one that is not rebuilt."""
    if not isinstance(experiment, UnreadExperiment):
        return paths.at_path(experiment, path)
    node = _node_at(experiment.description, path)
    try:
        return decode(node, experiment.arrays, experiment.trust_code)
    except InputError:
        return UnreadSetting(_label(node).rpartition(":")[2].rpartition(".")[2], node)


def names_at(experiment: Any, path: str) -> Collection[str]:
    """The names of the arguments of the part at a path, or the keys of the dict there."""
    if isinstance(experiment, UnreadExperiment):
        return _children(_node_at(experiment.description, path))
    found = paths.at_path(experiment, path)
    return values(found) if isinstance(found, Part) else found if isinstance(found, Mapping) else ()


def flattened(node: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each path in a description, with a text that tells its values apart."""
    for name, child in _children(node).items():
        yield prefix + name, _label(child)
        yield from flattened(child, f"{prefix}{name}.")


def _node_at(description: Any, path: str) -> Any:
    return functools.reduce(lambda node, name: _children(node).get(name), path.split("."), description)


def _children(node: Any) -> dict[str, Any]:
    match node:
        case {"part": str(kind)}:
            # An argument that a later version added was, in effect, at its default.
            return _defaults(kind) | {name: node[name] for name in node if name != "part"}
        case {"dict": dict(items)}:
            return items
    return {}


@functools.lru_cache
def _defaults(kind: str) -> dict[str, Any]:
    cls = defined_part(kind) if ":" not in kind else None  # A user's class may have changed since.
    arguments = inspect.signature(cls).parameters.values() if cls else ()
    return {one.name: encode(one.default) for one in arguments if one.default is not one.empty}


def _label(node: Any) -> str:
    match node:
        case {"part": str(name)} | {"code": str(name)}:
            return name
        case {"dict": dict(items)}:
            return "{" + ", ".join(sorted(items)) + "}"
        case {"object": str(name)}:
            return f"{name} #{manifest.digest(node)[:6]}"
        case dict() | list():
            return f"#{manifest.digest(node)[:6]}"
    return str(node)
