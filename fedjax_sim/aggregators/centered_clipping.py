"""Centred clipping (Karimireddy, He and Jaggi, 2021)."""

import jax
import jax.numpy as jnp

from fedjax_sim.aggregators import columns
from fedjax_sim.aggregators.base import Stack
from fedjax_sim.aggregators.distances import Offsets
from fedjax_sim.aggregators.robust import Weighable
from fedjax_sim.core import loops
from fedjax_sim.core.arguments import Count, Positive
from fedjax_sim.core.part import argument


class CenteredClipping(Weighable):
    """The mean of the updates, each first pulled to within a radius of the last round's result.

    Args:
        weights: "equal" uses no client weights. "size" believes the sizes, so one huge client can decide.
        radius: how far from the centre an update may be. Choose about the length of an honest update.
        iterations: how often the mean is taken, each time about the one before.
    """

    radius: Positive = 1.0
    iterations: Count = argument(default=1, traced=True)

    @property
    def remembers(self) -> bool:
        return True

    def reduce(self, stack: Stack) -> jax.Array:
        assert stack.previous is not None
        shares = columns.shares(stack.weights, stack.rows.dtype)

        def step(_: jax.Array, centre: jax.Array) -> jax.Array:
            offsets = Offsets.of(stack.rows, centre)
            factors = (self.radius / jnp.maximum(offsets.lengths, self.radius * offsets.scales)).astype(
                centre.dtype
            )
            return centre + offsets.total(shares * factors)

        return loops.repeat(self.iterations, loops.known(self.iterations), step, stack.previous)
