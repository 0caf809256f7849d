"""Classification, and what it alone has: labels to poison, a public set, an optimum, generated clients."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.arguments import Count, NonNegative
from fedjax_sim.core.errors import Doubt, InputError, brief
from fedjax_sim.core.problem import ALONE, Generator, Labelling, Problem, Team, static
from fedjax_sim.core.streams import Stream
from fedjax_sim.core.trees import Vector
from fedjax_sim.data import Data, Digits, columns
from fedjax_sim.data.base import Dataset, loaded
from fedjax_sim.data.classes import by_value, skipped_numbers
from fedjax_sim.data.splits import held_out_rows, training_rows
from fedjax_sim.models import Linear
from fedjax_sim.tasks import linear, softmax
from fedjax_sim.tasks.base import Smoothness
from fedjax_sim.tasks.examples import row_weights
from fedjax_sim.tasks.supervised.base import Supervised
from fedjax_sim.tasks.supervised.objective import ClassObjective
from fedjax_sim.tasks.supervised.problem import SupervisedProblem
from fedjax_sim.tasks.supervised.schema import Schema
from fedjax_sim.tasks.with_data import by_text, in_order

# Unasked, the optimum is solved for only up to this many examples times parameters: a few seconds' work.
_SOLVE_UNASKED = 10**8


class ClassificationProblem(SupervisedProblem, kw_only=True):
    """A problem with classes.

    Attributes:
        optimum: w*, where that has been solved for.
        public: the public set.
        labels: as in `Labelling`.
    """

    goal: ClassObjective
    optimum: Any = None
    public: Any = None
    labels: tuple[int, ...] = static(())

    def scores(self, params: Any, x: jax.Array) -> jax.Array:
        """The model's score for each class."""
        return self.goal.class_scores(self.outputs(params, x))[:, : self.goal.classes]

    @property
    def num_public(self) -> int:
        return 0 if self.public is None else len(jax.tree.leaves(self.public)[0])

    def public_scores(self, params: Any, rows: jax.Array | None = None) -> jax.Array:
        if rows is None:
            return ALONE.map_rows(functools.partial(self.public_scores, params), self.num_public)
        return self.scores(params, trees.take(self.public, rows))

    def evaluate(self, params: Any, team: Team) -> dict[str, jax.Array]:
        metrics = super().evaluate(params, team)
        return metrics if self.optimum is None else metrics | self._gap_and_distance(params, team)

    @property
    def labelling(self) -> Labelling:
        return Labelling(self.goal.classes, getattr(self.examples[0], "shape", ())[1:], self.labels)

    def share_misled(self, params: Any, edit: Callable[[Any], Any], team: Team) -> jax.Array:
        def piece(examples: Any, rows: jax.Array, weights: jax.Array) -> jax.Array:
            batch = trees.take(examples, rows)
            x, y = edit(batch)
            changed = jnp.where(y != batch[1], weights.astype(float), 0)
            scores = self.scores(params, x)
            # A tie, as in a model of zeros, is no answer.
            wins = (scores.argmax(-1) == y) & ((scores == scores.max(-1, keepdims=True)).sum(-1) == 1)
            return jnp.stack([changed @ wins, changed.sum()])

        if self.test is None:
            misled, changed = self.mean_over_examples(functools.partial(piece, self.examples), team)
        else:
            misled, changed = team.sum_over_rows(functools.partial(piece, self.test), len(self.test[1]))
        return misled / changed

    def label_places(self) -> np.ndarray:
        from scipy import sparse

        shape = self.population.num_clients, self.goal.classes
        # The copy keeps SciPy from adding up repeats inside our own arrays.
        held = np.ones(len(self.index)), self.examples[1][self.index], self.offsets
        counts = sparse.csr_array(held, shape, copy=True)
        counts.sum_duplicates()
        return (np.ravel(counts.argmax(1)) + 0.5) / self.goal.classes

    def _gap_and_distance(self, params: Any, team: Team) -> dict[str, jax.Array]:
        error = Vector(params) - Vector(self.optimum)

        def piece(rows: jax.Array, weights: jax.Array) -> jax.Array:
            x = trees.take(self.examples[0], rows)
            return weights @ softmax.excess_loss(self.scores(self.optimum, x), self.scores(error.tree, x))

        excess = self.mean_over_examples(piece, team)
        return {"gap": excess + self.l2 / 2 * error.dot(error), "distance": error.norm()}


