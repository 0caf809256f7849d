"""Scaling laws: turns each cell of a sweep into a point, and fits exponents to those that can be trusted."""

import collections
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_sim.core.errors import AT_ROUNDING, InputError, SimulationWarning, brief, suggest
from fedjax_sim.core.part import Part
from fedjax_sim.experiment import Experiment
from fedjax_sim.results.grid import Cell, Grid, Paths, Run, is_number, unboxed
from fedjax_sim.results.metrics import direction, is_logarithmic
from fedjax_sim.results.sweep import Sweep
from fedjax_sim.results.tuning import Goal, Outcome, best_cells, final_outcome
from fedjax_sim.theory import exponents
from fedjax_sim.theory.inputs import selection
from fedjax_sim.theory.measuring import MEANINGS, Estimator
from fedjax_sim.theory.rates import require_confidence
from fedjax_sim.theory.scaling_law import Point, ScalingLaw

Axis = str | Callable[[Mapping[str, float], Experiment], float]

# Sparse evaluation gets a warning if it can move an exponent by more than this.
_BLUR = 0.05
# With fewer rounds to the target, counting whole ones hides the law.
_FEW_ROUNDS = 5
# A run that ends this many times above its target only dipped below it.
_REBOUND = 2
# A distance that has shrunk to this many of float64's roundings, or a gap to the square, is one itself.
_ROUNDINGS = 100

_FAILURES = {
    "diverged": "a seed diverged; sweep more cautious step sizes",
    "not reached": "a seed missed the target. Such cells are the costliest, so the exponents may be too near "
    "0; run more rounds, or ease the target",
    "interrupted": "a run was stopped early; run it to its end",
    "not measured": "the metric was not measured; select the cells that have it",
    "met at no cost": "the target was met at no cost, which has no logarithm; tighten it, or change x",
    "not positive": "the last value is not above 0, and so has no logarithm; give a target, or another y",
}


def fit_scaling(
    runs: Sweep,
    against: Paths | Mapping[str, Axis],
    y: str = "gap",
    *,
    target: float | None = None,
    x: str = "round",
    last: int = 1,
    tune: Paths = (),
    maximize: bool | None = None,
    confidence: float = 0.95,
) -> ScalingLaw:
    """Fits a product of powers to each cell's last `y`, or to its cost to reach `target`, as means of seeds.

    Whatever the sweep cannot support gets a warning, which the law keeps in `notes`, or an `InputError`.

    Args:
        runs: a sweep.
        against: one axis or several, each a swept path or the name of a constant. In a dict, which names the
            axes, one can also be a function of a cell's constants and its experiment.
        y: the metric.
        target: if given, what is fitted is the `x` at which `y` first gets as good as this.
        x: `round`, or another running total.
        last: how many evaluations at the end of each run to average.
        tune: the swept paths to set to their best values in each cell, as `Sweep.best` does.
        maximize: whether more of `y` is better.
        confidence: the level of the intervals.
    """
    grid = _grid_of(runs)
    require_confidence(confidence)
    tuned = grid.require_paths(tune)
    y, axes = grid.require_metric(y), _axes(grid, against, (*tuned, *grid.tuned))
    if target is None and x != "round":
        raise InputError(f"x={x!r} counts the cost to reach a target; give target= too, or leave x out.")
    maximize = direction(y, maximize) if tuned or target is not None else maximize
    goal = None if target is None else Goal(y, unboxed(target), grid.require_metric(x), maximize)

    cells, notes = _tuned(grid, tuned, y, last, goal, maximize) if tuned else (grid.cells, [])
    varied = [path for path in grid.paths if len(grid.groups([path])) > 1]
    fixed = [path for path in varied if path not in (*tuned, *grid.tuned)]
    estimated: set[str] = set()
    points = {cell: _point(cell, axes, varied, _outcome(cell, y, last, goal), estimated) for cell in cells}
    kept = [cell for cell in cells if not points[cell].outcome.failure]
    _require_one_law({cell: points[cell] for cell in kept}, fixed, grid)
    omitted = list(_omissions(points, fixed))
    if len(kept) < len(axes) + 3:
        need = (
            f"A law in {' and '.join(axes)} needs at least {len(axes) + 3} cells, and {len(kept)} can be used"
        )
        raise InputError(" ".join([f"{need}{'.' if omitted else '; sweep more values.'}", *omitted]))

    places = {name: np.array([points[cell].axes[name] for cell in kept]) for name in axes}
    values = np.column_stack([points[cell].outcome.values for cell in kept])
    try:
        notes += [*omitted, *exponents.doubts_of_axes(places)]
    except InputError as error:
        raise InputError(" ".join([str(error), *omitted])) from None
    notes += [f"{name} is only an estimate, so the axis may be off." for name in sorted(estimated)]
    notes += _doubts_of_costs(kept, goal, fixed) if goal else _doubts_of_values(kept, y, fixed)
    plane = exponents.Plane.of(exponents.logarithms(places), values)
    blur = plane.shifts(np.array([_slack(cell, goal) if goal else 0.0 for cell in kept]))
    if blur.max() > _BLUR:
        notes.append(
            f"{y} was evaluated too seldom to time the target, which can move the exponent of "
            f"{list(axes)[blur.argmax()]} by {blur.max():.2g}; lower eval_every."
        )
    if shape := exponents.doubt_of_shape(places, values, plane):
        notes.append(f"The cells follow no power law: {shape}. Select a range in which they do.")
    for note in notes:
        warnings.warn(note, SimulationWarning, stacklevel=2)

    margins = plane.margins(len(values), confidence) + blur
    ending = f"the last {y}" if last == 1 else f"the mean of the last {last} values of {y}"
    return ScalingLaw(
        exponents=dict(zip(axes, plane.slopes.tolist(), strict=True)),
        margins=dict(zip(axes, margins.tolist(), strict=True)),
        confidence=confidence,
        metric=x if goal else y,
        quantity=f"{x} to reach {y} {'≥' if maximize else '≤'} {goal.target:g}" if goal else ending,
        target=f"{y} {goal.target:g}" if goal else None,
        tuned=list(dict.fromkeys([*grid.tuned, *tuned])),
        points=list(points.values()),
        notes=notes,
    )


