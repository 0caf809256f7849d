"""Regression, NextWord and Segmentation, results for each client, and predictions."""

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn import metrics

import fedjax_sim as fs
from fedjax_sim.algorithms import FedAvg
from fedjax_sim.tasks.supervised.next_word import WordObjective
from fedjax_sim.tasks.supervised.scores import area_under_curve
from fedjax_sim.tasks.supervised.segmentation import MaskObjective
from tests.support.problems import (
    THREE,
    as_matrix,
    run,
    softmax_loss_and_gradient,
    some_devices,
    unequal_clients,
    unequal_task,
)

pytestmark = pytest.mark.unoptimised


def scores_of(objective, outputs, y):
    tallies = objective.tallies(jnp.asarray(outputs), jnp.asarray(y))
    return {name: float(value) for name, value in objective.scores(pd.DataFrame(tallies).sum()).items()}


@pytest.mark.parametrize("seed", range(3))
def test_auc_equals_scikit_learns_with_ties(seed):
    rng = np.random.default_rng(seed)
    y = rng.random(300) < 0.2
    margins = np.round(rng.normal(size=300) + y)
    assert area_under_curve(margins, y) == pytest.approx(metrics.roc_auc_score(y, margins), abs=1e-6)


@pytest.mark.parametrize("shard", [False, True])
def test_a_sampled_training_loss_is_numpys_on_those_rows_and_changes_no_weight(shard, x64):
    task, (x, y, _) = unequal_task(l2=0.1, solve=False), unequal_clients()
    experiment = fs.Experiment(task=task.replace(eval_examples=25), algorithm=FedAvg(lr=0.1), rounds=3)
    result = fs.run(experiment, devices=some_devices(3), shard=shard)
    rows = np.random.default_rng(0).choice(len(y), 25, replace=False)
    loss, _ = softmax_loss_and_gradient(as_matrix(result.params), x[rows], y[rows], 0.1)
    assert_allclose(result.metrics["train_loss"][-1], loss, rtol=1e-11)
    assert "grad_norm_sq" not in result.metrics
    w = np.zeros((7, 3))
    for _ in range(3):
        w -= 0.1 * softmax_loss_and_gradient(w, x, y, 0.1)[1]
    assert_allclose(as_matrix(result.params), w, atol=1e-12)
    assert "25 of 119" in result.notes[0] and not task.replace(eval_examples=119).notes()
    with pytest.raises(fs.InputError, match="eval_examples"):
        task.replace(eval_examples=25, grad_norm=True)
    generated = fs.tasks.Classification(data=fs.data.Synthetic(num_clients=3, stored=False), eval_examples=10)
    assert "estimated from 10 of" in generated.notes()[-1]


def wards():
    """A table whose last ward has only test rows."""
    rng = np.random.default_rng(0)
    ward = rng.choice([f"w{k:02}" for k in range(12)], 1500, p=np.arange(1, 13) / 78)
    table = pd.DataFrame({"ward": ward, "age": rng.normal(60, 15, 1500), "sex": rng.choice(["f", "m"], 1500)})
    ill = (table.age - 60) / 10 + (table.sex == "m") + rng.logistic(size=1500) > 0
    return table.assign(state=np.where(ill, "sick", "fine")), (rng.random(1500) < 0.4) | (ward == "w11")


def test_an_lstm_on_tokens_runs_in_float64(x64):
    data = fs.data.Arrays(x=["to be", "or not", "to be or"], y=[0, 1, 0], clients=[0, 0, 1])
    task = fs.tasks.Classification(data=data, model=fs.models.LSTM(embedding=2, hidden=3))
    loss = fs.run(fs.Experiment(task=task, rounds=1)).metrics["train_loss"]
    assert loss[1] < loss[0]


