"""Results, and a sweep's tables, labels and tuning."""

import pickle
import warnings

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.algorithms import FedAvg, FedProx
from fedjax_sim.cli import report
from fedjax_sim.results.metrics import Metrics, headline, worst_tenth
from tests.support.results_by_hand import BASE, NAN, result, step_sizes, sweep


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("train_los", "did you mean 'train_loss'"),
        ("gap", r"F\* is not known"),
        ("avg_distance", r"F\* is not known"),
        ("test_accuracy", "no data was held out"),
        ("avg_train_loss", r"Experiment\(average="),
    ],
)
def test_a_missing_metric_says_why(name, advice):
    metrics = result([2, 1], y="train_loss").metrics
    with pytest.raises(fs.InputError, match=advice) as caught:
        metrics[name]
    assert isinstance(caught.value, KeyError)
    assert str(caught.value).startswith("There is no metric")
    assert metrics.get(name) is None


def test_a_result_shows_how_it_ended_and_survives_pickling():
    assert repr(result([2, 0.5])) == "Result(finished after 10 rounds, gap=0.5)"
    lost = pickle.loads(pickle.dumps(result([2, 5, NAN], state={"server": 1, "clients": 2})))
    assert repr(lost) == "Result(diverged in round 20)"
    assert lost.diverged
    assert (lost.state.server, lost.state.clients) == (1, 2)


def test_a_target_is_met_at_the_first_evaluation_that_is_good_enough():
    run = result([8, 2, 3, 1])
    assert run.rounds_to_target("gap", 2) == 10
    assert run.rounds_to_target("gap", 1, x="bytes_up") == 30 * 2**40
    assert run.rounds_to_target("gap", 0.9) is None
    assert run.rounds_to_target("gap", 8, maximize=True) == 0
    assert result([0.1, 0.5, 0.9], y="test_accuracy").rounds_to_target("test_accuracy", 0.8) == 20


@pytest.mark.parametrize(
    "call",
    [
        lambda grid: grid.results[0].rounds_to_target("gap", 3),
        lambda grid: grid.rounds_to_target("gap", 3, x="steps"),
        lambda grid: grid.best(target=3),
        lambda grid: grid.heatmap(target=3),
    ],
)
def test_a_target_met_between_sparse_evaluations_gets_its_range(call):
    def falling_after(count):
        return sweep(["algorithm.lr"], [([lr], [[9] * (count + abs(lr - 2)) + [1]]) for lr in (2, 1, 3)])

    with pytest.warns(fs.SimulationWarning, match="from 11 to 20.*lower eval_every") as caught:
        call(falling_after(2))
    assert [one.filename for one in caught] == [__file__]
    with warnings.catch_warnings(action="error", category=fs.SimulationWarning):
        call(falling_after(8))


@pytest.mark.parametrize(("y", "taken"), [("val_top1", "less"), ("dice_loss", "more")])
@pytest.mark.parametrize(
    "call",
    [
        lambda grid, y, **how: grid.best(y=y, **how),
        lambda grid, y, **how: grid.best(y=y, target=5, **how),
        lambda grid, y, **how: grid.heatmap(y, **how),
        lambda grid, y, **how: grid.rounds_to_target(y, 5, **how),
        lambda grid, y, **how: grid.results[0].rounds_to_target(y, 5, **how),
        lambda grid, y, **how: worst_tenth({y: np.ones(3)}, y, how.get("maximize")),
    ],
)
def test_a_direction_that_is_guessed_is_named(call, y, taken):
    more = taken == "more"
    grid = sweep(
        ["algorithm.lr"], [([lr], [[5, 5 + (lr == 2) * (1 if more else -1)]]) for lr in (1, 2, 3)], y
    )
    with pytest.warns(fs.SimulationWarning, match=f"so {taken} is taken as better; pass maximize") as caught:
        call(grid, y)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error", category=fs.SimulationWarning):
        call(grid, y, maximize=more)


