"""Runs' state on the host: off a wave's devices and back, and by the names that a checkpoint has for it.

There it is the same whatever the layout, with a row for each client in order.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fedjax_sim.core.errors import InputError
from fedjax_sim.core.vector import Vector
from fedjax_sim.engine.placement import fetch, place
from fedjax_sim.runner.program import Block, Carry, Log, carry_axes, first_carry
from fedjax_sim.runner.waves import Wave
from fedjax_sim.stages.plan import Plan

_GAUGES = "state.gauges."


def fetched(placed: Carry, wave: Wave) -> Carry:
    """The state of a wave's runs, with a row for each."""
    layout = wave.layout
    if layout.sharded:
        pieces = [fetch(placed.state.clients, [device]) for device in layout.devices]
        clients = jax.tree.map(lambda *rows: _interleaved(rows)[: wave.program.plan.num_clients], *pieces)
        batches = [_with_clients(fetch(_with_clients(placed, None), layout.devices), clients)]
    else:
        batches = [fetch(placed, layout.devices_of(batch)) for batch in range(layout.width)]

    def by_run(by_row: bool, by_column: bool, *leaves: np.ndarray) -> np.ndarray:
        sides = layout.rows if by_row else 1, layout.columns if by_column else 1
        shape = leaves[0].shape[sum(side > 1 for side in sides) :]
        tables = [
            np.broadcast_to(leaf.reshape(*sides, *shape), (layout.rows, layout.columns, *shape))
            for leaf in leaves
        ]
        return _of_members([table.reshape(layout.runs, *shape) for table in tables], wave)

    return jax.tree.map(by_run, *_axes(batches[0]), *batches)


def fetched_log(placed: Log, block: Block, wave: Wave) -> Log:
    """The log of a wave's runs, with a row for each, and none to spare for rounds or evaluations."""
    layout, rounds, evaluations = wave.layout, block.stops[block.num_stops - 1], block.num_evaluations
    own = placed._replace(rounds=None, evaluations=None)
    batches = [fetch(own, layout.devices_of(batch)) for batch in range(layout.width)]

    def by_run(used: Any, *leaves: np.ndarray) -> np.ndarray:
        shape = leaves[0].shape[(layout.rows > 1) + (layout.columns > 1) :]
        return _of_members([leaf.reshape(layout.runs, *shape)[used] for leaf in leaves], wave)

    used = Log(None, None, np.s_[:], np.s_[:], np.s_[:, :rounds], np.s_[:, :evaluations])
    fields = (
        jax.tree.map(functools.partial(by_run, one), *each) for one, *each in zip(used, *batches, strict=True)
    )
    return Log(*fields)._replace(rounds=rounds, evaluations=evaluations)


def placed(each: Sequence[Carry], wave: Wave) -> Carry:
    """The states of a wave's runs, on its devices."""
    layout, of_number = wave.layout, dict(zip((member.number for member in wave.members), each, strict=True))

    def table(by_row: bool, by_column: bool, *leaves: np.ndarray) -> np.ndarray:
        # A CPU device shares this copy, and the program writes over it.
        stack = np.array(leaves).reshape(layout.rows, layout.columns, *leaves[0].shape)
        kept = by_row and layout.rows > 1, by_column and layout.columns > 1
        return stack[(*(slice(None) if flag else 0 for flag in kept), ...)]

    pieces = [
        jax.tree.map(
            table, *_axes(each[0]), *(_piece(of_number[m.number], rank, layout.shards) for m in batch)
        )
        for batch in wave.batches
        for rank in range(layout.team.size)
    ]
    # `place` widens every float to JAX's precision.
    leaves, structure = jax.tree.flatten(place(layout, pieces))
    return jax.tree.unflatten(
        structure,
        [leaf.astype(was.dtype) for leaf, was in zip(leaves, jax.tree.leaves(each[0]), strict=True)],
    )


