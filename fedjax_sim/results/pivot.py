"""A sweep's cells in rows and columns, each with its outcome and its difference from a baseline."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.core.errors import InputError, brief
from fedjax_sim.results import captions
from fedjax_sim.results.grid import Cell, Grid, Paths, abridged, unboxed
from fedjax_sim.results.joining import NAME, hidden_differences, measured_unalike
from fedjax_sim.results.plots import layout
from fedjax_sim.results.tuning import Goal, Outcome, final_outcome, margin


class Difference(NamedTuple):
    """The mean difference over the seeds that two cells share, and its 95% interval."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan
    seeds: int = 0


@dataclasses.dataclass
class Pivot:
    """One number for each cell and seed: its last `y`, or its cost to reach `goal`.

    Attributes:
        rows, cols: the paths of the two axes.
        hidden: what the runs differ in that no axis shows.
        baseline: the labels of the row that the others are compared with.
    """

    grid: Grid
    y: str
    last: int
    goal: Goal | None
    maximize: bool
    rows: tuple[str, ...] = ()
    cols: tuple[str, ...] = ()
    hidden: Sequence[str] = ()
    baseline: tuple[str, ...] | None = None

    def arranged(self, row: Paths | None, col: Paths | None, baseline: Any) -> "Pivot":
        """With these axes and this baseline. Raises `InputError` if the cells do not fit them."""
        rows, cols = _axes(self.grid, row, col)
        hidden = hidden_differences(self.grid, rows, cols, self.goal is not None)
        hidden += measured_unalike(self.grid, self.y, self.goal is not None or self.last != 1)
        key = None if baseline is None else _row_named(self.grid, rows, baseline)
        return dataclasses.replace(self, rows=rows, cols=cols, hidden=hidden, baseline=key)

    def name(self, space: str = " ") -> str:
        """What the numbers are. `space` is where a line may break."""
        if goal := self.goal:
            return captions.cost_name(goal.y, goal.target, goal.x, self.maximize, space)
        return layout.metric_name(self.y)

    @functools.cached_property
    def outcomes(self) -> dict[Cell, Outcome]:
        goal = self.goal
        return {c: goal.outcome(c) if goal else final_outcome(c, self.y, self.last) for c in self.grid.cells}

    @functools.cached_property
    def differences(self) -> dict[Cell, Difference]:
        """For each cell, less the baseline's in its column. NaN where either has no number."""
        found = dict.fromkeys(self.grid.cells, Difference())
        for cells in self.grid.groups(self.cols).values():
            base = next((cell for cell in cells if cell.key(self.rows) == self.baseline), None)
            if base is None or self.outcomes[base].failure:
                continue
            for cell in (cell for cell in cells if cell is not base and not self.outcomes[cell].failure):
                own, others = self._by_seed(cell), self._by_seed(base)
                each = np.array([own[seed] - others[seed] for seed in own if seed in others])
                if not len(each):
                    raise InputError(
                        f"{', '.join(cell.key(self.rows))} shares no seed with the baseline, so they cannot "
                        "be paired; run both with the same seeds."
                    )
                mean, half = float(np.mean(each)), float(margin(each))
                found[cell] = Difference(mean, mean - half, mean + half, len(each))
        return found

    def _by_seed(self, cell: Cell) -> dict[int, float]:
        return {run.seed: value for run, value in zip(cell.results, self.outcomes[cell].values, strict=True)}

    def winners(self) -> list[Cell]:
        """The cells with the best mean of their column, where there are several rows."""
        sign, found = -1 if self.maximize and not self.goal else 1, []
        for cells in self.grid.groups(self.cols).values():
            means = {cell: sign * self.outcomes[cell].mean for cell in cells}
            least = min((mean for mean in means.values() if not math.isnan(mean)), default=math.nan)
            # The same scores in another order may sum to other last bits.
            found += [c for c in cells if len(cells) > 1 and math.isclose(means[c], least, rel_tol=1e-6)]
        return found


def _axes(grid: Grid, row: Paths | None, col: Paths | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The paths of the rows and of the columns. One that is not given makes columns if all rows fill them."""
    rows, cols = (() if given is None else grid.require_paths(given) for given in (row, col))
    if shared := set(rows) & set(cols):
        raise InputError(f"{min(shared)} is given as both row and col; keep one of them.")
    left = [p for p in grid.paths if p not in (*rows, *cols, *grid.tuned) and len(grid.groups([p])) > 1]
    # Methods are what a reader compares, so they go down a column.
    left.sort(key=lambda path: (path != "algorithm", path != NAME))
    for path in left:
        if path == NAME and row is not None and len(grid.groups([*rows, *cols])) == len(grid.cells):
            continue
        if row is not None and col is not None:
            raise InputError(
                f"The runs differ in {path} ({abridged(cell.labels[path] for cell in grid.cells)}), which is "
                "on neither axis of the table; add it to row or col, tune it with best, or select one value."
            )
        wider = [*cols, path]
        is_full = len(grid.groups([*rows, *wider])) == len(grid.groups(rows)) * len(grid.groups(wider))
        if row is not None or (col is None and rows and is_full):
            cols += (path,)
        else:
            rows += (path,)
    for cells in grid.groups([*rows, *cols]).values():
        for path in (path for path in grid.paths if len({cell.labels[path] for cell in cells}) > 1):
            raise InputError(
                f"The runs differ in {path}, which is on neither axis of the table; add it to row or col, or "
                "tune it with best."
            )
    if not rows:
        rows = tuple(path for path in ("algorithm", NAME) if path in grid.paths and path not in cols)[:1]
    return rows, cols


def _row_named(grid: Grid, rows: Sequence[str], name: Any) -> tuple[str, ...]:
    """The row with these labels, or the only one that has this label, value or class."""
    levels, wanted = layout.levels(grid, rows), unboxed(name)
    found = [key for key in levels if ", ".join(key) == wanted] or [
        key
        for key, cell in levels.items()
        if any(_answers_to(cell.labels[path], cell.settings[path], wanted) for path in rows)
    ]
    if len(found) != 1:
        known = abridged(repr(", ".join(key)) for key in found or levels)
        fix = f"choose from {known}" if len(levels) > 1 else "the table has only one row"
        raise InputError(f"The baseline {brief(name)} names {'several rows' if found else 'no row'}; {fix}.")
    return found[0]


def _answers_to(label: str, value: Any, wanted: Any) -> bool:
    if isinstance(wanted, str):
        return wanted.lower() in (label.lower(), label.partition("(")[0].lower())
    return label == type(wanted).__name__ or np.array_equal(value, wanted)
