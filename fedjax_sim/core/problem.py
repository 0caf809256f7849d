"""A task made ready for a device: all that the compiled loop knows of data, model and loss."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from fedjax_sim.core import loops, trees
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.labels import Labelling
from fedjax_sim.core.population import Population
from fedjax_sim.core.streams import Stream

EVALUATION_ROWS = 512


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field that a program is compiled for."""
    return struct.field(pytree_node=False, default=default)


@dataclasses.dataclass(frozen=True)
class Team:
    """The devices that share one run's work, as seen from inside the compiled program."""

    axis: str
    size: int

    @property
    def rank(self) -> jax.Array:
        """This device's place in the team."""
        return jax.lax.axis_index(self.axis) if self.size > 1 else jnp.int32(0)

    def sum(self, tree: Any) -> Any:
        """The sum of every device's value, on every device."""
        return trees.cast_like(jax.lax.psum(tree, self.axis), tree) if self.size > 1 else tree

    def sum_over_rows(self, function: Callable[[jax.Array, jax.Array], Any], num_rows: int) -> Any:
        """Sums `function(rows, mask)` over pieces of 0 ... `num_rows` - 1 that are dealt to the devices."""
        turns = self._turns(num_rows)

        def piece(turn: Any) -> Any:
            return function(*self._piece(turn, num_rows))

        if turns == 1:
            return self.sum(piece(0))
        start = trees.zeros(jax.eval_shape(piece, 0))
        return self.sum(loops.repeat(turns, turns, lambda turn, total: trees.add(total, piece(turn)), start))

    def map_rows(self, function: Callable[[jax.Array], Any], num_rows: int) -> Any:
        """`function(rows)` for the same pieces, joined. It gives a tree with a row for each of its own."""
        turns = jnp.arange(self._turns(num_rows), dtype=jnp.int32)
        pieces = jax.lax.map(lambda turn: function(self._piece(turn, num_rows)[0]), turns)
        if self.size > 1:
            pieces = jax.lax.all_gather(pieces, self.axis, axis=1, tiled=True)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:num_rows], pieces)

    def _turns(self, num_rows: int) -> int:
        return -(-num_rows // (EVALUATION_ROWS * self.size))

    def _piece(self, turn: Any, num_rows: int) -> tuple[jax.Array, jax.Array]:
        width = -(-num_rows // (self._turns(num_rows) * self.size))
        rows = (turn * self.size + self.rank) * width + jnp.arange(width, dtype=jnp.int32)
        return jnp.minimum(rows, num_rows - 1), rows < num_rows


ALONE = Team("", 1)


@dataclasses.dataclass(frozen=True)
class Shape:
    """What the engine must know of a problem before it compiles.

    Attributes:
        chunk: how many examples to take at a time when a step uses all of a client's.
        largest: a bound on every client's size. It must not depend on how examples were dealt out, or the
            cells of a sweep could not share a program.
        watch_gradients: whether to record the largest local gradient, which theory needs.
    """

    chunk: int = 1
    largest: int = 1
    watch_gradients: bool = False


class Problem(struct.PyTreeNode, kw_only=True):
    """F = sum of p_k F_k, where F_k is the mean loss over client k's examples.

    `noise` is the standard deviation added to each coordinate of a step's gradient, or None.
    `stride` is above 1 in one of `shards`, which holds the data of only one client in `stride`,
    from the client `first_held` on.
    """

    population: Population
    shape: Shape = static(Shape())
    noise: Any = None
    stride: int = static(1)
    first_held: Any = None

    def row_of(self, client_id: Any) -> Any:
        """A client's row among those that its shard holds."""
        return client_id // self.stride if self.stride > 1 else client_id

    def shards(self, count: int) -> list["Problem"]:
        """Pieces of one shape, of which piece r serves clients r, r + count, r + 2 count ..."""
        return [self.replace(stride=count, first_held=rank) for rank in range(count)]

    def init(self, stream: Stream) -> Any:
        """The first parameters."""
        raise NotImplementedError

    def first_statistics(self, stream: Stream) -> Any:
        """What the model keeps beside its parameters, such as BatchNorm's running statistics, or None."""
        return None

    def with_statistics(self, statistics: Any) -> "Problem":
        """The problem whose methods give the model these."""
        return self

    @property
    def has_modes(self) -> bool:
        """Whether the model may act otherwise in training, where `training_gradient` must then be used."""
        return False

    def training_gradient(
        self, params: Any, batch: Any, weights: jax.Array, stream: Stream
    ) -> tuple[Any, Any]:
        """`batch_gradient` with the model's own randomness, and its statistics after the batch."""
        raise NotImplementedError

    @property
    def kinds(self) -> int:
        """How many architectures there are. Client k has the one at k modulo this."""
        return 1

    def of_kind(self, kind: int) -> "Problem":
        """The problem in which every client has one of them."""
        return self

    def each_kind(self) -> list["Problem"]:
        """`of_kind` for each."""
        return [self.of_kind(kind) for kind in range(self.kinds)]

    @property
    def num_public(self) -> int:
        """How many examples are public."""
        return 0

    def public_scores(self, params: Any, rows: jax.Array | None = None) -> jax.Array:
        """A model's class scores for some of those, or for all."""
        raise InputError("The task has no public examples; use Classification(public=...).")

    def client(self, client_id: jax.Array) -> Any:
        """A handle on one client's data, fetched once when it starts work."""
        raise NotImplementedError

    def locate(self, client: Any, positions: jax.Array) -> Any:
        """Where to find the examples at these positions in the client's own list."""
        return positions

    def gradient(self, params: Any, client: Any, rows: Any, weights: jax.Array) -> Any:
        """The gradient of the weighted sum of some examples' losses. Padding has weight 0."""
        raise NotImplementedError

    def evaluate(self, params: Any, team: Team) -> dict[str, jax.Array]:
        """The metrics of a model."""
        raise NotImplementedError

    @property
    def labelling(self) -> Labelling | None:
        """For a task with classes, which also has the four methods below; else None."""
        return None

    def fetch(self, client: Any, rows: Any) -> Any:
        """A batch of examples."""
        raise NotImplementedError

    def batch_gradient(self, params: Any, batch: Any, weights: jax.Array) -> Any:
        """The gradient of the weighted sum of a batch's losses."""
        raise NotImplementedError

    def share_misled(self, params: Any, edit: Callable[[Any], Any], team: Team) -> jax.Array:
        """Of the examples whose class `edit` changes, the share that the model then gives the new class."""
        raise NotImplementedError

    def label_places(self) -> Any:
        """Each client's most common class, as the middle of that class's equal share of 0 to 1."""
        raise InputError("by_label needs stored examples with classes; use Classification on stored data.")

    def pooled(self) -> "Problem":
        """The same F, held by a single client."""
        raise NotImplementedError
