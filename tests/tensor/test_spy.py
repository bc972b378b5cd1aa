import numpy as np
import pytest
from matplotlib.figure import Figure

import tensor_engine as te
from tensor_engine.tensor.spy import spy
from tests.support import assert_same, distinct, random_points


def drawn(tensor, **options):
    ax = spy(tensor, ax=Figure().subplots(), **options)
    ax.figure.canvas.draw()
    return ax.images[0].get_array().filled(0)


def test_the_picture_counts_the_entries_of_each_range(tiny):
    shape = 95, 3, 2**62
    points = distinct(random_points(0, shape, 3000))
    expected = np.zeros((10, 10), np.int64)
    np.add.at(expected, (points[:, 2] // (2**62 // 10 + 1), points[:, 0] // 10), 1)
    assert_same(drawn(te.from_coords(points, 1, shape, engine=tiny), axes=(-1, 0), bins=10), expected)


def test_small_and_empty_tensors():
    assert drawn(te.asarray(np.eye(2))).tolist() == [[1, 0], [0, 1]]
    assert drawn(te.asarray(np.array([0, 5, 0]))).tolist() == [[0, 1, 0]]
    assert drawn(te.asarray(np.zeros((0, 2)))).tolist() == [[0, 0]]


@pytest.mark.parametrize("options", [{"axes": (0, 0)}, {"axes": (0,)}, {"axes": (0, 2)}, {"bins": 0}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        spy(te.asarray(np.eye(2)), **options)
