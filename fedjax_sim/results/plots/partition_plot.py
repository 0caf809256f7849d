"""A figure of how a task's examples are split among its clients."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from fedjax_sim.core.errors import InputError, brief
from fedjax_sim.partitions.base import strata
from fedjax_sim.results.plots.layout import evenly_spaced, short

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedjax_sim.data.base import Assignment, Dataset

_MAX_CLIENTS = 100
_MAX_CLASSES = 100
_MAX_ROWS_EACH = 200
_MAX_FEATURES = 1024
_NAMED = 20


def plot_partition(task: Any) -> Figure:
    """Draws the three kinds of skew among a task's clients: in labels, in quantity and in features.

    Of more than 100 clients, the panels of labels and features show 100, evenly spaced by size.

    Args:
        task: a task with examples, such as `Classification`, or an experiment that has one.
    """
    from fedjax_sim.results.plots import figures

    task = getattr(task, "task", task)
    if not callable(getattr(task, "dataset", None)):
        raise InputError(f"{brief(task)} has no examples to share out; pass a task such as Classification.")
    data = task.dataset()
    if data.y.ndim > 1 or data.classes is None:
        data = _by_tenths(data)
    clients = data.clients
    by_size = np.argsort(-clients.sizes, kind="stable")
    shown = np.sort(by_size[evenly_spaced(clients.num_clients, _MAX_CLIENTS)])
    figure = figures.new_figure(10.5, 3.3)
    labels, quantity, features = figure.subplots(1, 3, width_ratios=(1.5, 1, 1))
    _draw_labels(labels, data, clients, shown)
    _draw_sizes(quantity, clients.sizes[by_size])
    _draw_features(features, feature_shifts(data, clients, shown))
    for ax, title in ((labels, "Labels"), (quantity, "Quantity"), (features, "Features")):
        figures.style_axes(ax)
        ax.set_title(title, fontsize=10)
    labels.grid(False)
    note = f"{len(data.y):,} examples on {clients.num_clients:,} clients"
    note += f"; labels and features show {len(shown)} of them" * (len(shown) < clients.num_clients)
    figures.footnote(
        figure, f"{note}. Features: distance of a client's mean from that expected of its classes."
    )
    return figures.with_fonts_checked(figure)


def _by_tenths(data: Dataset) -> Dataset:
    """The data with classes in place of its labels: the decile of each label's mean."""
    tenths = strata(dataclasses.replace(data, classes=None), data.y)
    return dataclasses.replace(data, y=tenths, classes=tuple(f"tenth {number + 1}" for number in range(10)))


def feature_shifts(data: Dataset, clients: Assignment, shown: np.ndarray) -> np.ndarray:
    """How far each client's mean example is from what its mix of classes predicts, in standard errors.

    Sampling alone gives about 1, whatever the skew in labels and in quantity.
    """
    rows = [held[evenly_spaced(len(held), _MAX_ROWS_EACH)] for held in map(clients.rows, shown)]
    sizes, sample = np.array([len(held) for held in rows]), np.concatenate(rows)
    flat = data.x[sample].reshape(len(sample), -1)
    residuals = flat[:, evenly_spaced(flat.shape[1], _MAX_FEATURES)].astype(np.float64)
    classes = data.y[sample]
    for label in np.unique(classes):
        residuals[classes == label] -= residuals[classes == label].mean(axis=0)
    spread = np.sqrt(np.square(residuals).sum(axis=1).mean())
    sums = np.array([np.linalg.norm(part.sum(axis=0)) for part in np.split(residuals, np.cumsum(sizes)[:-1])])
    return sums / np.sqrt(np.maximum(sizes, 1)) / (spread or 1.0)


def _draw_labels(ax: Any, data: Dataset, clients: Assignment, shown: np.ndarray) -> None:
    assert data.classes is not None
    totals = np.bincount(data.y, minlength=len(data.classes))
    classes = np.sort(np.argsort(-totals, kind="stable")[:_MAX_CLASSES])
    counts = np.array([np.bincount(data.y[clients.rows(k)], minlength=len(totals))[classes] for k in shown])
    shares = counts / np.maximum(clients.sizes[shown], 1)[:, None]
    few = len(shown) <= _NAMED
    order = np.arange(len(shown)) if few else np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))
    top = min(1.0, max(shares.max(), 4 / len(classes)))
    image = ax.imshow(shares[order].T, cmap="Blues", vmin=0, vmax=top, aspect="auto", interpolation="nearest")
    bar = ax.figure.colorbar(image, ax=ax, pad=0.02, label="Share of the client's examples")
    bar.outline.set_visible(False)
    bar.ax.tick_params(labelsize=9)
    ticks = evenly_spaced(len(classes), len(classes) if len(classes) <= 14 else 10)
    ax.set_yticks(ticks, [short(data.classes[label]) for label in classes[ticks]], parse_math=False)
    ax.set_ylabel("Class" if len(classes) == len(totals) else f"Class (the {len(classes)} commonest)")
    names = [short(k if data.client_ids is None else data.client_ids[k]) for k in shown] if few else []
    upright = sum(map(len, names)) > 32
    ax.set_xticks(range(len(names)), names, rotation=90 * upright, parse_math=False)
    ax.set_xlabel("Client" if few else "Clients, by their commonest class")


def _draw_sizes(ax: Any, sizes: np.ndarray) -> None:
    _draw_ranked(ax, sizes, "Clients, largest first")
    ax.set_ylabel("Examples")
    if sizes[0] > 30 * np.median(sizes) > 0:
        ax.set_yscale("log")
        ax.set_ylim(0.7, 1.5 * sizes[0])
    else:
        ax.yaxis.get_major_locator().set_params(integer=True)


def _draw_features(ax: Any, shifts: np.ndarray) -> None:
    _draw_ranked(ax, np.sort(shifts)[::-1], "Clients, most shifted first")
    ax.axhline(1, color="0.1", linewidth=1.2, dashes=(5, 2.5), label="sampling alone")
    ax.set_ylim(0, max(3.0, 1.25 * shifts.max()))
    ax.set_ylabel("Shift, in standard errors")
    ax.legend(loc="upper right", frameon=False, fontsize=9)


def _draw_ranked(ax: Any, values: np.ndarray, xlabel: str) -> None:
    from fedjax_sim.results.plots.figures import PALETTE

    if len(values) <= _NAMED:
        ax.bar(np.arange(len(values)) + 1, values, color=PALETTE[0])
    else:
        starts = np.flatnonzero(np.diff(values, prepend=np.inf))
        edges = np.append(starts, len(values)) + 0.5
        ax.stairs(values[starts], edges, fill=True, color=PALETTE[0])
    ax.xaxis.get_major_locator().set_params(integer=True, nbins=4)
    ax.margins(x=0.02)
    ax.set_xlabel(xlabel)
