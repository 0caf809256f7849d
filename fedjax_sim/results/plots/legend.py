"""How each curve looks, and the legend and footnote that explain it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedjax_sim.results.grid import Grid
from fedjax_sim.results.plots import figures, layout
from fedjax_sim.results.plots.marks import CROSS, MARKERS

Band = Literal["range", "sd"] | None

BANDS = {"range": "; {}: lowest to highest", "sd": "; {}: ± 1 sd", None: ""}
_LINES: tuple[Any, ...] = ("-", (0, (1, 1)), (0, (5, 1, 1, 1)), (0, (3, 1, 1, 1, 1, 1)))
_LEGEND_ROWS = 14
_MOST_ENTRIES = 3 * _LEGEND_ROWS
_SAMPLE = 10


def curve_styles(
    grid: Grid, hues: Sequence[str], label: str | None, drawn: int
) -> dict[tuple[str, ...], dict[str, Any]]:
    """The colour, line and label for each combination of the hue paths.

    Too many for a legend get colours in order, and only an evenly spaced sample gets labels.
    """
    levels = layout.levels(grid, hues)
    is_crowded = len(levels) > _MOST_ENTRIES
    named = layout.spread(len(levels), _SAMPLE if is_crowded else len(levels))
    if is_crowded or (layout.is_numeric(grid, hues) and len(levels) > 1):
        looks = [(_LINES[0], (colour, "")) for colour in figures.ordered_colours(len(levels))]
    else:
        markers = MARKERS if len(levels) > 1 else [""] * len(MARKERS)
        cycle = itertools.cycle(itertools.product(_LINES, zip(figures.PALETTE, markers, strict=True)))
        looks = list(itertools.islice(cycle, drawn, drawn + len(levels)))
    return {
        key: {
            "color": colour,
            "linestyle": line,
            "marker": marker,
            "markersize": 4,
            "label": (label or layout.caption(grid, cell, hues) or None) if place in named else None,
        }
        for place, ((key, cell), (line, (colour, marker))) in enumerate(
            zip(levels.items(), looks, strict=True)
        )
    }


def band_edges(values: np.ndarray, band: Band) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper edge, for values with a row for each seed."""
    if band == "sd":
        mean, spread = values.mean(axis=0), values.std(axis=0, ddof=1)
        return mean - spread, mean + spread
    return values.min(axis=0), values.max(axis=0)


def reading_note(grid: Grid, band: Band, drawn_as: Literal["band", "bar"] = "band") -> str:
    counts = [len(cell.results) for cell in grid.cells if not cell.diverged]
    spread = BANDS[band].format(drawn_as)
    sentences = [f"Mean of {figures.seeds_text(counts)}{spread}."] if max(counts, default=0) > 1 else []
    if drawn_as == "band" and any(cell.diverged and len(cell.results) > 1 for cell in grid.cells):
        sentences.append("Thin lines: single seeds, where any diverged.")
    if grid.tuned:
        names = " and ".join(layout.path_name(grid, path) for path in grid.tuned)
        sentences.append(f"Best {names} for each curve.")
    if any(cell.interrupted for cell in grid.cells):
        sentences.append("Interrupted before the last round.")
    return "\n".join(sentences)


def add_legend(
    figure: Figure, axes: Sequence[Axes], styles: Sequence[Mapping[str, Any]], own: bool, note: str
) -> None:
    lines = [line for ax in axes for line in ax.lines]
    entries = {style["label"]: Line2D([], [], linewidth=1.6, **style) for style in styles if style["label"]}
    # Matplotlib names a line that has no label `_child` and a number.
    others = {str(line.get_label()): line for line in lines if not str(line.get_label()).startswith("_child")}
    entries = {**entries, **others, **entries} if own else {**others, **entries}
    if any(mark.get_gid() == "diverged" for ax in axes for mark in ax.get_children()):
        entries["diverged"] = Line2D([], [], color="0.25", **CROSS)
    if len(styles) > _MOST_ENTRIES:
        note = f"{note}\nThe legend names {_SAMPLE} of {len(styles):,} colours, in order.".strip()
    options: dict[str, Any] = {"frameon": False, "fontsize": figures.SMALL}
    if not own:
        if entries or note:
            options.update(title=note, title_fontsize=figures.SMALL - 2, alignment="left")
            legend = axes[0].legend(list(entries.values()), list(entries), **options)
            figures.literal([*legend.get_texts(), legend.get_title()])
        return
    if entries:
        columns = math.ceil(len(entries) / (_LEGEND_ROWS * figure.get_figheight() / 3.2))
        legend = figure.legend(
            list(entries.values()), list(entries), loc="outside right center", ncols=columns, **options
        )
        figures.literal(legend.get_texts())
        figure.set_figwidth(figure.get_figwidth() + legend.get_window_extent().width / figure.dpi)
    figures.footnote(figure, note.replace("\n", " "))
