"""`Sweep`: the runs that `fs.sweep` gives back, and how they are described when saved."""

from __future__ import annotations

import functools
import json
import os
import pathlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from fedjax_sim.core.description import Encoder
from fedjax_sim.core.errors import SimulationWarning
from fedjax_sim.results import paper
from fedjax_sim.results.described import UnreadExperiment, describe
from fedjax_sim.results.grid import Cell, Choice, Grid, Paths, is_scalar, unboxed
from fedjax_sim.results.joining import regrouped
from fedjax_sim.results.metrics import direction
from fedjax_sim.results.pivot import Pivot
from fedjax_sim.results.result import Result, facts_of, saved_figure, score_clients, trees_of
from fedjax_sim.results.tuning import Goal, best_cells, criterion, default_criterion, selected
from fedjax_sim.storage import folder, manifest, records

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from fedjax_sim.experiment import Experiment
    from fedjax_sim.results.plots.drawing import Band
    from fedjax_sim.results.plots.overlays import Overlay


class Sweep:
    """The runs of a sweep. A cell is one combination of the swept values, with all its seeds.

    Wherever `y` may be left out, it is the task's test score (AUC for two classes), or else `gap`, or else
    `train_loss`. `maximize` says whether more of `y` is better; by default that holds for accuracy and its
    like, and a name that does not say gets a warning.

    Attributes:
        results: a `Result` for each cell and seed.
        settings: for each result, its value at each swept path.
        status: "finished" or "interrupted".
        tuned: the paths whose values `best` chose.
    """

    def __init__(
        self,
        *,
        results: Iterable[Result],
        settings: Iterable[Mapping[str, Any]],
        experiment: Experiment | UnreadExperiment | None = None,
        status: Literal["finished", "interrupted"] = "finished",
        tuned: Iterable[str] = (),
        choices: Iterable[Choice] = (),
    ) -> None:
        self.results = list(results)
        self.settings = [{path: unboxed(value) for path, value in each.items()} for each in settings]
        self._experiment = experiment
        self.status = status
        self.tuned = tuple(tuned)
        self._grid = Grid(self.results, self.settings, self.tuned, choices, status != "finished")

    @property
    def experiment(self) -> Experiment | None:
        """The experiment that the cells vary, or None if several named ones were swept."""
        given = self._experiment
        return given.value if isinstance(given, UnreadExperiment) else given

    def __repr__(self) -> str:
        grid = self._grid
        facts = [f"{len(self.results)} runs in {len(grid.cells)} cells"]
        facts += [f"over {' x '.join(grid.paths)}"] if grid.paths else []
        diverged = sum(result.diverged for result in self.results)
        troubles = [f", {diverged} diverged" * (diverged > 0), ", interrupted" * (self.status != "finished")]
        return f"Sweep({' '.join(facts)}{''.join(troubles)})"

    def __str__(self) -> str:
        from fedjax_sim.results import tables

        return (
            tables.summary_text(self._grid, self._grid.require_metric(None)) if self.results else repr(self)
        )

    def to_dataframe(self) -> pd.DataFrame:
        """A row for each run and evaluation: the swept paths, `seed`, `round`, each metric, `diverged`."""
        from fedjax_sim.results import tables

        return tables.tidy(self._grid)

    def per_client(
        self, test: Literal["own", "all"] = "own", *, counts: bool = False, intervals: bool = False
    ) -> pd.DataFrame:
        """`Result.per_client` for each run that did not diverge, after the swept paths and `seed`."""
        from fedjax_sim.results import tables

        if test == "own":
            score_clients(self.results)
        return tables.of_each_run(
            self._grid, lambda position: self.results[position]._client_columns(test, counts, intervals)
        )

    def summary(self, y: str | None = None) -> pd.DataFrame:
        """A row for each cell: the mean and sd over seeds of the last `y`, or NaN if a seed diverged."""
        from fedjax_sim.results import tables

        return tables.summary(self._grid, self._grid.require_metric(y))

    def rounds_to_target(
        self, y: str, target: float, *, x: str = "round", maximize: bool | None = None
    ) -> pd.DataFrame:
        """A row for each cell: the mean and sd over seeds of `x` when `y` first got as good as `target`.

        `x` is `round` or another running total. Unless every seed reached the target and none diverged,
        the mean is NaN and the column `outcome` says why.
        """
        from fedjax_sim.results import tables

        return tables.costs(self._grid, Goal.of(self._grid, y, target, x, maximize))

    def select(self, where: Mapping[str, Any]) -> Sweep:
        """The runs with these values at some swept paths, or at `seed`.

        A part may be given by its label in tables or by its class's name. A list means any of its items.
        """
        return self._subset(selected(self._grid, where))

    def best(
        self,
        over: Paths = "algorithm.lr",
        y: str | None = None,
        *,
        last: int = 1,
        target: float | None = None,
        x: str = "round",
        maximize: bool | None = None,
    ) -> Sweep:
        """For each combination of the other paths, the runs with the best value of `over`.

        A value with a diverged seed is out. A winner on the edge of the grid gets a `SimulationWarning`,
        and so does tuning on test or training data, which the captions of tables and plots then say too.

        Args:
            over: the path to tune, or several to tune jointly.
            y: the metric to judge by, on its mean over seeds. Where the runs have validation data, `val_x`
                takes the place of `test_x`.
            last: how many evaluations at the end of each run to average.
            target: if given, the best value is the one that reaches it at the least `x`.
            x: `round`, or another running total.
            maximize: whether more of `y` is better.
        """
        y = default_criterion(self._grid) if y is None else self._grid.require_metric(y)
        return self._best(over, y, last, target, x, direction(y, maximize))

    def _best(self, over: Paths, y: str, last: int, target: float | None, x: str, maximize: bool) -> Sweep:
        grid, paths = self._grid, self._grid.require_paths(over)
        goal = _goal(grid, criterion(grid.cells, y), target, x, maximize)
        winners, choices = best_cells(grid, paths, y, last, goal, maximize)
        return self._subset([position for cell in winners for position in cell.positions], choices)

    def table(
        self,
        y: str | None = None,
        *,
        best: Paths = (),
        row: Paths | None = None,
        col: Paths | None = None,
        baseline: Any = None,
        last: int = 1,
        target: float | None = None,
        x: str = "round",
        maximize: bool | None = None,
        band: paper.Spread = "sd",
        decimals: int | None = None,
        format: paper.Format = "text",
    ) -> str:
        """A table for a paper, with its caption: each cell's last `y`, or its cost to reach `target`.

        Args:
            y, last, target, x, maximize: what to show, and to tune by, as for `best`.
            best: the paths to tune first. The table shows the values that won.
            row, col: the paths of the two axes. Those left out are placed. The best of a column is marked.
            baseline: the label of a row, such as "FedAvg", to show each other row's paired difference from.
            band: what follows ±: "sd", or "ci" for half the 95% confidence interval of the mean.
            decimals: how many all numbers get; by default enough for three digits.
            format: "text", "markdown", "latex", or "csv", which has a line for each cell with every digit.
        """
        paper.check_options(format, band, decimals)
        runs, shown = self._regrouped(best, row, col, drop_name=row is not None), self._grid.require_metric(y)
        more = direction(shown, maximize)
        if best:
            judge = default_criterion(runs._grid) if y is None else y
            runs = runs._best(
                best, judge, last, target, x, more if judge == shown else direction(judge, maximize)
            )
        pivot = runs._pivot(shown, last, target, x, more).arranged(row, col, baseline)
        return paper.written(pivot, format, band, decimals)

    def differences(
        self,
        baseline: Any,
        y: str | None = None,
        *,
        row: Paths | None = None,
        last: int = 1,
        target: float | None = None,
        x: str = "round",
        maximize: bool | None = None,
    ) -> pd.DataFrame:
        """The numbers of `table`, with a row for each cell. The arguments are those of `table`.

        `difference` is the mean, over the `pairs` seeds that a cell shares with the baseline, of its value
        less the baseline's. `difference_low` and `difference_high` bound its 95% confidence interval.
        """
        from fedjax_sim.results import tables

        pivot = self._regrouped(row, drop_name=row is not None)._pivot(y, last, target, x, maximize)
        return tables.compared(pivot.arranged(row, None, baseline))

    def _pivot(self, y: str | None, last: int, target: float | None, x: str, maximize: bool | None) -> Pivot:
        y = self._grid.require_metric(y)
        maximize = direction(y, maximize, 4)
        return Pivot(self._grid, y, last, _goal(self._grid, y, target, x, maximize), maximize)

    def plot(
        self,
        y: str | None = None,
        *,
        x: str = "round",
        hue: Paths | None = None,
        col: Paths | None = None,
        row: Paths | None = None,
        logx: bool | None = None,
        logy: bool | None = None,
        band: Band = "range",
        target: float | None = None,
        overlay: Overlay | Sequence[Overlay] = (),
        ax: Axes | None = None,
    ) -> Figure:
        """Draws `y` against `x` for each cell, as the mean over seeds with a band.

        Args:
            y, x: the metrics. With a swept path as `x`, each cell is one point: its last `y`.
            hue, col, row: the swept paths that set a curve's colour and panel. Those left out are placed.
            logx, logy: whether an axis is logarithmic. By default `gap`, `distance` and `grad_norm_sq` are,
                and so are swept numbers that span a factor of 20.
            band: "range" for the lowest to the highest seed, "sd" for one standard deviation, "ci" for
                Student's 95% confidence interval of the mean, or None.
            target: a value of `y` to draw a line at.
            overlay: curves to draw dashed on top, each with `label`, `x` (a metric's name), `xs` and `ys`.
                A function, such as `li_bound` or a `theorem`, gets each cell's runs and gives its own curve.
            ax: axes of your own, to take all the curves.
        """
        from fedjax_sim.results.plots.curves import plot_curves

        style: dict[str, Any] = {"logx": logx, "logy": logy, "band": band, "target": target}
        style |= {"hue": hue, "col": col, "row": row, "overlay": overlay}
        return plot_curves(self._grid, y, x=x, runs_of=self._of_cell, ax=ax, **style)

    def heatmap(
        self,
        y: str | None = None,
        *,
        across: Paths | None = None,
        down: Paths | None = None,
        col: Paths | None = None,
        last: int = 1,
        target: float | None = None,
        x: str = "round",
        maximize: bool | None = None,
        log: bool | None = None,
        ax: Axes | None = None,
    ) -> Figure:
        """Draws each cell's mean over seeds of the last `y`, or of the `x` that it took to reach `target`.

        Args:
            y, last, target, x, maximize: as for `best`.
            across, down, col: the swept paths of the two axes and of the panels. Those left out are placed.
            log: whether the colour scale, which all panels share, is logarithmic.
            ax: axes of your own, for a map of one panel.
        """
        from fedjax_sim.results.plots.heatmap import plot_heatmap

        roles = {"across": across, "down": down, "col": col}
        return plot_heatmap(self._pivot(y, last, target, x, maximize), roles, log, ax)

    def save(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, save_arrays: bool = False
    ) -> pathlib.Path:
        """Writes the sweep to a folder that `fs.load` reads. The arguments are those of `Result.save`."""
        return records.save(folder.claim(path, overwrite), self._record(), save_arrays)

    def _record(self) -> records.Record:
        encoder, results, grid = Encoder(), self.results, self._grid
        base, environment = describe(self._experiment, encoder), results[0].environment if results else {}
        numbers = grid.cell_numbers()
        runs = [{"cell": number, **facts_of(run)} for number, run in zip(numbers, results, strict=True)]
        for run in runs:
            if run["environment"] == environment:
                del run["environment"]
        contents = {
            "kind": "sweep",
            "experiment": base,
            "status": self.status,
            "environment": environment,
            "tuned": list(self.tuned),
            **({"choices": [choice._asdict() for choice in grid.choices]} if grid.choices else {}),
            "cells": [
                describe_cell(c, results[c.positions[0]]._experiment, base, encoder) for c in grid.cells
            ],
            "runs": runs,
        }
        table = self.per_client() if score_clients(results) else None
        trees, draw = list(map(trees_of, results)), functools.partial(saved_figure, grid)
        return records.Record(contents, trees, encoder.arrays, self.to_dataframe(), table, draw)

    def _of_cell(self, cell: Cell) -> Sweep:
        """A cell's seeds, with the cell's own experiment."""
        runs = self._subset(cell.positions)
        runs._experiment = runs.results[0]._experiment
        return runs

    def _regrouped(self, *named: Paths | None, drop_name: bool = False) -> Sweep:
        """The same runs, with a column also for each of these paths that no sweep varied."""
        paths: list[Any] = [
            p for each in named if each for p in (each if isinstance(each, list | tuple) else [each])
        ]
        return self._subset(range(len(self.results)), settings=regrouped(self._grid, paths, drop_name))

    def _subset(
        self,
        positions: Iterable[int],
        choices: Sequence[Choice] = (),
        settings: Sequence[Mapping[str, Any]] = (),
    ) -> Sweep:
        """Some of the runs. `choices` are the further ones that picked them."""
        kept = sorted(positions)
        return Sweep(
            results=[self.results[position] for position in kept],
            settings=[(settings or self.settings)[position] for position in kept],
            experiment=self._experiment,
            status=self.status,
            tuned=dict.fromkeys([*self.tuned, *(path for choice in choices for path in choice.over)]),
            choices=[*self._grid.choices, *choices],
        )


def _goal(grid: Grid, y: str, target: float | None, x: str, maximize: bool) -> Goal | None:
    if target is None and x != "round":
        message = f"x={x!r} counts the cost to reach a target, and is ignored; give a target too."
        warnings.warn(message, SimulationWarning, stacklevel=4)
    return None if target is None else Goal.of(grid, y, target, x, maximize, 5)


def describe_cell(cell: Cell, experiment: Any, base: Any, encoder: Encoder) -> dict[str, Any]:
    """A cell's settings, and its experiment as changes to the description of the sweep's."""
    described = describe(experiment, encoder)
    settings = {
        path: describe(value, encoder, not is_scalar(value) and _is_withheld(described, path))
        for path, value in cell.settings.items()
    }
    changes = manifest.changes(base, described)
    changes.pop("seed", None)
    return {"settings": settings, "labels": dict(cell.labels), "changes": changes}


def _is_withheld(node: Any, path: str) -> bool:
    """Whether a description keeps the arrays at a path as fingerprints, as a setting then must too."""
    for name in path.split("."):
        node = node.get("dict", node).get(name) if isinstance(node, dict) else None
    return '"fingerprint"' in json.dumps(node)
