"""Chooses the examples that are held out, for testing and for validation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from fedjax_sim.core.errors import Doubt, InputError, brief
from fedjax_sim.data.base import Assignment, Dataset


def count_held_out(rows: int, fraction: float, noun: str = "examples") -> int:
    """How many of `rows` a fraction holds out: the nearest number, and at least one unless it is 0."""
    count = max(1, round(rows * fraction)) if fraction else 0
    if count >= rows:
        raise InputError(
            f"test_fraction={fraction} leaves none of {rows:,} {noun} to train on; lower it or add some."
        )
    return count


def hold_out(dataset: Dataset, fraction: float, seed: int, stratify: bool = False) -> Dataset:
    """`dataset` with some rows moved to the test set. Both sets keep their order."""
    is_test, notes = rows_to_test(dataset := dataclasses.replace(dataset, stratify=stratify), fraction, seed)
    return dataclasses.replace(split(dataset, is_test), notes=notes) if is_test.any() else dataset


def rows_to_test(dataset: Dataset, fraction: float, seed: int) -> tuple[np.ndarray, tuple[str, ...]]:
    """A mask of the rows to test on, and the data's notes with any on that choice. It reads no `x`."""
    owners = None if dataset.clients is None or not fraction else dataset.clients.owners
    if not fraction or not (dataset.stratify or dataset.groups is not None):
        return held_out_rows(len(dataset.y), owners, fraction, seed), dataset.notes
    return _from_each_client(dataset, fraction, np.random.default_rng(seed), "test")


def held_out_rows(
    rows: int, owners: np.ndarray | None, fraction: float, seed: int, noun: str = "examples"
) -> np.ndarray:
    """A mask of a random share of the rows. `owners` has each row's client, if there are clients."""
    is_test, count = np.zeros(rows, bool), count_held_out(rows, fraction, noun)
    if not count:
        return is_test
    order = np.random.default_rng(seed).permutation(rows)
    if owners is not None:
        # Each client's last row goes to the back of the queue, so no client is emptied needlessly. Its first
        # would do that too, but would cost nearly every client a test row, and small ones their only one.
        lasts = np.full(int(owners.max()) + 1, -1)
        np.maximum.at(lasts, owners[order], np.arange(rows))
        reserved = np.sort(lasts[lasts >= 0])
        order = np.concatenate([np.delete(order, reserved), order[reserved]])
    is_test[order[:count]] = True
    return is_test


