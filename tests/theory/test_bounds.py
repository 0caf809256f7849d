"""The two bounds: values worked by hand, runs that stay under them, and runs that they refuse."""

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from experiments import looseness

pytestmark = pytest.mark.unoptimised

# F_0 = (w - 0)^2 / 2 and F_1 = 3 (w - 1)^2 / 2, so w* = 0.75, F* = Gamma = 0.1875, L = 3 and mu = 1.
TWO = fs.Experiment(
    task=fs.tasks.Quadratic(hessians=[1, 3], optima=[0, 1], noise=0.5),
    algorithm=fs.algorithms.FedAvg(
        lr=fs.schedules.InverseTime(scale=2, offset=24, per="step"), local_steps=4
    ),
    rounds=5,
)
FIXED = TWO.replace({"algorithm.lr": 0.1})
UNEQUAL = {"task.weights": [3, 1]}


def unrun(experiment, **metrics):
    """A result with made-up metrics, for what depends only on the experiment."""
    rounds = experiment.evaluation_rounds()
    values = {"gap": 0.5, "train_loss": 2, "distance": 0.75, "grad_norm_sq": 1, "max_local_grad_sq": 9}
    columns = {
        name: np.full(len(rounds), value) for name, value in (values | {"rejected": 0} | metrics).items()
    }
    return fs.Result(
        experiment=experiment,
        metrics={"round": rounds, **columns},
        params=None,
        state={"server": None, "clients": None},
        status="finished",
        rounds_done=experiment.rounds,
        environment={},
    )


def test_the_schedule():
    assert fs.theory.li_schedule(FIXED) == TWO.algorithm.lr
    assert fs.theory.li_schedule(FIXED.replace({"algorithm.local_steps": 40})).offset == 40
    scaled = fs.theory.with_scheme(FIXED.replace({"task.weights": [1, 3]}), "transformed II", cohort=1)
    assert fs.theory.li_schedule(scaled) == fs.schedules.InverseTime(scale=4, offset=72, per="step")


@pytest.mark.parametrize(
    ("scheme", "cohort", "c"),
    [
        ("full", None, 0),
        ("I", 1, 576),
        ("I", 3, 192),
        ("II", 1, 576),
        ("II", 2, 0),
        ("transformed II", 1, 576),
    ],
)
def test_li_by_hand(scheme, cohort, c):
    bound = fs.theory.li_bound(unrun(fs.theory.with_scheme(TWO, scheme, cohort=cohort)), x="steps")
    b = 0.125 + 6 * 3 * 0.1875 + 8 * 9 * 9
    assert bound.xs.tolist() == [0, 4, 8, 12, 16, 20]
    assert bound.ys == pytest.approx(3 / (23 + bound.xs) * (2 * (b + c) + 12 * 0.75**2))
    assert sum(bound.terms.values()) == pytest.approx(bound.ys)


def test_li_corrects_for_a_finite_population_and_takes_a_more_cautious_schedule():
    task = fs.tasks.Quadratic(hessians=[1] * 5, optima=[0] * 5)
    lr = fs.schedules.InverseTime(scale=4, offset=21, per="step")
    experiment = TWO.replace(
        {"algorithm.lr": lr}, task=task, participation=fs.participation.Uniform(cohort=2)
    )
    bound = fs.theory.li_bound(unrun(experiment))
    assert bound.terms["sampling"][-1] == pytest.approx(2 / 40 * 4 * (3 / 4 * 4 * 16 * 9 / 2))


def test_the_mean_gap_never_exceeds_the_bound_of_li_et_al_on_sixty_random_problems():
    table = looseness.measure(problems=60, rounds=100, seeds=4)
    assert len(table) == 60
    assert set(table["scheme"]) == {"full", "I", "II", "transformed II"}
    assert (table["least_ratio"] > 1).all()


