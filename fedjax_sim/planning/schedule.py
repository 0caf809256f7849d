"""Chooses between the engine's two schedules, the dense one and the lanes. They differ only by rounding."""

import numpy as np

from fedjax_sim.core.loops import Bounds
from fedjax_sim.engine.dense import Dense
from fedjax_sim.stages.plan import Learner, Plan


def step_range(learner: Learner) -> tuple[int, int]:
    """The fewest and the most local steps that a client with data is asked for."""
    work = learner.algorithm._local_work
    least, most = (int(work.min()), int(work.max())) if isinstance(work, np.ndarray) else (work, work)
    if learner.algorithm.local_steps is not None or (batch := learner.batching.size) is None:
        return least, most
    sizes = learner.problem.population.possible_sizes()
    return least * -(-int(sizes[sizes > 0][0]) // batch), most * -(-int(sizes[-1]) // batch)


def of_known_length(
    plan: Plan, steps: int | None = None, largest: int | None = None, reversible: bool = False
) -> Plan:
    """The plan on the dense schedule.

    Args:
        steps: the most local steps that it is compiled for; by default its own most.
        largest: the most examples in a full batch that it is compiled for, if more than any client has.
        reversible: whether every loop that a gradient passes is to have a known length.
    """
    least, most = step_range(plan)
    steps = steps or most
    tuning = None if plan.tuning is None else Dense(known=int(plan.tuning._local_work))
    ragged = least < steps or plan.protocol.cuts_work_short
    bounds = _bounds(plan, largest, reversible)
    return plan.replace(dense=Dense(known=steps, ragged=ragged), dense_tuning=tuning, bounds=bounds)


def _bounds(plan: Plan, largest: int | None, reversible: bool) -> Bounds:
    if not reversible and plan.batching.size is not None:
        return Bounds()
    largest, chunk = max(largest or 0, int(plan.problem.population.largest_size())), plan.problem.shape.chunk
    holders = getattr(plan.problem, "test_holders", None) if reversible else None
    # In whole chunks, so that clients of nearly the same sizes share a program.
    return Bounds(-(-largest // chunk) * chunk, holders and int(np.diff(holders.offsets).max()), reversible)
