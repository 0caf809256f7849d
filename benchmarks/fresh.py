"""Times trials in fresh processes, with no compilation cache, and takes turns between them."""

import contextlib
import math
import pathlib
import statistics
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from absl import flags

from benchmarks.contenders.base import Platform
from benchmarks.remote import ContenderError, Entrant, Remote
from benchmarks.roster import ROSTER, Setup

Key = TypeVar("Key")
Found = TypeVar("Found")


class Entry(NamedTuple):
    """A function in `benchmarks` that gives a `Trial`. `checkout` is a folder with another fedjax_sim."""

    function: str
    arguments: tuple[Any, ...]
    python: str = sys.executable
    checkout: pathlib.Path | None = None
    variables: Mapping[str, str] = {}


class Calls(NamedTuple):
    """The seconds of a process's first call and of its second, and the second's score."""

    first: float
    second: float
    score: float
    platform: Platform


@contextlib.contextmanager
def started(
    entry: Entry, cpu_only: bool = True, limit: float = math.inf
) -> Iterator[tuple[Remote, Platform]]:
    """The trial's process. After `limit` seconds it is killed, and a call to it raises `TimeoutError`."""
    setup = Setup(entry.python, entry.variables)
    entrant = Entrant(entry.function, ROSTER["fedjax_sim"], setup, pathlib.Path(entry.python).absolute())
    expired = threading.Event()
    with Remote(entrant, cpu_only) as remote:

        def expire() -> None:
            expired.set()
            remote.kill()

        timer = threading.Timer(min(limit, threading.TIMEOUT_MAX), expire)
        timer.start()
        try:
            yield remote, remote.call("prepare", entry.checkout, entry.function, entry.arguments)
        except ContenderError:
            if expired.is_set():
                raise TimeoutError(f"{entry.function} took over {limit:.0f} s.") from None
            raise
        finally:
            timer.cancel()


def twice(entry: Entry, *arguments: Any) -> Calls:
    with started(entry) as (remote, platform):
        (first, _), (second, score) = (remote.call("attempt", *arguments) for _ in range(2))
    return Calls(first, second, score, platform)


def in_turns(
    entries: Mapping[Key, Entry], repeats: int, measure: Callable[[Entry], Found]
) -> dict[Key, list[Found]]:
    """Each repeat starts one entry later, so that none always has the same place."""
    keys = list(entries)
    found: dict[Key, list[Found]] = {key: [] for key in keys}
    for repeat in range(repeats):
        for turn in range(len(keys)):
            key = keys[(repeat + turn) % len(keys)]
            found[key].append(measure(entries[key]))
    return found


def spread(values: Iterable[float]) -> str:
    """The median, with the range if there are several."""
    low, *others = ordered = sorted(values)
    return figure(statistics.median(ordered)) + (
        f" ({figure(low)} to {figure(others[-1])})" if others else ""
    )


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(above: Iterable[float], below: Iterable[float]) -> str:
    return f"{statistics.median(above) / statistics.median(below):.3g}×"


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(*names: str) -> str:
    return f"{row(*names)}\n{row(*['---'] * len(names))}"


def define_flags() -> None:
    """The flags of every program that takes turns."""
    flags.DEFINE_multi_string("python", [sys.executable], "The interpreters to time on, one after another.")
    flags.DEFINE_integer("repeats", 3, "How many processes to time for each figure.", lower_bound=1)
    flags.DEFINE_string("baseline", None, "Another checkout, whose fedjax_sim is timed beside this one.")
    flags.register_validator(
        "baseline",
        lambda folder: folder is None or pathlib.Path(folder, "fedjax_sim", "__init__.py").is_file(),
        "It must be a folder that holds the package fedjax_sim.",
    )


def checkouts(baseline: str | None) -> dict[str, pathlib.Path | None]:
    """The packages to time, by their names in a table."""
    return {"fedjax_sim": None} | ({"baseline": pathlib.Path(baseline).resolve()} if baseline else {})