def _grid_of(runs: Any) -> Grid:
    if not isinstance(runs, Sweep):
        raise InputError(f"fit_scaling cannot take {brief(runs)}; give it what fs.sweep returns.")
    if runs.status != "finished":
        raise InputError("The sweep was interrupted, so cells are short or missing; run it to its end.")
    grid = Grid(runs.results, runs.settings, runs.tuned)
    if len({tuple(result.seed for result in cell.results) for cell in grid.cells}) > 1:
        raise InputError("The sweep's cells have different seeds; run every cell with the same ones.")
    return grid


def _axes(grid: Grid, against: Any, tuned: Sequence[str]) -> dict[str, Axis]:
    listed = against if isinstance(against, list | tuple) else [against]
    pairs = list(against.items()) if isinstance(against, Mapping) else [(axis, axis) for axis in listed]
    if not pairs or not all(
        isinstance(name, str) and (isinstance(a, str) or callable(a)) for name, a in pairs
    ):
        raise InputError(
            f"against cannot be {brief(against)}; give swept paths or constants, or name a function as in "
            "{'kappa': lambda constants, experiment: constants['L'] / constants['mu']}."
        )
    for name, axis in pairs:
        if name in grid.paths and name != axis:
            raise InputError(f"The name {name!r} is taken by a swept path; give the axis another.")
        if axis in tuned:
            raise InputError(f"{axis} is tuned, and so cannot be an axis too; leave it out of one of them.")
        if isinstance(axis, str) and axis not in (*grid.paths, *MEANINGS):
            longer = [path for path in grid.paths if path.endswith(f".{axis}")]
            advice = suggest(longer[0] if longer else axis, [*grid.paths, *MEANINGS])
            raise InputError(f"{axis!r} is neither a swept path nor a constant; {advice}")
    return dict(pairs)


def _tuned(
    grid: Grid, paths: Sequence[str], y: str, last: int, goal: Goal | None, maximize: bool | None
) -> tuple[list[Cell], list[str]]:
    """The best cells, and the doubts of that choice."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SimulationWarning)
        cells, _ = best_cells(grid, paths, y, last, goal, maximize)
    doubts = [str(one.message) for one in caught if one.category is SimulationWarning]
    others = [path for path in grid.paths if path not in (*paths, *grid.tuned)]
    for path in paths:
        groups = grid.groups(others).values()
        if alone := [group[0] for group in groups if len({cell.labels[path] for cell in group}) == 1]:
            doubts.append(f"Only one {path} was tried for {_listed(alone, others)}; sweep more to tune it.")
        kind, *other_kinds = {type(cell.settings[path]) for cell in grid.cells}
        if issubclass(kind, Part) and not other_kinds:
            doubts.append(
                f"The values of {path} are no numbers, so a best one on the grid's edge goes unnoticed; "
                f"sweep the argument of {kind.__name__} by its own path, as in 'algorithm.lr.scale'."
            )
    return cells, doubts


def _outcome(cell: Cell, y: str, last: int, goal: Goal | None) -> Outcome:
    outcome = goal.outcome(cell) if goal else final_outcome(cell, y, last)
    if outcome.failure or (outcome.values > 0).all():
        return outcome
    return Outcome.failed(cell, "met at no cost" if goal else "not positive")


class _Measured(Mapping[str, float]):
    """A cell's constants, each measured when asked for. Those that are estimates are added to `estimated`."""

    def __init__(self, cell: Cell, estimated: set[str]) -> None:
        self._cell, self._estimated = cell, estimated

    @functools.cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self._cell.results[0].experiment, self._cell, None)

    def __getitem__(self, name: str) -> float:
        if name not in MEANINGS:
            raise InputError(f"There is no constant {name!r}; {suggest(name, MEANINGS)}")
        found = self._estimator.table([name])
        if found.kinds.get(name) == "estimate":
            self._estimated.add(name)
        return found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._estimator.table(MEANINGS))

    def __len__(self) -> int:
        return len(list(iter(self)))


