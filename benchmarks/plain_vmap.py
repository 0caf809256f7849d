"""FedAvg as it is usually first written in JAX: one `vmap` over the cohort, padded to the largest client."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contenders.base import Weights
from benchmarks.workloads import CLASSES, Data, Workload


class PlainVmap:
    """For the dense models. All rounds are one `scan`, and cohorts and batches are drawn on the device."""

    def __init__(self, workload: Workload, data: Data) -> None:
        self.workload, self.steps = workload, -(-int(data.sizes.max()) // workload.batch_size)
        self.start, self.data = jax.device_put((workload.first_weights(), data))

    def train(self, rounds: int) -> Weights:
        """The model after so many rounds, on the host."""
        with jax.default_matmul_precision("highest"):
            return jax.device_get(_train(self.workload, self.steps, rounds, self.start, self.data))

    def train_loss(self, weights: Weights) -> float:
        return float(_losses(weights, self.data.x, self.data.y).mean())


def _losses(weights: list, x: jax.Array | np.ndarray, y: jax.Array | np.ndarray) -> jax.Array:
    for layer in range(0, len(weights), 2):
        x = (jax.nn.relu(x) if layer else x) @ weights[layer] + weights[layer + 1]
    return -jnp.where(y[:, None] == np.arange(CLASSES), jax.nn.log_softmax(x), 0).sum(1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _train(workload: Workload, steps: int, rounds: int, start: list, data: Data) -> list:
    """`steps` is the length of the largest client's epoch."""
    places = np.arange(steps * workload.batch_size)

    def local_model(weights: list, rows: jax.Array, shares: jax.Array) -> list:
        def step(local: list, batch: tuple[jax.Array, jax.Array]) -> tuple[list, None]:
            x, y = data.x[batch[0]], data.y[batch[0]]
            slopes = jax.grad(lambda local: (_losses(local, x, y) * batch[1]).sum())(local)
            return [w - workload.lr * slope for w, slope in zip(local, slopes, strict=True)], None

        return jax.lax.scan(step, weights, (rows, shares))[0]

    def advance(weights: list, number: jax.Array) -> tuple[list, None]:
        # One draw serves the cohort and the batches, since each draw is slow to compile.
        shape = (workload.cohort, workload.epochs, len(places))
        key = jax.random.fold_in(jax.random.key(0), number)
        bits = jax.random.bits(key, (workload.num_clients + math.prod(shape),), "uint32")
        cohort = jnp.argsort(bits[: workload.num_clients])[: workload.cohort]
        first, sizes = data.offsets[cohort], data.offsets[cohort + 1] - data.offsets[cohort]
        is_real = jnp.broadcast_to(places < sizes[:, None, None], shape)
        # Each place rides in the low bits of its random number, as one array sorts faster than two.
        low = np.uint32(2 ** len(places).bit_length() - 1)
        ranks = jnp.where(is_real, bits[workload.num_clients :].reshape(shape), ~low) & ~low
        order = (jnp.sort(ranks | places.astype(np.uint32), stable=False) & low).astype(int)
        rows, is_real = (
            array.reshape(workload.cohort, -1, workload.batch_size)
            for array in (first[:, None, None] + jnp.where(is_real, order, 0), is_real)
        )
        shares = is_real / jnp.maximum(is_real.sum(2, keepdims=True), 1)
        models = jax.vmap(functools.partial(local_model, weights))(rows, shares)
        return [jnp.tensordot(sizes / sizes.sum(), stack, 1) for stack in models], None

    return jax.lax.scan(advance, start, jnp.arange(rounds))[0]
