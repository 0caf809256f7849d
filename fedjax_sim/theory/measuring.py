"""A problem's constants, such as L, mu and sigma^2, each with how far it can be trusted."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np

from fedjax_sim.algorithms.base import Server
from fedjax_sim.algorithms.personal import Personal
from fedjax_sim.core.errors import InputError, brief, suggest
from fedjax_sim.core.part import untraced
from fedjax_sim.core.programs import code_stamp
from fedjax_sim.core.trees import Vector
from fedjax_sim.experiment import Experiment
from fedjax_sim.models.augmented import is_augmented
from fedjax_sim.results.grid import Cell, is_number, unboxed
from fedjax_sim.results.result import Result
from fedjax_sim.results.sweep import Sweep
from fedjax_sim.tasks import Nonconvex, Task
from fedjax_sim.tasks.examples import ExampleProblem
from fedjax_sim.tasks.quadratic import QuadraticProblem
from fedjax_sim.theory.inputs import one_cell
from fedjax_sim.theory.linear import linear_objectives
from fedjax_sim.theory.objectives import CauchyObjectives, Known, Objectives, QuadraticObjectives, Unknown
from fedjax_sim.theory.probing import ProbedObjectives

if TYPE_CHECKING:
    import pandas as pd


Given = Mapping[str, float] | None

MEANINGS = {
    "L": "smoothness of every F_k",
    "mu": "least curvature of every F_k",
    "F_star": "least value of F",
    "Gamma": "F* - sum of p_k F_k*",
    "sigma_sq": "largest variance of a client's gradient",
    "weighted_sigma_sq": "sum of p_k^2 sigma_k^2",
    "dissimilarity": "sum of p_k |grad F_k - grad F|^2",
    "G_sq": "largest squared norm of a local gradient",
    "L_pooled": "smoothness of F",
    "zeta_sq": "sum of p_k |grad F_k(w*)|^2",
    "hessian_dissimilarity": "largest norm of Hessian F_k - Hessian F",
}


class MissingConstant(InputError, KeyError):
    """A constant was asked for that is not in the table."""

    __str__ = InputError.__str__  # KeyError's own would put the sentence in quotes.


class Constants(Mapping[str, float]):
    """Numbers by name, which print as a table. Asking for an absent one raises the reason.

    Attributes:
        kinds: for each name, "exact", "upper bound", "estimate", or "given" by you.
        client_sigma_sq: each client's sigma_k^2, of the same kind as `sigma_sq`; or None.
    """

    def __init__(
        self, found: Mapping[str, Known], absent: Mapping[str, str], client_sigma_sq: np.ndarray | None
    ) -> None:
        self._found, self._absent = dict(found), dict(absent)
        self.kinds = {name: known.kind for name, known in found.items()}
        self.client_sigma_sq = client_sigma_sq

    def __getitem__(self, name: str) -> float:
        if name in self._found:
            return float(self._found[name].value)
        if name in self._absent:
            raise MissingConstant(f"{name} is not known, as {self._absent[name]}.")
        raise MissingConstant(f"There is no constant {name!r}; {suggest(name, self._found)}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def __repr__(self) -> str:
        rows = [f"{name:<23}{self[name]:<13.6g}{self.kinds[name]:<13}{self._meaning(name)}" for name in self]
        rows += [f"{name:<23}not known, as {reason}" for name, reason in self._absent.items()]
        return "\n".join(rows)

    def to_dataframe(self) -> pd.DataFrame:
        """A row for each constant that is known: `value`, `kind` and `meaning`."""
        import pandas as pd

        rows = [(self[name], self.kinds[name], self._meaning(name)) for name in self]
        return pd.DataFrame(rows, index=list(self), columns=["value", "kind", "meaning"])

    def _meaning(self, name: str) -> str:
        return ", ".join(filter(None, (MEANINGS[name], self._found[name].note)))


def constants(source: Task | Experiment | Result | Sweep, *, known: Given = None) -> Constants:
    """L, mu, F*, Gamma, the gradients' variance and dissimilarity, and G^2, each marked with its kind.

    Args:
        source: a task, for full batches; an experiment, for its batches and its `scale_losses`; or a result
            or a sweep of seeds, which adds G^2 as met along those runs.
        known: constants that you have worked out, by name, which take the place of ours.
    """
    if isinstance(source, Result | Sweep):
        cell = one_cell(source, "constants")
        return Estimator(cell.results[0].experiment, cell, known).table(MEANINGS)
    if not isinstance(source, Task | Experiment):
        raise InputError(
            f"{brief(source)} has no constants; give a task, an experiment, a result or a sweep."
        )
    experiment = source if isinstance(source, Experiment) else Experiment(task=source)
    return Estimator(experiment, None, known).table(MEANINGS)


class Estimator:
    """Measures the objectives that clients descend: F_k with weight p_k, or N p_k F_k with weight 1/N."""

    def __init__(self, experiment: Experiment, cell: Cell | None, known: Given) -> None:
        experiment = untraced("fs.theory", experiment, known)
        if experiment.redraw and cell is not None and len(cell.results) > 1:
            raise InputError(
                "Constants are those of one task, and with redraw each seed has its own; leave redraw out, "
                "or give a single run."
            )
        self._algorithm, self._cell, self._known = experiment.algorithm, cell, _checked(known)
        params = None if cell is None or cell.diverged else _whole_model(cast(Result, cell.results[0]))
        self.objectives = _objectives_of(experiment.task, experiment.seed, params)
        scaled, entries = experiment.algorithm.scale_losses, len(self.objectives.shares)
        self._scales = self.objectives.scales if scaled else np.ones(entries)
        self._weights = np.full(entries, 1 / entries) if scaled else self.objectives.shares

    def table(self, names: Iterable[str]) -> Constants:
        """The named constants, with the reason for each that cannot be had."""
        found, absent, variances = {}, {}, None
        for name in names:
            try:
                found[name] = self._measure(name)
            except Unknown as reason:
                absent[name] = str(reason)
        if any("sigma" in name and known.kind != "given" for name, known in found.items()):
            with contextlib.suppress(Unknown):
                variances = np.broadcast_to(self._variances.value, self.objectives.num_clients)
        return Constants(found, absent, variances)

    def _measure(self, name: str) -> Known:
        if name in self._known:
            return Known(self._known[name], "given")
        objectives, counted = self.objectives, self._weights > 0
        match name:
            case "L":
                return objectives.smoothness().map(lambda each: (self._scales * each)[counted].max())
            case "mu":
                return objectives.curvature().map(lambda each: (self._scales * each)[counted].min())
            case "F_star":
                return objectives.least()
            case "Gamma":
                shares = objectives.shares
                return objectives.excess().map(lambda each: shares @ np.where(shares > 0, each, 0))
            case "sigma_sq":
                return self._variances.map(lambda each: each[counted].max())
            case "weighted_sigma_sq":
                return self._weighted_sigma_sq()
            case "dissimilarity":
                (each, whole), kind, note = objectives.gradients()
                return Known(max(self._weights @ (self._scales**2 * each) - whole, 0.0), kind, note)
            case "L_pooled":
                return objectives.pooled_smoothness()
            case "zeta_sq":
                return objectives.gradients_at_optimum().map(
                    lambda each: self._weights @ (self._scales**2 * each)
                )
            case "hessian_dissimilarity":
                return self._hessian_dissimilarity()
        return self._g_sq()

    def _hessian_dissimilarity(self) -> Known:
        try:
            return self.objectives.hessian_distances(self._scales).map(
                lambda each: each[self._weights > 0].max()
            )
        except Unknown:
            # F's Hessian is a mean of the clients', so both lie between mu and L.
            with contextlib.suppress(Unknown):
                if (most := self._measure("L")).kind != "estimate":
                    return Known(max(most.value - self._measure("mu").value, 0), "upper bound", "as L - mu")
            raise

    def _weighted_sigma_sq(self) -> Known:
        clients_an_entry = self.objectives.num_clients / len(self._weights)
        squares = self._weights**2 / clients_an_entry
        if "sigma_sq" in self._known:
            return Known(self._known["sigma_sq"] * squares.sum(), "upper bound", "from the given sigma_sq")
        return self._variances.map(lambda each: squares @ each)

    def _g_sq(self) -> Known:
        if self._cell is None:
            raise Unknown("it is met along a run; pass what fs.run or fs.sweep returns")
        if self._cell.diverged:
            raise Unknown("a run diverged, and its gradients have no bound; lower the step size")
        if not self._cell.has("max_local_grad_sq"):
            raise Unknown(
                "this task's runs do not record local gradients; use one with a solved optimum, or pass "
                "known={'G_sq': ...}"
            )
        largest = max(result.metrics["max_local_grad_sq"].max() for result in self._cell.results)
        return Known(largest, "estimate", f"as met in {len(self._cell.results)} run(s)")

    @functools.cached_property
    def _variances(self) -> Known:
        """Each client's sigma_k^2: the task's added noise, and what drawing a batch adds."""
        if self.objectives.has_random_model:
            raise Unknown("training is random in the model too, as by dropout; pass known={'sigma_sq': ...}")
        noise = self.objectives.dim * float(self.objectives.problem.noise or 0) ** 2
        factors = self._batch_factors()
        one = self.objectives.example_variance() if factors.any() else Known(0.0, "exact")
        return one.map(lambda variance: self._scales**2 * (noise + factors * variance))

    def _batch_factors(self) -> np.ndarray:
        """A batch's variance over one example's. Without replacement, that of a pass's smallest batch."""
        size, order, examples = self._algorithm.batch_size, self._algorithm.batch_order, self.objectives.sizes
        if size is None:
            return np.zeros(len(examples))
        if order == "independent":
            return (examples > 1) / size
        if order == "ordered" and examples.max() > size:
            raise Unknown("ordered batches are not random; use batch_order='independent' or 'shuffled'")
        smallest = (examples - 1) % size + 1
        return np.maximum(examples - smallest, 0) / np.maximum(examples - 1, 1) / smallest