def _from_each_client(
    dataset: Dataset, fraction: float, rng: np.random.Generator, purpose: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    """A mask of that share of each client's groups, or else rows, and if it is stratified, of each class's.

    scikit-learn's splitters may leave a site's rare class without a held-out row, and know no clients.
    """
    rows = np.arange(len(dataset.y))
    owners = 0 * rows if dataset.clients is None else dataset.clients.owners.astype(np.int64)
    unit_of_row = rows if dataset.groups is None else np.unique(dataset.groups, return_inverse=True)[1]
    labels = dataset.y if dataset.stratify else 0 * rows
    if dataset.stratify:
        _require_two_of_each(dataset, unit_of_row)
    # A group counts for its rarest class, and for a client that has a row of that.
    order = np.lexsort((rng.random(len(rows)), np.bincount(labels)[labels], unit_of_row))
    firsts = order[np.unique(unit_of_row[order], return_index=True)[1]]
    width = int(labels.max()) + 1
    strata, stratum, sizes = np.unique(
        owners[firsts] * width + labels[firsts], return_inverse=True, return_counts=True
    )
    held, total = np.bincount(owners[firsts]), np.array([max(1, round(len(firsts) * fraction))])
    quotas = _quotas(sizes, fraction, strata // width, _quotas(held, fraction, 0 * held, total, rng), rng)
    chosen = (_ranks(stratum, rng.random(len(firsts))) < quotas[stratum])[unit_of_row]
    # Groups that span clients could take all the rows of one.
    is_emptied = np.bincount(owners[~chosen], minlength=owners.max() + 1)[owners] == 0
    chosen &= ~np.isin(unit_of_row, unit_of_row[is_emptied])
    noun = "row" if dataset.groups is None else "group"
    if not chosen.any():
        raise InputError(
            f"No client has a second {noun}{' of a class' * dataset.stratify} to hold out for "
            f"{purpose}_fraction={fraction}; use fewer clients, or leave out stratify or the groups."
        )
    return chosen, dataset.notes + _shortfalls(dataset, owners, labels, chosen, purpose)


def _require_two_of_each(dataset: Dataset, units: np.ndarray) -> None:
    if dataset.classes is None:
        raise InputError("stratify needs one class for each example, and the data has none; leave it out.")
    count = len(dataset.classes)
    sizes = np.bincount(np.unique(units.astype(np.int64) * count + dataset.y) % count)
    if rare := [dataset.classes[number] for number in np.flatnonzero(sizes == 1)]:
        noun = "row" if dataset.groups is None else "group"
        raise InputError(
            f"stratify needs two {noun}s of a class, to train on one and hold out one, and each class in "
            f"{brief(rare)} has one left; merge it into another, drop it, or leave stratify out."
        )


def _quotas(
    sizes: np.ndarray, fraction: float, parents: np.ndarray, totals: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """That share of each size, rounded so that those of one parent add up to its total, and never all.

    Those that would get nothing are rounded up first, and then those with the largest remainder.
    """
    exact = sizes * fraction
    quotas = np.minimum(np.floor(exact + 1e-9), np.maximum(sizes - 1, 0)).astype(int)
    has_spare = quotas + 1 < sizes
    claims = np.where(has_spare, (quotas == 0) + exact - quotas, -1) + 1e-6 * rng.random(len(sizes))
    left = totals - np.bincount(parents, quotas, len(totals))
    return quotas + (has_spare & (_ranks(parents, -claims) < left[parents]))


def _ranks(parents: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each item's place among those of its parent, by its key."""
    counts = np.bincount(parents)
    return np.argsort(np.lexsort((keys, parents))) - (np.cumsum(counts) - counts)[parents]


def _shortfalls(
    dataset: Dataset, owners: np.ndarray, labels: np.ndarray, chosen: np.ndarray, purpose: str
) -> tuple[str, ...]:
    """Notes on the clients that gave no row, and on those that gave none of one of their classes."""
    pairs, width = owners * (labels.max() + 1) + labels, labels.max() + 1
    none = np.setdiff1d(owners, owners[chosen])
    some = np.setdiff1d(np.setdiff1d(pairs, pairs[chosen]) // width, none)
    found = {f"are too small to give a {purpose} row": none, f"have a class with no {purpose} row": some}
    ids = np.arange(owners.max() + 1) if dataset.client_ids is None else dataset.client_ids
    return tuple(
        f"{len(clients):,} of {len(np.unique(owners)):,} clients {what}: {brief(ids[clients].tolist())}."
        for what, clients in found.items()
        if len(clients)
    )


def shared_groups(groups: np.ndarray | None, is_test: np.ndarray) -> tuple[str, ...]:
    """A doubt, if a split that the data came with has parted a group."""
    count = 0 if groups is None else len(np.intersect1d(groups[is_test], groups[~is_test]))
    doubt = (
        f"{count:,} group(s) have both training and test rows, so the test scores may be too good; split by "
        "test_fraction, or if those are different groups, give them different names."
    )
    return (Doubt(doubt),) if count else ()


def split(dataset: Dataset, is_test: np.ndarray) -> Dataset:
    """`dataset` with the marked rows as its test set. A client that loses all its rows becomes unseen."""
    parted = dataclasses.replace(
        training_rows(dataset, ~is_test), x_test=dataset.x[is_test], y_test=dataset.y[is_test]
    )
    if dataset.clients is None:
        return parted
    clients = split_clients(dataset.clients.owners, dataset.clients.num_clients, dataset.client_ids, is_test)
    return dataclasses.replace(parted, **clients)


def training_rows(dataset: Dataset, kept: np.ndarray) -> Dataset:
    """`dataset` with only the marked ones of its training rows."""
    clients = dataset.clients and Assignment.of_owners(
        dataset.clients.owners[kept], dataset.clients.num_clients
    )
    columns = {name: getattr(dataset, name) for name in ("x", "y", "groups", "is_fitted_on")}
    rows = {name: column[kept] for name, column in columns.items() if column is not None}
    return dataclasses.replace(dataset, clients=clients, **rows)


def split_clients(
    owners: np.ndarray, count: int, ids: np.ndarray | None, is_test: np.ndarray
) -> dict[str, Any]:
    """The fields of a `Dataset` that say who holds what, once the marked rows are its test set."""
    unseen = (np.bincount(owners, minlength=count) > 0) & (
        np.bincount(owners[~is_test], minlength=count) == 0
    )
    ids = np.arange(count) if ids is None and unseen.any() else ids
    owners = np.argsort(np.argsort(unseen, kind="stable"))[owners]
    return {
        "clients": Assignment.of_owners(owners[~is_test], count - int(unseen.sum())),
        "test_clients": Assignment.of_owners(owners[is_test], count),
        "client_ids": None if ids is None else ids[~unseen],
        "unseen_ids": ids[unseen] if ids is not None and unseen.any() else None,
    }


def hold_out_groups(dataset: Dataset, fraction: float, seed: int) -> Dataset:
    """Holds out a share of each client's groups, whole: at least one, and never all.

    This is the split of other tools' files, in which a group's name counts only within its client.
    """
    if not fraction or (groups := dataset.groups) is None:
        return dataset
    owners = np.zeros(len(groups), np.int64) if dataset.clients is None else dataset.clients.owners
    names, numbers = np.unique(groups, return_inverse=True)
    units, unit_of_row = np.unique(owners.astype(np.int64) * len(names) + numbers, return_inverse=True)
    holders = units // len(names)
    counts = np.bincount(holders)
    quotas = np.minimum(np.maximum(np.round(counts * fraction), 1), counts - 1)
    ranks = _ranks(holders, np.random.default_rng(seed).permutation(len(units)))
    is_test = (ranks < quotas[holders])[unit_of_row]
    if not is_test.any():
        raise InputError(
            f"No client has a second group to hold out for test_fraction={fraction}; "
            "name a finer group, or leave group out."
        )
    notes = dataset.notes
    if dataset.client_ids is not None and (whole := dataset.client_ids[np.flatnonzero(counts == 1)]).size:
        notes += (f"Clients of a single group have no test rows: {brief(whole.tolist())}.",)
    return dataclasses.replace(split(dataset, is_test), notes=notes)


def with_validation(
    whole: Dataset, deal: Callable[[Dataset], Dataset], fraction: float, seed: int
) -> Dataset:
    """`deal(whole)`, which has clients, with that share of each one's training rows held out."""
    dealt = deal(whole)
    if not fraction:
        return dealt
    # The test split often has the same seed.
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(4,)))
    chosen, notes = _from_each_client(dealt, fraction, rng, "validation")
    if whole.refit is not None or dealt.x is not whole.x:  # A partition may fit something too.
        is_fitted_on = np.ones(len(whole.y), bool)
        is_fitted_on[chosen if dealt.places is None else dealt.places[chosen]] = False
        refitted = whole.refit(is_fitted_on) if whole.refit else {}
        dealt = deal(dataclasses.replace(whole, is_fitted_on=is_fitted_on, **refitted))
    held = training_rows(dealt, chosen)
    kept = dataclasses.replace(
        training_rows(dealt, ~chosen), x_val=held.x, y_val=held.y, val_clients=held.clients, notes=notes
    )
    return _without_public_rows_of(held.groups, kept)


def _without_public_rows_of(groups: Any, dataset: Dataset) -> Dataset:
    """`dataset` with no public example from the groups that are held out."""
    if dataset.public is None or dataset.public_groups is None:
        return dataset
    if not (kept := ~np.isin(dataset.public_groups, groups)).any():
        raise InputError("Every public example is of a group that is held out for validation; raise public.")
    note = f"{(~kept).sum():,} of {len(kept):,} public examples are left out, being of validation groups."
    notes = dataset.notes + (note,) * (not kept.all())
    return dataclasses.replace(dataset, public=dataset.public[kept], public_groups=None, notes=notes)


def encoded_with_test(
    dataset: Dataset, encode: Callable[[Dataset], tuple[Dataset, Any]]
) -> tuple[Dataset, Any]:
    """`encode`, which knows only training and test rows, with the validation rows among the latter."""
    if (clients := dataset.val_clients) is None:
        return encode(dataset)
    x, y, holders = [dataset.x_val], [dataset.y_val], dataset.test_clients
    owners, count = clients.owners, clients.num_clients
    if dataset.y_test is not None:
        x, y = [*x, dataset.x_test], [*y, dataset.y_test]
        owners = np.append(
            owners, count + (holders.owners if holders else np.zeros(len(dataset.y_test), int))
        )
    both = Assignment.of_owners(owners, count + (holders.num_clients if holders else 1))
    joined: dict[str, Any] = {"x_test": np.concatenate(x), "y_test": np.concatenate(y)}  # type: ignore[arg-type]
    encoded, fitted = encode(dataclasses.replace(dataset, test_clients=both, **joined))
    owners = np.zeros(0, int) if encoded.test_clients is None else encoded.test_clients.owners
    if not (is_val := owners < count).any():
        raise InputError("The validation texts hold no words; raise validation_fraction.")
    held: Any = encoded
    parted = {"x_val": held.x_test[is_val], "y_val": held.y_test[is_val]}
    parted |= {"val_clients": Assignment.of_owners(owners[is_val], count)}
    parted |= dict.fromkeys(("x_test", "y_test", "test_clients"))
    if not is_val.all():
        parted |= {"x_test": held.x_test[~is_val], "y_test": held.y_test[~is_val]}
        parted["test_clients"] = holders and Assignment.of_owners(
            owners[~is_val] - count, holders.num_clients
        )
    return dataclasses.replace(encoded, **parted), fitted
