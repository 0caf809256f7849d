"""Availability as it was recorded: the part that names a table, and the arrays that a run looks it up in."""

import math
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.arguments import Count
from fedjax_sim.core.frames import Frame
from fedjax_sim.core.part import argument
from fedjax_sim.core.streams import Stream
from fedjax_sim.fleets.availability import Availability, Seconds
from fedjax_sim.fleets.clock import Clock

# With no more ticks than this, float32 holds any wait exactly.
_MOST_TICKS = 2**23


class Trace(Availability):
    """A table with a row for each stretch in which a client is there, from its start until its end.

    Times are seconds, or dates. A client may have any number of rows, and they may overlap.

    Args:
        path: a CSV, TSV, xlsx or Parquet file, or a DataFrame.
        client: the column of ids: the data's own, or else numbers from 0.
        start: the column of the times at which clients come.
        end: the column of the times at which they go.
        origin: the time at which the run begins. By default 0 seconds, or the earliest date.
        length: the seconds from the origin to the trace's end. By default it ends with its last row.
        after: whether it then starts to "repeat", or all clients stay "away".
        date_order: how to read a date such as 01/02/2024, if the others do not show it.
        names: the columns' names, for a file with no header.
        header_row: the header's row, from 1. By default it is found, also below a title.
        sheet: the workbook's sheet. By default the one that has the columns named here.
        separator: the character between cells. By default a comma, semicolon, tab or bar, whichever fits.
        decimal: the decimal mark. By default the one that the numbers show.
        encoding: the encoding of a text file.
    """

    by_label: ClassVar[bool] = False  # type: ignore[misc]

    path: str | Frame
    client: str = "client"
    start: str = "start"
    end: str = "end"
    origin: float | str | None = None
    length: Seconds | None = None
    after: Literal["repeat", "away"] = "repeat"
    date_order: Literal["DMY", "MDY", "YMD"] | None = None
    names: tuple[str, ...] | None = None
    header_row: Count | None = None
    sheet: str | None = None
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"

    @classmethod
    def _conform(cls, name: str, value: Any) -> Any:
        is_date = name == "origin" and (hasattr(value, "isoformat") or isinstance(value, np.datetime64))
        return super()._conform(name, str(value) if is_date else value)

    @property
    def _read_by_host(self) -> tuple[str, ...]:
        return ("origin", "length")


class _Replay(Availability):
    """A trace as a run holds it. Its periods are `ticks` of `tick` seconds.

    Attributes:
        owners, edges: in the order of both, each client's ticks of coming and going, by turns.
        arrivals: the ticks at which anybody comes, in order.
    """

    owners: np.ndarray
    edges: np.ndarray
    arrivals: np.ndarray
    tick: float
    ticks: int = argument(traced=True)
    repeats: bool

    @property
    def period_seconds(self) -> Any:
        return self.tick

    def is_there(
        self, ids: jax.Array, period: jax.Array, labels: Any, own: Stream, coins: Stream
    ) -> jax.Array:
        """A binary search. Each client has an even number of edges, so an odd count ends in a stretch."""
        size = len(self.edges)

        def refine(bit: jax.Array, count: jax.Array) -> jax.Array:
            more = count + (1 << (size.bit_length() - 1 - bit)).astype(jnp.int32)
            owner, edge = trees.take((self.owners, self.edges), more - 1)
            return jnp.where(
                (more <= size) & ((owner < ids) | (owner == ids) & (edge <= period)), more, count
            )

        return jax.lax.fori_loop(0, size.bit_length(), refine, jnp.zeros(jnp.shape(ids), jnp.int32)) % 2 == 1

    def wait(self, clock: Clock) -> jax.Array:
        place = jnp.searchsorted(self.arrivals, clock.period, side="right")
        is_last = place == len(self.arrivals)
        arrival = jnp.where(is_last, self.ticks + self.arrivals[0], trees.take(self.arrivals, place))
        seconds = (arrival - clock.period).astype(float) * self.tick - clock.offset
        return seconds if self.repeats else jnp.where(is_last, 0, seconds)

    def later(self, clock: Clock, seconds: jax.Array) -> Clock:
        moved = clock.later(seconds, self.tick, self.ticks)
        if self.repeats:
            return moved
        is_over = (clock.period == self.ticks) | (moved.period < clock.period)
        is_over |= clock.offset + seconds >= self.ticks * self.tick
        return moved._replace(period=jnp.where(is_over, self.ticks, moved.period))


def replay(
    owners: np.ndarray, starts: np.ndarray, ends: np.ndarray, length: float, repeats: bool
) -> Availability | None:
    """These clients' stretches, in seconds, merged and cut to `length`. None if nothing is left of them."""
    tick = 2.0 ** math.ceil(math.log2(length / _MOST_TICKS))
    ticks = math.floor(length / tick)
    # Each client has a range of its own on one line.
    first, last = (
        owners.astype(np.int64) * (ticks + 1) + np.clip(times / tick, 0, ticks).astype(np.int64)
        for times in (starts, ends)
    )
    first, last = np.sort(first[first < last]), np.sort(last[first < last])
    if not len(first):
        return None
    is_gap = first[1:] > last[:-1]
    line = np.column_stack([first[np.append(True, is_gap)], last[np.append(is_gap, True)]]).ravel()
    owners, edges = (part.astype(np.int32) for part in np.divmod(line, ticks + 1))
    return _Replay(
        owners=owners, edges=edges, arrivals=np.unique(edges[::2]), tick=tick, ticks=ticks, repeats=repeats
    )
