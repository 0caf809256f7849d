"""What tuning may read, what it says of itself, and what seeds' intervals cover."""

import json
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import fedjax_sim as fs
from fedjax_sim.results.metrics import direction
from tests.support.results_by_hand import BASE, NAN, SUPERVISED, methods, result, scored, step_sizes, sweep

pytestmark = [
    pytest.mark.unoptimised,
    pytest.mark.filterwarnings("error::fedjax_sim.SimulationWarning", "error::RuntimeWarning"),
]

TUNED = ("algorithm.lr", "algorithm.mu")


def over_lr(*cells, experiment=SUPERVISED):
    runs = [scored(experiment, **ends) for ends in cells]
    return fs.Sweep(results=runs, settings=[{"algorithm.lr": 1 + k} for k in range(len(runs))])


def chosen(runs):
    return [each["algorithm.lr"] for each in runs.settings]


def captions(runs):
    """What each kind of table and plot says."""
    texts = [runs.table(format=format) for format in ("text", "markdown", "latex", "csv")]
    texts += [str(runs), runs.summary().attrs["caption"], runs.plot().get_supxlabel()]
    texts += [runs.plot(x="algorithm").get_supxlabel(), runs.heatmap().get_supxlabel()]
    texts.append(runs.plot(ax=plt.subplots()[1]).axes[0].get_legend().get_title().get_text())
    return [" ".join(text.split()) for text in texts]


@pytest.mark.parametrize("y", [None, "test_accuracy", "val_accuracy"])
@pytest.mark.parametrize("how", [{}, {"last": 5}, {"target": 0.55}])
def test_validation_data_makes_the_choice(y, how):
    best = methods().best(TUNED, y, **how)
    assert best.summary()[list(TUNED)].fillna(0).to_numpy().tolist() == [[2, 0], [2, 2]]


@pytest.mark.parametrize("test_auc", [(0.9, 0.5, 0.1), (NAN, NAN, NAN), (NAN, 0.1, 0.9)])
@pytest.mark.parametrize("has_auc", [True, False])
def test_the_test_scores_have_no_say_in_which_metric_judges(test_auc, has_auc):
    aucs, accuracies = ((0.1, 0.9, 0.1), (0.9, 0.1, 0.1)) if has_auc else ((0.9, NAN, 0.1), (0.1, 0.9, 0.1))
    cells = zip(test_auc, aucs, accuracies, strict=True)
    runs = over_lr(
        *({"test_auc": t, "test_accuracy": 0.5, "val_auc": v, "val_accuracy": a} for t, v, a in cells)
    )
    assert chosen(runs.best()) == [2]
    assert runs.table(best="algorithm.lr").splitlines()[2].split()[-1] == "2"


def test_changing_the_test_labels_changes_no_choice_of_a_real_sweep():
    warnings.filterwarnings("ignore", category=fs.SimulationWarning)
    x = np.random.default_rng(0).normal(size=(90, 3))
    y = (x.sum(axis=1) > 0).astype(int)

    def choices(y_test):
        data = fs.data.Arrays(x=x[:60], y=y[:60], clients=np.arange(60) % 2, x_test=x[60:], y_test=y_test)
        task = fs.tasks.Classification(data=data, validation_fraction=0.3)
        runs = fs.sweep(fs.Experiment(task=task, rounds=3), {"algorithm.lr": [0.01, 1.0]}, devices=1)
        by_test = runs.summary("test_loss")["test_loss_mean"].idxmin()
        calls = [{}, {"y": "test_loss"}, {"y": "test_loss", "target": 0.5}]
        return by_test, [(runs.best(**how).settings, runs.best(**how).summary().attrs) for how in calls]

    by_test, tuned = zip(*map(choices, (y[60:], 1 - y[60:], 0 * y[60:])), strict=True)
    assert by_test[0] != by_test[1] and tuned[0] == tuned[1] == tuned[2]


@pytest.mark.parametrize("name", ["avg_{}_ece", "global_{}_brier", "{}_loss"])
def test_every_test_metric_has_a_twin(name):
    test, val = name.format("test"), name.format("val")
    assert chosen(over_lr(*({test: k, val: abs(k - 2)} for k in (1, 2, 3))).best(y=test)) == [2]


def test_the_new_names_have_a_direction():
    names = ["val_auprc", "test_balanced_accuracy", "val_f1", "test_ece", "val_brier", "val_loss"]
    assert [direction(name, None) for name in names] == [True] * 3 + [False] * 3


def test_tuning_on_test_data_warns_and_every_caption_says_so_also_once_saved(tmp_path):
    with pytest.warns(fs.SimulationWarning) as caught:
        best = methods(["test"]).best(TUNED, "test_accuracy")
    (warning,) = [one for one in caught if "edge" not in str(one.message)]
    assert "tuned on test data" in str(warning.message) and "validation_fraction" in str(warning.message)
    assert warning.filename == __file__ and set(chosen(best)) == {3}
    loaded = fs.load(best.save(tmp_path)).select({"seed": [0, 1]})
    assert all("tuned on test data by test accuracy" in text for text in captions(loaded))
    assert "tuned on test data" in loaded.heatmap(ax=plt.subplots()[1]).axes[1].get_ylabel()

    file = tmp_path / "experiment.json"
    file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "choices"}))
    assert "tuned on test or training data" in " ".join(fs.load(tmp_path).table().split())


