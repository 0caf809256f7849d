"""Loops of known length, which can be differentiated in reverse, and which a GPU runs without the host."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")

# A gradient keeps at most this many states for each level of nesting, and works out the others again.
_FAN_OUT = 8


def nested_scan(stretch: Callable[[T, jax.Array], T], state: T, length: int) -> T:
    """Calls `stretch(state, indices)` for runs of consecutive indices that cover 0 ... `length` - 1.

    The last may pass that end, by `padded(length) - length`. A gradient's memory grows with the logarithm of
    the length.
    """

    def level(sizes: list[int], state: T, first: Any) -> T:
        if len(sizes) == 1:
            return stretch(state, first + jnp.arange(sizes[0], dtype=jnp.int32))
        inner = jax.checkpoint(lambda state, start: (level(sizes[1:], state, start), None), prevent_cse=False)
        return jax.lax.scan(
            inner, state, first + math.prod(sizes[1:]) * jnp.arange(sizes[0], dtype=jnp.int32)
        )[0]

    return level(_sizes(length), state, 0)


def padded(length: int) -> int:
    """How many indices `nested_scan` goes through."""
    return math.prod(_sizes(length))


def _sizes(length: int) -> list[int]:
    """The loops' lengths, outermost first, with the least product that reaches `length`."""
    if length <= _FAN_OUT:
        return [length]
    fewest = -(-length // _FAN_OUT ** math.ceil(math.log(length, _FAN_OUT) - 1 - 1e-9))
    return min(([n, *_sizes(-(-length // n))] for n in range(fewest, _FAN_OUT + 1)), key=math.prod)
