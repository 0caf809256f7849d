"""Compares a sweep's cells, by their last values or their cost to reach a target, and chooses among them."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.core.errors import AT_ROUNDING, InputError, SimulationWarning, brief, suggest
from fedjax_sim.experiment import TOTALS
from fedjax_sim.results.grid import Cell, Choice, Grid, Run, abridged, below, identity, is_number, unboxed
from fedjax_sim.results.metrics import (
    direction,
    examples_of,
    is_logarithmic,
    is_maximized,
    twin,
    validation_headline,
)

# A count of rounds gets a warning if the true one may be lower by over this share of it.
_COARSE = 0.2
# Values at float32's limit that lie within this factor of one another are told apart by rounding.
_ROUNDING_SPREAD = 100
_UNSEEN = {"test": "so test scores are optimistic", "training": "which may favour overfitting"}
_HOLD_OUT = "to tune on held-out data, give the task validation_fraction=0.2, or --validation_fraction=0.2"
_UNFINISHED = "The sweep was interrupted, so {} was chosen among the runs that had ended; finish it first."


def margin(values: np.ndarray) -> np.ndarray:
    """Half the width of Student's 95% interval of the mean over the first axis. One seed has none."""
    from scipy.special import stdtrit

    count = len(values)
    if count < 2:
        return np.full(values.shape[1:], np.nan)
    with np.errstate(over="ignore", invalid="ignore"):
        return stdtrit(count - 1, 0.975) * values.std(axis=0, ddof=1) / np.sqrt(count)


class Outcome(NamedTuple):
    """A number for each seed of a cell. If `failure` says why the cell has none, all are NaN."""

    values: np.ndarray
    failure: str | None = None

    @classmethod
    def failed(cls, cell: Cell, failure: str) -> Outcome:
        return cls(np.full(len(cell.results), np.nan), failure)

    @property
    def mean(self) -> float:
        return float(self.values.sum()) / len(self.values)

    @property
    def sd(self) -> float:
        """The sample standard deviation, which one seed does not have."""
        if len(self.values) < 2:
            return math.nan
        with np.errstate(over="ignore", invalid="ignore"):
            return float(self.values.std(ddof=1))


def final_outcome(cell: Cell, y: str, last: int = 1) -> Outcome:
    """The last `y` of each of a cell's seeds. A cell that diverged or was cut short has none to compare."""
    if not isinstance(last, int | np.integer) or last < 1:
        raise InputError(f"last cannot be {brief(last)}; give it a number of evaluations, from 1.")
    if cell.diverged:
        return Outcome.failed(cell, "diverged")
    if cell.interrupted:
        return Outcome.failed(cell, "interrupted")
    if last > (count := len(cell.rounds)) > 0:
        message = f"last is {last}, and some runs have only {count} evaluation(s) to average; lower it."
        warnings.warn(message, SimulationWarning, stacklevel=2)
    values = cell.final(y, last)
    return Outcome(values) if np.isfinite(values).all() else Outcome.failed(cell, "not measured")


def require_target(target: Any, y: str) -> float:
    """A target for `y`, as a number."""
    value = unboxed(target)
    if not is_number(value) or not math.isfinite(value):
        raise InputError(f"The target cannot be {brief(target)}; give a value of {y}.")
    return float(value)


