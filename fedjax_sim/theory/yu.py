"""The nonconvex bound for local SGD of Yu, Yang and Zhu, "Parallel Restarted SGD" (AAAI 2019).

It bounds the mean over all T steps of |grad F|^2 at the clients' average, which exists as a model only when
a round starts. docs/theory.md derives the bound, and the step from it to the models that are evaluated.
"""

from typing import Literal

import numpy as np

from fedjax_sim.core.errors import InputError
from fedjax_sim.results.result import Result
from fedjax_sim.results.sweep import Sweep
from fedjax_sim.theory import bound
from fedjax_sim.theory.bound import Bound
from fedjax_sim.theory.evidence import evidence_of
from fedjax_sim.theory.inputs import one_cell
from fedjax_sim.theory.measuring import Estimator, Given

_NAME = "The bound of Yu et al."

_STATEMENT = """\
Over all T steps, the mean of E|grad F|^2 at the clients' average is at most
A = 2 (F(w_0) - F*)/(lr T) + 4 lr^2 E^2 G^2 L^2 + L lr sigma^2/N, the sum of the terms.
So over the models that rounds start from, which is what is measured, it is at most
min(E A, (sqrt(A) + L lr G sqrt((E - 1)(2E - 1)/6))^2)"""


def yu_bound(runs: Result | Sweep, *, x: Literal["round", "steps"] = "round", known: Given = None) -> Bound:
    """The bound on the running mean of FedAvg's expected `grad_norm_sq`, which needs no convexity.

    After R rounds, `measured` is the mean over the models of rounds 0 to R - 1, and `ys` bounds that mean,
    not one round's value. Raises `InputError` if the runs do not meet the theorem's terms.

    Args:
        runs: a result, or a sweep of seeds, with `eval_every=1`.
        x: the axis to draw it over.
        known: as for `constants`. Any lower bound on F* will do for `F_star`.
    """
    bound.require_axis(x, "yu_bound")
    cell = one_cell(runs, "yu_bound", ["grad_norm_sq"])
    experiment = cell.results[0].experiment
    estimator = Estimator(experiment, cell, known)
    bound.require_local_sgd(cell, estimator.objectives, _NAME)
    steps = bound.local_steps(experiment, _NAME)
    schemes = ["full"] * estimator.objectives.is_balanced + ["transformed II"]  # Their mean is a plain one.
    bound.require_all_clients(experiment, estimator.objectives, _NAME, schemes)
    constants = estimator.table(("L", "F_star", "sigma_sq", "G_sq"))
    smoothness = bound.global_smoothness(constants, _NAME)
    lr = bound.fixed_step(experiment, smoothness, _NAME)
    evidence = evidence_of(cell, "grad_norm_sq", _NAME, averaged=True)
    measured = evidence.samples.mean(axis=0)

    if cell.has("gap") and constants.kinds["F_star"] != "given":
        first_gap = cell.curves("gap")[:, 0].mean()
    else:
        first_gap = cell.curves("train_loss")[:, 0].mean() - constants["F_star"]
    if first_gap < 0 and constants.kinds["F_star"] == "given":
        raise InputError("The known F_star is above the first loss; give a lower bound on F.")
    total_steps, clients = cell.rounds[1:] * steps, estimator.objectives.num_clients
    stride_sq = (smoothness * lr) ** 2 * constants["G_sq"]
    terms = {
        "start": 2 * max(first_gap, 0) / (lr * total_steps),
        "drift": np.full(len(measured), 4 * steps**2 * stride_sq),
        "noise": np.full(len(measured), smoothness * lr * constants["sigma_sq"] / clients),
    }
    over_steps = sum(terms.values())
    within_round = stride_sq * (steps - 1) * (2 * steps - 1) / 6
    return Bound(
        label="bound of Yu et al. on the running mean",
        x=x,
        xs=cell.rounds[1:] if x == "round" else total_steps,
        ys=np.minimum(steps * over_steps, (np.sqrt(over_steps) + np.sqrt(within_round)) ** 2),
        measured=measured,
        terms=terms,
        statement=_STATEMENT,
        assumptions=(
            f"Every F_k is {smoothness:.6g}-smooth, and F is at least F*.",
            f"All N = {clients:,} clients count alike, and take E = {steps} steps in every round.",
            f"The step size {lr:.6g} is fixed, and at most 1/L.",
            "Local gradients are unbiased, with variance at most sigma^2 and second moment at most G^2.",
        ),
        constants=constants,
        y="grad_norm_sq",
        _evidence=evidence,
    )
