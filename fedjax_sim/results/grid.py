"""A sweep's runs, grouped into cells. Tables, tuning and plots all read this one grouping."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from fedjax_sim.core.errors import InputError, suggest
from fedjax_sim.experiment import Experiment
from fedjax_sim.results import labels
from fedjax_sim.results.metrics import Metrics, headline, missing_metric

Paths = str | Sequence[str]


class Run(Protocol):
    """What tables, plots and theory read of a `Result`, which itself uses them."""

    metrics: Metrics
    params: Any
    seed: int
    diverged_round: int | None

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


class Grid:
    """Runs by cell, in the order of the sweep. A tuned path has a column, but splits no curves."""

    def __init__(
        self, results: Sequence[Run], settings: Sequence[Mapping[str, Any]], tuned: Sequence[str] = ()
    ) -> None:
        self.results = results
        self.paths = tuple(settings[0]) if settings else ()
        self.tuned = tuple(tuned)
        columns = [
            labels.labels([each[path] for each in settings], labels.below(path, self.paths))
            for path in self.paths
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
