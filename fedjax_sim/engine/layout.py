"""How work is laid on devices and lanes. It changes speed and memory, and results only by rounding."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from fedjax_sim.core.errors import InputError
from fedjax_sim.core.problem import Team
from fedjax_sim.engine import devices as hardware
from fedjax_sim.engine import memory
from fedjax_sim.engine.memory import Load

CELLS, TEAM = "cells", "team"

# On a CPU, a device's lanes together stay about this small, which keeps them in a core's cache.
_CPU_LANE_BYTES = 2**18
_CPU_MAX_LANES = 64
# Where a few clients have most of the work, the other lanes would stand idle, so they are cut by this.
_CPU_UNEVEN_DIVISOR = 3
# Elsewhere they are as wide as this share of the device's memory allows.
_ACCELERATOR_LANE_SHARE = 0.25
_ACCELERATOR_MAX_LANES = 2**14
# A batch on a CPU has lanes of about this size in all, and at most this much client state, as blocks copy it.
_CPU_BATCH_BYTES, _CPU_BATCH_STATE_BYTES = 2**20, 2**26
_CPU_TINY_MODEL_BYTES, _CPU_DEEP_MODEL_BYTES, _CPU_LEAST_COLUMNS = 2**8, 2**15, 4
_CPU_MAX_RUNS, _ACCELERATOR_MAX_RUNS = 2**8, 2**14
# Anywhere, it takes at most this share of a device's memory, with about this much for each run's log.
_BATCH_SHARE, _LOG_BYTES = 0.5, 2**16
# A device joins a run for each this many bytes that one step of the whole cohort makes. With fewer, it
# would spend longer meeting the others at the end of each round than working.
_STEP_BYTES_A_DEVICE = 2**16
# With fewer such bytes than this, a run usually spends longer compiling than running.
_LIGHT_STEP_BYTES = 2**22


@dataclasses.dataclass(frozen=True)
class Wishes:
    """What a user has fixed. `use_all` keeps every device, whether or not the run gains from it."""

    devices: Sequence[Any]
    use_all: bool = False
    lanes: int | None = None
    shard: bool | None = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """`width` batches side by side, each on a team of devices that have `lanes` lanes for each run.

    A batch is a table of `rows` by `columns` runs, which are vmapped. The runs of a row share their draws.
    In a `sharded` team of n, device r alone holds the examples and state of clients r, r + n, r + 2n ...,
    and does their work. Otherwise every device holds everything, and work is dealt out by its length.
    A `light` run is compiled quickly, at some cost in its speed.
    """

    devices: tuple[Any, ...]
    width: int
    lanes: int
    sharded: bool = False
    light: bool = False
    rows: int = 1
    columns: int = 1

    @classmethod
    def choose(cls, load: Load, batches: int, wishes: Wishes, rows: int = 1, columns: int = 1) -> "Layout":
        """The fastest layout for so many batches that fits in memory; else raises `InputError`."""
        devices, count = tuple(wishes.devices), len(wishes.devices)
        if load.alone:
            if jax.process_count() > 1 or wishes.shard:
                raise InputError(
                    "A transport that really sends its messages runs on one device of one host; leave out "
                    "shard and the other hosts, or use SecureSum()."
                )
            devices, count = devices[:1], 1
        # Batches side by side exchange nothing, so they come before teams.
        width = max(n for n in range(1, min(batches, count) + 1) if count % n == 0)
        team = count // width
        if not wishes.use_all:
            team = min(team, useful_devices(load))
        shapes = [] if wishes.shard else [(devices[: width * team], width, False)]
        if wishes.shard is not False:
            shapes.append((devices, 1, count > 1))
        if not wishes.use_all and not wishes.shard:
            shapes.append((devices[:1], 1, False))
        light = rows * columns == 1 and load.places * load.step < _LIGHT_STEP_BYTES
        layouts = [
            cls(own, width, _lanes(load, own, width, wishes, rows * columns), sharded, light, rows, columns)
            for own, width, sharded in shapes
        ]
        layout = min(layouts, key=lambda one: max(1, sum(one.needs(load).values()) / _room(one.devices)))
        memory.require_room(layout.needs(load), _room(layout.devices), len(layout.devices))
        return layout

    def needs(self, load: Load) -> dict[str, int]:
        """The bytes on each device, by cause. CPU devices read the host's examples in place."""
        return load.needs(self.lanes, self.shards, self.platform == "cpu", self.runs)

    @property
    def platform(self) -> str:
        return hardware.platform_of(self.devices)

    @property
    def runs(self) -> int:
        """How many runs a batch holds."""
        return self.rows * self.columns

    @property
    def team(self) -> Team:
        return Team(TEAM, len(self.devices) // self.width)

    @property
    def shards(self) -> int:
        """Into how many pieces a run's stored examples and client state are cut."""
        return self.team.size if self.sharded else 1

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices).reshape(self.width, -1), (CELLS, TEAM))

    def devices_of(self, batch: int) -> tuple[Any, ...]:
        """One batch's team."""
        return self.devices[batch * self.team.size : (batch + 1) * self.team.size]


