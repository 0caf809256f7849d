"""Checks JAX's default device against the CPU, then times sweeps and rounds on it within a budget of time.

Each contender has a fresh process, which is killed if it overruns its share. Its row then says so.
"""

import concurrent.futures
import dataclasses
import importlib.util
import json
import math
import pathlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from absl import app, flags, logging

from benchmarks import agreement, fresh, machine, workloads
from benchmarks.contenders.base import Platform
from benchmarks.fresh import Entry
from benchmarks.remote import ContenderError, Remote
from benchmarks.roster import ROSTER

REPEATS = 3
# A timing should be long enough to hide a call's fixed cost.
TARGET_SECONDS = 2.0
# How many times its share of the time that is left a process may take.
OVERRUN = 3
# Those of a first call. A PyTorch loop has nothing to compile, and starts with one.
ROUNDS = {"W1": 50, "W2": 10, "W3": 20, "W4": 5}
# JAX's processes and PyTorch's take memory alike, as they need it.
_ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class Job(NamedTuple):
    """`rounds` are those of the first call, or None for a sweep, whose size is fixed."""

    workload: str
    contender: str
    entry: Entry
    rounds: int | None = None
    share: float = 1.0


@dataclasses.dataclass
class Row:
    """`seconds` are the compiled calls', which had `rounds` each. `loss` is the first call's."""

    workload: str
    contender: str
    status: str = "done"
    platform: dict[str, str] | None = None
    first_seconds: float | None = None
    first_rounds: int | None = None
    loss: float | None = None
    rounds: int | None = None
    seconds: list[float] = dataclasses.field(default_factory=list)

    @property
    def compiled(self) -> list[float]:
        """The seconds of a sweep, or the milliseconds of a round."""
        return [1000 * each / self.rounds if self.rounds else each for each in self.seconds]


def jobs(kind: str, with_torch: bool, quick: bool) -> Iterator[Job]:
    """The longest come last, where they get all the time that the others left."""

    def job(name: str, contender: str, function: str, work: Any, *more: Any) -> Job:
        return Job(name, contender, Entry(f"trials.{function}", (work,), variables=_ON_DEMAND), *more)

    def sweep(name: str, function: str, grid: Any, share: float) -> Iterator[Job]:
        yield job(name, "by hand", f"{function}_by_hand", grid, None)
        yield job(name, "fedjax_sim", function, grid, None, share)

    s1, s2 = (workloads.QUICK_S1, workloads.QUICK_S2) if quick else (workloads.S1, workloads.S2)
    yield from sweep("S1", "theory", s1, 2)
    yield from sweep("S2", "tuning", s2, 1)
    for name, rounds in ROUNDS.items():
        work = workloads.WORKLOADS[name]
        if quick:
            work, rounds = dataclasses.replace(work, num_clients=10, size=work.size and 50, cohort=2), 2
        yield job(name, "fedjax_sim", "rounds", work, rounds, 2 if work.model == "cnn" else 1)
        if work.model != "cnn":
            yield job(name, "plain vmap", "rounds_by_hand", work, rounds)
        if with_torch:
            threads = ROSTER["pytorch"].setups(work, machine.cores())[0].variables
            yield Job(
                name,
                "PyTorch loop",
                Entry("contenders.torch_loop.rounds", (work, kind), variables=threads),
                1,
            )
    cohort = 100 if quick else 100_000
    yield job(f"a cohort of {cohort:,}", "fedjax_sim", "crowd", cohort, 2)
    yield from sweep("S1, 16 times the seeds", "theory", dataclasses.replace(s1, seeds=16 * s1.seeds), 3)


def check(limit: float) -> tuple[Platform, dict[str, float]]:
    """The default device, and how far its results are from those of a CPU that takes a client at a time."""

    def results(is_reference: bool) -> tuple[Platform, agreement.Arrays]:
        entry = Entry("agreement.results", (1 if is_reference else None,), variables=_ON_DEMAND)
        with fresh.started(entry, is_reference, limit) as (remote, platform):
            return platform, remote.call("attempt")[1]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        (platform, found), (_, reference) = pool.map(results, (False, True))
    return platform, agreement.differences(found, reference)


def measure(job: Job, allowance: float, limit: float, quick: bool) -> Row:
    """It aims to end within `allowance` seconds, and is ended after `limit`. What it had by then is kept."""
    row = Row(job.workload, job.contender, first_rounds=job.rounds, rounds=job.rounds)
    deadline = time.monotonic() + allowance
    try:
        with fresh.started(job.entry, False, limit) as (remote, platform):
            row.platform = platform._asdict()
            row.first_seconds, loss = _attempt(remote, job.rounds)
            if not math.isfinite(loss):
                return Row(job.workload, job.contender, "failed", row.platform)
            row.loss, row.seconds = loss, [_attempt(remote, job.rounds)[0]]
            if not quick:
                _refine(row, remote, deadline)
    except TimeoutError:
        row.status = "out of time"
    except ContenderError:
        row.status = "failed"
    return row


