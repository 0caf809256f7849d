"""Chooses between the engine's two schedules, the dense one and the lanes. They differ only by rounding."""

import numpy as np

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


def of_known_length(plan: Plan, steps: int | None = None) -> Plan:
    """The plan on the dense schedule, compiled for its own most steps, or for `steps` if given."""
    least, most = step_range(plan)
    steps = steps or most
    tuning = None if plan.tuning is None else Dense(known=plan.tuning.local_steps)
    ragged = least < steps or plan.protocol.cuts_work_short
    return plan.replace(dense=Dense(known=steps, ragged=ragged), dense_tuning=tuning)
