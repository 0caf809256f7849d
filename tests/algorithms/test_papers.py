"""Algorithms against NumPy loops that have their papers' form and letters, on unequal clients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedjax_sim as fs
from fedjax_sim import algorithms as A
from fedjax_sim.participation import PowerOfChoice, Uniform
from tests.support.clients_by_hand import (
    DATA,
    LR,
    START,
    WORK,
    N,
    P,
    batches,
    cohorts,
    gradient,
    local_sgd,
    loss,
    mean,
    softmax_task,
)
from tests.support.problems import as_matrix, run, unequal_task

pytestmark = [pytest.mark.unoptimised, pytest.mark.usefixtures("x64")]
ROUNDS, SOME = 8, Uniform(cohort=3)
TOP_7 = fs.compression.TopK(fraction=1 / 3)


def close(got, expected):
    assert_allclose(got, expected, rtol=0, atol=1e-9, equal_nan=False)


def zeros():
    return np.zeros((N, *START.shape))


def top_7(rows):
    least = np.sort(np.abs(rows).reshape(N, -1))[:, -7]
    return np.where(np.abs(rows) >= least[:, None, None], rows, 0)


def test_proxskip():
    p = 0.3
    algorithm = A.ProxSkip(p=p, **WORK | {"local_epochs": None})
    result = run(softmax_task(), algorithm, ROUNDS, eval_every=1)
    lengths = np.diff(result.metrics["gradients"]).astype(int) // N
    assert len(set(lengths)) > 2

    x, h = zeros() + START, zeros()
    for length in lengths:
        for t, batch in enumerate(zip(*(batches(i, length) for i in range(N)), strict=True), 1):
            x_hat = x - LR * (np.array([gradient(x[i], batch[i]) for i in range(N)]) - h)
            x = zeros() + mean(x_hat - LR / p * h) if t == length else x_hat
            h = h + p / LR * (x - x_hat)
    close(result.params, x[0])
    close(p / LR * (result.params - result.state.clients), h)


@pytest.mark.parametrize("cls", [A.Mime, A.MimeLite])
def test_mime_with_momentum(cls):
    # The paper's momentum is a running mean, and SGD's a running sum.
    beta, x, m = 0.6, START, 0
    eta = LR / (1 - beta)
    for cohort in cohorts(SOME, ROUNDS):
        c, ends = mean([gradient(x, DATA[i]) for i in cohort], cohort), []
        for i in cohort:
            y = x
            for batch in batches(i):
                g = gradient(y, batch) + (c - gradient(x, batch) if cls is A.Mime else 0)
                y = y - eta * ((1 - beta) * g + beta * m)
            ends.append(y)
        x, m = mean(ends, cohort), (1 - beta) * c + beta * m
    algorithm = cls(optimizer=fs.optimizers.SGD(momentum=beta), **WORK)
    close(run(softmax_task(), algorithm, ROUNDS, participation=SOME).params, x)


def test_fedexp():
    eps, w, etas = 0.001, START, []
    for _ in range(ROUNDS):
        deltas = np.array([w - local_sgd(w, i) for i in range(N)])
        delta = mean(deltas)
        etas.append(max(1, mean((deltas**2).sum((1, 2))) / (2 * ((delta**2).sum() + eps))))
        w = w - etas[-1] * delta
    assert min(etas) == 1 and max(etas) > 1.2
    close(run(softmax_task(), A.FedExP(**WORK), ROUNDS).params, w)


def test_fedvarp():
    tau, eta_s, w, y = 4, 0.7, START, zeros()
    for cohort in cohorts(SOME, ROUNDS):
        ends = zeros()[cohort] + w
        for end, i in zip(ends, cohort, strict=True):
            for batch in batches(i, tau):
                end -= LR * gradient(end, batch)
        deltas = (w - ends) / (LR * tau)
        v = mean(y) + mean(deltas - y[cohort], cohort)
        w, y[cohort] = w - eta_s * LR * tau * v, deltas
    algorithm = A.FedVARP(server_lr=eta_s, **WORK | {"local_epochs": None, "local_steps": tau})
    result = run(softmax_task(), algorithm, ROUNDS, participation=SOME)
    close(result.params, w)
    close(result.state.clients, -LR * tau * y)


def exact_gradients(x):
    return np.array([gradient(x, own) for own in DATA])


def summed_local_gradients(x):
    return np.array([x - local_sgd(x, i) for i in range(N)]) / LR


# The papers have one exact gradient a round. With local work, the sum of its gradients takes that place.
with_both_gradients = pytest.mark.parametrize(
    ("work", "gradients"),
    [({"lr": LR}, exact_gradients), (WORK, summed_local_gradients)],
    ids=["exact", "local"],
)


@with_both_gradients
def test_ef21(work, gradients):
    x = START
    g_i = top_7(gradients(x))
    g = mean(g_i)
    for _ in range(ROUNDS):
        x = x - LR * g
        c = top_7(gradients(x) - g_i)
        g_i, g = g_i + c, g + mean(c)
    close(run(softmax_task(), A.EF21(**work), ROUNDS, compression=TOP_7).params, x)


@with_both_gradients
def test_diana(work, gradients):
    alpha, x, h_i, h = 0.4, START, zeros(), 0
    for _ in range(ROUNDS):
        delta_hat = top_7(gradients(x) - h_i)
        x = x - LR * (h + mean(delta_hat))
        h_i, h = h_i + alpha * delta_hat, h + alpha * mean(delta_hat)
    result = run(softmax_task(), A.Diana(alpha=alpha, **work), ROUNDS, compression=TOP_7)
    close(result.params, x)
    close(result.state.clients, -LR * h_i)


@with_both_gradients
def test_marina(work, gradients):
    result = run(softmax_task(), A.Marina(p=0.4, **work), 12, compression=TOP_7, eval_every=1)
    first, *coins = np.diff(result.metrics["bytes_up"]) == N * START.nbytes
    assert first and 1 < sum(coins) < len(coins) - 1

    g = mean(gradients(START))
    before, x = START, START - LR * g
    for c in coins:
        g = mean(gradients(x) if c else g + top_7(gradients(x) - gradients(before)))
        before, x = x, x - LR * g
    close(result.params, x)


def test_marinas_idle_exchange_adds_nothing_under_a_robust_rule():
    task, marina = fs.tasks.RandomQuadratic(num_clients=5, dim=3), A.Marina(p=0.4)
    untrimmed = run(task, marina, 8, aggregator=fs.aggregators.TrimmedMean(trim=0))
    close(untrimmed.params, run(task, marina, 8).params)


@pytest.mark.parametrize("q", [0, 0.5, 3])
def test_q_fedavg(q):
    L, w = 1 / LR, START
    for _ in range(ROUNDS):
        deltas, h = [], []
        for k in range(N):
            F, delta_w = loss(w, DATA[k]), L * (w - local_sgd(w, k))
            deltas.append(F**q * delta_w)
            h.append(q * F ** (q - 1) * (delta_w**2).sum() + L * F**q)
        w = w - mean(deltas) / mean(h)
    close(run(softmax_task(), A.QFFL(q=q, **WORK), ROUNDS).params, w)


def test_gradient_tracking_on_a_ring():
    K, x, c = 4, zeros() + START, zeros()
    W = sum(np.roll(np.eye(N), shift, 1) for shift in (-1, 0, 1)) / 3
    for _ in range(ROUNDS):
        ends = x.copy()
        for i in range(N):
            for batch in batches(i, K):
                ends[i] -= LR * (N * P[i] * gradient(ends[i], batch) + c[i])
        z = (x - ends) / (K * LR)
        x, c = np.tensordot(W, x - K * LR * z, 1), c - z + np.tensordot(W, z, 1)
    algorithm = A.GradientTracking(**WORK | {"local_epochs": None, "local_steps": K})
    result = run(
        softmax_task(), algorithm, ROUNDS, protocol=fs.protocols.Gossip(topology=fs.topologies.Ring())
    )
    close(result.params, x.mean(0))
    close(result.metrics["consensus"][-1], x.var(0).sum())


def test_power_of_choice_among_all_clients():
    w, chosen = START, set()
    for _ in range(ROUNDS):
        cohort = np.argsort([loss(w, own) for own in DATA])[-3:]
        w = np.mean([local_sgd(w, k) for k in cohort], axis=0)
        chosen.add(frozenset(cohort))
    assert len(chosen) > 2
    selection = PowerOfChoice(cohort=3, candidates=N)
    close(run(softmax_task(), A.FedAvg(**WORK), ROUNDS, participation=selection).params, w)


def test_ifca():
    algorithm = A.IFCA(clusters=3, **WORK)
    start, first, result = (run(unequal_task(), algorithm, rounds) for rounds in (0, 1, ROUNDS))

    def models(params):
        return np.concatenate([params["output"]["kernel"], params["output"]["bias"][:, None]], axis=1)

    def best():
        return np.array([np.argmin([loss(one, own) for one in theta]) for own in DATA])

    theta, drawn = models(start.params), first.state.clients
    for t in range(ROUNDS):
        j_hat = best() if t else drawn
        for j in set(j_hat):
            members = np.flatnonzero(j_hat == j)
            theta[j] = mean([local_sgd(theta[j], i) for i in members], members)
    assert len(set(j_hat)) > 1 and (j_hat != drawn).any()
    close(models(result.params), theta)
    assert_array_equal(result.state.clients, j_hat)
    close(result.metrics["train_loss"][-1], mean([loss(theta[j], DATA[i]) for i, j in enumerate(best())]))


@pytest.mark.parametrize("adaptive", [False, True])
def test_apfl(adaptive):
    algorithm = A.APFL(alpha=0.9, adaptive=adaptive, **WORK)
    start, result = (run(unequal_task(), algorithm, rounds, participation=SOME) for rounds in (0, ROUNDS))
    w = as_matrix(start.params)
    v, alpha = zeros() + w, np.full(N, 0.9)
    for cohort in cohorts(SOME, ROUNDS):
        ends = []
        for i in cohort:
            w_i = w
            for batch in batches(i):
                at_v_bar = gradient(alpha[i] * v[i] + (1 - alpha[i]) * w_i, batch)
                by_v, by_alpha = alpha[i] * at_v_bar, np.vdot(v[i] - w_i, at_v_bar)
                w_i, v[i] = w_i - LR * gradient(w_i, batch), v[i] - LR * by_v
                alpha[i] = np.clip(alpha[i] - adaptive * LR * by_alpha, 0, 1)
            ends.append(w_i)
        w = mean(ends, cohort)
    v_bar = [alpha[i] * v[i] + (1 - alpha[i]) * w for i in range(N)]
    assert (alpha == 1).any() == adaptive and (alpha < 1).any()
    close(as_matrix(result.params), w)
    close(result.state.clients["alpha"], alpha)
    close(as_matrix(result.model(client=3).params), v_bar[3])
    close(result.metrics["train_loss"][-1], mean([loss(v_bar[i], DATA[i]) for i in range(N)]))


def mlp_weights(params):
    return [params[layer][part] for layer in ("hidden_0", "output") for part in ("kernel", "bias")]


def representation(w, x):
    return np.maximum(x @ w[0] + w[1], 0)


def similarity(z, other):
    """Each row's cosine, and its derivative by z."""
    length, unit = np.linalg.norm(z, axis=1, keepdims=True), other / np.linalg.norm(other, axis=1)[:, None]
    cosine = (z * unit).sum(1, keepdims=True) / length
    return cosine, (unit - cosine * z / length) / length