@dataclasses.dataclass(frozen=True)
class Goal:
    """A target for the metric `y`, with the running total `x` in which the cost is counted."""

    y: str
    target: float
    x: str
    maximize: bool | None

    def __post_init__(self) -> None:
        require_target(self.target, self.y)
        if self.x not in TOTALS:
            raise InputError(f"x must be a running total, and {self.x!r} is not; {suggest(self.x, TOTALS)}")

    @classmethod
    def of(
        cls, grid: Grid, y: str | None, target: float, x: str, maximize: bool | None, stacklevel: int = 3
    ) -> Goal:
        """A goal in metrics that the runs have. Warns if they were evaluated too seldom to time it."""
        y = grid.require_metric(y)
        goal = cls(y, target, grid.require_metric(x), direction(y, maximize, 4))
        runs = [run for run in grid.results if y in run.metrics and not run.diverged]
        spans = [run.metrics["round"][n - 1 : n + 1].tolist() for run in runs if (n := goal._first(run))]
        if coarse := [(before + 1, at) for before, at in spans if at - (before + 1) > _COARSE * at]:
            low, high = min(coarse, key=lambda span: span[0] / span[1])
            which = "The run" if len(grid.results) == 1 else f"One of {len(coarse)} such run(s)"
            warnings.warn(
                f"{y} was evaluated too seldom to time the target. {which} met it in some round from {low:,} "
                f"to {high:,}, and is charged for the last; lower eval_every.",
                SimulationWarning,
                stacklevel=stacklevel,
            )
        return goal

    def _first(self, result: Run) -> int | None:
        """The place of the first evaluation that meets the target."""
        values = result.metrics[self.y]
        met = values >= self.target if is_maximized(self.y, self.maximize) else values <= self.target
        return int(met.argmax()) if met.any() else None

    def cost(self, result: Run) -> float | None:
        """`x` at the first evaluation that meets the target, or None."""
        return None if (first := self._first(result)) is None else result.metrics[self.x].item(first)

    def costs(self, cell: Cell) -> list[float]:
        """The cost for each seed that met the target."""
        found = map(self.cost, cell.results) if cell.has(self.y, self.x) else ()
        return [cost for cost in found if cost is not None]

    def outcome(self, cell: Cell) -> Outcome:
        """The cost for each seed, provided that all met the target and none diverged."""
        if not cell.has(self.y, self.x):
            return Outcome.failed(cell, "not measured")
        if cell.diverged:
            return Outcome.failed(cell, "diverged")
        costs = self.costs(cell)
        if len(costs) < len(cell.results):
            return Outcome.failed(cell, "interrupted" if cell.interrupted else "not reached")
        return Outcome(np.array(costs, np.float64))


def selected(grid: Grid, where: Mapping[str, Any]) -> set[int]:
    """The positions of the runs that `Sweep.select` keeps. Raises `InputError` if there are none."""
    if not isinstance(where, Mapping):
        raise InputError(f"select cannot take {brief(where)}; give it a dict of paths and values.")
    kept = set(range(len(grid.results)))
    for path, wanted in where.items():
        choices = map(unboxed, wanted if isinstance(wanted, list) else [wanted])
        kept &= set(_matching(grid, path, choices))
    if not kept:
        raise InputError(f"No run has all of {brief(dict(where), 200)}; select by fewer paths.")
    return kept


def _matching(grid: Grid, path: str, choices: Iterable[Any]) -> Iterator[int]:
    """The positions of the runs that have any of these values at a path."""
    if path == "seed":
        present = [(run.seed, str(run.seed), [position]) for position, run in enumerate(grid.results)]
    else:
        grid.require_paths(path)
        present = [(cell.settings[path], cell.labels[path], cell.positions) for cell in grid.cells]
    hidden = below(path, grid.paths)
    index: dict[Any, list[int]] = collections.defaultdict(list)
    for value, label, positions in present:
        names = () if path == "seed" or isinstance(value, str) else (label, label.partition("(")[0])
        for key in {identity(value, hidden), *names}:
            index[key] += positions
    numbers = sorted(key for key in index if is_number(key) and not math.isnan(key))
    for wanted in choices:
        keys = [identity(wanted, hidden)]
        if is_number(wanted) and math.isfinite(wanted):
            # A grid from np.logspace holds 0.010000000000000002 where its user types 0.01.
            low, high = wanted - 1e-14 * abs(wanted), wanted + 1e-14 * abs(wanted)
            keys += numbers[bisect.bisect_left(numbers, low) : bisect.bisect_right(numbers, high)]
        if not any(key in index for key in keys):
            known = abridged(label for _, label, _ in present)
            raise InputError(f"No run has {path} = {brief(wanted)}; choose from {known}.")
        for key in keys:
            yield from index.get(key, ())


