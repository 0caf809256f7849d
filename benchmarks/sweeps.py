"""Times sweeps on the CPU: beside programs batched by hand, and as their number of cells grows."""

import dataclasses
import pathlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from absl import app, flags

from benchmarks import fresh, workloads
from benchmarks.fresh import Entry, heading, ratio, row, spread

CASES = ("SCAFFOLD with top-k", "asynchronous", "a user's algorithm")
STAGES = ("run", "save", "load", "plot")


@dataclasses.dataclass(frozen=True)
class Bench:
    """Each public method gives the lines of one table."""

    python: str
    packages: Mapping[str, pathlib.Path | None]
    repeats: int
    quick: bool

    def s1(self) -> Iterator[str]:
        return self._beside_hand("S1", "theory", workloads.QUICK_S1 if self.quick else workloads.S1)

    def s2(self) -> Iterator[str]:
        return self._beside_hand("S2", "tuning", workloads.QUICK_S2 if self.quick else workloads.S2)

    def batching(self) -> Iterator[str]:
        """A run's compiled cost in a large sweep, over that in a sweep of two."""
        many, rounds = (4, 10) if self.quick else (256, 1000)
        yield heading("case", "swept over", "contender", "ms a run, of 2", f"ms a run, of {many}", "ratio")
        for case in CASES:
            for axis in ("step sizes", "seeds"):
                entries = {
                    (label, cells): entry
                    for cells in (2, many)
                    for sizes in [(1, cells) if axis == "seeds" else (cells, 1)]
                    for label, entry in self._ours("small_sweep", case, rounds, *sizes).items()
                }
                found = fresh.in_turns(entries, self.repeats, fresh.twice)
                for label in self.packages:
                    few, all_ = ([1000 * call.second / n for call in found[label, n]] for n in (2, many))
                    name = f"{label}, {found[label, 2][0].platform.library}"
                    yield row(case, axis, name, spread(few), spread(all_), ratio(all_, few))

    def host(self) -> Iterator[str]:
        """Compiled cells of one small round, whose time is nearly all the host's."""
        lrs, seeds = (4, 2) if self.quick else (256, 8)
        entries = self._ours("small_sweep", "FedAvg", 1, lrs, seeds)
        found = fresh.in_turns(entries, self.repeats, fresh.twice)
        costs = {label: [1e6 * call.second / (lrs * seeds) for call in found[label]] for label in found}
        yield heading("contender", f"µs a cell, of {lrs * seeds:,}", "over fedjax_sim's")
        for label, own in costs.items():
            yield row(
                f"{label}, {found[label][0].platform.library}", spread(own), ratio(own, costs["fedjax_sim"])
            )

    def large(self) -> Iterator[str]:
        """Sweeps of short runs, from start to figure. Running includes compiling."""
        small, big = (1, 2) if self.quick else (20, 200)
        with tempfile.TemporaryDirectory() as folder:
            entries = {
                (label, seeds): entry
                for seeds in (small, big)
                for label, entry in self._ours("study", seeds, pathlib.Path(folder)).items()
            }
            found = fresh.in_turns(entries, self.repeats, _stages)
        yield heading("contender", "runs", *(f"{stage}, s" for stage in STAGES), "peak MB")
        for label in self.packages:
            name = f"{label}, {found[label, small][0][0]}"
            few, many = (list(zip(*(one[1] for one in found[label, n]), strict=True)) for n in (small, big))
            yield row(name, f"{100 * small:,}", *map(spread, few))
            yield row(name, f"{100 * big:,}", *map(spread, many))
            yield row(name, ratio([big], [small]), *map(ratio, many, few))

    def _ours(self, function: str, *arguments: Any) -> dict[str, Entry]:
        return {
            label: Entry(f"trials.{function}", arguments, self.python, checkout)
            for label, checkout in self.packages.items()
        }

    def _beside_hand(self, name: str, function: str, grid: object) -> Iterator[str]:
        entries = self._ours(function, grid)
        entries["by hand"] = Entry(f"trials.{function}_by_hand", (grid,), self.python)
        found = fresh.in_turns(entries, self.repeats, fresh.twice)
        times = {
            label: ([c.first for c in calls], [c.second for c in calls]) for label, calls in found.items()
        }
        yield heading(
            "sweep",
            "contender",
            "first call, s",
            "second call, s",
            "first, over by hand",
            "second, over by hand",
            "mean final loss",
        )
        for label, (call, *_) in found.items():
            ratios = map(ratio, times[label], times["by hand"])
            yield row(
                name,
                f"{label}, {call.platform.library}",
                *map(spread, times[label]),
                *ratios,
                f"{call.score:.3g}",
            )


def _stages(entry: Entry) -> tuple[str, list[float]]:
    """The library's version; and each stage's seconds, then the peak in MB."""
    with fresh.started(entry) as (remote, platform):
        seconds, scores = zip(*(remote.call("attempt", stage) for stage in STAGES), strict=True)
        if len(set(scores)) > 1:
            raise RuntimeError(f"The sweep's mean gap changed between its stages: {scores}.")
        return platform.library, [*seconds, remote.call("peak_bytes") / 1e6]


PARTS: dict[str, Callable[[Bench], Iterator[str]]] = {
    "S1": Bench.s1,
    "S2": Bench.s2,
    "batching": Bench.batching,
    "host": Bench.host,
    "large": Bench.large,
}


def main(_: list[str]) -> None:
    options = flags.FLAGS
    repeats = 1 if options.quick else options.repeats
    for part in options.part:
        for python in options.python:
            for line in PARTS[part](Bench(python, fresh.checkouts(options.baseline), repeats, options.quick)):
                print(line, flush=True)
            print()


if __name__ == "__main__":
    fresh.define_flags()
    flags.DEFINE_multi_enum("part", list(PARTS), list(PARTS), "Which tables to make.")
    flags.DEFINE_bool("quick", False, "A tiny form, which only shows that it runs.")
    app.run(main)
