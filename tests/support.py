"""Models and checks that several test modules share."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import numpy as np


def random_points(seed, shape, count):
    return np.random.default_rng(seed).integers(0, shape, (count, len(shape)))


def distinct(points):
    """In row-major order."""
    return np.unique(points, axis=0)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def entries_of(tensor):
    """A tensor's entries as a dict, after checking their order, uniqueness, types and count."""
    blocks = list(tensor.blocks())
    assert all(len(coords) and coords.dtype == np.int64 and values.dtype == tensor.dtype for coords, values in blocks)
    points = [tuple(point) for coords, _ in blocks for point in coords.tolist()]
    assert points == sorted(set(points))
    assert len(points) == tensor.nnz
    return dict(zip(points, (value for _, values in blocks for value in values.tolist()), strict=True))


def files_under(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run_python(code, *arguments, **options):
    """The output of a program in another process."""
    result = subprocess.run(python_command(code, *arguments), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@contextmanager
def local_client(folder, **options):
    from distributed import Client, LocalCluster

    settings = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "2GiB", **options}
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(folder)}
    with LocalCluster(**settings, **loopback) as cluster, Client(cluster, set_as_default=False) as client:
        yield client
