"""Draws a picture of where a tensor's entries are."""

import operator
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensor_engine.errors import import_extra
from tensor_engine.model import Array
from tensor_engine.runtime import Engine
from tensor_engine.tensor.stream import Stream

_MAX_BINS = 4096


class Drawable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dims(self) -> tuple[str, ...]: ...

    def blocks(self, *, engine: Engine | None = None) -> Stream: ...


def density(tensor: Drawable, axes: Sequence[int], bins: int, engine: Engine | None) -> tuple[Array, list[int]]:
    """Count the stored entries in a grid that cuts each of `axes` into at most `bins` ranges.

    Return the counts and the lengths of the ranges.
    """
    steps = [max(1, -(-tensor.shape[axis] // bins)) for axis in axes]
    grid = [max(1, -(-tensor.shape[axis] // step)) for axis, step in zip(axes, steps, strict=True)]
    counts = np.zeros(grid, np.int64)
    with tensor.blocks(engine=engine) as blocks:
        for coords, _ in blocks:
            cells = np.ravel_multi_index(
                [coords[:, axis] // step for axis, step in zip(axes, steps, strict=True)], grid
            )
            np.add.at(counts.reshape(-1), cells, 1)
    return counts, steps


def spy(
    tensor: Drawable,
    *,
    axes: Sequence[int] | None = None,
    bins: int = 256,
    ax: Any = None,
    engine: Engine | None = None,
) -> Any:
    """Draw the density of stored entries over two axes, from one pass, and return the matplotlib Axes.

    `axes` run down and across; by default they are the first two. Each is cut into at most `bins` ranges. Without
    `ax`, a new figure is made.
    """
    ndim = len(tensor.shape)
    axes = normalize_axis_tuple(range(min(2, ndim)) if axes is None else axes, ndim, "axes")
    if len(axes) != min(2, ndim):
        raise ValueError(f"axes must be {min(2, ndim)} of the tensor's {ndim} axes, such as (0, 1); got {axes}.")
    if not 1 <= operator.index(bins) <= _MAX_BINS:
        raise ValueError(f"bins must be from 1 to {_MAX_BINS}; got {bins}.")
    colors, ticker = import_extra("matplotlib.colors", "plot"), import_extra("matplotlib.ticker", "plot")
    counts, steps = density(tensor, axes, bins, engine)
    if ax is None:
        ax = import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    sizes = [float(max(1, tensor.shape[axis])) for axis in axes]
    if ndim == 1:
        counts, steps, sizes = counts[None], [1, *steps], [1, *sizes]
    down, across = (float(count * step) for count, step in zip(counts.shape, steps, strict=True))
    image = ax.imshow(
        np.ma.masked_equal(counts, 0),
        norm=colors.LogNorm(1, max(2, counts.max())),
        extent=(-0.5, across - 0.5, down - 0.5, -0.5),
        aspect="auto",
        interpolation="nearest",
    )
    # A dollar sign would start a formula.
    names = [f"axis {at}" if (dim := tensor.dims[at]) == f"dim_{at}" else dim.replace("$", r"\$") for at in axes]
    ax.set(xlim=(-0.5, sizes[1] - 0.5), ylim=(sizes[0] - 0.5, -0.5), xlabel=names[-1])
    for scale in ax.xaxis, ax.yaxis:
        scale.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    if ndim == 1:
        ax.set_yticks([])
    else:
        ax.set_ylabel(names[0])
    ax.set_title(f"{counts.sum():,} entries in {' x '.join(f'{size:,}' for size in tensor.shape)}")
    area = " x ".join(f"{step:,}" for step in steps[-len(axes) :])
    ax.figure.colorbar(image, ax=ax, label=f"entries per {area} indices")
    return ax
