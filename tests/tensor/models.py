"""Random tensors, and random operations that are applied alike to a tensor and to a NumPy array."""

import operator
import warnings
from contextlib import contextmanager

import numpy as np

import tensor_engine as te

DTYPES = ["bool", "int8", "uint16", "int64", "uint64", "float32", "float64", "complex128"]


@contextmanager
def quietly():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def pick(random, options):
    return options[random.integers(len(options))]


def random_values(random, shape, dtype, special=True):
    """Small whole numbers, so that sums are exact in any order."""
    dtype = np.dtype(dtype)
    values = np.asarray(random.integers(-3 * (dtype.kind in "ifc"), 4, shape)).astype(dtype)
    if dtype.kind == "c":
        values += 1j * random.integers(-1, 2, shape)
    if dtype.kind == "f" and special and random.random() < 0.3:
        values[random.random(shape) < 0.1] = pick(random, [np.nan, np.inf, -np.inf])
    return values


def random_shape(random, longest=5, ndim=None):
    sizes = random.integers(1, longest + 1, ndim or random.integers(1, 5))
    return tuple(0 if random.random() < 0.03 else int(size) for size in sizes)


def random_tensor(random, engine, shape, dtype=None, fill=None, special=True):
    """A tensor and its cells. Some stored values equal the fill value."""
    dtype = np.dtype(dtype or pick(random, DTYPES))
    if fill is None:
        fill = pick(random, [0, 0, 1, *([np.nan, -2] if dtype.kind == "f" else [])])
    stored = random.random(shape) < pick(random, [0, 0.1, 0.5, 0.5, 1])
    values = random_values(random, shape, dtype, special)
    tensor = te.from_coords(np.nonzero(stored), values[stored], shape, fill_value=fill, engine=engine)
    return tensor, np.where(stored, values, dtype.type(fill))


def check(actual, expected, note=""):
    """Compare, also the order, uniqueness and count of a tensor's entries. Returns the actual cells."""
    cells = actual
    if isinstance(actual, te.SparseTensor):
        coords, values = actual.blocks().collect()
        offsets = np.ravel_multi_index(tuple(coords.T), actual.shape) if len(coords) else np.zeros(0)
        assert (np.diff(offsets) > 0).all(), note
        assert actual.nnz == len(values) <= actual._node.max_entries, note
        cells = np.full(actual.shape, actual.fill_value)
        cells[tuple(coords.T)] = values
        assert values.dtype == actual.dtype, note
    else:
        assert isinstance(actual, np.ndarray if np.ndim(expected) else np.generic), note
    assert (cells.shape, cells.dtype) == (expected.shape, expected.dtype), note
    if expected.dtype.kind in "fc":
        tolerance = np.finfo(expected.dtype).eps * 100
        np.testing.assert_allclose(cells, expected, tolerance, tolerance, err_msg=note)
    else:
        np.testing.assert_array_equal(cells, expected, err_msg=note)
    return cells


def _index_item(random, size, length):
    kind = random.integers(7 if size else 3)
    if kind < 3:
        ends = [pick(random, [None, None, int(random.integers(-size - 2, size + 3))]) for _ in range(2)]
        return slice(*ends, pick(random, [None, None, 1, 2, 3, -1, -2]))
    if kind == 3:
        return int(random.integers(-size, size))
    if kind == 4:
        return random.random(size) < 0.6
    return random.integers(-size, size, pick(random, [length, length, (2, 1), (1, length)]))


def indexing(random, engine, cells):
    length = int(random.integers(0, 4))
    key = [_index_item(random, size, length) for size in cells.shape]
    if cells.ndim > 1 and random.random() < 0.1:
        key[:2] = [random.random(cells.shape[:2]) < 0.5]
    start = random.integers(len(key) + 1)
    key[start : random.integers(start, len(key) + 1)] = [...]
    if random.random() < 0.3:
        key.insert(random.integers(len(key) + 1), None)
    key = tuple(key[:-1] if key[-1] is ... else key)
    return f"[{key}]", lambda x: x[key] if x is not cells else x[key][()]


def _axes(random, ndim):
    return tuple(random.permutation(ndim)[: random.integers(ndim + 1)].tolist())


def shaping(random, engine, cells):
    ndim, shape = cells.ndim, cells.shape
    first, second = (int(axis) for axis in random.integers(-ndim, ndim, 2))
    function, *arguments = pick(
        random,
        [
            (np.transpose, random.permutation(ndim).tolist()),
            (np.transpose,),
            (np.moveaxis, first, second),
            (np.swapaxes, first, second),
            (np.reshape, random.permutation(shape).tolist(), pick(random, "CCF")),
            (np.reshape, (-1, shape[first])),
            (np.expand_dims, first),
            (np.squeeze,),
            (np.flip, _axes(random, ndim)),
            (np.flip,),
            (np.broadcast_to, (2, *(3 if size == 1 else size for size in shape))),
            (np.tile, random.integers(0, 3, random.integers(1, 4)).tolist()),
            (np.diagonal, int(random.integers(-2, 3)), first, second),
        ],
    )
    return f"{function.__name__}{arguments}", lambda x: function(x, *arguments)


def joining(random, engine, cells):
    function, axis = pick(random, [np.concatenate, np.stack]), int(random.integers(-cells.ndim, cells.ndim))
    count = pick(random, [1, 2, 3, 10]) if cells.size < 500 else 2

    def join(x):
        parts = [
            x,
            np.flip(x),
            x[(slice(None),) * (axis % x.ndim) + (slice(1, None),)] if function is np.concatenate else x,
        ]
        return function([parts[i % 3 if flipped else i % 2 * 2] for i in range(count)], axis)

    flipped = random.random() < 0.5
    return f"{function.__name__} of {count} on {axis}", join