def default_criterion(grid: Grid) -> str:
    """The metric to tune by when none is named. With validation data, no test score has a say in it."""
    name = validation_headline([run.metrics for run in grid.results])
    is_ours = name is not None and any(_is_held_out(cell, name) for cell in grid.cells)
    return twin(str(name), "test") if is_ours else grid.require_metric(None)


def criterion(cells: Sequence[Cell], y: str) -> str:
    """The metric that judges cells for `y`: a test score's twin on validation data, where they have it."""
    name = twin(y, "val") if examples_of(y) == "test" else y
    return name if any(_is_held_out(cell, name) for cell in cells) else y


def _is_held_out(cell: Cell, name: str) -> bool:
    """A user's own metric may have a twin's name, and mean anything."""
    return name in cell.results[0].metrics and name not in cell.names_at("metrics")


def _data_of(cell: Cell, y: str) -> str | None:
    """The data that a metric is measured on, unless there is none or its name does not say."""
    if (examples := examples_of(y)) in ("test", "val"):
        return "test" if examples == "test" else "validation"
    return "training" if (examples or is_logarithmic(y)) and cell.has_examples else None


def best_cells(
    grid: Grid, over: Sequence[str], y: str, last: int, goal: Goal | None, maximize: bool | None
) -> tuple[list[Cell], list[Choice]]:
    """The winner of each group of cells that differ only in `over`, and how they were chosen.

    It warns of doubtful winners, and of choices that were made on test or training data.
    """
    others = [path for path in grid.paths if path not in (*over, *grid.tuned)]
    groups = list(grid.groups(others).values())
    tuned = " and ".join(over)
    if len(groups) == len(grid.cells) and len(grid.groups(over)) > 1:
        if set(over) <= set(grid.tuned):
            raise InputError(
                f"These runs are already the best in {tuned}; leave best out, or use the whole sweep."
            )
        raise InputError(
            f"No two cells differ in {tuned} alone, so there is nothing to choose between; "
            "list in over= every path that moves with it."
        )
    winners, choices = [], []
    doubts: dict[str, list[str]] = {_UNFINISHED.format(tuned): []} if grid.interrupted else {}
    varied = [path for path in others if len(grid.groups([path])) > 1]
    maximize, target = is_maximized(y, maximize), float(goal.target) if goal else None
    limits = tuple(_limit(groups, path, varied) for path in over)
    for group in groups:
        judge = criterion(group, y)
        winner, own = _winner(group, over, judge, last, goal and dataclasses.replace(goal, y=judge), maximize)
        data = _data_of(winner, judge)
        winners.append(winner)
        choices.append(
            Choice(tuple(over), limits, judge, data, int(last), target, goal.x if goal else "round", maximize)
        )
        # A gap is about the training objective itself, which held-out data says nothing of.
        if data in _UNSEEN and not is_logarithmic(judge) and len(group) > 1:
            has_validation = twin(judge, "val") in winner.results[0].metrics and data == "training"
            fix = f"tune by {twin(judge, 'val')}" if has_validation else _HOLD_OUT
            doubts[f"These runs were tuned on {data} data, by {judge}, {_UNSEEN[data]}; {fix}."] = []
        for doubt in own + ([] if grid.interrupted else _uneven(group, tuned, goal)):
            doubts.setdefault(doubt, []).append(", ".join(f"{p}={winner.labels[p]}" for p in varied))
    for doubt, places in doubts.items():
        warnings.warn(doubt.replace("<where>", _listed(places), 1), SimulationWarning, stacklevel=4)
    return winners, list(dict.fromkeys(choices))


def _limit(groups: Sequence[Sequence[Cell]], path: str, others: Sequence[str]) -> str:
    """Says which groups had a choice at a path, unless all had."""
    tried = {group[0]: len({cell.labels[path] for cell in group}) > 1 for group in groups}
    if all(tried.values()) or not any(tried.values()):
        return "" if all(tried.values()) else "one value tried"
    for other in (other for other in ("algorithm", "experiment") if other in others):
        some = dict.fromkeys(cell.labels[other] for cell in tried if tried[cell])
        if all(tried[cell] for cell in tried if cell.labels[other] in some):
            return f"{abridged(some)} only"
    return "some cells only"


