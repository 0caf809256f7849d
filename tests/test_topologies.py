"""Topologies, against NetworkX's graphs, dense linear algebra and closed forms."""

import json
import math
import sys

import jax
import networkx as nx
import numpy as np
import pytest
from scipy import sparse

import fedjax_sim as fs
from fedjax_sim import topologies
from fedjax_sim.cli import values
from fedjax_sim.core.description import decode, encode
from fedjax_sim.topologies import Complete, Exponential, Graph, RandomRegular, Ring, Topology, Torus

PATH = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
DIRECTED = [[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]]


def metropolis(graph):
    graph = nx.Graph((k, j) for k, j in graph.edges if k != j)
    weights = np.eye(max(len(graph), 1))
    for k, j in graph.edges:
        weights[k, j] = weights[j, k] = 1 / (1 + max(graph.degree[k], graph.degree[j]))
    return weights + np.diag(1 - weights.sum(1))


def checked(topology, size):
    """The dense mixing matrix, once it and its gap have been checked."""
    matrix = topology.mixing_matrix(size)
    assert type(matrix) is sparse.csr_array and matrix.dtype == np.float64 and matrix.has_canonical_format
    assert (matrix.data > 0).all()
    dense = matrix.toarray()
    np.testing.assert_allclose([dense.sum(0), dense.sum(1)], 1, rtol=0, atol=1e-12)
    gap = 1 - np.linalg.svd(dense - 1 / size, compute_uv=False)[0]
    assert gap > 1e-9 and topology.spectral_gap(size) == pytest.approx(gap, abs=1e-11)
    return dense


def assert_close(found, wanted, tolerance=1e-14):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)


def shuffles(rng, size):
    """A doubly stochastic matrix that is not symmetric."""
    eye = np.eye(size)
    parts = [eye, np.roll(eye, 1, 0), rng.permutation(eye), rng.permutation(eye)]
    return np.tensordot(rng.dirichlet([9] * 4), parts, 1)


@pytest.mark.parametrize("size", range(1, 12))
def test_rings_and_complete_graphs_are_networkxs(size):
    assert_close(checked(Ring(), size), metropolis(nx.cycle_graph(size)))
    assert_close(checked(Complete(), size), 1 / size)


def test_tori_are_networkxs():
    for rows, columns in np.argwhere(np.ones((6, 7))) + 1:
        grid = nx.grid_2d_graph(int(rows), int(columns), periodic=True)
        wanted = metropolis(nx.convert_node_labels_to_integers(grid, ordering="sorted"))
        assert_close(checked(Torus(rows=rows), int(rows * columns)), wanted)
    for size, rows in {1: 1, 2: 1, 3: 1, 4: 2, 14: 2, 24: 4, 36: 6}.items():
        assert_close(checked(Torus(), size), checked(Torus(rows=rows), size))


def test_the_exponential_graph_is_the_papers():
    for size in range(1, 35):
        hops = math.ceil(math.log2(size))
        wanted = np.eye(size) + sum(np.roll(np.eye(size), 2**j, 1) for j in range(hops))
        assert_close(checked(Exponential(), size), wanted / (1 + hops))
    for size in 2, 6, 64, 290, 100_000:
        assert Exponential().spectral_gap(size) == pytest.approx(2 / (1 + math.ceil(math.log2(size))))


def test_gaps_keep_their_digits_in_large_populations():
    assert Ring().spectral_gap(5) == pytest.approx(0.460655337083, abs=1e-12)
    assert Ring().spectral_gap(10**8) == pytest.approx(4 / 3 * (math.pi / 10**8) ** 2, rel=1e-12, abs=0)
    assert Torus().spectral_gap(100_000) == pytest.approx((2 - 2 * math.cos(2 * math.pi / 400)) / 5)
    assert Complete().spectral_gap(100_000) == 1
    assert Ring().mixing_matrix(1_000_000).nnz == 3_000_000


def test_random_regular_graphs_are_simple_regular_and_connected():
    cases = [(n, d) for n in range(2, 13) for d in range(min(2, n - 1), n) if n * d % 2 == 0]
    for size, degree in [*cases, (200, 2), (200, 99), (200, 100), (200, 197)]:
        for seed in range(3):
            weights = checked(RandomRegular(degree=degree, seed=seed), size)
            assert_close(weights, (weights.T > 0) / (1 + degree), 1e-13)
    assert set(np.diff(RandomRegular().mixing_matrix(100_000).indptr)) == {5}


