"""One number for each cell of a sweep, over two paths, in panels that share a colour scale."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, cast

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fedjax_sim.core.errors import InputError
from fedjax_sim.results import captions
from fedjax_sim.results.grid import Cell, Grid, Paths
from fedjax_sim.results.metrics import is_logarithmic
from fedjax_sim.results.pivot import Pivot
from fedjax_sim.results.plots import figures, layout
from fedjax_sim.results.plots.curves import blows_up
from fedjax_sim.results.plots.layout import Factor
from fedjax_sim.results.tuning import Outcome

_BLANK, _DIVERGED = "0.93", "#A02000"
# A map with more squares than this, in all or along a side, has no text in them.
_MOST_SQUARES, _LONGEST_SIDE = 500, 40


def plot_heatmap(
    pivot: Pivot, roles: Mapping[str, Paths | None], log: bool | None, ax: Axes | None
) -> Figure:
    """The figure behind `Sweep.heatmap`."""
    grid, y, goal, outcomes = pivot.grid, pivot.y, pivot.goal, pivot.outcomes
    across, down, cols = layout.heatmap_roles(grid, roles)
    measured = {cell: outcome.mean for cell, outcome in outcomes.items() if not outcome.failure}
    stable = [value for cell, value in measured.items() if goal or not blows_up(y, cell.curves(y))]
    norm = _norm(stable or list(measured.values()), log, always_log=not goal and is_logarithmic(y))
    # Light is good, whichever way the metric runs.
    colours = mpl.colormaps["viridis" if not goal and pivot.maximize else "viridis_r"]
    scale = ScalarMappable(norm, colours.with_extremes(bad=_BLANK))
    panels, columns, rows = (layout.levels(grid, paths) for paths in (cols, across, down))
    is_dense = len(grid.cells) > _MOST_SQUARES or max(len(columns), len(rows)) > _LONGEST_SIDE
    named = [min(len(side), 8) if is_dense else len(side) for side in (columns, rows)]
    figure, axes, width = _axes(len(panels), named[0], named[1], ax)
    row_of, column_of = ({key: place for place, key in enumerate(side)} for side in (rows, columns))
    by_panel = grid.groups(cols)
    for number, (panel, (key, first)) in enumerate(zip(axes, panels.items(), strict=True)):
        places = {(row_of[one.key(down)], column_of[one.key(across)]): outcomes[one] for one in by_panel[key]}
        _draw(panel, places, (len(rows), len(columns)), scale, is_dense)
        _label_axis(panel.xaxis, grid, across, list(columns.values()), named[0])
        _label_axis(panel.yaxis, grid, down, list(rows.values()), named[1] * (number % width == 0))
        if cols:
            title = textwrap.fill(layout.caption(grid, first, cols), max(20, 8 * named[0]))
            panel.set_title(title, fontsize=10, parse_math=False)
    if measured:
        beyond = "max" if max(measured.values()) > norm.vmax else "neither"  # type: ignore[operator]
        title = pivot.name("\n") if goal else figures.wrapped(pivot.name(), 36)
        # A user's axes get no footnote.
        data = list(dict.fromkeys(choice.data for choice in grid.choices if choice.data and ax is not None))
        _colour_bar(
            figure, axes, scale, title + f"\ntuned on {captions.listed(data)} data" * bool(data), beyond
        )
    if ax is None:
        figures.make_room(figure, axes)
        key_to_colours = " Red: diverged. Grey: no number." * (is_dense and len(measured) < len(outcomes))
        figures.footnote(figure, (_footnote(grid, 1 if goal else pivot.last) + key_to_colours).strip())
    return figures.with_fonts_checked(figure)


def _norm(values: Sequence[float], log: bool | None, always_log: bool) -> Normalize:
    positive = [value for value in values if value > 0]
    if log and values and not positive:
        raise InputError("No value is above zero, so none has a logarithm; pass log=False.")
    if log is None:
        log = bool(positive) and (always_log or (min(values) > 0 and max(values) > 20 * min(values)))
    if log and positive:
        low, high = min(positive), max(positive)
        return LogNorm(low, high) if low < high else LogNorm(low / 2, high * 2)
    low, high = min(values, default=0.0), max(values, default=0.0)
    margin = 0.0 if low < high else 0.1 * abs(low) or 1.0
    return Normalize(low - margin, high + margin)


def _axes(panels: int, columns: int, rows: int, ax: Axes | None) -> tuple[Figure, list[Axes], int]:
    if ax is not None:
        if panels > 1:
            raise InputError(f"One Axes cannot hold {panels} panels; leave out ax, or select() one panel.")
        return figures.figure_of(ax), [ax], 1
    height, width = figures.panel_shape(panels)
    size = 1.9 + width * max(0.2 + 0.62 * columns, 1.9), 0.3 + height * max(0.9 + 0.46 * rows, 2.0)
    figure = figures.new_figure(*size)
    return figure, [figure.add_subplot(height, width, place + 1) for place in range(panels)], width


def _draw(
    ax: Axes,
    places: Mapping[tuple[int, int], Outcome],
    shape: tuple[int, int],
    scale: ScalarMappable,
    is_dense: bool,
) -> None:
    values, diverged = np.full(shape, np.nan), np.full(shape, np.nan)
    for place, outcome in places.items():
        values[place], diverged[place] = outcome.mean, 1 if outcome.failure == "diverged" else np.nan
    values = np.clip(values, scale.norm.vmin, scale.norm.vmax)
    edges: dict[str, Any] = {"rasterized": True} if is_dense else {"edgecolors": "white", "linewidth": 0.8}
    ax.pcolormesh(values, norm=cast(Normalize, scale.norm), cmap=scale.cmap, **edges)
    if is_dense:
        ax.pcolormesh(diverged, cmap=ListedColormap([_DIVERGED]), vmin=0, vmax=1, **edges)
    for (row, column), outcome in () if is_dense else places.items():
        if outcome.failure:
            text = outcome.failure.replace(" ", "\n")
            look = {"color": _DIVERGED if outcome.failure == "diverged" else "0.3", "style": "italic"}
        else:
            brightness = np.dot(scale.to_rgba(values[row, column])[:3], (0.3, 0.59, 0.11))
            text, look = _number(outcome.mean), {"color": "black" if brightness > 0.5 else "white"}
        size = 7 if outcome.failure else 8
        ax.text(column + 0.5, row + 0.5, text, look, ha="center", va="center", fontsize=size, in_layout=False)
    ax.invert_yaxis()
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0, labelsize=figures.SMALL)


def _number(value: float) -> str:
    if value == 0 or 100 <= abs(value) < 1e5:
        return f"{value:.0f}"
    if 0.01 <= abs(value) < 100:
        return f"{value:#.3g}" if abs(value) < 1 else f"{value:.3g}"
    digits, _, exponent = f"{value:.1e}".partition("e")
    return f"{digits}e{int(exponent)}"


def _label_axis(axis: mpl.axis.Axis, grid: Grid, paths: Factor, cells: Sequence[Cell], named: int) -> None:
    if not named or not paths:
        axis.set_ticks([])
        return
    places = layout.evenly_spaced(len(cells), named)
    cells = [cells[place] for place in places]
    texts = [
        cell.labels[paths[0]] if len(paths) == 1 else layout.caption(grid, cell, paths) for cell in cells
    ]
    figures.name_ticks(axis, places + 0.5, texts, slant=30 if max(map(len, texts)) > 8 else 0)
    if len(paths) == 1:
        axis.set_label_text(layout.path_name(grid, paths[0], long=True), parse_math=False)


def _colour_bar(figure: Figure, axes: Sequence[Axes], scale: ScalarMappable, title: str, beyond: str) -> None:
    bar = figure.colorbar(scale, ax=axes, extend=beyond, pad=0.02, aspect=18)
    bar.set_label(title, parse_math=False)
    bar.outline.set_visible(False)
    bar.ax.tick_params(which="both", labelsize=figures.SMALL)
    low, high = bar.ax.get_ylim()
    if isinstance(scale.norm, LogNorm) and math.log10(high / low) < 2.5 and high / low > 4:
        bar.ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        bar.ax.yaxis.set_minor_formatter(NullFormatter())


def _footnote(grid: Grid, last: int) -> str:
    counts = [len(cell.results) for cell in grid.cells]
    averaged = [captions.seeds_text(counts)] if max(counts) > 1 else []
    averaged += [f"the last {last} evaluations"] if last > 1 else []
    sentences = [f"Mean of {' and '.join(averaged)}."] if averaged else []
    return " ".join([*sentences, captions.caption(grid)]).strip()
