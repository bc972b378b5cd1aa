"""A stored tensor as a dict, and a storage that fails on request."""

import errno
import operator
import threading

import tensor_engine as te
from tensor_engine.plan import Read
from tensor_engine.storage import LocalStorage, Upload
from tests.support import entries_of

SETTLE = {"sum": operator.add, "min": min, "max": max, "replace": lambda old, new: new, "keep": lambda old, new: old}


def settled(cells, batch, existing="sum"):
    return cells | {point: SETTLE[existing](cells[point], v) if point in cells else v for point, v in batch.items()}


def columns(cells):
    """The coordinates and values of a dict."""
    return [list(point) for point in cells], list(cells.values())


def entries_in_each_order(t):
    """Return a stored tensor's entries as a dict, after checking that each of its further orders has the same."""
    cells, transposes = entries_of(t), t._node.data.transposes
    assert len(transposes) == len(t.orders)
    for axes, data in transposes.items():
        expected = {tuple(point[axis] for axis in axes): value for point, value in cells.items()}
        with t._like(Read(data)).blocks() as blocks:
            found = [pair for coords, values in blocks for pair in zip(map(tuple, coords), values, strict=True)]
        assert found == sorted(expected.items())
    return cells


class _WatchedUpload(Upload):
    def __init__(self, storage, name, inner):
        self._storage, self._name, self._inner = storage, name, inner

    def write(self, data):
        self._storage.around("write", self._name, lambda: self._inner.write(data))

    def finish(self):
        self._storage.around("finish", self._name, self._inner.finish)

    def abandon(self):
        self._inner.abandon()


class Watched(LocalStorage):
    """Passes each operation through `around`."""

    def around(self, operation, name, call):
        return call()

    def upload(self, name):
        return _WatchedUpload(self, name, self.around("upload", name, lambda: LocalStorage.upload(self, name)))


def _watch(operation):
    def method(self, *arguments):
        name = arguments[0] if arguments else ""
        return self.around(operation, name, lambda: getattr(LocalStorage, operation)(self, *arguments))

    setattr(Watched, operation, method)


for _operation in ("read", "create", "children", "walk", "modified", "delete", "prepare", "sync", "prune"):
    _watch(_operation)


class Failing(Watched):
    """Fails its operation number `at`: "once", "for good", or "after" it has taken effect."""

    def __init__(self, root, at, how):
        super().__init__(root)
        self._at, self._how, self._count, self._lock = at, how, 0, threading.Lock()
        self.armed, self.failed = True, False

    def around(self, operation, name, call):
        with self._lock:
            number = self._count
            self._count += self.armed
        if self.armed and (number == self._at or (number > self._at and self._how == "for good")):
            self.failed = True
            if self._how == "after" and isinstance(result := call(), Upload):
                result.abandon()
            raise OSError(errno.EIO, f"injected fault in {operation}")
        return call()


class Interrupted(Watched):
    """Calls `action` once, just before the first operation of a kind on a name that holds `part`."""

    def __init__(self, root, operation, part, action):
        super().__init__(root)
        self._operation, self._part, self.action = operation, part, action

    def around(self, operation, name, call):
        if self.action and operation == self._operation and self._part in str(name):
            action, self.action = self.action, None
            action()
        return call()


def assert_race_was_settled(newest, existing, errors, layers):
    """Two writers have raced to append 1 and 2 to a cell that held 0. `layers` names the store's layer folders."""
    if existing == "sum":
        assert errors == [None, None]
        assert (newest.version, newest.todense()[0]) == (3, 3)
    else:
        assert {type(error) for error in errors} == {type(None), te.ConflictError}
        assert (newest.version, newest.todense()[0]) == (2, 1 + errors.index(None))
    # The attempt that lost has removed its layer.
    assert sorted(int(name.split("-")[0]) for name in layers) == list(range(1, newest.version + 1))
