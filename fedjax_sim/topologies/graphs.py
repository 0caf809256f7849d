"""The graphs, and the weights that their clients give one another."""

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from fedjax_sim.core.arguments import Count, Seed, frozen_array
from fedjax_sim.core.errors import InputError
from fedjax_sim.core.part import Part, argument, fingerprint
from fedjax_sim.topologies import matrices

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Topology(Part, module="topologies"):
    """A graph of clients, with the weight that each gives to its neighbours' models.

    For one of your own, write a subclass that overrides `edges`.
    """

    @classmethod
    def of(cls, value: Any) -> "Topology":
        """A topology as it is, or a `Graph` of a NetworkX graph, an adjacency matrix or a mixing matrix."""
        if isinstance(value, Topology):
            return value
        if isinstance(value, type) and issubclass(value, Topology):
            raise InputError(f"The topology is the class {value.__name__}; call it, as {value.__name__}().")
        if matrices.is_networkx(value):
            return Graph(adjacency=value)
        matrix = matrices.read(
            value, "A topology", f"{Topology.wanted()}, a NetworkX graph or a square matrix"
        )
        # Two linked clients have the one adjacency matrix whose rows sum to 1.
        is_binary, is_pair = (matrix.data == 1).all(), matrix.shape[0] == 2 and not matrix.trace()
        if is_binary and (is_pair or (matrix.sum(1) != 1).any()):
            return Graph(adjacency=matrix)
        return Graph(mixing=matrix)

    def edges(self, num_clients: int) -> ArrayLike:
        """The pairs (k, j) of clients that hear each other. Order, repeats and pairs (k, k) do not count."""
        raise InputError(f"{type(self).__name__} lists no edges; define edges(self, num_clients) in it.")

    def mixing_matrix(self, num_clients: int) -> "csr_array":
        """The doubly stochastic W, where client k gives the weight W[k, j] to client j's model.

        An edge has the Metropolis weight 1 / (1 + the larger degree of its ends). The rest is on W[k, k].
        """
        from scipy import sparse

        with jax.disable_jit():  # A user's jitted helper would not see an edit to what it reads.
            pairs = matrices.as_array(self.edges(num_clients))
        if pairs.shape != (0,) and not (pairs.shape[1:] == (2,) and matrices.are_clients(pairs, num_clients)):
            raise InputError(
                f"{type(self).__name__}.edges did not return pairs of clients; return a list or an array of "
                f"pairs (k, j) of whole numbers from 0 to {num_clients - 1:,}."
            )
        links = matrices.of_pairs(pairs, num_clients)
        matrices.require_few(links.nnz, type(self).__name__)
        matrices.require_connected(links, type(self).__name__)
        degrees = np.diff(links.indptr)
        links.data = 1 / (1 + np.maximum(np.repeat(degrees, degrees), degrees[links.indices]))
        return (links + sparse.diags_array(1 - links.sum(1))).tocsr()

    def spectral_gap(self, num_clients: int) -> float:
        """1 - ||W - 11'/N||_2: the least share of the clients' disagreement that one mixing removes."""
        return matrices.spectral_gap(self.mixing_matrix(num_clients))


class Ring(Topology):
    """Each client hears the one before it and the one after."""

    def edges(self, num_clients: int) -> ArrayLike:
        return Torus(rows=1).edges(num_clients)

    def spectral_gap(self, num_clients: int) -> float:
        if type(self) is not Ring:  # A subclass may have other edges.
            return super().spectral_gap(num_clients)
        return Torus(rows=1).spectral_gap(num_clients)


