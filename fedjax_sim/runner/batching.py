"""Gives each run of a call its plan, and sorts the runs into batches, each of which a device vmaps.

A batch is a table of runs that share a program, their large arrays, their local work and their rounds. The
runs of a row also share their seed and all else that decides who works when, so that its draws are made once.
A group has a batch for each team of devices, and these run side by side.
"""

import collections
import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from fedjax_sim.algorithms.personal import Personal
from fedjax_sim.core import memory
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.part import values
from fedjax_sim.engine import layout as layouts
from fedjax_sim.engine.layout import DeviceOptions, Layout, MemoryEstimate
from fedjax_sim.experiment import Experiment, smoothness_of
from fedjax_sim.fitted import held_out
from fedjax_sim.fleets import Trace
from fedjax_sim.planning import schedule
from fedjax_sim.planning.accounting import Accounting
from fedjax_sim.planning.assembly import assemble
from fedjax_sim.privacy.base import Calibration
from fedjax_sim.round.state import Plan
from fedjax_sim.runner.program import Mapped, first_carry
from fedjax_sim.tasks import Task
from fedjax_sim.tasks.supervised.base import Supervised

T = TypeVar("T")

# A larger array is told from others by a sample of this many of its entries, before it is compared whole.
_SAMPLE = 512
# The largest array that a batch holds a copy of for each run, and for each row.
_COLUMN_BYTES, _ROW_BYTES = 2**14, 2**20
# What starting a round's operations costs on a CPU, and what a row's draws do, as so many runs' work.
_CPU_OVERHEAD, _DRAWS = 16, 8
# A saved layout is given up if the runs that are left would need this many times the batches that they fill.
_MOST_SCATTER = 8


@dataclasses.dataclass(frozen=True, eq=False)
class SharedPlan:
    """The plan of one of several runs that differ only in their seed and their task's and algorithm's floats.

    One that `is_derived` has arrays that were worked out from those floats, and so serves only runs with
    the same floats. One whose accounting `is_for_seed` serves only runs with the same seed.
    """

    plan: Plan
    accounting: Accounting
    array_ids: tuple[int, ...]
    is_derived: bool


class TaskInfo(NamedTuple):
    """What a result says of its task: its `notes`, what it `fitted` to the data, and `Result`'s `details`."""

    notes: tuple[str, ...]
    fitted: list[str]
    details: dict[str, Any]


class PlannedRun(NamedTuple):
    """A run and its `number` in the call. Its plan is the `shared` one, with the arrays of these ids."""

    number: int
    experiment: Experiment
    shared: SharedPlan
    array_ids: tuple[int, ...]
    task_info: TaskInfo


class _Flat(NamedTuple):
    """The ids of a tree's arrays, and a number that trees share if they differ only in floats."""

    array_ids: tuple[int, ...]
    form: int


