"""Joins a task whose columns are split among parties to an algorithm for one."""

import dataclasses
from collections.abc import Iterator
from typing import Any, cast

import jax
import numpy as np

from fedjax_sim.algorithms import VerticalSGD
from fedjax_sim.core.problem import Problem
from fedjax_sim.core.tracing import is_traced
from fedjax_sim.experiment import Experiment
from fedjax_sim.planning.traffic import Traffic
from fedjax_sim.stages.forms import Forms
from fedjax_sim.stages.plan import Learner
from fedjax_sim.tasks.vertical.network import VerticalProblem

# For each slot, what parties that hold columns lack, and what to do beside leaving it out.
_UNUSED = {
    "participation": ("needs every party in every step", ", and sample rows with batch_size"),
    "fleet": ("does not model the parties' devices", ""),
    "protocol": ("has its parties take each step together", ""),
    "attack": ("has no clients that could attack", ""),
    "compression": ("sends no model updates to compress", ""),
    "privacy": ("has no accounting for what its parties see", ", or use its noise, which claims no epsilon"),
    "transport": ("always adds by secret shares", ", and give it messages=True to exchange them for real"),
    "aggregator": ("has no model updates to aggregate", ""),
}


def party_clashes(e: Experiment) -> Iterator[str]:
    """A sentence for each misfit. It reads no data, so it can come before ids are matched."""
    name, task = type(e.algorithm).__name__, type(e.task).__name__
    if e.task.splits_columns and not e.algorithm._pools_data:
        yield (
            f"{name} needs clients with whole examples, and the parties of {task} hold columns; use "
            "VerticalSGD, or Pooled to train on the joined table."
        )
    if not e.algorithm._splits_columns:
        return
    if not e.task.splits_columns:
        yield f"{name} needs parties that hold columns, and {task} has none; use Vertical, or FedAvg."
    for slot, (lack, instead) in _UNUSED.items():
        part, usual = getattr(e, slot), getattr(Experiment, slot)
        seen: Any = jax.tree.structure if is_traced(part) else lambda part: part
        if seen(part) != seen(usual):
            yield f"{name} {lack}, so {type(part).__name__} has no use here; leave out {slot}{instead}."


def among_parties(experiment: Experiment, problem: Problem) -> Problem:
    """The problem with the algorithm's exchange in it, if it has one."""
    if not experiment.algorithm._splits_columns:
        return problem
    own = cast(VerticalSGD, experiment.algorithm)
    return cast(VerticalProblem, problem).exchanging(type(own).__name__, own.bound, own.noise, own.messages)


def with_exchanges(traffic: Traffic, learner: Learner, forms: Forms) -> Traffic:
    """The traffic with all that the parties send in a round, if there are any."""
    if not learner.algorithm._splits_columns:
        return traffic
    up, down = cast(VerticalProblem, learner.problem).bytes_per_row(forms.broadcast.params.tree)
    rows = _rows_in_a_round(learner)
    return dataclasses.replace(traffic, up=rows * up, down=rows * down)


def _rows_in_a_round(learner: Learner) -> int:
    algorithm, batch, rows = learner.algorithm, learner.batching.size, learner.problem.shape.largest
    work = int(np.sum(algorithm._local_work))
    if batch is None:
        return work * rows
    per_pass = -(-rows // batch)
    steps = work if algorithm.local_steps is not None else work * per_pass
    if algorithm.batch_order == "independent":
        return steps * batch
    return steps // per_pass * rows + steps % per_pass * batch
