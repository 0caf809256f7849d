"""What the transports that hide updates share: their words, and the rule for opening a sum."""

import functools
from collections.abc import Callable
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.arguments import Bound, Positive
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.part import argument
from fedjax_sim.core.problem import static
from fedjax_sim.transport import fixed_point
from fedjax_sim.transport.base import Channel, Transport

AboveHalf = Annotated[float, Bound(lambda x: 0.5 < x <= 1, "above 0.5 and at most 1")]
Bits = Annotated[int, Bound(lambda n: 0 <= n <= fixed_point.MOST_BITS, f"from 0 to {fixed_point.MOST_BITS}")]

# Takes the words of the clients that were called, which of them sent, and how many must. Gives their sum,
# or None if it was abandoned, and the bytes that clients sent beyond `Transport.traffic`.
HostSum = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray | None, int]]


class WordChannel(Channel):
    """A sum of fixed-point words.

    Attributes:
        code: turns numbers into words and back.
        needed: how many clients must send, for each number that may be called. As a table, it is rounded
            once, so that the compiled sum and the host agree.
        host_sum: takes the sum on the host, or is None where the round adds the words itself.
    """

    code: fixed_point.FixedPoint
    needed: np.ndarray
    host_sum: HostSum | None = static()

    def encode(self, message: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.code.encode(message, weight)

    def decode(self, words: jax.Array) -> jax.Array:
        return self.code.decode(words)

    def enough(self, called: jax.Array, sent: jax.Array) -> jax.Array:
        return sent >= self._needed_of(called)

    def add(self, words: jax.Array, called: jax.Array, sent: jax.Array) -> tuple[jax.Array, jax.Array]:
        assert self.host_sum is not None, "only a transport that runs on_host adds its own words"
        shapes = jax.ShapeDtypeStruct(words.shape[1:], jnp.uint32), jax.ShapeDtypeStruct((2, 2), jnp.uint32)
        callback, needed = functools.partial(_call, self.host_sum), self._needed_of(jnp.sum(called))
        return jax.pure_callback(callback, shapes, words, called, sent, needed, vmap_method="sequential")

    def _needed_of(self, called: jax.Array) -> jax.Array:
        return jnp.take(self.needed, called, mode="clip")


def _call(host_sum: HostSum, *operands: jax.Array) -> tuple[np.ndarray, np.ndarray]:
    words, called, sent, needed = map(np.asarray, operands)
    total, up = host_sum(words[called], sent[called], int(needed))
    total = np.zeros(words.shape[1], np.uint32) if total is None else total
    return total, np.array([divmod(up, 2**32), (0, 0)], np.uint32)


class HiddenSum(Transport, module="transport"):
    """The server learns the sum of the clients' fixed-point words, if enough of them send.

    Args:
        threshold: the share of a round's clients that must send, or the sum is abandoned. None is a bare
            majority. The sum of one client is never opened.
        bound: values are clipped to this size, and counted in the metric `clipped_values`.
        fraction_bits: the bits after the binary point. None takes as many as cannot overflow.
    """

    hides_updates: ClassVar[bool] = True

    threshold: AboveHalf | None = None
    bound: Positive = 64.0
    fraction_bits: Bits | None = argument(default=None, traced=True)

    @property
    def _read_by_host(self) -> tuple[str, ...]:
        return ("threshold", "bound")

    def needed(self, called: np.ndarray) -> np.ndarray:
        """How many clients must send, of so many called."""
        # 5/6 of 6 is 5, though the float nearest to 5/6 lies above it.
        share = np.ceil((self.threshold or 0) * called - 1e-8).astype(np.int64)
        return np.maximum(share, np.maximum(called // 2 + 1, 2))

    def _channel(self, places: int, keep_norm: bool, host_sum: HostSum | None) -> WordChannel:
        name = type(self).__name__
        if places < 2:
            raise InputError(f"{name} cannot hide one client's update in a sum; draw at least 2 a round.")
        code = fixed_point.fit(name, places, self.bound, self.fraction_bits, keep_norm)
        return WordChannel(code, self.needed(np.arange(places + 1)).astype(np.int32), host_sum)
