import numpy as np
import pytest

from tensor_engine.sources.chunks import boxes


@pytest.mark.parametrize("cells", [0, 1, 3, 11, 1000])
@pytest.mark.parametrize("shape", [(), (7,), (3, 0, 2), (3, 4, 5)])
def test_boxes_follow_each_other_in_row_major_order(shape, cells):
    offsets = np.arange(np.prod(shape)).reshape(shape)
    parts = [offsets[box].ravel() for box in boxes(shape, cells)]
    assert all(0 < len(part) <= max(1, cells) for part in parts)
    assert [offset for part in parts for offset in part] == list(range(offsets.size))


def test_boxes_are_made_as_they_are_taken():
    assert next(boxes((2**60, 2**60), 8)) == (slice(0, 1), slice(0, 8))
