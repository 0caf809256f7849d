"""Loops of known length, which can be differentiated in reverse, and which a GPU runs without the host."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")

# A gradient keeps at most this many states for each level of nesting, and works out the others again.
_FAN_OUT = 8


@dataclasses.dataclass(frozen=True)
class Bounds:
    """What gives the loops other than that over local steps a known length.

    Attributes:
        largest, largest_test: the most training and test examples that a client holds, if those are known.
        reversible: whether the program may be differentiated. It then also guards its gradients against NaN.
    """

    largest: int | None = None
    largest_test: int | None = None
    reversible: bool = False


def repeat(count: Any, most: int | None, body: Callable[[jax.Array, T], T], state: T) -> T:
    """`fori_loop` over `count` turns, or over `most` if that is known. Later turns must change nothing."""
    if most is None:
        return jax.lax.fori_loop(0, count, body, state)
    return jax.lax.fori_loop(0, most, jax.checkpoint(body, prevent_cse=False), state)


def known(count: Any) -> int | None:
    """A part's whole number if the program is compiled for it, and None if it is traced."""
    return count if isinstance(count, int) else None


def pieces(size: int | None, width: int) -> int | None:
    """How many pieces of this width hold `size` things, if that is known."""
    return None if size is None else -(-size // width)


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