@pytest.mark.parametrize(("held_out", "fix"), [((), "validation_fraction"), (["val"], "tune by val_loss")])
def test_tuning_on_training_data_says_so(held_out, fix):
    runs = over_lr(*({"train_loss": k, **{f"{name}_loss": 1 for name in held_out}} for k in (2, 1, 3)))
    with pytest.warns(fs.SimulationWarning, match=f"tuned on training data.*{fix}"):
        assert "tuned on training data" in runs.best(y="train_loss").summary().attrs["caption"]


def test_an_objective_with_nothing_to_hold_out_gets_no_warning():
    assert "Best η for each curve, by F(w) − F*." in step_sizes().best().plot().get_supxlabel()
    assert chosen(over_lr(*({"train_loss": k} for k in (2, 1, 3)), experiment=BASE).best()) == [2]
    assert chosen(over_lr(*({"gap": k} for k in (2, 1, 3))).best()) == [2]


def test_a_users_own_metric_is_no_twin():
    experiment = SUPERVISED.replace(metrics={"val_own": sum})
    runs = over_lr(*({"test_own": abs(k - 2), "val_own": k} for k in (1, 2, 3)), experiment=experiment)
    with pytest.warns(fs.SimulationWarning, match="tuned on test data"):
        assert chosen(runs.best(y="test_own", maximize=False)) == [2]


def test_each_folder_is_tuned_on_the_validation_data_that_it_has(tmp_path):
    folders = [methods().save(tmp_path / "a"), methods(["test"]).save(tmp_path / "b")]
    with pytest.warns(fs.SimulationWarning):
        best = fs.load(folders).best(TUNED)
    assert chosen(best)[::3] == [2, 2, 3, 3]
    assert all(
        f"for some runs, tuned on {data}" in best.summary().attrs["caption"] for data in ("test", "val")
    )


def test_a_value_that_a_callback_stopped_is_not_left_out_silently():
    runs = [result([9, 1e-9], status="stopped"), *(result([9, 9, end]) for end in (2, 1, 3))]
    grid = fs.Sweep(results=runs, settings=[{"algorithm.lr": lr} for lr in (4, 1, 2, 3)])
    with pytest.warns(fs.SimulationWarning, match="stopped early, and so are out"):
        assert chosen(grid.best()) == [2]
    with pytest.warns(fs.SimulationWarning) as caught:
        assert chosen(grid.best(target=1)) == [4]
    assert not any("stopped early" in str(one.message) for one in caught)


def test_values_that_ran_with_other_seeds_get_a_warning():
    """Seed 1 adds 10, so lr 2 loses on the mean though it is the best on the seed that all have."""
    runs = sweep(
        ["algorithm.lr"], [([1], [[9, 3]]), ([2], [[9, 1], [9, 11]]), ([3], [[9, 2]]), ([4], [[9, 3]])]
    )
    with pytest.warns(fs.SimulationWarning, match="unlike seeds"):
        assert chosen(runs.best()) == [3]
    assert chosen(runs.select({"seed": 0}).best()) == [2]


def test_an_unfinished_sweep_says_so_though_all_its_runs_have_ended():
    begun = methods().select({"algorithm.mu": [None, 1]})
    runs = fs.Sweep(results=begun.results, settings=begun.settings, status="interrupted")
    with pytest.warns(fs.SimulationWarning, match="interrupted, so algorithm.lr was chosen among"):
        best = runs.best()
    assert all("The sweep was interrupted" in text for text in captions(best))


def test_95_percent_intervals_cover_the_truth_in_200_studies():
    """Three seeds, each with an effect that both methods share, and that only pairing removes."""
    rng, studies, truth = np.random.default_rng(0), 200, {"a": 5.0, "b": 5.5}
    shared = rng.normal(size=(studies, 3))
    ends = {name: mean + shared + 0.2 * rng.normal(size=(studies, 3)) for name, mean in truth.items()}

    # Each study is one evaluation of a curve, and one column of a table.
    band = sweep([], [([], ends["a"].T)], "train_loss").plot(band="ci").axes[0].collections[0]
    xs, ys = band.get_paths()[0].vertices.T
    covered = [ys[xs == x].min() <= truth["a"] <= ys[xs == x].max() for x in np.unique(xs)]
    assert len(covered) == studies and 0.9 <= np.mean(covered) <= 0.99

    cells = [([name, k], [[9, end] for end in ends[name][k]]) for name in truth for k in range(studies)]
    found = sweep(["algorithm", "study"], cells).differences("a").query("algorithm == 'b'")
    assert 0.9 <= ((found["difference_low"] <= 0.5) & (found["difference_high"] >= 0.5)).mean() <= 0.99
    expected = stats.ttest_rel(ends["b"], ends["a"], axis=1).confidence_interval()
    np.testing.assert_allclose(found[["difference_low", "difference_high"]].T, expected)


def test_runs_are_paired_by_seed_and_not_by_place():
    def runs(**ends):
        named = [(name, result([9, end], seed)) for name, own in ends.items() for seed, end in own.items()]
        return fs.Sweep(
            results=[run for _, run in named], settings=[{"algorithm": name} for name, _ in named]
        )

    found = runs(a={0: 1, 1: 10, 2: 100}, b={2: 103, 5: 7, 1: 11}, c={0: 1, 1: NAN}).differences("a")
    np.testing.assert_array_equal(found[["difference", "pairs"]], [[NAN, 0], [2, 2], [NAN, 0]])
    with pytest.raises(fs.InputError, match="shares no seed.*same seeds"):
        runs(a={0: 1}, b={1: 1}).differences("a")
