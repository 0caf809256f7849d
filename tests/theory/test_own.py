"""A user's own bound: its arguments, its overlay in each cell, and the verdict on it."""

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.theory import check, theorem

pytestmark = pytest.mark.unoptimised

# Two like clients with F_k = h (w - 1)^2 / 2, on which a step multiplies the gap by (1 - lr h)^2.
ALIKE = fs.Experiment(
    task=fs.tasks.Quadratic(hessians=[1.0, 1.0], optima=[1.0, 1.0]),
    algorithm=fs.algorithms.FedAvg(lr=0.1, local_steps=2),
    rounds=200,
    eval_every=1,
)
CURVATURES, LR = [np.full(2, 1.0), np.full(2, 2.0)], "algorithm.lr"


@theorem("gap")
def exact(mu, lr, steps, gap_0):
    return (1 - lr * mu) ** (2 * steps) * gap_0


@pytest.fixture(scope="module")
def runs():
    return fs.sweep(ALIKE, {LR: [0.1, 0.2], "task.hessians": CURVATURES}, seeds=2)


def made_up(gaps, experiment=ALIKE):
    """A sweep whose gaps, by seed and round, start at 1 and are then these."""
    rounds, base = np.arange(len(gaps[0]) + 1), experiment.replace(rounds=len(gaps[0]))
    facts = {
        "params": None,
        "state": {},
        "status": "finished",
        "rounds_done": 1,
        "environment": {"x64": True},
    }
    metrics = ({"round": rounds, "steps": rounds, "gap": np.append(1.0, row)} for row in gaps)
    return fs.Sweep(
        results=[fs.Result(experiment=base, metrics=m, **facts) for m in metrics], settings=[{}] * len(gaps)
    )


def level(height):
    return theorem("gap")(lambda rounds: np.where(rounds > 0, height, np.inf))


def dashed(ax):
    return [line for line in ax.lines if line.get_linestyle() == "--" and len(line.get_xdata())]


def test_arguments_are_filled_by_name(runs):
    seen = {}

    @theorem("distance_sq")
    def spy(L, lr, local_steps, num_clients, cohort, distance_0, rounds, steps, experiment, p=7):
        seen.update(locals())
        return {"falling": 1 / rounds, "flat": L}

    bound = spy(runs.results[-1], x="steps", known={"L": 5})
    names = "L", "lr", "local_steps", "num_clients", "cohort", "distance_0", "p"
    assert [seen[name] for name in names] == [5, 0.2, 2, 2, 2, 1, 7]
    assert seen["steps"].tolist() == bound.xs.tolist() == list(range(0, 401, 2))
    assert bound.ys[:3].tolist() == [np.inf, 6, 5.5] and bound.terms["flat"][-1] == 5
    assert bound.measured[1] == pytest.approx(0.6**4)
    averaged = theorem("gap", running_mean=True)(lambda rounds: rounds)(runs.results[-1])
    assert averaged.ys[:2].tolist() == [1, 2]
    assert averaged.measured[:2] == pytest.approx([1, (1 + 0.6**4) / 2])


def test_each_curve_gets_its_own_bound_in_its_panel_and_colour(runs):
    figure = runs.plot("gap", x="steps", hue=LR, overlay=exact)
    for ax, h in zip(figure.axes, (1, 2), strict=True):
        curves = [line for line in ax.lines if line.get_linestyle() == "-"]
        for curve, line, lr in zip(curves, dashed(ax), (0.1, 0.2), strict=True):
            assert line.get_color() == curve.get_color()
            assert line.get_xdata()[3] == 6
            assert line.get_ydata()[3] == pytest.approx(h / 2 * (1 - lr * h) ** 12)
    assert [text.get_text() for text in figure.legends[0].get_texts()].count("exact") == 1
    assert figure.axes[0].get_ylim()[0] > 1e-25


def test_a_square_is_drawn_as_its_root_and_a_swept_axis_gets_the_last_value(runs):
    square = theorem("distance_sq")(lambda lr, rounds: (lr * rounds) ** 2)
    for line in dashed(runs.plot("distance", x=LR, overlay=square).axes[0]):
        assert line.get_xydata() == pytest.approx(np.array([[0.1, 20], [0.2, 40]]))
    for overlay in square, square(runs.results[0]):
        (line,) = dashed(runs.results[0].plot("distance", overlay=overlay).axes[0])
        assert line.get_ydata()[-1] == pytest.approx(20)


def test_a_function_gets_the_cells_own_experiment(runs):
    seen = []
    runs.plot("gap", overlay=lambda cell: seen.append(cell.experiment.algorithm.lr) or exact(cell))
    assert seen == [0.1, 0.1, 0.2, 0.2]


def test_our_bounds_are_drawn_and_checked_where_they_apply(runs):
    with pytest.warns(fs.SimulationWarning, match="leaves out 3 of 4 cells"):
        figure = runs.plot("gap", hue=LR, overlay=fs.theory.khaled_bound)
    assert [len(dashed(ax)) for ax in figure.axes] == [1, 0]
    verdict = check(runs, fs.theory.khaled_bound)
    assert verdict.to_dataframe()["status"].tolist() == ["holds"] + ["not covered"] * 3
    verdict = check(runs, fs.theory.yu_bound)
    assert verdict and verdict.estimates == ("G_sq",) and "Only estimated: G_sq" in str(verdict)