def test_results_for_each_client_and_predictions_equal_scikit_learns(x64, tmp_path):
    table, is_test = wards()
    table.to_csv(tmp_path / "wards.csv", index=False)
    data = fs.data.Table(
        path=tmp_path / "wards.csv", label="state", client="ward", test_rows=np.flatnonzero(is_test)
    )
    result = run(fs.tasks.Classification(data=data), FedAvg(lr=0.5), 5, devices=3)
    new = table.drop(columns=["state", "ward"])
    table["chance"] = result.predict(new, probabilities=True)[:, list(result.model().classes).index("sick")]
    table["guess"], table["sick"] = result.predict(new), table.state == "sick"
    test = table[is_test]
    assert result.metrics["test_auc"][-1] == pytest.approx(metrics.roc_auc_score(test.sick, test.chance))
    assert result.metrics["test_accuracy"][-1] == pytest.approx((test.guess == test.state).mean())

    each = result.per_client().set_index("client")
    assert each.index[~each.seen].tolist() == ["w11"] and np.isnan(each.train_loss["w11"])
    for ward, own in test.groupby("ward"):
        expected = len(own), (own.guess == own.state).mean(), metrics.roc_auc_score(own.sick, own.chance)
        assert_allclose(each.loc[ward, ["test_examples", "test_accuracy", "test_auc"]].tolist(), expected)
    for ward, own in table[~is_test].groupby("ward"):
        assert each.train_loss[ward] == pytest.approx(metrics.log_loss(own.sick, own.chance))
    assert result.worst_tenth() == pytest.approx(each.test_auc.nsmallest(2).mean())
    assert result.worst_tenth("test_loss") == pytest.approx(each.test_loss.nlargest(2).mean())

    result.save(tmp_path / "run")
    table.assign(age=table.age + 1).iloc[:, :4].to_csv(tmp_path / "wards.csv", index=False)
    with pytest.raises(fs.InputError, match="no longer"):
        result.per_client("all")
    (tmp_path / "wards.csv").unlink()
    loaded = fs.load(tmp_path / "run")
    assert (loaded.predict(new) == table.guess).all() and loaded.per_client().equals(result.per_client())


def test_regression_finds_least_squares_and_reports_in_the_labels_units(x64):
    x, _, clients = unequal_clients()
    y = np.round(1000 + 50 * x @ np.cos(np.arange(12).reshape(6, 2)) + 30 * np.sin(x[:, :2] * 9)) + 0.5
    data = fs.data.Arrays(x=x, y=y, clients=clients, x_test=x[:40] + 0.1, y_test=y[:40])
    task = fs.tasks.Regression(data=data, scale_labels=True, metrics={"under": lambda out, y: (y - out) / y})
    result = run(task, FedAvg(lr=0.2), 400, eval_every=400)
    features = np.hstack([x, np.ones((len(x), 1))])
    assert_allclose(result.predict(x), features @ np.linalg.lstsq(features, y)[0], atol=1e-6)
    pair = y[:40], result.predict(x[:40] + 0.1)
    expected = {
        "test_rmse": metrics.mean_squared_error(*pair) ** 0.5,
        "test_under": np.mean(1 - pair[1] / pair[0]),
        "test_mae": metrics.mean_absolute_error(*pair),
        "test_r2": metrics.r2_score(*pair, multioutput="variance_weighted"),
    }
    assert {name: result.metrics[name][-1] for name in expected} == pytest.approx(expected)


def test_whole_numbers_are_measurements_to_regression():
    data = fs.data.Arrays(x=np.eye(3), y=[1990, 5, 2020], clients=[0, 0, 1])
    assert fs.tasks.Regression(data=data).dataset().y.tolist() == [1990, 5, 2020]


def test_a_users_loss_and_metric_and_a_single_logit(x64):
    x, y, clients = unequal_clients()
    y = (y == 1).astype(int)
    task = fs.tasks.Classification(
        data=fs.data.Arrays(x=x, y=y, clients=clients, x_test=x, y_test=y),
        model=(lambda key, x: [jnp.zeros(x.shape[1])], lambda w, x: x @ w[0]),
        loss=lambda logit, label: (1 + 2 * label) * optax.sigmoid_binary_cross_entropy(logit, label),
        metrics={"brier": lambda logit, label: (1 / (1 + jnp.exp(-logit)) - label) ** 2},
    )
    result, w = run(task, FedAvg(lr=0.5), 3), np.zeros(6)
    for _ in range(3):
        w -= 0.5 * x.T @ ((1 + 2 * y) * (special.expit(x @ w) - y)) / len(y)
    assert_allclose(result.params[0], w)
    assert result.metrics["test_brier"][-1] == pytest.approx(
        metrics.brier_score_loss(y, special.expit(x @ w))
    )
    assert (result.predict(x) == (x @ w > 0)).all()


