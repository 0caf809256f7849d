"""The built-in partitions: IID, label skew, quantity skew and feature skew."""

import dataclasses
from typing import Annotated, Literal

import numpy as np

from fedjax_sim.core.arguments import Count, Fraction, Limit, Natural, NonNegative, Positive
from fedjax_sim.core.errors import InputError
from fedjax_sim.data.base import Dataset
from fedjax_sim.partitions.base import Partition, ranks, shuffled_order

MAX_MIX_NUMBERS = 100_000_000


class IID(Partition):
    """Deals the examples at random, in sizes that differ by at most one.

    Args:
        num_clients: how many clients there are.
        seed: chooses the split.
    """

    def owners(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return _even_owners(len(labels), self.num_clients, rng)


class Dirichlet(Partition):
    """Skews each client's labels by Dirichlet draws: the smaller alpha, the fewer classes a client has.

    Args:
        num_clients: how many clients there are.
        alpha: the concentration. Each class is spread over the clients in shares drawn from
            Dirichlet(alpha, ..., alpha). With `balanced`, each client's mix of classes is drawn from
            Dirichlet(alpha p), where p is the data's own mix; with C equal classes, it then takes C times
            the alpha to give about the same skew.
        min_size: the fewest examples that a client may have, met by moving some. 0 allows empty clients.
        balanced: gives all clients the same size, as Hsu et al. (2019) do.
        seed: chooses the split.
    """

    alpha: Positive = 0.5
    min_size: Natural = 1
    balanced: bool = False

    def owners(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self._require_enough(len(labels), "min_size", self.min_size)
        class_sizes = np.unique(labels, return_counts=True)[1]
        deal = self._draw_per_client if self.balanced else self._draw_per_class
        owners = np.empty(len(labels), int)
        owners[shuffled_order(labels, rng)] = deal(class_sizes, rng)
        return self._with_min_size(owners, rng)

    def _draw_per_class(self, class_sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The owners of the examples sorted by class, with each class shared out by a draw of its own."""
        clients = np.arange(self.num_clients)
        shares = (_softmax(_log_gamma(self.alpha, clients.shape, rng)) for _ in class_sizes)
        counts = (_apportion(size, share, rng) for size, share in zip(class_sizes, shares, strict=True))
        return np.concatenate([np.repeat(clients, count) for count in counts])

    def _draw_per_client(self, class_sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The owners of the examples sorted by class, with a mix of classes drawn for each equal client.

        Clients ask for examples by their mixes. A request for a class that has run out is made again among
        the other classes. Each pass but the last uses up a class, so the classes bound the passes.
        """
        clients, classes, examples = self.num_clients, len(class_sizes), class_sizes.sum()
        if clients * classes > MAX_MIX_NUMBERS:
            raise InputError(
                f"Dirichlet(balanced=True) allows {MAX_MIX_NUMBERS:,} for clients times classes, and has "
                f"{clients:,} times {classes:,}; lower num_clients or set balanced=False."
            )
        log_mixes = _log_gamma(self.alpha * (class_sizes / examples), (clients, classes), rng)
        needs = np.bincount(_even_owners(examples, clients, rng), minlength=clients)
        turns, stock, served = rng.random(clients), class_sizes.copy(), []
        while needs.any():
            waiting, left = np.flatnonzero(needs), np.flatnonzero(stock)
            asked = rng.multinomial(needs[waiting], _softmax(log_mixes[np.ix_(waiting, left)]))
            rows, columns = np.nonzero(asked)
            who, what = (np.repeat(each, asked[rows, columns]) for each in (waiting[rows], left[columns]))
            # At a small alpha clients queue whole, so a shortage spoils few of their pure mixes. At a large
            # alpha their requests mingle, so all lose a little and nobody is left with only the remains.
            queue = np.lexsort((turns[who] + self.alpha * rng.random(len(who)), what))
            granted = queue[ranks(np.bincount(what)) < stock[what[queue]]]
            needs -= np.bincount(who[granted], minlength=clients)
            stock -= np.bincount(what[granted], minlength=classes)
            served.append(np.stack([who[granted], what[granted]]))
        who, what = np.concatenate(served, axis=1)
        return who[np.argsort(what, kind="stable")]

    def _with_min_size(self, owners: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """`owners`, after moving just enough random examples from clients above `min_size` to those below."""
        sizes = np.bincount(owners, minlength=self.num_clients)
        lacking = np.maximum(self.min_size - sizes, 0)
        if lacking.any():
            spare = shuffled_order(owners, rng)[ranks(sizes) >= self.min_size]
            # Sorted by giver, so a taker's examples come from few clients and are as skewed as theirs.
            moved = spare[np.sort(rng.choice(len(spare), lacking.sum(), replace=False))]
            takers = rng.permutation(self.num_clients)
            owners[moved] = np.repeat(takers, lacking[takers])
        return owners


class Shards(Partition):
    """Sorts the examples by label, cuts them into equal shards and deals each client a few.

    This is the "pathological non-IID" split of McMahan et al. (2017).

    Args:
        num_clients: how many clients there are.
        shards_per_client: how many shards each client gets.
        seed: chooses the split.
    """

    shards_per_client: Count = 2

    def owners(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        examples, shards = len(labels), self.num_clients * self.shards_per_client
        self._require_enough(examples, "shards_per_client", self.shards_per_client)
        shard_owners = rng.permutation(shards) // self.shards_per_client
        owners = np.empty(examples, int)
        owners[shuffled_order(labels, rng)] = shard_owners[np.arange(examples) * shards // examples]
        return owners


class Sorted(Partition):
    """Deals a share of the examples at random, and the rest in sorted order, to clients of equal size.

    This is the "s% similar" split of Karimireddy et al. (2020).

    Args:
        num_clients: how many clients there are.
        similarity: the share that is dealt at random. 0 gives each client one stretch, and 1 is IID.
        by: sort by "label", with ties in random order, or keep each example's "position" in the data.
        seed: chooses the split.
    """

    similarity: Fraction = 0.0
    by: Literal["label", "position"] = "label"

    def owners(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        examples, count = len(labels), round(self.similarity * len(labels))
        shuffled, rest = np.split(rng.permutation(examples), [count])
        keys = labels[rest] if self.by == "label" else rest
        turns, owners = np.arange(examples) % self.num_clients, np.empty(examples, int)
        owners[shuffled] = turns[:count]
        owners[rest[np.argsort(keys, kind="stable")]] = np.sort(turns[count:])
        return owners


class QuantitySkew(Partition):
    """Deals the examples at random to clients of lognormal sizes.

    Args:
        num_clients: how many clients there are.
        sigma: the standard deviation of the logarithm of a client's share. 0 gives equal sizes.
        min_size: how many examples each client gets before the rest are shared. 0 allows empty clients.
        seed: chooses the split.
    """

    sigma: NonNegative = 1.0
    min_size: Natural = 1

    def owners(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self._require_enough(len(labels), "min_size", self.min_size)
        shares = _softmax(min(self.sigma, 1e100) * rng.standard_normal(self.num_clients))
        sizes = self.min_size + _apportion(len(labels) - self.num_clients * self.min_size, shares, rng)
        return rng.permutation(np.repeat(np.arange(self.num_clients), sizes))


class FeatureSkew(Partition):
    """Deals the examples at random, then adds each client's own fixed offset to its features.

    Each test example gets the offset of the client that it is dealt to.

    Args:
        num_clients: how many clients there are.
        shift: the standard deviation of an offset, in standard deviations of its feature. 0 equals `IID`.
        seed: chooses the split and the offsets.
    """

    shift: Annotated[float, Limit(lambda x: 0 <= x <= 1e6, "from 0 to a million")] = 0.5

    def owners(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return _even_owners(len(labels), self.num_clients, rng)

    def split(self, dataset: Dataset) -> Dataset:
        dataset = super().split(dataset)
        if self.shift == 0:
            return dataset
        if dataset.x.dtype.kind in "OV":
            raise InputError(
                "FeatureSkew shifts numbers, and the data is text or dicts; use another partition."
            )
        assert dataset.clients is not None
        x, x_test, rng = dataset.x, dataset.x_test, self._rng(2)
        dtype: type = np.float64 if x.dtype == np.float64 else np.float32
        known = x if dataset.is_fitted_on is None else x[dataset.is_fitted_on]
        scales: np.ndarray = (self.shift * known.std(axis=0, dtype=np.float64)).astype(dtype)
        offsets = scales * rng.standard_normal((self.num_clients, *scales.shape), np.float32)

        def shifted(rows: np.ndarray, owners: np.ndarray) -> np.ndarray:
            result = offsets[owners]
            result += rows
            return result

        if x_test is not None and dataset.test_clients is not None:
            x_test = shifted(x_test, dataset.test_clients.owners)
        return dataclasses.replace(dataset, x=shifted(x, dataset.clients.owners), x_test=x_test)


def _even_owners(examples: int, clients: int, rng: np.random.Generator) -> np.ndarray:
    """Random owners for the examples, with sizes that differ by at most one."""
    return rng.permutation(examples) % clients


def _log_gamma(shape: float | np.ndarray, size: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """The logarithms of Gamma(shape) draws, which stay finite where the draws would round to zero.

    Gamma(a) has the law of Gamma(a + 1) U^(1/a), and -log U is exponential.
    """
    shape = np.clip(shape, 1e-100, 1e100)
    return np.log(rng.standard_gamma(shape + 1, size)) - rng.standard_exponential(size) / shape


def _softmax(logs: np.ndarray) -> np.ndarray:
    """Shares along the last axis, from their logarithms up to a constant."""
    weights = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _apportion(total: int, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Divides `total` into integer counts: each is `total * share`, rounded up or down without bias."""
    order = rng.permutation(len(shares))  # In a fixed order, equal shares would be rounded in a pattern.
    edges = np.minimum(np.floor(np.cumsum(shares[order]) * total + rng.random()), total).astype(int)
    edges[-1] = total
    counts = np.empty_like(edges)
    counts[order] = np.diff(edges, prepend=0)
    return counts
