"""Arithmetic on shapes."""

from collections.abc import Sequence


def broadcast_shapes(*given: Sequence[int]) -> tuple[int, ...]:
    """NumPy's own refuses shapes of many cells."""
    ndim = max(map(len, given), default=0)
    sizes = [set(sizes) - {1} for sizes in zip(*(padded(shape, ndim) for shape in given), strict=True)]
    if any(len(size) > 1 for size in sizes):
        raise ValueError(
            f"The shapes {' and '.join(str(tuple(shape)) for shape in given)} cannot be broadcast together."
        )
    return tuple(size.pop() if size else 1 for size in sizes)


def operand_ranges(shape: Sequence[int], ranges: Sequence[range]) -> list[range]:
    """The part of an operand of `shape` that is broadcast to a box."""
    return [range(1) if size == 1 else span for size, span in zip(shape, ranges, strict=True)]


def padded(shape: Sequence[int], ndim: int) -> tuple[int, ...]:
    return (1,) * (ndim - len(shape)) + tuple(shape)


def long_axes(shape: Sequence[int]) -> list[int]:
    """The axes that do not have exactly one cell."""
    return [axis for axis, size in enumerate(shape) if size != 1]


def leading(axes: Sequence[int], ndim: int) -> list[int]:
    """`axes`, and then the others in their order."""
    return [*axes, *(axis for axis in range(ndim) if axis not in axes)]


def inverse(axes: Sequence[int]) -> list[int]:
    """The transposition that undoes this one."""
    return sorted(range(len(axes)), key=axes.__getitem__)
