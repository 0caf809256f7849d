"""Times `fs.run` beside one plain `vmap` over the cohort: the first result, and then a round."""

import pathlib
from collections.abc import Iterator, Mapping

from absl import app, flags

from benchmarks import fresh
from benchmarks.fresh import Entry, ratio, row, spread
from benchmarks.workloads import WORKLOADS

ROUNDS = {"W1": 200, "W2": 30, "W3": 20}
HEADING = fresh.heading(
    "workload",
    "contender",
    "first result, s",
    "over the plain vmap's",
    "ms a round",
    "times as fast as the plain vmap",
    "final loss",
)


def compare(
    name: str, rounds: int, entry: Entry, packages: Mapping[str, pathlib.Path | None], repeats: int
) -> Iterator[str]:
    """A workload's rows. Our time is a whole `fs.run`, its set-up and two evaluations included."""
    entries = {label: entry._replace(checkout=checkout) for label, checkout in packages.items()}
    entries["plain vmap"] = Entry("trials.rounds_by_hand", (WORKLOADS[name],), entry.python)
    found = fresh.in_turns(entries, repeats, lambda one: fresh.twice(one, rounds))
    plain = found["plain vmap"]
    for label, calls in found.items():
        yield row(
            f"{name}, {rounds} rounds",
            f"{label}, {calls[0].platform.library}",
            spread(call.first for call in calls),
            ratio((call.first for call in calls), (call.first for call in plain)),
            spread(1000 * call.second / rounds for call in calls),
            ratio((call.second for call in plain), (call.second for call in calls)),
            f"{calls[0].score:.3f}",
        )


def main(_: list[str]) -> None:
    options = flags.FLAGS
    print(HEADING)
    for name in options.workload:
        for python in options.python:
            entry = Entry("trials.rounds", (WORKLOADS[name], options.eval_examples), python)
            rounds, packages = options.rounds or ROUNDS[name], fresh.checkouts(options.baseline)
            print("\n".join(compare(name, rounds, entry, packages, options.repeats)), flush=True)


if __name__ == "__main__":
    fresh.define_flags()
    flags.DEFINE_multi_enum("workload", list(ROUNDS), list(ROUNDS), "Which workloads to time.")
    flags.DEFINE_integer(
        "rounds", None, "Rounds in each timing; by default a few seconds' worth.", lower_bound=1
    )
    flags.DEFINE_integer(
        "eval_examples", None, "The examples that `fs.run` evaluates on; by default all.", lower_bound=1
    )
    app.run(main)
