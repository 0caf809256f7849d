"""A figure of how often the final model's stated chances come true."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve

from fedjax_sim.core import arguments
from fedjax_sim.core.errors import InputError, brief, suggest
from fedjax_sim.fitted import clients, held_out, intervals
from fedjax_sim.fitted.final_state import FinalState
from fedjax_sim.results.plots import figures
from fedjax_sim.results.plots.layout import short

# With more clients, only all together are shown.
_MAX_CLIENTS = 11
_FEWEST_IN_A_BIN = 10


def plot_calibration(final: FinalState, bins: int, client: Any, ax: Axes | None) -> Figure:
    """A panel for all test examples and, unless there is an `ax`, one for each of a few clients."""
    try:
        arguments.conform(bins, arguments.Count)
    except arguments.Mismatch:
        raise InputError(f"bins cannot be {brief(bins)}; give it a whole number of at least 1.") from None
    figure = None if ax is None else figures.figure_of(ax)
    claims = held_out.claims(final)
    panels = _panels(final, claims.owners, client, is_alone=ax is not None)
    axes: Sequence[Any] = [ax]
    if figure is None:
        rows, columns = figures.panel_shape(
            len(panels), -(-len(panels) // (3 if len(panels) in (5, 6) else 4))
        )
        side = 3.6 if len(panels) == 1 else 2.4
        figure = figures.new_figure(side * columns + 0.4, side * rows + 0.7)
        axes = [figure.add_subplot(rows, columns, number + 1) for number in range(len(panels))]
        figures.footnote(figure, "Bins hold about equal numbers of test examples; bars are 95% intervals.")
    top = 0.0
    for one, (title, chosen) in zip(axes, panels, strict=True):
        chances = claims.chances[chosen]
        top = max(top, _draw(one, chances, claims.came_true[chosen], bins))
        one.set_title(f"{title} (n = {len(chances):,})", fontsize=10, parse_math=False)
    classes = np.asarray(final.schema.classes).tolist()
    for one in axes:
        # Where a class is rare, all that happens is in a corner.
        limits = np.array([-0.03, 1.03]) * min(1, 1.1 * top)
        one.set(xlim=limits, ylim=limits)
        claim = (
            f"Chance of class {short(classes[1])}" if len(classes) == 2 else "Chance of the likeliest class"
        )
        one.set_xlabel(claim, parse_math=False)
        if ax is not None or one.get_subplotspec().is_first_col():
            one.set_ylabel("Observed share" if len(classes) == 2 else "Share correct")
    return figures.with_fonts_checked(figure)


def _panels(
    final: FinalState, owners: np.ndarray | None, client: Any, is_alone: bool
) -> list[tuple[str, Any]]:
    """Each panel's title, and which of the examples it shows."""
    everyone: list[tuple[str, Any]] = [("All clients", slice(None))]
    if owners is None:
        if client is not None:
            raise InputError("The data does not say whose the test examples are; leave client out.")
        return everyone
    ids, numbers = clients.ids(final, int(owners.max()) + 1), np.unique(owners)
    tested = dict(zip(map(str, ids[numbers].tolist()), numbers.tolist(), strict=True))
    if client is not None:
        if str(client) not in tested:
            advice = suggest(client, list(tested)[:30])
            raise InputError(f"No client {brief(client)} has test examples that were scored; {advice}")
        return [(f"Client {short(client)}", owners == tested[str(client)])]
    if is_alone or not 1 < len(tested) <= _MAX_CLIENTS:
        return everyone
    return everyone + [(f"Client {short(name)}", owners == number) for name, number in tested.items()]


def _draw(ax: Axes, chances: np.ndarray, came_true: np.ndarray, bins: int) -> float:
    """Returns the largest value that was drawn."""
    bins = max(1, min(bins, len(chances) // _FEWEST_IN_A_BIN))
    observed, stated = calibration_curve(came_true, chances, pos_label=True, n_bins=bins, strategy="quantile")
    # scikit-learn keeps its bins' sizes to itself, and ties make them unequal.
    edges = np.percentile(chances, np.linspace(0, 1, bins + 1) * 100)
    sizes = np.unique(np.searchsorted(edges[1:-1], chances), return_counts=True)[1]
    low, high = intervals.of_shares(observed * sizes, sizes)
    ax.plot(stated, observed, "o-", color=figures.PALETTE[0], markersize=4, linewidth=1.4, zorder=3)
    ax.vlines(stated, low, high, color=figures.PALETTE[0], linewidth=1, alpha=0.5)
    ax.plot([0, 1], [0, 1], color="0.45", linewidth=1, dashes=(5, 2.5))
    figures.style_axes(ax)
    return max(stated.max(), high.max())
