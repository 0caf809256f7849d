"""A sweep as DataFrames, and as text for a terminal."""

import itertools
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedjax_sim.results import captions
from fedjax_sim.results.grid import Grid, is_number, is_scalar
from fedjax_sim.results.pivot import Pivot
from fedjax_sim.results.tuning import Goal, Outcome, margin
from fedjax_sim.storage.records import as_text


def tidy(grid: Grid) -> pd.DataFrame:
    """A row for each run and evaluation."""
    if not grid.results:
        return pd.DataFrame(columns=["seed", "round", "diverged"])
    lengths = [len(result.metrics["round"]) for result in grid.results]
    table = _settings(grid).take(np.repeat(grid.cell_numbers(), lengths)).reset_index(drop=True)
    table["seed"] = np.repeat([result.seed for result in grid.results], lengths)
    taken = {*table.columns, "diverged"}
    for name in dict.fromkeys(name for result in grid.results for name in result.metrics):
        pieces = [
            result.metrics[name] if name in result.metrics else np.full(length, np.nan)
            for result, length in zip(grid.results, lengths, strict=True)
        ]
        table[f"{name} (metric)" if name in taken else name] = np.concatenate(pieces)
    table["diverged"] = np.repeat([result.diverged for result in grid.results], lengths)
    return table


def of_each_run(grid: Grid, table_of: Callable[[int], Mapping[str, np.ndarray]]) -> pd.DataFrame:
    """Joins the tables of the runs that did not diverge. `table_of` gives that of a run's position."""
    results = grid.results
    runs = [(n, at) for n, cell in enumerate(grid.cells) for at in cell.positions if not results[at].diverged]
    if not runs:
        return pd.DataFrame(columns=[*grid.paths, "seed"])
    own = [table_of(at) for _, at in runs]
    lengths = [len(next(iter(columns.values()))) for columns in own]
    cells, seeds = np.repeat([(n, results[at].seed) for n, at in runs], lengths, axis=0).T
    settings = _settings(grid).take(cells).reset_index(drop=True).assign(seed=seeds)
    blocks = []
    for _, group in itertools.groupby(own, lambda columns: [(name, columns[name].dtype) for name in columns]):
        alike = list(group)
        blocks.append(pd.DataFrame({name: np.concatenate([one[name] for one in alike]) for name in alike[0]}))
    return pd.concat([settings, pd.concat(blocks, ignore_index=True)], axis="columns")


def summary(grid: Grid, y: str) -> pd.DataFrame:
    """A row for each cell, with the last value that all its seeds have."""
    finals = [Outcome(cell.final(y)) for cell in grid.cells]
    columns: dict[str, Sequence[Any]] = {
        "round": [cell.rounds.max(initial=0) for cell in grid.cells],
        f"{y}_mean": [final.mean for final in finals],
        f"{y}_sd": [final.sd for final in finals],
        "seeds": [len(cell.results) for cell in grid.cells],
        "diverged": [cell.diverged for cell in grid.cells],
    }
    return _by_cell(grid, columns)


def costs(grid: Grid, goal: Goal) -> pd.DataFrame:
    """A row for each cell, with what it took to reach a target."""
    outcomes = [goal.outcome(cell) for cell in grid.cells]
    columns: dict[str, Sequence[Any]] = {
        f"{goal.x}_mean": [outcome.mean for outcome in outcomes],
        f"{goal.x}_sd": [outcome.sd for outcome in outcomes],
        "seeds": [len(cell.results) for cell in grid.cells],
        "reached": [len(goal.costs(cell)) for cell in grid.cells],
        "outcome": [outcome.failure or "reached" for outcome in outcomes],
    }
    return _by_cell(grid, columns)


def compared(pivot: Pivot) -> pd.DataFrame:
    """A row for each cell of a pivot, with every digit."""
    cells, outcomes, winners = pivot.grid.cells, pivot.outcomes.values(), set(pivot.winners())
    name = pivot.goal.x if pivot.goal else pivot.y
    margins = np.array([margin(outcome.values) for outcome in outcomes])
    columns: dict[str, Any] = {
        f"{name}_mean": (means := np.array([outcome.mean for outcome in outcomes])),
        f"{name}_sd": [outcome.sd for outcome in outcomes],
        f"{name}_low": means - margins,
        f"{name}_high": means + margins,
        "seeds": [len(cell.results) for cell in cells],
        "outcome": [outcome.failure or ("reached" if pivot.goal else "finished") for outcome in outcomes],
        "best": [cell in winners for cell in cells],
    }
    if pivot.baseline is not None:
        names = ("difference", "difference_low", "difference_high", "pairs")
        columns |= zip(names, zip(*pivot.differences.values(), strict=True), strict=True)
    return _by_cell(pivot.grid, columns)


def as_csv(table: pd.DataFrame) -> str:
    """With no text that a spreadsheet would take for a formula."""
    safe = table.rename(columns=as_text).map(as_text)
    return safe.to_csv(index=False, lineterminator="\n").removesuffix("\n")


def summary_text(grid: Grid, y: str) -> str:
    """The summary for a terminal, with words in place of NaN."""
    table = summary(grid, y)
    texts = {name: list(map(str, table[name].tolist())) for name in table}
    texts |= {path: [cell.labels[path] for cell in grid.cells] for path in grid.paths}
    for name, digits in ((f"{y}_mean", 4), (f"{y}_sd", 2)):
        texts[name] = ["-" if math.isnan(value) else f"{value:#.{digits}g}" for value in table[name]]
    for row in np.flatnonzero(table["diverged"]):
        texts[f"{y}_mean"][row] = "diverged"
    columns = [[name, *column] for name, column in texts.items()]
    widths = [max(map(len, column)) for column in columns]
    lines = [" ".join(map(str.rjust, row, widths)) for row in zip(*columns, strict=True)]
    return "\n".join([*lines, *textwrap.wrap(table.attrs["caption"], 100)])


def _by_cell(grid: Grid, columns: Mapping[str, Sequence[Any]]) -> pd.DataFrame:
    table = pd.concat([_settings(grid), pd.DataFrame(columns)], axis="columns")
    table.attrs["caption"] = captions.caption(grid)
    return table


def _settings(grid: Grid) -> pd.DataFrame:
    return pd.DataFrame({path: _column(grid, path) for path in grid.paths}, index=range(len(grid.cells)))


def _column(grid: Grid, path: str) -> pd.Series:
    values = [cell.settings[path] for cell in grid.cells]
    if all(is_number(value) or value is None for value in values):
        return pd.Series(values)
    # Beside parts, None is a choice like any other, and pandas would drop it from groups as missing.
    shown = [
        value if is_scalar(value) and value is not None else cell.labels[path]
        for value, cell in zip(values, grid.cells, strict=True)
    ]
    return pd.Series(shown)
