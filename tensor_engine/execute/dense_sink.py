"""Writing a node's cells to a dense array."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensor_engine.execute.accumulate import WholeTotals
from tensor_engine.execute.flow import Flow, blocks_in_driver
from tensor_engine.execute.sinks import open_entries_of
from tensor_engine.model import Array, Block, KeySpace, batches, inverse
from tensor_engine.plan import Node, RowProduct, SinkKind, Unfold
from tensor_engine.runtime import DriverShare, Engine, Job
from tensor_engine.sources import boxes
from tensor_engine.store import BlockList, Scan

_LONGEST_PARTITION = 2**25  # A shorter one would take too little time beside that of starting its task.


def _rows(node: Node) -> tuple[Node, int]:
    """Return the plan node to read in order to fill a dense array with `node`, and how many axes its keys stand for.

    Usually that is ``node, node.ndim``. But a product with a dense operand is computed a row at a time. Its keys then
    stand only for the leading axes, and each value is an array over the other axes.
    """
    return (node.rows, len(node.rows.kept)) if isinstance(node, Unfold) else (node, node.ndim)


def _blocks(job: Job, rows: Node, entries: Scan | Flow) -> Iterator[Block]:
    flow = Flow.of(entries)
    # A segmented scan counts the entries that are combined into its rows, of which a partition can then take more.
    per_row = max(1, (flow.count or 0) // max(1, rows.space.cells) // 4)
    partitions = flow.cut(job, min(job.result_bytes() // rows.schema.entry_bytes * per_row, _LONGEST_PARTITION))
    return blocks_in_driver(
        job, "multiply" if isinstance(rows, RowProduct) else "read", entries, partitions, rows.schema
    )


def _add_parts(job: Job, ufunc: np.ufunc, parts: list[WholeTotals | BlockList], out: Array) -> None:
    """Combine the partial totals that each task of a product made into the vector `out`, with `ufunc`.

    `parts` is emptied in order, which gives the same sums as a merge does.
    """
    while parts:
        if isinstance(part := parts.pop(0), WholeTotals):  # A sum is not marked as seen unless it is zero.
            ufunc(out, part.totals[0][:, 0], out=out, where=ufunc is np.add or part.seen)
            continue
        for block in part.read(job.local_task()):
            out[block.keys] = ufunc(out[block.keys], block.values[:, 0])


def fill_array(node: Node, order: Sequence[int], out: Array, engine: Engine) -> None:
    """Put a node's entries in a NumPy array that holds its fill value, and whose axis i is its axis ``order[i]``."""
    with Job(engine) as job, np.errstate(all="ignore"):
        rows, axes = _rows(node)
        is_vector = isinstance(rows, RowProduct) and out.ndim == axes == node.ndim == 1 and out.dtype == rows.dtype
        entries: Any = open_entries_of(job, rows, SinkKind.VECTOR if is_vector else SinkKind.UNORDERED)
        if isinstance(entries, list) and isinstance(rows, RowProduct):
            return _add_parts(job, rows.semiring.ufunc, entries, out)
        blocks, space, rest = _blocks(job, rows, entries), KeySpace(node.shape[:axes] or [1]), node.shape[axes:]
        view = out.transpose(inverse(order)) if axes else out.transpose(inverse(order))[None]
        for block in batches(blocks, job.local_task().batch(8 * axes + 16 * math.prod(rest))):
            if view.flags.c_contiguous and block.keys.ndim == 1:  # The keys are the positions then.
                view.reshape(-1, *rest)[block.keys.astype(np.intp)] = block.values.reshape(-1, *rest)
            else:
                view[tuple(space.decode(block.keys, by_axis=True))] = block.values.reshape(-1, *rest)


def write_array(node: Node, order: Sequence[int], out: Any, engine: Engine) -> None:
    """Write all cells of a node to `out`, once and in order. Axis i of `out` is the node's axis ``order[i]``."""
    with Job(engine) as job, np.errstate(all="ignore"):
        rows, axes = _rows(node)
        blocks = _blocks(job, rows, open_entries_of(job, rows, SinkKind.ORDERED))
        space, rest = KeySpace(node.shape[:axes] or [1]), node.shape[axes:]
        ahead = next(blocks, None)
        max_cells = DriverShare.SMALL_BLOCK.of(engine.memory) // (out.dtype.itemsize * math.prod(rest))
        for box in boxes(space.shape, max_cells):
            shape, low = [span.stop - span.start for span in box], space.offset(span.start for span in box)
            cells, high = np.full((math.prod(shape), *rest), node.fill, out.dtype), low + math.prod(shape)
            while ahead is not None and ahead.first < high:
                inside = ahead.between(low, high)
                cells[inside.keys - inside.keys.dtype.type(low)] = inside.values.reshape(-1, *rest)
                ahead = ahead[len(inside) :] if len(inside) < len(ahead) else next(blocks, None)
            place = [*box[:axes], *[slice(None)] * len(rest)]
            out[tuple(place[axis] for axis in order)] = cells.reshape(*shape[:axes], *rest).transpose(order)
