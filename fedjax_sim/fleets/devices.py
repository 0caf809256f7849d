"""A fleet as a compiled program takes it: how long work takes, who is there, and the clock."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fedjax_sim.core import trees
from fedjax_sim.core.derivatives import nonzero
from fedjax_sim.core.problem import Problem
from fedjax_sim.core.streams import Stream
from fedjax_sim.fleets.availability import Availability
from fedjax_sim.fleets.clock import Clock
from fedjax_sim.fleets.distributions import limits_of, require_lengths, value_of
from fedjax_sim.fleets.fleet import Fleet, trait_stream


class Devices(struct.PyTreeNode):
    """`bytes_up` and `bytes_down` are one client's in a turn. They and `dropout` are None if of no effect."""

    seconds_per_step: Any
    upload: Any
    download: Any
    dropout: Any
    availability: Availability | None
    labels: Any
    seed: Any
    bytes_up: Any
    bytes_down: Any

    @classmethod
    def of(cls, fleet: Fleet, problem: Problem, bytes_up: float, bytes_down: float) -> "Devices":
        """Raises `InputError` if the fleet does not fit the population."""
        labels = None
        require_lengths(fleet, problem.population.num_clients)
        if fleet.availability is not None:
            require_lengths(fleet.availability, problem.population.num_clients)
            labels = problem.label_places() if fleet.availability.by_label else None
        return cls(
            fleet.seconds_per_step,
            fleet.upload,
            fleet.download,
            None if limits_of(fleet.dropout)[1] == 0 else fleet.dropout,
            fleet.availability,
            labels,
            np.uint32(fleet.seed),
            None if fleet.upload is None else 1.0 * bytes_up,
            None if fleet.download is None else 1.0 * bytes_down,
        )

    def _value(self, trait: str, ids: jax.Array) -> jax.Array:
        return value_of(getattr(self, trait), ids, trait_stream(self.seed, trait))

    def step_seconds(self, ids: jax.Array) -> jax.Array:
        return self._value("seconds_per_step", ids)

    def wire_seconds(self, ids: jax.Array) -> jax.Array:
        """The download and the upload together."""
        seconds = jnp.zeros(jnp.shape(ids), float)
        if self.download is not None:
            seconds += self.bytes_down / self._value("download", ids)
        if self.upload is not None:
            seconds += self.bytes_up / self._value("upload", ids)
        return seconds

    def seconds(self, ids: jax.Array, steps: jax.Array) -> jax.Array:
        """From the call to the update's arrival."""
        return self.wire_seconds(ids) + steps * self.step_seconds(ids)

    def attempt(self, ids: jax.Array, seconds: jax.Array, stream: Stream) -> tuple[jax.Array, jax.Array]:
        """When work of this length ends, and whether by vanishing, which is as likely at any moment of it."""
        if self.dropout is None:
            return seconds, jnp.zeros(jnp.shape(ids), bool)
        chance, coin = self._value("dropout", ids), stream.uniform_at(ids)
        vanishes = coin < chance
        return jnp.where(vanishes, seconds * (coin / nonzero(chance)), seconds), vanishes

    def first_clock(self) -> Clock | None:
        """None for a fleet that is always there, and so needs none."""
        return None if self.availability is None else Clock.zero()

    def is_there(self, ids: jax.Array, clock: Clock | None, coins: Stream) -> jax.Array:
        if self.availability is None or clock is None:
            return jnp.ones(jnp.shape(ids), bool)
        labels, own = trees.take(self.labels, ids), trait_stream(self.seed, "availability")
        return self.availability.is_there(ids, clock.period, labels, own, coins)

    def wait(self, clock: Clock | None) -> jax.Array:
        """The seconds until others may be there."""
        if self.availability is None or clock is None:
            return jnp.zeros((), float)
        return self.availability.period_seconds - clock.offset

    def later(self, clock: Clock | None, seconds: jax.Array) -> Clock | None:
        if self.availability is None or clock is None:
            return None
        return clock.later(seconds, self.availability.period_seconds)
