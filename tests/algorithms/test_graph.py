"""The functions of te.graph, against networkx and scipy."""

import sys

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csgraph

import tensor_engine as te
from tensor_engine import graph
from tensor_engine.algorithms.checkpoints import Checkpoints
from tests.peaks import printed
from tests.plan.plans import counting

ALL = [graph.pagerank, graph.connected_components, graph.triangles, lambda a: graph.shortest_paths(a, 0)]


def random_graph(random, nodes, edges):
    """Return a matrix with hubs, self-loops, edges of weight zero, and nodes that have no edges or none that leave."""
    ends = random.permutation(nodes)[(random.random((2, edges)) ** 2 * nodes * 0.9).astype(int)]
    return scipy.sparse.coo_array((random.integers(0, 5, edges) / 2, tuple(ends)), (nodes, nodes)).tocsr()


def tensor_of(matrix, engine):
    entries = matrix.tocoo()
    return te.from_coords(entries.coords, entries.data, matrix.shape, engine=engine)


def least_positions(matrix):
    numbers = csgraph.connected_components(matrix, connection="weak")[1]
    return np.unique(numbers, return_index=True)[1][numbers]


def assert_agrees(matrix, engine, source, personalization=None):
    a, directed = tensor_of(matrix, engine), nx.from_scipy_sparse_array(matrix, create_using=nx.DiGraph)
    chances = None if personalization is None else dict(enumerate(personalization))
    ranks = graph.pagerank(a, damping=0.5, personalization=personalization, tol=1e-5)
    np.testing.assert_allclose(ranks, list(nx.pagerank(directed, 0.5, chances, tol=1e-12).values()), atol=1e-5)
    ranks = graph.pagerank(a, damping=0.2, personalization=personalization, tol=1e-5, directed=False)
    undirected = nx.from_scipy_sparse_array(matrix.maximum(matrix.T))
    np.testing.assert_allclose(ranks, list(nx.pagerank(undirected, 0.2, chances, tol=1e-12).values()), atol=1e-5)
    np.testing.assert_array_equal(graph.connected_components(a), least_positions(matrix), strict=True)
    np.testing.assert_array_equal(graph.triangles(a), list(nx.triangles(nx.Graph(directed)).values()), strict=True)
    for weighted in True, False:
        expected = csgraph.dijkstra(matrix, indices=source, unweighted=not weighted)
        np.testing.assert_array_equal(graph.shortest_paths(a, source, weighted=weighted), expected, strict=True)
        expected = csgraph.dijkstra(matrix, directed=False, indices=source, unweighted=not weighted)
        np.testing.assert_array_equal(graph.shortest_paths(a, source, weighted=weighted, directed=False), expected)


