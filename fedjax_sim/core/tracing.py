"""Tracers, which stand for numbers inside a user's `jit`, `vmap` or `grad`. The host cannot read them."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(value: Any) -> bool:
    """Whether this is a tracer, or a part, list or dict that holds one."""
    if value is None or isinstance(value, (float, int, str)):
        return False
    if isinstance(value, Mapping):
        return any(map(is_traced, value.values()))
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    return isinstance(value, jax.core.Tracer) or getattr(value, "_holds_tracer", False) is True


def is_compiling() -> bool:
    """Whether the caller is inside `jit` or a JAX loop, where even constants become tracers."""
    return is_traced(jax.device_put(0))


def on_host() -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX works out at once what depends on no tracer, even inside `jit`."""
    return jax.ensure_compile_time_eval() if is_compiling() else contextlib.nullcontext()


def numpy_for(*values: Any) -> Any:
    """`jax.numpy` if any of the values is traced. Otherwise NumPy, which keeps float64."""
    return jnp if is_traced(values) else np


def unless_zero(number: Any) -> Any:
    """None for a number that is known to be 0, so that its term is left out of the program."""
    return number if is_traced(number) or number else None


def rounded(number: Any) -> Any:
    """The nearest whole number, as an int32."""
    return jnp.round(number).astype(jnp.int32) if is_traced(number) else np.int32(round(number))
