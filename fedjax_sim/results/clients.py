"""A run's results for each client, as columns."""

import collections
import math
import operator
from typing import Any, cast

import jax
import numpy as np

from fedjax_sim.algorithms.base import Server
from fedjax_sim.core import trees
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.problem import ALONE
from fedjax_sim.engine.layout import Layout
from fedjax_sim.models.network import Weights
from fedjax_sim.results.ending import Ending, on_one_device
from fedjax_sim.results.metrics import Metrics, headline, is_maximized
from fedjax_sim.stages.personal import client_models
from fedjax_sim.stages.plan import Learner
from fedjax_sim.tasks.supervised.clients import score_clients
from fedjax_sim.tasks.supervised.problem import SupervisedProblem
from fedjax_sim.tasks.supervised.schema import plain_column

Columns = dict[str, np.ndarray]
_SHARED_MODEL_LANES = 64


class Scorer:
    """Scores runs in turn. Those that follow one of their kind reuse its learner, with the data in place."""

    _first: Ending | None = None

    def on_own_examples(self, ending: Ending) -> Columns:
        """Each client's model on its own examples. Clients never seen in training come last."""
        if self._first is None or not _share_a_learner(self._first, ending):
            self._learner, self._first = jax.device_put(ending.learner), ending
        first, arrays = self._first, ending.arrays
        server, kept = first.state
        if ending is not first:
            own = trees.restored((arrays.params, arrays.statistics), (server.params, server.statistics))
            server = Server(own[0], statistics=own[1])
        learner, holders = first.learner, first.task.dataset().test_clients
        score = on_one_device(_scores, 1 if learner.algorithm._is_personal else _SHARED_MODEL_LANES)
        losses, tested, margins = score(self._learner, server, kept, np.int32(arrays.rounds_done))
        columns = _clients(first, learner.num_clients if holders is None else holders.num_clients)
        with np.errstate(invalid="ignore"):
            found = {"train_loss": np.asarray(losses, float) / columns["train_examples"][: len(losses)]}
        if holders is not None:
            columns["test_examples"] = holders.sizes
            found |= {name: np.asarray(values) for name, values in tested.items()}
            if margins is not None:
                positive = cast(SupervisedProblem, learner.problem).test[1] == 1
                found["test_auc"] = _areas(np.asarray(margins), positive, holders.owners, len(holders.sizes))
        missing = np.full(len(columns["client"]) - len(losses), np.nan)
        return columns | {name: np.concatenate([one[: len(losses)], missing]) for name, one in found.items()}


def _share_a_learner(first: Ending, other: Ending) -> bool:
    """Where all clients use the server's model, the algorithm's arguments and the seed change no score."""
    algorithm = first.experiment.algorithm
    return (
        not (algorithm._is_personal or algorithm._splits_columns)
        and type(algorithm) is type(other.experiment.algorithm)
        and first.task == other.task
        and (all(map(operator.is_, first.schema, other.schema)) or first.schema.equals(other.schema))
    )


def on_all_examples(ending: Ending) -> Columns:
    """Each client's model on the whole test set."""
    kinds = ending.learner.problem.each_kind()
    if ending.task.dataset().x_test is None:
        raise InputError("No data was held out; give the task test data.")
    count, kinds = kinds[0].population.num_clients, jax.device_put(kinds)
    each = [_test_scores(kinds[k % len(kinds)], ending.weights_of(k)) for k in range(count)]
    return _clients(ending, count) | {name: np.array([one[name] for one in each], float) for name in each[0]}


def default_score(columns: Columns) -> str:
    """The column to rank clients by. Not AUC if that would leave out some, who may well fare worst."""
    if "test_auc" in columns and np.isnan(columns["test_auc"][columns["test_examples"] > 0]).any():
        return "test_accuracy"
    return headline([Metrics(columns)])


def worst_tenth(columns: Columns, name: str, maximize: bool | None) -> float:
    """The mean of a column over the tenth of the clients, rounded up, where it is worst."""
    values = Metrics(columns)[name]
    values = np.sort(values[~np.isnan(values)])[:: 1 if is_maximized(name, maximize) else -1]
    return float(values[: math.ceil(len(values) / 10)].mean()) if len(values) else math.nan


def _clients(ending: Ending, count: int) -> Columns:
    dataset = ending.task.dataset()
    assert dataset.clients is not None
    sizes, ids = dataset.clients.sizes, [plain_column(dataset.client_ids), plain_column(dataset.unseen_ids)]
    known = [some for some in ids if some is not None]
    return {
        "client": np.concatenate(known)[:count] if sum(map(len, known)) >= count else np.arange(count),
        "seen": np.arange(count) < len(sizes),
        "train_examples": np.concatenate([sizes, np.zeros(count - len(sizes), sizes.dtype)]),
    }


def _scores(learner: Learner, server: Any, clients: Any, this_round: jax.Array, layout: Layout) -> Any:
    problem, count = cast(SupervisedProblem, learner.problem), learner.num_clients
    if problem.test_holders is not None and not learner.algorithm._is_personal:
        count = len(problem.test_holders.offsets) - 1
    models = client_models(learner, server, clients, this_round, layout)
    scores = score_clients(problem, models, count, layout.lanes, layout.team)
    # JAX would sort the names of a plain dict.
    tested = collections.OrderedDict({} if scores.tallies is None else problem.goal.scores(scores.tallies))
    return scores.losses, tested, scores.margins


@jax.jit
@jax.default_matmul_precision("highest")
def _test_scores(problem: SupervisedProblem, weights: Weights) -> dict[str, jax.Array]:
    return problem.with_statistics(weights.statistics).test_scores(weights.params, ALONE)


def _areas(margins: np.ndarray, positive: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """Each client's AUC, from the ranks of its positive examples. NaN where it lacks a class."""
    import pandas as pd

    ranks = pd.Series(margins).groupby(owners).rank().to_numpy()
    ranked, positives, negatives = (
        np.bincount(owners, w, count) for w in (ranks * positive, positive, ~positive)
    )
    with np.errstate(invalid="ignore"):
        return (ranked - positives * (positives + 1) / 2) / (positives * negatives)
