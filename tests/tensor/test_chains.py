from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.plan.lowering import context
from tensor_engine.plan.rules import fuse
from tensor_engine.tensor.backgrounds import filling
from tests.tensor import models

seeds = st.integers(0, 2**32 - 1)


def run_chain(seed, engine, operations, longest, steps, ndim=None, inspect=None, max_cells=40_000, between=None):
    random = np.random.default_rng(seed)
    tensor, cells = models.random_tensor(random, engine, models.random_shape(random, longest, ndim))
    story = [repr(tensor)]
    for step in range(steps):
        name, operation = (between if between and step % 2 == 0 else models.pick(random, operations))(
            random, engine, cells
        )
        try:
            with models.quietly():
                expected = operation(cells)
        except (ValueError, IndexError, TypeError, OverflowError) as error:
            kind = next(kind for kind in (ValueError, IndexError, TypeError, OverflowError) if isinstance(error, kind))
            with pytest.raises(kind):
                operation(tensor)
            continue
        if np.size(expected) > max_cells or np.ndim(expected) > 6:
            continue
        story.append(name)
        tensor = operation(tensor)
        # The chain stays lazy. Going on from its own cells keeps rounding from adding up.
        cells = models.check(tensor, np.asarray(expected), "\n".join(story))
        if not isinstance(tensor, te.SparseTensor):
            break
        if inspect:
            inspect(tensor, "\n".join(story))


@pytest.mark.parametrize("family", sorted(set(models.OPERATIONS), key=lambda family: family.__name__))
@given(seeds)
@settings(max_examples=2 * settings().max_examples)
def test_each_family_matches_numpy(engine, family, seed):
    run_chain(seed, engine, [family], longest=5, steps=2)


@given(seeds)
@settings(max_examples=2 * settings().max_examples)
def test_chains_match_numpy(engine, seed):
    run_chain(seed, engine, models.OPERATIONS, longest=5, steps=5)


@given(seeds)
@settings(max_examples=settings().max_examples // 2)
def test_chains_match_numpy_when_they_spill(tiny, seed):
    run_chain(seed, tiny, models.OPERATIONS, longest=16, steps=3, ndim=3)


@given(seeds, st.sampled_from([0, 0, filling.FEW_CELLS]))
@settings(max_examples=3 * settings().max_examples // 2)
def test_chains_that_broadcast_at_every_step_match_numpy(engine, seed, few_cells):
    operations = [*models.OPERATIONS, models.reducing, models.grouping, models.contracting]
    with mock.patch.object(filling, "FEW_CELLS", few_cells):
        run_chain(seed, engine, operations, longest=5, steps=6, between=models.broadcasting)


@given(seeds)
@settings(max_examples=settings().max_examples // 4)
def test_chains_that_broadcast_match_numpy_when_they_spill(tiny, seed):
    with mock.patch.object(filling, "FEW_CELLS", 0):
        run_chain(seed, tiny, models.OPERATIONS, longest=16, steps=4, ndim=3, between=models.broadcasting)


@pytest.mark.skipif(settings().derandomize, reason="takes long; run by make soak")
@given(seeds)
@settings(max_examples=max(1, settings().max_examples // 10))
def test_chains_match_numpy_when_they_outgrow_a_real_budget(engine, seed):
    operations = [models.indexing, models.shaping, models.arithmetic, models.reducing]
    run_chain(seed, engine, operations, longest=160, steps=3, ndim=3, max_cells=4_000_000)


@pytest.mark.parametrize("seed", range(40))
def test_chains_match_numpy_when_they_are_cut_short(engine, monkeypatch, seed):
    monkeypatch.setattr(context, "_DEEPEST", 3)
    for module in context, fuse:
        monkeypatch.setattr(module, "MAX_INPUTS", 2)
    run_chain(seed, engine, models.OPERATIONS, longest=5, steps=8, ndim=3)


@pytest.mark.parametrize("seed", range(6))
def test_chains_run_on_a_cluster(on_cluster, seed):
    run_chain(seed, on_cluster, models.OPERATIONS, longest=8, steps=4, ndim=3)