class GeneratedClassification(Problem, kw_only=True):
    """Clients' examples come from `generator`, and the model is evaluated on the stored `sample`."""

    generator: Generator
    sample: ClassificationProblem

    def init(self, stream: Stream) -> Any:
        return self.sample.init(stream)

    def first_statistics(self, stream: Stream) -> Any:
        return self.sample.first_statistics(stream)

    def with_statistics(self, statistics: Any) -> Problem:
        return self.replace(sample=self.sample.with_statistics(statistics))

    @property
    def has_modes(self) -> bool:
        return self.sample.has_modes

    def training_gradient(
        self, params: Any, batch: Any, weights: jax.Array, stream: Stream
    ) -> tuple[Any, Any]:
        return self.sample.training_gradient(params, batch, weights, stream)

    def client(self, client_id: jax.Array) -> Any:
        return self.generator.client(client_id)

    def gradient(self, params: Any, client: Any, rows: Any, weights: jax.Array) -> Any:
        return self.batch_gradient(params, self.fetch(client, rows), weights)

    @property
    def labelling(self) -> Labelling:
        return self.sample.labelling

    def fetch(self, client: Any, rows: Any) -> Any:
        return self.generator.examples(client, rows)

    def forward(self, params: Any, batch: Any, training: Any, seen: dict[Any, Any]) -> tuple[Any, Any, Any]:
        return self.sample.forward(params, batch, training, seen)

    def batch_gradient(self, params: Any, batch: Any, weights: jax.Array) -> Any:
        return self.sample.batch_gradient(params, batch, weights)

    def share_misled(self, params: Any, edit: Callable[[Any], Any], team: Team) -> jax.Array:
        return self.sample.share_misled(params, edit, team)

    def evaluate(self, params: Any, team: Team) -> dict[str, jax.Array]:
        return self.sample.evaluate(params, team)

    def pooled(self) -> Problem:
        raise InputError("Generated clients cannot be pooled; use fewer, with the data's stored=True.")