def _point(
    cell: Cell, axes: Mapping[str, Axis], varied: Sequence[str], outcome: Outcome, estimated: set[str]
) -> Point:
    constants, place = _Measured(cell, estimated), {}
    for name, axis in axes.items():
        try:
            if isinstance(axis, str):
                value = cell.settings[axis] if axis in cell.settings else constants[axis]
            else:
                value = unboxed(_called(name, axis, constants, cell.results[0].experiment))
            if not is_number(value) or not 0 < value < math.inf:
                raise InputError(
                    f"The axis {name} is {brief(value)} for {_listed([cell], varied)}, which has no "
                    "logarithm; select the cells where it is a number above 0, or give a function that is."
                )
        except InputError:
            if not outcome.failure:
                raise
            value = math.nan
        place[name] = float(value)
    shown = [path for path in varied if path not in axes.values()]
    settings = {
        path: cell.settings[path] if is_number(cell.settings[path]) else cell.labels[path] for path in shown
    }
    return Point(place, settings, outcome)


def _called(name: str, axis: Callable[..., float], *arguments: Any) -> float:
    try:
        return axis(*arguments)
    except (AttributeError, TypeError, ZeroDivisionError) as error:
        raise InputError(
            f"The axis {name} failed ({error}); give a function of (constants, experiment) that returns a "
            "number above 0 in every cell."
        ) from error


def _require_one_law(points: Mapping[Cell, Point], fixed: Sequence[str], grid: Grid) -> None:
    """Cells at one place differ in something that the law would average away."""
    cells, logs = list(points), np.log([list(point.axes.values()) for point in points.values()])
    for cell, own in zip(cells, logs, strict=True):
        twins = [cells[place] for place in np.flatnonzero(abs(logs - own).max(axis=1) < exponents.SAME)]
        if len(twins) > 1:
            where = ", ".join(f"{name}={value:.4g}" for name, value in points[cell].axes.items())
            free = [Cell({}, {path: twin.labels[path] for path in fixed or grid.paths}) for twin in twins]
            raise InputError(
                f"{len(twins)} cells have {where}, and one law would mix them; keep one with "
                f"{selection(free)}, or name what they differ in as an axis or in tune=."
            )


def _omissions(points: Mapping[Cell, Point], paths: Sequence[str]) -> Iterator[str]:
    failed = collections.defaultdict(list)
    for cell, point in points.items():
        if point.outcome.failure:
            failed[point.outcome.failure].append(cell)
    for failure, cells in failed.items():
        yield f"The fit leaves out {_listed(cells, paths)}, where {_FAILURES[failure]}."


def _doubts_of_values(cells: Sequence[Cell], y: str, paths: Sequence[str]) -> Iterator[str]:
    limit = (_ROUNDINGS * np.finfo(float).eps) ** (1 if y.endswith("distance") else 2)

    def is_rounding(run: Run) -> bool:
        return AT_ROUNDING in run.notes or run.metrics[y][-1] < limit * run.metrics[y][0]

    if is_logarithmic(y) and (rounded := [cell for cell in cells if any(map(is_rounding, cell.results))]):
        yield (
            f"The last {y} of {_listed(rounded, paths)} is at the limit of rounding, which follows no law; "
            "give a target, run fewer rounds, or use float64 (--x64)."
        )


def _doubts_of_costs(cells: Sequence[Cell], goal: Goal, paths: Sequence[str]) -> Iterator[str]:
    if quick := [cell for cell in cells if _in_rounds(goal).outcome(cell).mean < _FEW_ROUNDS]:
        yield (
            f"The target is met in under {_FEW_ROUNDS} rounds for {_listed(quick, paths)}, so counting whole "
            "rounds hides the law; tighten the target."
        )
    dipped = [cell for cell in cells if cell.final(goal.y).mean() > _REBOUND * goal.target]
    if dipped and is_logarithmic(goal.y) and not goal.maximize:
        yield (
            f"{goal.y} only dips below the target for {_listed(dipped, paths)}, and ends over {_REBOUND} "
            "times above it, so the cost may be luck; fit the last value, or use an averaged iterate."
        )


def _in_rounds(goal: Goal) -> Goal:
    return Goal(goal.y, goal.target, "round", goal.maximize)


def _slack(cell: Cell, goal: Goal) -> float:
    """How much lower log(cost) would be, had each run met the target just after the evaluation before."""
    least = []
    for run, met in zip(cell.results, _in_rounds(goal).costs(cell), strict=True):
        rounds = run.metrics["round"]
        least.append(np.interp(rounds[rounds < met].max(initial=-1) + 1, rounds, run.metrics[goal.x]))
    return math.log(goal.outcome(cell).mean / np.mean(least))


def _listed(cells: Sequence[Cell], paths: Iterable[str]) -> str:
    places = [", ".join(f"{path}={cell.labels[path]}" for path in paths) for cell in cells[:3]]
    return ", ".join(f"({place})" for place in places) + f" and {len(cells) - 3} more" * (len(cells) > 3)
