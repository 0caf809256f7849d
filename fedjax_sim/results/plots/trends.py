"""A metric's last value against a swept path: a line through the cells, in panels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedjax_sim.results.grid import Cell, Grid, Paths
from fedjax_sim.results.plots import layout
from fedjax_sim.results.plots.legend import Band, add_legend, band_edges, curve_styles, reading_note
from fedjax_sim.results.plots.marks import Line, Marks, draw_crosses
from fedjax_sim.results.plots.overlays import Overlay, draw_overlays
from fedjax_sim.results.plots.panels import curve_panels, place_paths

# Numbers that span this factor get a logarithmic axis.
_WIDE = 20
_MOST_TICKS = 8
_MOST_NAMES = 30


def plot_trends(
    grid: Grid,
    y: str,
    roles: Mapping[str, Paths | None],
    *,
    logx: bool | None,
    logy: bool,
    band: Band,
    overlays: Sequence[Overlay],
    ax: Axes | None,
    on_screen: bool,
) -> Figure:
    """`roles` has the swept path `x`. Values that are not all numbers are spaced evenly, and not joined."""
    placed = place_paths(grid, roles, one_panel=ax is not None)
    xs, hues, cols, rows = (placed.get(role, ()) for role in ("x", "hue", "col", "row"))
    levels, numeric = layout.levels(grid, xs), layout.is_numeric(grid, xs)
    places = {key: cell.settings[xs[0]] if numeric else n for n, (key, cell) in enumerate(levels.items())}
    names = layout.path_name(grid, xs[0], long=True), layout.metric_name(y)
    figure, panels = curve_panels(grid, cols, rows, names, ax, on_screen)
    styles = curve_styles(grid, hues, None, len(ax.lines) if ax is not None else 0)
    for style in styles.values():
        style.update(marker=style["marker"] or "o", linestyle=style["linestyle"] if numeric else "none")
    marks = {key: Marks() for key in panels}
    crosses: dict[tuple[str, ...], list[Any]] = {key: [] for key in panels}
    lines = grid.groups(rows + cols + hues)
    for cells in lines.values():
        points = sorted(((places[cell.key(xs)], cell) for cell in cells), key=lambda point: point[0])
        key, style = cells[0].key(rows + cols), styles[cells[0].key(hues)]
        _add(marks[key], points, y, style, band)
        crosses[key] += [(x, 0, style["color"]) for x, cell in points if cell.diverged]
    ticks = list(places.values())
    if logx is None:
        logx = min(ticks) > 0 and max(ticks) >= _WIDE * min(ticks)
    for key, panel in panels.items():
        marks[key].draw(panel, len(lines))
        draw_crosses(panel, crosses[key], transform=panel.get_xaxis_transform())
        draw_overlays(panel, overlays)
        panel.set_xscale("log" if logx and numeric else "linear")
        panel.set_yscale("log" if logy else "linear")
        if not numeric:
            cells, named = list(levels.values()), layout.spread(len(levels), _MOST_NAMES)
            texts = [layout.caption(grid, cells[place], xs) for place in named]
            panel.set_xticks(named, texts, rotation=20, ha="right", parse_math=False)
        elif len(ticks) <= _MOST_TICKS:
            panel.set_xticks(ticks, [key[0] for key in places])
            panel.set_xticks([], minor=True)
    note = f"At the end of each run.\n{reading_note(grid, band, 'bar')}".strip()
    add_legend(figure, list(panels.values()), list(styles.values()), own=ax is None, note=note)
    return figure


def _add(
    marks: Marks, points: Sequence[tuple[float, Cell]], y: str, style: Mapping[str, Any], band: Band
) -> None:
    """A cell with a diverged seed leaves a gap."""
    means = []
    for x, cell in points:
        finals = cell.final(y)
        means.append(finals.mean())
        if band and len(finals) > 1 and not cell.diverged:
            marks.bars.append((x, *band_edges(finals, band), style["color"]))
    marks.lines.append(Line(np.array([x for x, _ in points]), np.array(means), style, 1.6))
