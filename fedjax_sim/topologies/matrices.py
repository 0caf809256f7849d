"""Graphs as sparse matrices: reading and checking a user's, and the spectral gap of any."""

import math
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from fedjax_sim.core.errors import InputError, brief
from fedjax_sim.core.tracing import is_traced

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_EDGES = 50_000_000  # Directed, so a link between two clients counts twice.
MAX_ROUNDING = 0.005  # How far from 1 the sums of a mixing matrix may be, and still be mended.
MAX_RESTARTS = 1000  # Of the sparse eigensolver.


def of_entries(rows: np.ndarray, columns: np.ndarray, entries: np.ndarray, size: int) -> "csr_array":
    from scipy.sparse import csr_array

    return csr_array((entries, (rows.astype(np.int32), columns.astype(np.int32))), shape=(size, size))


def of_pairs(pairs: np.ndarray, size: int) -> "csr_array":
    """The adjacency matrix of some pairs, as booleans."""
    first, second = pairs.reshape(-1, 2).T
    one_way = of_entries(first, second, first != second, size)
    one_way.eliminate_zeros()
    return one_way + one_way.T


def spectral_gap(mixing: "csr_array") -> float:
    from scipy import sparse
    from scipy.sparse import csgraph, linalg

    size = mixing.shape[0]
    if size <= 500:
        return float(1 - np.linalg.norm(mixing.toarray() - 1 / size, 2))

    def centred(x: np.ndarray) -> np.ndarray:
        return x - x.mean()

    def largest(apply: Any, length: int) -> tuple[float, np.ndarray]:
        operator = linalg.LinearOperator((length, length), apply, dtype=float)
        start = np.random.default_rng(0).normal(size=length)
        try:
            values, vectors = linalg.eigsh(operator, 1, v0=start, ncv=40, tol=1e-9, maxiter=MAX_RESTARTS)
        except linalg.ArpackNoConvergence:
            raise InputError(
                f"The spectral gap of this graph of {size:,} clients did not converge, as when it mixes very "
                "slowly; add edges between its distant parts, or use fewer clients."
            ) from None
        return values[0], vectors[:, 0]

    # This Laplacian's eigenvalues are 1 ± the singular values of W, so the second lowest is the gap.
    laplacian = (sparse.eye_array(2 * size) - sparse.block_array([[None, mixing], [mixing.T, None]])).tocsc()
    place = np.argsort(csgraph.reverse_cuthill_mckee(laplacian, symmetric_mode=True))
    if np.ptp(place[np.array(laplacian.nonzero())], axis=0).max() <= 5 * math.sqrt(2 * size):
        # A thin graph, such as a ring or a grid, stalls plain iteration but is cheap to factorise.
        solve = linalg.splu(laplacian[1:, 1:], "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}).solve
        return float(1 / largest(lambda x: centred(np.r_[0, solve(centred(x)[1:])]), 2 * size)[0])
    slowest = largest(lambda x: x + mixing.T @ centred(mixing @ x), size)[1]
    return float(1 - np.linalg.norm(centred(mixing @ slowest)))


def require_few(edges: int, label: str) -> None:
    if edges > MAX_EDGES:
        raise InputError(
            f"{label} has {edges:,} directed edges, above the limit of {MAX_EDGES:,}; use fewer clients, "
            "or a sparser topology such as RandomRegular(degree=4)."
        )


def require_connected(matrix: "csr_array", label: str) -> None:
    from scipy.sparse.csgraph import connected_components

    count, component = connected_components(matrix, directed=False)
    if count > 1:
        is_main = component == np.bincount(component).argmax()
        raise InputError(
            f"{label} is not connected: it has {count:,} components, and client {is_main.argmin()} is cut "
            f"off from client {is_main.argmax()}; add edges that join them."
        )


def is_networkx(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("networkx"), "Graph", ()))


def from_networkx(graph: Any) -> "csr_array":
    if graph.is_directed() or graph.is_multigraph():
        raise InputError(
            f"Graph's adjacency is a {type(graph).__name__}, but needs single, undirected edges; give "
            "networkx.Graph(graph), or put a directed graph's weights in a matrix and give it as mixing."
        )
    clients = set(range(len(graph)))
    if strays := [node for node in graph if node not in clients]:
        raise InputError(
            f"Graph's adjacency has the node {brief(strays[0])}, but clients are 0 to {len(graph) - 1:,}; "
            "relabel the nodes, as networkx.convert_node_labels_to_integers(graph) does."
        )
    if not graph:
        raise InputError("Graph's adjacency has no nodes; give it one for each client.")
    return sys.modules["networkx"].to_scipy_sparse_array(graph, nodelist=range(len(graph)))