def test_a_seed_gives_one_random_graph_for_good():
    def heard(**given):
        return RandomRegular(**given).mixing_matrix(50)[[0]].indices.tolist()

    assert heard() == [0, 14, 15, 24, 44] != heard(seed=1)
    friedman = 1 - (1 + 2 * math.sqrt(3)) / 5
    assert RandomRegular().spectral_gap(5000) == pytest.approx(friedman, abs=0.005)


@pytest.mark.parametrize(
    "graph",
    [nx.path_graph(600), nx.star_graph(599), nx.complete_graph(600), nx.barabasi_albert_graph(600, 2, 0)]
    + [nx.complete_bipartite_graph(300, 300), nx.lollipop_graph(300, 300), nx.balanced_tree(2, 8)],
    ids=["path", "star", "complete", "scale-free", "bipartite", "lollipop", "tree"],
)
def test_sparse_gaps_are_the_dense_ones(graph):
    checked(Graph(adjacency=graph), len(graph))


def test_sparse_gaps_of_directed_and_of_very_slow_graphs():
    checked(Graph(mixing=shuffles(np.random.default_rng(0), 600)), 600)
    checked(Graph(mixing=(np.eye(600) + np.roll(np.eye(600), 1, 0)) / 2), 600)
    own = Graph(adjacency=nx.cycle_graph(20_000))
    assert own.spectral_gap(20_000) == pytest.approx(Ring().spectral_gap(20_000), rel=1e-6, abs=0)


def test_a_gap_that_did_not_converge_is_refused(monkeypatch):
    monkeypatch.setattr(topologies.matrices, "MAX_RESTARTS", 1)
    with pytest.raises(fs.InputError, match="did not converge"):
        RandomRegular().spectral_gap(5000)


def test_every_form_of_a_random_graph_is_one_part():
    rng = np.random.default_rng(0)
    for size in range(1, 25):
        graph = nx.empty_graph(rng.permutation(size))
        graph.add_edges_from((k, j) for k in range(1, size) for j in rng.integers(k, size=2))
        dense = nx.to_numpy_array(graph, nodelist=range(size))
        padded = sparse.csr_array(dense + 1)
        padded.data -= 1
        forms = [graph, dense, dense.tolist(), dense > 0, sparse.coo_matrix(dense), padded]
        (part,) = {Graph(adjacency=form) for form in forms} | {Topology.of(form) for form in forms}
        assert padded.nnz == size**2
        assert_close(checked(part, size), metropolis(graph))


def test_mixing_matrices_are_kept_or_mended_and_survive_saving():
    rng = np.random.default_rng(0)
    for size in range(1, 25):
        for exact in shuffles(rng, size), metropolis(nx.wheel_graph(min(size, 9))):
            assert (checked(Topology.of(sparse.csc_array(exact)), len(exact)) == exact).all()
            for rounded, tolerance in (exact.astype(np.float32), 1e-6), (exact.round(3), 0.01):
                part = Graph(mixing=rounded)
                mended = checked(part, len(exact))
                assert_close(mended, exact, tolerance)
                assert ((mended > 0) == (exact > 0)).all()
                assert decode(json.loads(json.dumps(encode(part)))) == part
    assert_close(checked(Graph(mixing=[[0.333] * 3] * 3), 3), 1 / 3)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5000])
def test_a_graph_saves_prints_and_is_not_traced(size):
    part, arrays = Graph(adjacency=nx.path_graph(size)), {}
    copy = decode(json.loads(json.dumps(encode(part, arrays))), arrays)
    assert copy == part and hash(copy) == hash(part) and not jax.tree.leaves(part)
    assert part.adjacency.size < 6 * size and len(repr(part)) < 80
    if size <= 4:
        assert values.read(repr(part), Topology) == part
    else:
        assert repr(part) != repr(Graph(adjacency=nx.star_graph(size - 1)))


def test_topologies_can_be_typed():
    assert values.read(f"graph(mixing={DIRECTED})", Topology) == Topology.of(DIRECTED)
    assert Topology.of(values.read("torus(rows=2)", Topology)) == Torus(rows=2)


class Listed(Topology):
    pairs: object = None

    def edges(self, num_clients):
        return self.pairs


def test_a_subclass_needs_only_edges():
    class Star(Ring):
        def edges(self, num_clients):
            return ((0, k) for k in range(num_clients))

    assert_close(checked(Star(), 6), metropolis(nx.star_graph(5)))
    assert_close(checked(Listed(pairs=[(0, 1), (1, 0), (2, 1), (2, 1)]), 3), metropolis(nx.path_graph(3)))
    assert_close(checked(Listed(pairs=nx.petersen_graph().edges), 10), metropolis(nx.petersen_graph()))
    assert checked(Listed(pairs=[]), 1) == 1


