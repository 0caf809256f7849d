"""How many clients there are, how much data each holds, and what each counts for in the objective."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fedjax_sim.core import trees
from fedjax_sim.core.streams import Stream
from fedjax_sim.core.tracing import numpy_for


class Population(struct.PyTreeNode):
    """Clients 0 ... `num_clients` - 1."""

    num_clients: int = struct.field(pytree_node=False)

    def size(self, ids: jax.Array) -> jax.Array:
        """The number of examples that each of these clients holds."""
        raise NotImplementedError

    def share(self, ids: jax.Array) -> jax.Array:
        """p_k, each client's weight in F = sum of p_k F_k."""
        raise NotImplementedError

    def draw_by_share(self, stream: Stream, count: int) -> jax.Array:
        """`count` independent draws, each of client k with probability p_k."""
        raise NotImplementedError

    def mean_size(self) -> float:
        """The mean number of examples a client holds. Only for use outside a trace."""
        raise NotImplementedError

    def largest_size(self) -> float:
        """The most examples that a client can hold. Only for use outside a trace."""
        return self.mean_size()

    def num_holders(self) -> int:
        """How many clients have data. Only for use outside a trace."""
        return self.num_clients

    def possible_sizes(self) -> np.ndarray:
        """Each size that a client can have, in order. Only for use outside a trace."""
        return np.array([self.largest_size()], int)


class Equal(Population):
    """Clients of one size and one weight. Nothing is stored for each."""

    examples: int = struct.field(pytree_node=False, default=1)

    def size(self, ids: jax.Array) -> jax.Array:
        return jnp.full(ids.shape, self.examples, jnp.int32)

    def share(self, ids: jax.Array) -> jax.Array:
        return jnp.full(ids.shape, 1 / self.num_clients, float)

    def draw_by_share(self, stream: Stream, count: int) -> jax.Array:
        return stream.below(jnp.arange(count), self.num_clients)

    def mean_size(self) -> float:
        return self.examples


class Listed(Population):
    """Clients whose sizes and weights are stored. `cumulative` is the running sum of shares, times 2^32."""

    sizes: Any
    shares: Any
    cumulative: Any

    @classmethod
    def of(cls, sizes: np.ndarray, weights: Any = None) -> "Listed":
        """From each client's size. Weights are the sizes unless given, and need not sum to 1."""
        xp = numpy_for(weights)
        weights = xp.asarray(sizes if weights is None else weights, float)
        shares = weights / weights.sum()
        cumulative = xp.minimum(xp.round(xp.cumsum(shares) * 2.0**32), 2.0**32 - 1).astype(np.uint32)
        return cls(len(sizes), np.asarray(sizes, np.int32), shares, cumulative)

    def size(self, ids: jax.Array) -> jax.Array:
        return trees.take(self.sizes, ids)

    def share(self, ids: jax.Array) -> jax.Array:
        return trees.take(self.shares, ids)

    def draw_by_share(self, stream: Stream, count: int) -> jax.Array:
        words = jnp.minimum(stream.bits(jnp.arange(count)), np.uint32(2**32 - 2))
        return jnp.searchsorted(self.cumulative, words, side="right").astype(jnp.int32)

    def mean_size(self) -> float:
        return float(self.sizes.mean())

    def largest_size(self) -> float:
        return float(self.sizes.max())

    def num_holders(self) -> int:
        return int(np.count_nonzero(self.sizes))

    def possible_sizes(self) -> np.ndarray:
        return np.unique(self.sizes)