def as_array(value: Any) -> np.ndarray:
    """`value` as floats, or as a lone NaN if it is not an array of real numbers."""
    try:
        array = np.asarray(value if hasattr(value, "shape") else list(value))
        return array.astype(float, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        return np.array(np.nan)


def are_clients(ids: np.ndarray, size: int) -> bool:
    return bool(((ids >= 0) & (ids < size) & (ids == ids.round())).all())


def read(value: Any, label: str = "", wanted: str = "") -> "csr_array":
    """A dense or sparse matrix, or the form that `Graph` keeps, as a sorted copy with no stored zeros."""
    from scipy import sparse

    if is_traced(value):
        raise InputError(f"{label} is read on the host before the run, so it cannot be traced; use fs.sweep.")
    given: Any = value if sparse.issparse(value) else as_array(value)
    if given.ndim == 3 and given.shape[:2] == (3, 1) and are_clients(given[:2], given.shape[2]):
        rows, columns, entries = given[:, 0]
        given = of_entries(rows, columns, entries, int(given[:2].max(initial=0)) + 1)
    if given.ndim != 2 or not given.shape[0] == given.shape[1] > 0 or given.dtype.kind == "c":
        found = f"{given.dtype} of shape {given.shape}" if given.ndim > 1 else brief(value)
        raise InputError(f"{label} cannot be {found}; give it {wanted}.")
    count = given.count_nonzero() if sparse.issparse(given) else np.count_nonzero(given)
    require_few(int(count - np.count_nonzero(given.diagonal())), label)
    matrix = sparse.csr_array(given, dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    _refuse(matrix, ~np.isfinite(matrix.data) | (matrix.data < 0), label, "give finite numbers of at least 0")
    return matrix


def _refuse(matrix: "csr_array", is_wrong: np.ndarray, label: str, fix: str) -> None:
    """Raises `InputError` about the first stored entry that is wrong, if any is."""
    if is_wrong.any():
        entries, at = matrix.tocoo(), is_wrong.argmax()
        raise InputError(
            f"{label} has {entries.data[at]:g} at [{entries.row[at]}, {entries.col[at]}]; {fix}."
        )


def checked_adjacency(matrix: "csr_array", label: str) -> "csr_array":
    entries, one_way = matrix.tocoo(), matrix - matrix.T
    unweighted = (
        "give only 0 and 1, as networkx.Graph(graph.edges) does, or give a matrix of weights as mixing"
    )
    _refuse(matrix, matrix.data != 1, label, unweighted)
    _refuse(
        matrix, entries.row == entries.col, label, "remove self-loops, as each client hears itself anyway"
    )
    _refuse(one_way, one_way.data > 0, f"{label} is not symmetric: it", "mirror that edge, or use mixing")
    require_connected(matrix, label)
    return matrix


def checked_mixing(matrix: "csr_array", label: str) -> "csr_array":
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    sums = np.array([matrix.sum(1), matrix.sum(0)])
    errors = abs(sums - 1)
    axis, line = np.unravel_index(errors.argmax(), errors.shape)
    cause = (
        f"{label} is not doubly stochastic: {('row', 'column')[axis]} {line} sums to {sums[axis, line]:.12g}"
    )
    if errors.max() > MAX_ROUNDING:
        raise InputError(
            f"{cause}; make every row and column sum to 1, or give a matrix of 0 and 1 as adjacency."
        )
    require_connected(matrix, label)
    if connected_components(sparse.block_array([[None, matrix], [matrix.T, None]]))[0] > 1:
        raise InputError(
            f"{label} has a spectral gap of 0, as when it is periodic, so a mixing may bring the models no "
            "closer; let each client keep some of its own model, as (W + I) / 2 does."
        )
    exact = 1e-13 + 1e-15 * np.diff(matrix.indptr).max()
    if errors.max() <= exact:
        return matrix
    for _ in range(1000):  # Sinkhorn's scaling, until each row's sum is its column's, as if symmetric.
        rows = matrix.sum(1)
        if abs(rows - matrix.sum(0)).max() <= exact / 4:
            rest = 1 - rows / rows.max()
            return read(matrix / rows.max() + sparse.diags_array(np.where(rest > exact / 4, rest, 0)))
        matrix.data /= rows.repeat(np.diff(matrix.indptr))
        matrix.data /= matrix.sum(0)[matrix.indices]
    raise InputError(
        f"{cause}, and scaling did not mend it; give its entries to the full precision of float64."
    )
