"""What the bounds on local SGD share: the `Bound` that they return, and checks of their assumptions."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from fedjax_sim.aggregators import Mean
from fedjax_sim.core.errors import InputError, brief
from fedjax_sim.experiment import Experiment
from fedjax_sim.participation import Full, Uniform, Weighted
from fedjax_sim.results.grid import Cell
from fedjax_sim.theory.evidence import Evidence
from fedjax_sim.theory.inputs import require_plain_steps
from fedjax_sim.theory.measuring import Constants, Estimator
from fedjax_sim.theory.objectives import Objectives


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bound:
    """A bound at each evaluation of a run. Pass it to `plot(overlay=)`, or print it.

    Attributes:
        label: its name in a legend.
        x, xs: "round" or "steps", and its values.
        ys: the bound.
        measured: the quantity that it bounds, as the mean over seeds.
        terms: the parts of the theorem's right-hand side, by name, which add up to it.
        statement: the inequality, as text.
        assumptions: what it rests on.
        constants: the constants that went into it.
        y: the metric that it is about, or its square, as in "distance_sq".
    """

    label: str
    x: str
    xs: np.ndarray
    ys: np.ndarray
    measured: np.ndarray
    terms: Mapping[str, np.ndarray]
    statement: str
    assumptions: tuple[str, ...]
    constants: Constants
    y: str | None = None
    # What `check` reads: each seed's values, and its own bound if that may depend on the seed.
    _evidence: Evidence | None = None
    _ys_by_seed: np.ndarray | None = None

    def __repr__(self) -> str:
        last = f"{self.ys[-1]:.4g} against a measured {self.measured[-1]:.4g}"
        return f"Bound({self.label}: {last} at {self.x} {self.xs[-1]:g})"

    def __str__(self) -> str:
        sections = {
            "States": self.statement,
            "Assumes": "\n".join(self.assumptions),
            "Constants": str(self.constants),
            "Terms at the end": "\n".join(f"{name:<18}{ys[-1]:.4g}" for name, ys in self.terms.items()),
        }
        blocks = (f"{title}:\n{textwrap.indent(text, '  ')}" for title, text in sections.items())
        return "\n".join([repr(self), *blocks])


def require_axis(x: str, caller: str) -> None:
    if x not in ("round", "steps"):
        raise InputError(f"{caller}'s x cannot be {brief(x)}; give it 'round' or 'steps'.")


def require_local_sgd(cell: Cell, objectives: Objectives, caller: str) -> None:
    """Requires runs of unbiased gradient steps, after which the server moves to the clients' average."""
    require_plain_steps(cell.results[0].experiment, caller)
    algorithm = cell.results[0].experiment.algorithm
    if getattr(algorithm, "mu", 0):
        raise InputError(f"{caller} does not cover FedProx's proximal term; use FedAvg, or mu=0.")
    if algorithm.server_lr != 1:
        raise InputError(f"{caller} does not cover server_lr={algorithm.server_lr}; set it to 1.")
    require_unbiased(cell, objectives, caller)


def require_unbiased(cell: Cell, objectives: Objectives, caller: str) -> None:
    """Requires that each local gradient is unbiased, given all before it, and that none was left out."""
    algorithm = cell.results[0].experiment.algorithm
    if algorithm.batch_order != "independent" and (algorithm.batch_size or np.inf) < objectives.sizes.max():
        raise InputError(
            f"{caller} needs each batch drawn independently of the last, and these are "
            f"{algorithm.batch_order}; set batch_order='independent', or batch_size=None."
        )
    if any(result.metrics["rejected"][-1] for result in cell.results):
        raise InputError(
            f"{caller} does not cover a run that rejected updates with NaN or infinity; remove their cause."
        )


def local_steps(experiment: Experiment, caller: str) -> int:
    """E, which must be one number for all clients."""
    steps = experiment.algorithm.local_steps
    if steps is None or np.ptp(steps) > 0:
        raise InputError(
            f"{caller} needs every client to take the same number of steps a round; give the algorithm one "
            "number as local_steps."
        )
    return int(np.max(steps))


def global_smoothness(constants: Constants, caller: str) -> float:
    """L, which must hold for every w."""
    if constants.kinds["L"] == "estimate":
        raise InputError(
            f"{caller} needs an L that holds for every w, and for this task there is only an estimate at "
            f"one point ({constants['L']:.3g}); pass yours as known={{'L': ...}}."
        )
    return constants["L"]


def curvatures(estimator: Estimator, caller: str) -> tuple[float, float]:
    """L and mu, which must be above 0."""
    if (mu := estimator.table(("mu",))["mu"]) <= 0:
        raise InputError(
            f"{caller} needs every client's objective to be strongly convex, and the least curvature is "
            f"{mu:.3g}; add an L2 penalty and leave no client empty, or use yu_bound."
        )
    smoothness = global_smoothness(estimator.table(("L",)), caller)
    if smoothness < mu:
        raise InputError(f"L = {smoothness:g} is below mu = {mu:g}, which no function has; correct known=.")
    return smoothness, mu


def fixed_step(experiment: Experiment, smoothness: float, caller: str, times: int = 1) -> float:
    """The step size, which must be one number of at most 1/(times L)."""
    lr, limit = experiment._with_plain_steps().algorithm.lr, "1/L" if times == 1 else f"1/({times} L)"
    if not isinstance(lr, float) or not lr > 0 or lr * smoothness * times > 1 + 1e-9:
        raise InputError(
            f"{caller} needs a fixed step size above 0 and at most {limit}, where L = {smoothness:.6g}, and "
            f"this run's is {lr}; set algorithm.lr to such a number."
        )
    return lr


def require_all_clients(
    experiment: Experiment, objectives: Objectives, caller: str, schemes: Sequence[str]
) -> None:
    """Requires that every client works in every round, and is averaged by one of these schemes."""
    is_everyone = cohort_size(experiment, objectives) == objectives.num_clients
    if analysed_scheme(experiment, objectives) not in schemes or not is_everyone:
        cohort = f", cohort={objectives.num_clients}" * (schemes[0] != "full")
        raise InputError(
            f"{caller} needs all clients in every round, averaged as it assumes; use "
            f"fs.theory.with_scheme(experiment, {schemes[0]!r}{cohort})."
        )
    if not objectives.sizes.all():
        raise InputError(
            f"{caller} needs every client to take steps, and some have no data; leave none empty."
        )


def analysed_scheme(experiment: Experiment, objectives: Objectives) -> str | None:
    """Which scheme of Li et al. the experiment amounts to, however it is spelled; None if it has no bound."""
    rule = experiment.participation
    mean = experiment.aggregator.resolved(rule.draws_by_share)
    if type(mean) is not Mean or type(rule) not in (Full, Uniform, Weighted):
        return None
    weights, balanced = mean.weights, objectives.is_balanced
    if experiment.algorithm.scale_losses and not balanced:
        return "transformed II" if weights == "equal" and type(rule) is not Weighted else None
    if type(rule) is Weighted:
        return "I" if weights in ("equal", "unbiased") or (balanced and weights == "size") else None
    if cohort_size(experiment, objectives) == objectives.num_clients:
        return "full" if balanced or weights != "equal" else None
    return "II" if balanced and weights != "share" else None


def cohort_size(experiment: Experiment, objectives: Objectives) -> int:
    """K, for a rule that draws a fixed number of clients."""
    return getattr(experiment.participation, "cohort", objectives.num_clients)
