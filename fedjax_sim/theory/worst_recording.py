"""Runs an algorithm's own rounds on symbolic gradients.

A model's coordinates are its coefficients: first that of w_0, then one for each gradient. A client that is
asked for a gradient at a new point notes the point, and answers with the next unit vector.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.algorithms import Algorithm, Personal
from fedjax_sim.core import trees
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.memory import for_device
from fedjax_sim.core.problem import Equal, Problem, static
from fedjax_sim.core.programs import Program
from fedjax_sim.core.streams import Stream
from fedjax_sim.experiment import Experiment
from fedjax_sim.planning.assembly import assemble
from fedjax_sim.planning.schedule import scheduled
from fedjax_sim.round.server import initial_state
from fedjax_sim.round.state import Plan
from fedjax_sim.tasks import RandomQuadratic
from fedjax_sim.theory import worst_linearity as linearity
from fedjax_sim.theory.inputs import in_float64
from fedjax_sim.theory.worst_linearity import DIM, marked

MAX_GRADIENTS = 100
_ROUNDING = 1e-12
_OTHER_DIMS = (3, 1_000_003)


class Method(NamedTuple):
    """A linear method. A point is w_0 plus its row of coefficients times the gradients.

    Attributes:
        clients, points: whose each gradient is, and where it is taken, which depends on earlier ones only.
        last: the server's last model.
    """

    num_clients: int
    clients: np.ndarray
    points: np.ndarray
    last: np.ndarray


def record(algorithm: Algorithm, rounds: int, num_clients: int) -> Method:
    """What the algorithm does in so many rounds. Raises `InputError` unless that is linear."""
    name = type(algorithm).__name__
    if isinstance(algorithm, Personal):
        raise InputError(
            f"worst_case judges one model for all clients, and {name} gives each its own; use an algorithm "
            "such as FedAvg."
        )
    if algorithm._overrides("steps_in_round"):
        _require_few(name, max(rounds, num_clients), "rounds or clients")
    else:
        _require_few(name, rounds * num_clients * float(np.mean(algorithm._local_work)), "local steps")
    with in_float64():
        plan = _linear_plan(algorithm, num_clients)
        if plan.has_own_steps:
            steps = _all_steps(plan, np.arange(rounds, dtype=np.int32))
            _require_few(name, np.sum(np.asarray(steps), dtype=float), "local steps")
        token = np.int32(next(_TOKENS))
        asked = _ASKED[int(token)] = []
        try:
            plan = plan.replace(problem=plan.problem.replace(token=token))
            last, rejected = jax.device_get(_run(plan, np.int32(rounds)))
        finally:
            del _ASKED[int(token)]
    if len(asked) == DIM - 1:
        _require_few(name, len(asked), "or more gradients")
    if rejected or not np.isfinite(last).all():
        raise InputError(f"{name} reaches NaN or infinity on any problem; lower its step sizes.")
    return _method(name, num_clients, asked, last)


def _require_few(name: str, count: float, what: str) -> None:
    if count > MAX_GRADIENTS:
        raise InputError(
            f"{name} takes {count:,.0f} {what} in all, and worst_case can solve for {MAX_GRADIENTS}; lower "
            "rounds, local_steps or num_clients."
        )


def _linear_plan(algorithm: Algorithm, num_clients: int) -> Plan:
    name = type(algorithm).__name__
    try:
        experiment = Experiment(task=RandomQuadratic(num_clients=num_clients), algorithm=algorithm)
        plan = assemble(experiment, _Symbols(population=Equal(num_clients), token=np.int32(0)))[0]
        plan = jax.tree.map(for_device, scheduled([plan], plan.max_cohort, "cpu")[0])
        arguments = plan, np.int32(1)
        traced = _run.trace(*arguments).jaxpr
        flaw = linearity.flaw(traced, jax.tree.leaves(arguments))
        if not flaw and algorithm._has_user_code:
            others = [plan.replace(problem=plan.problem.replace(dim=dim)) for dim in _OTHER_DIMS]
            written = linearity.constants(traced)
            if any(linearity.constants(_run.trace(one, np.int32(1)).jaxpr) != written for one in others):
                flaw = "depends on the model's size"
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"worst_case cannot run {name} on a plain vector of any length, with only gradients. {error}"
        ) from error
    if flaw:
        raise InputError(
            f"worst_case needs an algorithm that only adds up gradients times fixed numbers, and {algorithm} "
            f"{flaw}; simulate it with fs.run."
        )
    return plan


def _method(name: str, num_clients: int, asked: list[tuple[int, np.ndarray]], last: np.ndarray) -> Method:
    """Leaves out the gradients that the last model does not depend on, which cannot change its worst case."""
    rows = np.array([*(point for _, point in asked), last])
    needed = np.arange(len(rows)) == len(asked)
    for place in reversed(range(len(rows))):
        needed[:place] |= needed[place] & (rows[place, 1 : place + 1] != 0)
    kept = np.flatnonzero(needed[:-1])
    _require_few(name, len(kept), "gradients")
    if not np.allclose(rows[needed, 0], 1, rtol=0, atol=1e-9):
        raise InputError(
            f"{name} depends on where the origin is, as weight decay does, and worst_case lets w* lie "
            "anywhere; move the decay into the clients' losses, where it adds to mu and L."
        )
    rows = rows[needed][:, kept + 1]
    return Method(num_clients, np.array([asked[place][0] for place in kept], int), rows[:-1], rows[-1])


@Program
def _run(plan: Plan, rounds: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The last model, and how many messages were rejected."""
    plan = plan.replace(seed=marked(linearity.RANDOM)(plan.seed))

    def one_round(_: jax.Array, before: Any) -> Any:
        state, info = plan.protocol.run_round(plan, before[0])
        return trees.cast_like((state, before[1] + info.counts.rejected), before)

    first = initial_state(plan), jnp.uint32(0)
    state, rejected = jax.lax.fori_loop(0, rounds, one_round, trees.cast_like(first, first))
    return state.server.params.tree, rejected


