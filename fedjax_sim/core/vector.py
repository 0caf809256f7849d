"""Arithmetic on whole trees of arrays, so that an algorithm can write `w - lr * g`."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_sim.core.derivatives import sqrt


@jax.tree_util.register_pytree_node_class
class Vector:
    """A model's parameters, or anything of their shape, as one vector.

    `+`, `-`, `*`, `/` and `**` work coordinate by coordinate, with a number or another `Vector`.
    `tree` holds the arrays, laid out as the model has them.
    """

    __array_ufunc__ = None  # NumPy's scalars then leave `np.float32(2) * vector` to `__rmul__`.

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    def map(self, function: Callable[..., Any], *others: Any) -> "Vector":
        """Applies `function` array by array: `v.map(jnp.sqrt)`, or `v.map(jnp.maximum, other)`."""
        trees = [o.tree if isinstance(o, Vector) else self._filled_with(o) for o in others]
        return Vector(jax.tree.map(function, self.tree, *trees))

    def _filled_with(self, number: Any) -> Any:
        return jax.tree.map(lambda _: number, self.tree)

    def zeros_like(self) -> "Vector":
        """The zero vector of this shape."""
        return self.map(jnp.zeros_like)

    def dot(self, other: "Vector") -> jax.Array:
        """The inner product."""
        leaves = jax.tree.leaves(self * other)
        return jnp.asarray(sum(map(jnp.sum, leaves)) if leaves else 0.0)

    def norm(self) -> jax.Array:
        """The Euclidean length."""
        return sqrt(self.dot(self))

    def __add__(self, other: Any) -> "Vector":
        return self.map(operator.add, other)

    def __sub__(self, other: Any) -> "Vector":
        return self.map(operator.sub, other)

    def __mul__(self, other: Any) -> "Vector":
        return self.map(operator.mul, other)

    def __truediv__(self, other: Any) -> "Vector":
        return self.map(operator.truediv, other)

    def __pow__(self, other: Any) -> "Vector":
        return self.map(operator.pow, other)

    def __neg__(self) -> "Vector":
        return self.map(operator.neg)

    def __rsub__(self, other: Any) -> "Vector":
        return -self + other

    def __rtruediv__(self, other: Any) -> "Vector":
        return self.map(lambda leaf: other / leaf)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"Vector({self.tree!r})"

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self.tree,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any]) -> "Vector":
        return cls(*children)