def test_a_tie_of_all_values_is_not_called_an_edge():
    with pytest.warns(fs.SimulationWarning, match="gives the same gap, so the choice is arbitrary") as caught:
        sweep(["algorithm.lr"], [([lr], [[9, 1]]) for lr in (1, 2)]).best()
    assert len(caught) == 1


def test_the_tidy_table_has_a_row_for_each_run_and_evaluation():
    table = step_sizes().to_dataframe()
    assert list(table) == ["algorithm.lr", "seed", "round", "gap", "steps", "bytes_up", "diverged"]
    assert len(table) == 24
    assert table.iloc[14].tolist() == [0.1, 1, 20, 1.0, 100.0, 20 * 2**40, False]
    assert table["diverged"].tolist() == [False] * 20 + [True] * 4
    assert table["bytes_up"].dtype == np.int64


def test_cells_may_differ_in_metrics_and_length():
    grid = fs.Sweep(
        results=[result([2, 1]), result([3, 2, 1], y="train_loss")],
        settings=[{"experiment": "a"}, {"experiment": "b"}],
    )
    np.testing.assert_array_equal(grid.to_dataframe()["gap"], [2, 1, NAN, NAN, NAN])
    np.testing.assert_array_equal(grid.summary("train_loss")["train_loss_mean"], [NAN, 1])
    assert grid.rounds_to_target("gap", 1)["outcome"].tolist() == ["reached", "not measured"]


def test_the_summary_never_averages_a_diverged_seed_away():
    grid = step_sizes()
    summary = grid.summary()
    np.testing.assert_allclose(summary["gap_mean"], [4, 0.75, NAN])
    np.testing.assert_allclose(summary["gap_sd"], [2**0.5, 0.125**0.5, NAN])
    assert summary["diverged"].tolist() == [0, 0, 1]
    assert str(grid).splitlines()[3].split() == ["1", "30", "diverged", "-", "2", "1"]


def test_seeds_that_stopped_at_different_rounds_are_compared_at_a_common_one():
    runs = [result([8, 4, 2, 1]), result([8, 6], seed=1, status="interrupted")]
    grid = fs.Sweep(results=runs, settings=[{}, {}], status="interrupted")
    assert grid.summary()[["round", "gap_mean"]].iloc[0].tolist() == [10, 5]
    assert grid.rounds_to_target("gap", 1)["outcome"].tolist() == ["interrupted"]
    assert "interrupted" in str(grid)


def test_a_target_that_one_seed_misses_is_not_reached():
    table = step_sizes().rounds_to_target("gap", 3, x="steps")
    assert table["outcome"].tolist() == ["not reached", "reached", "diverged"]
    assert table["reached"].tolist() == [1, 2, 2]
    np.testing.assert_array_equal(table["steps_mean"], [NAN, 75, NAN])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([FedAvg(lr=0.3), FedProx(mu=0.1), FedProx(mu=1)], ["FedAvg", "FedProx(mu=0.1)", "FedProx(mu=1)"]),
        (
            [FedAvg(local_epochs=2), FedAvg(local_steps=2)],
            ["FedAvg(local_epochs=2)", "FedAvg(local_steps=2)"],
        ),
        ([FedAvg(lr=0.1), FedAvg(lr=0.100001)], ["FedAvg(lr=0.1)", "FedAvg(lr=0.100001)"]),
        (
            [FedAvg(), FedAvg(optimizer=fs.optimizers.Adam())],
            ["FedAvg(optimizer=SGD)", "FedAvg(optimizer=Adam)"],
        ),
        ([None, FedAvg(), 0.5], ["None", "FedAvg", 0.5]),
        ([(64,), (64, 32)], ["(64,)", "(64, 32)"]),
        ([np.zeros((3, 2)), np.ones((3, 2)), np.arange(2)], ["array 3x2 #1", "array 3x2 #2", "[0, 1]"]),
        ([lambda: 1, lambda: 2], ["<lambda> #1", "<lambda> #2"]),
    ],
)
def test_labels_are_short_and_tell_values_apart(values, expected):
    grid = sweep(["path"], [([value], [[2, 1]]) for value in values])
    assert grid.summary()["path"].tolist() == expected


