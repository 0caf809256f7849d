"""A supervised task as the compiled loop sees it: networks, examples, and an objective that scores them."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.errors import FlaxError
from optax import tree_utils

from fedjax_sim.core import trees
from fedjax_sim.core.errors import InputError, brief
from fedjax_sim.core.problem import Problem, Team, static
from fedjax_sim.core.streams import Stream
from fedjax_sim.engine.rewriting import mappable
from fedjax_sim.models.network import Layer, Network, Seen, Training, Weights, could_be_tokens
from fedjax_sim.tasks.examples import ExampleProblem
from fedjax_sim.tasks.supervised.objective import Objective


class Holders(struct.PyTreeNode):
    """An `Assignment` of the test examples, on a device. The first `seen` are those of clients that train."""

    index: Any
    offsets: Any
    seen: int = static()


def as_validation(metrics: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """The test metrics of a `validating` problem, under their own names."""
    return {name.replace("test_", "val_", 1): value for name, value in metrics.items()}


class SupervisedProblem(ExampleProblem, kw_only=True):
    """`examples` and `test` are pairs (x, y). Its methods use the first of `networks`.

    Attributes:
        statistics: those that `with_statistics` gave the network.
        validation: None, or the `test` and `test_holders` of the validation examples.
    """

    networks: tuple[Network, ...]
    goal: Objective
    with_gradient: bool = static(False)
    local_dtype: str | None = static(None)
    test: Any = None
    test_holders: Holders | None = None
    statistics: Any = None
    validation: dict[str, Any] | None = None

    def validating(self) -> "SupervisedProblem":
        """The problem that is tested on the validation examples."""
        assert self.validation is not None
        return self.replace(**self.validation, validation=None)

    @property
    def num_architectures(self) -> int:
        return len(self.networks)

    def with_architecture(self, kind: int) -> "SupervisedProblem":
        return self.replace(networks=self.networks[kind : kind + 1])

    @property
    def has_modes(self) -> bool:
        return self.networks[0].has_modes

    def with_statistics(self, statistics: Any) -> "SupervisedProblem":
        return self.replace(statistics=statistics)

    def init(self, stream: Stream) -> Any:
        weights = self._first_weights(stream)
        shape = self._output_shape(weights)
        shape_error = self.goal.shape_error(shape[1:], self.examples[1].shape[1:])
        if shape_error and (self.goal.loss is None or shape[:1] != (2,)):
            raise InputError(
                f"The model {self.networks[0].name} gives scores of the shape {shape[1:]} for an "
                f"example, but {shape_error}."
            )
        return weights.params

    def _output_shape(self, weights: Weights) -> tuple[int, ...]:
        """For a batch of two."""

        def outputs(weights: Weights, x: jax.Array) -> jax.Array:
            return self.with_statistics(weights.statistics).outputs(weights.params, x)

        return jax.eval_shape(outputs, weights, trees.take(self.examples[0], jnp.zeros(2, jnp.int32))).shape

    def width(self) -> int:
        """How many scores the model gives for each label."""
        shape = self._output_shape(jax.eval_shape(lambda: self._first_weights(Stream.of(0))))
        return shape[-1] if len(shape) > self.examples[1].ndim else 1

    def first_statistics(self, stream: Stream) -> Any:
        return self._first_weights(stream).statistics if self.keeps_statistics else None

    def layers(self) -> set[Layer]:
        """The model's layers that hold any weights."""
        found: set[Layer] = set()

        def traced() -> Weights:
            weights = self._first_weights(Stream.of(0))
            found.update(self.networks[0].layers(jax.random.key(0), _ones(self.examples[0])))
            return weights

        params, statistics = jax.eval_shape(traced)
        paths = [
            f"{path.removeprefix('batch_stats/')}/" for path in trees.names(params) + trees.names(statistics)
        ]
        return {one for one in found if any(path.startswith("/".join((*one.path, ""))) for path in paths)}

    def _first_weights(self, stream: Stream) -> Weights:
        network, x = self.networks[0], _ones(self.examples[0])
        with explained(network, x):
            weights = network.init(stream.key(), x)
        kinds = {jnp.result_type(leaf) for leaf in jax.tree.leaves(weights)}
        if not trees.count(weights.params):
            raise InputError(f"The model {network.name} has no parameters; give it a layer to train.")
        if not all(jnp.issubdtype(kind, jnp.floating) for kind in kinds):
            raise InputError(
                f"The model {network.name} has variables of the types {sorted(map(str, kinds))}, and only "
                "real numbers can be trained or averaged; make them floats, or plain attributes."
            )
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), weights)

    def _forward(
        self, params: Any, x: jax.Array, training: Training | None, seen: Seen | None = None
    ) -> tuple[jax.Array, Any]:
        network, x = self.networks[0], _as_input(x, jax.tree.leaves(params)[0].dtype)
        apply = network.apply if seen is None else functools.partial(network.watched, seen)
        with explained(network, x):
            outputs, statistics = apply(Weights(params, self.statistics), x, training)
        if not isinstance(outputs, jax.Array):
            found = brief(jax.tree.structure(outputs))
            raise InputError(f"The model {network.name} gives {found}; make it give one array.")
        return outputs.astype(float), statistics

    def outputs(self, params: Any, x: jax.Array) -> jax.Array:
        """The model's outputs in evaluation."""
        return self._forward(params, x, None)[0]

    def losses(self, params: Any, batch: Any) -> jax.Array:
        return self.goal.losses(self.outputs(params, batch[0]), batch[1])

    def forward(self, params: Any, batch: Any, training: Any, seen: Seen) -> tuple[Any, Any, Any]:
        training = training and Training(training[0].key(), training[1] > 0)
        outputs, statistics = self._forward(self._local(params), batch[0], training, seen)
        losses = self.goal.losses(outputs, batch[1]) + self.penalty(params)
        return losses, outputs, trees.cast_like(statistics, self.statistics)

    def batch_gradient(self, params: Any, batch: Any, weights: jax.Array) -> Any:
        return trees.cast_like(super().batch_gradient(self._local(params), batch, weights), params)

    def training_gradient(
        self, params: Any, batch: Any, weights: jax.Array, stream: Stream
    ) -> tuple[Any, Any]:
        def loss(params: Any) -> tuple[jax.Array, Any]:
            outputs, statistics = self._forward(params, batch[0], Training(stream.key(), weights > 0))
            return self.penalised(self.goal.losses(outputs, batch[1]), params, weights), statistics

        gradient = mappable(jax.grad(loss, has_aux=True))
        return trees.cast_like(gradient(self._local(params)), (params, self.statistics))

    def _local(self, params: Any) -> Any:
        """The parameters in the type that local gradients are computed in."""
        return tree_utils.tree_cast(params, self.local_dtype or float)

    def evaluate(self, params: Any, team: Team) -> dict[str, jax.Array]:
        metrics = self.objective(params, team, self.with_gradient)
        if self.validation is not None:
            metrics |= as_validation(self.validating().test_scores(params, team))
        return metrics if self.test is None else metrics | self.test_scores(params, team)

    def test_scores(self, params: Any, team: Team) -> dict[str, jax.Array]:
        """The metrics on the whole test set."""
        labels, team = self.test[1], dataclasses.replace(team, rows=self.shape.rows)
        tallies, margins, outputs = team.map_rows(functools.partial(self.tested, params), len(labels))
        return self.goal.metrics_of(tallies, margins, outputs, labels)

    def tested(self, params: Any, rows: jax.Array) -> tuple[dict[str, jax.Array], Any, Any]:
        """Some test examples' tallies, their margins, and their outputs if a `whole` score needs them."""
        x, y = trees.take(self.test, rows)
        outputs = self.outputs(params, x)
        return self.goal.tallies(outputs, y), self.goal.margins(outputs), outputs if self.goal.whole else None

    def pooled(self) -> Problem:
        pooled = super().pooled()
        return pooled.in_one_piece() if self.keeps_statistics else pooled  # type: ignore[attr-defined]

    def in_one_piece(self) -> "SupervisedProblem":
        """The problem with room for any client's examples in one batch, as batch statistics need."""
        largest = int(np.diff(self.offsets).max())
        return self.replace(shape=dataclasses.replace(self.shape, chunk=largest, largest=largest))


