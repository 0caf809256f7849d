"""DP-FTRL: its account, its noise as the model shows it, and the limit that the run holds clients to."""

import itertools

import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.participation import Full, Poisson, Uniform, Weighted
from fedjax_sim.planning.assembly import assemble
from fedjax_sim.privacy import DPFTRL, tree
from fedjax_sim.round.server import initial_state
from tests.support.problems import assert_same_results
from tests.support.specimens import absolute_error

dp = pytest.importorskip("dp_accounting")
pytestmark = [pytest.mark.unoptimised, pytest.mark.filterwarnings("ignore:The training loss never changed")]

CLIENTS, DIM, ROUNDS = 24, 4000, 16
# Client k's update is one clip norm along axis k, wherever the model is.
PULLED = fs.Experiment(
    task=fs.tasks.Quadratic(hessians=np.full((CLIENTS, DIM), 1e-9), optima=1e12 * np.eye(CLIENTS, DIM)),
    algorithm=fs.algorithms.FedAvg(lr=1),
    participation=Uniform(cohort=4),
    fleet=fs.fleets.Fleet(
        seconds_per_step=fs.fleets.LogNormal(), dropout=0.2, availability=fs.fleets.Intermittent(period=2)
    ),
    protocol=fs.protocols.Synchronous(deadline=3),
    privacy=DPFTRL(max_turns=3, min_separation=3),
    rounds=ROUNDS,
)
CROWD = fs.Experiment(task=fs.tasks.RandomQuadratic(num_clients=1000, dim=1), participation=Uniform(cohort=1))


def planned(experiment):
    return assemble(experiment, experiment.task.problem())


def test_one_turn_costs_what_dp_accounting_says_of_a_tree():
    account = planned(CROWD.replace(privacy=DPFTRL(noise_multiplier=5), rounds=1000))[1].account
    rounds = np.array([1, 2, 3, 511, 512, 1000])
    for count, epsilon in zip(rounds.tolist(), account.epsilons(rounds), strict=True):
        books = dp.rdp.RdpAccountant(neighboring_relation=dp.NeighboringRelation.REPLACE_SPECIAL)
        books.compose(dp.SingleEpochTreeAggregationDpEvent(5, count))
        assert epsilon == pytest.approx(books.get_epsilon(1e-5), rel=1e-12)
    assert epsilon == pytest.approx(2.8137, abs=5e-5)
    assert account.record(epsilon, 1000)["relation"] == "zero out"
    tight = planned(CROWD.replace(privacy=DPFTRL(epsilon=2, accountant="pld"), rounds=1000))[1].account
    assert tight.noise_multiplier == pytest.approx(10**0.5 * dp.get_sigma_gaussian(2, 1e-5), rel=1e-3)


def dearest_by_listing(rounds, turns, separation):
    return max(
        sum(sum(t >> h == i for t in chosen) ** 2 for h in range(4) for i in range(rounds >> h))
        for count in range(turns + 1)
        for chosen in itertools.combinations(range(rounds), count)
        if all(later - earlier >= separation for earlier, later in itertools.pairwise(chosen))
    )


@pytest.mark.parametrize(("turns", "separation"), [(1, 3), (2, 1), (3, 3), (4, 2), (4, 3), (3, 5)])
def test_several_turns_cost_what_the_dearest_schedule_does(turns, separation, monkeypatch):
    rounds, sensitivity = np.arange(14), tree.Sensitivity(turns, separation)
    listed = [dearest_by_listing(count, turns, separation) for count in rounds.tolist()]
    assert sensitivity.after(rounds).tolist() == listed
    monkeypatch.setattr(tree, "MOST_TURNS_SEARCHED", 0)
    assert (sensitivity.after(rounds) >= listed).all()
    assert separation > 2 or sensitivity.after(rounds).tolist() == listed


def covariance_of_the_tree(efficient):
    """Of the running sums' noise, from least squares on each widest node's own subtree or that node alone."""
    nodes = [(i << h, 1 << h) for h in range(5) for i in range(ROUNDS >> h)]
    covers = np.array([[first <= t < first + width for t in range(ROUNDS)] for first, width in nodes], float)
    weights = np.zeros((ROUNDS, len(nodes)))
    for done in range(1, ROUNDS + 1):
        for h in (h for h in range(5) if done >> h & 1):
            own = covers[nodes.index((done >> h + 1 << h + 1, 1 << h))]
            used = (covers <= own).all(1) if efficient else (covers == own).all(1)
            weights[done - 1, used] += own @ np.linalg.pinv(covers[used])
    return weights @ weights.T


def models_of(experiment):
    state, models = fs.functional.init(experiment), []
    for _ in range(experiment.rounds):
        state = fs.functional.step(experiment, state)[0]
        models.append(np.asarray(state.params))
    return np.array(models)


@pytest.mark.parametrize("efficient", [False, True])
def test_the_running_sums_have_the_trees_noise(efficient):
    experiment = PULLED.replace({"privacy.efficient": efficient, "privacy.clip_norm": 0.5})
    noise = models_of(experiment.replace({"privacy.noise_multiplier": 3}))[:, CLIENTS:] * 4 / 1.5
    found, wanted = noise @ noise.T / noise.shape[1], covariance_of_the_tree(efficient)
    assert efficient or np.diag(wanted) == pytest.approx([t.bit_count() for t in range(1, ROUNDS + 1)])
    scale = np.sqrt(np.outer(np.diag(wanted), np.diag(wanted)))
    assert np.abs((found - wanted) / scale).max() < 4 * (2 / DIM) ** 0.5