def test_select_takes_values_labels_lists_and_seeds():
    algorithms = [FedAvg(), FedProx(mu=0.1), FedProx(mu=1)]
    grid = sweep(["algorithm"], [([one], [[9, k], [9, k + 10]]) for k, one in enumerate(algorithms)])

    def ends(where):
        return [run.metrics["gap"][-1] for run in grid.select(where).results]

    assert ends({"algorithm": FedProx(mu=1)}) == ends({"algorithm": "FedProx(mu=1)"}) == [2, 12]
    assert ends({"algorithm": "FedProx", "seed": 1}) == [11, 12]
    assert ends({"algorithm": ["FedAvg", FedProx(mu=1)], "seed": 0}) == [0, 2]
    assert len(step_sizes().select({"algorithm.lr": 0.1 * 0.1}).results) == 2


def test_the_best_value_is_chosen_on_the_mean_and_a_diverged_seed_rules_one_out():
    with warnings.catch_warnings(action="error"):
        best = step_sizes().best()
    assert best.summary()["algorithm.lr"].tolist() == [0.1]
    assert [run.seed for run in best.results] == [0, 1]
    assert best.tuned == ("algorithm.lr",)


@pytest.mark.filterwarnings("ignore::fedjax_sim.SimulationWarning")
@pytest.mark.parametrize(
    ("y", "options", "expected"),
    [
        ("gap", {}, 1),
        ("gap", {"last": 2}, 2),
        ("gap", {"target": 3.5}, 3),
        ("gap", {"target": 0.1}, 1),
        ("gap", {"maximize": True}, 3),
        ("avg_test_accuracy", {}, 3),
        ("inaccuracy", {}, 1),
    ],
)
def test_each_criterion_has_its_own_winner(y, options, expected):
    cells = [([1], [[9, 9, 7, 1]]), ([2], [[9, 5, 2, 2]]), ([3], [[9, 3, 3, 3]])]
    best = sweep(["algorithm.lr"], cells, y).best(y=y, **options)
    assert best.settings == [{"algorithm.lr": expected}]


def test_each_cell_is_tuned_alone_and_an_edge_is_named():
    ends = {FedAvg: [3, 1, 2], FedProx: [3, 2, 1]}
    cells = [([kind(lr=lr), lr], [[9, ends[kind][lr - 1]]]) for kind in ends for lr in (1, 2, 3)]
    with pytest.warns(
        fs.SimulationWarning, match=r"\(algorithm=FedProx\) lies on the grid's edge: 3 is the la"
    ):
        best = sweep(["algorithm", "algorithm.lr"], cells).best()
    assert best.summary()[["algorithm", "algorithm.lr"]].to_numpy().tolist() == [
        ["FedAvg", 2],
        ["FedProx", 3],
    ]


def test_a_cell_where_everything_diverged_stays_in_the_table():
    grid = sweep(["algorithm.lr"], [([2], [[1, NAN, NAN]]), ([1], [[1, 5, NAN]])])
    with pytest.warns(fs.SimulationWarning, match="Every value of algorithm.lr diverged"):
        summary = grid.best().summary()
    assert summary[["algorithm.lr", "diverged"]].to_numpy().tolist() == [[1, 1]]