class Torus(Topology):
    """A grid that wraps round, filled row by row. Each client hears the four beside it.

    Args:
        rows: by default, those of the squarest grid.
    """

    rows: Count | None = None

    def _shape(self, num_clients: int) -> tuple[int, int]:
        rows = self.rows or max(r for r in range(1, math.isqrt(num_clients) + 1) if num_clients % r == 0)
        if num_clients % rows:
            below = num_clients - num_clients % rows
            raise InputError(
                f"{num_clients:,} clients do not fill a torus of {rows:,} rows; use "
                f"{' or '.join(f'{n:,}' for n in (below, below + rows) if n)} clients, or change rows."
            )
        if self.rows is None and rows == 1 and num_clients > 3:
            raise InputError(
                f"{num_clients:,} clients fill no torus, as that number is prime; use {num_clients - 1:,} or "
                f"{num_clients + 1:,} clients, or Ring()."
            )
        return rows, num_clients // rows

    def edges(self, num_clients: int) -> ArrayLike:
        shape = self._shape(num_clients)
        matrices.require_few(num_clients * sum(min(side - 1, 2) for side in shape), "The topology")
        grid = np.arange(num_clients).reshape(shape)
        return np.stack([[grid, grid], [np.roll(grid, 1, 0), np.roll(grid, 1, 1)]], -1).reshape(-1, 2)

    def spectral_gap(self, num_clients: int) -> float:
        if type(self) is not Torus or num_clients < 4:
            return super().spectral_gap(num_clients)
        # W is I - L / (1 + degree), and the eigenvalues of L are sums of one from each side's ring.
        sides = [side for side in self._shape(num_clients) if side > 1]

        def eigenvalue(side: int, wave: int) -> float:
            return 2 * min(side - 1, 2) * math.sin(math.pi * wave / side) ** 2

        lowest = min(eigenvalue(side, 1) for side in sides)
        highest = sum(eigenvalue(side, side // 2) for side in sides)
        scale = 1 + sum(min(side - 1, 2) for side in sides)
        return min(lowest / scale, 2 - highest / scale)


class Complete(Topology):
    """Each client hears all the others, so one mixing gives each the mean."""

    def edges(self, num_clients: int) -> ArrayLike:
        matrices.require_few(num_clients * (num_clients - 1), "Complete")
        return np.transpose(np.triu_indices(num_clients, 1))

    def spectral_gap(self, num_clients: int) -> float:
        return 1.0 if type(self) is Complete else super().spectral_gap(num_clients)


class Exponential(Topology):
    """Client k hears k + 1, k + 2, k + 4 and so on, modulo N, and weighs them and itself alike.

    This is the static directed graph of Ying et al. (NeurIPS 2021).
    """

    def _hops(self, num_clients: int) -> np.ndarray:
        count = int(num_clients - 1).bit_length()
        matrices.require_few(num_clients * count, "Exponential")
        return np.array([0, *(2**j for j in range(count))])

    def mixing_matrix(self, num_clients: int) -> "csr_array":
        hops = self._hops(num_clients)
        own = np.arange(num_clients)
        heard = (own[:, None] + hops).ravel() % num_clients
        return matrices.of_entries(
            own.repeat(len(hops)), heard, np.full(len(heard), 1 / len(hops)), num_clients
        )

    def spectral_gap(self, num_clients: int) -> float:
        if type(self) is not Exponential:
            return super().spectral_gap(num_clients)
        hops = self._hops(num_clients)
        waves = np.fft.rfft(np.bincount(hops, minlength=num_clients))[1:]
        return float(1 - abs(waves).max(initial=0) / len(hops))


class RandomRegular(Topology):
    """A random connected graph in which all clients have the same number of neighbours.

    Args:
        degree: that number.
        seed: it alone sets the draw, so runs with different seeds share their graph.
    """

    degree: Count = 4
    seed: Seed = 0

    def edges(self, num_clients: int) -> ArrayLike:
        from scipy.sparse.csgraph import connected_components

        size, degree = num_clients, self.degree
        for is_wrong, cause in [
            (degree >= size, "a client has too few others; lower degree, or use Complete()"),
            (degree * size % 2, "both numbers are odd; make one of them even"),
            (degree == 1 and size > 2, "they would form separate pairs; raise degree"),
        ]:
            if is_wrong:
                raise InputError(
                    f"RandomRegular cannot give {size:,} clients a degree of {degree:,}, as {cause}."
                )
        matrices.require_few(size * degree, "RandomRegular")
        random = np.random.RandomState(self.seed)  # Unlike Generator's, its draws are fixed for good.
        if degree == 2:
            return random.permutation(size)[np.asarray(Ring().edges(size))]
        if 2 * degree >= size:  # Draw the fewer edges that are missing. What is left is always connected.
            return np.argwhere(
                np.triu(~matrices.of_pairs(_regular(size, size - 1 - degree, random), size).toarray(), 1)
            )
        while True:
            pairs = _regular(size, degree, random)
            if connected_components(matrices.of_pairs(pairs, size))[0] == 1:
                return pairs


class Graph(Topology):
    """A graph of your own. Give one of the two arguments.

    Args:
        adjacency: a symmetric matrix of 0 and 1, dense or sparse, or a NetworkX graph whose nodes are 0 to
            N - 1. It gets Metropolis weights.
        mixing: a doubly stochastic matrix, dense or sparse, whose row k has the weights that client k gives.
            Sums within 0.005 of 1, as from typing 0.333, are mended.
    """

    # Each is kept as its entries' rows, columns and values, in an array of shape (3, 1, entries).
    adjacency: np.ndarray | None = argument(default=None, traced=False)
    mixing: np.ndarray | None = argument(default=None, traced=False)

    @classmethod
    def _conform(cls, name: str, value: Any) -> Any:
        if value is None or name not in ("adjacency", "mixing"):
            return super()._conform(name, value)
        label = f"Graph's {name}"
        if name == "adjacency" and matrices.is_networkx(value):
            value = matrices.from_networkx(value)
        matrix = matrices.read(
            value, label, "a square matrix of numbers (a NetworkX graph goes in adjacency)"
        )
        entries = (matrices.checked_adjacency if name == "adjacency" else matrices.checked_mixing)(
            matrix, label
        ).tocoo()
        return frozen_array(np.array([[entries.row], [entries.col], [entries.data]], float))

    def check(self) -> None:
        if (self.adjacency is None) == (self.mixing is None):
            raise InputError("Graph takes exactly one matrix; give either adjacency or mixing.")

    def _given(self, num_clients: int) -> "csr_array":
        matrix = matrices.read(self.adjacency if self.mixing is None else self.mixing)
        if matrix.shape[0] != num_clients:
            raise InputError(
                f"The Graph has {matrix.shape[0]:,} clients and the population has {num_clients:,}; change "
                "one to match the other."
            )
        return matrix

    def edges(self, num_clients: int) -> ArrayLike:
        return np.transpose(self._given(num_clients).nonzero())

    def mixing_matrix(self, num_clients: int) -> "csr_array":
        return super().mixing_matrix(num_clients) if self.mixing is None else self._given(num_clients)

    def __repr__(self) -> str:
        name, kind = ("adjacency", int) if self.mixing is None else ("mixing", float)
        matrix = matrices.read(getattr(self, name))
        if matrix.shape[0] <= 4:
            return f"Graph({name}={matrix.toarray().astype(kind).tolist()})"
        return f"Graph({name}=<{matrix.shape[0]} clients {fingerprint(getattr(self, name))[:6]}>)"


def _regular(size: int, degree: int, random: np.random.RandomState) -> np.ndarray:
    """Joins edges' ends at random. Each loop or repeat then swaps ends with another edge."""

    def key(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.minimum(first, second) * size + np.maximum(first, second)

    while True:  # A tiny graph can get stuck, and then begins again.
        keys = key(*random.permutation(np.arange(size, dtype=np.int64).repeat(degree)).reshape(2, -1))
        for _ in range(200):
            keys.sort(kind="stable")
            bad = np.flatnonzero((keys % (size + 1) == 0) | (np.diff(keys, prepend=-1) == 0))
            if not len(bad):
                return np.transpose(np.divmod(keys, size))
            other, flip = np.divmod(random.randint(2 * len(keys), size=len(bad), dtype=np.int64), 2)
            (a, b), (c, d) = np.divmod(keys[bad], size), np.divmod(keys[other], size)
            new = np.array([key(a, np.where(flip, c, d)), key(b, np.where(flip, d, c))])
            is_free = (keys.take(keys.searchsorted(new), mode="clip") != new) & (new % (size + 1) != 0)
            swaps = is_free.all(0) & (np.bincount(np.r_[bad, other])[other] == 1)
            keys[bad[swaps]], keys[other[swaps]] = new[:, swaps]
