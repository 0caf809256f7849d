"""Reads and checks what theory is given: an experiment, or runs that differ only in their seed.

`caller` is the function or theorem that an error names.
"""

import contextlib
from collections.abc import Iterator, Sequence, Set
from typing import Any

import jax
import jax.experimental
import numpy as np

from fedjax_sim.algorithms import FedAvg, FedProx
from fedjax_sim.core.errors import InputError, brief
from fedjax_sim.core.part import changed_values
from fedjax_sim.core.programs import one_call
from fedjax_sim.experiment import Experiment
from fedjax_sim.results.grid import Cell, Grid
from fedjax_sim.results.result import Result
from fedjax_sim.results.sweep import Sweep

# Anything not listed must be at its default, so a new slot or argument is refused until it is thought about.
_SLOTS = {"task", "algorithm", "participation", "aggregator"}
_HARMLESS = {"rounds", "eval_every", "seed", "average", "metrics"}
_ARGUMENTS = {"lr", "local_epochs", "local_steps", "batch_size", "batch_order", "scale_losses", "mu"}
_STEPPERS = {"optimizer", "server_optimizer", "server_lr"}


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """One call of the library in float64, whatever JAX's setting, and quietly where a run blows up."""
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    with home.enable_x64(True), one_call(), np.errstate(over="ignore", invalid="ignore"):
        yield


def require_experiment(experiment: Any, caller: str) -> None:
    if not isinstance(experiment, Experiment):
        raise InputError(f"{caller} cannot take {brief(experiment)}; give it an fs.Experiment.")


def require_plain_steps(experiment: Experiment, caller: str) -> None:
    """Requires FedAvg or FedProx, with plain SGD at both ends and nothing else acting on the updates."""
    algorithm = experiment.algorithm
    if type(algorithm) not in (FedAvg, FedProx):
        raise InputError(f"{caller} does not cover {type(algorithm).__name__}; use FedAvg.")
    for name in ("optimizer", "server_optimizer"):
        if not getattr(algorithm, name).is_plain:
            raise InputError(f"{caller} does not cover {name}={getattr(algorithm, name)}; use SGD().")
    require_nothing_else(experiment, caller, _STEPPERS)


def require_nothing_else(experiment: Experiment, caller: str, arguments: Set[str]) -> None:
    """Requires defaults, but for who takes part, the local work, and these arguments of the algorithm."""
    others = changed_values(experiment).keys() - _SLOTS - _HARMLESS
    others |= changed_values(experiment.algorithm).keys() - _ARGUMENTS - arguments
    if others:
        raise InputError(f"{caller} does not cover a run that sets {min(others)}; leave it at its default.")


def cells_of(runs: Any, caller: str, metrics: Sequence[str] = (), diverged: bool = False) -> list[Cell]:
    """The cells of a result or a sweep, none of which lacks one of `metrics`, or diverged unless it may."""
    if not isinstance(runs, Result | Sweep):
        raise InputError(f"{caller} cannot take {brief(runs)}; give it what fs.run or fs.sweep returns.")
    grid = Grid([runs], [{}]) if isinstance(runs, Result) else Grid(runs.results, runs.settings)
    grid.require_metric("round")
    for result in grid.results:
        for name in metrics:
            result.metrics[name]  # A missing metric raises its own reason.
        if result.diverged and not diverged:
            raise InputError(
                f"{caller} cannot use the run of seed {result.seed}, which diverged in round "
                f"{result.diverged_round}; lower the step size or the local work."
            )
    return grid.cells


def one_cell(runs: Any, caller: str, metrics: Sequence[str] = (), diverged: bool = False) -> Cell:
    """The seeds of one experiment."""
    cells = cells_of(runs, caller, metrics, diverged)
    if len(cells) > 1:
        raise InputError(
            f"{caller} takes the seeds of one experiment, and this sweep has {len(cells)} cells; "
            f"choose one with {selection(cells)}."
        )
    return cells[0]


def selection(cells: Sequence[Cell]) -> str:
    """A call that picks the first of several cells, for a message."""
    first = cells[0]
    varied = [path for path in first.labels if any(cell.labels[path] != first.labels[path] for cell in cells)]
    return f"select({{{', '.join(f'{path!r}: ...' for path in varied)}}})"


def running_mean(cell: Cell, name: str, caller: str, values: np.ndarray | None = None) -> np.ndarray:
    """By seed, and for R = 1, 2 ...: a metric's mean over the models that rounds 1 to R start from.

    `values` take the place of the metric's own.
    """
    if len(cell.rounds) < 2:
        raise InputError(f"{caller} has no round to average {name} over; run at least one.")
    if len(cell.rounds) != cell.rounds[-1] + 1:
        raise InputError(f"{caller} averages {name} over every round; run with eval_every=1.")
    return np.cumsum((cell.curves(name) if values is None else values)[:, :-1], axis=1) / cell.rounds[1:]
