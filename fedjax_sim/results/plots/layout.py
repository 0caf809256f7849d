"""Which swept paths go where in a figure, and what the figure calls them. It imports no Matplotlib."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedjax_sim.core.errors import InputError
from fedjax_sim.results.grid import Cell, Grid, Paths, is_number, is_scalar

# Swept paths that vary together, and so take one role in a figure, such as its colour or its columns.
Factor = tuple[str, ...]

MAX_PANELS = 64
_PATH_NAMES = {
    "local_epochs": ("E", "Local epochs E"),
    "local_steps": ("E", "Local steps E"),
    "lr": ("η", "Step size η"),
    "server_lr": ("server η", "Server step size"),
    "alpha": ("α", "α"),
    "task.partition.alpha": ("α", "Dirichlet α"),
    "mu": ("μ", "μ"),
    "num_clients": ("clients", "Clients"),
}
_MODEL_NAMES = {"avg": "averaged iterate", "global": "server's model"}
_METRIC_NAMES = {
    "train_loss": "Training loss",
    "test_loss": "Test loss",
    "test_accuracy": "Test accuracy",
    "test_auc": "Test AUC",
    "test_dice": "Test Dice",
    "test_rmse": "Test RMSE",
    "test_mae": "Test mean absolute error",
    "test_r2": "Test R²",
    "test_auprc": "Test AUPRC",
    "test_balanced_accuracy": "Test balanced accuracy",
    "test_f1": "Test F1",
    "test_ece": "Test calibration error",
    "test_brier": "Test Brier score",
    "test_perplexity": "Test perplexity",
    "test_top3_accuracy": "Test top-3 accuracy",
    "gap": "F(w) − F*",
    "distance": "‖w − w*‖",
    "grad_norm_sq": "‖∇F(w)‖²",
    "drift": "Client drift",
    "round": "Round",
    "max_local_grad_sq": "Largest local ‖g‖²",
    "steps": "Local steps T",
    "gradients": "Gradient steps, all clients",
    "gradient_evaluations": "Gradients evaluated, all clients",
    "consensus": "Consensus distance",
    "bytes_up": "Bytes uploaded",
    "bytes_down": "Bytes downloaded",
    "time": "Simulated seconds",
    "epsilon": "Privacy spent ε",
    "deployment_epsilon": "The deployment's ε, not this run's",
    "rejected": "Updates rejected",
}
_METRIC_NAMES |= {
    name.replace("test_", "val_"): text.replace("Test", "Validation")
    for name, text in _METRIC_NAMES.items()
    if name.startswith("test_")
}


def metric_name(name: str) -> str:
    """A metric's name on an axis. A user's own is left as it is."""
    prefix, _, plain = name.partition("_")
    if prefix in _MODEL_NAMES and plain in _METRIC_NAMES:
        return f"{_METRIC_NAMES[plain]}, {_MODEL_NAMES[prefix]}"
    return _METRIC_NAMES.get(name, name)


def path_name(grid: Grid, path: str, long: bool = False) -> str:
    """A path's name in a legend, or with `long` on an axis. Paths with one short name keep their own."""
    symbol, full = _names(path)
    if sum(_names(other)[0] == symbol for other in grid.paths) > 1:
        return path
    return full if long else symbol


def _names(path: str) -> tuple[str, str]:
    last = path.rpartition(".")[2]
    words = last.replace("_", " ")
    return _PATH_NAMES.get(path) or _PATH_NAMES.get(last) or (words, words.capitalize())


def short(name: object) -> str:
    """A client's or a class's name, cut to fit a tick or a title."""
    text = str(name)
    return text if len(text) <= 16 else text[:15] + "…"


def caption(grid: Grid, cell: Cell, paths: Sequence[str]) -> str:
    """A cell's values at some paths, as in `FedProx, μ = 0.1`."""
    pieces = []
    for path in paths:
        value, label = cell.settings[path], cell.labels[path]
        if value is None and any(_gates(grid, other, path) for other in paths if other != path):
            continue
        speaks_for_itself = path == "experiment" or (not is_scalar(value) and label[:1].isupper())
        pieces.append(label if speaks_for_itself else f"{path_name(grid, path)} = {label}")
    return ", ".join(pieces)


