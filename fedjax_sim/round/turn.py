"""What an algorithm can ask of a client beyond gradients: losses, examples, outputs and the compressor."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_sim.algorithms.base import Forward, Partly
from fedjax_sim.core import trees
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.streams import Purpose
from fedjax_sim.core.trees import Vector
from fedjax_sim.engine.rewriting import mappable
from fedjax_sim.round.pipeline import Exchange

_IN_AN_OBJECTIVE = (
    *("params", "shared", "state", "id", "size", "share", "round", "steps", "key", "shared_key"),
    *("batch", "weights"),
)


class Turn(NamedTuple):
    """Stands behind a `Client` or a `Step`. Nothing is traced until it is asked for.

    Attributes:
        trainer, worker, draw: as in `round.client`. A client's draw has no step size, and all its examples.
        params: the client's current parameters.
        compressed: what `compress` has given so far.
    """

    trainer: Any
    exchange: Exchange
    worker: Any
    draw: Any
    params: Any
    compressed: list[Vector]

    def shared_key(self) -> jax.Array:
        return self.exchange.plan.shared_key(self.exchange.round_of(self.worker.job))

    def examples(self) -> tuple[Any, jax.Array]:
        """The draw's examples in one batch, and their weights."""
        if self.draw.rows is not None:
            return self.batch(self.draw.rows, self.draw.weights)
        plan, size = self.exchange.plan, jnp.maximum(self.worker.job.size, 1)
        places = jnp.arange(plan.widest or plan.problem.shape.largest, dtype=jnp.int32)
        rows = plan.problem.locate(self.worker.data, jnp.minimum(places, size - 1))
        return self.batch(rows, jnp.where(places < size, 1 / size.astype(float), 0))

    def loss(self, params: Vector) -> jax.Array:
        """The task's loss on the draw's examples. For a step, the model acts as it does in training."""
        plan, job, params = self.exchange.plan, self.worker.job, _as_vector(params, "loss")

        def of_rows(piece: Any, rows: Any, weights: jax.Array) -> jax.Array:
            batch, weights = self.batch(rows, weights)
            training = None if self.draw.lr is None else self._training(piece, weights)
            return (weights * plan.problem.forward(params.tree, batch, training, {})[0]).sum()

        if self.draw.rows is None:
            largest, zero = plan.lengths.largest or plan.widest, jnp.zeros((), float)
            loss = plan.problem.sum_over_examples(self.worker.data, job.size, of_rows, zero, largest)
        else:
            loss = of_rows(0, self.draw.rows, self.draw.weights)
        if self.draw.noise is not None:  # So that its gradient is the step's.
            loss += plan.problem.noise * self.draw.noise.normal_like(params).dot(params - self.params)
        return loss * plan.num_clients * job.share if plan.algorithm.scale_losses else loss

    def forward(self, params: Vector, batch: Any) -> Forward:
        return self._forward(params, batch, None)[0]

    def objective_gradient(self, params: Any, piece: Any, examples: tuple[Any, jax.Array]) -> tuple[Any, Any]:
        """The gradient of `objective`, and the model's statistics afterwards."""
        gradient = mappable(jax.grad(lambda at: self.objective(at, piece, *examples), has_aux=True))
        vector, statistics = gradient(Vector(params))
        return vector.tree, statistics

    def objective(self, params: Vector, piece: Any, batch: Any, weights: jax.Array) -> tuple[jax.Array, Any]:
        """The weighted sum of the algorithm's `client_objective`, and the model's statistics afterwards."""
        plan, whole, statistics = (
            self.exchange.plan,
            self.trainer.client(self.exchange, self.worker, None),
            [],
        )
        name = type(plan.algorithm).__name__

        def forward(at: Vector, given: Any) -> Forward:
            is_own = given is batch
            passed, after = self._forward(at, given, self._training(piece, weights) if is_own else None)
            statistics.extend([after] * (is_own and at is params))
            return passed

        known = {name: lambda name=name: getattr(whole, name) for name in _IN_AN_OBJECTIVE}
        client: Any = Partly("client_objective", forward=lambda: forward, **known)
        losses = plan.algorithm.client_objective(params, client, batch, weights)
        if jnp.shape(losses) != weights.shape:
            raise InputError(
                f"{name}.client_objective gives the shape {jnp.shape(losses)} for a batch of {len(weights)}; "
                "give a loss for each example, and take no mean."
            )
        if plan.problem.keeps_statistics and not statistics:
            raise InputError(
                f"{name}.client_objective never calls client.forward on its own params and batch, so the "
                "model's statistics would not be renewed; call it, or use GroupNorm."
            )
        return (weights * losses).sum(), statistics[0] if plan.problem.keeps_statistics else None

    def compress(self, vector: Vector) -> Vector:
        plan, values = self.exchange.plan, trees.flat(_as_vector(vector, "compress"))
        if plan.codecs is not None:
            if len(values) not in plan.codecs:
                raise InputError(
                    "client.compress is for messages; keep its result in the state to measure it."
                )
            # Its first vector gets the draws that the pipeline would give an update.
            own = self.exchange.client_stream(self.worker.job).fold(Purpose.COMPRESSION)
            own = own.fold(Purpose.COMPRESSION, len(self.compressed)) if self.compressed else own
            values = plan.codecs[len(values)].encode(values, own, plan.stream(Purpose.COMPRESSION))
        self.compressed.append(trees.unflat(values, vector))
        return self.compressed[-1]

    def batch(self, rows: Any, weights: jax.Array) -> tuple[Any, jax.Array]:
        """These examples and their weights, as the client trains on them."""
        problem, edit = self.exchange.plan.problem, self.exchange.edit_batch
        batch, weights = problem.fetch(self.worker.data, rows), problem.weighted(rows, weights)
        return (batch, weights) if edit is None else edit(batch, weights, self.worker.job)

    def _training(self, piece: Any, weights: jax.Array) -> Any:
        if not self.exchange.plan.problem.has_modes:
            return None
        return self.worker.stream.fold(Purpose.MODEL, self.draw.index + 1, piece), weights

    def _forward(self, params: Vector, batch: Any, training: Any) -> tuple[Forward, Any]:
        tree, seen = _as_vector(params, "forward").tree, dict[Any, Any]()
        losses, outputs, statistics = self.exchange.plan.problem.forward(tree, batch, training, seen)
        return Forward(losses, outputs, seen, type(self.exchange.plan.algorithm).__name__), statistics


def _as_vector(value: Any, method: str) -> Vector:
    if not isinstance(value, Vector):
        raise InputError(f"{method} takes a Vector, such as client.params; wrap a tree as Vector(tree).")
    return value
