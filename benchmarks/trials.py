"""What the JAX contenders do in their fresh processes. A score is a loss, which shows the work done."""

import functools
import io
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
import scipy.special

import fedjax_sim as fs
from benchmarks import hand_batched, ours
from benchmarks.contenders.base import Platform, Trial
from benchmarks.plain_vmap import PlainVmap
from benchmarks.workloads import TheoryGrid, TuningGrid, Workload

# The other contenders never evaluate, and a run always does so twice.
EVAL_EXAMPLES = 100


@functools.cache
def devices() -> list[Any]:
    """One accelerator, or else the CPU's cores."""
    fs.use_cpu_cores()
    return jax.devices() if jax.default_backend() == "cpu" else jax.devices()[:1]


def platform() -> Platform:
    first = devices()[0]
    return Platform(first.platform, f"{len(devices())} × {first.device_kind}", f"jax {jax.__version__}")


def _options() -> dict[str, Any]:
    return {"progress": False, "devices": None if devices()[0].platform == "cpu" else 1}


def _last(name: str, swept: fs.Sweep | fs.Result) -> float:
    """The mean of a metric's last values. A run that ended early did less work, so it is an error."""
    results = swept.results if isinstance(swept, fs.Sweep) else [swept]
    if any(result.status != "finished" for result in results):
        raise RuntimeError("A run ended early, so its time does not count.")
    return float(np.mean([result.metrics[name][-1] for result in results]))


def theory(grid: TheoryGrid) -> Trial:
    return Trial(
        lambda: fs.sweep(*ours.quadratics(grid), seeds=grid.seeds, **_options()),
        functools.partial(_last, "gap"),
        platform(),
    )


def theory_by_hand(grid: TheoryGrid) -> Trial:
    wide = platform().kind != "cpu"
    program = functools.cache(lambda: hand_batched.theory_sweep(grid, devices(), wide))
    return Trial(lambda: program()(), lambda gaps: float(gaps[:, :, -1].mean()), platform())


def tuning(grid: TuningGrid) -> Trial:
    data = grid.base.data()
    experiment = functools.cache(lambda: ours.experiment(grid.base, data, grid.rounds, EVAL_EXAMPLES))
    return Trial(
        lambda: fs.sweep(experiment(), {"algorithm.lr": grid.lrs}, **_options()),
        functools.partial(_last, "train_loss"),
        platform(),
    )


def tuning_by_hand(grid: TuningGrid) -> Trial:
    data, wide = grid.base.data(), platform().kind != "cpu"
    program = functools.cache(lambda: hand_batched.tuning_sweep(grid, data, devices(), wide))

    def loss(models: np.ndarray) -> float:
        x, y = data.x[::50], data.y[::50]
        logs = scipy.special.log_softmax(x @ models[:, :-1] + models[:, -1:], axis=2)
        return float(-logs[:, np.arange(len(y)), y].mean())

    return Trial(lambda: program()(), loss, platform())


def _runs(build: Callable[[], fs.Experiment]) -> Trial:
    experiment = functools.cache(build)
    return Trial(
        lambda count: fs.run(experiment().replace(rounds=count), **_options()),
        functools.partial(_last, "train_loss"),
        platform(),
    )


def rounds(workload: Workload, eval_examples: int | None = EVAL_EXAMPLES) -> Trial:
    return _runs(functools.partial(ours.experiment, workload, workload.data(), 1, eval_examples))


def rounds_by_hand(workload: Workload) -> Trial:
    plain = functools.cache(functools.partial(PlainVmap, workload, workload.data()))
    return Trial(lambda count: plain().train(count), lambda model: plain().train_loss(model), platform())


def crowd(cohort: int) -> Trial:
    return _runs(functools.partial(ours.crowd, cohort))


def small_sweep(case: str, count: int, lrs: int, seeds: int) -> Trial:
    """`count` rounds of a small experiment, at so many step sizes and seeds."""
    experiment, paths = ours.small(case, count), {"algorithm.lr": np.geomspace(0.002, 0.02, lrs).tolist()}
    return Trial(
        lambda: fs.sweep(experiment, paths, seeds=seeds, **_options()),
        functools.partial(_last, "gap"),
        platform(),
    )


def study(seeds: int, folder: pathlib.Path) -> Trial:
    """100 short runs for each seed. A call takes one stage: "run", "save", "load" and "plot", in order."""
    import matplotlib.pyplot as plt  # Its import is no part of a stage.

    plt.switch_backend("Agg")
    paths = {
        "algorithm.lr": np.geomspace(0.002, 0.2, 20).tolist(),
        "task.heterogeneity": [0.01, 0.1, 0.3, 1.0, 10.0],
    }
    out, held = tempfile.mkdtemp(dir=folder), []

    def stage(name: str) -> fs.Sweep:
        if name == "run":
            held.append(fs.sweep(ours.small("FedAvg", 10), paths, seeds=seeds, **_options()))
        elif name == "save":
            held[0].save(out)
        elif name == "load":
            held.clear()
            held.append(cast(fs.Sweep, fs.load(out)))
        else:
            held[0].plot("gap", hue="algorithm.lr", col="task.heterogeneity").savefig(io.BytesIO())
        return held[0]

    return Trial(stage, functools.partial(_last, "gap"), platform())
