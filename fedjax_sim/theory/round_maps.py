"""A round on quadratics as a random affine map of its state, found by differentiating the round itself.

The state s is every array that the model depends on. A round gives A s + b + B xi, where xi is the gradients'
noise, and A, b and B follow the cohort.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fedjax_sim.algorithms import Personal
from fedjax_sim.core import trees
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.memory import for_device
from fedjax_sim.core.part import changed_values
from fedjax_sim.core.programs import Program
from fedjax_sim.core.trees import Vector
from fedjax_sim.experiment import Experiment
from fedjax_sim.participation import Cohort, Participation, Sampler
from fedjax_sim.planning.assembly import assemble
from fedjax_sim.planning.schedule import of_known_length
from fedjax_sim.round.client import Draw, Trainer, Worker
from fedjax_sim.round.pipeline import Exchange, Pipeline, RejectNonFinite, Stage
from fedjax_sim.round.server import initial_state
from fedjax_sim.round.state import Job, Plan, State
from fedjax_sim.tasks.quadratic import QuadraticProblem
from fedjax_sim.theory.linearity import origins

# Of the state; of the Jacobians of all the cohorts that are tried; and how many cohorts are listed in full.
MAX_STATE, MAX_NUMBERS, MAX_COHORTS = 4000, 3 * 10**8, 2000
_MAX_CLIENTS = MAX_NUMBERS // MAX_STATE
_NUMBERS_AT_ONCE = 2 * 10**6
_ROUNDING = 1e-9
_ACTING_SLOTS = "fleet", "protocol", "attack", "compression", "privacy", "transport", "aggregator"
_OPERATIONS = {"mul": "a product", "dot_general": "a product", "div": "a quotient"}


class RoundMap(NamedTuple):
    """The first two moments of a round's map. A matrix acts on the state with a 1 appended, so it is [A | b].

    Attributes:
        mean: the mean of that matrix.
        spread: matrices D_j for which the sum of D_j X D_j' is the mean of D X D', where D is a cohort's
            departure from `mean`.
        noise: the mean of B B'.
    """

    mean: np.ndarray
    spread: np.ndarray
    noise: np.ndarray


class LinearRound:
    """An experiment's round, in float64. Raises `InputError` unless it is linear.

    Attributes:
        start: the first state, of which the model is the first numbers.
        is_steady: whether every round has the same map.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment = experiment.replace(average=None, metrics={})._with_plain_steps()
        self.problem: Any = experiment.task.problem()
        self._plan = _prepared(experiment, self.problem)
        self._first = initial_state(self._plan)
        self._cohorts = _Cohorts.of(experiment, self._plan)
        self._form, self.is_steady = self._read_trace()
        leaves = jax.tree.leaves(self._first)
        self.start = np.concatenate([np.ravel(leaves[n]) for n in self._form.moving])
        self._require_small()

    def maps(self, lr: float | None = None) -> Iterator[RoundMap]:
        """Each round's in turn, perhaps for another step size."""
        plan, state, cohorts = self._plan, self._first, self._cohorts
        if lr is not None:
            plan = plan.replace(algorithm=jax.tree.map(for_device, self.experiment.algorithm.replace(lr=lr)))
        program = _maps.compiled(plan, state, cohorts.each, self._form)
        while True:
            matrices, noises, errors, state = program(plan, state, cohorts.each, self._form)
            if np.max(errors) > _ROUNDING:
                raise _refusal(self.experiment, "a stop_gradient or a custom derivative hides a part of it")
            yield cohorts.moments(np.asarray(matrices), np.asarray(noises))

    def _read_trace(self) -> tuple["_Form", bool]:
        arguments = self._first, self._plan.seed, _no_noise(self._plan), trees.take(self._cohorts.each, 0)
        jaxpr = _next_state.trace(self._plan, *arguments).jaxpr
        # The trace's inputs are the plan's arrays, the state's, the seed, the noise and the cohort's.
        count, first = len(jax.tree.leaves(self._first)), len(jax.tree.leaves(self._plan))
        seed, noise, *cohort = range(first + count, len(jaxpr.in_avals))
        reads = {first + n: one.inputs for n, one in enumerate(origins(jaxpr))}
        places = jax.tree.unflatten(jax.tree.structure(self._first), reads)
        model = places.server.params.tree

        needed = _closure({model}, lambda found: {n for one in found for n in reads.get(one, ())})
        if seed in needed:
            raise _refusal(
                self.experiment, "it draws random numbers beside the cohort and the gradients' noise"
            )
        moving = _closure({model, noise}, lambda found: {n for n in reads if reads[n] & found})
        each = origins(jaxpr, frozenset(moving))
        if operations := {name for n in needed & reads.keys() for name in each[n - first].nonlinear}:
            what = _OPERATIONS.get(min(operations), min(operations))
            raise _refusal(self.experiment, f"it takes {what} of what depends on the model")
        # The other arrays, such as counters, are the same in every run.
        fixed = needed & reads.keys() - moving
        if len(self._cohorts.each.ids) > 1 and any(reads[n] & set(cohort) for n in fixed):
            raise _refusal(self.experiment, "it remembers who was drawn, apart from the model")
        order = [model, *sorted(needed & moving - {model, noise})]
        after = jax.tree.leaves(_next_state(self._plan, *arguments)) if fixed else []
        is_steady = all(
            np.array_equal(after[n - first], jax.tree.leaves(self._first)[n - first]) for n in fixed
        )
        return _Form(tuple(n - first for n in order)), is_steady

    def _require_small(self) -> None:
        size, cohorts = len(self.start), len(self._cohorts.each.ids)
        numbers = cohorts * size * (size + _no_noise(self._plan).size)
        if size > MAX_STATE or numbers > MAX_NUMBERS:
            raise InputError(
                f"Exact means take a state of {MAX_STATE:,} numbers and maps of {MAX_NUMBERS:,}, and these "
                f"have {size:,} and {numbers:,}; use fewer clients, dimensions or local steps."
            )