class Classification(Supervised):
    """Cross-entropy on labelled examples.

    Args:
        solve: whether to find the optimum, for `gap` and `distance`; this needs `Linear` and l2 above 0.
            None does so where it is possible and takes no more than seconds.
        public: how many training examples to take from the clients, without their labels, as a public set
            for distillation.
        class_weights: what each class's loss is multiplied by in training: a dict by label, in which others
            have 1; a number for each class; or "balanced", under which all classes count alike.
    """

    problem_type: ClassVar[type[ClassificationProblem]] = ClassificationProblem
    score_names: ClassVar[tuple[str, ...]] = ("accuracy", "auc")
    has_classes: ClassVar[bool] = True

    data: Data = Digits()
    solve: bool | None = None
    public: Count | None = None
    class_weights: Literal["balanced"] | Mapping[str, NonNegative] | tuple[NonNegative, ...] | None = None

    @classmethod
    def _conform(cls, name: str, value: Any) -> Any:
        return super()._conform(name, by_text(value) if name == "class_weights" else value)

    @property
    def is_softmax_regression(self) -> bool:
        return (
            isinstance(self.model, Linear) and (self.loss, self.class_weights, self.trainable) == (None,) * 3
        )

    @property
    def is_strongly_convex(self) -> bool:
        return self.is_softmax_regression and self.l2 > 0

    @property
    def _read_by_host(self) -> tuple[str, ...]:
        return (*super()._read_by_host, "class_weights", *["l2"] * bool(self.solve))

    def check(self) -> None:
        super().check()
        if self.solve and not self.is_strongly_convex:
            raise InputError(
                "Only logistic regression has an optimum to solve for; use Linear() and l2 above 0, with "
                "no loss, class_weights or trainable."
            )

    def smoothness(self) -> Smoothness | None:
        if not self.is_softmax_regression or self._sample() is not None:
            return None
        # The cross-entropy's Hessian in the scores, diag(p) - pp', has no eigenvalue above 1/2.
        return linear.smoothness(
            data := self.dataset(), self._shares(data), True, 1 / 2, self.l2, is_exact=False
        )

    def partitioned(self, dataset: Dataset) -> Dataset:
        if dataset.classes is None:
            raise InputError(f"Each example needs a class, but {_why_no_classes(dataset)}.")
        dataset = _split_public(dataset, self.public)
        dealt = super().partitioned(dataset)
        if skipped_numbers(dataset) and self._numbers_by_value(*self.encode(dealt)):
            return super().partitioned(by_value(dataset))
        return dealt

    def _fitted_to(self, dataset: Dataset) -> dict[str, Any]:
        weights, classes = self.class_weights, list(dataset.classes or ())
        if weights is None:
            return {}
        if isinstance(weights, str):
            mass = np.bincount(dataset.y, row_weights(dataset.clients, self._shares(dataset)), len(classes))
            return {"class_weights": mass.sum() / np.count_nonzero(mass) / np.where(mass > 0, mass, np.inf)}
        owner = f"{type(self).__name__}'s class_weights"
        found = in_order(weights, classes, owner, "label", 1.0) if isinstance(weights, Mapping) else weights
        if len(found) != len(classes) or not any(found):
            raise InputError(
                f"{owner} must be {len(classes):,} numbers, for {brief(classes)}, and not all 0; correct "
                "them."
            )
        return {"class_weights": np.array(found, float)}

    def objective(self, schema: Schema, **own: Any) -> ClassObjective:
        return ClassObjective(
            classes=schema.num_classes, class_weights=schema.fitted.get("class_weights"), **own
        )

    def decode(self, schema: Schema, x: np.ndarray, outputs: np.ndarray, probabilities: bool) -> np.ndarray:
        chances = np.asarray(self.objective(schema).probabilities(outputs))
        return chances if probabilities else np.asarray(schema.classes)[chances.argmax(-1)]

    def labelled(self, schema: Schema, rows: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
        numbers = {label: number for number, label in enumerate(np.asarray(schema.classes).tolist())}
        given = columns.column(labels, "y", "label").tolist()
        for label in set(given) - numbers.keys():
            raise InputError(f"y has the label {brief(label)}; the model knows only {brief(list(numbers))}.")
        return self.inputs(schema, rows), np.array([numbers[label] for label in given], np.int32)

    def problem_of(self, dataset: Dataset, schema: Schema, shares: Any = None) -> SupervisedProblem:
        public = schema.example if dataset.public is None else dataset.public
        public = columns.unpacked(schema.tokens(public) if public.dtype == object else public)
        labels = skipped_numbers(dataset) and dataset.classes
        problem = super().problem_of(dataset, schema, shares)
        return problem.replace(public=public if self.public else None, labels=labels or ())

    def _sample(self) -> Data | None:
        """The stored clients that stand for a generated population, or None if all are stored."""
        return self.data.sample() if self.partition is None else None

    def _stored(self) -> "Classification":
        """The task on that sample."""
        return self.replace(data=self._sample(), solve=False)

    def notes(self) -> tuple[str, ...]:
        if self._sample() is None:
            return super().notes() + self._class_notes() + self._positive_notes()
        return self.data.sample_notes() + self._stored()._estimate_notes()

    def _positive_notes(self) -> tuple[str, ...]:
        """Doubts a score of the second of two classes where that is the commoner, and may not be meant."""
        dataset, asked = self.dataset(), [name for name, one in self._named_scores if one in ("auprc", "f1")]
        if not asked or len(classes := dataset.classes or ()) != 2:
            return ()
        note = f"For {' and '.join(asked)}, the positive class is {classes[1]!r}"
        if isinstance(classes[1], str) and dataset.y.mean() > 0.5:
            return (
                Doubt(f"{note}, the commoner; name yours with Table's positive, or give labels 0 and 1."),
            )
        return (f"{note}.",)

    def schema(self) -> Schema:
        return super().schema() if self._sample() is None else self._stored().schema()

    def build(self) -> Problem:
        if self._sample() is None:
            return self._solved_problem()
        asked: dict[str, Any] = {
            "solve": self.solve,
            "public": self.public,
            "model": isinstance(self.model, tuple),
        }
        asked |= {"validation_fraction": self.validation_fraction, "weights": self.weights is not None}
        for name, given in asked.items():
            if given:
                raise InputError(
                    f"This {name} needs every example; use fewer clients, with the data's stored=True."
                )
        evaluated, generator = self._stored()._solved_problem(), self.data.generator()
        chunk = generator.largest if evaluated.keeps_statistics else evaluated.shape.chunk
        return GeneratedClassification(
            population=generator.population,
            shape=dataclasses.replace(evaluated.shape, chunk=chunk, largest=generator.largest),
            keeps_statistics=evaluated.keeps_statistics,
            generator=generator,
            sample=evaluated,
        )

    def _solved_problem(self) -> Any:
        dataset, schema = self.dataset(), self.schema()
        problem = self.problem_of(dataset, schema, self._shares(dataset))
        whole = _split_public(loaded(self.data), self.public)
        solve = self.solve
        if solve is None:
            solve = self.is_strongly_convex and dataset.x.size * schema.num_classes <= _SOLVE_UNASKED
        if not solve:
            return problem
        # F does not depend on who holds an example, so partitions that leave the features alone share w*.
        is_whole = dataset.x is whole.x and dataset.y is whole.y and self.weights is None
        weights = (
            _solved(whole, self.l2)
            if is_whole
            else _solved.__wrapped__(dataset, self.l2, problem.row_weights)
        )
        return problem.replace(
            optimum={"output": {"kernel": weights[:-1], "bias": weights[-1]}},
            shape=dataclasses.replace(problem.shape, watch_gradients=True),
        )


def _why_no_classes(dataset: Dataset) -> str:
    y = dataset.y
    if not y.size:
        return "the data has no labels; name them, or use NextWord for text"
    if y.ndim > 1:
        return f"a label has the shape {y.shape[1:]}; undo a one-hot code with argmax(axis=1), or change task"
    return (
        f"the labels include {brief(y.item(np.argmax(y != np.round(y))))}, which is a measurement; use "
        "Regression, or bin them with numpy.digitize"
    )


@functools.lru_cache(maxsize=8)
def _split_public(dataset: Dataset, public: int | None) -> Dataset:
    """The data with some training examples made public, in a random order. Its test set stays as it is."""
    if public is None:
        return dataset
    if public >= len(dataset.y):
        raise InputError(
            f"public={public:,} leaves none of {len(dataset.y):,} examples to train on; lower it."
        )
    owners = None if dataset.clients is None else dataset.clients.owners
    taken = held_out_rows(len(dataset.y), owners, public / len(dataset.y), 1)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(taken))
    return dataclasses.replace(
        training_rows(dataset, ~taken),
        public=dataset.x[rows],
        public_groups=None if dataset.groups is None else dataset.groups[rows],
        places=np.flatnonzero(~taken),
    )


@functools.lru_cache(maxsize=8)
def _solved(dataset: Dataset, l2: float, row_weights: Any = None) -> np.ndarray:
    assert dataset.classes is not None
    return softmax.solve(linear.features(dataset.x), dataset.y, len(dataset.classes), l2, row_weights)[0]
