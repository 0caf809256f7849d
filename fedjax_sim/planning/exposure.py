"""The facts of an experiment that its privacy accounting depends on."""

import functools

import jax.numpy as jnp
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.tracing import on_host
from fedjax_sim.experiment import Experiment
from fedjax_sim.privacy.base import Setting
from fedjax_sim.stages.forms import Forms, weights_of
from fedjax_sim.stages.plan import Learner


def setting_of(experiment: Experiment, learner: Learner, forms: Forms, cohort: float) -> Setting:
    """For an experiment whose parts fit together."""
    compression, turns = experiment.compression, experiment.protocol.turns
    assert turns is not None
    return Setting(
        rounds=experiment.rounds,
        num_clients=learner.num_clients,
        sampling=experiment.participation.known_law,
        cohort=cohort,
        turns=turns,
        entangled=_entanglement(experiment),
        stateful=trees.count(forms.report.state) > 0 or (compression is not None and compression.keeps_error),
        batch_size=learner.batching.size,
        largest=learner.problem.shape.largest,
        parameters=trees.count(weights_of(learner).params),
        workloads=functools.cache(functools.partial(_workloads, learner)),
    )


def _entanglement(experiment: Experiment) -> str | None:
    if experiment.transport.hides_updates:
        return "a hidden sum is abandoned when too few clients survive"
    if experiment.fleet.availability is not None:
        return "who can be drawn depends on who is available"
    return experiment.protocol.entanglement


def _workloads(learner: Learner) -> tuple[np.ndarray, np.ndarray]:
    algorithm, population = learner.algorithm, learner.problem.population
    work = algorithm._local_work
    sizes = population.possible_sizes()
    if np.ndim(work):
        with on_host():
            sizes = np.asarray(population.size(jnp.arange(learner.num_clients)))
    sizes = sizes.astype(np.int64)
    per_pass = 1 if algorithm.local_steps is not None else -(-sizes // (learner.batching.size or 2**31))
    return sizes, np.broadcast_to(np.asarray(work, np.int64) * per_pass, sizes.shape)
