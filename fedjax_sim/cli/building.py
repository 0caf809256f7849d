"""Builds the experiment, and a sweep's grids, from the flags."""

import ast
import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fedjax_sim.cli import slots, values
from fedjax_sim.cli.values import Source
from fedjax_sim.core.errors import InputError, brief
from fedjax_sim.core.part import Part, builtin_parts, hints
from fedjax_sim.experiment import Experiment
from fedjax_sim.storage import folder, manifest, records
from fedjax_sim.tasks import Task

UNION = "or"
_TABLE_FILE = re.compile(r"[^=]*\.(csv|tsv|xlsx|parquet)", re.IGNORECASE)
_OF_ONE_PART = re.compile(r"\s*\(?([A-Z]\w*)\.")

Flags = Mapping[str, Any]
Grid = dict[tuple[str, ...], list[tuple[Any, ...]]]


class Written(NamedTuple):
    """The flag that sets a path, and the text of its value, or of each value of an axis."""

    flag: str
    texts: list[str]


ByPath = Mapping[str, Written]


@contextlib.contextmanager
def _blamed_on(flag: str) -> Iterator[None]:
    """Puts a flag's name in front of any complaint about its value, unless another's is there."""
    try:
        yield
    except InputError as error:
        if str(error).startswith("--"):
            raise
        raise InputError(f"{flag}: {error}") from error


def saved_in_x64(config: str) -> bool:
    """Whether a saved run was made in float64. This is needed before any of its code is imported."""
    environment = manifest.read(folder.manifest_file(config)).get("environment")
    return isinstance(environment, dict) and environment.get("x64") is True


def experiment(flags: Flags) -> Experiment:
    """The config, or else the defaults, with the other flags' changes made all at once."""
    if flags.get("trust_code"):
        slots.search_current_folder()
    if "config" in flags:
        base = records.read_experiment(flags["config"], flags.get("trust_code", False))
    else:
        base = Experiment(task=slots.DEFAULT_TASK())
    changes = _changes(flags)
    first, *others = (_columns(shared) for shared, _ in _groups(flags))
    # Every cell replaces these, so their first values may stand in for arguments that a part must have.
    swept = {path: first[path] for path in first if all(path in other for other in others)}
    chosen = _values(changes, base, swept)
    return base.replace({path: value for path, (value,) in chosen.items()})


def grids(flags: Flags, base: Experiment) -> list[Grid]:
    """The grids whose union the sweep runs."""
    return [grid for axes in _groups(flags) for grid in _by_part(*axes, base, _changes(flags))]


def _groups(flags: Flags) -> list[tuple[list[str], list[str]]]:
    """For each grid of the union, the axes for all its cells, and those for one part, as `FedProx.mu`."""
    groups: list[tuple[list[str], list[str]]] = [([], [])]
    for axis in flags.get("sweep", ()):
        if axis.strip().lower() == UNION:
            groups.append(([], []))
        else:
            groups[-1][bool(_OF_ONE_PART.match(axis))].append(axis)
    if len(groups) > 1 and not all(map(any, groups)):
        raise InputError(f"--sweep={UNION} joins two grids; put a --sweep=path=values on each side of it.")
    return groups


def _by_part(shared: Sequence[str], apart: Sequence[str], base: Experiment, changes: ByPath) -> list[Grid]:
    """The grid of the shared axes; or one for each swept part, if some have axes of their own."""
    grid = _grid(shared, base, changes, {path.lower(): one for path, one in _columns(apart).items()})
    own = [(found[1], axis) for axis in apart if (found := _OF_ONE_PART.match(axis))]
    if not own:
        return [grid]
    swept = {key: [type(row[0]).__name__.lower() for row in grid[key]] for key in grid if len(key) == 1}
    keys = [key for key, kinds in swept.items() if any(name.lower() in kinds for name, _ in own)]
    for name, axis in own:
        if len(keys) != 1 or name.lower() not in swept[keys[0]]:
            raise InputError(
                f"--sweep={axis} is for the cells with {name}, and all such parts must be on one axis and "
                f"no other; add {name} to one, as in --sweep=algorithm=FedAvg,FedProx."
            )
    (key,), grids = keys, []
    for row, kind in zip(grid[key], swept[key], strict=True):
        mine = [
            re.sub(rf"\b{name}\.(?=[^=]*=)", f"{key[0]}.", axis) for name, axis in own if name.lower() == kind
        ]
        # A part's own axis takes the place of the shared one with that path.
        grids.append(grid | {key: [row]} | _grid(mine, base.replace({key[0]: row[0]}), changes, {}))
    return grids


def _changes(flags: Flags) -> dict[str, Written]:
    """The paths that flags set for every run."""
    given = {name: path for name, path in slots.flag_paths().items() if name in flags}
    changes = {path: Written(f"--{name}", [flags[name]]) for name, path in given.items()}
    for assignment in flags.get("set", ()):
        path, text = _split(assignment, "--set=algorithm.lr=0.1")
        changes[path] = Written(f"--set={path}", [text])
    return changes