def test_padding_and_unknown_words_are_never_hits():
    # Padding, unknown and start score highest, and then the words 3, 4, 5 and 6 in that order.
    outputs = np.broadcast_to(np.array([9.0, 9, 9, 4, 3, 2, 1]), (2, 4, 7))
    y = np.array([[3, 1, 5, 0], [6, 1, 0, 0]])
    got = scores_of(WordObjective(classes=7, places=1, mean_length=2.5), outputs, y)
    loss = -special.log_softmax(outputs[0, 0])[[3, 1, 5, 6, 1]].mean()
    expected = {"loss": loss, "accuracy": 1 / 5, "top3_accuracy": 2 / 5, "perplexity": np.exp(loss)}
    assert got == pytest.approx({f"test_{name}": value for name, value in expected.items()}, rel=1e-5)
    assert (
        scores_of(WordObjective(classes=7, places=1, mean_length=2.5), 0 * outputs, y)["test_accuracy"] == 0
    )


def test_texts_become_rows_and_the_baselines_count_by_hand():
    data = fs.data.Arrays(x=["A b, a B a!", "", "b z"], clients=[0, 1, 1], x_test=["a b q"], clients_test=[1])
    task = fs.tasks.NextWord(data=data, vocabulary=2, length=3)
    dataset = task.dataset()
    assert dataset.classes[3:] == ("a", "b") and dataset.clients.sizes.tolist() == [2, 1]
    assert dataset.x.tolist() == [[2, 3, 4], [3, 4, 0], [2, 4, 0]]
    assert dataset.y.tolist() == [[3, 4, 3], [4, 3, 0], [4, 1, 0]]
    # Of 7 words, 3 are a, 3 are b and 1 is unknown, and each count gains 1.
    unigram = np.array([0.4, 0.4, 0.2])
    bigram = np.array([(0.25 + 1.5 * 0.4) / 2, (1.25 + 0.75 * 0.4) / 2, (0.25 + 1.5 * 0.2) / 3])
    found = task.baselines()
    for name, chances, hits in ("unigram", unigram, 1), ("bigram", bigram, 2):
        assert found[name]["test_perplexity"] == pytest.approx(chances.prod() ** (-1 / 3))
        assert found[name]["test_accuracy"] == pytest.approx(hits / 3)