def moon_gradient(w, w_glob, w_prev, x, y, mu, tau):
    """Of the cross-entropy - mu log(e^(glob / tau) / (e^(glob / tau) + e^(prev / tau)))."""
    z = representation(w, x)
    odds = np.exp(z @ w[2] + w[3])
    by_scores = odds / odds.sum(1, keepdims=True) - np.eye(3)[y]
    by_z = by_scores @ w[2].T
    if w_prev is not None:
        (glob, by_glob), (prev, by_prev) = (similarity(z, representation(one, x)) for one in (w_glob, w_prev))
        wrong = np.exp(prev / tau) / (np.exp(glob / tau) + np.exp(prev / tau))
        by_z += mu * wrong * (by_prev - by_glob) / tau
    by_z *= z > 0
    return [total / len(y) for total in (x.T @ by_z, by_z.sum(0), z.T @ by_scores, by_scores.sum(0))]


def test_moon():
    mu, tau, task = 2.0, 0.4, unequal_task(model=fs.models.MLP(hidden=16))
    algorithm = A.Moon(mu=mu, temperature=tau, **WORK)
    start, result = (run(task, algorithm, rounds, participation=SOME) for rounds in (0, ROUNDS))
    w, previous = mlp_weights(start.params), [None] * N
    for cohort in cohorts(SOME, ROUNDS):
        for i in cohort:
            w_i = w
            for x, y in batches(i):
                slopes = moon_gradient(w_i, w, previous[i], x, y, mu, tau)
                w_i = [part - LR * slope for part, slope in zip(w_i, slopes, strict=True)]
            previous[i] = w_i
        w = [mean([previous[i][part] for i in cohort], cohort) for part in range(4)]
    for got, expected in zip(mlp_weights(result.params), w, strict=True):
        close(got, expected)