@settings(max_examples=settings().max_examples // 3)
@given(st.integers(0, 2**32), st.sampled_from([1, 12, 200]), st.sampled_from([0, 1, 4]))
def test_small_graphs(engine, seed, nodes, degree):
    random = np.random.default_rng(seed)
    personalization = random.random(nodes) if seed % 2 else None
    assert_agrees(random_graph(random, nodes, nodes * degree), engine, random.integers(nodes), personalization)


@pytest.mark.parametrize("where", ["tiny", "on_cluster"])
def test_a_graph_that_does_not_fit_and_one_on_a_cluster(request, where):
    matrix = random_graph(np.random.default_rng(0), 200, 3000)
    assert_agrees(matrix, request.getfixturevalue(where), int(matrix.indices[0]))


def test_a_long_path_takes_few_products(tiny, monkeypatch):
    """It runs through the nodes in a random order, and ends in a dense part that does not fit."""
    random, nodes = np.random.default_rng(1), 3000
    path = random.permutation(nodes)
    ends = np.hstack([[path[:-1], path[1:]], [path[1:], path[:-1]], random.choice(path[-150:], (2, 9000))])
    matrix = scipy.sparse.coo_array((random.integers(1, 9, ends.shape[1]) * 1.0, tuple(ends))).tocsr()
    a, products = tensor_of(matrix, tiny), counting(monkeypatch, graph, "_product")
    np.testing.assert_array_equal(graph.shortest_paths(a, path[0]), csgraph.dijkstra(matrix, indices=path[0]))
    assert 1 < len(products) < 12
    products.clear()
    assert not graph.connected_components(te.triu(a)).any()
    assert len(products) < 30


def test_more_nodes_than_an_accumulator_holds(tiny, engine):
    matrix = random_graph(np.random.default_rng(3), 4000, 2000)
    np.testing.assert_array_equal(graph.connected_components(tensor_of(matrix, tiny)), least_positions(matrix))
    np.testing.assert_allclose(*(graph.pagerank(tensor_of(matrix, each), tol=0.1) for each in (tiny, engine)))


def test_what_counts_as_an_edge(engine):
    a = te.asarray([[0, 5.0, 1], [0, 0, 5], [0, 0, 0]], engine=engine)
    assert graph.triangles(a * 0).tolist() == [1, 1, 1]
    assert graph.triangles(a > 2).tolist() == [0, 0, 0]
    assert graph.shortest_paths(a > 2, 0).tolist() == [0, 1, 2]
    assert graph.shortest_paths(a.with_fill_value(np.inf), -2).tolist() == [np.inf, 0, 5]
    for function in ALL[:3]:
        assert function(te.zeros((0, 0), engine=engine)).shape == (0,)


def edge_list(engine, sources, targets, weights):
    rows = {"s": list(sources), "d": list(targets), "w": weights}
    return te.from_table(rows, ["s", "d"], "w", shared=["s", "d"], engine=engine)


def test_an_undirected_edge_counts_once_however_it_is_stored(engine):
    for ends in ("aab", "abc"), ("abb", "aac"), ("aabbc", "abcab"):
        a = edge_list(engine, *ends, [2.0] + [1.0] * (len(ends[0]) - 1))
        assert graph.pagerank(a, directed=False).round(3).tolist() == [0.456, 0.347, 0.197]


def test_degrees_as_the_manual_gives_them(engine):
    a = edge_list(engine, "aab", "bcc", [2.0, 9, 3])
    assert a.count_nonzero("d").todense().tolist() == [2, 1, 0]
    assert a.sum("s").todense().tolist() == [0, 2, 12]


def test_thresholding_removes_edges(engine):
    w = edge_list(engine, "abc", "bcd", [1.0, 5, 5])
    heavy = w * (w > 2)
    results = [heavy, heavy * 2, heavy.T.T, te.where(w > 2, w, 0), te.where(w > 2, w, np.inf), (w > 2) * 1.0]
    for a in *results, w * (w.todense() > 2), w * (w.sum("d", keepdims=True) > 2):
        assert graph.shortest_paths(a, "a").tolist() == [0, np.inf, np.inf, np.inf]
        assert graph.connected_components(a).tolist() == [0, 1, 1, 1]


def test_a_zero_that_was_given_is_an_edge(engine, tmp_path):
    w, order = edge_list(engine, "abc", "bcd", [0.0, 5, 5]), [3, 2, 1, 0]
    matrix = te.asarray(scipy.sparse.csr_array(([0.0, 5, 5], ([0, 1, 2], [1, 2, 3])), (4, 4)), engine=engine)
    appended = w.save(tmp_path / "w").append(edge_list(engine, "d", "a", [1.0]))
    for a in w, w.T.persist(), w * 2, w[:3, :3], appended, matrix, matrix[order][:, order], matrix.persist() * 2:
        assert not graph.connected_components(a).any()
    assert graph.shortest_paths(w, "d", directed=False).tolist() == [10, 10, 5, 0]
    lengths = w.astype(int)
    assert graph.shortest_paths(te.matmul(lengths, lengths, semiring="min_plus"), "a")[2] == 5


def test_zeros_of_unknown_meaning_are_refused(engine, tmp_path):
    w = edge_list(engine, "abc", "bcd", [1.0, 5, 5])
    heavy = w * (w > 2)
    for a in heavy.persist(), heavy.save(tmp_path / "heavy"), heavy.persist().T.T * 1:
        for function in ALL[1:]:
            with pytest.raises(ValueError, match=r"a\.prune\(\).*a\.with_fill_value\(np\.inf\)"):
                function(a)
        assert graph.shortest_paths(a.prune(), "a")[3] == np.inf
        assert graph.shortest_paths(a.with_fill_value(np.inf), "a")[3] == 10
        np.testing.assert_allclose(graph.pagerank(a), graph.pagerank(heavy))
    with pytest.raises(ValueError, match=r"a\.astype\(float\)\.with_fill_value"):
        graph.triangles(heavy.astype(int).persist())
    loop = edge_list(engine, "aa", "ab", [1.0, 5])
    assert graph.shortest_paths((loop * (loop > 2)).persist(), "a").tolist() == [0, 5]


@pytest.mark.parametrize("sources", ["abc", "aaa"])
def test_nan_is_never_an_edge(engine, sources):
    w = edge_list(engine, sources, "bcd", [1.0, 5, 5])
    shares = w / w.sum("d", keepdims=True)
    given = te.from_coords([[0, 1], [1, 2], [2, 0]], [np.nan, 5, 5], (3, 3), engine=engine)
    for a in shares, w / w.todense().sum(1, keepdims=True), given:
        for function in ALL:
            with pytest.raises(ValueError, match=r"te\.where\(np\.isnan\(a\), 0, a\)"):
                function(a)
        assert not graph.triangles(te.where(np.isnan(a), 0, a)).any()
    np.testing.assert_allclose(graph.pagerank(te.where(np.isnan(shares), 0, shares)), graph.pagerank(w))


def test_a_source_is_a_label(engine):
    a = edge_list(engine, [1, 2], [2, 30], [1.0, 2])
    assert graph.shortest_paths(a, 1).tolist() == [0, 1, 3]
    assert graph.shortest_paths(a, np.int32(30)).tolist() == [np.inf, np.inf, 0]
    assert graph.pagerank(a, personalization={30: 1}).tolist() == [0, 0, 1]
    with pytest.raises(KeyError, match="'s'"):
        graph.shortest_paths(a, 0)
    with pytest.raises(KeyError, match="'s'"):
        graph.pagerank(a, personalization=pd.Series([1, 1, 1]))
    with pytest.raises(ValueError, match="pass that string"):
        graph.shortest_paths(edge_list(engine, "12", "23", [1.0, 2]), 1)
    with pytest.raises(TypeError, match="one node"):
        graph.shortest_paths(a, [1, 2])
    with pytest.raises(ValueError, match="from node 'b' to node 'c' has the weight -2"):
        graph.shortest_paths(edge_list(engine, "ab", "bc", [1.0, -2]), "a")


def test_labels(engine):
    rows = pd.DataFrame({"src": ["a", "b", "d"], "dst": ["b", "c", "a"]})
    for function in ALL:
        with pytest.raises(ValueError, match=r"different labels.*shared=\('src', 'dst'\)"):
            function(te.from_table(rows, ["src", "dst"], engine=engine))
    a = te.from_table(rows, ["src", "dst"], shared=("src", "dst"), engine=engine)
    assert graph.shortest_paths(a, "b").tolist() == [np.inf, 0, 1, np.inf]
    with pytest.raises(KeyError, match="'z'.*'src'|'src'.*'z'"):
        graph.shortest_paths(a, "z")
    chances = pd.Series([0, 0, 1, 0], list("abcd"))
    assert graph.pagerank(a, personalization=chances).tolist() == [0, 0, 1, 0]
    for same in chances[::-1], chances[2:3], {"c": 2}, chances.reset_index(drop=True):
        assert graph.pagerank(a, personalization=same).tolist() == [0, 0, 1, 0]
    with pytest.raises(KeyError, match="'z'.*'src'|'src'.*'z'"):
        graph.pagerank(a, personalization={"z": 1})
    with pytest.raises(ValueError, match="twice"):
        graph.pagerank(a, personalization=pd.Series([1, 2], ["a", "a"]))


def test_bad_arguments(engine):
    a = te.asarray([[0, 2.0], [3, 0]], engine=engine)
    for function in ALL:
        for bad, error, text in [
            (np.eye(2), TypeError, "Expected a SparseTensor"),
            (a[0], ValueError, "is a matrix"),
            (a[:1], ValueError, "square"),
            (a + 1, ValueError, "with_fill_value"),
            (te.zeros((2**50, 2**50), engine=engine), te.BudgetError, "Number the nodes"),
        ]:
            with pytest.raises(error, match=text):
                function(bad)
    for weight in -3.0, np.nan:
        bad = te.asarray([[0, 2], [weight, 0]], engine=engine)
        for function in ALL[0], ALL[3]:
            with pytest.raises(ValueError, match=f"from node 1 to node 0 has the weight {weight}"):
                function(bad)
        assert graph.shortest_paths(
            bad if weight < 0 else bad.map_stored(np.ones_like), 1, weighted=False
        ).tolist() == [1, 0]
        assert graph.pagerank(bad.map_stored(np.ones_like)).tolist() == [0.5, 0.5]
    for options in {"damping": 1}, {"tol": 0}, *({"personalization": x} for x in ([1], [0, 0], [2, -1], {0: -1}, {})):
        with pytest.raises(ValueError, match=next(iter(options))):
            graph.pagerank(a, **options)
    with pytest.raises(IndexError, match="2 nodes"):
        graph.shortest_paths(a, 2)
    with pytest.raises(TypeError, match="position of one node"):
        graph.shortest_paths(a, [0, 1])


@pytest.mark.parametrize("function", [graph.pagerank, graph.connected_components, ALL[3]])
def test_an_interrupted_run_goes_on(tiny, tmp_path, monkeypatch, function):
    """The graph is a thick band, so that each function takes many products."""
    rows = np.arange(300).repeat(12)
    order = np.random.default_rng(2).permutation(312) if function is graph.connected_components else np.arange(312)
    ends = order[rows], order[rows + np.tile(np.arange(1, 13), 300)]
    options = {"damping": 0.3} if function is graph.pagerank else {}
    monkeypatch.setattr(Checkpoints, "is_due", lambda self, nbytes: bool(self))
    real, calls, limit = graph._product, [], None

    def product(*arguments):
        if len(calls) == limit:
            raise KeyboardInterrupt
        calls.append(1)
        return real(*arguments)

    def run():
        calls.clear()
        with te.Engine(memory="64KiB", scratch=tmp_path / "scratch", resume=True) as engine:
            return function(te.from_coords(ends, 1.0, (312, 312), engine=engine), **options)

    monkeypatch.setattr(graph, "_product", product)
    expected, whole = run(), len(calls)
    limit = whole - 1
    with pytest.raises(KeyboardInterrupt):
        run()
    np.testing.assert_array_equal(run(), expected)
    assert len(calls) <= 2 < whole


PEAKS = """
    import sys, numpy as np, tensor_engine as te

    for nodes in 1_000, 40_000:
        random, shape = np.random.default_rng(0), (nodes, nodes)
        ends = (random.random((2, 40 * nodes)) ** 2 * nodes).astype(int)
        te.from_coords(tuple(ends), 1.0, shape, store=f"{sys.argv[1]}/{nodes}")
        a = te.open(f"{sys.argv[1]}/{nodes}", engine=te.Engine(memory="16MiB", scratch=sys.argv[1], workers=2))
        factor, peaks = np.ones((nodes, 8)), []
        jobs = [te.graph.connected_components, te.graph.triangles, lambda a: te.graph.pagerank(a, tol=0.01)]
        jobs += [lambda a: te.graph.shortest_paths(a, 0), lambda a: te.matmul(factor, factor.T, mask=a).sum()]
        for job in jobs:
            peak = watch()
            job(a)
            peaks.append(peak())
    print(*peaks)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_graph_that_is_larger_than_the_budget_stays_within_it(scratch):
    assert max(printed(PEAKS, scratch)) <= 1.1 * 16
