"""A client's image, read off a round's change of the model: plain, in a secure sum, and under privacy.

For one image x, a dense unit's weights change by x times the change of its bias. So each unit of the first
layer gives a guess, which is exact if no other image in the sum made that unit fire.
The attacker is granted the best of its guesses.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import fedjax_sim as fs
from experiments import figure

SHOWN, TRIALS = 4, 24


class Case(NamedTuple):
    """A round with so many clients of one image each, and these slots of the experiment."""

    name: str
    cohort: int
    slots: dict[str, Any]


_SECURE = {"transport": fs.transport.SecureSum()}
CASES = (
    Case("Plain\nupdate", 1, {}),
    Case("SecureSum\nof 5", 5, _SECURE),
    Case("SecureSum\nof 100", 100, _SECURE),
    Case("SecureSum of 5,\nCentralDP, ε = 8", 5, _SECURE | {"privacy": fs.privacy.CentralDP(epsilon=8)}),
    Case("LocalDP,\nε = 8", 1, {"privacy": fs.privacy.LocalDP(epsilon=8)}),
)


def guesses(case: Case, x: np.ndarray, y: np.ndarray, test: dict[str, np.ndarray], seed: int) -> np.ndarray:
    """An image for each unit that moved, from the models before and after a round on these clients."""
    data = fs.data.Arrays(x=x, y=y, clients=np.arange(len(y)), **test)
    task = fs.tasks.Classification(data=data, model=fs.models.MLP(hidden=(200,)))
    experiment = fs.Experiment(task=task, seed=seed, **case.slots)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The final model predicts the class")  # As it will, after one step.
        before, after = (
            fs.run(experiment.replace(rounds=rounds), progress=False).params["hidden_0"] for rounds in (0, 1)
        )
    weights, biases = after["kernel"] - before["kernel"], after["bias"] - before["bias"]
    return np.clip(weights[:, biases != 0] / biases[biases != 0], 0, 1).T


def nearest(candidates: np.ndarray, image: np.ndarray) -> tuple[np.ndarray, float]:
    """The best guess, and its root mean squared error over pixels from 0 to 1."""
    errors = np.sqrt(np.mean((candidates - image.ravel()) ** 2, axis=1))
    return candidates[errors.argmin()], float(errors.min())


@figure.quick_form(trials=2)
def make(quick: bool = False, trials: int = TRIALS, fashion_mnist: str | None = None) -> figure.Output:
    """The figure.

    Args:
        trials: how many images to attack.
    """
    cases = CASES[::4] if quick else CASES
    dataset = fs.data.FashionMNIST(path=fashion_mnist).load()
    one_of_each = np.unique(dataset.y, return_index=True)[1]
    test = {"x_test": dataset.x[one_of_each], "y_test": dataset.y[one_of_each]}
    rows, pictures = [], []
    for trial in range(trials):
        # The first is the target. The control takes its place, and leaves the rest of the cohort alone.
        target, control, *others = np.random.default_rng(trial).choice(len(dataset.y), 101, replace=False)
        pictures.append([dataset.x[target]])
        for case in cases:
            cohorts = ([first, *others[: case.cohort - 1]] for first in (target, control))
            (picture, error), (_, by_chance) = (
                nearest(guesses(case, dataset.x[ids], dataset.y[ids], test, trial), dataset.x[target])
                for ids in cohorts
            )
            pictures[-1].append(picture)
            rows.append((case.name.replace("\n", " "), trial, error, by_chance))
    table = pd.DataFrame(rows, columns=["case", "trial", "error", "error_if_absent"])
    medians = table.groupby("case", sort=False)[["error", "error_if_absent"]].median()
    summary = f"The median error of a pixel over {trials} images:\n{medians.round(4).to_string()}"
    return figure.Output(_drawn(pictures[:SHOWN], cases, medians), table, summary)


def _drawn(pictures: list[list[np.ndarray]], cases: tuple[Case, ...], medians: pd.DataFrame) -> Figure:
    drawn = Figure(figsize=(1.45 * (len(cases) + 1), 1.4 * len(pictures) + 1), layout="constrained")
    axes = drawn.subplots(len(pictures), len(cases) + 1, squeeze=False)
    for ax, picture in zip(axes.flat, (picture for row in pictures for picture in row), strict=True):
        ax.imshow(picture.reshape(28, 28), cmap="gray", vmin=0, vmax=1)
        ax.set(xticks=[], yticks=[])
    titles = ["The client's\nimage", *(case.name for case in cases)]
    errors = ["Median error:\nwith it absent:", *(f"{one:.3f}\n{other:.3f}" for one, other in medians.values)]
    for top, bottom, title, error in zip(axes[0], axes[-1], titles, errors, strict=True):
        top.set_title(title, fontsize=10)
        bottom.set_xlabel(error)
    return drawn


if __name__ == "__main__":
    figure.launch(make)
