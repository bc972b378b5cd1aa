import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.kernels.text import split_lines

NUMBERS = st.integers(1, 18).flatmap(lambda digits: st.integers(1 - 10**digits, 10**digits - 1))


def split(text, width):
    integers = np.empty((width, len(text)), np.int64)
    count = split_lines(np.frombuffer(text, np.uint8), ord(" "), integers, np.empty(0, "u1"), np.empty(0, "i4"))
    return None if count < 0 else integers[:, :count].T.tolist()


@given(st.lists(st.lists(NUMBERS, min_size=3, max_size=3), min_size=1), st.sampled_from([" ", "\t", " \t "]))
def test_numbers_of_every_length(rows, gap):
    assert split("".join(gap.join(map(str, row)) + "\n" for row in rows).encode(), 3) == rows


@pytest.mark.parametrize("digits", range(10))
def test_any_other_byte_after_the_digits_is_refused(digits):
    for other in set(range(256)) - set(b"0123456789 \t\r\n" + b"-" * (not digits)):
        assert split(b"5 " + b"7" * digits + bytes([other]) + b"1\n1 2\n3 4\n", 2) is None


def test_too_many_digits_are_left_to_another_reader():
    assert split(b"1" * 19 + b" 2\n", 2) is None


@pytest.mark.parametrize("value", [2**31, 2**59, 2**62, -(2**62)])
def test_sums_in_text_are_exact_whatever_the_values_reach(tmp_path, engine, value):
    path = tmp_path / "t.tns"
    path.write_text(f"1 {value}\n" * 4 + f"1 {-value}\n" * 3)
    assert te.read(path, engine=engine).todense().tolist() == [value]
    path.write_text(f"1 {value}\n" * (2**63 // abs(value) + 1 if abs(value) > 2**31 else 2))
    with pytest.raises(OverflowError):
        te.read(path, dtype=None if abs(value) > 2**31 else "int32", engine=engine)