@pytest.mark.parametrize(
    ("topology", "size", "message"),
    [
        (Torus(), 13, "prime; use 12 or 14 clients"),
        (Torus(rows=4), 10, "4 rows; use 8 or 12 clients"),
        (Torus(rows=4), 3, "use 4 clients"),
        (RandomRegular(), 4, "too few others"),
        (RandomRegular(degree=3), 7, "odd"),
        (RandomRegular(degree=1), 4, "separate pairs"),
        (RandomRegular(degree=1000), 10**6, "above the limit"),
        (Exponential(), 10**9, "above the limit"),
        (Graph(adjacency=PATH), 4, "3 clients and the population has 4"),
        (Graph(mixing=DIRECTED), 2, "3 clients and the population has 2"),
        (Listed(pairs=[(0, 1)]), 3, "2 components, and client 2 is cut off"),
        (Listed(pairs=[(0, 3)]), 3, "from 0 to 2"),
        (Listed(pairs=[(0, 0.5)]), 2, "whole numbers"),
        (Listed(), 3, "did not return pairs"),
        (Topology(), 3, "define edges"),
    ],
)
def test_a_topology_that_does_not_fit_is_refused(topology, size, message):
    for method in topology.mixing_matrix, topology.spectral_gap:
        with pytest.raises(fs.InputError, match=message):
            method(size)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Complete().mixing_matrix(100_000), "9,999,900,000 directed edges.*sparser"),
        (lambda: Ring().mixing_matrix(10**9), "above the limit"),
        (lambda: Graph(), "exactly one"),
        (lambda: Graph(adjacency=PATH, mixing=DIRECTED), "exactly one"),
        (lambda: Graph(adjacency=DIRECTED), r"0.5 at \[0, 0\].*as mixing"),
        (lambda: Graph(adjacency=nx.karate_club_graph()), r"networkx.Graph\(graph.edges\)"),
        (lambda: Graph(adjacency=[[0, 0], [1, 0]]), r"not symmetric.*\[1, 0\]"),
        (lambda: Graph(adjacency=nx.Graph([(0, 1), (1, 1)])), r"\[1, 1\]; remove self-loops"),
        (lambda: Graph(adjacency=nx.DiGraph([(0, 1)])), "DiGraph"),
        (lambda: Graph(adjacency=nx.MultiGraph([(0, 1)])), "MultiGraph"),
        (lambda: Graph(adjacency=nx.Graph([(1, 2)])), "node 2, but clients are 0 to 1"),
        (lambda: Graph(adjacency=nx.grid_2d_graph(2, 2)), r"node \(0, 0\)"),
        (lambda: Graph(adjacency=nx.Graph()), "no nodes"),
        (lambda: Graph(adjacency=np.pad(PATH, 1)), "3 components, and client 0 is cut off from client 1"),
        (lambda: Graph(adjacency=[[0, 1], [1, 2], [2, 0]]), r"shape \(3, 2\); give it a square"),
        (lambda: Graph(adjacency=[[0, 1], [1]]), "square matrix"),
        (lambda: Graph(mixing=nx.path_graph(3)), "goes in adjacency"),
        (lambda: Graph(mixing=[["1/2"] * 2] * 2), "of numbers"),
        (lambda: Graph(mixing=[[1, np.nan], [0, 1]]), r"nan at \[0, 1\]"),
        (lambda: Graph(mixing=[[1.5, -0.5], [-0.5, 1.5]]), r"-0.5 at \[0, 1\]"),
        (lambda: Graph(mixing=[[0.33] * 3] * 3), "row 0 sums to 0.99;"),
        (lambda: Graph(mixing=[[0.5, 0.5], [0.75, 0.25]]), "column 0 sums to 1.25"),
        (lambda: Graph(mixing=[[1, 0.001], [0, 0.999]]), "did not mend"),
        (lambda: Graph(mixing=np.eye(3)), "3 components"),
        (lambda: Graph(mixing=nx.to_numpy_array(nx.cycle_graph(4)) / 2), "gap of 0"),
        (lambda: Topology.of(np.roll(np.eye(3), 1, 0)), "gap of 0"),
        (lambda: Topology.of("ring"), "cannot be 'ring'; give it a part of fs.topologies"),
        (lambda: Topology.of(Ring), r"call it, as Ring\(\)"),
        (lambda: Topology.of(None), "cannot be None"),
        (lambda: jax.jit(lambda w: Graph(mixing=w))(np.array(DIRECTED)), "read on the host"),
    ],
)
def test_refusals_name_their_cause(attempt, message):
    with pytest.raises(fs.InputError, match=message):
        attempt()


def test_networkx_is_not_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "networkx", None)
    assert Topology.of(PATH).spectral_gap(3) == pytest.approx(1 / 3)