def test_nothing_that_a_run_holds_grows_with_the_rounds():
    def shapes(rounds):
        plan = planned(PULLED.replace({"privacy.max_turns": None}, rounds=rounds))[0]
        return jax.tree.map(np.shape, jax.tree.leaves((plan, initial_state.eval_shape(plan))))

    assert shapes(2) == shapes(10**9)


def test_the_model_shows_that_clients_keep_to_the_limit_under_availability_dropout_and_a_deadline():
    experiment = PULLED.replace({"privacy.noise_multiplier": 0})
    reported = np.diff(4 * models_of(experiment)[:, :CLIENTS], axis=0, prepend=0).round().astype(int)
    gaps = np.concatenate([np.diff(np.flatnonzero(own)) for own in reported.T])
    assert (reported.max(), reported.sum(0).max(), gaps.min()) == (1, 3, 3)
    turns = fs.timeline(experiment)
    assert {"dropped out", "too late"} < set(turns["fate"])
    assert turns["client"].value_counts().max() > 3  # A lost turn is not counted.
    used = turns[turns["fate"] == "reported"]
    assert sorted(zip(used["round"] - 1, used["client"], strict=True)) == list(
        map(tuple, np.argwhere(reported))
    )


def test_a_sweep_of_limits_is_its_runs_and_a_folder_goes_on_to_the_same_bits_within_the_limit(tmp_path):
    experiment = PULLED.replace({"privacy.epsilon": 3}, eval_every=1)
    short = fs.run(experiment.replace(rounds=7), out=tmp_path, devices=1)
    with pytest.raises(fs.InputError, match="run out after 18 of the 19 rounds"):
        fs.run(experiment.replace(rounds=19), out=tmp_path, devices=1)
    with pytest.warns(fs.SimulationWarning, match="passed the target"):
        longer = fs.run(experiment, out=tmp_path, devices=1)
    given = {"privacy.epsilon": None, "privacy.noise_multiplier": short.privacy["noise_multiplier"]}
    assert_same_results(longer, fs.run(experiment.replace(given), devices=1), 0)
    cells = fs.sweep(experiment.replace(given), {"privacy.min_separation": [3, 5]}, devices=1).results
    assert cells[0].environment["rows"] == 2
    for cell in cells:
        np.testing.assert_allclose(cell.params, fs.run(cell.experiment, devices=1).params, atol=1e-4)
    assert cells[1].privacy["epsilon"] < cells[0].privacy["epsilon"]


def test_cells_whose_clients_take_other_steps_keep_their_own_counts():
    experiment = CROWD.replace(
        {"task.num_clients": 6, "protocol.deadline": 3.5},
        algorithm=fs.algorithms.ProxSkip(),
        privacy=DPFTRL(),
        rounds=6,
    )
    cells = fs.sweep(experiment, {"algorithm.p": [0.2, 0.9]}, devices=1).results
    used = [fs.timeline(cell.experiment)["steps"].sum() for cell in cells]
    assert [cell.metrics["gradients"][-1] for cell in cells] == used


def test_uniform_cohorts_are_full_until_every_client_with_data_has_had_its_turn():
    holders = np.arange(0, 40, 3)
    task = fs.tasks.Custom(loss=absolute_error, data=holders / 2, clients=holders, init=0.0)
    experiment = fs.Experiment(
        task=task, participation=Uniform(cohort=1), privacy=DPFTRL(), rounds=len(holders)
    )
    assert sorted(fs.timeline(experiment)["client"]) == holders.tolist()


class Own(fs.protocols.Synchronous):
    pass


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rounds": 1001}, "run out after 1,000 of the 1,001 rounds.* raise max_turns to 2"),
        ({"participation": Full()}, "run out after 1 of the 100"),
        ({"participation": Poisson(rate=0.02)}, "run out after 50 of"),
        (
            {"participation.cohort": 30, "privacy": DPFTRL(max_turns=9, min_separation=34)},
            "lower min_separation to 33",
        ),
        ({"participation": Weighted(cohort=1)}, "DPFTRL cannot bound"),
        ({"protocol": Own()}, "cannot hold Own to its limit"),
        ({"protocol": fs.protocols.Hierarchical()}, "one sum a round"),
        ({"aggregator": fs.aggregators.Mean(weights="size")}, "equal weights"),
    ],
)
def test_a_schedule_that_breaks_the_limit_is_refused(changes, message):
    with pytest.raises(fs.InputError, match=message):
        fs.run(CROWD.replace(privacy=DPFTRL()).replace(changes))


def test_the_notes_say_when_cohorts_can_fall_short():
    def notes(participation, **limit):
        return " ".join(planned(CROWD.replace(participation=participation, privacy=DPFTRL(**limit)))[1].notes)

    assert notes(Uniform(cohort=10)) == "Each client reports in at most one round."
    assert "cohorts shrink" in notes(Poisson(rate=0.01))
    assert "fill the last rounds" in notes(Uniform(cohort=20), max_turns=2, min_separation=10)
    assert notes(Uniform(cohort=20), max_turns=None, min_separation=50).endswith(
        "2 rounds, at least 50 apart."
    )