def _refusal(e: Experiment, cause: str) -> InputError:
    acting = ["algorithm", *(slot for slot in _ACTING_SLOTS if slot in changed_values(e))]
    parts = " with ".join(type(getattr(e, slot)).__name__ for slot in acting)
    return InputError(
        f"Exact means need a round that is linear in its state, and that of {parts} is not: {cause}. Average "
        "a sweep over seeds instead."
    )


def _closure(found: set[int], more: Any) -> set[int]:
    while not (new := more(found)) <= found:
        found = found | new
    return found


def _prepared(e: Experiment, problem: Any) -> Plan:
    """The plan with loops that can be reversed, no guard against NaN, and noise that is given to it."""
    if not isinstance(problem, QuadraticProblem):
        raise InputError(
            f"Exact means need a quadratic task, and {type(e.task).__name__} is none; use Quadratic, "
            "RandomQuadratic or ChainQuadratic."
        )
    if e.transport.hides_updates:
        raise _refusal(e, "it rounds what is sent")
    plan = assemble(e, problem)[0]
    if plan.has_own_steps:
        raise _refusal(e, "it sets its local steps anew in each round")
    if isinstance(e.algorithm, Personal):
        raise InputError(
            f"{type(e.algorithm).__name__} has no one model whose gap could be known; use another."
        )
    if plan.num_clients > _MAX_CLIENTS:
        raise InputError(f"Exact means try each client, of {_MAX_CLIENTS:,} at most; use fewer.")
    plan = plan.replace(
        trainer=_Trainer() if type(plan.trainer) is Trainer else plan.trainer, lanes=plan.max_cohort
    )
    return jax.tree.map(for_device, of_known_length(plan, reversible=True))


class _Noise(NamedTuple):
    """Stands in for a step's stream."""

    values: jax.Array

    def normal_like(self, _: Any) -> Vector:
        return Vector(self.values)


class _Trainer(Trainer):
    def feed(self, exchange: Exchange, worker: Worker, indices: jax.Array) -> Draw:
        draw, job = super().feed(exchange, worker, indices), worker.job
        if draw.noise is None:
            return draw
        own = trees.take(job.marks["noise"], 0 if job.turn is None else job.turn)
        return draw._replace(noise=_Noise(trees.take(own, indices).T))  # type: ignore[arg-type]


class _DealNoise(Stage):
    noise: jax.Array

    def enrol(self, exchange: Exchange, cohort: Cohort) -> Job:
        return exchange.jobs._replace(marks=exchange.jobs.marks | {"noise": self.noise})


class _Given(Participation):
    def draw(self, stream: Any, population: Any, max_cohort: int, table: Any) -> Cohort:
        return table


