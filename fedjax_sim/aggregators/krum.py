"""Rules that select updates by their distances: Krum, Multi-Krum and Bulyan."""

import jax
import jax.numpy as jnp

from fedjax_sim.aggregators import columns, distances
from fedjax_sim.aggregators.base import Stack
from fedjax_sim.aggregators.robust import Robust, require_honest_majority
from fedjax_sim.core.arguments import Count, Natural
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.part import argument


class Krum(Robust):
    """The update with the least sum of squared distances to its n - f - 2 nearest neighbours.

    From Blanchard, El Mhamdi, Guerraoui and Stainer (2017).

    It needs n >= 2f + 3 updates, and uses no client weights.

    Args:
        byzantine: f, the number of a round's updates that may be hostile.
    """

    byzantine: Natural = argument(default=1, traced=True)

    def require(self, num_updates: int) -> None:
        require_honest_majority(self, num_updates, 2, 3)

    def enough(self, count: jax.Array) -> jax.Array:
        return (count - 3) // 2 >= self.byzantine

    def working_bytes(self, num_updates: int, message_bytes: int) -> int:
        return distances.pairwise_bytes(num_updates, message_bytes)

    def reduce(self, stack: Stack) -> jax.Array:
        return stack.rows[jnp.argmin(self._ranks(stack))]

    def _ranks(self, stack: Stack) -> jax.Array:
        squares, keys = (
            distances.squared_distances(stack.rows, stack.present),
            distances.projections(stack.rows),
        )
        # A row is the nearest of all to itself.
        terms = stack.present.sum() - self.byzantine - 1
        limit = distances.smallest(squares, terms - 1)
        # Added in an order that is not the clients', so that rounding breaks no tie.
        nearer = jnp.where(squares < limit, squares, 0)[
            :, jnp.argsort(jnp.where(stack.present, keys, jnp.inf))
        ]
        scores = nearer.sum(1) + (terms - (squares < limit).sum(1)) * limit[:, 0]
        return distances.ranks(stack.present, scores, keys)


class MultiKrum(Krum):
    """The mean of the updates with the best Krum scores.

    It needs n >= 2f + 3 updates, and uses no client weights.

    Args:
        select: how many updates are averaged; by default n - f. With more, hostile ones can be among them.
    """

    select: Count | None = argument(default=None, traced=True)

    def require(self, num_updates: int) -> None:
        super().require(num_updates)
        if self.select is not None and self.select > num_updates:
            raise InputError(
                f"MultiKrum cannot select {self.select:,} of {num_updates:,} updates; use more clients, or "
                f"lower select to {num_updates - self.byzantine:,}."
            )

    def enough(self, count: jax.Array) -> jax.Array:
        return super().enough(count) & (self.select is None or count >= self.select)

    def reduce(self, stack: Stack) -> jax.Array:
        select = stack.present.sum() - self.byzantine if self.select is None else self.select
        return columns.weighted_sum(columns.shares(self._ranks(stack) < select, stack.rows.dtype), stack.rows)


class Bulyan(Robust):
    """Krum picks n - 2f updates in turn; each coordinate is the mean of the n - 4f nearest to their median.

    From El Mhamdi, Guerraoui and Rouault (2018).

    It needs n >= 4f + 3 updates, and uses no client weights.

    Args:
        byzantine: f, the number of a round's updates that may be hostile.
    """

    byzantine: Natural = argument(default=1, traced=True)

    def require(self, num_updates: int) -> None:
        require_honest_majority(self, num_updates, 4, 3)

    def enough(self, count: jax.Array) -> jax.Array:
        return (count - 3) // 4 >= self.byzantine

    def working_bytes(self, num_updates: int, message_bytes: int) -> int:
        return distances.pairwise_bytes(num_updates, message_bytes) + num_updates * message_bytes

    def reduce(self, stack: Stack) -> jax.Array:
        picked = self._picked(stack)
        kept = picked.sum() - 2 * self.byzantine

        def around_median(block: jax.Array) -> jax.Array:
            median = columns.Columns(block, picked).median()
            # A loop's result is stored. XLA could else work it out anew for each use, with other rounding.
            offsets = jax.lax.map(lambda row: row / 2 - median / 2, block)
            limit = columns.Columns(jnp.abs(offsets), picked).smallest(kept - 1)
            inside, edge = jnp.abs(offsets) < limit, jnp.abs(offsets) == limit

            def total(values: jax.Array) -> jax.Array:
                return columns.weighted_sum(picked, values.astype(block.dtype))

            # The values at the edge, on either side of the median, share the places that are left.
            at_edge = limit * (total(jnp.where(edge, jnp.sign(offsets), 0)) / total(edge))
            half = total(jnp.where(inside, offsets / kept, 0)) + at_edge * (1 - total(inside) / kept)
            return median + half + half

        return columns.by_blocks(around_median, stack.rows)

    def _picked(self, stack: Stack) -> jax.Array:
        count, own = stack.present.sum(), jnp.eye(len(stack.rows), dtype=bool)
        squares = jnp.where(own, jnp.inf, distances.squared_distances(stack.rows, stack.present))
        tie_breaks = distances.tie_breaks(stack.rows, stack.present)
        num_updates = jnp.arange(len(squares), dtype=squares.dtype)

        def pick(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            left, near = state
            counted = jnp.where(near, squares, 0)
            # Where f = 1 leaves the last pick no neighbours, the nearest one decides.
            scores = jnp.maximum(counted.sum(1), jnp.where(left, squares, jnp.inf).min(1))
            best = left & (scores == jnp.where(left, scores, jnp.inf).min())
            winner = jnp.argmin(jnp.where(best, tie_breaks, len(left)))
            # Each row now counts one neighbour fewer: the winner if it was one, and else the farthest.
            farthest = near & (squares == counted.max(1, keepdims=True))
            lost = jnp.where(near[:, winner], winner, jnp.where(farthest, num_updates, 0).max(1))
            return left.at[winner].set(False), near & (num_updates != lost[:, None])

        near = distances.nearest(squares, tie_breaks, count - self.byzantine - 2)
        left, _ = jax.lax.fori_loop(0, count - 2 * self.byzantine, pick, (stack.present, near))
        return stack.present & ~left
