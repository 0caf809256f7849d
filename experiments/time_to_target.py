"""Simulated time to a target accuracy under a heavy-tailed fleet, and what the slowest clients get."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

import fedjax_sim as fs
from experiments import figure
from fedjax_sim.participation import Full, Uniform
from fedjax_sim.protocols import Asynchronous, Synchronous, Tiered

CLIENTS, EXAMPLES, SLOW_CLASS = 200, 14_400, 6
TARGET, HORIZON = 0.75, 1000
LR, STEP_SIZES = "algorithm.lr", (0.1, 0.3, 1.0, 3.0)
# Each keeps 25 clients at work, and has enough rounds to pass the horizon.
DESIGNS = {
    "synchronous": (Synchronous(), Uniform(cohort=25), 60),
    "over-selecting": (Synchronous(over_selection=0.25), Uniform(cohort=20), 320),
    "asynchronous": (Asynchronous(concurrency=25, buffer=5), Full(), 1600),
    "tiered": (Tiered(tiers=5), Uniform(cohort=5), 2500),
}


@figure.quick_form(target=0.15, lrs=(0.1,), seeds=1)
def make(
    quick: bool = False,
    target: float = TARGET,
    lrs: Sequence[float] = STEP_SIZES,
    seeds: int = 3,
    fashion_mnist: str | None = None,
) -> figure.Output:
    """The figure.

    Args:
        target: the test accuracy to reach.
    """
    base = _experiment(fashion_mnist)
    named = {
        name: base.replace(
            protocol=protocol,
            participation=participation,
            rounds=rounds // 20 if quick else rounds,
            eval_every=figure.log_spaced(rounds, 6 if quick else 50),
        )
        for name, (protocol, participation, rounds) in DESIGNS.items()
    }
    runs = fs.sweep(named, {LR: lrs}, seeds=seeds)
    best = runs.best(LR, "val_accuracy", target=target, x="time")
    curves = best.to_dataframe().query(f"0 < time <= {HORIZON}")
    ends = curves[curves["time"] >= curves.groupby("experiment")["time"].transform("max") / 2]
    table = best.rounds_to_target("test_accuracy", target, x="time")[
        ["experiment", LR, "time_mean", "time_sd"]
    ]
    table = table.join(ends.groupby("experiment")[["test_accuracy", "slow_accuracy"]].mean(), "experiment")
    tuning = runs.rounds_to_target("val_accuracy", target, x="time")
    wide = tuning.pivot(index="experiment", columns=LR, values="time_mean").round(1).to_string(na_rep="-")
    summary = (
        f"Seconds to {target:.0%} on validation data:\n{wide}\n\n{table.round(3).to_string(index=False)}"
    )
    return figure.Output(_draw(curves, target), table, summary)


def _experiment(path: str | None) -> fs.Experiment:
    """The more shirts a client holds, the slower its device. They are the hardest class to tell."""
    whole = fs.data.FashionMNIST(path=path).load()
    task = fs.tasks.Classification(
        data=fs.data.Arrays(
            x=whole.x[:EXAMPLES], y=whole.y[:EXAMPLES], x_test=whole.x_test, y_test=whole.y_test
        ),
        partition=fs.partitions.Dirichlet(num_clients=CLIENTS, alpha=3, balanced=True),
        validation_fraction=1 / 6,
        grad_norm=False,
    )
    data = task.dataset()
    assert data.clients is not None
    held = [data.clients.rows(client) for client in range(CLIENTS)]
    by_speed = np.argsort([np.mean(data.y[rows] == SLOW_CLASS) for rows in held], kind="stable")
    drawn = fs.fleets.Fleet(seconds_per_step=fs.fleets.Pareto(minimum=0.1, shape=1.2)).devices(CLIENTS)
    slowest = np.concatenate([held[client] for client in by_speed[-CLIENTS // 10 :]])
    return fs.Experiment(
        task=task,
        algorithm=fs.algorithms.FedAvg(local_steps=10, batch_size=10),
        fleet=fs.fleets.Fleet(seconds_per_step=np.sort(drawn["seconds_per_step"])[np.argsort(by_speed)]),
        metrics={"slow_accuracy": _accuracy_on(data.x[slowest], data.y[slowest])},
    )


def _accuracy_on(x: np.ndarray, y: np.ndarray) -> Callable[[Any], Any]:
    def accuracy(params: Any) -> Any:
        scores = jnp.matmul(x.reshape(len(x), -1), params["output"]["kernel"]) + params["output"]["bias"]
        return jnp.mean(scores.argmax(1) == y)

    return accuracy


def _draw(curves: pd.DataFrame, target: float) -> Any:
    drawn, axes = figure.panels(2)
    titles = {"test_accuracy": "Test accuracy", "slow_accuracy": "Accuracy on the slowest tenth's data"}
    for ax, (metric, title) in zip(axes, titles.items(), strict=True):
        for (name, lr), rows in curves.groupby(["experiment", LR], sort=False):
            times = np.geomspace(rows["time"].min(), rows["time"].max(), 80)
            each = [
                np.interp(times, run["time"], run[metric], left=np.nan) for _, run in rows.groupby("seed")
            ]
            (line,) = ax.semilogx(times, np.mean(each, 0), label=f"{name}, step size {lr:g}")
            ax.fill_between(times, np.min(each, 0), np.max(each, 0), color=line.get_color(), alpha=0.15, lw=0)
        ax.set(title=title, xlabel="Simulated seconds", ylim=(0.1, 0.9))
    axes[0].axhline(target, color="0.4", linestyle=":", label="the target")
    drawn.legend(*axes[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=3)
    return drawn


if __name__ == "__main__":
    figure.launch(make)
