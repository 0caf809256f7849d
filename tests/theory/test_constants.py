"""Constants against plain NumPy, SciPy's minimisers and hand-worked values."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

import fedjax_sim as fs

pytestmark = [pytest.mark.unoptimised, pytest.mark.usefixtures("x64")]

H = np.array([[[3, 1], [1, 2]], [[1, 0], [0, 4]], [[2, -1], [-1, 1]]], float)
A = np.array([[1, 0], [-1, 2], [0, -3]], float)
P = np.array([0.5, 0.3, 0.2])
OPTIMUM = np.array([0.699421965318, 0.870905587669])


def three(noise=0.0):
    return fs.tasks.Quadratic(hessians=H, optima=A, weights=P, noise=noise)


def test_three_quadratics():
    found = fs.theory.constants(three(noise=0.5))
    gradients = np.einsum("kij,kj->ki", H, OPTIMUM - A)
    least = P @ (gradients * (OPTIMUM - A)).sum(1) / 2
    assert dict(found) == pytest.approx(
        {
            "L": 4,
            "mu": (3 - 5**0.5) / 2,
            "F_star": least,
            "Gamma": least,
            "sigma_sq": 0.5,
            "weighted_sigma_sq": 0.5 * 0.38,
            "dissimilarity": P @ (gradients**2).sum(1),
            "zeta_sq": P @ (gradients**2).sum(1),
            "L_pooled": np.linalg.norm(np.tensordot(P, H, 1), 2),
            "hessian_dissimilarity": np.linalg.norm(H - np.tensordot(P, H, 1), 2, (1, 2)).max(),
        }
    )
    assert set(found.kinds.values()) == {"exact"}
    assert found.client_sigma_sq.tolist() == [0.5] * 3


def test_scaled_losses_are_those_of_the_scaled_problem():
    scaled = fs.theory.with_scheme(fs.Experiment(task=three(noise=0.5)), "transformed II", cohort=2)
    found = fs.theory.constants(scaled)
    explicit = fs.theory.constants(fs.tasks.Quadratic(hessians=3 * P[:, None, None] * H, optima=A))
    for name in ("L", "mu", "F_star", "Gamma", "dissimilarity"):
        assert found[name] == pytest.approx(explicit[name])
    assert found.client_sigma_sq == pytest.approx(0.5 * (3 * P) ** 2)
    assert found["weighted_sigma_sq"] == pytest.approx(0.5 * 0.38)


def test_a_client_of_no_weight_is_left_out_and_an_indefinite_one_has_no_minimum():
    ignored = fs.theory.constants(fs.tasks.Quadratic(hessians=[2, -9], optima=[0, 1], weights=[1, 0]))
    assert (ignored["L"], ignored["mu"], ignored["Gamma"]) == (2, 2, 0)
    saddle = fs.theory.constants(fs.tasks.Quadratic(hessians=[2, -1], optima=[0, 1]))
    assert (saddle["L"], saddle["mu"], saddle["Gamma"]) == (2, -1, np.inf)


def test_generated_clients_in_chunks_equal_the_same_clients_stored(monkeypatch):
    monkeypatch.setattr("fedjax_sim.tasks.quadratic._NUMBERS_A_PIECE", 30)
    task = fs.tasks.RandomQuadratic(num_clients=47, dim=3, noise=0.2, seed=11)
    hessians, optima = map(np.asarray, jax.vmap(task.problem().client)(jnp.arange(47)))
    gradients = hessians * (task.problem().optimum - optima)
    found = fs.theory.constants(task)
    assert (found["L"], found["mu"]) == pytest.approx((hessians.max(), hessians.min()))
    assert found["Gamma"] == pytest.approx((gradients**2 / hessians).sum() / 2 / 47)
    assert found["dissimilarity"] == pytest.approx((gradients**2).sum() / 47)
    assert found["weighted_sigma_sq"] == pytest.approx(3 * 0.04 / 47)


def test_a_million_generated_clients_approach_their_law():
    found = fs.theory.constants(fs.tasks.RandomQuadratic(num_clients=10**6, dim=2, heterogeneity=3))
    assert (found["L"], found["mu"]) == pytest.approx((1.5, 0.05), rel=1e-4)
    assert found["dissimilarity"] == pytest.approx(9 * 1.01, rel=0.01)
    assert len(found.client_sigma_sq) == 10**6


def test_nonconvex_finds_the_global_minimum_among_local_ones():
    centers = np.array([[-9, 0], [-8.5, 1], [0, 30], [7, 31], [7.2, 32], [7.5, -4]])
    found = fs.theory.constants(fs.tasks.Nonconvex(centers=centers, noise=2))
    grid = np.linspace(-10, 33, 860_001)
    least = sum(np.log1p((grid[:, None] - column) ** 2).mean(1).min() for column in centers.T)
    assert (found["F_star"], found["Gamma"]) == pytest.approx((least, least), abs=1e-8)
    second = np.diff(np.log1p(np.linspace(-5, 5, 10_001) ** 2), 2) / 1e-6
    assert (found["L"], found["mu"]) == pytest.approx((second.max(), second.min()), rel=1e-4)
    assert found["sigma_sq"] == 8


RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(21, 2)), np.arange(21) % 3
OWNERS = np.repeat([0, 1, 2], [3, 7, 11])
FEATURES = np.column_stack([X, np.ones(21)])


def softmax_task(l2=0.1, **options):
    return fs.tasks.Classification(data=fs.data.Arrays(x=X, y=Y, clients=OWNERS), l2=l2, **options)


def loss(w, rows):
    log_p = special.log_softmax(FEATURES[rows] @ w.reshape(3, 3), axis=1)
    return -log_p[np.arange(len(log_p)), Y[rows]].mean() + 0.05 * w @ w


def example_gradients(w, rows):
    slopes = special.softmax(FEATURES[rows] @ w.reshape(3, 3), axis=1) - np.eye(3)[Y[rows]]
    return np.einsum("ni,nj->nij", FEATURES[rows], slopes).reshape(-1, 9) + 0.1 * w


def minimum(rows):
    return optimize.minimize(
        loss, np.zeros(9), (rows,), jac=lambda w, rows: example_gradients(w, rows).mean(0), tol=1e-11
    )


def test_logistic_regression():
    batches = fs.algorithms.FedAvg(batch_size=4, batch_order="independent")
    found = fs.theory.constants(fs.Experiment(task=softmax_task(), algorithm=batches))
    shares, clients, best = np.array([3, 7, 11]) / 21, [k == OWNERS for k in range(3)], minimum(OWNERS >= 0)
    assert found["F_star"] == pytest.approx(best.fun, abs=1e-9)
    assert found["Gamma"] == pytest.approx(best.fun - shares @ [minimum(r).fun for r in clients], abs=1e-9)
    gradients = np.array([example_gradients(best.x, rows).mean(0) for rows in clients])
    assert found["dissimilarity"] == pytest.approx(shares @ (gradients**2).sum(1), rel=1e-6)
    assert [found.kinds[name] for name in ("L", "sigma_sq", "mu")] == ["upper bound", "upper bound", "exact"]

    curvatures = []
    for w, (k, rows) in itertools.product(np.random.default_rng(1).normal(size=(40, 9)), enumerate(clients)):
        hessian = optimize.approx_fprime(w, lambda w, rows=rows: example_gradients(w, rows).mean(0))
        curvatures += np.linalg.eigvalsh(hessian).tolist()
        assert example_gradients(w, rows).var(0).sum() / 4 <= found.client_sigma_sq[k]
    assert found["L"] / 2 < max(curvatures) <= found["L"]
    assert min(curvatures) == pytest.approx(found["mu"], abs=1e-5)


def test_without_a_solved_optimum_gamma_is_absent():
    found = fs.theory.constants(softmax_task(l2=0))
    assert found["mu"] == 0
    assert found.kinds["dissimilarity"] == "estimate"
    assert "Gamma" not in found
    with pytest.raises(fs.InputError, match="Gamma is not known.*solve=True"):
        found["Gamma"]


def squared_error(w, row):
    return (row[0] @ w - row[1]) ** 2 / 2


def test_estimates_for_a_custom_loss_equal_those_of_least_squares():
    task = fs.tasks.Custom(loss=squared_error, data=(X, Y * 1.0), clients=OWNERS, init=np.zeros(2))
    experiment = fs.Experiment(task=task, algorithm=fs.algorithms.FedAvg(batch_size=4))
    found = fs.theory.constants(experiment)
    features, gradients = ([each[k == OWNERS] for k in range(3)] for each in (X, -X * Y[:, None]))
    assert found["L"] == pytest.approx(max(np.linalg.eigvalsh(x.T @ x / len(x))[-1] for x in features))
    # A pass's last batch has three examples, and the first client has no more than that.
    variances = [np.mean(list(itertools.combinations(g, 3)), axis=1).var(0).sum() for g in gradients]
    assert found.client_sigma_sq == pytest.approx(variances)
    whole = np.concatenate(gradients).mean(0)
    spread = sum(len(g) / 21 * ((g.mean(0) - whole) ** 2).sum() for g in gradients)
    assert found["dissimilarity"] == pytest.approx(spread)
    assert set(found.kinds.values()) == {"estimate"}
    assert not {"mu", "Gamma", "F_star"} & set(found)
    assert "sigma_sq" not in fs.theory.constants(experiment.replace({"algorithm.batch_order": "ordered"}))


def test_a_custom_optimum_gives_the_least_loss():
    best, residual = np.linalg.lstsq(X, Y * 1.0)[:2]
    task = fs.tasks.Custom(
        loss=squared_error, data=(X, Y * 1.0), clients=OWNERS, init=np.zeros(2), optimum=best
    )
    found = fs.theory.constants(task, known={"mu": 0.25})
    assert found["F_star"] == pytest.approx(residual[0] / 42)
    assert (found["mu"], found.kinds["mu"], found.kinds["dissimilarity"]) == (0.25, "given", "exact")


def test_a_network_has_estimates():
    found = fs.theory.constants(softmax_task(model=fs.models.MLP(hidden=3)))
    assert found.kinds == {
        "L": "estimate",
        "sigma_sq": "exact",
        "weighted_sigma_sq": "exact",
        "dissimilarity": "estimate",
    }
    assert 0.1 < found["L"] < np.inf


class Dropping(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3)(nn.Dropout(self.rate, deterministic=not train)(x))


def test_a_full_batch_has_no_variance_unless_the_model_draws_random_numbers():
    def variance(rate):
        return fs.theory.theorem("round")(lambda sigma_sq: sigma_sq)(
            unrun(softmax_task(model=Dropping(rate)))
        )

    assert variance(0.0).ys.tolist() == [0]
    with pytest.raises(fs.InputError, match="sigma_sq is not known.*dropout"):
        variance(0.5)


def unrun(task, **settings):
    experiment, metrics = fs.Experiment(task=task, **settings), {"round": np.arange(1)}
    facts = {"params": None, "state": {}, "status": "finished", "rounds_done": 0, "environment": {}}
    return fs.Result(experiment=experiment, metrics=metrics, **facts)


def test_seeds_that_redraw_the_task_share_no_constants():
    task = fs.tasks.Logistic(
        data=fs.data.Arrays(x=X, y=Y > 0), partition=fs.partitions.IID(num_clients=3), l2=0.1
    )
    results = [unrun(task, redraw="partition", seed=seed) for seed in range(2)]
    bound = fs.theory.theorem("round")(lambda L: L)
    for result in results:
        data = result.experiment.task.dataset()
        each = [np.linalg.norm(data.x[data.clients.rows(k)], 2) ** 2 / 7 for k in range(3)]
        assert bound(result).ys == pytest.approx(max(each) / 4 + 0.1)
    for call in (bound, fs.theory.constants):
        with pytest.raises(fs.InputError, match="each seed has its own"):
            call(fs.Sweep(results=results, settings=[{}, {}]))


def test_g_squared_is_the_largest_gradient_met():
    result = fs.run(fs.Experiment(task=three(), algorithm=fs.algorithms.FedAvg(local_steps=3), rounds=4))
    w, largest = np.zeros(2), 0
    for _ in range(4):
        local = np.tile(w, (3, 1))
        for _ in range(3):
            gradients = np.einsum("kij,kj->ki", H, local - A)
            local, largest = local - 0.1 * gradients, max(largest, (gradients**2).sum(1).max())
        w = P @ local
    found = fs.theory.constants(result)
    assert (found["G_sq"], found.kinds["G_sq"]) == (pytest.approx(largest), "estimate")


def test_the_table_shows_kinds_and_reasons():
    found = fs.theory.constants(three())
    lines = str(found).splitlines()
    assert lines[0].split()[:3] == ["L", "4", "exact"]
    assert "fs.run" in lines[-1]
    assert found.to_dataframe().loc["L"].tolist()[:2] == [4, "exact"]
    with pytest.raises(fs.InputError, match="did you mean 'Gamma'"):
        found["gamma"]


@pytest.mark.parametrize(
    ("source", "known", "message"),
    [
        ("runs/a", None, "has no constants"),
        (fs.tasks.Classification(data=fs.data.Synthetic(num_clients=3, stored=False)), None, "stored=True"),
        (three(), {"l": 1}, "did you mean 'L'"),
        (three(), {"L": np.nan}, "finite"),
        (three(), {"L": -1}, "at least 0"),
        (three(), 4, "give a dict"),
    ],
)
def test_bad_input(source, known, message):
    with pytest.raises(fs.InputError, match=message):
        fs.theory.constants(source, known=known)


def test_a_run_with_no_whole_model_on_the_server_is_probed_at_the_first():
    x = np.random.default_rng(0).normal(size=(8, 2))
    data = fs.data.Arrays(x=x, y=np.arange(8) % 2, clients=np.arange(8) // 4)
    task = fs.tasks.Classification(data=data, model=fs.models.MLP(hidden=(3,)))
    experiment = fs.Experiment(task=task, algorithm=fs.algorithms.FedPer(), rounds=1)
    found = fs.theory.constants(fs.run(experiment))
    assert found["dissimilarity"] == fs.theory.constants(experiment)["dissimilarity"] > 0
    assert "at the first model" in str(found)