def _values(written: ByPath, base: Experiment, later: ByPath) -> dict[str, list[Any]]:
    """The values at each path. Those of `later` are put in afterwards, and may complete a part."""
    chosen: dict[str, list[Any]] = {}
    others = {**later, **written}
    for path in sorted(written, key=lambda path: path.count(".")):
        flag, texts = written[path]
        if flag[2:] in slots.TASK_FLAGS:
            with _blamed_on(flag):
                _require_slot(chosen.get("task", [base.task])[0], flag[2:])
        hint = _hint_at(path, base, chosen)
        chosen[path] = [_value(path, flag, text, hint, others) for text in texts]
    return chosen


def _value(path: str, flag: str, text: str, hint: Any, others: ByPath) -> Any:
    """One value. A part that cannot be made alone, as `Regression` without data, gets others' arguments."""

    def more(cls: type[Part]) -> dict[str, Any]:
        return {
            name: _value(f"{path}.{name}", given.flag, given.texts[0], own, others)
            for name, own in hints(cls).items()
            if (given := others.get(f"{path}.{name}") or others.get(f"{cls.__name__}.{name}".lower()))
        }

    with _blamed_on(flag):
        if path == "task.data" and _TABLE_FILE.fullmatch(text.strip()):
            raise InputError(
                "A table needs its label's column, and its client's or else a --partition; write "
                f"""--data='Table(path="{text.strip()}", label="COLUMN", client="COLUMN")'."""
            )
        return values.read(text, hint, more)


def _split(assignment: str, example: str) -> tuple[str, str]:
    path, equals, text = assignment.partition("=")
    if not equals or not path.strip():
        flag = example.partition("=")[0]
        raise InputError(f"{flag} cannot be {brief(assignment)}; give a path and =, as in {example}.")
    return path.strip(), text


def _require_slot(task: Any, name: str) -> None:
    def has(cls: type[Part]) -> bool:
        return bool(slots.bases(hints(cls).get(name))) or (name != "data" and name in hints(cls))

    if isinstance(task, Task) and not has(type(task)):
        others = [cls.__name__ for cls in builtin_parts(Task) if has(cls)]
        raise InputError(
            f"The task {type(task).__name__} has no {name} slot; leave the flag out, or "
            f"use --task={' or '.join(others)}."
        )


def _hint_at(path: str, base: Experiment, chosen: Mapping[str, Sequence[Any]]) -> Any:
    """The annotation at a path, where `chosen` has the values that other flags put at the paths above it.

    A path that does not exist takes any text, so that the complaint is about the path and not the value.
    """
    nodes: Sequence[Any] = [base]
    hint: Any = Experiment
    steps = path.split(".")
    for depth, name in enumerate(steps, 1):
        parts = [node for node in nodes if isinstance(node, Part) and name in hints(type(node))]
        dicts = [node for node in nodes if isinstance(node, Mapping)]
        found = [hints(type(part))[name] for part in parts] + [values.entry_hint(hint) for _ in dicts]
        hint = values.union(found or [str])
        below = [getattr(part, name) for part in parts] + [node.get(name) for node in dicts]
        nodes = chosen.get(".".join(steps[:depth]), below)
    return hint


def _grid(axes: Sequence[str], base: Experiment, changes: ByPath, later: ByPath) -> Grid:
    columns = _columns(axes)
    for swept, (path, (flag, (text,))) in itertools.product(columns, changes.items()):
        if path.startswith(f"{swept}."):
            raise InputError(
                f"--sweep={swept}: Each cell gets a whole new {swept}, so {flag} would be lost; write it as "
                f"--sweep={path}={text}."
            )
    chosen = _values(columns, base, later)
    return {paths: list(zip(*(chosen[path] for path in paths), strict=True)) for paths, _ in map(_axis, axes)}


def _axis(axis: str) -> tuple[tuple[str, ...], str]:
    """The paths of a `--sweep`, and the text of its values."""
    names, text = _split(axis, "--sweep=algorithm.lr=0.1,0.3")
    return tuple(path.strip() for path in names.strip("()").split(",")), text


def _columns(axes: Sequence[str]) -> dict[str, Written]:
    columns: dict[str, Written] = {}
    for paths, text in map(_axis, axes):
        with _blamed_on(f"--sweep={','.join(paths)}"):
            source = Source(text)
            rows = [_row(item, paths, source) for item in source.items()]
            if not rows:
                raise InputError("The list is empty; give at least one value.")
            for place, path in enumerate(paths):
                if path in columns:
                    raise InputError(f"{path} is in one grid twice; list all its values in one --sweep.")
                columns[path] = Written(f"--sweep={path}", [source.text(row[place]) for row in rows])
    return columns


def _row(item: ast.expr, paths: Sequence[str], source: Source) -> list[ast.expr]:
    if len(paths) == 1:
        return [item]
    if not isinstance(item, ast.Tuple | ast.List) or len(item.elts) != len(paths):
        raise InputError(
            f"These paths move together, so {brief(source.text(item))} is no entry for them; write each "
            f"entry as ({', '.join(paths)})."
        )
    return item.elts