def _objectives_of(task: Task, seed: int, params: Any) -> Objectives:
    """A task's objectives. What has no formula is probed at `params`, or else at the seed's first model."""
    by_formula = _by_formula(task, jax.dtypes.canonicalize_dtype(float), (task.stamp(), code_stamp(task)))
    if by_formula is not None:
        return by_formula
    if not isinstance(task.problem(), ExampleProblem):
        raise InputError(
            f"Constants need every client's examples, and this {type(task).__name__} task does not store "
            "them; use fewer clients, with the data's stored=True."
        )
    if task.problem().num_architectures > 1 or task.problem().keeps_statistics:
        raise InputError(
            "Constants need one model whose loss depends on its parameters alone; use a single model with "
            "no BatchNorm."
        )
    if is_augmented(getattr(task, "model", None)):
        raise InputError(
            "Constants are those of the loss on the stored images, which Augmented does not train on; give "
            "the model alone."
        )
    return (linear_objectives(task) or ProbedObjectives)(task, seed, params)


@functools.lru_cache(maxsize=8)
def _by_formula(task: Task, precision: np.dtype, stamp: Hashable) -> Objectives | None:
    """The objectives, if they depend on no run. `precision` and `stamp` only key the cache."""
    problem = task.problem()
    if isinstance(problem, QuadraticProblem):
        return QuadraticObjectives(task)
    if type(task) is Nonconvex:
        return CauchyObjectives(task)
    if (kind := linear_objectives(task)) and getattr(problem, "optimum", None) is not None:
        return kind(task, 0, None)
    return None


def _whole_model(result: Result) -> Any:
    """A run's last model, or None where only its clients have whole ones."""
    algorithm, kept = result.experiment.algorithm, result.state.server
    if not isinstance(algorithm, Personal):
        return result.params
    server = Server(Vector(result.params), kept["shared"], kept["private"])
    return None if algorithm._global_model(server) is None else result.params


def _checked(known: Any) -> dict[str, float]:
    if known is not None and not isinstance(known, Mapping):
        raise InputError(f"known cannot be {brief(known)}; give a dict such as {{'L': 2.0}}.")
    checked = {}
    for name, given in (known or {}).items():
        if name not in MEANINGS:
            raise InputError(f"There is no constant {name!r}; {suggest(name, MEANINGS)}")
        value = unboxed(given)
        if not is_number(value) or not math.isfinite(value):
            raise InputError(f"The known {name} cannot be {brief(given)}; give a finite number.")
        if value < 0 and name not in ("mu", "F_star"):
            raise InputError(f"The known {name} cannot be {brief(given)}; give a number of at least 0.")
        checked[name] = float(value)
    return checked
