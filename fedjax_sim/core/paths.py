"""Reads and changes a tree of parts by dotted paths, such as `task.partition.alpha`."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

from fedjax_sim.core.errors import InputError, brief, suggest
from fedjax_sim.core.part import Part, changed, values

P = TypeVar("P", bound=Part)


def _children(node: Any) -> Mapping[str, Any]:
    if isinstance(node, Part):
        return values(node)
    if node is None or isinstance(node, (float, int, str)):
        return {}
    return node if isinstance(node, Mapping) else {}


def all_paths(node: Any) -> dict[str, Any]:
    """Every path below `node`, with its value."""
    found = {}
    for name, child in _children(node).items():
        found[str(name)] = child
        found.update({f"{name}.{path}": value for path, value in all_paths(child).items()})
    return found


def at_path(node: Any, path: str) -> Any:
    """The value at a path, or None if there is no such path."""
    for name in path.split("."):
        node = _children(node).get(name)
    return node


def with_paths(root: P, changes: Mapping[str, Any], made: dict[Hashable, Any] | None = None) -> P:
    """A copy of `root` with new values at some paths.

    A part is rebuilt once, with all its changes, so its checks see only the final values. Where one path
    lies below another, the lower one changes the new value of the upper.

    Calls that share `made` share the inner parts that they change alike. Their values must stay alive.
    """
    for path in changes:
        if not isinstance(path, str):
            raise InputError(f"{brief(path)} is not a path; write one as text, such as 'algorithm.lr'.")
    return _changed(root, changes, "", root, {} if made is None else made)


def _changed(
    node: Any, changes: Mapping[str, Any], prefix: str, root: Part, made: dict[Hashable, Any]
) -> Any:
    children, new = _children(node), {}
    below: dict[str, dict[str, Any]] = {}
    for path, value in changes.items():
        name, dot, rest = path.partition(".")
        if name not in children and name not in new and (dot or not isinstance(node, Mapping)):
            raise InputError(_no_such_path(prefix, path, node, root))
        if dot:
            below.setdefault(name, {})[rest] = value
        else:
            new[name] = value
    for name, inner in below.items():
        child = new[name] if name in new else children[name]
        key = id(child), *inner, *map(id, inner.values())
        if key not in made:
            made[key] = _changed(child, inner, f"{prefix}{name}.", root, made)
        new[name] = made[key]
    return changed(node, new) if isinstance(node, Part) else {**children, **new}


def _no_such_path(prefix: str, path: str, node: Any, root: Part) -> str:
    start = f"There is no path {prefix + path!r}"
    if not _children(node) and not isinstance(node, Part):
        return f"{start}, since {prefix[:-1]} is {brief(node)}; set {prefix[:-1]} to a part first."
    nearby = [prefix + inner for inner in all_paths(node)]
    elsewhere = [other for other in all_paths(root) if not other.startswith(prefix)]
    same_ending = [other for other in nearby + elsewhere if other.split(".")[-1] == path.split(".")[-1]]
    if same_ending:
        advice = f"did you mean {same_ending[0]!r}?"
    else:
        advice = suggest(path, all_paths(node)).replace("mean '", f"mean '{prefix}")
    return f"{start} in {type(node).__name__}; {advice}"
