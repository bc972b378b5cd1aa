"""The planner reads a stored tensor in whichever of its orders is cheapest, and gives the same answers in all."""

import pickle
import tempfile

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.model import Box, KeySpace
from tensor_engine.plan.rules import orders
from tensor_engine.runtime import Job
from tensor_engine.store import Snapshot, StoredPart
from tensor_engine.store.blocks import window, writer
from tests.boundaries import SHAPES, check_scan, moved_cells, some_cells, tensor_of
from tests.plan.plans import counting, explained, promised, run_as_explained
from tests.store.conftest import no_fsync  # noqa: F401
from tests.store.model import Watched
from tests.tensor import models
from tests.tensor.test_chains import run_chain

CELLS = np.random.default_rng(0).poisson(0.5, (300, 200)).astype(np.float64)
TOTALS = CELLS.sum(axis=1, keepdims=True)


@pytest.fixture
def t(engine, tmp_path, monkeypatch):
    """It has sixty blocks, so it stands for a large tensor."""
    monkeypatch.setattr(writer, "BLOCK_ENTRIES", 400)
    monkeypatch.setattr(window, "_WORTH_SKIPPING", 800)
    return te.asarray(CELLS, engine=engine).with_labels(dims=["cell", "gene"]).save(tmp_path / "t", orders=["gene"])


#: An expression, how often it reads the tensor by gene and by cell, and its sorts.
CHOICES = {
    "a gene": (lambda t: t[:, 7], 1, 0, 0),
    "a cell": (lambda t: t[7], 0, 1, 0),
    "a few genes": (lambda t: t[:, 7:10], 1, 0, 1),
    "most genes": (lambda t: t[:, 7:], 0, 1, 0),
    "scattered genes": (lambda t: t[:, [3, 100, 190]], 1, 0, 1),
    "genes in any order": (lambda t: t[:, [100, 3, 100]], 1, 0, 1),
    "a gene of scaled cells": (lambda t: np.log1p(t * (1 / TOTALS))[:, 7], 1, 0, 0),
    "genes of scaled cells": (lambda t: np.log1p(t * (1 / TOTALS))[:, [3, 190]], 1, 0, 1),
    "a gene over the totals": (lambda t: np.log1p(t / t.sum(axis=1, keepdims=True))[:, 7], 1, 0, 0),
    "a gene of two samples": (lambda t: np.concatenate([t, t * 2])[:, 7], 2, 0, 0),
    "sums of genes": (lambda t: t.sum(axis=0), 1, 0, 0),
    "sums of cells": (lambda t: t.sum(axis=1), 0, 1, 0),
    "the best cell of each gene": (lambda t: np.log1p(t).argmax(axis=0), 1, 0, 0),
    "medians of genes": (lambda t: np.median(t, axis=0), 1, 0, 0),
    "the transpose": (lambda t: (t * TOTALS).T, 1, 0, 0),
    "a sum with the transpose": (lambda t: t[:200] + t[:200].T, 1, 1, 0),
    "genes by genes": (lambda t: t.T @ t, 1, 1, 0),
    "cells by cells": (lambda t: t @ t.T, 1, 1, 0),
}


@pytest.mark.parametrize("name", CHOICES)
def test_the_cheapest_order_is_read(t, name):
    expression, by_gene, by_cell, sorts = CHOICES[name]
    text = explained(result := expression(t))
    assert (text.count("in the order 'gene'"), text.count("version 1  [")) == (by_gene, by_cell), text
    assert run_as_explained(result.blocks())[1] == sorts, text
    np.testing.assert_allclose(result.todense(), expression(CELLS))


@pytest.mark.parametrize("genes", [7, [3, 100, 190], slice(None, None, 90)])
def test_a_few_genes_cost_their_own_blocks(t, tmp_path, genes):
    class Counting(Watched):
        def around(self, operation, name, call):
            result = call()
            sizes.append(len(result) if operation == "read" and "/keys/" in name else 0)
            return result

    sizes = []
    t = te.open(Counting(tmp_path / "t"), engine=t._engine)
    np.testing.assert_allclose(np.sqrt(t)[:, genes].todense(), np.sqrt(CELLS)[:, genes])
    assert 0 < sum(sizes) < min(file.stat().st_size for file in tmp_path.glob("t/layers/*/*/keys/c.0")) / 8


