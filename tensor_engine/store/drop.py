"""A new version without the entries of a box. Only the layers that it cuts in the middle are written again."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from tensor_engine.model import Block, KeySpace, Span, batches, below, filtered, outside_box
from tensor_engine.runtime import Job, Task
from tensor_engine.store.blocks.lists import BlockList
from tensor_engine.store.blocks.scan import Mapped, cut
from tensor_engine.store.blocks.survey import surveyed
from tensor_engine.store.layers import Layered
from tensor_engine.store.manifest import Layer
from tensor_engine.store.snapshot import Snapshot
from tensor_engine.store.writing import Draft, part_length


def _outside(space: KeySpace, box: Mapping[int, Span], task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    test = partial(outside_box, box)
    return (filtered(space, test, block) for block in batches(blocks, task.batch(16 * space.ndim + 48)))


def _from_row(job: Job, base: Snapshot, layer: Layer, row: int) -> Layer:
    """The layer without its entries before a position of the first axis. Only one part is read, to count them."""
    space = KeySpace(layer.shape)
    low = space.offset([row, *[0] * (space.ndim - 1)])
    cut_part, *whole = base.block_list(layer).narrow(low, None).parts
    first, count = None, sum(part.count for part in whole)
    for block in BlockList(base.block_list(layer).schema, [cut_part], low).read(job.local_task()):
        first, count = block.first if first is None else first, count + len(block)
    assert first is not None
    return replace(layer, first=list(space.point(first)), entries=count)


def _without(job: Job, base: Snapshot, layer: Layer, box: Mapping[int, Span]) -> list[Layer] | None:
    """What is left of a layer, or None if it has to be written again."""
    rows, (first, last) = box.get(0, range(layer.shape[0])), (layer.first[0], layer.last[0])
    count = below(rows, last + 1) - below(rows, first)
    inside = {axis: below(span, layer.shape[axis]) for axis, span in box.items() if axis}
    if not (count and all(inside.values())):
        return [layer]
    is_whole_rows = all(found == layer.shape[axis] for axis, found in inside.items())
    if not is_whole_rows or below(rows, first + count) - below(rows, first) < count:
        return None
    return [] if first + count > last else [_from_row(job, base, layer, first + count)]


def drop(job: Job, base: Snapshot, box: Mapping[int, Span]) -> Snapshot:
    """`box` has ascending positions for some axes."""
    old, store, version = base.manifest, base.store, base.manifest.version + 1
    store.storage.check_atomic()
    if store.newest() >= version:
        raise store.conflict(version)
    base.check_readable(job)
    job.require(base.need)
    left = [_without(job, base, layer, box) for layer in old.layers]
    # The layers up to the highest that is cut become one, which then needs none below it.
    merged = max((place + 1 for place, layers in enumerate(left) if layers is None), default=0)
    with Draft(job, store, version, old.token) as draft:
        stack = Layered(base.schema, base.stack(old.layers[:merged], base.space))
        rest = Mapped(stack, partial(_outside, base.space, box), base.schema)
        partitions = cut(surveyed(job, rest), part_length(job, rest.count)) if merged else []
        layers = draft.write_layer(partitions, base.space, base.dtype, rest.count, "replace")[0]
        layers += [layer for each in left[merged:] for layer in each or ()]
        are_apart = len(layers) < 2 or old.entries == sum(layer.entries for layer in old.layers)
        return draft.commit(
            base.space,
            base.fill,
            entries=sum(layer.entries for layer in layers) if are_apart else None,
            bounds=old.bounds,
            layers=layers,
            commit_ids=old.commit_ids,
            older_commit_ids=old.older_commit_ids,
            axes=old.axes,
        )
