"""Stratified and grouped splits, and the validation rows of a task."""

import numpy as np
import pandas as pd
import pytest

import fedjax_sim as fs
from fedjax_sim.core.errors import Doubt


def rare_table():
    """Five sites of forty rows, of which six are positive."""
    return pd.DataFrame(
        {
            "site": np.repeat([f"s{k}" for k in range(5)], 40),
            "v": np.random.default_rng(0).normal(size=200),
            "ill": np.tile(np.arange(40) < 6, 5).astype(int),
        }
    )


def numbered(rows, rng, **more):
    """Examples whose one feature is their row's number."""
    return fs.data.Arrays(x=np.arange(rows) + 0.5, y=rng.integers(3, size=rows), **more)


def rows_of(x):
    return x[:, 0].astype(int)


@pytest.mark.parametrize("fraction", [0.1, 0.2])
def test_a_stratified_split_gives_every_site_a_positive_test_row(fraction):
    def fewest(**how):
        table = fs.data.Table(path=rare_table(), label="ill", client="site", test_fraction=fraction, **how)
        each = [table.replace(seed=seed).load() for seed in range(20)]
        assert {len(data.y_test) for data in each} == {round(200 * fraction)}
        return min(np.bincount(data.test_clients.owners, data.y_test, 5).min() for data in each)

    assert fewest(stratify=True) == 1
    assert fewest() == 0


@pytest.mark.parametrize("seed", range(20))
def test_each_class_of_each_client_gives_its_share_rounded_up_or_down(seed):
    rng = np.random.default_rng(seed)
    rows, fraction = int(rng.integers(200, 400)), rng.uniform(0.1, 0.6)
    clients = rng.integers(6, size=rows)
    given = numbered(rows, rng, clients=clients, test_fraction=fraction, stratify=True, seed=seed)
    data, strata = given.load(), clients * 3 + given.y
    tested = rows_of(data.x_test)
    assert sorted([*rows_of(data.x), *tested]) == list(range(rows))
    assert len(tested) == round(rows * fraction)
    assert abs(np.bincount(strata[tested], minlength=18) - fraction * np.bincount(strata)).max() < 1


@pytest.mark.parametrize("seed", range(20))
def test_a_group_is_in_one_of_training_validation_and_test_even_across_clients(seed):
    rng = np.random.default_rng(seed)
    groups, clients = rng.integers(60, size=300), rng.integers(4, size=300)
    data = numbered(300, rng, clients=clients, groups=groups, test_fraction=0.2, stratify=seed % 2 == 0)
    partition = fs.partitions.IID(num_clients=7) if seed % 3 == 0 else None
    task = fs.tasks.Classification(
        data=data.replace(seed=seed), partition=partition, validation_fraction=0.25
    )
    dealt = task.dataset()
    parts = [set(groups[rows_of(x)]) for x in (dealt.x, dealt.x_val, dealt.x_test)]
    assert sum(map(len, parts)) == len(set(groups))
    assert 10 <= len(parts[1]) <= 13 and 10 <= len(parts[2]) <= 13


def test_a_tables_group_is_no_feature_and_a_given_split_that_parts_one_is_doubted():
    frame = rare_table().assign(
        Patient=np.arange(200) // 4, part=np.where(np.arange(200) < 10, "test", "train")
    )
    table = fs.data.Table(path=frame, label="ill", client="site", group="patient", scale=None)
    data = table.replace(drop="part").load()
    patient = dict(zip(frame.v, frame.Patient, strict=True))
    assert data.x.shape == (160, 1)
    assert not {patient[v] for v in data.x[:, 0]} & {patient[v] for v in data.x_test[:, 0]}
    assert table.replace(drop="part").report().detail["Patient"] == "50 groups"
    (note,) = table.replace(split="part").load().notes
    assert isinstance(note, Doubt) and note.startswith("1 group(s) have both")
    with pytest.raises(fs.InputError, match="Patient"):
        table.replace(path=frame.assign(Patient=frame.Patient.where(frame.index != 3)), drop="part").load()


def test_a_class_too_rare_to_stratify_is_refused_and_one_rare_at_a_site_is_noted():
    x, clients = np.arange(21.0), np.arange(21) // 11
    with pytest.raises(fs.InputError, match=r"two rows of a class.*\['b'\].*merge it"):
        fs.data.Arrays(x=x, y=["a"] * 20 + ["b"], test_fraction=0.2, stratify=True).load()
    with pytest.raises(fs.InputError, match="stratify needs one class"):
        fs.data.Arrays(x=x, y=x / 2, test_fraction=0.2, stratify=True).load()
    y = ["b"] * 5 + ["a"] * 15 + ["b"]
    data = fs.data.Arrays(x=x, y=y, clients=clients, test_fraction=0.2, stratify=True).load()
    assert data.notes == ("1 of 2 clients have a class with no test row: [1].",)


