"""Runs that a name tells apart, such as their folder's: what else they differ in, and whether they may."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from fedjax_sim.core.description import Encoder
from fedjax_sim.core.errors import InputError
from fedjax_sim.results.described import describe, flattened
from fedjax_sim.results.grid import Cell, Grid, abridged, labels_for

# The path that holds the name.
NAME = "experiment"
# These change what is measured, and no run's course.
_MEASURING = ("eval_every", "metrics", "average", "task.metrics", "task.scores", "task.grad_norm")
# Where `redraw` copies the experiment's seed.
_SEEDS = {
    "partition": ["task.partition.seed"],
    "split": ["task.validation_seed", "task.data.seed", "task.seed"],
}


def _experiments(grid: Grid) -> dict[Cell, dict[str, str]]:
    """A text for each path of each cell, but for the seed and those that follow it."""
    encoder, found = Encoder(), {}
    for cell in grid.cells:
        own = dict(flattened(describe(cell.results[0]._experiment, encoder)))
        seeds = ["seed", *(path for what in cell.value_at("redraw") for path in _SEEDS.get(what, ()))]
        found[cell] = {path: text for path, text in own.items() if path not in seeds or text != own["seed"]}
    return found


def _differing(experiments: Iterable[Mapping[str, str]]) -> list[str]:
    """The paths at which some of the experiments that have them disagree."""
    seen: dict[str, set[str]] = {}
    for experiment in experiments:
        for path, text in experiment.items():
            seen.setdefault(path, set()).add(text)
    return [path for path, texts in seen.items() if len(texts) > 1]


def _is_within(path: str, others: Iterable[str]) -> bool:
    """Whether a path is one of the others, or lies below one."""
    return any(f"{path}.".startswith(f"{other}.") for other in others)


def regrouped(grid: Grid, named: Collection[str], drop_name: bool) -> Sequence[Mapping[str, Any]]:
    """Each run's settings, with those of the `named` paths that its experiment has but no sweep varied.

    Such a path, or `drop_name`, asks to go by what the runs differ in. Their name is then left out, unless
    it is named too, or two runs would become one.
    """
    unswept = [path for path in named if path not in grid.paths]
    settings = [grid.cells[number].settings for number in grid.cell_numbers()]
    if not unswept and not (drop_name and NAME in grid.paths):
        return settings
    experiments = _experiments(grid)
    added = [path for path in unswept if any(path in one for one in experiments.values())]
    if added and NAME not in named:
        others = _differing(experiments.values()) if NAME in grid.paths else []
        added += [path for path in others if not _is_within(path, _MEASURING)]
    added = [path for path in dict.fromkeys(added) if path not in grid.paths]
    columns = {path: _column(experiments, path) for path in added}
    values = [{**cell.settings, **{path: columns[path][cell] for path in added}} for cell in grid.cells]
    settings = [values[number] for number in grid.cell_numbers()]
    if NAME in named or NAME not in grid.paths or not (added or drop_name):
        return settings
    nameless = [{path: value for path, value in each.items() if path != NAME} for each in settings]
    pooled = Grid(grid.results, nameless).cells
    firsts = {cell.positions[0]: experiment for cell, experiment in experiments.items()}
    for cell in pooled:
        is_repeated = len({run.seed for run in cell.results}) < len(cell.results)
        if is_repeated or _differing(firsts[at] for at in cell.positions if at in firsts):
            return settings
    return nameless if not _unexplained(list(experiments.values()), [*grid.paths, *added]) else settings


def _column(experiments: Mapping[Cell, Mapping[str, str]], path: str) -> dict[Cell, Any]:
    """Each cell's value at a path. Parts that differ only in a redrawn seed share the first of them."""
    firsts: dict[Any, Any] = {}
    column = {}
    for cell, experiment in experiments.items():
        texts = frozenset(item for item in experiment.items() if _is_within(item[0], [path]))
        column[cell] = firsts.setdefault(texts or cell, cell.value_at(path))
    return column


def _unexplained(experiments: Sequence[Mapping[str, str]], paths: Sequence[str]) -> list[str]:
    return [path for path in _differing(experiments) if not _is_within(path, [*paths, *_MEASURING])]


def hidden_differences(grid: Grid, rows: Sequence[str], cols: Sequence[str], to_target: bool) -> list[str]:
    """The paths that a table's names stand for. Raises `InputError` if they would mislead.

    A name may stand for a method, or for any one change. But the rows of a column, which are compared, may
    not differ in their problem or their length as well as in something else.
    """
    if NAME not in grid.paths:
        return []
    experiments = _experiments(grid)
    hidden = _unexplained(list(experiments.values()), grid.paths)
    if NAME not in (*rows, *cols) and hidden:
        raise _unlike(grid.cells, hidden[0])
    for cells in grid.groups(cols).values():
        found = _differing(experiments[cell] for cell in cells)
        changes = [path for path in found if not _is_within(path, [*grid.tuned, *_MEASURING])]
        changes = [path for path in changes if not _is_within(path, set(changes) - {path})]
        for path in changes if len(changes) > 1 else ():
            is_problem = _is_within(path, ["task", "redraw"]) and not _is_within(path, ["task.model"])
            if path in hidden and (is_problem or (path == "rounds" and not to_target)):
                raise _unlike(cells, path)
    return hidden


def measured_unalike(grid: Grid, y: str, counts_evaluations: bool) -> list[str]:
    """The unswept differences between runs that change how a table's numbers were measured."""
    paths = ["eval_every"] * counts_evaluations + ["average"] * y.startswith("avg_")
    found = [p for p in paths if p not in grid.paths and len({c.value_at(p) for c in grid.cells}) > 1]
    precisions = {run.environment.get("x64") for run in grid.results}  # type: ignore[attr-defined]
    return found + ["precision"] * (len(precisions) > 1)


def _unlike(cells: Sequence[Cell], path: str) -> InputError:
    labels = labels_for([cell.value_at(path) for cell in cells])
    examples = {label: cell.labels[NAME] for label, cell in zip(labels, cells, strict=True)}
    where = abridged(f"{label} in {name}" for label, name in examples.items())
    return InputError(
        f"The runs differ in {path} ({where}), which the table's axes would hide; run them alike, or name it "
        f"in row or col, as in --col={path}."
    )
