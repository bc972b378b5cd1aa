"""A stored, labelled tensor under any sequence of operations, against a plain dict of label tuples.

The model numbers the five labels of each axis in their order. So few labels make prefixes and reorderings common.
"""

import copy
import datetime
import itertools
import operator
import tempfile
from dataclasses import dataclass, field
from datetime import timedelta

import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import tensor_engine as te
from tensor_engine.store import commits, writing
from tests.store.model import entries_in_each_order
from tests.support import entries_of

SETTLE = {"sum": operator.add, "min": min, "max": max, "first": lambda old, new: old, "last": lambda old, new: new}
DAYS = pd.date_range("2026-03-06", periods=5, tz="America/New_York")  # The clock changes on the third.
LEVELS = pd.CategoricalIndex(list("vwxyz"), list("vwxyz"), ordered=True).rename_categories(list("edcba"))


@dataclass(frozen=True)
class Kind:
    """`values` are what the table holds for each of the `labels`, if that is something else."""

    labels: pd.Index
    values: pd.Index | None = None
    bins: object = None
    is_text: bool = False

    def __repr__(self):
        return f"Kind({self.labels.dtype}, bins={self.bins})"


KINDS = [
    Kind(pd.Index(["", "a", "ab", "b", "é"]), is_text=True),
    Kind(pd.Index(["u0", "u1", "u2", "u3", "u4"]), pd.CategoricalIndex(["u0", "u1", "u2", "u3", "u4"]), is_text=True),
    Kind(pd.Index([-(2**62), -1, 0, 2**53, 2**53 + 1])),
    Kind(pd.Index([0, 1, 2**63, 2**64 - 2, 2**64 - 1], "uint64")),
    Kind(pd.Index([-1.5, 0, 0.25, 3, float("inf")])),
    Kind(pd.Index([False, True])),
    Kind(pd.DatetimeIndex(["1600-01-01", "2026-01-01", "2026-01-02", "2610-01-01", "9999-12-31"], dtype="M8[s]")),
    Kind(pd.date_range("2026", periods=5), pd.Index([datetime.date(2026, 1, day) for day in range(1, 6)])),
    Kind(pd.to_timedelta([-1, 0, 1, 2, 48], "h")),
    Kind(pd.period_range("2025-11", periods=5, freq="M")),
    Kind(LEVELS),
    Kind(DAYS, DAYS + pd.Timedelta(hours=22), "1D"),
    Kind(pd.IntervalIndex.from_breaks(range(6), "left"), pd.Index([0, 1.5, 2, 3.9, 5]), range(6)),
]
ROWS = st.lists(st.tuples(st.tuples(*[st.integers(0, 4)] * 4), st.integers(-3, 9)), min_size=1, max_size=7)
IDS = st.sampled_from([None, None, "a", "b", "c"])
ORDERS = st.permutations(range(4))
AXIS, NUMBERS = st.integers(0, 3), st.lists(st.integers(0, 4), unique=True, min_size=1, max_size=3)


@dataclass
class Model:
    #: The numbers of the labels of each axis, in their order there.
    labels: list
    cells: dict
    #: The annotation "note" of the first axis, by the number of the label.
    notes: dict = field(default_factory=dict)
    ids: dict = field(default_factory=dict)

    def only(self, axis, numbers):
        self.labels[axis] = list(numbers)
        self.cells = {cell: value for cell, value in self.cells.items() if cell[axis] in numbers}
        self.notes = {number: note for number, note in self.notes.items() if number in self.labels[0]}