def _attempt(remote: Remote, rounds: int | None) -> tuple[float, float]:
    return remote.call("attempt") if rounds is None else remote.call("attempt", rounds)


def _refine(row: Row, remote: Remote, deadline: float) -> None:
    """Lengthens a short timing, and repeats it, while there is time."""
    assert row.first_seconds is not None
    while row.rounds and row.seconds[0] < TARGET_SECONDS / 2:
        if time.monotonic() + row.first_seconds + 2 * TARGET_SECONDS > deadline:
            break
        rounds = int(row.rounds * TARGET_SECONDS / row.seconds[0])
        _attempt(remote, rounds)  # Another length may compile again.
        row.rounds, row.seconds = rounds, [_attempt(remote, rounds)[0]]
    while len(row.seconds) < REPEATS and time.monotonic() + max(row.seconds) < deadline:
        row.seconds.append(_attempt(remote, row.rounds)[0])


def measure_all(waiting: Sequence[Job], deadline: float, quick: bool) -> Iterator[Row]:
    for place, job in enumerate(waiting):
        left = deadline - time.monotonic()
        logging.info("%s, %s; %.0f s are left", job.workload, job.contender, left)
        allowance = left * job.share / sum(later.share for later in waiting[place:])
        if left > 0:
            yield measure(job, allowance, min(left, OVERRUN * allowance), quick)
        else:
            yield Row(job.workload, job.contender, "out of time")


def table(rows: Sequence[Row]) -> Iterator[str]:
    yield fresh.heading(
        "workload",
        "contender",
        "device",
        "first call, s",
        "compiled",
        "over fedjax_sim's",
        "first call's loss",
    )
    ours = {row.workload: row.compiled for row in rows if row.contender == "fedjax_sim"}
    for row in rows:
        first = fresh.figure(row.first_seconds) if row.first_seconds else ""
        compiled = (
            [f"{fresh.spread(row.compiled)} {'ms a round' if row.rounds else 's'}"] if row.seconds else []
        )
        yield fresh.row(
            row.workload,
            row.contender + (f", {row.platform['library']}" if row.platform else ""),
            row.platform["device"] if row.platform else "",
            first + (f", for {row.first_rounds} round(s)" if first and row.first_rounds else ""),
            "; ".join(compiled + [row.status] * (row.status != "done")),
            fresh.ratio(row.compiled, ours[row.workload]) if row.seconds and ours[row.workload] else "",
            "" if row.loss is None else f"{row.loss:.3g}",
        )


def _why_no_torch(kind: str) -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed."
    if kind == "cpu":
        return None
    import torch

    # Counting devices, unlike using one, takes none of its memory.
    return None if kind == "gpu" and torch.cuda.device_count() else "This PyTorch cannot use the device."


def main(_: list[str]) -> None:
    options, began = flags.FLAGS, time.monotonic()
    out = pathlib.Path(options.out)
    out.mkdir(parents=True, exist_ok=True)
    try:
        platform, errors = check(options.budget / 2)
    except (ValueError, TimeoutError, ContenderError) as error:
        raise SystemExit(f"The check against the CPU failed, so nothing was timed. {error}") from None
    no_torch = _why_no_torch(platform.kind)
    notes = [
        f"Measured on {platform.device} with {platform.library}.",
        f"Results were within {max(errors.values()):.1g} of a CPU's that takes one client at a time.",
        *["No accelerator was used."] * (platform.kind == "cpu"),
        *["These are the quick forms, and not the workloads of their names."] * options.quick,
        *filter(None, [no_torch]),
    ]
    report = {"platform": platform._asdict(), "host": machine.describe(), "quick": options.quick}
    report |= {"notes": notes, "differences": errors}
    waiting, rows = list(jobs(platform.kind, not no_torch, options.quick)), []
    for row in measure_all(waiting, began + options.budget, options.quick):
        rows.append(row)
        report |= {"seconds": time.monotonic() - began, "rows": list(map(dataclasses.asdict, rows))}
        (out / "accelerator.json").write_text(json.dumps(report, indent=2) + "\n")
    text = "\n".join([" ".join(notes), "", *table(rows)])
    (out / "accelerator.md").write_text(text + "\n", "utf-8")
    print(text)
    if any(row.status == "failed" for row in rows):
        raise SystemExit("A contender failed; its error is above.")


if __name__ == "__main__":
    flags.DEFINE_bool("quick", False, "Tiny forms for a CPU, which only show that it runs.")
    flags.DEFINE_float("budget", 450, "The seconds within which it all ends.", lower_bound=1)
    flags.DEFINE_string("out", "runs/accelerator", "The folder for accelerator.json and accelerator.md.")
    app.run(main)