def batch_shapes(load: Load, wishes: Wishes, stacked: int) -> list[tuple[int, int]]:
    """The rows and columns that a batch may have, as powers of two. Each row adds `stacked` bytes of data."""
    if load.alone or load.calls_host or wishes.shard:
        return [(1, 1)]
    devices, on_cpu = wishes.devices, hardware.platform_of(wishes.devices) == "cpu"

    def fits(rows: int, columns: int) -> bool:
        runs = rows * columns
        lanes = _lanes(load, devices, len(devices), wishes, runs)
        needs = load.needs(lanes, 1, on_cpu, runs)
        if sum(needs.values()) + rows * stacked + runs * _LOG_BYTES > _BATCH_SHARE * _room(devices):
            return False
        return not on_cpu or (
            _gains_on_cpu(load, rows, columns) and needs["client state"] <= _CPU_BATCH_STATE_BYTES
        )

    most = _CPU_MAX_RUNS if on_cpu else _ACCELERATOR_MAX_RUNS
    sides = [2**n for n in range(most.bit_length())]
    shapes = [(rows, columns) for rows in sides for columns in sides if 1 < rows * columns <= most]
    return [(1, 1), *(shape for shape in shapes if fits(*shape))]


def _gains_on_cpu(load: Load, rows: int, columns: int) -> bool:
    """Whether a batch is faster on a CPU than its runs one by one."""
    # Rows share no work, so they only spread the cost of starting each operation, as lanes do.
    if rows * columns * (load.places if rows > 1 else 1) * load.lane > 4 * _batch_room(load):
        return False
    if not load.layers or load.model <= _CPU_TINY_MODEL_BYTES:
        return True
    # Matrix products gain only where enough columns share an operand, which is the first layer's examples.
    if load.layers == 1:
        return rows == 1 and columns >= _CPU_LEAST_COLUMNS
    return rows == 1 and columns >= 2 * _CPU_LEAST_COLUMNS and load.model <= _CPU_DEEP_MODEL_BYTES


def _batch_room(load: Load) -> int:
    # With no matrix product, a step's arrays are fused away.
    return _CPU_BATCH_BYTES * (1 if load.layers else 16)


def useful_devices(load: Load) -> int:
    """How many devices a single run can keep busy."""
    return max(1, min(load.places, load.places * load.step // _STEP_BYTES_A_DEVICE))


def _room(devices: Sequence[Any]) -> int:
    local = [device for device in devices if device.process_index == jax.process_index()]
    return memory.device_bytes(local[0], len(local))


def _lanes(load: Load, devices: Sequence[Any], width: int, wishes: Wishes, runs: int) -> int:
    jobs = -(-load.places // (len(devices) // width))
    if wishes.lanes:
        return min(wishes.lanes, jobs)
    if hardware.platform_of(devices) != "cpu":
        widest = min(
            int(_ACCELERATOR_LANE_SHARE * _room(devices)) // (runs * load.lane), _ACCELERATOR_MAX_LANES
        )
    else:
        # Lanes spread the cost of starting each operation, which a single kernel does not pay.
        room = _CPU_LANE_BYTES if runs == 1 else _batch_room(load)
        widest = 1 if load.one_kernel else min(room // (runs * load.lane), _CPU_MAX_LANES)
        widest //= _CPU_UNEVEN_DIVISOR if load.uneven else 1
    turns = -(-jobs // max(1, widest))
    return -(-jobs // turns)
