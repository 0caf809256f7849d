"""Lets `vmap` take a convolution's gradient inside `shard_map`, where JAX refuses its named sharding."""

import functools
from collections.abc import Callable
from typing import Any

from jax import lax

from fedjax_sim.engine.rewriting import Replacement, rewritten


def mappable(gradient: Callable[..., Any]) -> Callable[..., Any]:
    """`gradient`, which takes and gives trees of arrays, with no sharding named on its convolutions."""
    return rewritten(gradient, lambda _: {"conv_general_dilated": _unsharded})


def _unsharded(lhs: Any, rhs: Any, *, out_sharding: Any, **params: Any) -> Replacement:
    if out_sharding is None:
        return None
    return functools.partial(lax.conv_general_dilated_p.bind, out_sharding=None, **params)