def _ones(x: Any) -> Any:
    # A real example could leak into the weights through an initialiser that reads it.
    return _as_input(jax.tree.map(lambda one: jnp.ones_like(one, shape=(1, *one.shape[1:])), x), float)


def blank_batch(x: Any) -> Any:
    """The shape and type of the batch that a model for these examples is initialised on."""
    return jax.eval_shape(_ones, x)


def _as_input(x: Any, dtype: Any) -> jax.Array:
    """A batch in the model's type. Integers may be tokens and stay integers, except bytes (pixels)."""
    return jax.tree.map(lambda one: one.astype(jnp.int32 if could_be_tokens(one.dtype) else dtype), x)


@contextlib.contextmanager
def explained(network: Network, x: jax.Array) -> Iterator[None]:
    """Turns an error inside a model into an `InputError` that names the batch's shape."""
    for_dicts = (KeyError, AttributeError) if isinstance(x, dict) else ()
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError, ArithmeticError, AssertionError, FlaxError, *for_dicts) as error:
        cause = str(error).strip().partition("\n")[0]
        if for_dicts:
            raise InputError(
                f"The model {network.name} fails on a batch that is the dict {jax.tree.map(jnp.shape, x)} "
                f"({type(error).__name__}: {cause}); fit it to those keys and shapes."
            ) from error
        raise InputError(
            f"The model {network.name} fails on a batch of {x.dtype} with the shape {x.shape} "
            f"({type(error).__name__}: {cause}); fit its layers to examples of the shape {x.shape[1:]}."
        ) from error
