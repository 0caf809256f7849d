"""Keeps derivatives finite.

`where` hides a NaN from a value but not from its gradient, in which the unused side counts as 0 times NaN.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def nonzero(divisor: Any) -> jax.Array:
    """1 in place of 0, for a quotient that is then not used."""
    return jnp.where(divisor == 0, 1, divisor)


@jax.custom_jvp
def sqrt(square: jax.Array) -> jax.Array:
    """The square root, with the slope 0 at 0."""
    return jnp.sqrt(square)


sqrt.defjvps(lambda tangent, root, _: tangent * jnp.where(root == 0, 0, 0.5 / nonzero(root)))


def constant_unless(condition: jax.Array, tree: T) -> T:
    """The same numbers, which no gradient reaches unless the condition holds, not even a NaN."""

    def guarded(leaf: Any) -> Any:
        is_float = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.where(condition, leaf, jax.lax.stop_gradient(leaf)) if is_float else leaf

    return jax.tree.map(guarded, tree)