@Program
def _all_steps(plan: Plan, rounds: jax.Array) -> jax.Array:
    return jax.vmap(plan.steps_in_round, (None, 0))(jnp.arange(plan.num_clients, dtype=jnp.int32), rounds)


class _Symbols(Problem, kw_only=True):
    """Clients whose gradients are symbols. `token` finds the points that they were asked at, in `_ASKED`.

    A client stands for `held` of the task's, which is all of them once they are pooled.
    """

    token: Any
    dim: int = static(DIM)
    held: int = static(1)

    def init(self, stream: Stream) -> Any:
        return marked(linearity.VECTOR, lambda: jnp.zeros(self.dim).at[0].set(1))()

    def client(self, client_id: jax.Array) -> Any:
        return client_id

    def gradient(self, params: Any, client: Any, rows: Any, weights: jax.Array) -> Any:
        return _gradient(self.token, client, params, self.held)

    def fetch(self, client: Any, rows: Any) -> Any:
        return marked(linearity.EXAMPLES)(jnp.full(len(rows), client))

    def forward(self, params: Any, batch: Any, training: Any, seen: dict[Any, Any]) -> tuple[Any, Any, Any]:
        return jax.vmap(lambda client: _loss(self.token, client, params, self.held))(batch), None, None

    def pooled(self) -> Problem:
        return self.replace(population=Equal(1), held=self.population.num_clients)


_ASKED: dict[int, list[tuple[int, np.ndarray]]] = {}
_TOKENS = itertools.count(1)


def _answer(token: Any, client: Any, bits: Any) -> np.ndarray:
    asked, point = _ASKED[int(token)], np.array(bits).ravel().view(np.float64)
    client, gradient = int(client), np.zeros(DIM)
    if not np.isfinite(point).all():
        gradient[:] = np.nan
    elif len(asked) < DIM - 1:
        tolerance = _ROUNDING * abs(point[1:]).max()
        same = (
            place
            for place, (owner, old) in enumerate(asked)
            if owner == client and abs(old - point)[1:].max() <= tolerance and abs(old - point)[0] < _ROUNDING
        )
        if (place := next(same, len(asked))) == len(asked):
            asked.append((client, point))
        gradient[place + 1] = 1
    return gradient.view(np.uint32).reshape(DIM, 2)


@jax.custom_jvp
def _ask(token: jax.Array, client: jax.Array, point: jax.Array) -> jax.Array:
    def on_the_host(token: jax.Array, client: jax.Array, point: jax.Array) -> jax.Array:
        # As bits, since the callback's thread may have float64 turned off.
        bits = jax.lax.bitcast_convert_type(point.astype(float), jnp.uint32)
        like = jax.ShapeDtypeStruct(bits.shape, bits.dtype)
        answer = jax.pure_callback(_answer, like, token, client, bits, vmap_method="sequential")
        return jax.lax.bitcast_convert_type(answer, jnp.float64)

    return marked(linearity.GRADIENT, on_the_host)(token, client, point)


@_ask.defjvp
def _refuse(*_: Any) -> Any:
    raise InputError("It differentiates a gradient, and a smooth function need have no Hessian.")


def _gradient(token: jax.Array, client: jax.Array, point: jax.Array, held: int) -> jax.Array:
    if held == 1:
        return _ask(token, client, point)
    return jax.vmap(_ask, (None, 0, None))(token, jnp.arange(held), point).mean(0)


def _loss(token: jax.Array, client: jax.Array, point: jax.Array, held: int) -> jax.Array:
    """A value that no linear algorithm reads, with the right derivative."""

    @jax.custom_jvp
    def loss(token: jax.Array, client: jax.Array, point: jax.Array) -> jax.Array:
        return marked(linearity.LOSS, jnp.sum)(point)

    @loss.defjvp
    def derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        return loss(*primals), (_gradient(primals[0], primals[1], primals[2], held) * tangents[2]).sum()

    return loss(token, client, point)
