"""Which idle client takes a free place in asynchronous training."""

import math

import jax
import jax.numpy as jnp

from fedjax_sim.core import sampling, trees
from fedjax_sim.core.streams import Purpose
from fedjax_sim.protocols import calling
from fedjax_sim.protocols.queue import NOBODY, Queue, Ticket
from fedjax_sim.stages.plan import Plan

# So many idle clients are tried at random, before a search that is sure to find one but is slow to start.
_GUESSES, _GUESSES_AT_ONCE = 64, 16


def idle_client(plan: Plan, queue: Queue) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A uniform draw from the idle clients that can work, a free place, and whether there is one."""
    idle = plan.num_clients - queue.num_busy
    stream, place = plan.stream(Purpose.SAMPLING, queue.started), _first(queue.due == jnp.inf)
    # So many idle clients come before each busy one.
    gaps = jnp.where(queue.busy == NOBODY, NOBODY, queue.busy - jnp.arange(len(queue.busy), dtype=jnp.int32))

    def client_at(ranks: jax.Array) -> jax.Array:
        return ranks + _count_up_to(gaps, ranks)

    def guess(last: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        width = 1 if queue.clock is None else _GUESSES_AT_ONCE
        clients = client_at(stream.below(last[0] + jnp.arange(width), idle))
        able = _can_work(plan, queue, clients)
        return last[0] + width, clients[_first(able)], able.any()

    def search() -> tuple[jax.Array, jax.Array, jax.Array]:
        # Under `vmap` every branch runs, so this one searches nothing unless it is wanted.
        ranks, count = sampling.first_passing(
            stream.fold(_GUESSES),
            jnp.where(found | queue.scarce, 0, idle),
            1,
            lambda ranks: _can_work(plan, queue, client_at(ranks)),
        )
        return client_at(ranks)[0], place, count > 0

    # Out of a loop, XLA would work out the random number again for each place that it is compared with.
    _, client, found = jax.lax.while_loop(
        lambda last: (last[0] < _GUESSES) & ~last[2] & ~queue.scarce,
        guess,
        (jnp.int32(0), jnp.int32(0), jnp.bool_(False)),
    )
    ways = search, lambda: (client, place, found), lambda: _returning_client(plan, queue)
    return jax.lax.switch(found + 2 * queue.scarce, ways)


def _returning_client(plan: Plan, queue: Queue) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Once a search has failed, only those who have since finished can start, each in its own place."""
    ids = Ticket.of(queue.tickets).id
    at_work = trees.take(queue.busy, _count_up_to(queue.busy, ids - 1)) == ids
    ready = (queue.due == jnp.inf) & ~at_work & _can_work(plan, queue, ids)
    place = _first(jnp.where(ready.any(), ready, queue.due == jnp.inf))
    return ids[place], place, ready[place]


def _can_work(plan: Plan, queue: Queue, ids: jax.Array) -> jax.Array:
    return calling.is_there(plan, queue.clock, ids) & (plan.problem.population.size(ids) > 0)


def _first(chosen: jax.Array) -> jax.Array:
    return jnp.argmax(chosen).astype(jnp.int32)


def _count_up_to(ordered: jax.Array, values: jax.Array) -> jax.Array:
    """How many entries are at most each value. Two wide steps take a CPU less than a binary search's loop."""
    side = math.isqrt(len(ordered)) + 1
    rows = jnp.pad(ordered, (0, side * side - len(ordered)), constant_values=NOBODY).reshape(side, side)
    row = jnp.sum(rows[:, -1] <= values[:, None], 1, dtype=jnp.int32)
    return row * side + jnp.sum(trees.take(rows, row) <= values[:, None], 1, dtype=jnp.int32)