def test_paths_that_move_together_are_tuned_together():
    grid = sweep(["rounds", "algorithm.lr"], [([k, 1 / k], [[9, abs(k - 2)]]) for k in (1, 2, 3)])
    with pytest.raises(fs.InputError, match="every path that moves with it"):
        grid.best()
    assert grid.best(("rounds", "algorithm.lr")).settings == [{"rounds": 2, "algorithm.lr": 0.5}]


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda grid: grid.best("lr"), "did you mean 'algorithm.lr'"),
        (lambda grid: grid.best(last=0), "number of evaluations"),
        (lambda grid: grid.summary("gaps"), "did you mean 'gap'"),
        (lambda grid: grid.select({"algorithm.lr": 0.2}), "choose from 0.01, 0.1, 1"),
        (lambda grid: grid.select("algorithm.lr"), "a dict"),
        (lambda grid: grid.rounds_to_target("gap", NAN), "give a value of gap"),
        (lambda grid: grid.rounds_to_target("gap", 1, x="gap"), "running total"),
    ],
)
def test_bad_requests_name_the_fix(call, advice):
    with pytest.raises(fs.InputError, match=advice):
        call(step_sizes())


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda grid: grid.best(last=5), "only 4 evaluation"),
        (lambda grid: grid.table(last=5), "only 4 evaluation"),
        (lambda grid: grid.best(x="steps"), "give a target"),
        (lambda grid: grid.heatmap(x="algorithm.lr"), "give a target"),
        (lambda grid: grid.differences(0.1, x="steps"), "give a target"),
    ],
)
@pytest.mark.filterwarnings("ignore::fedjax_sim.SimulationWarning")
def test_an_argument_that_cannot_take_effect_is_warned_of(call, advice):
    with pytest.warns(fs.SimulationWarning, match=advice):
        call(step_sizes())


def test_a_real_sweep_is_tuned_to_the_step_size_that_the_algebra_predicts():
    # On F(w) = (w - 1)^2 the gap after r rounds is (1 - 2 lr)^(2r).
    task = fs.tasks.Quadratic(hessians=[[[2.0]], [[2.0]]], optima=[[0.0], [2.0]])
    experiment = BASE.replace(task=task, rounds=6, eval_every=1)
    grid = fs.sweep(experiment, {"algorithm.lr": [0.05, 0.4, 0.8]}, seeds=2)
    np.testing.assert_allclose(grid.summary()["gap_mean"], np.array([0.9, 0.2, 0.6]) ** 12, rtol=0.02)
    np.testing.assert_array_equal(grid.rounds_to_target("gap", 0.01)["round_mean"], [NAN, 2, 5])
    assert grid.best().results[0].experiment.algorithm.lr == 0.4


def test_auc_is_the_default_metric_where_the_examples_define_it():
    both = Metrics(test_accuracy=np.array([0.9, 0.9]), test_auc=np.array([0.5, np.nan]))
    assert headline([both]) == "test_auc"
    assert headline([Metrics(both, test_auc=np.full(2, np.nan))]) == "test_accuracy"
    with pytest.raises(fs.InputError, match="did you mean 'test_auc'"):
        both["auc"]


def test_a_swept_path_given_as_a_metric_gets_the_ways_to_show_it():
    with pytest.raises(fs.InputError, match="swept path and not a metric.*x, hue or col"):
        step_sizes().plot(y="algorithm.lr")


@pytest.mark.parametrize(("examples", "name", "worst"), [(5, "test_accuracy", 0.2), (0, "test_auc", 0.6)])
def test_the_worst_tenth_is_by_auc_only_if_no_tested_client_lacks_it(examples, name, worst):
    columns = {
        "test_examples": np.array([5, 5, examples]),
        "test_accuracy": np.array([0.9, 0.8, 0.2 if examples else NAN]),
        "test_auc": np.array([0.7, 0.6, NAN]),
    }
    task = fs.tasks.Classification(partition=fs.partitions.IID(num_clients=3))
    run = fs.Result(
        experiment=fs.Experiment(task=task),
        metrics={"round": [0]},
        params=None,
        state={},
        details={"clients": columns},
        status="finished",
        rounds_done=0,
        environment={},
    )
    assert run.worst_tenth() == worst
    assert f"a mean {name} of {worst}." in report.report(run, [], "")
