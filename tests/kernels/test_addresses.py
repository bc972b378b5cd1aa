import numpy as np

from tensor_engine.kernels import address_of


def test_addresses_are_those_that_numpy_gives():
    cells = np.arange(24.0).reshape(4, 6)
    for array in cells, cells[1:, ::-1], cells[:0], cells.view(np.recarray), np.frombuffer(b"abc", "u1", offset=1):
        assert address_of(array) == array.ctypes.data
