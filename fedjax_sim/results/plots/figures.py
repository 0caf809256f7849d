"""The look that all figures share. It is set on each figure, and never in Matplotlib's global settings."""

import math
from collections.abc import Iterable
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

from fedjax_sim.core.errors import InputError, brief

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
MAX_PANELS = 64
SMALL = 9


class _NotebookFigure(Figure):
    def _repr_html_(self) -> str | None:
        # A notebook calls this when it shows a cell's value, and would then show every open figure again.
        if "inline" in mpl.get_backend():
            import matplotlib.pyplot as plt

            plt.close(self)
        return super()._repr_html_()


def new_figure(width: float, height: float, on_screen: bool = True) -> Figure:
    """A figure of this size in inches. One that is only for a file stays out of pyplot."""
    engine = ConstrainedLayoutEngine(w_pad=0.07, h_pad=0.06)
    if not on_screen:
        return Figure(figsize=(width, height), layout=engine)
    import matplotlib.pyplot as plt

    return plt.figure(figsize=(width, height), layout=engine, FigureClass=_NotebookFigure)


def figure_of(ax: Any) -> Figure:
    """The figure that a user's axes are in."""
    if not isinstance(ax, Axes):
        raise InputError(f"ax cannot be {brief(ax)}; give it one Matplotlib Axes, as plt.subplots() makes.")
    return ax.get_figure(root=True)  # type: ignore[return-value]


def wrapped(panels: int) -> tuple[int, int]:
    """Rows and columns for this many panels, at most four to a row."""
    rows = math.ceil(panels / 4)
    return rows, math.ceil(panels / rows)


def require_few_panels(panels: int) -> None:
    if panels > MAX_PANELS:
        raise InputError(f"The figure would have {panels} panels; narrow the sweep with select() or best().")


def ordered_colours(count: int) -> list[Any]:
    """Colours from dark to light, for values in order."""
    return list(map(tuple, mpl.colormaps["viridis"](np.linspace(0.05, 0.85, count)).tolist()))


def tidy(ax: Axes) -> None:
    """Light axes that leave the ink to the data."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(True, color="0.92", linewidth=0.6)
    ax.set_axisbelow(True)
    ax.tick_params(labelsize=SMALL)


def literal(texts: Iterable[Text]) -> None:
    """Shows texts as they are typed, where `$` would else start a formula."""
    for text in texts:
        text.set_parse_math(False)


def footnote(figure: Figure, text: str) -> None:
    """Says under the figure how to read it."""
    if text:
        figure.supxlabel(
            text.replace("$", r"\$"), x=0.01, ha="left", fontsize=SMALL - 1, color="0.35", wrap=True
        )


def seeds_text(counts: Iterable[int]) -> str:
    """`8 seeds`, or `3 to 8 seeds`."""
    distinct = sorted(set(counts))
    return f"{distinct[0]} seeds" if len(distinct) == 1 else f"{distinct[0]} to {distinct[-1]} seeds"
