"""Takes a wave through its rounds, waking between blocks for the bar, callbacks, checkpoints and Ctrl-C."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.engine import hosts
from fedjax_sim.engine.layout import Layout
from fedjax_sim.engine.placement import Placer
from fedjax_sim.results.ending import as_plain
from fedjax_sim.results.result import Result
from fedjax_sim.results.saved import stacks
from fedjax_sim.runner import carries, layouts, program
from fedjax_sim.runner.callbacks import Listener
from fedjax_sim.runner.history import History
from fedjax_sim.runner.keeper import Keeper, Snapshot
from fedjax_sim.runner.pace import Pace
from fedjax_sim.runner.program import Carry
from fedjax_sim.runner.waves import Wave
from fedjax_sim.stages.plan import Plan

BLOCK_SECONDS = 0.5
_MAX_GROWTH = 32


class Start(NamedTuple):
    """Where a resumed wave stands. `was_stopped` says which runs a callback left there."""

    history: History
    carries: list[Carry]
    was_stopped: np.ndarray


@dataclasses.dataclass(frozen=True)
class Watch:
    """All that the host does between blocks. Only the first process has a keeper and a listener.

    Attributes:
        pace: when to write checkpoints, or None if there is no folder.
        listens: whether any process has a listener.
    """

    interrupt: threading.Event
    on_rounds: Callable[[int], object]
    pace: Pace | None
    keeper: Keeper | None
    listener: Listener | None
    listens: bool


class Driver:
    """Runs waves in turn. Each keeps the last one's data on the devices, and starts at its pace."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self._place = watch, Placer()
        # For each program, how many rounds fill a block, times their work.
        self._work_a_block: dict[Any, float] = {}

    def run(self, wave: Wave, start: Start | None) -> dict[int, Result]:
        """The results of a wave's runs, by number. Where the blocks begin and end changes no bit of them."""
        watch, layout = self._watch, wave.layout
        plans = self._place(layout, [piece for plan in wave.plans() for piece in _pieces(plan, layout)])
        running = _Running(wave, plans, start, watch)
        if start is not None:
            running.tell(start.was_stopped)
        rounds = max(1, int(self._work_a_block.get(wave.program, 0) / wave.work))
        while not running.history.ended:
            began, before = time.perf_counter(), running.history.round
            at_a_multiple = running.advance(rounds)
            speed = max(running.history.round - before, 1) / max(time.perf_counter() - began, 1e-6)
            wishes, stops, due = hosts.gather(
                int(np.clip(min(speed * BLOCK_SECONDS, rounds * _MAX_GROWTH), 1, program.block_rows(layout))),
                watch.interrupt.is_set(),
                watch.pace is not None and watch.pace.is_due(at_a_multiple, running.nbytes),
            ).T
            rounds = int(wishes.min())
            if stops.any():
                watch.interrupt.set()
                running.history.cut_short()
            elif due[0] and not running.history.ended:
                running.checkpoint()
        self._work_a_block[wave.program] = rounds * wave.work
        return running.end()


class _Running:
    """A wave on its devices."""

    def __init__(self, wave: Wave, plans: Plan, start: Start | None, watch: Watch) -> None:
        self.wave, self.plans, self.watch, layout = wave, plans, watch, wave.layout
        if start is None:
            self.history, self.carries = (
                History(wave.members),
                program.starter(layout, wave.program.mapped)(plans),
            )
        else:
            self.history, self.carries = start.history, carries.placed(start.carries, wave)
        self.nbytes = trees.nbytes(self.carries) * layout.shards // layout.team.size
        # A run that a callback stops goes on in its batch, so the state that it had is kept here.
        self.stopped: list[tuple[np.ndarray, Carry]] = []

    def advance(self, rounds: int) -> bool:
        """One block. Says whether it brought the runs to a multiple of `checkpoint_every`."""
        wave, watch, history = self.wave, self.watch, self.history
        every, done, evaluations = (
            watch.pace.every if watch.pace else None,
            history.rounds_done,
            history.evaluations,
        )
        block = history.next_block(rounds, program.block_rows(wave.layout), every, watch.listens)
        self.carries, logs = program.advancer(wave.layout, wave.program.mapped)(
            self.plans, self.carries, block
        )
        history.record(carries.fetched_log(logs, block, wave))
        trained = int((history.rounds_done - done).sum())
        watch.on_rounds(trained)
        self.tell(history.evaluations > evaluations)
        return bool(every and trained and history.round % every == 0)

    def tell(self, has_news: np.ndarray) -> None:
        """Hands these runs' last evaluations to the callback, and stops those that it asks to."""
        if not self.watch.listens:
            return
        listener, history = self.watch.listener, self.history
        answers = [
            listener is not None and news and listener.stops(member.number, history.last_row(run))
            for run, (member, news) in enumerate(zip(self.wave.members, has_news.tolist(), strict=True))
        ]
        if listener is not None and listener.error is not None:
            self.watch.interrupt.set()
        if len(runs := np.flatnonzero(hosts.gather(*answers)[0])):
            history.stopped[runs] = True
            self.stopped.append((runs, carries.rows_of(carries.fetched(self.carries, self.wave), runs)))

    def _snapshots(self) -> dict[int, Snapshot]:
        wave, history, keeps = self.wave, self.history, self.watch.keeper is not None
        stack = carries.with_rows(carries.fetched(self.carries, wave), self.stopped)
        state = stack.state._replace(round=cast(Any, history.rounds_done.astype(np.int32)))
        arrays = as_plain(wave.members[0].experiment.algorithm, state.server, state.clients)
        arrays["average_params"] = trees.plain(state.average)
        named = carries.by_name(stack._replace(state=state)) if keeps else {}
        saved = history.saved() if keeps else [{}] * len(wave.members)
        rows, complete = stacks.rows_of([arrays, named], len(wave.members)), history.complete().tolist()
        environment, snapshots = layouts.environment(wave.layout, wave.program.plan), {}
        for run, (member, outcome) in enumerate(zip(wave.members, history.outcomes(), strict=True)):
            own = {"experiment": member.experiment, "details": member.about.details, **rows[run][0]}
            result = Result(environment=environment, **own, **outcome)
            snapshots[member.number] = Snapshot(result, rows[run][1], saved[run], complete[run])
        return snapshots

    def checkpoint(self) -> None:
        assert self.watch.pace is not None
        with self.watch.pace.timing():
            going = self._snapshots()
            if self.watch.keeper is not None:
                self.watch.keeper.write(going)

    def end(self) -> dict[int, Result]:
        watch, ended = self.watch, self._snapshots()
        watch.on_rounds(int((self.history.rounds - self.history.rounds_done).sum()))
        if watch.keeper is not None and watch.pace is not None:
            watch.keeper.add(ended)
            if watch.pace.is_due(True, self.nbytes):
                with watch.pace.timing():
                    watch.keeper.write({})
        return {number: snapshot.result for number, snapshot in ended.items()}


def _pieces(plan: Plan, layout: Layout) -> list[Plan]:
    """What each device of a team gets."""
    if not layout.sharded:
        return [plan] * layout.team.size
    return [plan.replace(problem=piece) for piece in plan.problem.shards(layout.shards)]