def levels(grid: Grid, paths: Sequence[str]) -> dict[tuple[str, ...], Cell]:
    """One cell for each combination of values at some paths: numbers ascending, the rest as swept."""
    places = {path: {key: place for place, (key,) in enumerate(grid.groups([path]))} for path in paths}

    def order(cell: Cell) -> list[tuple[int, float]]:
        return [
            (0, value) if is_number(value := cell.settings[path]) else (1, places[path][cell.labels[path]])
            for path in paths
        ]

    firsts = [cells[0] for cells in grid.groups(paths).values()]
    return {cell.key(paths): cell for cell in sorted(firsts, key=order)}


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """Up to `most` indices below `count`, evenly spaced from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def is_numeric(grid: Grid, paths: Sequence[str]) -> bool:
    """Whether the first path has only numbers, and its value fixes those of the others."""
    in_step = len(paths) > 0 and len(grid.groups(paths)) == len(grid.groups(paths[:1]))
    return in_step and all(is_number(cell.settings[paths[0]]) for cell in grid.cells)


def curve_roles(grid: Grid, given: Mapping[str, Paths | None], one_panel: bool) -> dict[str, Factor]:
    """The paths by role. Those not given fill "hue", "col" and "row", so that no two cells end up alike.

    Where that would make too many panels, the paths with many values set the colour.
    """

    def fit(factors: Iterable[Factor]) -> bool:
        return math.prod(len(grid.groups(factor)) for factor in factors) <= MAX_PANELS

    if one_panel and (given["col"] or given["row"]):
        raise InputError("One Axes cannot hold several panels; leave out either ax, or col and row.")
    placed, factors = _split_paths(grid, given)
    # Algorithms are what a reader compares, so they share a panel.
    factors.sort(key=lambda factor: not {"algorithm", "experiment"} & set(factor))
    roles = [role for role in (("hue",) if one_panel else ("hue", "col", "row")) if role not in placed]
    if "hue" in roles and not fit(factors[1:3]):
        factors.insert(0, factors.pop(max(range(len(factors)), key=lambda at: len(grid.groups(factors[at])))))
    for factor in factors:
        fits = fit([placed.get("col", ()), placed.get("row", ()), factor])
        role = roles.pop(0) if roles and (roles[0] == "hue" or fits) else "hue"
        placed[role] = placed.get(role, ()) + factor
    return placed


def heatmap_roles(grid: Grid, given: Mapping[str, Paths | None]) -> tuple[Factor, Factor, Factor]:
    """The paths of "across", "down" and "col". Those not given fill the axes, and then the panels."""
    placed, factors = _split_paths(grid, given)
    roles = [role for role in ("across", "down") if role not in placed]
    if len(factors) > len(roles):
        # Numbers make the better axes, which leaves the panels to algorithms and other parts.
        factors.sort(key=lambda factor: not is_numeric(grid, factor))
    for factor in factors:
        role = roles.pop(0) if roles else "col"
        placed[role] = placed.get(role, ()) + factor
    if not placed.get("across") and not placed.get("down"):
        raise InputError(
            "A heat map needs a swept path for an axis, and none is left; use summary() instead."
        )
    return placed.get("across", ()), placed.get("down", ()), placed.get("col", ())


def _split_paths(grid: Grid, given: Mapping[str, Paths | None]) -> tuple[dict[str, Factor], list[Factor]]:
    """The paths that the user gave a role, each with those that belong with it; and the factors left over."""
    placed = {role: grid.require_paths(paths) for role, paths in given.items() if paths is not None}
    for (first, some), (second, others) in itertools.combinations(placed.items(), 2):
        if shared := set(some) & set(others):
            raise InputError(f"{min(shared)} is given as both {first} and {second}; keep one of them.")
    taken = {path for paths in placed.values() for path in paths}
    factors: list[Factor] = []
    for path in grid.paths:
        if path in taken or path in grid.tuned or len(grid.groups([path])) == 1:
            continue
        role = next((role for role, paths in placed.items() if _belongs(grid, path, paths)), None)
        if role:
            placed[role] += (path,)
            continue
        joined = [factor for factor in factors if _belongs(grid, path, factor)]
        place = factors.index(joined[0]) if joined else len(factors)
        factors = [factor for factor in factors if factor not in joined]
        factors.insert(place, (*itertools.chain(*joined), path))
    return placed, factors


def _belongs(grid: Grid, path: str, others: Sequence[str]) -> bool:
    """Whether a path moves with one of the others, or exists only for some of its values."""
    for other in others:
        pairs = len(grid.groups([path, other]))
        counts = len(grid.groups([path])), len(grid.groups([other]))
        if min(counts) > 1 and (pairs in counts or _gates(grid, other, path) or _gates(grid, path, other)):
            return True
    return False


def _gates(grid: Grid, gate: str, path: str) -> bool:
    """Whether the value at `gate` decides if there is any at `path`, as the algorithm does for its mu."""
    absent = [{cell.settings[path] is None for cell in cells} for cells in grid.groups([gate]).values()]
    return {True} in absent and {False} in absent and {True, False} not in absent
