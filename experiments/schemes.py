"""Four ways to draw and average clients, each at its best step size: figures 1c and 1d of Li et al."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

import fedjax_sim as fs
from experiments import figure, logistic

SCHEMES: tuple[Any, ...] = ("original", "I", "II", "transformed II")
SCALE = "algorithm.lr.scale"


@figure.quick_form(lrs=(0.1,), rounds=5, seeds=1)
def make(
    quick: bool = False,
    lrs: Sequence[float] = (0.1, 1.0, 10.0, 100.0),
    cohort: int = 10,
    rounds: int = 200,
    seeds: int = 4,
) -> figure.Output:
    tasks = {
        "Equal sizes": logistic.synthetic(0, examples_per_client=240),
        "Unequal sizes": logistic.synthetic(0),
    }
    if quick:
        del tasks["Equal sizes"]
    drawn, axes = figure.panels(len(tasks), width=5.2)
    tables, summaries = [], []
    for ax, (name, task) in zip(axes, tasks.items(), strict=True):
        plain = logistic.experiment(task, rounds).replace(eval_every=2)
        named = {scheme: fs.theory.with_scheme(plain, scheme, cohort=cohort) for scheme in SCHEMES}
        runs = fs.sweep(named, {SCALE: lrs}, seeds=seeds)
        best = runs.best(SCALE, "train_loss", last=1 if quick else 10)
        best.plot("train_loss", hue="experiment", logy=name == "Unequal sizes", band=None, ax=ax)
        (legend := ax.get_legend()).remove()
        ax.set_title(f"{name}, synthetic(0, 0)")
        tables.append(
            best.to_dataframe()[["experiment", SCALE, "seed", "round", "train_loss"]].assign(data=name)
        )
        summaries.append(f"{name}, the last loss:\n{best.summary('train_loss').to_string(index=False)}")
    note = f"Means of {seeds} seed(s), at each scheme's best step size by the training loss"
    drawn.legend(
        legend.legend_handles, SCHEMES, title=note, loc="outside lower center", ncols=4, frameon=False
    )
    return figure.Output(drawn, pd.concat(tables), "\n\n".join(summaries))


if __name__ == "__main__":
    figure.launch(make)
