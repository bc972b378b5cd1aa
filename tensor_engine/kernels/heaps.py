"""A compiled loop over a global heap of HDF5, which is where the strings of a dataset lie."""

from tensor_engine.kernels import Array
from tensor_engine.kernels.jit import kernel


@kernel
def copy_strings(words: Array, data: Array, places: Array, wanted: Array, out: Array) -> bool:
    """Copy strings from an HDF5 global heap to `out`. Return False if one is missing or has an unexpected length.

    The heap is given twice: as int64 `words` and as the bytes `data`. Each row of `wanted` has an object's number, its
    length and its start in `out`. `places` is a work array of zeros, with room for the greatest of those numbers.
    """
    at = 2  # The heap and each object have a header of two words. Object 0 is the free space at the end.
    while at + 2 <= len(words) and words[at] & 0xFFFF:
        number, length = words[at] & 0xFFFF, words[at + 1]
        if length < 0 or length > 8 * (len(words) - at - 2):
            return False
        if number < len(places):
            places[number] = at + 2
        at += 2 + (length + 7) // 8
    for row in range(len(wanted)):
        place, length, start = places[wanted[row, 0]], wanted[row, 1], wanted[row, 2]
        if place == 0 or words[place - 1] != length:
            return False
        for i in range(length):
            out[start + i] = data[8 * place + i]
    return True