class Machine(RuleBasedStateMachine):
    engine = folder = None

    @initialize(
        kinds=st.sampled_from([2, 3, 4, 1]).flatmap(lambda n: st.lists(st.sampled_from(KINDS), min_size=n, max_size=n)),
        duplicates=st.sampled_from(["sum", *SETTLE]),
        is_shared=st.booleans(),
        # Random rows alone seldom give every axis three labels, and with fewer no batch can both move and grow.
        rows=ROWS.map(lambda rows: rows + [((number,) * 4, 1) for number in (1, 2, 3)]) | ROWS,
        turned=AXIS | st.none(),
        order=st.none() | ORDERS,
    )
    def build(self, kinds, duplicates, is_shared, rows, turned, order):
        self.path, self.duplicates = tempfile.mkdtemp(dir=self.folder), duplicates
        self.shared = [len(kinds) - 2, len(kinds) - 1] if is_shared and len(kinds) > 1 else []
        self.kinds = [*kinds[:-1], kinds[-2]] if self.shared else kinds
        self.dims = list("wxyz"[: len(kinds)])
        self.t, self.model = self.batch(rows, store=self.path)
        #: Another handle, and whether there have been only plain appends since it was opened.
        self.other, self.only_appends = self.t, True
        #: The further orders of the store, each with all of the axes.
        self.orders = []
        if order:
            self.add_or_remove_an_order(order)
        if turned is not None:  # A short run might otherwise never take this step.
            self.append_to_the_first_labels(turned, 1)

    def group(self, axis):
        return self.shared if axis in self.shared else [axis]

    def batch(self, rows, is_shared=True, **options):
        rows = [(tuple(n % len(kind.labels) for n, kind in zip(cell, self.kinds, strict=False)), v) for cell, v in rows]
        frame, model = pd.DataFrame({"n": [value for _, value in rows]}), Model([], {})
        for axis, (dim, kind) in enumerate(zip(self.dims, self.kinds, strict=True)):
            frame[dim] = (kind.labels if kind.values is None else kind.values)[[cell[axis] for cell, _ in rows]]
            found = sorted({cell[each] for cell, _ in rows for each in (self.group(axis) if is_shared else [axis])})
            spans = {str: range(found[0], found[-1] + 1), range: range(5)}
            model.labels.append(list(spans.get(type(kind.bins), found)))
        for cell, value in rows:
            model.cells[cell] = SETTLE[self.duplicates](model.cells[cell], value) if cell in model.cells else value
        options["bins"] = {dim: kind.bins for dim, kind in zip(self.dims, self.kinds, strict=True) if kind.bins}
        options["shared"] = [self.dims[axis] for axis in self.shared if is_shared]
        return te.from_table(frame, self.dims, "n", duplicates=self.duplicates, engine=self.engine, **options), model

    def named(self, axis, numbers):
        return {self.dims[axis]: self.kinds[axis].labels[list(numbers)]}

    def present(self, axis, numbers):
        axis %= len(self.dims)
        return axis, [number for number in numbers if number in self.model.labels[axis]]

    def check(self, t, model):
        assert t.dims == tuple(self.dims)
        for dim, kind, numbers in zip(self.dims, self.kinds, model.labels, strict=True):
            assert t.labels[dim].tolist() == kind.labels[numbers].tolist()
        found = {tuple(map(operator.getitem, model.labels, point)): value for point, value in entries_of(t).items()}
        assert found == model.cells
        notes = t.annotations["w"].get("note", [None] * t.shape[0])
        assert {n: note for n, note in zip(model.labels[0], notes, strict=True) if pd.notna(note)} == model.notes

    def appended(self, new):
        """Return the model after an append."""
        model = copy.deepcopy(self.model)
        for axis, (kind, old) in enumerate(zip(self.kinds, self.model.labels, strict=True)):
            added = {number for each in self.group(axis) for number in new.labels[each]}
            if kind.bins == "1D":
                added = set(range(min(added), max(added) + 1))
            is_ordered = not kind.is_text and old == sorted(old)
            if kind.bins == "1D" and is_ordered and old:
                added |= {*range(min(added), old[0]), *range(old[-1] + 1, max(added))}
            model.labels[axis] = (sorted if is_ordered else list)(old + sorted(added - set(old)))
        for cell, value in new.cells.items():
            model.cells[cell] = SETTLE[self.duplicates](model.cells[cell], value) if cell in model.cells else value
        return model

    def commit(self, call, model, commit_id, kind, content):
        known, version = self.model.ids.get(commit_id, {}), self.t.version
        if known.get(kind) == content:
            assert call().version == version
        elif known and (kind != "replace" or kind in known):
            with pytest.raises(ValueError, match="for other data"):
                call()
        else:
            self.t, self.model = call(), model
            assert self.t.version == version + 1
            model.ids |= {commit_id: {**known, kind: content}} if commit_id else {}
            self.only_appends &= kind == "append"

    @rule(rows=ROWS, commit_id=IDS, is_turned=st.booleans(), is_shared=st.booleans())
    def append(self, rows, commit_id, is_turned, is_shared):
        batch, new = self.batch(rows, is_shared)
        batch = (
            batch.T.flip() if is_turned and not any(kind.is_text for kind in self.kinds) and self.is_sorted() else batch
        )
        self.last = batch, new, commit_id
        self.commit(lambda: self.t.append(batch, commit_id=commit_id), self.appended(new), commit_id, "append", new)

    @rule(axis=AXIS, count=st.integers(1, 2))
    def append_to_the_first_labels(self, axis, count):
        """Append a batch that has the store's last labels in reverse on one axis, and its first on the others."""
        if not all(self.model.labels):
            return
        ends = [
            (numbers[-2:] if at == axis % len(self.dims) else numbers[:count])
            for at, numbers in enumerate(self.model.labels)
        ]
        batch, new = self.batch([(cell, value) for value, cell in enumerate(itertools.product(*ends), 1)])
        batch = batch.flip(axis % len(self.dims))
        self.commit(lambda: self.t.append(batch), self.appended(new), None, "append", new)

    def is_sorted(self):
        return all(numbers == sorted(numbers) for numbers in self.model.labels)

    @rule()
    def retry(self):
        if getattr(self, "last", [None])[-1]:
            batch, new, commit_id = self.last
            self.commit(lambda: self.t.append(batch, commit_id=commit_id), self.appended(new), commit_id, "append", new)

    @rule(rows=ROWS, axis=AXIS, commit_id=IDS)
    def replace(self, rows, axis, commit_id):
        axis, before = axis % len(self.dims), self.model
        number = rows[0][0][axis] % len(self.kinds[axis].labels)
        batch, new = self.batch(rows)
        if any(cell[axis] != number for cell in new.cells):
            with pytest.raises(ValueError, match="outside of what replace= selects"):
                self.t.append(batch, replace=self.named(axis, [number]))
            batch, new = self.batch([((*cell[:axis], number, *cell[axis + 1 :]), value) for cell, value in rows])
        self.model = copy.deepcopy(before)
        self.model.cells = {cell: value for cell, value in before.cells.items() if cell[axis] != number}
        model, self.model, selection = self.appended(new), before, self.named(axis, [number])
        call = lambda: self.t.append(batch, replace=selection, commit_id=commit_id)  # noqa: E731
        self.commit(call, model, commit_id, "replace", (new, axis, number))

    @rule(axis=AXIS, numbers=NUMBERS, keep_labels=st.booleans(), commit_id=IDS)
    def delete(self, axis, numbers, keep_labels, commit_id):
        (axis, numbers), model = self.present(axis, numbers), copy.deepcopy(self.model)
        if not numbers or self.kinds[axis].labels.dtype == bool:  # A list of booleans is also a mask.
            return
        if keep_labels:
            model.cells = {cell: value for cell, value in model.cells.items() if cell[axis] not in numbers}
        for each in [] if keep_labels else self.group(axis):
            model.only(each, [number for number in model.labels[each] if number not in numbers])
        call = lambda: self.t.delete(self.named(axis, numbers), keep_labels=keep_labels, commit_id=commit_id)  # noqa: E731
        self.commit(call, model, commit_id, "delete", (axis, set(numbers), keep_labels))

    def save(self, t):
        self.check(t, self.model)
        self.t, self.only_appends = t.save(self.path, overwrite=True), False

    @rule(note=st.sampled_from("pq"), is_category=st.booleans())
    def annotate(self, note, is_category):
        self.model.notes = {number: f"{note}{number}" for number in self.model.labels[0]}
        notes = pd.array(list(self.model.notes.values()), "category" if is_category else "string")
        self.save(self.t.with_labels(annotations={"w": {"note": notes}}).with_labels(annotations={"w": {"other": 1}}))

    @rule(axis=AXIS, numbers=NUMBERS, drops=st.booleans(), saves=st.booleans())
    def select(self, axis, numbers, drops, saves):
        (axis, numbers), model, t = self.present(axis, numbers), copy.deepcopy(self.model), self.t
        for each in self.group(axis):
            t = (t.drop if drops else t.sel)(self.named(each, numbers))
            model.only(each, [n for n in model.labels[each] if n not in numbers] if drops else numbers)
        self.check(t, model)
        if saves:
            self.model = model
            self.save(t)

    @rule(axis=AXIS, ends=st.tuples(st.integers(0, 4), st.integers(0, 4)))
    def slice_text(self, axis, ends):
        axis, model = axis % len(self.dims), copy.deepcopy(self.model)
        if (kind := self.kinds[axis]).is_text:
            model.only(axis, sorted(n for n in model.labels[axis] if ends[0] <= n <= ends[1]))
            self.check(self.t.sel({self.dims[axis]: slice(*kind.labels[list(ends)])}), model)

    def joined(self, new, axis, join):
        ours, theirs = self.model.labels[axis], new.labels[axis]
        if ours == theirs or join != "outer":
            return [number for number in ours if join == "left" or number in theirs]
        both = sorted({*ours, *theirs})
        return list(range(both[0], both[-1] + 1)) if self.kinds[axis].bins == "1D" else both

    @rule(rows=ROWS, join=st.sampled_from(["outer", "outer", "inner", "left"]))
    def align(self, rows, join):
        batch, new = self.batch(rows)
        labels, models = (
            [self.joined(new, axis, join) for axis in range(len(self.dims))],
            (copy.deepcopy(self.model), new),
        )
        for t, model in zip(te.align(self.t, batch, join=join), models, strict=True):
            for axis, numbers in enumerate(labels):
                model.only(axis, numbers)
            self.check(t, model)

    @rule(rows=ROWS, axis=AXIS)
    def concatenate(self, rows, axis):
        (batch, new), axis = self.batch(rows), axis % len(self.dims)
        t, count = te.concatenate([self.t, batch], self.dims[axis]), len(self.model.labels[axis])
        if self.kinds[axis].bins == "1D" and count and self.model.labels[axis] == sorted(self.model.labels[axis]):
            new.labels[axis][:0] = range(self.model.labels[axis][-1] + 1, new.labels[axis][0])
        for span, model in ((slice(count), copy.deepcopy(self.model)), (slice(count, None), copy.deepcopy(new))):
            for other in set(range(len(self.dims))) - {axis}:
                model.only(other, self.joined(new, other, "outer"))
            model.notes = self.model.notes if axis else model.notes
            self.check(t[(*[slice(None)] * axis, span)], model)

    @rule(order=ORDERS)
    def add_or_remove_an_order(self, order):
        order = tuple(self.dims[axis] for axis in order if axis < len(self.dims))
        if order in self.orders or len(self.orders) == 2:
            self.t = self.t.remove_order(self.orders.pop(0))
        else:
            self.t = self.t.add_order(order)
            self.orders += [order] * (list(order) != self.dims)
        # A writer that is behind only in the orders may go on, which test_orders.py checks.
        self.other, self.only_appends = self.t, True

    @rule(vacuums=st.booleans(), opens_another=st.booleans())
    def reopen(self, vacuums, opens_another):
        if vacuums:
            te.vacuum(self.path, older_than=timedelta(0))
            te.verify(self.path, engine=self.engine)
        self.t = te.open(self.path, engine=self.engine)
        if opens_another:
            self.other, self.only_appends = te.open(self.path, engine=self.engine), True

    @rule(rows=ROWS)
    def append_through_the_other_handle(self, rows):
        batch, new = self.batch(rows)
        if self.other.version == self.t.version or (self.only_appends and self.duplicates in ("sum", "min", "max")):
            self.commit(lambda: self.other.append(batch), self.appended(new), None, "append", new)
        else:
            with pytest.raises(te.ConflictError):
                self.other.append(batch)

    @rule()
    def an_older_handle_undoes_nothing(self):
        if self.other.version < self.t.version:
            for t in (self.other, self.other * 2, self.other[:0], self.other.with_labels(dims={"w": "v"})):
                with pytest.raises(te.ConflictError):
                    t.save(self.path, overwrite=True)
            with pytest.raises(te.ConflictError):
                self.other.delete(w=slice(None))

    @invariant()
    def agrees(self):
        self.check(self.t, self.model)
        assert self.t.orders == tuple(self.orders)
        if self.orders:
            entries_in_each_order(self.t)


@pytest.mark.timeout(0)
def test_against_a_dict(tiny, tmp_path, no_fsync, monkeypatch):
    monkeypatch.setattr(writing, "_PART_ENTRIES", (3, 3))
    monkeypatch.setattr(commits, "_RECENT_IDS", 2)
    monkeypatch.setattr(Machine, "engine", tiny)
    monkeypatch.setattr(Machine, "folder", tmp_path)
    run_state_machine_as_test(Machine, settings=settings(stateful_step_count=15))