def test_an_exact_bound_holds_though_rounding_stops_the_runs(runs):
    assert runs.results[0].metrics["gap"][-1] > 1e6 * exact(runs.results[0]).ys[-1]
    verdict = check(runs, exact)
    assert verdict.status == "holds" and "rounding" in str(verdict)
    assert verdict.measured == pytest.approx(verdict.bound, rel=1e-4)


def test_the_verdict_names_the_cell_and_round(runs):
    def dipping(depth):
        @theorem("gap")
        def dips(mu, lr, steps, gap_0):
            factor = np.where((steps == 6) & (lr == 0.2) & (mu == 1), depth, 2)
            return factor * (1 - lr * mu) ** (2 * steps) * gap_0

        return check(runs, dips)

    for verdict, status in (dipping(0.999), "broken"), (dipping(1.001), "holds"):
        assert (verdict.status, verdict.round, verdict.cell[LR]) == (status, 3, 0.2)
        assert verdict.cell["task.hessians"][0] == 1
        assert verdict.measured == pytest.approx(0.5 * 0.8**12, rel=1e-5)
        assert "round 3 of algorithm.lr=0.2" in str(verdict)


def test_a_diverged_run_breaks_a_bound():
    with pytest.warns(fs.SimulationWarning, match="diverged"):
        blown = fs.sweep(ALIKE, {LR: [0.1, 0.2, 0.3, 1e15]}, seeds=2)
    verdict = check(blown, level(10.0))
    assert (verdict.status, verdict.cell, verdict.measured) == ("broken", {LR: 1e15}, np.inf)
    assert check(blown, level(1e300)).status == "undecided"


def test_no_constant_is_read_off_a_diverged_run():
    # F = w^4 / 4 has the curvature 12 at the start, w = 2, and each step of size 1 goes further out.
    task = fs.tasks.Custom(loss=lambda w, row: (w - row) ** 4 / 4, data=np.zeros(2), init=np.array(2.0))
    with pytest.warns(fs.SimulationWarning, match="diverged"):
        blown = fs.run(fs.Experiment(task=task, algorithm=fs.algorithms.FedAvg(lr=1.0), rounds=9))
    verdict = check(blown, theorem("train_loss")(lambda L: L))
    assert (verdict.status, verdict.bound) == ("broken", pytest.approx(12))
    with pytest.raises(fs.InputError, match="G_sq is not known, as a run diverged"):
        check(blown, theorem("train_loss")(lambda G_sq: G_sq))


def test_one_seed_confirms_nothing(runs):
    verdict = check(runs.results[0], level(100.0))
    assert verdict.status == "undecided" and "One seed" in str(verdict)


@pytest.mark.parametrize("seeds", [4, 16])
def test_noise_neither_breaks_a_true_bound_nor_confirms_a_false_one(seeds):
    # A squared normal, as is the gap in one dimension, has the mean 1 and is mostly below it.
    rng = np.random.default_rng(seeds)
    true = [check(made_up(rng.normal(size=(seeds, 100)) ** 2), level(1.0)).status for _ in range(100)]
    false = [check(made_up(rng.normal(size=(seeds, 1)) ** 2), level(0.99)).status for _ in range(100)]
    assert true.count("broken") <= 2 and false.count("holds") <= 2


def test_enough_seeds_decide():
    noisy = made_up(np.random.default_rng(0).normal(size=(1000, 20)) ** 2)
    statuses = [check(noisy, level(height)).status for height in (0.7, 1.0, 1.4)]
    assert statuses == ["broken", "undecided", "holds"]


def test_seeds_that_drew_the_same_cohort_are_not_taken_for_exact():
    sampled = ALIKE.replace(participation=fs.participation.Uniform(cohort=1))
    for height, status in (0.9, "broken"), (1.1, "holds"):
        assert check(made_up(np.ones((3, 1))), level(height)).status == status
        assert check(made_up(np.ones((3, 1)), sampled), level(height)).status == "undecided"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda runs: theorem(lambda L: L), "which metric it bounds"),
        (lambda runs: check(runs, lambda L, rounds: L), "wrap it"),
        (lambda runs: runs.plot("gap", overlay=lambda rounds: 1), "wrap it"),
        (lambda runs: runs.plot("distance", overlay=exact), "is about gap, not distance"),
        (lambda runs: check(runs, exact(runs.results[0])), "without calling it"),
        (lambda runs: check(runs, lambda cell: 1.0), "cannot be checked"),
        (lambda runs: check(runs, theorem("gaps")(lambda: 1)), "did you mean 'gap'"),
        (lambda runs: check(runs, theorem("gap")(lambda sigma: 1)), "did you mean 'sigma_sq'"),
        (lambda runs: check(runs, theorem("gap")(lambda: None)), "does not cover"),
        (lambda runs: check(runs, theorem("gap")(lambda L: np.sqrt(-L))), "NaN in every round"),
        (lambda runs: check(runs, theorem("gap")(lambda: np.inf)), "nothing to check"),
        (lambda runs: check(runs, theorem("gap")(lambda rounds: rounds[1:])), "each of the 201"),
        (lambda runs: check(runs, theorem("gap")(lambda rounds: rounds > 1)), "the bound itself"),
        (lambda runs: exact(runs), "choose one with select"),
    ],
)
def test_bad_input(runs, call, message):
    with pytest.raises(fs.InputError, match=message):
        call(runs)