@pytest.mark.parametrize("seed", range(10))
def test_validation_takes_a_share_of_each_clients_own_rows_and_leaves_the_test_set(seed):
    data = numbered(500, np.random.default_rng(seed), test_fraction=0.2)
    task = fs.tasks.Classification(data=data, partition=fs.partitions.Dirichlet(num_clients=12, seed=seed))
    before, after = task.dataset(), task.replace(validation_fraction=0.15).dataset()
    for k in range(12):
        own, held = after.x[after.clients.rows(k)], after.x_val[after.val_clients.rows(k)]
        assert sorted([*rows_of(own), *rows_of(held)]) == sorted(rows_of(before.x[before.clients.rows(k)]))
        assert abs(len(held) - 0.15 * before.clients.sizes[k]) < 1
    assert len(after.y_val) == 60  # For any partition, so that a sweep compiles once.
    np.testing.assert_array_equal(after.x_test, before.x_test)
    np.testing.assert_array_equal(after.test_clients.owners, before.test_clients.owners)


def test_clients_too_small_for_validation_are_counted():
    clients = ["big"] * 18 + ["one", "other"]
    task = fs.tasks.Classification(
        data=numbered(20, np.random.default_rng(0), clients=clients), validation_fraction=0.2
    )
    assert task.notes() == ("2 of 3 clients are too small to give a validation row: ['one', 'other'].",)
    with pytest.raises(fs.InputError, match="No client has a second row"):
        task.replace(partition=fs.partitions.IID(num_clients=20)).dataset()


def table_of(frame, **how):
    return fs.data.Table(path=frame, label="ill", client="site", drop="id", **how)


TASKS = {
    "pooled": lambda frame: fs.tasks.Classification(data=table_of(frame)),
    "by client": lambda frame: fs.tasks.Classification(data=table_of(frame, scale="client"), public=20),
    "dealt": lambda frame: fs.tasks.Classification(data=table_of(frame), partition=fs.partitions.Dirichlet()),
    "shifted": lambda frame: fs.tasks.Classification(
        data=fs.data.Arrays(x=frame[["v"]].to_numpy(), y=frame["ill"].to_numpy(), test_fraction=0.2),
        partition=fs.partitions.FeatureSkew(),
        public=20,
    ),
    "logistic": lambda frame: fs.tasks.Logistic(data=table_of(frame), l2=0.1),
    "vertical": lambda frame: fs.tasks.Vertical(
        parties=[frame[["id", "v"]], frame[["id", "ill", "word"]]], label="ill", matching="plain"
    ),
}


@pytest.mark.parametrize("name", TASKS)
def test_no_validation_row_reaches_training_or_fitted_scaling(name):
    def dealt(frame):
        return TASKS[name](frame).replace(validation_fraction=0.25).dataset()

    frame = rare_table().assign(id=np.arange(200), word=np.tile(["a", "b"], 100))
    before, edited = dealt(frame), 0
    for row in range(0, 200, 6):
        other = frame.copy()
        other.loc[row, ["v", "word"]] = 1000.0, "new"
        after = dealt(other)
        if after.x_val[:, 0].max() > 100:
            edited += 1
            for field in "x", "x_test", "public":
                np.testing.assert_array_equal(getattr(after, field), getattr(before, field))
    assert edited >= 2


def test_no_public_example_is_of_a_validation_group():
    data = numbered(200, np.random.default_rng(0), groups=np.arange(200) // 5, clients=np.arange(200) // 50)
    task = fs.tasks.Classification(data=data, public=40)
    offered, tuned = rows_of(task.dataset().public), task.replace(validation_fraction=0.3).dataset()
    kept = offered[~np.isin(offered // 5, rows_of(tuned.x_val) // 5)]
    assert 0 < len(kept) < 40 and rows_of(tuned.public).tolist() == kept.tolist()
    assert tuned.notes[-1].startswith(f"{40 - len(kept)} of 40 public examples are left out")


def test_no_validation_row_reaches_the_labels_scaling_or_the_vocabulary():
    rng, split = (
        np.random.default_rng(0),
        {"partition": fs.partitions.IID(num_clients=2), "validation_fraction": 0.3},
    )
    y = rng.normal(size=20)
    task = fs.tasks.Regression(data=fs.data.Arrays(x=np.arange(20.0), y=y), scale_labels=True, **split)
    data = task.dataset()
    trained = y[rows_of(data.x)]
    np.testing.assert_allclose(data.y_val, (y[rows_of(data.x_val)] - trained.mean()) / trained.std())
    texts = fs.data.Arrays(x=[f"the w{k} ends" for k in range(25)], test_fraction=0.2)
    task = fs.tasks.NextWord(data=texts, **split)
    data = task.dataset()
    assert (len(data.x), len(data.x_val), len(data.x_test)) == (14, 6, 5)
    assert len(task.schema().fitted["vocabulary"]) == 3 + 2 + 14
    assert (data.y_val[:, 1] == 1).all()  # The unknown word.
