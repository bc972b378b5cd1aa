"""The encoding of chunks."""

import io
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensor_engine.model import Field
from tensor_engine.storage import checksum
from tensor_engine.store.blocks import codec, encoding

CELLS = {
    "constant": lambda random, n: np.full(n, 7.0),
    "counts": lambda random, n: random.zipf(1.6, n) % 2**40,
    "signed": lambda random, n: random.integers(-3, 4, n) * 64,
    "halves": lambda random, n: random.integers(1, 11, n) / 2,
    "odd floats": lambda random, n: random.choice([1, 2, 2, -0.0, np.nan, np.inf, 2.0**30, -(2.0**31)], n),
    "rare minus zero": lambda random, n: np.where(np.arange(n) == n // 2, -0.0, 3),
    "against the sample": lambda random, n: (np.arange(n) % 4096 % 17 > 0) * random.integers(0, 2**30, n),
    "ascending": lambda random, n: random.zipf(1.3, n).cumsum(),
}


def chunks_of(encoded, block_length, length, origin=80):
    starts = itertools.accumulate(map(len, encoded), initial=origin)
    places = np.array([(start, len(each), checksum(each)) for start, each in zip(starts, encoded, strict=False)])
    return codec.Chunks(np.frombuffer(b"".join(encoded), "u1"), origin, places, block_length, length)


def encoded_by(encoder, arrays):
    """Return each array's chunks, cut out of the files' bytes by their sizes, and check their checksums."""
    files, table = encoder(arrays)
    streams = itertools.cycle([io.BytesIO(b"".join(buffers)) for buffers in files])
    blocks = [[next(streams).read(size) for size in sizes] for sizes in table[:, :, 1].tolist()]
    assert [list(map(checksum, chunks)) for chunks in blocks] == table[:, :, 2].tolist()
    assert not any(next(streams).read() for _ in files)
    return [list(chunks) for chunks in zip(*blocks, strict=True)]


def encoder_for(arrays, length, is_for_store):
    return encoding.Encoder([Field(array.dtype, array.shape[1:]) for array in arrays], length, is_for_store)


def stored_chunks(values, length, is_for_store=True):
    arrays = np.arange(len(values), dtype="u4"), values
    return encoded_by(encoder_for(arrays, length, is_for_store), arrays)[1]


def packed(array, is_keys):
    if not is_keys:
        return stored_chunks(array, len(array), False)[0]
    return encoded_by(encoder_for([array], len(array), False), [array])[0][0]


def round_trip(arrays, encoders, is_keys):
    encoded = [encode(array, is_keys) for encode, array in zip(encoders, arrays, strict=False)]
    chunks = chunks_of(encoded, len(arrays[0]), sum(map(len, arrays)))
    return codec.decode(chunks, Field(arrays[0].dtype, arrays[0].shape[1:]), is_keys)


@given(st.lists(st.binary(min_size=1, max_size=90), min_size=1, max_size=8), st.booleans(), st.data())
def test_the_first_damaged_chunk_is_found(encoded, are_words, data):
    encoded = [each + bytes(-len(each) % 8 * are_words) for each in encoded]
    chunks = chunks_of(encoded, 1, len(encoded))
    assert chunks.check() == all(each[0] != codec.BLOSC for each in encoded)
    changed, place = chunks.data.copy(), data.draw(st.integers(0, len(chunks.data) - 1))
    changed[place] ^= 1 << data.draw(st.integers(0, 7))
    for damaged, is_cut_short in (changed, False), (chunks.data[:place], True):
        with pytest.raises(codec.DamagedChunk) as caught:
            chunks._replace(data=damaged).check()
        assert caught.value.number == (chunks.places[:, 0] <= chunks.origin + place).sum() - 1
        assert caught.value.is_cut_short == is_cut_short


@settings(max_examples=300)
@given(
    st.sampled_from([*CELLS, "any bits"]),
    st.sampled_from("u4 u8 keys4 keys8 ? i1 u1 i2 u2 i4 i8 f2 f4 f8 c8 c16 M8[s]".split()),  # noqa: SIM905
    st.sampled_from([(), (), (2,), (3,), (2, 3)]),
    st.lists(st.sampled_from([1, 2, 63, 65, 4095, 4096, 4097, 9000]), min_size=1, max_size=3),
    st.permutations([packed, packed, encoding.compressed]),
    st.integers(0, 9),
)
def test_every_bit_comes_back(cells, kind, row, lengths, encoders, seed):
    lengths = [max(lengths)] * (len(lengths) - 1) + [min(lengths)]
    is_keys, random = kind.startswith("keys"), np.random.default_rng(seed)
    dtype, shape = np.dtype(kind.replace("keys", "u")), (sum(lengths), *(row[:1] if is_keys else row))
    if cells == "any bits":
        whole = np.frombuffer(random.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    else:
        with np.errstate(all="ignore"):
            whole = CELLS[cells](random, np.prod(shape)).astype(dtype).reshape(shape)
    found = round_trip(np.split(whole, np.cumsum(lengths)[:-1]), encoders, is_keys)
    assert (found.dtype, found.shape, found.tobytes()) == (dtype, shape, whole.tobytes())


@pytest.mark.parametrize("cells", CELLS)
def test_a_store_is_hardly_larger_than_blosc_would_make_it(cells):
    array = CELLS[cells](np.random.default_rng(0), 2**15)
    for chunk in stored_chunks(np.tile(array, 2), 2**15):
        assert len(chunk) <= 1.04 * len(encoding.compressed(array, False))


@given(
    st.sampled_from(list(CELLS)),
    st.sampled_from(["u4", "u8"]),
    st.lists(st.sampled_from(["u8", "f4", "i1", "c16", "M8[s]"]), max_size=3),
    st.booleans(),
    st.sets(st.integers(1, 40), max_size=5),
)
def test_chunks_do_not_depend_on_how_many_are_encoded_at_once(cells, key_type, dtypes, is_for_store, cuts):
    random = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        arrays = [CELLS[cells](random, 40 * 300 + 7).astype(dtype) for dtype in (key_type, *dtypes)]

    def encoded(edges):
        encoder = encoder_for(arrays, 300, is_for_store)
        pieces = [encoded_by(encoder, piece) for piece in zip(*(np.split(a, edges) for a in arrays), strict=True)]
        return [list(itertools.chain(*chunks)) for chunks in zip(*pieces, strict=True)]

    found = encoded([300 * cut for cut in sorted(cuts)])
    assert found == encoded(range(300, len(arrays[0]), 300))
    for number, (array, chunks) in enumerate(zip(arrays, found, strict=True)):
        decoded = codec.decode(chunks_of(chunks, 300, len(array)), Field(array.dtype), not number)
        assert decoded.tobytes() == array.tobytes()


def test_counts_take_a_few_bits():
    (chunk,) = stored_chunks(np.random.default_rng(0).geometric(0.7, 2**15).astype("f4"), 2**15)
    assert len(chunk) < 2**15 * 3 / 8


def test_a_chunk_that_is_not_whole_is_never_read_beyond_its_end():
    chunk = packed(CELLS["counts"](np.random.default_rng(0), 5000), False)
    field = Field(np.dtype("i8"))
    for data in (
        chunk[:-8],
        chunk[:16],
        b"\x13" + chunk[1:],
        chunk[:1] + b"\xff" + chunk[2:],
        chunk[:7] + b"\1" + chunk[8:],
    ):
        with pytest.raises(ValueError, match="not whole"):
            codec.decode(chunks_of([data], 5000, 5000), field, False)


def test_blosc_is_taken_up_again_after_a_stretch_that_it_does_not_suit():
    random = np.random.default_rng(0)
    counts, pattern = random.geometric(0.7, 100 * 1000).astype("f8"), np.tile(random.random(10), 300 * 100)
    chunks = stored_chunks(np.concatenate([counts, pattern, counts]), 1000)
    uses_blosc = np.array([data[0] == codec.BLOSC for data in chunks])
    assert not uses_blosc[:100].any() and uses_blosc[100 + 128 : 400].all() and not uses_blosc[400:].any()
