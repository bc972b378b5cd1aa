"""`explain` prints the plan that runs."""

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tests.plan.plans import explained, promised, run_as_explained
from tests.support import assert_same, distinct, random_points
from tests.tensor import models
from tests.tensor.test_chains import run_chain, seeds


def as_explained(tensor, story):
    assert explained(tensor) == explained(tensor.blocks())
    run_as_explained(tensor.blocks(), story)


@given(seeds)
def test_a_chain_makes_the_passes_and_sorts_that_it_explains(engine, seed):
    run_chain(seed, engine, models.OPERATIONS, longest=5, steps=4, inspect=as_explained)


@given(seeds)
@settings(max_examples=settings().max_examples // 2)
def test_so_does_one_that_spills(tiny, seed):
    run_chain(seed, tiny, models.OPERATIONS, longest=16, steps=3, ndim=3, inspect=as_explained)


@given(
    st.sampled_from([te.gather, te.sorted_values]),
    st.sampled_from(["array", "rows", "columns", "tensor"]),
    st.sampled_from([0, 7, 3000]),
    st.booleans(),
)
def test_so_do_the_main_jobs(tiny, job, kind, count, is_fed):
    cells = np.arange(60 * 50, dtype="i2").reshape(60, 50)
    source = te.asarray(cells, engine=tiny) if kind == "tensor" else cells
    if kind in ("rows", "columns"):
        source = zarr.create_array({}, data=cells, chunks=(4, 50) if kind == "rows" else (60, 5))
    points = random_points(0, cells.shape, count)
    result, _ = run_as_explained(job(source, iter([points]) if is_fed else points, engine=tiny))
    assert_same(
        result if job is te.gather else result[1], cells[tuple((points if job is te.gather else distinct(points)).T)]
    )


def test_explaining_uses_neither_a_stream_nor_its_input_up(engine):
    stream = te.sorted_coords(iter([np.array([[1, 0], [0, 1]])]), (2, 2), engine=engine)
    assert explained(stream).endswith("passes: 2, sorts: 1, scratch: unknown\n")
    assert stream.collect().tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(("picks", "bound"), [(np.random.default_rng(0).permutation(63), 1), ([5, 9, 5, 2], 2)])
def test_an_index_array_multiplies_the_bound_only_by_its_repeats(engine, picks, bound):
    t = te.from_coords(random_points(0, (2000, 63), 900), 1.0, (2000, 63), engine=engine)
    assert f"pick by index arrays  [up to {bound * t.nnz:,} entries]" in explained(t[:, picks])
    assert promised(t[:, picks])[1] == 1


def test_operands_that_were_computed_first_are_mentioned(engine):
    t = te.asarray([[1.0, 0], [2, 3]], engine=engine)
    column = (t / t.sum(axis=1, keepdims=True))[:, 1]
    for thing in column, column.prune(), column.blocks():
        assert "were computed first" in explained(thing)
    for thing in t[:, 1], column.persist():
        assert "computed first" not in explained(thing)
