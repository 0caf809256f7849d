"""Turns a saved folder back into a run or sweep. Imports a user's code only on request."""

import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_sim.core.description import decode
from fedjax_sim.core.errors import InputError
from fedjax_sim.results.described import UnreadExperiment, UnreadSetting
from fedjax_sim.results.grid import Choice, abridged, below, is_scalar, labels_for
from fedjax_sim.results.joining import NAME
from fedjax_sim.results.result import Result, result_of
from fedjax_sim.results.sweep import Sweep
from fedjax_sim.storage import checkpoints, folder, manifest

Arrays = Mapping[str, np.ndarray]
Folder = str | os.PathLike[str]


def load(path: Folder | Sequence[Folder], *, trust_code: bool = False) -> Result | Sweep:
    """Opens a saved run or sweep; an unfinished one as it stood at its last checkpoint.

    The metrics, parameters, tables and plots never need your code or data. `.experiment` does, if it used
    any, and raises `InputError` without them.

    Args:
        path: the folder, or the `experiment.json` in it. A list of them gives one sweep, in which the path
            `experiment` is the folder's name.
        trust_code: whether `.experiment` may import the code that the file names. Importing runs it.
    """
    if isinstance(path, list | tuple):
        files = dict.fromkeys(folder.manifest_file(one).absolute() for one in path)
        return _joined({file: load(file, trust_code=trust_code) for file in files})
    file = folder.manifest_file(path)  # type: ignore[arg-type]
    contents, trees, arrays = checkpoints.read_latest(file)[:3]
    with manifest.damage_explained(file):
        if contents["kind"] == "sweep":
            return _sweep(contents, trees, arrays, trust_code)
        description = {**contents["experiment"], "seed": contents["seed"]}
        return result_of(contents, UnreadExperiment(description, arrays, trust_code), trees[0])


def _sweep(contents: Any, trees: Sequence[Any], arrays: Arrays, trust_code: bool) -> Sweep:
    base, cells, runs = contents["experiment"], contents["cells"], contents["runs"]
    paths = cells[0]["settings"] if cells else ()
    columns = {path: _column(cells, path, arrays, trust_code) for path in paths}
    described = [manifest.with_changes(base, cell["changes"]) for cell in cells]
    results = []
    for run, own_trees in zip(runs, trees, strict=True):
        description = {**described[run["cell"]], "seed": run["seed"]}
        facts = {"environment": contents["environment"], **run}
        results.append(result_of(facts, UnreadExperiment(description, arrays, trust_code), own_trees))
    return Sweep(
        results=results,
        settings=[{path: column[run["cell"]] for path, column in columns.items()} for run in runs],
        experiment=None if base is None else UnreadExperiment(base, arrays, trust_code),
        status=contents["status"],
        tuned=contents["tuned"],
        choices=map(_choice, contents.get("choices", ())),
    )


def _choice(saved: Mapping[str, Any]) -> Choice:
    over, limits, y, data, last, target, x, maximize = (saved[name] for name in Choice._fields)
    target = None if target is None else float(target)
    paths, limits = zip(
        *((str(path), str(limit)) for path, limit in zip(over, limits, strict=True)), strict=True
    )
    return Choice(paths, limits, str(y), data and str(data), int(last), target, str(x), bool(maximize))


def _joined(saved: Mapping[pathlib.Path, Result | Sweep]) -> Sweep:
    """One sweep with every path that any of them varies, and `experiment` for the folder of each manifest."""
    sweeps = [
        one if isinstance(one, Sweep) else Sweep(results=[one], settings=[{}]) for one in saved.values()
    ]
    if not sweeps:
        raise InputError("The list of folders is empty; name at least one saved run or sweep.")
    if len(sweeps) == 1:
        return sweeps[0]
    shared = os.path.commonpath([file.parent.parent for file in saved])
    columns = dict.fromkeys(path for one in sweeps for path in one._grid.paths if path != NAME)
    by_name = {str(file.parent.relative_to(shared)): one for file, one in zip(saved, sweeps, strict=True)}
    results, settings = [], []
    for name, sweep in by_name.items():
        for cell in sweep._grid.cells:
            own = cell.settings
            values = {p: own[p] if p in own else cell.value_at(p) for p in columns}
            results += [sweep.results[position] for position in cell.positions]
            settings += [{NAME: f"{name}: {own[NAME]}" if NAME in own else name} | values] * len(cell.results)
    varied = {path for one in sweeps for path in one._grid.paths if path not in one.tuned}
    return Sweep(
        results=results,
        settings=settings,
        status="finished" if all(one.status == "finished" for one in sweeps) else "interrupted",
        tuned=dict.fromkeys(path for one in sweeps for path in one.tuned if path not in varied),
        choices=[_limited(choice, by_name) for one in sweeps for choice in one._grid.choices],
    )


def _limited(choice: Choice, by_name: Mapping[str, Sweep]) -> Choice:
    """One folder's choice, which among the others must not speak for those that were not tuned."""
    limits = []
    for path, limit in zip(choice.over, choice.limits, strict=True):
        tuned = [name for name, sweep in by_name.items() if path in sweep.tuned]
        where = f"{abridged(tuned)} only" * (len(tuned) < len(by_name))
        limits.append("; ".join(filter(None, [where, limit])))
    return choice._replace(limits=tuple(limits))


def _column(cells: Sequence[Any], path: str, arrays: Arrays, trust_code: bool) -> list[Any]:
    """A path's value in each cell. Unless all can be rebuilt and told apart, saved labels stand for them."""
    saved = [UnreadSetting(cell["labels"][path], cell["settings"][path]) for cell in cells]
    stand_ins = [each.description if is_scalar(each.description) else each for each in saved]
    if not any(isinstance(each, UnreadSetting) for each in stand_ins):
        return stand_ins
    try:
        distinct = {repr(each.description): each.description for each in saved}
        decoded = {text: decode(description, arrays, trust_code) for text, description in distinct.items()}
    except InputError:
        return stand_ins
    values = [decoded[repr(each.description)] for each in saved]
    rebuilt = labels_for(values, below(path, cells[0]["settings"]))
    return values if len(set(rebuilt)) == len(set(saved)) else stand_ins
