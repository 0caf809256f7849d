"""S1 and S2 as array programs written for them alone. Cells lie along the last axis and share their draws.

A CPU device takes seeds or clients one after another, which keeps them in its cache. An accelerator takes
them all at once; `wide` chooses.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import CLASSES, Data, TheoryGrid, TuningGrid


class Quadratics(NamedTuple):
    """Client k's Hessian is diagonal, and its optimum is `best` + heterogeneity × `offsets[k]`."""

    curvatures: np.ndarray
    offsets: np.ndarray
    best: np.ndarray

    @classmethod
    def draw(cls, num_clients: int, dim: int) -> "Quadratics":
        """From `RandomQuadratic`'s law: clients come in opposite pairs, so that F is least at `best`."""
        rng = np.random.default_rng(0)
        best, tilt = rng.standard_normal(dim), rng.uniform(-1, 1, (num_clients // 2, dim))
        pull = np.copysign(rng.standard_normal(tilt.shape), tilt)
        stiffness = 1 + np.vstack([tilt, -tilt]) / 2
        arrays = np.geomspace(1, 0.1, dim) * stiffness, np.vstack([pull, -pull]) / stiffness, best
        return cls(*(array.astype(np.float32) for array in arrays))


def theory_sweep(grid: TheoryGrid, devices: Sequence[Any], wide: bool) -> Callable[[], np.ndarray]:
    """A call gives the gaps by steps, seed, evaluation after round 0, step size and heterogeneity."""
    problem = Quadratics.draw(grid.num_clients, grid.dim)
    lr = np.repeat(grid.lrs, len(grid.heterogeneities)).astype(np.float32)
    heterogeneity = np.tile(grid.heterogeneities, len(grid.lrs)).astype(np.float32)

    def gaps(steps: int, seed: jax.Array) -> jax.Array:
        def advance(model: jax.Array, drawn: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            curvatures, offsets, noises = (array[..., None] for array in drawn)
            optima = problem.best[:, None] + offsets * heterogeneity
            local, _ = jax.lax.scan(
                lambda w, noise: (w - lr * (curvatures * (w - optima) + noise), None),
                jnp.broadcast_to(model, optima.shape),
                noises,
                unroll=min(steps, 16) if wide else 1,
            )
            return local.mean(0), None

        def stretch(model: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            """The rounds between two evaluations, from one draw of normal numbers."""
            shape = (grid.eval_every, steps, grid.cohort, grid.dim)
            drawn = jax.random.normal(key, (grid.eval_every, grid.num_clients + math.prod(shape[1:])))
            cohorts = jax.lax.top_k(drawn[:, : grid.num_clients], grid.cohort)[1]
            held = (jnp.asarray(array)[cohorts] for array in (problem.curvatures, problem.offsets))
            noises = grid.noise * drawn[:, grid.num_clients :].reshape(shape)
            model, _ = jax.lax.scan(advance, model, (*held, noises))
            errors = model - problem.best[:, None]
            return model, (problem.curvatures.mean(0)[:, None] * errors**2).sum(0) / 2

        keys = jax.random.split(jax.random.key(seed), grid.rounds // grid.eval_every)
        return jax.lax.scan(stretch, jnp.zeros((grid.dim, len(lr))), keys)[1]

    def share(seeds: jax.Array) -> jax.Array:
        runs = [functools.partial(gaps, steps) for steps in grid.steps]
        return jnp.stack([jax.vmap(run)(seeds) if wide else jax.lax.map(run, seeds) for run in runs])

    count = math.gcd(len(devices), grid.seeds)
    program, seeds = jax.pmap(share, devices=devices[:count]), np.arange(grid.seeds).reshape(count, -1)
    shape = (len(grid.steps), grid.seeds, -1, len(grid.lrs), len(grid.heterogeneities))
    return lambda: np.asarray(program(seeds)).swapaxes(0, 1).reshape(shape)


def tuning_sweep(
    grid: TuningGrid, data: Data, devices: Sequence[Any], wide: bool
) -> Callable[[], np.ndarray]:
    """A call gives the final weights by step size, feature and class. The last feature's are the biases."""
    work, size = grid.base, int(data.sizes[0])
    examples = np.hstack([data.x, np.ones((len(data.x), 1), np.float32)]), data.y

    def share(lrs: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        def step(model: jax.Array, rows: jax.Array) -> tuple[jax.Array, None]:
            batch = x[rows]
            chances = jax.nn.softmax((batch @ model).reshape(len(rows), CLASSES, len(lrs)), axis=1)
            errors = chances - (y[rows][:, None] == np.arange(CLASSES))[..., None]
            return model - batch.T @ (errors * (lrs / len(rows))).reshape(len(rows), -1), None

        def advance(model: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
            def trained(batches: jax.Array) -> jax.Array:
                return jax.lax.scan(step, model, batches)[0]

            drawn = jax.random.bits(key, (work.num_clients + work.cohort * work.epochs * size,), "uint32")
            cohort = jnp.argsort(drawn[: work.num_clients])[: work.cohort]
            orders = jnp.argsort(drawn[work.num_clients :].reshape(work.cohort, work.epochs, size))
            batches = (size * cohort[:, None, None] + orders).reshape(work.cohort, -1, work.batch_size)
            if wide:
                return jax.vmap(trained)(batches).mean(0), None
            total, _ = jax.lax.scan(lambda t, own: (t + trained(own), None), jnp.zeros_like(model), batches)
            return total / work.cohort, None

        keys = jax.random.split(jax.random.key(0), grid.rounds)
        with jax.default_matmul_precision("highest"):
            model, _ = jax.lax.scan(advance, jnp.zeros((x.shape[1], CLASSES * len(lrs))), keys)
        return model.reshape(-1, CLASSES, len(lrs)).transpose(2, 0, 1)

    count = math.gcd(len(devices), len(grid.lrs))
    program = jax.pmap(share, in_axes=(0, None, None), devices=devices[:count])
    lrs = np.array(grid.lrs, np.float32).reshape(count, -1)
    return lambda: np.concatenate(np.asarray(program(lrs, *examples)))