def rows_of(stack: Carry, runs: np.ndarray) -> Carry:
    """A copy of some runs' rows."""
    return jax.tree.map(lambda rows: rows[runs], stack)


def with_rows(stack: Carry, changes: Sequence[tuple[np.ndarray, Carry]]) -> Carry:
    """A stack with some runs' rows replaced."""

    def changed(rows: np.ndarray, *new: np.ndarray) -> np.ndarray:
        rows = rows.copy()
        for (runs, _), values in zip(changes, new, strict=True):
            rows[runs] = values
        return rows

    return jax.tree.map(changed, stack, *(new for _, new in changes)) if changes else stack


def _axes(like: Carry) -> list[Carry]:
    """For each array, whether it differs between a batch's rows, and whether between its columns."""
    marks = (
        jax.tree.map(lambda axis: axis == 0, carry_axes(of), is_leaf=lambda axis: axis is None)
        for of in (False, True)
    )
    return [jax.tree.broadcast(one, like) for one in marks]


def _of_members(batches: list[np.ndarray], wave: Wave) -> np.ndarray:
    """The batches' rows, joined, without those that only fill a place."""
    rows = batches[0] if len(batches) == 1 else np.concatenate(batches)
    return rows if len(rows) == len(wave.places) else rows[wave.places]


def _with_clients(carry: Carry, clients: Any) -> Carry:
    return carry._replace(state=carry.state._replace(clients=clients))


def _interleaved(pieces: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.stack(pieces, axis=1).reshape(len(pieces) * len(pieces[0]), *pieces[0].shape[1:])


def _piece(carry: Carry, rank: int, shards: int) -> Carry:
    def own(rows: np.ndarray) -> np.ndarray:
        return rows.take(rank + shards * np.arange(-(-len(rows) // shards)), axis=0, mode="clip")

    return carry if shards == 1 else _with_clients(carry, jax.tree.map(own, carry.state.clients))


def by_name(carry: Carry) -> dict[str, Any]:
    """The leaves by their paths, such as `state.server.params.output.kernel`, in JAX's order.

    These names are part of the saved format. A field that is None has none.
    """

    def unwrapped(node: Any) -> Any:
        return node.tree if isinstance(node, Vector) else node

    bare = jax.tree.map(unwrapped, carry, is_leaf=lambda node: isinstance(node, Vector))
    return {".".join(map(_step, path)): leaf for path, leaf in jax.tree.leaves_with_path(bare)}


def _step(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True).replace("%", "%25").replace(".", "%2E")


def rebuilt(each: Iterable[Mapping[str, np.ndarray]], plan: Plan) -> list[Carry]:
    """The inverse of `by_name` for some runs, in the structure that a plan's state has now."""
    like = first_carry.eval_shape(plan)
    wanted, structure = by_name(like), jax.tree.structure(like)
    return [jax.tree.unflatten(structure, _as_wanted(saved, wanted)) for saved in each]


def _as_wanted(saved: Mapping[str, np.ndarray], wanted: Mapping[str, Any]) -> list[np.ndarray]:
    # Every round sets the gauges anew, so a later version may have other ones.
    gauges = {name: np.zeros((), leaf.dtype) for name, leaf in wanted.items() if name.startswith(_GAUGES)}
    saved = gauges | {
        name: leaf for name, leaf in saved.items() if name in gauges or not name.startswith(_GAUGES)
    }
    for name in dict.fromkeys([*wanted, *saved]):
        has, keeps = saved.get(name), wanted.get(name)
        if has is None or keeps is None or (has.dtype, has.shape) != (keeps.dtype, keeps.shape):
            raise InputError(
                f"The checkpoint has {_form(has)} as {name}, where this experiment keeps "
                f"{_form(keeps)}; use the code that began the run, or start afresh with "
                "overwrite=True, or --overwrite."
            )
    return [saved[name] for name in wanted]


def _form(leaf: Any) -> str:
    return "nothing" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"
