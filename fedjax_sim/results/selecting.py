"""Finds the runs of a sweep that have some values."""

import bisect
import collections
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fedjax_sim.core.errors import InputError, brief
from fedjax_sim.results import labels
from fedjax_sim.results.grid import Grid


def selected(grid: Grid, where: Mapping[str, Any]) -> set[int]:
    """The positions of the runs that `Sweep.select` keeps. Raises `InputError` if there are none."""
    if not isinstance(where, Mapping):
        raise InputError(f"select cannot take {brief(where)}; give it a dict of paths and values.")
    kept = set(range(len(grid.results)))
    for path, wanted in where.items():
        choices = map(labels.unboxed, wanted if isinstance(wanted, list) else [wanted])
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
    hidden = labels.below(path, grid.paths)
    index: dict[Any, list[int]] = collections.defaultdict(list)
    for value, label, positions in present:
        names = () if path == "seed" or isinstance(value, str) else (label, label.partition("(")[0])
        for key in {labels.identity(value, hidden), *names}:
            index[key] += positions
    numbers = sorted(key for key in index if labels.is_number(key) and not math.isnan(key))
    for wanted in choices:
        keys = [labels.identity(wanted, hidden)]
        if labels.is_number(wanted) and math.isfinite(wanted):
            # A grid from np.logspace holds 0.010000000000000002 where its user types 0.01.
            low, high = wanted - 1e-14 * abs(wanted), wanted + 1e-14 * abs(wanted)
            keys += numbers[bisect.bisect_left(numbers, low) : bisect.bisect_right(numbers, high)]
        if not any(key in index for key in keys):
            known = labels.listed(label for _, label, _ in present)
            raise InputError(f"No run has {path} = {brief(wanted)}; choose from {known}.")
        for key in keys:
            yield from index.get(key, ())
