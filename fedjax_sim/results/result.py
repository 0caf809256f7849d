"""`Result`: the run that `fs.run` gives back, and the plain data that it is saved as."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np

from fedjax_sim.core.description import Encoder
from fedjax_sim.core.errors import InputError, brief
from fedjax_sim.fitted import clients, clinical
from fedjax_sim.fitted.final_state import Arrays, FinalState
from fedjax_sim.fitted.model import FittedModel
from fedjax_sim.results.described import UnreadExperiment, describe, value_at, without_data
from fedjax_sim.results.grid import Cell, Grid
from fedjax_sim.results.metrics import Metrics, default_score, headline, worst_tenth
from fedjax_sim.results.tuning import Goal
from fedjax_sim.storage import folder, records
from fedjax_sim.tasks.supervised.schema import Schema

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from fedjax_sim.experiment import Experiment
    from fedjax_sim.results.plots.overlays import Overlay

Status = Literal["finished", "diverged", "interrupted", "stopped"]
# With more clients, a saved run has no table of them.
MAX_SAVED_CLIENTS = 100_000
# With more classes, that table has no column for each.
_MAX_SAVED_CLASSES = 20
# The attributes that are saved as JSON, and those in `params.npz`.
_FACTS = ("status", "rounds_done", "diverged_round", "notes", "environment")
_MODEL = ("params", "average_params", "statistics")


class State(NamedTuple):
    """What was kept beside the model when the run ended. `residuals` are the clients' error feedback.

    `statistics` are those of the layers that clients keep private.
    """

    server: Any
    clients: Any
    residuals: Any = None
    statistics: Any = None


class Result:
    """One run of one experiment.

    Attributes:
        metrics: NumPy arrays of one length, by name. From the round where a run diverged, they hold NaN.
        params: the final model, as dicts and lists of NumPy arrays, or one array. Where only clients have
            whole models, it is what they exchange. It lacks frozen weights, which `model()` has.
        statistics: the model's other variables, such as BatchNorm's running statistics, or None.
        average_params: the averaged iterate, if the experiment kept one.
        state: the algorithm's `server` and `clients` state, and a compressor's `residuals`.
        status: "finished", "diverged", "interrupted", or "stopped" by a callback.
        diverged_round: the round in which the model stopped being finite, or None.
        rounds_done: how many rounds were run.
        seed: the experiment's seed.
        notes: sentences on what to bear in mind when reading the numbers.
        privacy: for a private run, its last ε with the δ, unit, relation and noise behind it; else None.
        environment: the versions, device and precision of the run.
    """

    def __init__(
        self,
        *,
        experiment: Experiment | UnreadExperiment,
        metrics: Mapping[str, np.ndarray],
        params: Any,
        state: Mapping[str, Any],
        average_params: Any = None,
        statistics: Any = None,
        details: Mapping[str, Any] | None = None,
        status: Status,
        diverged_round: int | None = None,
        rounds_done: int,
        notes: Iterable[str] = (),
        privacy: Mapping[str, Any] | None = None,
        environment: Mapping[str, Any],
    ) -> None:
        self._experiment = experiment
        unread = isinstance(experiment, UnreadExperiment)
        self.seed: int = experiment.description["seed"] if unread else experiment.seed  # type: ignore[union-attr]
        self.metrics = Metrics(zip(metrics, map(np.asarray, metrics.values()), strict=True))
        self.params = params
        self.average_params = average_params
        self.statistics = statistics
        self.state = State._make(map(state.get, State._fields))
        # The task's "schema", and the table of "clients" with its "client_extras" once it is worked out.
        self._details = dict(details or {})
        self.status = status
        self.diverged_round = None if diverged_round is None else int(diverged_round)
        self.rounds_done = int(rounds_done)
        self.notes = tuple(notes)
        self.privacy = None if privacy is None else dict(privacy)
        self.environment = dict(environment)

    @property
    def experiment(self) -> Experiment:
        """What was run. For a loaded run, raises `InputError` if that needs unsaved arrays or code."""
        given = self._experiment
        return given.value if isinstance(given, UnreadExperiment) else given

    @property
    def diverged(self) -> bool:
        """Whether the run blew up."""
        return self.status == "diverged"

    def __repr__(self) -> str:
        if self.diverged:
            return f"Result(diverged in round {self.diverged_round})"
        name = headline([self.metrics])
        last = "".join(f", {name}={value:.4g}" for value in self.metrics[name][-1:])
        for value in self.metrics.get("deployment_epsilon", [])[-1:]:
            last += f"; epsilon={value:.4g} is the deployment's, not this run's"
        return f"Result({self.status} after {self.rounds_done} round{'s' * (self.rounds_done != 1)}{last})"

    def to_dataframe(self) -> pd.DataFrame:
        """A row for each evaluation, and a column for each metric."""
        import pandas as pd

        return pd.DataFrame(dict(self.metrics))

    def predict(self, rows: Any, *, client: Any = None, probabilities: bool = False) -> np.ndarray:
        """Applies the final model, with its preprocessing, to new rows: `model(client).predict(...)`."""
        return self.model(client).predict(rows, probabilities=probabilities)

    def model(self, client: Any = None) -> FittedModel:
        """The server's final model, or that of the client with this id."""
        final = self._final_state()
        is_tuned = client is not None and final.is_tuned
        return (self._final_state(with_data=True) if is_tuned else final).model(client)

    def fit_client(
        self,
        x: Any,
        y: Any = None,
        *,
        steps: int = 100,
        lr: float | None = None,
        layers: str | type | Sequence[str | type] | None = None,
    ) -> FittedModel:
        """A model for a client that never took part, tuned on its examples with the run's local settings.

        Args:
            x, y: its rows and their labels.
            steps, lr: how many local steps to take, and their size if not the algorithm's.
            layers: those to train, by name or class. By default the algorithm's private ones, or else all.
        """
        named = layers if layers is None or isinstance(layers, str | type) else tuple(layers)
        return self._final_state(with_loss=True).newcomer(x, y, steps, lr, named)

    def per_client(
        self, test: Literal["own", "all"] = "own", *, counts: bool = False, intervals: bool = False
    ) -> pd.DataFrame:
        """A row for each client, with its sizes and its final model's scores.

        Args:
            test: whether to score it on the client's "own" test examples, or on "all".
            counts: whether to add `train_count_<label>` and `test_count_<label>` for each class.
            intervals: whether to add the 95% intervals of the accuracy and the AUC, over the draw of the
                test examples, as `test_accuracy_low`, `test_accuracy_high` and so on.
        """
        import pandas as pd

        return pd.DataFrame(self._client_columns(test, counts, intervals))

    def _client_columns(
        self, test: str, counts: bool = False, intervals: bool = False
    ) -> dict[str, np.ndarray]:
        if test not in ("own", "all"):
            raise InputError(f"test cannot be {brief(test)}; give it 'own' or 'all'.")
        if (counts or intervals) and not clinical.has_classes(self._schema()):
            raise InputError("counts and intervals need one class for each example; leave them out.")
        columns = self._clients() if test == "own" else clients.on_all_examples(self._final_state(True))
        if not (counts or intervals):
            return columns
        classes = self._details["schema"]["classes"]
        if test == "all":
            extras = clinical.extras_on_all(self._final_state(True), len(columns["client"]), counts)
        else:
            extras = self._client_extras(counts, intervals and "test_auc" in columns and len(classes) == 2)
        more = clinical.interval_columns(columns, extras) if intervals else {}
        more |= clinical.count_columns(extras["counts"], classes) if counts else {}
        for name in more.keys() & columns.keys():
            raise InputError(f"Your metric has the column {name!r} already; give it another name.")
        return columns | more

    def _client_extras(self, with_counts: bool, with_variance: bool) -> dict[str, np.ndarray]:
        """Only what was not kept, as by an earlier version or for very many classes, needs the data."""
        extras = self._details.get("client_extras") or {}
        if (with_counts and "counts" not in extras) or (with_variance and "variance" not in extras):
            final = self._final_state(with_data=True)
            extras = clients.Scorer().on_own_examples(final).extras
            extras |= {"counts": clinical.class_counts(final)} if with_counts else {}
        return extras

    def worst_tenth(self, y: str | None = None, *, maximize: bool | None = None) -> float:
        """The mean of a column of `per_client` over the tenth of the clients where it is worst.

        With two classes the default is AUC if every client with test examples has one, and else accuracy.
        """
        columns = self._clients()
        return worst_tenth(columns, y or default_score(columns), maximize)

    def _clients(self, scorer: clients.Scorer | None = None) -> dict[str, np.ndarray]:
        if self._details.get("clients") is None:
            table = (scorer or clients.Scorer()).on_own_examples(self._final_state(with_data=True))
            self._details |= {"clients": table.columns, "client_extras": table.extras}
        return self._details["clients"]

    @property
    def _meaning(self) -> dict[str, Any]:
        return Schema(**schema).meaning() if (schema := self._details.get("schema")) else {}

    @property
    def _is_partial(self) -> bool:
        """Whether the model has frozen weights, which `params` lacks."""
        return "frozen" in (self._details.get("schema") or {}).get("fitted", ())

    def _schema(self) -> Schema:
        if self._details.get("schema") is None:
            raise InputError(
                "This run's task has no model to apply to rows; use a task such as Classification, or read "
                "result.params."
            )
        return Schema(**self._details["schema"])

    def _final_state(self, with_data: bool = False, with_loss: bool = False) -> FinalState:
        schema = self._schema()
        is_personal = bool(self._details.get("personal", False))
        with_init = self._is_partial or is_personal
        experiment = (
            self.experiment
            if with_data
            else without_data(self._experiment, with_loss, is_personal, with_init)
        )
        privacy = self.privacy
        if privacy and value_at(self._experiment, "task.init") is not None:
            privacy = privacy | {"not_covered": ["the first weights, from init"]}
        arrays = Arrays(self.params, self.statistics, self.state, self.rounds_done, self.metrics, privacy)
        return FinalState(experiment, schema, arrays)

    def rounds_to_target(
        self, y: str, target: float, *, x: str = "round", maximize: bool | None = None
    ) -> float | None:
        """The value of `x` at the first evaluation where `y` is as good as `target`; None if there is none.

        Args:
            y: the metric.
            target: the value to reach.
            x: `round`, or another running total such as `steps` or `bytes_up`.
            maximize: whether more of `y` is better. By default only for accuracy and its like.
        """
        return Goal.of(Grid([self], [{}]), y, target, x, maximize).cost(self)

    def plot(
        self,
        y: str | None = None,
        *,
        x: str = "round",
        logx: bool = False,
        logy: bool | None = None,
        target: float | None = None,
        overlay: Overlay | Sequence[Overlay] = (),
        ax: Axes | None = None,
        label: str | None = None,
    ) -> Figure:
        """Draws `y` against `x`. The arguments are those of `Sweep.plot`, and the legend's `label`."""
        from fedjax_sim.results.plots.curves import plot_curves

        grid = Grid([self], [{}])
        return plot_curves(
            grid, y, x=x, logx=logx, logy=logy, target=target, overlay=overlay, ax=ax, label=label
        )

    def plot_calibration(self, *, bins: int = 10, client: Any = None, ax: Axes | None = None) -> Figure:
        """Draws how often the final model's chances come true on the test set, and for each of a few clients.

        With two classes the chance is that of the second, and with more that of the likeliest.

        Args:
            bins: the most groups to sort the examples into by their chance. Each has about ten or more.
            client: the id of the only client to show.
            ax: your own axes, for a single panel.
        """
        from fedjax_sim.results.plots.calibration import plot_calibration

        return plot_calibration(self._final_state(with_data=True), bins, client, ax)

    def save(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, save_arrays: bool = False
    ) -> pathlib.Path:
        """Writes the run to a folder that `fs.load` reads, and returns the folder.

        Args:
            path: the folder, which is made if need be.
            overwrite: whether to replace an earlier run there.
            save_arrays: whether to save your own data too, and not just its fingerprint.
        """
        return records.save(folder.claim(path, overwrite), self._record(), save_arrays)

    def _of_cell(self, cell: Cell) -> Result:
        """The runs of its one cell, as for a sweep."""
        return self

    def _saved_table(self) -> pd.DataFrame:
        """`per_client`, with the further columns that need no more scoring and are not too many."""
        extras, schema = self._details.get("client_extras"), self._schema()
        if extras is not None and clinical.has_classes(schema):
            counts = "counts" in extras and schema.num_classes <= _MAX_SAVED_CLASSES
            with contextlib.suppress(InputError):
                return self.per_client(counts=counts, intervals="test_accuracy" in self._clients())
        return self.per_client()

    def _record(self) -> records.Record:
        encoder, table = Encoder(), self._saved_table() if score_clients([self]) else None
        contents = {"kind": "run", "experiment": describe(self._experiment, encoder), **facts_of(self)}
        draw = functools.partial(saved_figure, Grid([self], [{}]))
        return records.Record(contents, [trees_of(self)], encoder.arrays, self.to_dataframe(), table, draw)


