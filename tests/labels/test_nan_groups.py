"""The reductions of groupby and coarsen that leave NaN out or take a dtype, against NumPy."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te

NAMES = ["nansum", "nanmean", "nanvar", "nanstd", "nanmin", "nanmax", "sum", "mean", "var", "std"]


@settings(max_examples=40)
@given(
    seed=st.integers(0, 99),
    name=st.sampled_from(NAMES),
    types=st.sampled_from([("f8", None), ("f4", None), ("f4", "f8"), ("f8", "f4"), ("i2", None), ("i2", "f4")]),
    fill=st.sampled_from([0, 2, np.nan]),
    kind=st.sampled_from(["groups", "many groups", "whole windows", "padded windows"]),
    axis=st.integers(0, 1),
)
def test_as_in_numpy(tiny, seed, name, types, fill, kind, axis):
    random, (given_type, dtype), size = np.random.default_rng(seed), types, 60 if kind == "many groups" else 12
    values = [fill, fill, fill, 0, 1, -3, 7, np.nan]
    fill, values = (fill, values) if given_type[0] == "f" else (int(np.nan_to_num(fill)), np.nan_to_num(values))
    cells = random.choice(values, (size, size)).astype(given_type)
    t, window = te.asarray(cells, fill_value=fill, engine=tiny), 3 if kind == "whole windows" else 5
    by = random.integers(0, size * 2 // 3, size) if "groups" in kind else np.arange(size) // window
    groups = t.groupby(axis, by) if "groups" in kind else t.coarsen({axis: window}, boundary="pad")
    options = {} if name in ("nanmin", "nanmax") else {"dtype": dtype}
    options |= {"ddof": seed % 2} if name in ("nanvar", "nanstd") and given_type[0] == "f" else {}
    with warnings.catch_warnings(action="ignore"):
        expected = [getattr(np, name)(cells.compress(by == each, axis), axis, **options) for each in np.unique(by)]
    for found in getattr(groups, name)(**options), groups.agg([name, "max"], **options)[name]:
        np.testing.assert_allclose(found.todense(), np.stack(expected, axis), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("name", NAMES[:6])
def test_with_a_background(engine, name):
    cells, by = np.random.default_rng(0).choice([0, 0, 0, 1, 4, np.nan], (12, 5)), np.arange(12) // 5
    shift = np.array([1, 2, np.nan, 0, 2])
    t, options = te.asarray(cells, engine=engine) - shift, {} if name in ("nanmin", "nanmax") else {"dtype": "f4"}
    with warnings.catch_warnings(action="ignore"):
        expected = np.stack([getattr(np, name)((cells - shift)[by == each], 0, **options) for each in range(3)])
    for groups in t.groupby(0, by), t.coarsen({0: 5}, boundary="pad"):
        np.testing.assert_allclose(getattr(groups, name)(**options).todense(), expected, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize(("values", "dtype"), [([1.6, 1.6, 0.5], "i8"), ([200, 100, 1], "u1"), ([2, -2, 0], "?")])
def test_a_sum_converts_each_value_first(engine, values, dtype):
    t, expected = te.asarray(values, engine=engine), [np.sum(each, dtype=dtype) for each in (values[:2], values[2:])]
    for groups in t.groupby(0, [0, 0, 1]), t.coarsen({0: 2}, boundary="pad"):
        np.testing.assert_array_equal(groups.sum(dtype=dtype).todense(), np.array(expected), strict=True)
