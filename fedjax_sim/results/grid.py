"""A sweep's runs, grouped into cells by short labels for their swept values.

Tables, tuning and plots all read this one grouping.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import itertools
import numbers
import os
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fedjax_sim.core.errors import InputError, suggest
from fedjax_sim.core.part import Part, fingerprint
from fedjax_sim.experiment import Experiment
from fedjax_sim.results.described import UnreadSetting, names_at, value_at
from fedjax_sim.results.metrics import Metrics, headline, missing_metric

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


def labels_for(values: Sequence[Any], hidden: Collection[str] = ()) -> list[str]:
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


def abridged(texts: Iterable[str]) -> str:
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
        texts = labels_for(column, below(name, hidden))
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


Paths = str | Sequence[str]


class Run(Protocol):
    """What tables and plots read of a `Result`. They cannot import it, since it imports them."""

    metrics: Metrics
    params: Any
    seed: int
    diverged_round: int | None
    notes: tuple[str, ...]
    _experiment: Any

    @property
    def status(self) -> str: ...
    @property
    def diverged(self) -> bool: ...
    @property
    def experiment(self) -> Experiment: ...


@dataclasses.dataclass(eq=False)
class Cell:
    """The runs that differ only in their seed. `positions` are their places in the sweep's results."""

    settings: Mapping[str, Any]
    labels: Mapping[str, str]
    results: list[Run] = dataclasses.field(default_factory=list)
    positions: list[int] = dataclasses.field(default_factory=list)

    @property
    def diverged(self) -> int:
        """How many seeds diverged."""
        return sum(result.diverged for result in self.results)

    @property
    def interrupted(self) -> bool:
        return any(result.status in ("interrupted", "stopped") for result in self.results)

    @functools.cached_property
    def rounds(self) -> np.ndarray:
        """The rounds at which every seed was evaluated."""
        each = (result.metrics["round"] for result in self.results)
        return functools.reduce(np.intersect1d, {rounds.tobytes(): rounds for rounds in each}.values())

    @property
    def has_examples(self) -> bool:
        """Whether the task has examples that could be held out, unlike a quadratic."""
        return "validation_fraction" in self.names_at("task")

    def value_at(self, path: str) -> Any:
        """The first run's value at any path, swept or not."""
        return value_at(self.results[0]._experiment, path)

    def names_at(self, path: str) -> Collection[str]:
        """The names one step below a path."""
        return names_at(self.results[0]._experiment, path)

    def key(self, paths: Iterable[str]) -> tuple[str, ...]:
        """The labels at some paths."""
        return tuple(map(self.labels.__getitem__, paths))

    def has(self, *names: str) -> bool:
        """Whether every seed measured these metrics."""
        return len(self.rounds) > 0 and all(name in run.metrics for run in self.results for name in names)

    def curves(self, name: str) -> np.ndarray:
        """A metric, by seed and by each of `rounds`."""
        rows = [run.metrics[name] for run in self.results]
        for place, run in enumerate(self.results):
            if len(rows[place]) != len(self.rounds):
                rows[place] = rows[place][np.isin(run.metrics["round"], self.rounds)]
        return np.array(rows, np.float64)

    def final(self, name: str, last: int = 1) -> np.ndarray:
        """Each seed's mean over its last evaluations. All are NaN if any seed diverged."""
        if self.diverged or not self.has(name):
            return np.full(len(self.results), np.nan)
        curves = self.curves(name)
        return curves[:, -1] if last == 1 else curves[:, -last:].mean(axis=1)


class Choice(NamedTuple):
    """How `best` chose the values of `over`.

    Attributes:
        limits: for each of those paths, "" or the words that say where alone it had several values.
        data: what `y` is measured on: "validation", "test", "training", or None if that does not apply.
    """

    over: tuple[str, ...]
    limits: tuple[str, ...]
    y: str
    data: str | None
    last: int
    target: float | None
    x: str
    maximize: bool


class Grid:
    """Runs by cell, in the order of the sweep. A tuned path has a column, but splits no curves.

    A sweep that was `interrupted` lacks the runs that had not begun, and so perhaps whole cells.
    """

    def __init__(
        self,
        results: Sequence[Run],
        settings: Sequence[Mapping[str, Any]],
        tuned: Sequence[str] = (),
        choices: Iterable[Choice] = (),
        interrupted: bool = False,
    ) -> None:
        self.results = results
        self.interrupted = interrupted
        self.paths = tuple(settings[0]) if settings else ()
        self.tuned = tuple(tuned)
        self.choices = tuple(dict.fromkeys(choices))
        columns = [
            labels_for([each[path] for each in settings], below(path, self.paths)) for path in self.paths
        ]
        cells: dict[tuple[str, ...], Cell] = {}
        for position, (result, setting, *texts) in enumerate(zip(results, settings, *columns, strict=True)):
            cell = cells.get(key := tuple(texts))
            if cell is None:
                cell = cells[key] = Cell(setting, dict(zip(self.paths, texts, strict=True)))
            cell.results.append(result)
            cell.positions.append(position)
        self.cells = list(cells.values())
        self._groups: dict[tuple[str, ...], dict[tuple[str, ...], list[Cell]]] = {}

    def cell_numbers(self) -> list[int]:
        """For each run, the place of its cell in `cells`."""
        numbers = {position: n for n, cell in enumerate(self.cells) for position in cell.positions}
        return [numbers[position] for position in range(len(self.results))]

    def require_paths(self, paths: Paths) -> tuple[str, ...]:
        """One swept path or several, as a tuple."""
        named = tuple(paths) if isinstance(paths, list | tuple) else (paths,)
        for path in named:
            if path not in self.paths:
                longer = [known for known in self.paths if known.endswith(f".{path}")]
                advice = f"did you mean {longer[0]!r}?" if longer else suggest(path, self.paths)
                raise InputError(f"The sweep has no path {path!r}; {advice}")
        return named

    def require_metric(self, name: str | None) -> str:
        """`name`, which some run must have measured, or by default the most telling metric."""
        if not self.results:
            raise InputError("The sweep holds no runs, as it was stopped before the first; run it again.")
        if name is None:
            return headline([cell.results[0].metrics for cell in self.cells])
        known = list(dict.fromkeys(known for cell in self.cells for known in cell.results[0].metrics))
        if name not in known and name in self.paths:
            raise InputError(f"{name} is a swept path and not a metric; give it as a plot's x, hue or col.")
        if name not in known:
            raise missing_metric(name, known)
        return name

    def narrowed(self, cells: Iterable[Cell]) -> Grid:
        """A view with only some of the cells."""
        view = copy.copy(self)
        view.cells, view._groups = list(cells), {}
        return view

    def groups(self, paths: Sequence[str]) -> dict[tuple[str, ...], list[Cell]]:
        """The cells by their labels at some paths."""
        if tuple(paths) not in self._groups:
            found: dict[tuple[str, ...], list[Cell]] = {}
            for cell in self.cells:
                found.setdefault(cell.key(paths), []).append(cell)
            self._groups[tuple(paths)] = found
        return self._groups[tuple(paths)]
