"""Works out where the positions of an appended tensor go in a stored one, and how the stored axes change."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensor_engine import labels
from tensor_engine.labels import Axis, Extension
from tensor_engine.model import Array, Span, below, outside_box, within
from tensor_engine.plan import Empty, Filter, Node, concatenation, relocation
from tensor_engine.store import Snapshot
from tensor_engine.tensor import aligning
from tensor_engine.tensor.selecting import ascending, remaining
from tensor_engine.tensor.tensor import BaseTensor


class Placement(NamedTuple):
    """The entries to append, moved to their positions in the grown tensor, and how the stored tensor has to change.

    `node` has the entries, and `axes` the names and labels after the append. `cleared` has, by axis, the stored
    positions whose entries are replaced. For each axis on which stored positions shift, `moves` has those that are kept
    and their new positions.
    """

    node: Node
    axes: list[Axis]
    cleared: dict[int, Span]
    moves: dict[int, tuple[Span, Span]]


def _stored_positions(chosen: range | Array, size: int, move: tuple[Span, Span] | None) -> range | Array:
    """Map the `chosen` positions of an axis after an append back to those that they had before, leaving out new ones.

    The axis had `size` positions. `move` has those that stay and where they go, or is None if none moves.
    """
    if move is None:
        return chosen[: below(chosen, size)]
    (kept, places), chosen = move, labels.as_array(chosen)
    if not len(places):
        return range(0)
    chosen = chosen[within(chosen.view(np.uint64), places)]
    ranks = chosen - places.start if isinstance(places, range) else places.searchsorted(chosen)
    return ranks + kept.start if isinstance(kept, range) else kept[ranks]


class OutsideReplacedError(ValueError):
    """A tensor that is being appended has an entry outside the part of the stored tensor that ``replace=`` selects."""


def _refuse_outside(box: Mapping[int, Span], coords: Array) -> Array:
    if (is_outside := outside_box(box, coords)).any():
        raise OutsideReplacedError(
            f"The cell {tuple(coords[:, is_outside.argmax()].tolist())} of the batch is outside of what replace= "
            "selects, so it would take the place of nothing. Add its labels to replace=, or leave it out of the batch."
        )
    return ~is_outside


def confined(node: Node, box: Mapping[int, Span]) -> Node:
    """Wrap the entries to append in a check that raises for any outside `box`, the positions that replace= selects."""
    return Filter(node, partial(_refuse_outside, box), "check against replace=") if box else node


def replaced_boxes(
    base: Snapshot, extensions: Sequence[Extension], indexers: Mapping[Any, Any] | None, memory: int
) -> tuple[dict[int, range | Array], dict[int, range | Array]]:
    """Find the positions that the ``replace=`` of an append selects, and return two dicts of them by axis.

    `indexers` is that selection, by label, and `extensions` describe each axis after the append. The first dict has the
    positions after the append, and the second those in the stored version `base`. The selection may name labels that
    only the appended tensor has, or that neither has, such as a day without rows.
    """
    axes, shape = [each.axis for each in extensions], [each.size for each in extensions]
    found = labels.selections(axes, shape, indexers or {}, memory, skips_unknown=True, is_deleting=True)
    box = {axis: ascending(chosen) for axis, chosen in found.items()}
    return box, {axis: _stored_positions(box[axis], base.space.shape[axis], extensions[axis].move) for axis in box}


def _inner_advice(dim: str) -> str:
    return (
        f"An append never removes stored labels. To keep only those that both have, remove the others for good with "
        f"delete({{{dim!r}: ~t.labels[{dim!r}].isin(new.labels[{dim!r}])}}), and then give join='inner'."
    )


def _join_advice(dim: str, whose: str, axis: str = "") -> str:
    """Return the text that tells the user which ``join=`` to give when an append fails on a label of the axis `dim`.

    `whose` is the words for the tensor that lacks the label, the stored or the new one. With `axis`, the text also
    suggests appending along that axis.
    """
    inner = "Or give join='inner' to leave out the labels that the stored tensor lacks."
    return f"Give {f'axis={axis!r} with ' * bool(axis)}join='outer' to count what is lacking as the fill value. " + (
        inner if whose == "the stored tensor" else _inner_advice(dim)
    )


class BatchPlacer:
    """Works out, by label, where the positions of an appended tensor go in a stored version.

    Both must have their axes in the same order.
    """

    def __init__(self, base: Snapshot, batch: BaseTensor, along: int | None, memory: int) -> None:
        self._base, self._memory, self._along = base, memory, along
        self._dims = labels.dims_of(base.axes) if labels.has_names(base.axes) else batch.dims
        firsts = labels.sharing(base.axes, memory)
        groups = {self._dims[i]: [(0, axis) for axis, first in enumerate(firsts) if first == i] for i in set(firsts)}
        (self._batch,) = aligning.aligned([batch], {dim: each for dim, each in groups.items() if each[1:]}, "outer")
        #: The axes on which the batch is expected to bring positions of its own.
        self._growing = [] if along is None else [axis for axis, first in enumerate(firsts) if first == firsts[along]]
        self._stored, given = list(base.axes), list(self._batch._axes)
        for place, (old, new) in enumerate(zip(base.axes, self._batch._axes, strict=True)):
            if old.labels and new.labels:
                old, given[place] = labels.comparable_to_stored(old, new, memory)
                self._stored[place] = replace(old, bins=labels.common_bins([old, new], self._dims[place], memory))
        self._batch = aligning.with_axes(self._batch, given)
        # Bins stay in order, and shared labels stay equal, so such axes are matched by label even with axis=.
        is_matched = along is None or len(self._growing) > 1 or self._stored[along].bins
        #: The axis to whose end all of the batch's positions go, if there is one.
        self.concatenated = None if is_matched else along
        self._places = [None if place == self.concatenated else self._matched(place) for place in range(batch.ndim)]

    def _matched(self, place: int) -> Array | None:
        dim = self._dims[place]
        try:
            return labels.matched(self._stored[place], self._batch._axes[place], dim, self._memory)
        except labels.RepeatedLabelError as error:
            if self._along is not None:
                raise
            advice = f"If the positions are new, as the cells of another sample are, give axis={dim!r} instead."
            raise ValueError(f"{error} {advice}") from None

    def _first_missing(self, place: int, places: Array) -> int | None:
        """Return the first stored position on axis `place` whose label the appended tensor lacks, or None.

        `places` has the stored position of each appended label, or -1.
        """
        found = np.sort(places[places >= 0])
        if len(found) == self._base.space.shape[place]:
            return None
        return int(np.append(found != np.arange(len(found)), True).argmax())

    def _unmeasured(self, place: int, places: Array) -> tuple[labels.LabelTable, int, str] | None:
        """Find a label on axis `place` that only one of the stored and the appended tensor has, or return None.

        `places` has the stored position of each appended label, or -1. A tensor whose labels were found in a table's
        rows never counts as lacking one. Return the label's table, its position, and words for the tensor that lacks
        it.
        """
        old, new = self._stored[place], self._batch._axes[place]
        assert old.labels and new.labels
        if not old.is_found and self._base.space.cells and (places < 0).any():
            return new.labels, int(places.argmin()), "the stored tensor"
        lacking = self._first_missing(place, places) if self._batch.size and not new.is_found else None
        return None if lacking is None else (old.labels, lacking, "the new tensor")

    def _check_measured(self, has_rule: bool) -> None:
        """Raise if the labels of the stored and the appended tensor differ so that the append needs an explicit join=.

        That is so if cells that neither tensor covers would get the fill value, or if positions would be merged.
        `has_rule` says whether there is a rule for a cell that both have.
        """
        matched = {place: places for place, places in enumerate(self._places) if places is not None}
        gaining = [place for place, places in matched.items() if (places < 0).any()]
        all_new = [place for place in gaining if (matched[place] < 0).all() and not self._batch._axes[place].is_found]
        # The batch likely goes along the first axis whose labels are all new, so the other axes are checked first.
        for place, places in sorted(matched.items(), key=lambda item: item[0] in all_new[:1]):
            if place in self._growing or not (found := self._unmeasured(place, places)):
                continue
            (table, position, whose), dim = found, self._dims[place]
            if self._along is not None:
                raise labels.unmeasured(table, position, dim, whose, _join_advice(dim, whose))
            # A batch may add to found labels, go on along a single axis, or update cells that are all there.
            if self._stored[place].is_found or gaining == all_new == [place] or (has_rule and not gaining):
                continue
            problem = f"The labels of {dim!r} differ: {whose} lacks {table.at(position)!r}."
            if others := [self._dims[other] for other in all_new if other != place]:
                raise ValueError(f"{problem} {_join_advice(dim, whose, others[0])}")
            if (places >= 0).any() and not (new := self._batch._axes[place]).is_found and new.labels:
                advice = (
                    f"Both have {new.labels.at(int((places >= 0).argmax()))!r}. If the positions are new, as the cells "
                    f"of another sample are, give axis={dim!r}. If they are the same ones, give join='outer'"
                )
            else:
                advice = "Correct the label, or give join='outer'"
            raise ValueError(f"{problem} {advice} to count what is lacking as the fill value.")

    def _extension(self, place: int, join: str | None) -> Extension:
        old, new, dim = self._stored[place], self._batch._axes[place], self._dims[place]
        sizes, join = (
            (self._base.space.shape[place], self._batch.shape[place]),
            None if place in self._growing else join,
        )
        if join not in ("inner", "left"):
            labels.check_order_stays(old, new, dim)
        if place == self.concatenated:
            return Extension(labels.continued(old, new, sizes, dim), sum(sizes))
        if (places := self._places[place]) is None:
            return labels.by_position(old, new, sizes, dim, self._memory)
        if join == "exact" and old.labels and new.labels:
            labels.check_exact([old.labels, new.labels], dim, self._memory)
        if join == "inner" and old.labels and (lacking := self._first_missing(place, places)) is not None:
            raise ValueError(
                f"The new tensor lacks {old.labels.at(lacking)!r} on {dim!r}. Give join='left' or 'outer' to count "
                f"what it lacks as the fill value. {_inner_advice(dim)}"
            )
        return labels.by_label(old, new, places, join, dim, self._memory)

    def _extension_after_removal(self, place: int, removed: range | Array) -> Extension:
        """Return the labels and length of axis `place` after an append that replaces the stored positions `removed`.

        The other stored positions close up, and the appended ones follow them. The result also says where each kept
        position goes.
        """
        kept, count = remaining(removed, self._base.space.shape[place], self._memory), self._batch.shape[place]
        old = labels.erased(self._stored[place], removed, kept, self._memory)
        axis = labels.continued(old, self._batch._axes[place], (len(kept), count), self._dims[place])
        return Extension(axis, len(kept) + count, None, (kept, range(len(kept))))

    def placed(self, join: str | None, replaced: Mapping[Any, Any] | None, has_rule: bool) -> Placement:
        if join is None:
            self._check_measured(has_rule)
        extensions, along = [self._extension(place, join) for place in range(len(self._dims))], self.concatenated
        box, cleared = replaced_boxes(self._base, extensions, replaced, self._memory)
        if along is not None and list(cleared) == [along] and (count := len(cleared[along])):
            extensions[along] = self._extension_after_removal(along, cleared.pop(along))
            box[along] = labels.as_array(box[along][count:]) - count  # The batch's positions move up.
        numbering = {
            place: each.places.astype(np.int32 if each.size < 2**31 else np.int64)
            for place, each in enumerate(extensions)
            if each.places is not None
        }
        sizes = [self._batch.shape[place] if place == along else each.size for place, each in enumerate(extensions)]
        node = relocation(self._batch._node, numbering, sizes)
        if along is not None:
            sizes[along] = extensions[along].size - sizes[along]
            node = concatenation([Empty(sizes, node.fill), node], along)
        moves = {place: each.move for place, each in enumerate(extensions) if each.move}
        return Placement(confined(node, box), [each.axis for each in extensions], dict(cleared), moves)
