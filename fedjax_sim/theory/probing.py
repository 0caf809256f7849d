"""The objectives of tasks with stored examples, as estimates at one point."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.errors import SimulationWarning
from fedjax_sim.core.problem import ALONE
from fedjax_sim.core.programs import Program
from fedjax_sim.core.streams import Purpose, Stream
from fedjax_sim.core.trees import Sum, Vector
from fedjax_sim.tasks import Custom, Task
from fedjax_sim.theory.linearity import origins
from fedjax_sim.theory.objectives import Kind, Known, Objectives

_MAX_CLIENTS = 32
_MAX_EXAMPLES = 256
_POWER_STEPS = 40


class ProbedObjectives(Objectives):
    """Estimates from derivatives at w* if the task knows it, else at `params`, else at the first model."""

    def __init__(self, task: Task, seed: int, params: Any) -> None:
        super().__init__(task)
        self.optimum = getattr(self.problem, "optimum", None)
        self._seed = seed
        self._params = params if self.optimum is None else self.optimum
        last_or_first = "at the first model" if params is None else "at the last model"
        self._where = last_or_first if self.optimum is None else "at w*"
        self._kind: Kind = "estimate" if self.optimum is None else "exact"
        for doubt in task.notes() if isinstance(task, Custom) else ():
            self._kind, self._where = "estimate", "at an optimum that is none"
            warnings.warn(doubt, SimulationWarning, stacklevel=5)

    @functools.cached_property
    def _point(self) -> Any:
        if self._params is None:
            return self.problem.init(Stream.of(self._seed).fold(Purpose.INIT))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), self._params)

    @functools.cached_property
    def _probes(self) -> np.ndarray:
        """Rows: smoothness and variance. A client that is not probed gets the mean of those that are."""
        rng = np.random.default_rng(0)
        ids = rng.permutation(np.flatnonzero(self.sizes))[:_MAX_CLIENTS]
        width = min(_MAX_EXAMPLES, self.sizes.max())
        counts = np.minimum(self.sizes[ids], width)
        positions = [np.resize(rng.permutation(self.sizes[k])[:width], width) for k in ids]
        weights = (np.arange(width) < counts[:, None]) / counts[:, None]
        with jax.default_matmul_precision("highest"):
            found = np.array(_probe(self.problem, self._point, ids, np.array(positions), weights), np.float64)
        probes = np.repeat(found.mean(1, keepdims=True), len(self.sizes), axis=1)
        probes[:, ids] = found
        return probes

    @property
    def has_random_model(self) -> bool:
        if not self.problem.has_modes:
            return False
        traced = _training_gradient.trace(stream := Stream.of(0), self.problem, self._point).jaxpr
        return any(one.inputs.intersection(range(len(stream))) for one in origins(traced))

    def smoothness(self) -> Known:
        return Known(self._probes[0], "estimate", self._where)

    def example_variance(self) -> Known:
        return Known(self._probes[1], "estimate", self._where)

    def least(self) -> Known:
        if self.optimum is None:
            return super().least()
        return Known(_loss(self.problem, self._point), self._kind)

    def gradients_at_optimum(self) -> Known:
        if self.optimum is None:
            raise self._no_formula("zeta_sq")
        return super().gradients_at_optimum()

    def gradients(self) -> Known:
        with jax.default_matmul_precision("highest"):
            each, whole = _gradient_norms(self.problem, self._point)
        return Known((np.asarray(each, np.float64), float(whole)), self._kind, self._where)


@Program
def _loss(problem: Any, params: Any) -> jax.Array:
    return problem.evaluate(params, ALONE)["train_loss"]


@Program
def _training_gradient(stream: Stream, problem: Any, params: Any) -> Any:
    batch = problem.fetch(None, jnp.zeros(1, jnp.int32))
    return problem.training_gradient(params, batch, jnp.ones(1, float), stream)[0]


@Program
def _gradient_norms(problem: Any, params: Any) -> tuple[jax.Array, jax.Array]:
    def add(total: Sum, k: jax.Array) -> tuple[Sum, jax.Array]:
        size = problem.population.size(k)
        gradient = Vector(problem.full_gradient(params, problem.client(k), size))
        gradient = gradient.map(lambda leaf: jnp.where(size > 0, leaf, 0))
        return total.plus(problem.population.share(k) * gradient), gradient.dot(gradient)

    ids = jnp.arange(problem.population.num_clients, dtype=jnp.int32)
    (total, _), each = jax.lax.scan(add, Sum.zero(Vector(params), len(ids)), ids)
    return each, total.dot(total)


@Program
def _probe(problem: Any, params: Any, ids: Any, positions: Any, weights: Any) -> tuple[jax.Array, jax.Array]:
    def one_client(given: Any) -> tuple[jax.Array, jax.Array]:
        k, positions, weights = given
        client = problem.client(k)
        rows = problem.locate(client, positions)
        mean, hessian_times = jax.linearize(
            lambda w: Vector(problem.gradient(w.tree, client, rows, weights)), Vector(params)
        )

        def power_step(_: Any, direction: Vector) -> Vector:
            length = direction.norm()
            return hessian_times(direction / jnp.where(length > 0, length, 1))

        def deviation_sq(row: jax.Array) -> jax.Array:
            deviation = Vector(problem.gradient(params, client, row[None], jnp.ones(1, float))) - mean
            return deviation.dot(deviation)

        top = jax.lax.fori_loop(0, _POWER_STEPS, power_step, Stream.of(0).normal_like(mean))
        return top.norm(), weights @ jax.lax.map(deviation_sq, rows)

    return jax.lax.map(one_client, (ids, positions, weights))
