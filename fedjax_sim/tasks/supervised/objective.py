"""A supervised task's loss and scores, as functions of a model's outputs and the labels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fedjax_sim.core import trees
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.problem import static
from fedjax_sim.tasks.supervised.scores import SCORES, Answers, area_under_curve

Tallies = dict[str, Any]
OfExample = Callable[[Any, Any], Any]


class Objective(struct.PyTreeNode, kw_only=True):
    """A task's loss and scores. A score is a ratio of sums of tallies, so those serve any group of examples.

    Attributes:
        loss, metrics: a user's own, as functions of one example's outputs and label.
        whole: the scores of a whole set, each the name of one of `SCORES` or a user's function.
    """

    loss: OfExample | None = static(None)
    metrics: tuple[tuple[str, OfExample], ...] = static(())
    whole: tuple[tuple[str, str | OfExample], ...] = static(())

    def shape_error(self, shape: tuple[int, ...], label: tuple[int, ...]) -> str | None:
        """What is wrong, and the fix, if an example's outputs cannot have this shape."""
        raise NotImplementedError

    def default_losses(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """Each example's loss, unless the user has given one."""
        raise NotImplementedError

    def counts(self, outputs: jax.Array, y: jax.Array) -> Tallies:
        """For each example, the numbers that `ratios` needs the sums of."""
        raise NotImplementedError

    def ratios(self, sums: Tallies) -> Tallies:
        """The task's scores, with its headline first."""
        raise NotImplementedError

    def margins(self, outputs: jax.Array) -> jax.Array | None:
        """With two classes, how much each example favours the second."""
        return None

    def in_label_units(self, values: jax.Array) -> jax.Array:
        """Outputs or labels in the user's units."""
        return values

    def answers(self, outputs: Any, y: Any) -> Answers:
        """What `SCORES` need, in a task with classes."""
        raise NotImplementedError

    def whole_scores(self, outputs: Any, y: Any) -> Tallies:
        """The `whole` metrics of some examples, which may be NumPy's arrays."""
        is_sound = abs(outputs).max() < np.inf

        def score(name: str, function: str | OfExample) -> Any:
            if isinstance(function, str):
                return SCORES[function](self.answers(outputs, y)) * is_sound / is_sound
            return _of_all(function, name, self.in_label_units(outputs), self.in_label_units(y))

        return {f"test_{name}": score(name, function) for name, function in self.whole}

    def losses(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """Each example's loss in training."""
        return self.unweighted_losses(outputs, y)

    def unweighted_losses(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """Each example's loss in a test."""
        return (
            self.default_losses(outputs, y) if self.loss is None else _of_each(self.loss, "loss", outputs, y)
        )

    def tallies(self, outputs: jax.Array, y: jax.Array) -> Tallies:
        """For each example, all that `scores` needs the sums of."""
        given = self.in_label_units(outputs), self.in_label_units(y)
        own = {f"own {name}": _of_each(function, name, *given) for name, function in self.metrics}
        found = {
            "examples": jnp.ones(len(y)),
            "loss": self.unweighted_losses(outputs, y),
            **self.counts(outputs, y),
        }
        return {name: values.astype(float) for name, values in (found | own).items()}

    def scores(self, sums: Tallies) -> Tallies:
        """The metrics of the examples that these sums are over."""
        own = {name: sums[f"own {name}"] / sums["examples"] for name, _ in self.metrics}
        scores = {"loss": sums["loss"] / sums["examples"], **self.ratios(sums), **own}
        return {f"test_{name}": value for name, value in scores.items()}

    def metrics_of(self, tallies: Tallies, margins: Any, outputs: Any, y: jax.Array) -> Tallies:
        """All metrics of a test set. `margins` and `outputs` are None where no score needs them."""
        metrics = self.scores(jax.tree.map(jnp.sum, tallies))
        if margins is not None:
            metrics["test_auc"] = area_under_curve(margins, y == 1)
        return metrics if outputs is None else self.whole_scores(outputs, y) | metrics


def _of_each(function: OfExample, name: str, outputs: jax.Array, y: jax.Array) -> jax.Array:
    try:
        return jax.vmap(lambda *example: jnp.mean(jnp.asarray(function(*example), float)))(outputs, y)
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"The task's {name} fails on one example's outputs, of the shape {outputs.shape[1:]}, and its "
            f"label, of the shape {y.shape[1:]} ({str(error).splitlines()[0]}); write it with jax.numpy, "
            "for a single example."
        ) from error


def _of_all(function: OfExample, name: str, outputs: jax.Array, y: jax.Array) -> jax.Array:
    try:
        return jnp.asarray(function(jnp.asarray(outputs), jnp.asarray(y)), float).reshape(())
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"The score {name} fails on outputs of the shape {outputs.shape} and labels of the shape "
            f"{y.shape} ({str(error).splitlines()[0]}); write it with jax.numpy, to give one number, or "
            "apply it to result.predict's answers after the run."
        ) from error


@jax.custom_jvp
def cross_entropy(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """Each label's loss. Its derivative is written out, which saves a training step several passes."""
    return jax.nn.logsumexp(scores, -1) - jnp.where(is_label(scores, labels), scores, 0).sum(-1)


@cross_entropy.defjvp
def _cross_entropy_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    scores, labels = primals
    slope = jax.nn.softmax(scores) - is_label(scores, labels)
    return cross_entropy(scores, labels), (slope * tangents[0]).sum(-1)


def is_label(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """The labels as a one-hot mask over the scores."""
    return labels[..., None] == jnp.arange(scores.shape[-1], dtype=labels.dtype)


class ClassObjective(Objective, kw_only=True):
    """Cross-entropy over `classes`. `places` counts the label's axes. Two classes may share one logit."""

    classes: int = static()
    places: int = static(0)
    class_weights: Any = None

    def losses(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        losses = super().losses(outputs, y)
        return losses if self.class_weights is None else losses * trees.take(self.class_weights, y)

    def answers(self, outputs: Any, y: Any) -> Answers:
        if outputs.size == len(y):
            return Answers.of_labels(outputs.reshape(-1, 1), y[:, None])
        return Answers.of_classes(outputs[:, : self.classes], y)

    def shape_error(self, shape: tuple[int, ...], label: tuple[int, ...]) -> str | None:
        enough = shape[:-1] == label and bool(shape) and shape[-1] >= self.classes
        if enough or (self.classes == 2 and shape in (label, (*label, 1))):
            return None
        each = f" at each of its {label} places" if label else ""
        return f"the data has {self.classes:,} classes; give its last layer {self.classes:,} outputs{each}"

    def class_scores(self, outputs: Any) -> jax.Array:
        """A score for each class, on the last axis."""
        outputs = outputs[..., None] if outputs.ndim == 1 + self.places else outputs
        return outputs if outputs.shape[-1] > 1 else jnp.concatenate([jnp.zeros_like(outputs), outputs], -1)

    def probabilities(self, outputs: Any) -> jax.Array:
        """Each class's probability, on the last axis."""
        return jax.nn.softmax(self.class_scores(outputs)[..., : self.classes])

    def default_losses(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        return cross_entropy(self.class_scores(outputs), y)

    def counts(self, outputs: jax.Array, y: jax.Array) -> Tallies:
        return {"hits": self.class_scores(outputs)[..., : self.classes].argmax(-1) == y}

    def ratios(self, sums: Tallies) -> Tallies:
        return {"accuracy": sums["hits"] / sums["examples"]}

    def margins(self, outputs: jax.Array) -> jax.Array | None:
        scores = self.class_scores(outputs)
        return scores[:, 1] - scores[:, 0] if self.classes == 2 and not self.places else None