def _winner(
    group: Sequence[Cell], over: Sequence[str], y: str, last: int, goal: Goal | None, maximize: bool
) -> tuple[Cell, list[str]]:
    """The best of some cells, and the doubts of that choice."""
    sign, tuned = -1 if maximize else 1, " and ".join(over)

    def rank(cell: Cell) -> tuple[float, ...]:
        cost = goal.outcome(cell).mean if goal else 0.0
        score = sign * final_outcome(cell, y, last).mean
        # Among cells that all diverged, the one that held out longest stands for the group.
        survived = min(result.diverged_round or math.inf for result in cell.results)
        return cell.diverged > 0, *(math.inf if math.isnan(one) else one for one in (cost, score)), -survived

    winner = min(group, key=rank)
    failure = (goal.outcome(winner) if goal else final_outcome(winner, y, last)).failure
    if not failure and len(group) > 1 and all(rank(cell) == rank(winner) for cell in group):
        return winner, [f"Every value of {tuned} gives the same {y}<where>, so the choice is arbitrary."]
    if not failure and not goal and _won_by_rounding(winner, group, y, last):
        return winner, [
            f"Several values of {tuned} take {y} to float32's limit<where>, so rounding makes the "
            "choice; give a target, or use float64 (--x64)."
        ]
    doubts = [_no_winner(failure, tuned, y)] if failure else []
    if failure in (None, "not reached"):
        doubts += filter(None, (_edge(winner, group, path) for path in over))
    return winner, doubts


def _uneven(group: Sequence[Cell], tuned: str, goal: Goal | None) -> list[str]:
    """The ways in which some cells had no fair chance against the others."""
    doubts = []
    cut_short = [
        c for c in group if c.interrupted and not c.diverged and (not goal or goal.outcome(c).failure)
    ]
    if 0 < len(cut_short) < len(group):
        doubts.append(
            f"Some values of {tuned} were stopped early<where>, and so are out even if they were ahead; "
            "finish those runs, or give a target that they reached."
        )
    if len({frozenset(run.seed for run in cell.results) for cell in group}) > 1:
        doubts.append(
            f"The values of {tuned} were run with unlike seeds<where>, so the seeds may make the choice; "
            "select the seeds that all have."
        )
    return doubts


def _won_by_rounding(winner: Cell, group: Sequence[Cell], y: str, last: int) -> bool:
    limited = [cell for cell in group if all(AT_ROUNDING in run.notes for run in cell.results)]
    if winner not in limited or not is_logarithmic(y):
        return False
    near = _ROUNDING_SPREAD * abs(final_outcome(winner, y, last).mean)
    return sum(final_outcome(cell, y, last).mean <= near for cell in limited) > 1


def _no_winner(failure: str, tuned: str, y: str) -> str:
    if failure == "diverged":
        return f"Every value of {tuned} diverged<where>; sweep more cautious values."
    if failure == "not reached":
        return (
            f"No value of {tuned} reached the target on every seed<where>, so the one with the best "
            f"last {y} is kept; run more rounds, or ease the target."
        )
    return f"No value of {tuned} has a last {y} to compare<where> ({failure}), so the choice is arbitrary."


def _edge(winner: Cell, group: Sequence[Cell], path: str) -> str | None:
    value = winner.settings[path]
    tried = {cell.settings[path] for cell in group if is_number(cell.settings[path])}
    if not is_number(value) or len(tried) < 2 or min(tried) < value < max(tried):
        return None
    end, beyond = ("smallest", "smaller") if value == min(tried) else ("largest", "larger")
    return (
        f"The best {path}<where> lies on the grid's edge: {winner.labels[path]} is the {end} value tried; "
        f"sweep {beyond} ones too."
    )


def _listed(places: Sequence[str]) -> str:
    if not any(places):
        return ""
    more = f" and {len(places) - 3} more" if len(places) > 3 else ""
    return f" for {', '.join(f'({place})' for place in places[:3])}{more}"
