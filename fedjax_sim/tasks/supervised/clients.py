"""Scores each client on its own examples, a few clients side by side, each with a model of its own."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from optax.tree_utils import tree_add

from fedjax_sim.core import tracing, trees
from fedjax_sim.core.problem import Team
from fedjax_sim.models.network import Weights
from fedjax_sim.tasks.supervised.problem import SupervisedProblem, as_validation

_NARROWEST = 16


class Models(NamedTuple):
    """The models of one kind. Only what differs between clients is stacked.

    Attributes:
        own: from some clients' ids to a row for each.
        whole: from one such row to that client's weights.
    """

    own: Callable[[jax.Array], Any]
    whole: Callable[[Any], Weights]


class Scores(NamedTuple):
    """For each client the sums of its training losses and of its test tallies.

    Attributes:
        margins, outputs: for each test row, where the task's scores need them.
        validation: the same for the validation examples, if there are any.
    """

    losses: jax.Array
    tallies: dict[str, jax.Array] | None
    margins: jax.Array | None
    outputs: jax.Array | None
    validation: "Scores | None" = None

    def metrics(self, problem: SupervisedProblem) -> dict[str, jax.Array]:
        """Over the examples of all the clients that train, together."""
        ids = jnp.arange(problem.population.num_clients)
        sizes = problem.population.size(ids)
        metrics = {"train_loss": self.losses.sum() / sizes.sum()}
        if problem.row_weights is not None:
            metrics["train_loss"] = problem.population.share(ids) @ (self.losses / jnp.maximum(sizes, 1))
        if self.validation is not None:
            metrics |= as_validation(self.validation._tested(problem.validating()))
        return metrics if self.tallies is None else metrics | self._tested(problem)

    def _tested(self, problem: Any) -> dict[str, jax.Array]:
        rows = problem.test_holders.index[: problem.test_holders.seen]
        return problem.goal.metrics_of(
            self.tallies, *trees.take((self.margins, self.outputs, problem.test[1]), rows)
        )


def score_clients(
    problem: SupervisedProblem,
    models: list[Models],
    count: int,
    lanes: int,
    team: Team,
    bounds: tracing.LoopLengths | None = None,
) -> Scores:
    """The scores of the first `count` clients. Those past the population were never seen in training."""
    ids = jnp.arange(count, dtype=jnp.int32)
    own = ids % team.size == team.rank
    each = [
        _Scorer(kind, of_kind, count, bounds or tracing.LoopLengths()).score(
            own & (ids % len(models) == number), lanes
        )
        for number, (kind, of_kind) in enumerate(zip(problem.each_architecture(), models, strict=True))
    ]
    return team.sum(functools.reduce(tree_add, each))


class _Scorer(NamedTuple):
    problem: Any
    models: Models
    clients: int
    bounds: tracing.LoopLengths

    def score(self, chosen: jax.Array, lanes: int) -> Scores:
        """Clients of like size go side by side. The others' rows of the result are zero."""
        lanes = min(
            lanes, self.clients, max(1, self.problem.shape.rows // self._width(len(self.problem.index)))
        )
        order = jnp.argsort(jnp.where(chosen, -self._sizes(jnp.arange(self.clients)), 1)).astype(jnp.int32)

        def group(number: jax.Array, scores: Scores) -> Scores:
            places = number * lanes + jnp.arange(lanes, dtype=jnp.int32)
            ids = jnp.where(places < chosen.sum(), trees.take(order, places), self.clients)
            own = self.models.own(ids)
            scores = scores._replace(losses=scores.losses.at[ids].set(self._train(ids, own), mode="drop"))
            if scores.validation is not None:
                scores = scores._replace(validation=self._validating._test(ids, own, scores.validation))
            return scores if scores.tallies is None else self._test(ids, own, scores)

        most = tracing.pieces(self.clients if self.bounds.reversible else None, lanes)
        return tracing.repeat(-(-chosen.sum() // lanes), most, group, self._nothing())

    @property
    def _validating(self) -> "_Scorer":
        return self._replace(problem=self.problem.validating())

    def _nothing(self) -> Scores:
        problem, losses = self.problem, jnp.zeros(self.clients)
        validation = None if problem.validation is None else self._validating._nothing()
        if problem.test_holders is None:
            return Scores(losses, None, None, None, validation)
        first = jnp.zeros(1, jnp.int32)
        tallies, *each = jax.eval_shape(lambda: self._tested(trees.take(self.models.own(first), 0), first))
        margins, outputs = jax.tree.map(lambda one: jnp.zeros((len(problem.test[1]), *one.shape[1:])), each)
        return Scores(losses, dict.fromkeys(tallies, losses), margins, outputs, validation)

    def _sizes(self, ids: jax.Array) -> jax.Array:
        population = self.problem.population
        return jnp.where(ids < population.num_clients, population.size(ids), 0)

    def _width(self, rows: int) -> int:
        """Under the mean size, since most clients are smaller than that and each pads its last piece."""
        mean = -(-rows // self.clients)
        return min(mean, max(_NARROWEST, mean // 3), -(-self.problem.shape.rows // 2))

    def _train(self, ids: jax.Array, own: Any) -> jax.Array:
        problem, sizes, width = self.problem, self._sizes(ids), self._width(len(self.problem.index))

        def of_client(own: Any, client: jax.Array, positions: jax.Array, real: jax.Array) -> jax.Array:
            params, statistics = self.models.whole(own)
            handle = problem.client(client)
            batch = problem.fetch(handle, problem.locate(handle, positions))
            losses = jnp.where(real, problem.with_statistics(statistics).losses(params, batch), 0)
            return problem.penalised(losses, params, real.astype(float))

        def piece(number: jax.Array, total: jax.Array) -> jax.Array:
            return total + trees.over_lanes(len(ids))(of_client)(own, ids, *_positions(number, width, sizes))

        most = tracing.pieces(self.bounds.largest, width)
        return tracing.repeat(-(-sizes.max() // width), most, piece, jnp.zeros(len(ids)))

    def _tested(self, own: Any, rows: jax.Array) -> Any:
        params, statistics = self.models.whole(own)
        return self.problem.with_statistics(statistics).tested(params, rows)

    def _test(self, ids: jax.Array, own: Any, scores: Scores) -> Scores:
        index, offsets = self.problem.test_holders.index, self.problem.test_holders.offsets
        firsts, width = trees.take(offsets, ids), self._width(len(index))
        sizes = jnp.where(ids < self.clients, trees.take(offsets, ids + 1) - firsts, 0)

        def piece(number: jax.Array, scores: Scores) -> Scores:
            positions, real = _positions(number, width, sizes)
            rows = trees.take(index, firsts[:, None] + positions)
            tallies, *each = trees.over_lanes(len(ids))(self._tested)(own, rows)
            tallies = jax.tree.map(
                lambda total, each: total.at[ids].add(jnp.where(real, each, 0).sum(1), mode="drop"),
                scores.tallies,
                tallies,
            )
            places = jnp.where(real, rows, len(index))
            margins, outputs = jax.tree.map(
                lambda old, new: old.at[places].set(new, mode="drop"), [scores.margins, scores.outputs], each
            )
            return scores._replace(tallies=tallies, margins=margins, outputs=outputs)

        return tracing.repeat(
            -(-sizes.max() // width), tracing.pieces(self.bounds.largest_test, width), piece, scores
        )


def _positions(number: jax.Array, width: int, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One piece of each client's list of examples, and which of its places are not padding."""
    positions = number * width + jnp.arange(width, dtype=jnp.int32)
    return jnp.clip(positions, 0, jnp.maximum(sizes[:, None] - 1, 0)), positions < sizes[:, None]