def _no_noise(plan: Plan) -> np.ndarray:
    """A number for each place in the cohort, turn, local step and coordinate."""
    assert plan.dense is not None
    turns = len(plan.routes) + 1 if plan.routes else plan.protocol.turns or 1
    shape = plan.max_cohort, turns, plan.dense.known or 1, len(plan.problem.start)  # type: ignore[attr-defined]
    return np.zeros(shape if plan.problem.noise is not None else plan.max_cohort)


@Program
@jax.default_matmul_precision("highest")
def _next_state(plan: Plan, state: State, seed: jax.Array, noise: jax.Array, cohort: Cohort) -> State:
    def with_noise(pipeline: Pipeline) -> Pipeline:
        return Pipeline(
            (_DealNoise(noise), *(one for one in pipeline.stages if type(one) is not RejectNonFinite))
        )

    routes = plan.routes and tuple(
        route.replace(pipeline=with_noise(route.pipeline)) for route in plan.routes
    )
    plan = plan.replace(seed=seed, pipeline=with_noise(plan.pipeline), routes=routes)
    if _draws_one_cohort(plan):
        plan = plan.replace(sampler=(Sampler(_Given(), cohort, plan.max_cohort), plan.sampler[1]))
    return trees.cast_like(plan.protocol.run_round(plan, state)[0], state)


def _draws_one_cohort(plan: Plan) -> bool:
    protocol = plan.protocol
    is_plain = protocol.is_decentralised or (protocol.is_single_exchange and not protocol.over_selection)
    return is_plain and plan.devices.availability is None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Form:
    """Which of the state's arrays the map acts on, with the model first."""

    moving: tuple[int, ...]


