"""The panels of a figure of curves."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedjax_sim.core.errors import InputError
from fedjax_sim.results.grid import Grid, Paths
from fedjax_sim.results.plots import figures, layout
from fedjax_sim.results.plots.layout import Factor


def place_paths(grid: Grid, given: Mapping[str, Paths | None], one_panel: bool) -> dict[str, Factor]:
    """The paths by role. Those not given fill "hue", "col" and "row", so that no two cells end up alike.

    Where that would make too many panels, the paths with many values set the colour.
    """
    if one_panel and (given["col"] or given["row"]):
        raise InputError("One Axes cannot hold several panels; leave out either ax, or col and row.")
    placed = layout.chosen(grid, given)
    factors = layout.free_factors(grid, placed)
    # Algorithms are what a reader compares, so they share a panel.
    factors.sort(key=lambda factor: not {"algorithm", "experiment"} & set(factor))
    roles = [role for role in (("hue",) if one_panel else ("hue", "col", "row")) if role not in placed]
    if "hue" in roles and _panels(grid, factors[1:3]) > figures.MAX_PANELS:
        factors.insert(0, factors.pop(max(range(len(factors)), key=lambda at: len(grid.groups(factors[at])))))
    for factor in factors:
        fits = _panels(grid, [placed.get("col", ()), placed.get("row", ()), factor]) <= figures.MAX_PANELS
        role = roles.pop(0) if roles and (roles[0] == "hue" or fits) else "hue"
        placed[role] = placed.get(role, ()) + factor
    return placed


def _panels(grid: Grid, factors: Iterable[Factor]) -> int:
    return math.prod(len(grid.groups(factor)) for factor in factors)


def curve_panels(
    grid: Grid, cols: Factor, rows: Factor, names: tuple[str, str], ax: Axes | None, on_screen: bool
) -> tuple[Figure, dict[tuple[str, ...], Axes]]:
    """Labelled axes that share their limits, by the labels at the row paths and then the column paths."""
    x, y = names
    if ax is not None:
        figure = figures.figure_of(ax)
        _label(ax, x, y)
        return figure, {(): ax}
    across, down = layout.levels(grid, cols), layout.levels(grid, rows)
    count = len(across) * len(down)
    figures.require_few_panels(count)
    height, width = (len(down), len(across)) if rows else figures.wrapped(count)
    size = (4.8, 3.4) if count == 1 else (0.7 + 2.6 * max(width, 1.5), 0.8 + 2.3 * height)
    figure = figures.new_figure(*size, on_screen)
    panels: dict[tuple[str, ...], Axes] = {}
    for place, (row_key, col_key) in enumerate(itertools.product(down, across)):
        first = next(iter(panels.values()), None)
        panel = panels[row_key + col_key] = figure.add_subplot(
            height, width, place + 1, sharex=first, sharey=first
        )
        is_lowest, is_leftmost = place + width >= count, place % width == 0
        _label(panel, x if is_lowest else "", y if is_leftmost else "")
        panel.tick_params(which="both", labelbottom=is_lowest, labelleft=is_leftmost)
        titles = layout.caption(grid, down[row_key], rows), layout.caption(grid, across[col_key], cols)
        panel.set_title(textwrap.fill(", ".join(filter(None, titles)), 34), fontsize=10, parse_math=False)
    return figure, panels


def _label(ax: Axes, x: str, y: str) -> None:
    figures.tidy(ax)
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