class Planner:
    """Plans many runs at little cost for each. An array's id is its place in `arrays`, which has no repeats.

    No check of the parts' fit reads a seed, or a float of the task or the algorithm, so runs that differ only
    in those are assembled once. The exception is a privacy account that counts the turns of a seed.
    """

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self._candidates: dict[Hashable, list[int]] = {}
        self._forms: dict[Hashable, int] = {}
        self._problems: dict[Task, tuple[Any, _Flat]] = {}
        self._algorithms: dict[Any, _Flat] = {}
        self._shared: dict[Hashable, SharedPlan] = {}
        self._task_info: dict[Hashable, TaskInfo] = {}
        self._smoothness = functools.cache(smoothness_of)

    def plan(self, number: int, experiment: Experiment, noise: Calibration | None) -> PlannedRun:
        """Raises `InputError` if the experiment's parts do not fit."""
        plain = experiment._with_plain_steps(self._smoothness)
        others = values(plain)
        task, algorithm, seed = others.pop("task"), others.pop("algorithm"), others.pop("seed")
        others["metrics"] = tuple(others["metrics"].items())
        problem, of_task = self._problems.get(task) or self._built(task)
        if (of_algorithm := self._algorithms.get(algorithm)) is None:
            of_algorithm = self._algorithms[algorithm] = self._flat(algorithm)
        # A trace is matched to the ids of a task's clients, which its problem does not hold.
        rest = (*others.values(), noise, task if isinstance(plain.fleet.availability, Trace) else None)
        by_form: tuple[Any, ...] = of_task.form, of_algorithm.form, rest
        by_value: tuple[Any, ...] = of_task, of_algorithm, rest
        shared = self._shared.get(by_form)
        if shared is not None and shared.accounting.is_for_seed and shared.plan.seed != seed:
            by_form, by_value = (*by_form, seed), (*by_value, seed)
            shared = self._shared.get(by_form)
        if shared is not None and shared.is_derived:
            shared = self._shared.get(by_value)
        if shared is None:
            shared = self._shared[by_form] = self._shared[by_value] = self._assembled(plain, problem, noise)
        own = of_task.array_ids + of_algorithm.array_ids
        if shared.is_derived:
            own = shared.array_ids[: len(jax.tree.leaves((shared.plan.problem, algorithm)))]
        # A plan's first fields are its problem, its algorithm and its seed.
        ids = (*own, self._id(np.uint32(seed)), *shared.array_ids[len(own) + 1 :])
        return PlannedRun(number, experiment, shared, ids, self._info(experiment, problem))

    def _assembled(self, experiment: Experiment, problem: Any, noise: Calibration | None) -> SharedPlan:
        plan, accounting = assemble(experiment, problem, noise)
        ids = tuple(map(self._id, jax.tree.leaves(plan)))
        is_derived = plan.problem is not problem or bool(jax.tree.leaves(plan.models))
        plan = jax.tree.unflatten(jax.tree.structure(plan), [memory.for_device(self.arrays[n]) for n in ids])
        return SharedPlan(plan, accounting, ids, is_derived)

    def _built(self, task: Task) -> tuple[Any, _Flat]:
        problem = task.problem()
        flat = self._flat(problem, tuple(map(self._id, jax.tree.leaves(problem.population))))
        # Rebuilt from `arrays`, so that a task's own copy of the examples can be freed.
        problem = jax.tree.unflatten(jax.tree.structure(problem), [self.arrays[n] for n in flat.array_ids])
        return self._problems.setdefault(task, (problem, flat))

    def _info(self, experiment: Experiment, problem: Any) -> TaskInfo:
        task, unit = experiment.task, experiment.privacy and experiment.privacy.unit
        key = task, isinstance(experiment.algorithm, Personal), unit
        if key not in self._task_info:
            details: dict[str, Any] = {}
            if isinstance(task, Supervised):
                details = {"schema": task.schema()._asdict(), "personal": np.asarray(key[1])}
                details["class_sizes"] = held_out.class_sizes(problem, key[1])
            notes = task.notes() + (task.example_notes() if unit == "example" else ())
            self._task_info[key] = TaskInfo(notes, task.fitted() if unit else [], details)
        return self._task_info[key]

    def _flat(self, tree: Any, more: Hashable = None) -> _Flat:
        leaves, structure = jax.tree.flatten(tree)
        ids = tuple(map(self._id, leaves))
        form = tuple(
            () if isinstance(leaf, float) else leaf.shape if _holds_floats(leaf) else own
            for leaf, own in zip(leaves, ids, strict=True)
        )
        return _Flat(ids, self._forms.setdefault((structure, form, more), len(self._forms)))

    def _id(self, leaf: Any) -> int:
        """An array's place in `arrays`, to which it is added unless an equal one is there."""
        key: Any
        is_large = False
        if isinstance(leaf, float | int | np.generic):
            key = type(leaf), leaf
        else:
            leaf = np.asarray(leaf)
            is_large = leaf.size > _SAMPLE
            key = leaf.dtype, leaf.shape, (leaf.flat[:: leaf.size // _SAMPLE] if is_large else leaf).tobytes()
        candidates = self._candidates.setdefault(key, [])
        for place in candidates:
            if not is_large or self.arrays[place] is leaf or np.array_equal(self.arrays[place], leaf):
                return place
        candidates.append(len(self.arrays))
        self.arrays.append(leaf)
        return candidates[-1]


def _holds_floats(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype.kind == "f"


class RunBatch:
    """Runs that one team of devices vmaps.

    Attributes:
        table: its runs row by row, with repeats where a row or the table had to be filled.
        runs, places: each run once, and an index of where they first stand in the table.
        work: about how many examples a client goes through in a round.
    """

    def __init__(self, table: list[PlannedRun], work: float) -> None:
        self.table, self.work = table, work
        first = sorted({run.number: place for place, run in reversed(list(enumerate(table)))}.values())
        self.runs = [table[place] for place in first]
        self.places = first if len(first) < len(table) else slice(None)


class BatchGroup(NamedTuple):
    """At most one batch for each of a layout's teams. `plan` is that of one run, and `arrays` are by id."""

    layout: Layout
    mapped: Mapped
    plan: Plan
    arrays: Sequence[Any]
    batches: list[RunBatch]

    @property
    def runs(self) -> list[PlannedRun]:
        return [run for batch in self.batches for run in batch.runs]

    def for_each_team(self, each: list[T]) -> list[T]:
        """A list with an item for each batch, filled up with the last for the teams that have none."""
        return _pieces(each, self.layout.width)[0]

    def plans(self) -> list[Plan]:
        """For each device, one plan whose mapped arrays have an axis of rows, one of columns, or both."""
        layout, structure = self.layout, jax.tree.structure(self.plan)

        def stacked(table: list[PlannedRun], leaf: int, by_row: bool, by_column: bool) -> Any:
            if not (by_row or by_column):
                return self.arrays[table[0].array_ids[leaf]]
            some = table[: None if by_row else layout.columns : 1 if by_column else layout.columns]
            stack = memory.for_device([self.arrays[run.array_ids[leaf]] for run in some])
            return (
                stack.reshape(layout.rows, layout.columns, *stack.shape[1:]) if by_row & by_column else stack
            )

        flags = list(enumerate(zip(*self.mapped, strict=True)))
        stacks = [[stacked(batch.table, n, *both) for n, both in flags] for batch in self.batches]
        plans = self.for_each_team([jax.tree.unflatten(structure, leaves) for leaves in stacks])
        if layout.sharded:
            return [plan.replace(problem=one) for plan in plans for one in plan.problem.shards(layout.shards)]
        return [plan for plan in plans for _ in range(layout.team.size)]


# Runs that may share a row, in lists that may share a batch, in lists that may share a group.
_Sorted = list[list[list[list[PlannedRun]]]]


def plan_batches(
    experiments: Sequence[Experiment],
    options: DeviceOptions,
    entries: Sequence[Mapping[str, Any]] = (),
    progress: Mapping[int, Hashable] | None = None,
) -> list[BatchGroup]:
    """The groups of batches to run, in order. Every run is checked here, before any is compiled.

    Args:
        experiments, options: the runs, and the user's choices about the layout.
        entries: what a checkpoint's ledger says of each run. Complete runs are left out, and the others keep
            their noise and, if they can, their layout.
        progress: for the runs that have begun, a value that is equal if they can go on together.
    """
    entries, begun, platform = entries or [{}] * len(experiments), progress or {}, options.platform
    if all(entry.get("complete") for entry in entries):
        return []
    # Complete runs are planned too, so that the others get the very program that they had.
    planner, planned = Planner(), []
    for number, (experiment, entry) in enumerate(zip(experiments, entries, strict=True)):
        noise = entry.get("calibration")
        planned.append(planner.plan(number, experiment, noise and Calibration(**noise)))

    groups: list[BatchGroup] = []
    kept = 0
    for plan, like in _by_program(planned, platform):
        estimate = schedule.estimate_memory(plan, like[0].shared.accounting)
        for runs in _grouped(like, lambda run: str(entries[run.number].get("layout"))):
            if left := [run for run in runs if not entries[run.number].get("complete")]:
                scopes, stacked_bytes = _scopes(plan, runs)
                nested = _sorted(left, scopes, begun, platform)
                layout = _layout(
                    estimate, nested, options, stacked_bytes, entries[left[0].number].get("layout")
                )
                mapped = Mapped(
                    tuple(layout.rows > 1 and scope in (_Scope.ROW, _Scope.RUN) for scope in scopes),
                    tuple(layout.columns > 1 and scope is _Scope.RUN for scope in scopes),
                )
                groups += [
                    BatchGroup(layout, mapped, plan, planner.arrays, b) for b in _batches(nested, layout)
                ]
                kept += len(left) * (estimate.server + estimate.num_clients * estimate.client_state)
        if not options.use_all and (len(like) > 1 or layouts.useful_devices(estimate) > 1):
            layouts.mention_idle_cores()
    if kept > memory.host_bytes():
        raise InputError(
            f"The final models and client state of {len(experiments):,} run(s) need {memory.size(kept)} on "
            f"the host, which has {memory.size(memory.host_bytes())}; use fewer clients, or split the sweep."
        )
    return groups


def _by_program(runs: list[PlannedRun], platform: str) -> Iterator[tuple[Plan, list[PlannedRun]]]:
    """The runs that can share a program, with one of their plans on its schedule."""

    def form(shared: SharedPlan) -> Hashable:
        leaves, structure = jax.tree.flatten(shared.plan)
        return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)

    plans: dict[SharedPlan, Plan] = {}
    for like in _grouped(dict.fromkeys(run.shared for run in runs), form):
        first: dict[Any, Plan] = {}
        cohort = min(shared.accounting.mean_cohort for shared in like)
        scheduled = schedule.scheduled([shared.plan for shared in like], cohort, platform)
        for shared, plan in zip(like, scheduled, strict=True):
            plans[shared] = first.setdefault(jax.tree.structure(plan), plan)
    for group in _grouped(runs, lambda run: id(plans[run.shared])):
        yield plans[group[0].shared], group


class _Scope(enum.Enum):
    """Which runs agree in one of a plan's arrays."""

    PROGRAM, BATCH, ROW, RUN = range(4)


def _scopes(plan: Plan, runs: list[PlannedRun]) -> tuple[list[_Scope], int]:
    """The scope of each of a plan's arrays, and the bytes of those that a batch holds several of."""
    # A row's runs share one clock, and one count of the clients' turns.
    sets_work = plan.has_own_steps or plan.routes is not None
    moves_clock = sets_work and first_carry.eval_shape(plan).state.schedule is not None

    def scope(path: Any, leaf: np.ndarray) -> _Scope:
        field, is_whole = path[0].name, leaf.dtype.kind != "f"
        # An algorithm's whole numbers are the lengths of loops.
        if leaf.nbytes > _ROW_BYTES or (is_whole and field in ("algorithm", "models")):
            return _Scope.BATCH
        decides_draws = field in ("seed", "protocol", "sampler", "devices") or (
            field == "problem" and (is_whole or path[1].name == "population")
        )
        return _Scope.ROW if decides_draws or moves_clock or leaf.nbytes > _COLUMN_BYTES else _Scope.RUN

    ids, leaves = np.array([run.array_ids for run in runs]), jax.tree.leaves_with_path(plan)
    varies = (ids != ids[0]).any(0)
    scopes = [scope(*leaf) if flag else _Scope.PROGRAM for leaf, flag in zip(leaves, varies, strict=True)]
    stacked = [leaves[n][1] for n, own in enumerate(scopes) if own in (_Scope.ROW, _Scope.RUN)]
    return scopes, sum(leaf.nbytes for leaf in stacked)


def _sorted(runs: list[PlannedRun], scopes: list[_Scope], begun: Mapping[int, Any], platform: str) -> _Sorted:
    of_batch, of_row = ([n for n, own in enumerate(scopes) if own is s] for s in (_Scope.BATCH, _Scope.ROW))

    def clock(run: PlannedRun) -> Hashable:
        return run.experiment.rounds, run.experiment.eval_every, begun.get(run.number)

    def in_group(run: PlannedRun) -> Hashable:
        # The host takes an accelerator's batches through their rounds in step.
        return run.number in begun if platform == "cpu" else clock(run)

    def in_batch(run: PlannedRun) -> Hashable:
        return clock(run), *map(run.array_ids.__getitem__, of_batch)

    def in_row(run: PlannedRun) -> Hashable:
        return tuple(map(run.array_ids.__getitem__, of_row))

    return [
        [_grouped(one, in_row) for one in _grouped(group, in_batch)] for group in _grouped(runs, in_group)
    ]


def _layout(
    estimate: MemoryEstimate, runs: _Sorted, options: DeviceOptions, stacked: int, saved: Any
) -> Layout:
    """The `saved` layout, or else the one whose batches take the least time in all, padding included."""
    sizes = [collections.Counter(tuple(sorted(map(len, rows))) for rows in group) for group in runs]

    def batches(rows: int, columns: int) -> list[int]:
        return [
            sum(
                count * -(-sum(-(-n // columns) for n in lengths) // rows) for lengths, count in group.items()
            )
            for group in sizes
        ]

    def cost(shape: tuple[int, int]) -> tuple[float, ...]:
        groups = sum(-(-count // len(options.devices)) for count in batches(*shape))
        work = groups * shape[0] * (_DRAWS + shape[1])
        # An accelerator is seldom kept busy, so there the fewest groups win.
        return (work + groups * _CPU_OVERHEAD,) if options.platform == "cpu" else (groups, work)

    is_single = all(lengths == (1,) for group in sizes for lengths in group)
    shape = (1, 1) if is_single else min(layouts.batch_shapes(estimate, options, stacked), key=cost)
    chosen = Layout.choose(estimate, max(batches(*shape)), options, *shape)
    if saved is None:
        return chosen
    again = _saved_layout(saved, chosen, estimate, options)
    # Runs that were stopped in many different rounds cannot go on together, and would each fill a batch.
    filled = sum(sum(lengths) * count for group in sizes for lengths, count in group.items()) / again.runs
    return (
        chosen if sum(batches(again.rows, again.columns)) > _MOST_SCATTER * (filled + again.width) else again
    )


def describe_layout(layout: Layout) -> dict[str, Any]:
    """A layout, as results and ledgers record it."""
    shape = {
        name: getattr(layout, name) for name in ("width", "lanes", "sharded", "rows", "columns", "rewrites")
    }
    return {"device": layout.devices[0].device_kind, "devices": layout.team.size, **shape}


def _saved_layout(saved: Any, chosen: Layout, estimate: MemoryEstimate, options: DeviceOptions) -> Layout:
    """The saved layout, if this machine has room for it and the user asks for no other; else `chosen`."""
    count = saved["width"] * saved["devices"]
    devices = tuple(options.devices[:count])
    if len(devices) < count or devices[0].device_kind != saved["device"]:
        return chosen
    shape = {name: saved[name] for name in ("width", "lanes", "sharded", "light")}
    shape |= {name: saved.get(name, 1) for name in ("rows", "columns")}  # Format 1 had no batches.
    layout = dataclasses.replace(chosen, devices=devices, **shape)
    lanes = min(options.lanes or 0, -(-estimate.max_cohort // layout.team.size))
    as_asked = (
        (not options.use_all or count in (len(options.devices), len(chosen.devices)))
        and (not options.lanes or layout.lanes == lanes)
        and options.shard in (None, layout.sharded or (options.shard and count == 1))
    )
    if not as_asked:
        return chosen
    local = [device for device in devices if device.process_index == jax.process_index()]
    fits = sum(layout.needs(estimate).values()) <= layouts.device_bytes(local[0], len(local))
    return layout if fits else chosen


def _batches(runs: _Sorted, layout: Layout) -> Iterator[list[RunBatch]]:
    """The batches of each group. A group waits for its longest batch, so like goes with like."""
    work = functools.cache(lambda shared: schedule.mean_examples(shared.plan))
    for together in runs:
        rows = [[piece for row in batch for piece in _pieces(row, layout.columns)] for batch in together]
        tables = [list(itertools.chain(*table)) for some in rows for table in _pieces(some, layout.rows)]
        batches = [RunBatch(table, work(table[0].shared)) for table in tables]
        batches.sort(key=lambda batch: (batch.table[0].experiment.rounds, batch.work, batch.table[0].number))
        yield from (batches[first : first + layout.width] for first in range(0, len(batches), layout.width))


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _pieces(items: list[T], length: int) -> list[list[T]]:
    """Lists of this length. The last is filled with repeats of its last item."""
    filled = items + items[-1:] * (-len(items) % length)
    return [filled[first : first + length] for first in range(0, len(filled), length)]
