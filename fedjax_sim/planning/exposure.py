"""What privacy accounting must know of a run: whose turns come when, and how often a sum goes unused.

docs/privacy.md derives what is done with each.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.algorithms import FedAvg
from fedjax_sim.core import streams, trees
from fedjax_sim.core.memory import for_device
from fedjax_sim.core.problem import Problem
from fedjax_sim.core.programs import Program
from fedjax_sim.core.tracing import is_traced, on_host
from fedjax_sim.experiment import Experiment
from fedjax_sim.fleets.distributions import limits_of
from fedjax_sim.fleets.fleet import Devices, Fleet
from fedjax_sim.privacy.base import Setting, Turns
from fedjax_sim.protocols import Synchronous
from fedjax_sim.protocols.base import Fate
from fedjax_sim.round.client import MessageShapes
from fedjax_sim.round.state import Plan
from fedjax_sim.transport.hidden import HiddenSum

MOST_TURNS = 10**7
_ROUNDS_AT_ONCE, _TURNS_AT_ONCE = 256, 2**20
# A coin for dropout takes values this far apart, so its true chance can be this much higher.
_COIN_STEP = 2.0**-23


def privacy_setting(e: Experiment, plan: Plan, shapes: MessageShapes, cohort: float) -> Setting:
    """For an experiment whose parts fit together, and its plan with the sampler bound."""
    coupling, turns = e.protocol.coupling, e.protocol.turns
    if e.fleet.availability is not None:
        coupling = "who can be drawn depends on who is available"
    elif coupling is None and e.transport.hides_updates:
        coupling = "a hidden sum is abandoned when too few clients survive, which delta cannot cover"
    assert turns is not None and e.privacy is not None
    return Setting(
        rounds=e.rounds,
        num_clients=plan.num_clients,
        sampling=e.participation.known_law,
        cohort=cohort,
        turns=turns,
        coupling=coupling,
        skip_chance=_skip_chance(e, plan, cohort) if coupling and e.privacy.trusts_server else 0.0,
        schedule=_schedule(e, plan, turns) if _clients_sit_out(e) else None,
        stateful=trees.count(shapes.state) > 0 or (e.compression is not None and e.compression.keeps_error),
        batch_size=plan.batch_size,
        largest=plan.problem.shape.largest,
        parameters=trees.count(plan.weight_shapes().params),
        workloads=functools.cache(functools.partial(_workloads, plan)),
    )


def _skip_chance(e: Experiment, plan: Plan, cohort: float) -> float:
    """`Setting.skip_chance`: that too few report for a hidden sum or for `min_reports`; 1 if unknown."""
    from scipy import stats

    protocol, dropout = e.protocol, limits_of(e.fleet.dropout)[1]
    if type(protocol) is not Synchronous or not e.transport.is_builtin() or np.isnan(dropout):
        return 1.0
    if (
        protocol.over_selection
        or plan.has_own_steps
        or not (protocol.deadline is e.fleet.availability is None)
    ):
        return 1.0
    # Only clients with data are called.
    clients, holders, least = plan.num_clients, plan.problem.population.num_holders(), protocol.min_reports
    if e.privacy is not None and (deployment := e.privacy.deployment):
        holders = max(1, holders * deployment.population // clients)
        least = 1 if least == 1 else math.ceil(least * deployment.cohort / cohort)
        clients, cohort = deployment
    laws = [stats.binom(holders + more, cohort / clients) for more in (-1, 0, 1)]
    if e.participation.known_law == "uniform":
        laws = [stats.hypergeom(clients, holders, round(cohort))]
    called = np.arange(min(holders + 1, 2 * streams.binomial_limit(cohort)) + 1)
    to_open = e.transport.needed(called) if isinstance(e.transport, HiddenSum) else 0
    needed = np.maximum(least, to_open)
    too_few = stats.binom.sf(called - needed, called, dropout and min(1, dropout + _COIN_STEP))
    return float(np.max([np.exp(one.logpmf(called)) @ too_few + one.sf(called[-1]) for one in laws]))


def _clients_sit_out(e: Experiment) -> bool:
    """Whether clients add their own noise, and are not all drawn."""
    return e.privacy is not None and not e.privacy.trusts_server and e.participation.known_law != "full"


def counts_turns(e: Experiment) -> bool:
    """Whether the account may depend on the seed. It trusts no clock, which a run may round differently."""
    follows_clock = e.fleet.availability is not None or e.protocol.follows_events
    return (
        _clients_sit_out(e) and not follows_clock and e.participation.is_builtin() and e.protocol.is_builtin()
    )


def _schedule(e: Experiment, plan: Plan, turns: int) -> Turns | str | None:
    charged, places = ", so every round is charged to every client", plan.max_cohort * turns
    if not counts_turns(e):
        return "who is called depends on the clock or on your own code" + charged
    if e.rounds * places > MOST_TURNS:
        return f"the schedule has room for over {MOST_TURNS:,} turns" + charged
    # Who is called depends on nothing else, so that all tasks, algorithms and fleets share this program.
    problem = Problem(population=plan.problem.population)
    bare = Plan(problem=problem, algorithm=FedAvg(local_steps=1), seed=plan.seed, trainer=None, models=None)
    bare = bare.replace(protocol=e.protocol, sampler=plan.sampler, devices=Devices.of(Fleet(), problem, 0, 0))
    if is_traced(jax.tree.leaves(bare)):
        return "the schedule is traced" + charged
    bare, length = jax.tree.map(for_device, bare), int(np.clip(_TURNS_AT_ONCE // places, 1, _ROUNDS_AT_ONCE))
    with on_host():
        blocks = [
            np.asarray(_called(bare, np.arange(first, first + length, dtype=np.int32)))
            for first in range(0, max(e.rounds, 1), length)
        ]
    clients, sizes = np.concatenate(blocks, 1)[:, : e.rounds]
    rounds, taken = np.nonzero(sizes)
    clients, sizes = clients[rounds, taken], sizes[rounds, taken].astype(np.int64)
    order, numbers = np.argsort(clients, kind="stable"), np.empty_like(rounds)
    numbers[order] = np.arange(1, len(order) + 1) - np.searchsorted(clients[order], clients[order])
    return Turns(rounds + 1, numbers, sizes, _steps(plan, clients, sizes)) if len(rounds) else None


@Program
def _called(plan: Plan, rounds: jax.Array) -> jax.Array:
    """The client in each place of these rounds, and its size, which is 0 unless it is called."""
    spans = jax.vmap(lambda this_round: plan.protocol.simulate_schedule(plan, None, this_round)[1])(rounds)
    sizes = jnp.where(spans.fate == Fate.NOT_CALLED, 0, plan.problem.population.size(spans.client))
    return jnp.stack([spans.client, sizes])


def _workloads(plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    population = plan.problem.population
    sizes = population.possible_sizes()
    if np.ndim(plan.algorithm._local_work):
        with on_host():
            sizes = np.asarray(population.size(jnp.arange(plan.num_clients)))
    sizes = sizes.astype(np.int64)
    return sizes, _steps(plan, slice(None), sizes)


def _steps(plan: Plan, clients: Any, sizes: np.ndarray) -> np.ndarray:
    """The local steps in a turn of these clients, which have these sizes."""
    work = np.asarray(plan.algorithm._local_work, np.int64)
    per_pass = 1 if plan.algorithm.local_steps is not None else -(-sizes // (plan.batch_size or 2**31))
    return np.broadcast_to((work[clients] if work.ndim else work) * per_pass, sizes.shape)
