"""Small experiments whose results must be the same on an accelerator as on a CPU."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

import fedjax_sim as fs
from benchmarks import ours, trials
from benchmarks.contenders.base import Trial
from benchmarks.workloads import WORKLOADS

# Of an array's largest entry. Rounding in float32 stays far below it.
TOLERANCE = 1e-3
Arrays = Mapping[str, np.ndarray]


def results(lanes: int | None) -> Trial:
    """Between them they sort, select, convolve, draw, and pad unequal clients."""
    sparse = ours.small("SCAFFOLD with top-k", 10).replace(aggregator=fs.aggregators.TrimmedMean())
    unequal = dataclasses.replace(WORKLOADS["W2"], num_clients=20, cohort=5)
    images = dataclasses.replace(WORKLOADS["W4"], example_shape=(8, 8, 1), num_clients=4, size=100, cohort=2)
    cnn = fs.models.CNN(channels=(4,), kernel=3, hidden=8)
    sweeps = {
        "quadratics": sparse,
        "unequal clients": ours.experiment(unequal, unequal.data(), 3),
        "CNN": ours.experiment(images, images.data(), 3).replace({"task.model": cnn}),
    }

    def run() -> Arrays:
        found = {}
        for name, experiment in sweeps.items():
            swept = fs.sweep(
                experiment, {"algorithm.lr": [0.01, 0.05]}, progress=False, devices=1, lanes=lanes
            )
            weights = [leaf.ravel() for result in swept.results for leaf in jax.tree.leaves(result.params)]
            found[f"{name}, weights"] = np.concatenate(weights)
            found[f"{name}, losses"] = np.array([result.metrics["train_loss"] for result in swept.results])
        return found

    return Trial(run, lambda found: found, trials.platform())


def differences(found: Arrays, reference: Arrays) -> dict[str, float]:
    """Each array's largest error, over the reference's largest entry. Raises if one is past the tolerance."""
    errors = {name: float(abs(found[name] - own).max() / abs(own).max()) for name, own in reference.items()}
    if wrong := {name: error for name, error in errors.items() if not error <= TOLERANCE}:
        raise ValueError(f"Results differ from the CPU's by more than {TOLERANCE}: {wrong}")
    return errors