def test_an_lstm_learns_what_no_bigram_can():
    texts = ["red is the rose", "blue is the sky"] * 12
    data = fs.data.Arrays(x=texts, clients=np.arange(24) // 8, test_fraction=0.25)
    task = fs.tasks.NextWord(data=data, length=4, model=fs.models.LSTM(embedding=8, hidden=16))
    result = run(task, fs.algorithms.FedAdam(lr=0.5, server_lr=0.05), 80, eval_every=80)
    assert result.predict(["Red is the", "blue is the", "blue"]).tolist() == ["rose", "sky", "is"]
    assert result.metrics["test_perplexity"][-1] < 1.3 < task.baselines()["bigram"]["test_perplexity"]


def test_classification_reads_texts_by_word_or_by_character():
    def rows(labels):
        data = fs.data.Arrays(x=["to be", "be"], y=labels, clients=[0, 0])
        return fs.tasks.Classification(data=data, model=fs.models.LSTM()).dataset().x.tolist()

    assert rows(["good", "bad"]) == [[2, 4, 3], [2, 3, 0]]
    assert rows(["x", "y"]) == [[2, 7, 6, 5, 3, 4], [2, 3, 4, 0, 0, 0]]


def test_dice_is_the_f1_of_the_foreground():
    rng = np.random.default_rng(0)
    outputs, y = rng.normal(size=(5, 6, 7, 3)), rng.integers(3, size=(5, 6, 7), dtype=np.uint8)
    got = scores_of(MaskObjective(classes=3, places=2, dice_weight=0), outputs, y)
    f1 = metrics.f1_score(y.ravel(), outputs.argmax(-1).ravel(), labels=[1, 2], average="micro")
    loss = metrics.log_loss(y.ravel(), special.softmax(outputs, -1).reshape(-1, 3))
    assert got == pytest.approx({"test_dice": f1, "test_loss": loss}, rel=1e-5)
    sure, empty = 30.0 * np.eye(3)[y], np.zeros_like(y)
    with_dice = MaskObjective(classes=3, places=2, dice_weight=2)
    assert (
        with_dice.losses(sure, y).max() < 1e-5
        and with_dice.losses(30.0 * np.eye(3)[empty], empty).max() < 1e-5
    )
    assert_allclose(with_dice.losses(30.0 * np.eye(3)[empty], y), 2 + 30 * (y > 0).mean((1, 2)), rtol=1e-5)


def test_test_examples_follow_each_clients_own_classes():
    task = fs.tasks.Classification(partition=fs.partitions.Dirichlet(num_clients=15, alpha=0.1))
    data = task.dataset()
    held, tested = (
        pd.crosstab(holders.owners, y).reindex(range(15), fill_value=0).to_numpy()
        for holders, y in ((data.clients, data.y), (data.test_clients, data.y_test))
    )
    assert abs(tested - held * tested.sum(0) / held.sum(0)).max() < 1 and not tested[held == 0].any()


def test_a_partition_skews_measurements_by_their_tenths():
    y = np.random.default_rng(0).permutation(400) * 1000
    task = fs.tasks.Regression(data=fs.data.Arrays(x=y, y=y), partition=fs.partitions.Shards(num_clients=5))
    data = task.dataset()
    tenths = np.argsort(np.argsort(data.y)) // 40
    assert [len(set(tenths[data.clients.rows(k)])) for k in range(5)] == [2] * 5
    assert fs.plot_partition(task).axes[0].get_yticklabels()[0].get_text() == "tenth 1"


def test_what_was_fitted_to_the_data_is_known_for_the_privacy_note():
    table = fs.data.Table(path=wards()[0], label="age", client="ward", keep=["sex"])
    assert fs.tasks.Regression(data=table, scale_labels=True).fitted() == [
        "the features' scaling and categories",
        "the labels' scaling",
    ]
    known = table.replace(categorical={"sex": ["f", "m"]}, scale={})
    assert fs.tasks.Regression(data=known).fitted() == []


def built(task, x=((1, 0), (0, 1), (1, 1)), **more):
    return task(data=fs.data.Arrays(x=x, clients=[0, 0, 1], **more)).problem()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: built(fs.tasks.Classification, y=[1, 2.5, 3]),
            "2.5, which is a measurement; use Regression",
        ),
        (lambda: built(fs.tasks.Classification, y=np.eye(3)), "argmax"),
        (lambda: built(fs.tasks.Classification, x=["a", "b", "c"], y=[0, 1, 0]), "is text; use LSTM"),
        (lambda: built(fs.tasks.Regression, y=["a", "b", "a"]), "use Classification"),
        (lambda: built(fs.tasks.NextWord, y=[0, 1, 0]), "needs text"),
        (lambda: built(fs.tasks.Segmentation, y=[0, 1, 0]), "needs a mask"),
        (lambda: built(fs.tasks.Segmentation, x=np.ones((3, 4, 4)), y=np.full((3, 4, 4), 255)), "mask > 0"),
        (lambda: unequal_task(metrics={"accuracy": abs}), "my_accuracy"),
        (lambda: unequal_task(public=500).problem(), "leaves none of 119"),
        (lambda: run(unequal_task(loss=lambda out, y: out.sum(1)), FedAvg(), 0), "for a single example"),
        (lambda: run(THREE, FedAvg(), 0).predict([[1]]), "no model to apply to rows"),
        (lambda: run(unequal_task(), FedAvg(), 0).predict(np.ones((2, 5))), r"shape \(2, 5\).*\(6,\)"),
    ],
)
def test_bad_input_names_the_cause(attempt, message):
    with pytest.raises(fs.InputError, match=message):
        attempt()
