"""The compiled sort of strings agrees with Python's."""

import numpy as np
import pytest

from tensor_engine.labels.dictionary import Dictionary, Keys


@pytest.mark.parametrize("count", [1, 2, 30, 5000])
def test_strings_with_shared_beginnings_and_zeros_are_sorted_by_their_bytes(count):
    random = np.random.default_rng(count)
    ends = [random.choice([0, 1, 200], random.integers(12)).astype(np.uint8).tobytes() for _ in range(count)]
    strings = list(dict.fromkeys(b"x" * random.choice([8, 9, 40]) + end for end in ends))
    dictionary = Dictionary()
    codes = dictionary.add(Keys(np.cumsum([0, *map(len, strings)]), np.frombuffer(b"".join(strings), np.uint8)))
    by_code = dict(zip(codes.tolist(), strings, strict=True))
    assert [by_code[code] for some, _ in dictionary.in_order(2**20) for code in some] == sorted(strings)