def facts_of(result: Result) -> dict[str, Any]:
    """What `experiment.json`, or a ledger, says of one run."""
    facts = {name: getattr(result, name) for name in ("seed", *_FACTS)}
    return facts if result.privacy is None else facts | {"privacy": result.privacy}


def trees_of(result: Result) -> dict[str, Any]:
    """A result's arrays, by the file that they go in. A checkpoint holds the same."""
    model = {name: getattr(result, name) for name in _MODEL} | {"details": result._details}
    return {folder.METRICS: dict(result.metrics), folder.PARAMS: model, folder.STATE: result.state._asdict()}


def result_of(facts: Any, experiment: Experiment | UnreadExperiment, trees: Mapping[str, Any]) -> Result:
    """The inverse of `facts_of` and `trees_of`."""
    if facts["status"] not in get_args(Status):
        raise ValueError(f"no run has the status {brief(facts['status'])}")
    given = {name: facts[name] for name in _FACTS} | {"privacy": facts.get("privacy")}
    given |= {name: tree for name, tree in trees[folder.PARAMS].items() if name in (*_MODEL, "details")}
    return Result(experiment=experiment, metrics=trees[folder.METRICS], state=trees[folder.STATE], **given)


def score_clients(results: Sequence[Result]) -> bool:
    """Works out runs' tables of clients where it can, and says whether all that did not diverge have one.

    The tables are saved, since they cannot be made later without the data. Runs go task by task, so that
    each one's data is dealt and placed once.
    """
    by_task: dict[object, list[Result]] = {}
    sound = [result for result in results if not result.diverged]
    for result in sound:
        schema, is_live = result._details.get("schema"), not isinstance(result._experiment, UnreadExperiment)
        if schema is None or not is_live or schema["num_clients"] > MAX_SAVED_CLIENTS:
            continue
        # With a pretrained model, scoring every row can take far longer than a run that scored a sample.
        if not (schema["fitted"].keys() & {"frozen", "tokenizer"} and result.experiment.task.eval_examples):  # type: ignore[attr-defined]
            by_task.setdefault(result.experiment.task, []).append(result)
    scorer = clients.Scorer()
    for result in itertools.chain(*by_task.values()):
        # It runs a user's code, and nothing that goes wrong in it may lose the run.
        with contextlib.suppress(Exception):
            result._clients(scorer)
    return bool(sound) and all(result._details.get("clients") is not None for result in sound)


def saved_figure(grid: Grid) -> Figure:
    """The default plot, off the screen."""
    from fedjax_sim.results.plots.curves import plot_curves

    return plot_curves(grid, None, on_screen=False)