@Program
def _maps(plan: Plan, state: State, cohorts: Cohort, form: _Form) -> Any:
    """For each cohort [A | b], B B' and how far those miss the round at some point; and the next counters."""
    leaves, structure = jax.tree.flatten(state)
    (start, unravel), blank = ravel_pytree([leaves[n] for n in form.moving]), jnp.asarray(_no_noise(plan))

    def after(numbers: jax.Array, noise: jax.Array, cohort: Cohort) -> tuple[jax.Array, State]:
        given = dict(enumerate(leaves)) | dict(zip(form.moving, unravel(numbers), strict=True))
        end = _next_state(plan, jax.tree.unflatten(structure, given.values()), plan.seed, noise, cohort)
        return ravel_pytree([jax.tree.leaves(end)[n] for n in form.moving])[0], end

    def of_cohort(cohort: Cohort) -> tuple[jax.Array, ...]:
        offset, pull, _ = jax.vjp(functools.partial(after, cohort=cohort), 0 * start, blank, has_aux=True)
        linear, of_noise = jax.lax.map(pull, jnp.eye(len(start)), batch_size=rows)
        of_noise = of_noise.reshape(len(start), -1)
        point, noise = (jnp.cos(jnp.arange(one.size, dtype=float)) for one in (start, blank))
        miss = (
            after(point, noise.reshape(blank.shape), cohort)[0] - linear @ point - of_noise @ noise - offset
        )
        scale = 1 + sum(abs(one).sum(-1).max() for one in (linear, of_noise, offset[:, None]))
        return jnp.column_stack([linear, offset]), of_noise @ of_noise.T, abs(miss).max() / scale

    width = len(start) + plan.max_cohort * len(leaves[form.moving[0]]) + blank.size
    rows = int(np.clip(_NUMBERS_AT_ONCE // width, 1, len(start)))
    rows = next(n for n in range(rows, 0, -1) if len(start) % n == 0)
    at_once = max(1, _NUMBERS_AT_ONCE // (10 * rows * width))
    at_once = next(n for n in range(at_once, 0, -1) if len(cohorts.ids) % n == 0)
    following = after(start, blank, trees.take(cohorts, 0))[1]
    return *jax.lax.map(of_cohort, cohorts, batch_size=at_once), following


class _Cohorts(NamedTuple):
    """The cohorts to try, and how their maps make up the law of a round's.

    Either `each` lists all cohorts, with their `chances`. Or there are too many, and it has each client
    alone, drawn as often as a cohort has draws, and then some whole cohorts, whose maps must be the mean of
    their clients'. `share` is how much of a single client's spread is then left in a cohort's.
    """

    each: Cohort
    chances: np.ndarray
    refusal: str = ""
    share: float = 1.0
    noise_weights: Any = None

    @classmethod
    def of(cls, e: Experiment, plan: Plan) -> "_Cohorts":
        rule: Any
        rule, size = plan.sampler[0].rule if _draws_one_cohort(plan) else e.participation, plan.num_clients
        name = type(rule).__name__ if rule.is_builtin() else ""
        if name == "Full" or e.algorithm._ignores:
            return cls(_as_cohorts([range(plan.max_cohort)], np.ones(size), plan.max_cohort), np.ones(1))
        if name not in ("Uniform", "Weighted", "Poisson") or not _draws_one_cohort(plan):
            raise InputError(
                f"Exact means do not cover {type(rule).__name__} under {e.protocol} and {e.fleet}; use "
                "Full(), or Uniform, Weighted or Poisson under Synchronous() with no availability."
            )
        shares = np.asarray(plan.problem.population.share(jnp.arange(size)))
        draws = getattr(rule, "cohort", 0)
        counts = {
            "Uniform": math.comb(size, draws),
            "Weighted": math.comb(size + draws - 1, draws),
            "Poisson": 2**size,
        }
        chances = shares if name == "Weighted" else np.full(size, 1 / size)
        expected = np.full(size, rule.rate) if name == "Poisson" else draws * chances
        if counts[name] <= MAX_COHORTS:
            listed, odds = zip(*_listed(name, size, draws, chances, expected[0]), strict=True)
            return cls(_as_cohorts(listed, expected, plan.max_cohort), np.array(odds))
        refusal = (
            f"{rule} has over {MAX_COHORTS:,} cohorts, and under {type(e.algorithm).__name__} and "
            f"{e.aggregator} a round is not the mean of a fixed number of clients' own; use Uniform or "
            "Weighted with an algorithm that keeps no client state and Mean(weights='equal'), or fewer "
            "clients."
        )
        if name == "Poisson":
            raise InputError(refusal)
        # Every client is in one of these, and under `Weighted` the last holds a client twice.
        order = np.resize(
            np.random.default_rng(0).permutation(np.flatnonzero(chances)), (-(-size // draws), draws)
        )
        whole = [*order, *[[order[0, -1], *order[0, 1:]]] * (name == "Weighted")]
        each = _as_cohorts([*([k] * draws for k in range(size)), *whole], expected, plan.max_cohort)
        if name == "Uniform":
            return cls(each, chances, refusal, (size - draws) / (draws * (size - 1)), chances / draws)
        return cls(each, chances, refusal, 1 / draws, chances * (1 - chances) / draws + chances**2)

    def moments(self, matrices: np.ndarray, noises: np.ndarray) -> RoundMap:
        count = len(self.chances)
        for ids, draws, matrix, noise in zip(
            *(one[count:] for one in (*self.each[:2], matrices, noises)), strict=True
        ):
            ids, weights = ids[draws > 0], draws[draws > 0] / draws.sum()
            for found, each, factors in (matrix, matrices, weights), (noise, noises, weights**2):
                if abs(found - np.tensordot(factors, each[ids], 1)).max() > _ROUNDING * abs(found).max():
                    raise InputError(self.refusal)
        mean = np.tensordot(self.chances, matrices[:count], 1)
        spread = np.sqrt(self.share * self.chances)[:, None, None] * (matrices[:count] - mean)
        weights = self.chances if self.noise_weights is None else self.noise_weights
        return RoundMap(mean, spread[: count * (count > 1)], np.tensordot(weights, noises[:count], 1))


def _listed(
    name: str, size: int, draws: int, chances: np.ndarray, rate: float
) -> Iterator[tuple[Any, float]]:
    """Every cohort of a rule, with its chance."""
    if name == "Weighted":
        for cohort in itertools.combinations_with_replacement(range(size), draws):
            repeats = math.prod(map(math.factorial, collections.Counter(cohort).values()))
            yield cohort, math.factorial(draws) // repeats * chances[list(cohort)].prod()
        return
    for count in range(size + 1) if name == "Poisson" else [draws]:
        chance = (
            rate**count * (1 - rate) ** (size - count) if name == "Poisson" else 1 / math.comb(size, draws)
        )
        yield from ((cohort, chance) for cohort in itertools.combinations(range(size), count))


def _as_cohorts(listed: Any, expected: np.ndarray, places: int) -> Cohort:
    """A row for each list of draws."""
    draws = np.zeros((len(listed), places), np.int32)
    ids = np.full_like(draws, len(expected))
    for row, drawn in enumerate(listed):
        own, counts = np.unique(np.array(drawn, int), return_counts=True)
        ids[row, : len(own)], draws[row, : len(own)] = own, counts
    return Cohort(ids, draws, expected.take(ids, mode="clip"))  # type: ignore[arg-type]