def _operand_shape(random, shape):
    if random.random() < 0.3:
        return shape
    sizes = [1 if random.random() < 0.4 else 2 if size == 1 else size for size in shape]
    return tuple(sizes[random.integers(len(sizes)) :])


UNARY = [np.negative, np.abs, np.isnan, np.sign, np.square, np.logical_not, np.real, np.imag, np.conj, np.round]
BINARY = [operator.add, operator.sub, operator.mul, operator.mul, operator.eq, operator.lt, np.maximum, np.logical_and]


def arithmetic(random, engine, cells):
    kind = random.integers(7)
    if kind == 0:
        function = pick(random, UNARY)
        return function.__name__, function
    if kind == 1:
        dtype = pick(random, ["bool", "float32", "float64", *(DTYPES if cells.dtype.kind in "biu" else [])])
        return f"astype({dtype})", lambda x: x.astype(dtype)
    function = pick(random, BINARY)
    if kind == 2:
        number = pick(random, [0, 2, 0.5, True, np.int8(-1)])
        return f"{function.__name__} {number}", lambda x: function(number, x)
    if kind == 3:
        array = random_values(random, _operand_shape(random, cells.shape), pick(random, DTYPES), special=False)
        return f"times dense {array.shape}", lambda x: array * x
    others = [random_tensor(random, engine, _operand_shape(random, cells.shape)) for _ in range(1 + (kind == 4))]
    function, place = np.where if kind == 4 else function, random.integers(len(others) + 1)

    def apply(x):
        arguments = [other[x is cells] for other in others]
        return function(*arguments[:place], x, *arguments[place:])

    return f"{function.__name__} at {place} with {[tensor for tensor, _ in others]}", apply


def broadcasting(random, engine, cells):
    """Combine with a vector or a slab, which is a tensor, an array, or a reduction of the same cells."""
    shape = [size if random.random() < 0.4 else 1 for size in cells.shape]
    function = pick(random, [operator.add, operator.sub, operator.sub, operator.mul, np.maximum, operator.lt, _halving])
    tensor, values = random_tensor(random, engine, shape, pick(random, ["int64", "float64", "float32", None]))
    kind, is_first = pick(random, ["tensor", "tensor", "array", "own"]), random.random() < 0.3

    def apply(x):
        operand = tensor if kind == "tensor" and x is not cells else values
        if kind == "own" and cells.size and cells.dtype.kind != "c":
            operand = x.max(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
        return function(operand, x) if is_first else function(x, operand)

    return f"{function.__name__} with {kind} {tensor}{' first' * is_first}", apply


def _halving(left, right):
    """Divide by 0, 1 or 2, which keeps sums exact."""
    return left / np.clip(np.round(np.abs(right)), 0, 2)


def grouping(random, engine, cells):
    axis, name = int(random.integers(cells.ndim)), pick(random, ["sum", "mean", "var", "max", "count_nonzero"])
    groups = random.integers(3, size=cells.shape[axis])

    def apply(x):
        if not cells.size or cells.dtype.kind == "c":
            return x
        if x is not cells:
            return getattr(x.groupby(axis, groups), name)().with_labels({axis: None})
        return np.stack([getattr(np, name)(x.compress(groups == g, axis), axis) for g in np.unique(groups)], axis)

    return f"{name} by {groups} on {axis}", apply


def contracting(random, engine, cells):
    """Contract some axes with an array or a tensor, which may add an axis. It is for tensors with a background."""
    own = "abcdef"[: cells.ndim]
    shared = [label for label in own if random.random() < 0.5] or [own[0]]
    theirs = "".join(shared) + "z" * int(random.integers(2))
    output = "".join(
        random.permutation([label for label in sorted({*own, *theirs} - {shared[0]}) if random.random() < 0.8])
    )
    shape = [cells.shape[own.index(label)] if label in own else 2 for label in theirs]
    tensor, values = random_tensor(random, engine, shape, pick(random, DTYPES), fill=0, special=False)
    is_sparse, equation = random.random() < 0.3, f"{own},{theirs}->{output}"

    def apply(x):
        # NumPy multiplies infinities by the zeros that a tensor leaves out.
        if not np.isfinite(cells).all() or cells.size < 2:
            return x
        if x is not cells and not x._lazy.is_deferred:  # Any fill value will do once there is a broadcast operand.
            x = x + te.zeros(1, dtype=x.dtype, engine=engine)
        return np.einsum(equation, x, tensor if is_sparse and x is not cells else values)

    return f"einsum {equation} with {tensor if is_sparse else values.dtype}", apply


REDUCTIONS = [np.sum, np.min, np.max, np.mean, np.var, np.std, np.any, np.all, np.argmax, np.argmin, np.count_nonzero]
REDUCTIONS += [np.nansum, np.nanmean, np.nanmin, np.nanmax, np.nanvar, np.prod, np.linalg.norm]


def reducing(random, engine, cells):
    function = pick(random, REDUCTIONS)
    single = function in (np.argmax, np.argmin, np.linalg.norm) or random.random() < 0.4
    axis = int(random.integers(-cells.ndim, cells.ndim)) if single else _axes(random, cells.ndim)
    options = {"axis": None if random.random() < 0.15 else axis, "keepdims": bool(random.integers(2))}
    if function is np.prod and cells.dtype.kind in "fc" and cells.size > 60:
        function = np.sum  # whether a long product overflows depends on its order
    return f"{function.__name__}({options})", lambda x: function(x, **options)


OPERATIONS = [indexing, indexing, shaping, shaping, joining, arithmetic, arithmetic, arithmetic, reducing, reducing]
