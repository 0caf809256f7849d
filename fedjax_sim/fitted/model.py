"""A trained model that can be applied to new rows."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from optax.tree_utils import tree_cast

from fedjax_sim.core import trees
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.programs import Program, one_call
from fedjax_sim.data.columns import unpacked
from fedjax_sim.fitted import export
from fedjax_sim.models.network import Model, Network, Weights, Wrapper
from fedjax_sim.tasks.supervised.base import Supervised
from fedjax_sim.tasks.supervised.schema import Schema


@dataclasses.dataclass(frozen=True, eq=False)
class FittedModel:
    """A whole model, with the preprocessing that it was trained behind.

    Attributes:
        params: its parameters, as dicts and lists of NumPy arrays, with any frozen ones and with LoRA merged.
        statistics: its other variables, such as BatchNorm's running statistics, or None.
    """

    _task: Supervised
    _schema: Schema
    _problem: Any
    _weights: Weights
    _client: Any = None
    # The run's guarantee, and whether the weights are a client's own, which that does not cover.
    _privacy: Mapping[str, Any] | None = None
    _is_own: bool = False

    @property
    def _meaning(self) -> dict[str, Any]:
        return self._schema.meaning()

    @property
    def _plain(self) -> Network:
        """The network that takes the whole weights."""
        network = self._problem.networks[0]
        while isinstance(network, Wrapper):
            network = network.inner
        return network

    @functools.cached_property
    def _whole(self) -> Weights:
        whole = self._problem.networks[0].whole(self._weights)
        if any(start.has_lora and start._has_user_code for start in self._task._starts):
            self._require_same_outputs(whole)
        return whole

    def _require_same_outputs(self, whole: Weights) -> None:
        """LoRA adds to a layer's outputs, which merging matches only if nothing else touches its kernel."""
        plain, rng = self._plain, np.random.default_rng(0)
        x = jax.tree.map(
            lambda one: rng.uniform(0, 2, (2, *one.shape[1:])).astype(one.dtype),
            unpacked(self._schema.example),
        )
        with one_call():
            adapted = _outputs(self._problem, self._weights, x)
            merged = _outputs(self._problem.replace(networks=(plain,)), tree_cast(whole, float), x)
        if abs(merged - adapted).max() > 1e-3 * abs(adapted).max():
            raise InputError(
                f"Merging LoRA would change the outputs of {plain.name}, which normalises an adapted kernel "
                "or uses it outside its layer; leave that layer out of targets, or use predict and "
                "result.params."
            )

    @property
    def params(self) -> Any:
        return trees.plain(self._whole.params)

    @property
    def statistics(self) -> Any:
        return trees.plain(self._whole.statistics)

    @property
    def classes(self) -> np.ndarray | None:
        """The label that each column of probabilities stands for."""
        return self._task._classes(self._schema)

    def predict(self, rows: Any, *, probabilities: bool = False) -> np.ndarray:
        """A prediction for each row: a label as the data wrote it, a number, a mask, or the next word.

        Args:
            rows: new examples in the form of the data's own, such as a table, an array or a list of texts.
            probabilities: give each of `classes`' probability, on the last axis.
        """
        x = self._task.inputs(self._schema, rows, self._client)
        with one_call():
            batches = self._in_batches(_outputs, x)
            return np.concatenate([self._task.decode(self._schema, *one, probabilities) for one in batches])

    def _probabilities(self, x: np.ndarray) -> np.ndarray:
        """For examples that are already as the model takes them."""
        with one_call():
            return np.concatenate([outputs for _, outputs in self._in_batches(_probabilities, x)])

    def _in_batches(self, program: Program, x: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some rows at a time, with their outputs."""
        # Batches of a few sizes share a few programs.
        width = min(self._problem.shape.rows, 1 << (len(x) - 1).bit_length())
        for first in range(0, len(x), width):
            batch = x.take(range(first, first + width), 0, mode="clip")
            outputs = np.asarray(program(self._problem, self._weights, unpacked(batch)))
            if np.isnan(outputs).any():
                raise InputError(
                    f"The model gives NaN for row {first + np.argwhere(np.isnan(outputs))[0, 0]}; check that "
                    "the run did not diverge, and that the row has no token that training lacked."
                )
            yield batch[: len(x) - first], outputs[: len(x) - first]

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> pathlib.Path:
        """Writes the weights and the preprocessing to one file, which needs neither this package nor pickle.

        Args:
            path: a name that ends with .npz, or with .safetensors, which needs the extra "pretrained".
            overwrite: whether to replace a file of that name.
        """
        file, model = export.destination(path, overwrite), self._task.model
        name, fitted = self._problem.networks[0].name, self._task._fitted_in(self._schema)
        is_ours = isinstance(model, Model) and not model._has_user_code and type(model).__name__ == name
        about = {
            "task": type(self._task).__name__,
            "model": repr(model) if is_ours else name,
            "client": None if self._client is None else str(self._client),
            "privacy": self._privacy and export.privacy_entry(self._privacy, fitted, self._is_own),
        }
        export.write(file, export.contents(self._whole, self._schema, self._client, about))
        return file

    def as_nnx(self) -> Any:
        """For a model that was given in NNX: a new module with these weights, in evaluation mode."""
        return self._plain.as_nnx(jax.tree.map(jnp.asarray, self._whole))

    def __repr__(self) -> str:
        return f"FittedModel({self._problem.networks[0].name}, {trees.count(self.params):,} parameters)"


@Program
@jax.default_matmul_precision("highest")
def _outputs(problem: Any, weights: Weights, x: jax.Array) -> jax.Array:
    return problem.with_statistics(weights.statistics).outputs(weights.params, x)


@Program
@jax.default_matmul_precision("highest")
def _probabilities(problem: Any, weights: Weights, x: jax.Array) -> jax.Array:
    return problem.goal.probabilities(problem.with_statistics(weights.statistics).outputs(weights.params, x))
