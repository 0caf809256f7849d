"""Which devices there are."""

import functools
import logging
import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from fedjax_sim.core.errors import InputError, SimulationWarning, brief


def cpu_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def use_cpu_cores(cap: int = 8) -> int:
    """Makes each CPU core a JAX device, so that a run's clients, or a sweep's cells, spread over them.

    Call it before any other JAX work. Calling it again is harmless, and a GPU or TPU is still preferred.

    Args:
        cap: the most devices to make. Each holds its own copy of the model and of the clients' state.

    Returns:
        The number of CPU devices.
    """
    if isinstance(cap, bool) or not isinstance(cap, int) or cap < 1:
        raise InputError(f"use_cpu_cores's cap cannot be {cap!r}; give it a whole number of at least 1.")
    wanted = min(cap, cpu_cores())
    try:
        jax.config.update("jax_num_cpu_devices", wanted)
    except RuntimeError:
        present = jax.local_device_count("cpu")
        if present < wanted and jax.default_backend() == "cpu":
            warnings.warn(
                f"JAX has already started with {present} CPU device(s), so use_cpu_cores() has no effect; "
                "call it first, in a fresh process or a restarted notebook.",
                SimulationWarning,
                stacklevel=2,
            )
        return present
    return wanted


@functools.cache
def mention_idle_cores() -> None:
    """Says, once, that `use_cpu_cores` would help, if nobody has chosen the number of CPU devices."""
    unset = jax.config.values["jax_num_cpu_devices"] < 0 and jax.device_count() == 1
    if unset and jax.default_backend() == "cpu" and cpu_cores() > 1:
        logging.getLogger("fedjax_sim").warning(
            "This uses one of %d CPU cores. Call fs.use_cpu_cores() before any JAX work to use more.",
            cpu_cores(),
        )


def platform_of(devices: Sequence[Any]) -> str:
    """What work on these devices is laid out for: "cpu", "gpu" or "tpu"."""
    return devices[0].platform


def choose_devices(wanted: int | Sequence[Any] | None) -> Sequence[Any]:
    """All of JAX's devices, the first few, or the ones listed."""
    present = jax.devices()
    if wanted is None:
        return present
    if jax.process_count() > 1:
        raise InputError("On several hosts a run uses all their devices; leave devices out.")
    if isinstance(wanted, int) and 1 <= wanted <= len(present):
        return present[:wanted]
    if isinstance(wanted, list | tuple) and wanted and all(isinstance(one, jax.Device) for one in wanted):
        return list(dict.fromkeys(wanted))
    raise InputError(
        f"devices cannot be {brief(wanted)}; give a number from 1 to {len(present)}, which is how many JAX "
        "has, or a list from jax.devices(). On a CPU, fs.use_cpu_cores() makes more."
    )
