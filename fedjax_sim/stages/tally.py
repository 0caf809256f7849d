"""What happened in one round. The host adds these up, in 64 bits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_sim.stages.plan import Plan


class Counts(NamedTuple):
    """Whole numbers.

    Attributes:
        called: clients that were sent the model.
        uploads: those whose message arrived, and `workers` those of them that the server did not discard.
        gradients: the workers' local steps.
        dropped: clients whose work was lost, late or too stale.
        skipped: 1 if the server took no messages.
        edges: edge servers that reported to the cloud.
    """

    called: Any = 0
    uploads: Any = 0
    workers: Any = 0
    gradients: Any = 0
    rejected: Any = 0
    dropped: Any = 0
    skipped: Any = 0
    out_of_range: Any = 0
    edges: Any = 0

    @classmethod
    def of(cls, packed: Any) -> "Counts":
        """The inverse of `packed`, along an array's last axis."""
        return cls(*(packed[..., place] for place in range(len(cls._fields))))

    def packed(self) -> jax.Array:
        """As one array."""
        return jnp.stack([jnp.asarray(count).astype(jnp.uint32) for count in self])


class Hidden(NamedTuple):
    """For each hidden sum of a round: the clients that began it and that sent, and any measured bytes."""

    called: jax.Array
    sent: jax.Array
    measured: jax.Array


class Tally(NamedTuple):
    """`counts` is a `Counts`, packed."""

    counts: jax.Array
    seconds: jax.Array
    hidden: Hidden | None

    @classmethod
    def zero(cls, plan: Plan) -> "Tally":
        hidden = None
        if plan.channel is not None:
            each = jnp.zeros(plan.protocol.exchanges, jnp.uint32)
            hidden = Hidden(each, each, jnp.zeros((len(each), 2, 2), jnp.uint32))
        return cls(Counts().packed(), jnp.zeros((), float), hidden)