@pytest.mark.parametrize("empty", [0, 1])
def test_the_totals_of_a_normalised_store_are_computed_once_for_all_genes(t, monkeypatch, empty):
    cells, t = CELLS * (np.arange(300) >= empty)[:, None], t.delete(cell=slice(empty), keep_labels=True)
    with np.errstate(all="ignore"):
        lazy, expected = (np.log1p(each / each.sum(axis=1, keepdims=True)) for each in (t, cells))
    np.testing.assert_allclose(lazy[:, 3].todense(), expected[:, 3])
    scans = counting(monkeypatch, Snapshot, "scan")
    for genes in (7, slice(9, 12), [3, 190]):
        models.check(lazy[:, genes], expected[:, genes])
    assert not scans
    models.check(pickle.loads(pickle.dumps(lazy))[:, 7], expected[:, 7])
    assert scans


@pytest.mark.parametrize("seed", range(30))
def test_a_window_that_jumps_over_gaps_has_the_same_entries(engine, monkeypatch, seed):
    monkeypatch.setattr(window, "_WORTH_SKIPPING", 0)
    random = np.random.default_rng(seed)
    shape = models.pick(random, SHAPES)
    cells = some_cells(random, shape, 60)
    first = np.unique([point[0] for point in cells if random.random() < 0.4] + [0])
    spans = [models.pick(random, [first, range(0, shape[0], 1 + shape[0] // 3)]), *map(range, shape[1:])]
    box = Box(KeySpace(shape), spans)
    expected = moved_cells(cells, spans, list(map(range, box.inner.shape)))
    with Job(engine) as job:
        scan = window.Window(tensor_of(cells, shape, engine)._node.data.scan(job), box, Box.whole(box.inner))
        check_scan(random, job.local_task(), scan, box.inner.shape, expected, f"seed {seed}")


def test_reductions_that_share_a_pass_keep_sharing_it(t, monkeypatch):
    parts, read = set(), StoredPart._index
    monkeypatch.setattr(StoredPart, "_index", lambda part: parts.add(part.name) or read(part))
    te.persist(t.sum("cell"), t.sum("gene"))
    assert len(parts) == 1


def test_each_of_several_orders_serves_its_own_axis(engine, tmp_path):
    cells = np.arange(120).reshape(4, 5, 6)
    t = te.asarray(cells, engine=engine).save(tmp_path / "t", orders=[1, (2, 1)])
    for result, order in ((t[:, 2], "'dim_1'"), (t[..., 2], "('dim_2', 'dim_1')"), (t.T, "('dim_2', 'dim_1')")):
        assert f"in the order {order}" in explained(result)
    assert promised(t.T) == (1, 0)


@pytest.mark.usefixtures("no_fsync")
@pytest.mark.parametrize("seed", range(40))
def test_chains_match_numpy_in_any_order(request, tmp_path, monkeypatch, seed):
    engine, unstored = request.getfixturevalue("tiny" if seed % 4 == 0 else "engine"), models.random_tensor

    def stored(random, *arguments, **options):
        tensor, cells = unstored(random, *arguments, **options)
        kept = [tuple(random.permutation(tensor.ndim).tolist()) for _ in range(2)]
        return tensor.save(tempfile.mkdtemp(dir=tmp_path), orders=kept), cells

    monkeypatch.setattr(models, "random_tensor", stored)
    monkeypatch.setattr(window, "_WORTH_SKIPPING", 0)
    if seed % 2:
        costs = np.random.default_rng(seed)
        monkeypatch.setattr(orders, "plan_cost", lambda plan: costs.random())
    run_chain(seed, engine, models.OPERATIONS, longest=7, steps=4, ndim=2 + seed % 3 // 2)
