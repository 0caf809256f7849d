"""Faster forms of operations that XLA runs slowly on a CPU. They apply to any model.

Each function takes an operation's shapes and parameters, and gives a replacement, or None to leave it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from fedjax_sim.engine import cpu_convolutions, cpu_pooling, cpu_products
from fedjax_sim.engine.rewriting import Replacement, Rule, rewritten

_SMALL_ARRAY, _SHORT_ROW = 2**10, 32


def tuned(function: Callable[..., Any], platform: str) -> Callable[..., Any]:
    """`function` with the faster forms, if it is to run on a CPU."""
    return rewritten(function, _rules) if platform == "cpu" else function


def _rules(traced: Any) -> dict[str, Rule]:
    writes_out = cpu_products.may_write_out(traced)
    in_one_row = {one.name: functools.partial(_in_one_row, one) for one in (lax.exp_p, lax.erf_inv_p)}
    return {
        "conv_general_dilated": functools.partial(cpu_convolutions.convolution, writes_out),
        "select_and_scatter_add": cpu_pooling.unpooling,
        "dot_general": functools.partial(cpu_products.product, writes_out),
        # Before JAX 0.12, XLA fuses these across their barriers, and recomputes them for each reader.
        **({**in_one_row, "reduce_window_max": cpu_pooling.pooling} if writes_out else {}),
    }


def _in_one_row(primitive: Any, x: Any, **params: Any) -> Replacement:
    """Over short rows, as in a small batch's softmax or a step's noise, XLA takes one number at a time. One
    long row is vectorised."""
    ragged = x.ndim > 1 and x.shape[-1] % cpu_products.VECTOR and cpu_products.VECTOR < x.size <= _SMALL_ARRAY
    # A batch of runs adds a short last axis.
    if not (ragged or (x.ndim > 2 and x.shape[-1] <= _SHORT_ROW and x.size <= _SHORT_ROW * _SMALL_ARRAY)):
        return None

    def flat(values: jax.Array) -> jax.Array:
        row = primitive.bind(lax.optimization_barrier(values.ravel()), **params)
        return lax.optimization_barrier(row).reshape(values.shape)

    return flat
