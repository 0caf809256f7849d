"""Whether a call is the one that a folder holds: its ledger, and how that differs from a saved one."""

import functools
import inspect
import json
import os
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fedjax_sim.core.description import encode
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.part import defined_part, fingerprint, values
from fedjax_sim.data import Data
from fedjax_sim.data.base import Assignment, Dataset, loaded
from fedjax_sim.data.classes import by_value
from fedjax_sim.experiment import Experiment
from fedjax_sim.fleets import Trace
from fedjax_sim.planning.traces import bound_trace
from fedjax_sim.storage import manifest
from fedjax_sim.tasks import Task
from fedjax_sim.tasks.supervised.base import Supervised

Ledger = dict[str, Any]

_MOST_SHOWN = 5
_CODE = "your code, or a value that it reads,"
_ABSENT = object()


def new_ledger(
    described: Ledger,
    experiments: Sequence[Experiment],
    arrays: Mapping[str, Any],
    code: Sequence[str | None],
) -> Ledger:
    """The ledger of a call that has not begun: its description, with what that leaves out.

    Args:
        described: its `kind`, `experiment`, `cells`, `runs` and `code_reader`.
        experiments: one of each cell.
        arrays: those that the description holds as fingerprints.
        code: for each cell, the digest of its traced run if that has any code of a user's.
    """
    cells = zip(described["cells"], data_digests(experiments, arrays), code, strict=True)
    return described | {
        "x64": bool(jax.dtypes.canonicalize_dtype(float) == np.float64),
        "cells": [cell | {"data": data, "code": {_CODE: own} if own else {}} for cell, data, own in cells],
    }


def data_digests(experiments: Sequence[Experiment], known: Mapping[str, np.ndarray]) -> list[dict[str, str]]:
    """For each experiment, a digest of its examples and of who holds them, by each path that they come from.

    Generated data has none: its arguments say it all, and its last bits differ between devices.
    `known` has arrays by their fingerprints, which are then not read a second time.
    """
    done = {id(array): digest for digest, array in known.items()}

    @functools.cache
    def of_examples(data: Data) -> str:
        return manifest.digest([done.get(id(array)) or _of_array(array) for array in _arrays(loaded(data))])

    @functools.cache
    def of_task(task: Any) -> dict[str, str]:
        dealt = task.dataset()
        digest = manifest.digest([of_examples(task.data), *map(_of_array, _holding(dealt.clients))])
        found = dict.fromkeys(_sources(task, "task"), digest)
        # A data part's groups and strata change which rows are held out, and perhaps nothing else.
        if dealt.y_val is not None:
            found["the validation rows"] = manifest.digest([_of_array(dealt.x_val), _of_array(dealt.y_val)])
        return found

    @functools.cache
    def of_weights(task: Task) -> dict[str, str]:
        digest = isinstance(task, Supervised) and task._given_digest()
        return {"the first weights' files": digest} if digest else {}

    return [
        (of_task(each.task) if _loads_data(each.task) else {}) | of_weights(each.task) | _of_trace(each)
        for each in experiments
    ]


def _of_trace(e: Experiment) -> dict[str, str]:
    if not isinstance(e.fleet.availability, Trace):
        return {}
    bound = bound_trace(e.fleet.availability, e.task, e.task.problem().population.num_clients)
    return {"fleet.availability.path": bound.digest}


def _loads_data(task: Task) -> bool:
    data = getattr(task, "data", None)
    return isinstance(data, Data) and type(data).generator is Data.generator


def _sources(value: Any, path: str) -> Iterator[str]:
    """The paths of the data parts and the files' names in a task."""
    if path == "task.init":
        return
    if isinstance(value, Data) or (isinstance(value, str) and os.path.isfile(os.path.expanduser(value))):  # noqa: PTH111, PTH113
        yield path
    elif isinstance(value, Task | tuple):
        for name, child in values(value).items() if isinstance(value, Task) else enumerate(value):
            yield from _sources(child, f"{path}.{name}")


def _arrays(dataset: Dataset) -> list[np.ndarray | None]:
    dataset = by_value(dataset)  # Which labels there are counts too.
    return [dataset.x, dataset.y, dataset.x_test, dataset.y_test, *_holding(dataset.test_clients)]


def _holding(clients: Assignment | None) -> list[np.ndarray]:
    return [] if clients is None else [clients.index, clients.offsets]


def _of_array(array: np.ndarray | None) -> str | None:
    if array is None:
        return None
    return manifest.digest(array.tolist()) if array.dtype.kind == "O" else fingerprint(array)


def continued(saved: Ledger, new: Ledger, folder: pathlib.Path) -> Ledger:
    """The new ledger with the saved one's progress. Raises `InputError`, with the differences, if any.

    Digests of code that differ under another `code_reader` say nothing, so those runs are marked `replay`.
    """
    found = list(_call_differences(saved, new)) or list(dict.fromkeys(_run_differences(saved, new)))
    if found:
        more = f"; and {len(found) - _MOST_SHOWN:,} more" * (len(found) > _MOST_SHOWN)
        raise InputError(
            f"{folder} holds another {saved['kind']} ({'; '.join(found[:_MOST_SHOWN])}{more}); name another "
            "folder, or start afresh with overwrite=True, or --overwrite."
        )
    runs, rounds_before, rounds_now = [], _rounds(saved), _rounds(new)
    for before, now in zip(saved["runs"], new["runs"], strict=True):
        run = before | now
        if new["cells"][now["cell"]]["code"] not in ({}, saved["cells"][before["cell"]]["code"]):
            run["replay"] = new["cells"][now["cell"]]["code"][_CODE]
        if rounds_before[before["cell"]] != rounds_now[now["cell"]]:
            run["complete"] = False
            if run.get("status") == "finished":
                run["status"] = "interrupted"
        runs.append(run)
    return new | {"runs": runs}


