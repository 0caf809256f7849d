"""Every two parts from different slots run together to finite results, or are refused by name.

One program tries a hundred pairs at once. FEDJAX_SIM_PAIRS=all goes on until every pair has been tried.
"""

import functools
import itertools
import os
import random

import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.core.part import hints
from fedjax_sim.planning.assembly import assemble
from tests.support import specimens
from tests.support.specimens import CLASSES, SLOT_OF, SLOTS

pytestmark = [pytest.mark.unoptimised, pytest.mark.filterwarnings("ignore::fedjax_sim.SimulationWarning")]

ALL = os.environ.get("FEDJAX_SIM_PAIRS") == "all"
PAIRS = [(a, b) for a, b in itertools.combinations(CLASSES, 2) if SLOT_OF[a] != SLOT_OF[b]]
TASKS = sorted((name for name in CLASSES if SLOT_OF[name] == "task"), key="Classification".__ne__)
# What to try in a slot that a pair leaves open, where the default may not do.
FILLERS = {
    "task.data": ["Arrays"],
    "task.partition": [None, "IID"],
    "task.model": ["MLP", "Functions"],
    "algorithm": ["FedAvg", "VerticalSGD", "Pooled"],
}


class Trials:
    """A choice is a frozenset of parts' names, with at most one for a slot."""

    def __init__(self, folder):
        self.folder = folder
        self.refusal, self.host, self.part = map(functools.cache, (self.refusal, self.host, self.part))

    def part(self, name, task, **inner):
        return CLASSES[name](**specimens.arguments(name, task, self.folder) | inner)

    def experiment(self, choice):
        chosen = {SLOT_OF[name]: name for name in choice}
        task = chosen["task"]

        def filling(slot):
            inner = {
                path[len(slot) + 1 :]: name for path, name in chosen.items() if path.startswith(f"{slot}.")
            }
            return self.part(
                chosen[slot], task, **{key: self.part(name, task) for key, name in inner.items()}
            )

        return fs.Experiment(**{slot: filling(slot) for slot in chosen if "." not in slot}, rounds=2)

    def refusal(self, choice):
        try:
            experiment = self.experiment(choice)
            assemble(experiment, experiment.task.problem())
        except fs.InputError as error:
            return str(error)
        return None

    def completions(self, names):
        """The simplest experiments that hold these parts."""
        taken = set(map(SLOT_OF.get, names))
        for task in [name for name in names if name in TASKS] or TASKS:
            if all(has_slot(task, slot) for slot in taken):
                open_slots = [
                    fill for slot, fill in FILLERS.items() if slot not in taken and has_slot(task, slot)
                ]
                for fillers in itertools.product(*open_slots):
                    # Pooled ignores most slots, and would hide what refuses them.
                    if "Pooled" not in fillers or (task == "Vertical" and taken <= {"task", "task.model"}):
                        yield frozenset([*names, task, *filter(None, fillers)])

    def host(self, *names):
        return next((choice for choice in self.completions(names) if not self.refusal(choice)), None)

    def is_explained(self, pair):
        """Whether a refusal names both parts or a default layer that is absent, or no one task takes both."""
        messages = map(self.refusal, self.completions(pair))
        if any(all(name in message for name in pair) or "names 'output'" in message for message in messages):
            return True
        return not any(
            all(self.host(*{name, task}) for name in pair) for task in set(pair) & set(TASKS) or TASKS
        )

    def crowd(self, pair, untried, rng):
        """An experiment with this pair, and with as many other untried pairs as one pass can add."""
        choice = self.host(*pair)
        for slot in rng.sample(list(SLOTS), len(SLOTS)):
            if slot not in map(SLOT_OF.get, pair):
                others = frozenset(name for name in choice if SLOT_OF[name] != slot)
                names = [name for name in rng.sample(list(CLASSES), len(CLASSES)) if SLOT_OF[name] == slot]
                names.sort(key=lambda name: -sum(frozenset((name, other)) in untried for other in others))
                tried = (others | {name} for name in names if name not in IGNORE_OTHERS)
                choice = next((one for one in tried if not self.refusal(one)), choice)
        return choice

    def failure(self, choice):
        try:
            result = fs.run(self.experiment(choice))
        except Exception as error:  # One crash must not hide the others.
            return f"{sorted(choice)}: {error!r}"
        numbers = jax.tree.leaves((result.params, tuple(result.state), dict(result.metrics)))
        sound = result.status == "finished" and all(np.isfinite(array).all() for array in numbers)
        return None if sound else f"{sorted(choice)}: {result}"


IGNORE_OTHERS = ("Pooled", "Alone")


def has_slot(task, slot):
    return not slot.startswith("task.") or (task != "Custom" and slot[5:] in hints(CLASSES[task]))


def counted(choice):
    """The pairs that a run has tried. Beside a baseline that ignores slots, only the baseline's own."""
    baselines = choice & set(IGNORE_OTHERS)
    return {
        frozenset(pair)
        for pair in itertools.combinations(choice, 2)
        if not baselines or baselines & set(pair)
    }


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    pytest.importorskip("pyarrow")
    folder = tmp_path_factory.mktemp("specimens")
    specimens.write(folder)
    return Trials(folder)


def test_each_part_has_an_experiment(trials):
    names = CLASSES if ALL else random.Random(0).sample(list(CLASSES), 10)
    assert not {
        name: trials.refusal(next(trials.completions([name]))) for name in names if not trials.host(name)
    }


def test_a_pair_that_is_refused_is_named(trials):
    pairs = PAIRS if ALL else random.Random(0).sample(PAIRS, 25)
    assert not [pair for pair in pairs if not trials.host(*pair) and not trials.is_explained(pair)]


def test_bulyan_finds_its_edge_in_rows_that_the_compiler_would_round_twice(trials):
    parts = "Bulyan", "Classification", "CountSketch", "Leaf", "LoRA", "LocalDP", "Sorted"
    assert trials.failure(frozenset(parts)) is None


def test_a_pair_that_is_not_refused_runs(trials):
    rng, untried, failures, runs = random.Random(0), set(map(frozenset, PAIRS)), [], 0
    for pair in rng.sample(PAIRS, len(PAIRS)):
        if frozenset(pair) in untried and trials.host(*pair) and (ALL or runs < 3):
            choice = trials.crowd(pair, untried, rng)
            failures.append(trials.failure(choice))
            untried, runs = untried - counted(choice), runs + 1
            if runs % 25 == 0:
                jax.clear_caches()  # Hundreds of programs would fill the memory.
            print(runs, len(untried), failures[-1] or "", flush=True)
        elif runs >= 3 and not ALL:
            break
    assert runs and not any(failures), "\n".join(filter(None, failures))