def test_a_bound_is_drawn_and_printed():
    runs = fs.sweep(TWO, seeds=4)
    bound = fs.theory.li_bound(runs)
    assert bound.measured == pytest.approx(np.mean([run.metrics["gap"] for run in runs.results], axis=0))
    assert bound.constants["G_sq"] == max(run.metrics["max_local_grad_sq"][-1] for run in runs.results)
    (line,) = [
        line for line in runs.plot("gap", overlay=bound).axes[0].lines if line.get_label() == bound.label
    ]
    assert line.get_ydata() == pytest.approx(bound.ys)
    assert "3-smooth and 1-strongly convex" in str(bound)


def test_yu_by_hand():
    bound = fs.theory.yu_bound(unrun(FIXED, grad_norm_sq=[6, 4, 2, 0, 3, 100]), x="steps")
    theorem = 2 * 0.5 / (0.1 * bound.xs) + 4 * 0.01 * 16 * 9 * 9 + 3 * 0.1 * 0.25 / 2
    assert bound.xs.tolist() == [4, 8, 12, 16, 20]
    assert sum(bound.terms.values()) == pytest.approx(theorem)
    assert bound.ys == pytest.approx((theorem**0.5 + 0.9 * np.mean([0, 1, 4, 9]) ** 0.5) ** 2)
    assert bound.measured.tolist() == [6, 5, 4, 3, 3]


def test_with_one_local_step_yu_is_the_theorem_itself():
    bound = fs.theory.yu_bound(unrun(FIXED.replace({"algorithm.local_steps": 1})))
    assert bound.ys == pytest.approx(sum(bound.terms.values()))


def test_nonconvex_runs_stay_under_the_bound_of_yu_et_al():
    experiment = fs.Experiment(
        task=fs.tasks.Nonconvex(noise=1),
        algorithm=fs.algorithms.FedAvg(local_steps=1),
        rounds=300,
        eval_every=1,
    )
    grid = {
        "algorithm.lr": [0.003, 0.05, 0.5],
        "algorithm.local_steps": [1, 8],
        "task.heterogeneity": [0.2, 3.0],
    }
    runs = fs.sweep(experiment, grid, seeds=4)
    bounds = [fs.theory.yu_bound(runs.select(settings)) for settings in runs.settings[::4]]
    ratios = np.array([bound.ys / bound.measured for bound in bounds])
    assert 1 < ratios.min() < 5


def quartic(w, center):
    return jnp.sum((w - center) ** 4)


def test_a_custom_task_needs_its_constants_given():
    task = fs.tasks.Custom(loss=quartic, data=np.eye(2), init=np.zeros(2))
    result = unrun(FIXED.replace(task=task))
    with pytest.raises(fs.InputError, match="only an estimate"):
        fs.theory.yu_bound(result)
    with pytest.raises(fs.InputError, match="mu is not known"):
        fs.theory.li_schedule(result.experiment)
    with pytest.raises(fs.InputError, match="above the first loss"):
        fs.theory.yu_bound(result, known={"L": 5, "F_star": 3})
    bound = fs.theory.yu_bound(result, known={"L": 5, "F_star": 0})
    assert bound.terms["start"][0] == pytest.approx(2 * 2 / (0.1 * 4))


