"""Scores of a whole set of examples, as scikit-learn defines them, written so that a run can compile them.

They take NumPy's arrays as well as JAX's.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ScoreName = Literal["auc", "auprc", "balanced_accuracy", "f1", "ece", "brier"]
_BINS = 10


class Answers(NamedTuple):
    """A row for each example, and a column for each class. Of two classes only the second has one.

    Attributes:
        truth, chosen: whether the example has that class, and whether the model says so.
        log_odds: the model's, which rank examples where their probabilities would round to 0 or 1.
        is_exclusive: whether each example has exactly one of the columns' classes.
    """

    truth: Any
    chosen: Any
    log_odds: Any
    is_exclusive: bool = False

    @classmethod
    def of_labels(cls, log_odds: Any, truth: Any) -> "Answers":
        """For labels that are each on or off."""
        return cls(truth > 0, log_odds > 0, log_odds)

    @classmethod
    def of_classes(cls, scores: Any, y: Any) -> "Answers":
        """From a score for each class, and each example's class number."""
        if scores.shape[1] == 2:
            return cls.of_labels(scores[:, 1:] - scores[:, :1], y[:, None])
        xp, classes = _xp(scores), np.arange(scores.shape[1])
        chosen, below = scores.argmax(1)[:, None] == classes, scores - scores.max(1, keepdims=True)
        rest = xp.where(chosen, 0, xp.exp(below)).sum(1, keepdims=True)
        others = xp.where(chosen, rest, 1 + rest - xp.exp(below))
        return cls(y[:, None] == classes, chosen, below - xp.log(others.clip(1e-37)), True)

    @property
    def xp(self) -> Any:
        return _xp(self.log_odds)

    @property
    def chances(self) -> Any:
        return self.xp.exp(-self.xp.logaddexp(0, -self.log_odds))

    def mean(self, tops: Any, bottoms: Any) -> Any:
        """The mean of the columns' ratios, over those that have one."""
        ratios = tops / self.xp.where(bottoms > 0, bottoms, 1)
        return self.xp.where(bottoms > 0, ratios, 0).sum() / (bottoms > 0).sum()

    def mean_of(self, score: Callable[[Any, Any], Any], is_scored: Any) -> Any:
        """The mean of `score(log_odds, truth)` over the marked columns."""
        columns = self.log_odds.T, self.truth.T
        if self.xp is jnp:
            return self.mean(jax.vmap(score)(*columns), is_scored)
        with np.errstate(invalid="ignore"):
            return self.mean(np.array(list(map(score, *columns))), is_scored)


def _xp(array: Any) -> Any:
    return jnp if isinstance(array, jax.Array) else np


def _below(margins: Any, counted: Any, *sides: str) -> list[Any]:
    """How many of the counted examples rank below each one, with its ties for the side "right"."""
    xp = _xp(margins)
    ordered = xp.sort(xp.where(counted, margins, np.inf))
    return [xp.searchsorted(ordered, margins, side=side).astype(float) for side in sides]


def area_under_curve(margins: Any, positive: Any) -> Any:
    """The chance that a positive example outranks a negative one, with a tie as half. NaN without both."""
    shares = sum(_below(margins, ~positive, "left", "right")) / (2 * (~positive).sum())
    return _xp(margins).where(positive, shares, 0).sum() / positive.sum()


def _average_precision(margins: Any, positive: Any) -> Any:
    (missed,), (passed_over,) = _below(margins, positive, "left"), _below(margins, True, "left")
    precisions = (positive.sum() - missed) / (len(margins) - passed_over)
    return _xp(margins).where(positive, precisions, 0).sum() / positive.sum()


def _auc(answers: Answers) -> Any:
    return answers.mean_of(area_under_curve, answers.truth.any(0) & ~answers.truth.all(0))


def _auprc(answers: Answers) -> Any:
    return answers.mean_of(_average_precision, answers.truth.any(0))


def _balanced_accuracy(answers: Answers) -> Any:
    truth, hits = answers.truth, answers.truth == answers.chosen
    if not answers.is_exclusive:
        truth, hits = answers.xp.hstack([truth, ~truth]), answers.xp.hstack([hits, hits])
    return answers.mean((truth & hits).sum(0), truth.sum(0))


def _f1(answers: Answers) -> Any:
    truth, chosen = answers.truth, answers.chosen
    return answers.mean(2 * (truth & chosen).sum(0), truth.sum(0) + chosen.sum(0))


def _ece(answers: Answers) -> Any:
    xp, chances, truth = answers.xp, answers.chances, answers.truth
    if answers.is_exclusive:
        chances, truth = chances.max(1, keepdims=True), (truth & answers.chosen).any(1, keepdims=True)
    # An untrained model lies on an edge, and rounding must not choose its bin.
    bins = (chances[..., None] > np.arange(1, _BINS) / _BINS + 1e-7).sum(-1, keepdims=True)
    errors = xp.where(bins == np.arange(_BINS), (chances - truth)[..., None], 0).sum(0)
    return abs(errors).sum() / truth.size


def _brier(answers: Answers) -> Any:
    errors = (answers.chances - answers.truth) ** 2
    return errors.sum(1).mean() if answers.is_exclusive else errors.mean()


SCORES: dict[str, Callable[[Answers], Any]] = {
    "auc": _auc,
    "auprc": _auprc,
    "balanced_accuracy": _balanced_accuracy,
    "f1": _f1,
    "ece": _ece,
    "brier": _brier,
}
