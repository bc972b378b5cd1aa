"""Arithmetic on shapes."""

from collections.abc import Sequence


def broadcast_shapes(*given: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that some shapes broadcast to. `np.broadcast_shapes` refuses shapes with very many cells."""
    ndim = max(map(len, given), default=0)
    sizes = [set(sizes) - {1} for sizes in zip(*(padded(shape, ndim) for shape in given), strict=True)]
    if any(len(size) > 1 for size in sizes):
        raise ValueError(
            f"The shapes {' and '.join(str(tuple(shape)) for shape in given)} cannot be broadcast together."
        )
    return tuple(size.pop() if size else 1 for size in sizes)


def operand_ranges(shape: Sequence[int], ranges: Sequence[range]) -> list[range]:
    """Return the ranges of an operand of `shape` that are broadcast to the given ranges of the result."""
    return [range(1) if size == 1 else span for size, span in zip(shape, ranges, strict=True)]


def padded(shape: Sequence[int], ndim: int) -> tuple[int, ...]:
    return (1,) * (ndim - len(shape)) + tuple(shape)


def long_axes(shape: Sequence[int]) -> list[int]:
    """Return the axes whose size is not 1."""
    return [axis for axis, size in enumerate(shape) if size != 1]


def leading(axes: Sequence[int], ndim: int) -> list[int]:
    """Return an order of all `ndim` axes that starts with `axes` and keeps the others in their order."""
    return [*axes, *(axis for axis in range(ndim) if axis not in axes)]


def inverse(axes: Sequence[int]) -> list[int]:
    """Return the order of axes that undoes a transposition by `axes`."""
    return sorted(range(len(axes)), key=axes.__getitem__)
