import math
import pickle

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tensor_engine.model.keys import key_at
from tensor_engine.model.space import KeySpace, checked_shape
from tests.support import assert_same, random_points

NEAR_POWERS = st.builds(lambda bits, by: min(max(1, 2**bits + by), 2**63 - 1), st.integers(0, 63), st.integers(-1, 1))
SHAPES = st.lists(st.one_of(st.integers(1, 2000), NEAR_POWERS, st.integers(1, 2**63 - 1)), min_size=1, max_size=6)


def edge_points(shape):
    """Random points, in which each coordinate is often the first or the last of its axis."""
    points, choice = random_points(0, shape, 1100), np.random.default_rng(1).integers(0, 3, (1100, len(shape)))
    return np.vstack([np.where(choice == 0, points, (choice - 1) * (np.array(shape) - 1)), np.array(shape) - 1])


@given(SHAPES)
@example([2**16, 2**16])
@example([2**16, 2**16 + 1])
@example([2**32, 2**32])
@example([2**32, 2**32 + 1])
@example([2**20 - 1, 2**22])  # the largest that divide by rounded-up inverses
@example([2**20, 2**22])
@example([(2**64 - 1) // 9, 3])
@example([1, 1, 5, 1])
@example([2**61, 2**63 - 1])  # the largest that are cut into halves
@example([2**61 + 1, 2**63 - 1])
@example([2**60 - 1, 2**31, 2**31])
@example([2**30 + 1, 2**30 - 1, 1, 2**61 + 1])
@example([3, 2**31 + 1, 2**32 - 1, 1])
@example([2**63 - 1] * 32)
def test_keys_are_row_major_offsets_and_decode_again(shape):
    space, points = KeySpace(shape), edge_points(shape)
    keys = space.encode(points)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    offsets = [sum(map(int.__mul__, point, strides)) for point in points.tolist()]
    assert [key_at(keys, row) for row in range(len(keys))] == offsets
    assert_same(space.encode(*points.T), keys)
    assert_same(space.encode(np.asfortranarray(points)), keys)
    assert_same(space.array(offsets), keys)
    assert_same(space.decode(keys), points)
    assert_same(space.decode(keys[::2], by_axis=True), points[::2].T)
    assert space.point(offsets[0]) == tuple(points[0]) and space.offset(points[0].tolist()) == offsets[0]


@pytest.mark.parametrize("bits", range(65, 129))
def test_keys_of_two_words_decode_whatever_their_length(bits):
    random = np.random.default_rng(bits)
    for ndim in (2, 3, 3, 4, 4):
        lengths = random.multinomial(bits, random.dirichlet([4] * ndim)).clip(1, 62).tolist()
        shape = [2**length + int(random.choice([-1, 0, 1, -random.integers(2 ** (length - 1))])) for length in lengths]
        space, points = KeySpace(shape), edge_points(shape)
        assert_same(space.decode(space.encode(points)), points)


@pytest.mark.parametrize(
    ("shape", "nbytes"), [((2**16, 2**16), 4), ((2**32 + 1,), 8), ((2**32, 2**32), 8), ((2**32, 2**32 + 1), 16)]
)
def test_keys_are_as_narrow_as_they_can_be(shape, nbytes):
    assert pickle.loads(pickle.dumps(KeySpace(shape))).key_bytes == nbytes


@given(SHAPES, st.data())
def test_a_coordinate_outside_its_axis_is_refused(shape, data):
    points, axis = edge_points(shape), data.draw(st.integers(0, len(shape) - 1))
    points[data.draw(st.sampled_from([0, 511, 512, -1])), axis] = data.draw(
        st.sampled_from([-1, -(2**63), shape[axis]])
    )
    assert KeySpace(shape).try_encode([points]) is None
    assert KeySpace(shape).try_encode(list(points.T)) is None


@pytest.mark.parametrize("shape", [(), (1,) * 33, (-1, 2), (2**63,), (1.5, 2), "ab", None])
def test_bad_shapes(shape):
    with pytest.raises((TypeError, ValueError), match="shape"):
        checked_shape(shape)