LOGISTIC = fs.tasks.Classification(
    data=fs.data.Arrays(x=np.arange(8.0)[:, None] / 8, y=np.arange(8) % 2, clients=np.arange(8) // 4), l2=1
)


def test_logistic_regression_stays_under_the_bound_of_li_et_al():
    algorithm = fs.algorithms.FedAvg(local_steps=2, batch_size=2, batch_order="independent")
    experiment = fs.Experiment(task=LOGISTIC, algorithm=algorithm, rounds=50)
    bound = fs.theory.li_bound(
        fs.sweep(experiment.replace({"algorithm.lr": fs.theory.li_schedule(experiment)}), seeds=4)
    )
    assert (bound.measured < bound.ys).all()
    assert bound.constants.kinds["L"] == "upper bound"


@pytest.mark.parametrize("bound", [fs.theory.li_bound, fs.theory.yu_bound])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": fs.algorithms.Scaffold(local_steps=4)}, "Scaffold; use FedAvg"),
        ({"algorithm": fs.algorithms.FedProx(local_steps=4, mu=1)}, "proximal term"),
        ({"algorithm.optimizer": fs.optimizers.SGD(momentum=0.9)}, "optimizer=SGD"),
        ({"algorithm.server_optimizer": fs.optimizers.Adam()}, "server_optimizer=Adam"),
        ({"algorithm.server_lr": 2}, "set it to 1"),
        ({"algorithm.local_steps": [2, 3]}, "same number of steps"),
        ({"algorithm": fs.algorithms.FedAvg(local_epochs=2)}, "local_steps"),
        ({"task": LOGISTIC, "algorithm.batch_size": 2}, "batch_order='independent'"),
        ({"participation": fs.participation.Poisson(rate=0.5)}, "with_scheme"),
        ({"participation": fs.participation.Uniform(cohort=1), **UNEQUAL}, "with_scheme"),
        ({"aggregator.weights": "equal", **UNEQUAL}, "with_scheme"),
        ({"algorithm.scale_losses": True, **UNEQUAL}, "with_scheme"),
    ],
)
def test_both_refuse(bound, changes, message):
    with pytest.raises(fs.InputError, match=message):
        bound(unrun(TWO.replace(changes)))


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        (FIXED, "falls as 1/t.*li_schedule"),
        (TWO.replace({"algorithm.lr.per": "round"}), "every local step"),
        (TWO.replace({"algorithm.lr.scale": 1.9}), "at least 2/mu = 2,"),
        (TWO.replace({"algorithm.lr.offset": 23}), "offset of at least .* = 24,"),
        (TWO.replace({"algorithm.local_steps": 30}), "offset of at least .* = 30,"),
        (TWO.replace(task=fs.tasks.Nonconvex()), "strongly convex.*yu_bound"),
        (TWO.replace({"task.hessians": [0, 3]}), "strongly convex"),
        (fs.theory.with_scheme(TWO, "original", cohort=1), "with_scheme"),
        (fs.theory.with_scheme(TWO.replace(UNEQUAL), "II", cohort=1), "unequal weight.*transformed II"),
    ],
)
def test_li_refuses(experiment, message):
    with pytest.raises(fs.InputError, match=message):
        fs.theory.li_bound(unrun(experiment))


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        (TWO, "fixed step size"),
        (FIXED.replace({"algorithm.lr": 0.34}), "at most 1/L, where L = 3,"),
        (FIXED.replace({"algorithm.lr": 0}), "above 0"),
        (FIXED.replace(UNEQUAL), "'transformed II', cohort=2"),
        (fs.theory.with_scheme(FIXED, "II", cohort=1), "all clients"),
        (fs.theory.with_scheme(FIXED, "I", cohort=2), "all clients"),
        (FIXED.replace(eval_every=2), "eval_every=1"),
        (FIXED.replace(rounds=0), "at least one"),
    ],
)
def test_yu_refuses(experiment, message):
    with pytest.raises(fs.InputError, match=message):
        fs.theory.yu_bound(unrun(experiment))


def test_what_is_not_the_seeds_of_one_sound_run_is_refused():
    cells = fs.Sweep(results=[unrun(TWO), unrun(FIXED)], settings=[{"rounds": 1}, {"rounds": 2}])
    for runs, message in [(cells, "select"), (TWO, "fs.run"), (unrun(TWO, rejected=1), "rejected")]:
        with pytest.raises(fs.InputError, match=message):
            fs.theory.li_bound(runs)
    with pytest.raises(fs.InputError, match="'round' or 'steps'"):
        fs.theory.li_bound(unrun(TWO), x="bytes_up")