def _call_differences(saved: Ledger, new: Ledger) -> Iterator[str]:
    if saved["kind"] != new["kind"]:
        yield f"this is a {new['kind']}"
        return
    if saved["x64"] != new["x64"]:
        precision, mode = ("float64", "off") if saved["x64"] else ("float32", "on")
        yield f"it ran in {precision}, and x64 is now {mode}"
    if len(saved["runs"]) != len(new["runs"]):
        yield f"it has {len(saved['runs']):,} runs, and this has {len(new['runs']):,}"
        yield from _differences({"dict": _axes(saved)}, {"dict": _axes(new)}, "")


def _axes(ledger: Ledger) -> dict[str, str]:
    """The values of each swept path."""
    rows = [{**ledger["cells"][run["cell"]]["labels"], "seed": str(run["seed"])} for run in ledger["runs"]]
    return {path: f"[{', '.join(dict.fromkeys(row[path] for row in rows))}]" for path in rows[0]}


def _rounds(ledger: Ledger) -> list[int]:
    """How many rounds each cell has."""
    return [
        manifest.with_changes(ledger["experiment"], cell["changes"])["rounds"] for cell in ledger["cells"]
    ]


def _run_differences(saved: Ledger, new: Ledger) -> Iterator[str]:
    rounds, compared = _rounds(new), set()
    same_base = json.dumps(saved["experiment"]) == json.dumps(new["experiment"])
    for before, now in zip(saved["runs"], new["runs"], strict=True):
        if rounds[now["cell"]] < before.get("rounds_done", 0):
            yield f"it has done {before['rounds_done']:,} rounds, and rounds is now {rounds[now['cell']]:,}"
        same_seed, pair = before["seed"] == now["seed"], (before["cell"], now["cell"])
        if same_seed and pair in compared:
            continue
        compared.add(pair)
        cells = saved["cells"][before["cell"]], new["cells"][now["cell"]]
        data = [cell["data"] for cell in cells]
        if not (same_seed and same_base and repr(cells[0]["changes"]) == repr(cells[1]["changes"])):
            first, second = _experiment_of(saved, before), _experiment_of(new, now)
            free = ["rounds", *["eval_every"] * (first["rounds"] != second["rounds"])]
            # What a data part loads is all that counts of it, so its file may move.
            free += [path for path, digest in data[0].items() if data[1].get(path) == digest]
            if described := list(_differences(first, second, "", free)):
                yield from described
                continue
        yield from (f"the contents of {path} have changed" for path in _unequal(*data))
        if saved["code_reader"] == new["code_reader"]:
            yield from (f"{name} has changed" for name in _unequal(*(cell["code"] for cell in cells)))


def _experiment_of(ledger: Ledger, run: Mapping[str, Any]) -> Any:
    changed = ledger["cells"][run["cell"]]["changes"]
    return manifest.with_changes(ledger["experiment"], {**changed, "seed": run["seed"]})


def _unequal(saved: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in saved if saved[name] != new.get(name)]


def _differences(saved: Any, new: Any, path: str, free: Sequence[str] = ()) -> Iterator[str]:
    """A phrase for each path at which two descriptions differ, but for the `free` ones."""
    if path in free or json.dumps(saved, default=id) == json.dumps(new, default=id):
        return
    before, now = _children(saved), _children(new)
    if before is None or now is None or _label(saved) != _label(new):
        yield f"{path} was {_label(saved)} and is now {_label(new)}"
        return
    for name in before | now:
        # An argument that a later version added was, in effect, at its default.
        was = before[name] if name in before else _default(new, name)
        yield from _differences(was, now.get(name, _ABSENT), f"{path}.{name}".lstrip("."), free)


def _children(node: Any) -> dict[str, Any] | None:
    match node:
        case list():
            return {str(place): item for place, item in enumerate(node)}
        case {"part": _}:
            return node
        case {"dict": dict(items)} | {"object": _, "arguments": dict(items)}:
            return items
    return None


def _default(node: Any, name: str) -> Any:
    cls = defined_part(node["part"]) if isinstance(node, dict) and "part" in node else None
    return _ABSENT if cls is None else encode(inspect.signature(cls).parameters[name].default)


def _label(node: Any) -> str:
    """A description in a few words. Parts and objects have the same one if they are of one class."""
    match node:
        case {"object": str(name), "digest": str(digest)}:
            return f"{name} with the digest {digest[:8]}"
        case {"frame": {"fingerprint": str(digest)}}:
            return f"a table with the fingerprint {digest[:8]}"
        case {"part": str(name)} | {"object": str(name)} | {"code": str(name)} | {"number": str(name)}:
            return name
        case {"fingerprint": str(digest), "shape": shape}:
            return f"a {'x'.join(map(str, shape))} array with the fingerprint {digest[:8]}"
        case {"array": items, "dtype": dtype}:
            digest = manifest.digest(items)
            return f"{items} of {dtype}" if len(str(items)) < 80 else f"an array with the digest {digest[:8]}"
        case dict():
            return "a dict"
        case list():
            return f"a list of {len(node)}"
    return "absent" if node is _ABSENT else str(node)
