"""The command that sorts and joins data several times the size of its budget, and checks the answer independently."""

import math
import os
import time
from collections.abc import Iterator

import click
import numpy as np

import tensor_engine as te
from tensor_engine.model import Array
from tensor_engine.runtime import ScratchDir, format_size

_SHAPE, _CHUNKS = (300, 401, 257), (16, 128, 128)
_POINTS, _BLOCK = 8_000_000, 100_000
_MEMORY = "32MiB"


def _value(offsets: Array) -> Array:
    """Return the made-up value that the demo's dense array has at each row-major offset."""
    return (offsets * 2_654_435_761 % 1_000_003).astype(np.float32)


def _points() -> Iterator[Array]:
    random = np.random.default_rng(0)
    return (random.integers(0, _SHAPE, (_BLOCK, 3)) for _ in range(_POINTS // _BLOCK))


def _make_data(points: str, source: str) -> Array:
    """Write the demo's random points as a .npy file at `points`, and its dense array as zarr at `source`.

    Return a flat mask of the array's cells, which is true where a point lies.
    """
    import zarr
    from zarr.codecs import BloscCodec

    array = zarr.create_array(
        source, shape=_SHAPE, chunks=_CHUNKS, dtype="float32", compressors=BloscCodec(cname="lz4")
    )
    plane = math.prod(_SHAPE[1:])
    for start in range(0, _SHAPE[0], _CHUNKS[0]):
        stop = min(start + _CHUNKS[0], _SHAPE[0])
        array[start:stop] = _value(np.arange(start * plane, stop * plane)).reshape(-1, *_SHAPE[1:])
    named = np.zeros(math.prod(_SHAPE), bool)
    with open(points, "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<i8", "fortran_order": False, "shape": (_POINTS, 3)})
        for block in _points():
            file.write(block.tobytes())
            named[np.ravel_multi_index(tuple(block.T), _SHAPE)] = True
    return named


def _check(stream: te.Stream, named: Array) -> None:
    done = 0
    for coords, values in stream:
        offsets = np.ravel_multi_index(tuple(coords.T), _SHAPE)
        expected = done + np.flatnonzero(named[done : offsets[-1] + 1])
        if not (np.array_equal(offsets, expected) and np.array_equal(values, _value(expected))):
            raise click.ClickException(f"The answer is wrong in the block that starts at {coords[0].tolist()}.")
        done = int(offsets[-1]) + 1
    if named[done:].any():
        raise click.ClickException("The answer ends too early.")


@click.command()
@click.option(
    "--scratch",
    metavar="FOLDER",
    help="The folder for the data and for temporary files.  [default: the temporary folder]",
)
def demo(scratch: str | None) -> None:
    """Sort and join generated data several times the size of the memory budget, and check the answer."""
    with te.Engine(memory=_MEMORY, scratch=scratch) as engine:
        area = ScratchDir(engine._scratch)
        points, source = (os.path.join(area.storage().describe(), name) for name in ("points.npy", "source.zarr"))
        sizes = format_size(24 * _POINTS), format_size(4 * math.prod(_SHAPE))
        click.echo(f"Making {_POINTS:,} random points ({sizes[0]}) and a zarr source of shape {_SHAPE} ({sizes[1]}).")
        named = _make_data(points, source)
        click.echo(f"Sorting and joining them with a budget of {format_size(engine.memory)}.")
        start = time.perf_counter()
        stream = te.sorted_values(source, points, engine=engine)
        _check(stream, named)
        seconds, stats = time.perf_counter() - start, stream.stats
    chunks = math.prod(-(-size // chunk) for size, chunk in zip(_SHAPE, _CHUNKS, strict=True))
    click.echo(
        f"  entries       {stats.entries_in:,} in, {stats.entries_out:,} out\n"
        f"  sorted runs   {stats.runs}, with {format_size(stats.bytes_spilled)} spilled\n"
        f"  merge passes  {stats.merge_passes}\n"
        f"  chunk reads   {stats.chunks_read}, of {chunks} chunks\n"
        f"  time          {seconds:.1f} s, with the check and any first compilation of kernels\n"
        "Correct: every point and value matches an independent computation in NumPy."
    )
