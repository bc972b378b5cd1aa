"""What every kind of storage must do alike."""

import time
from concurrent.futures import ThreadPoolExecutor

import obstore.store
import pytest
from zarr.storage import LocalStore, MemoryStore, ObjectStore, WrapperStore

from tensor_engine.storage import open_storage


@pytest.fixture(params=["folder", "memory", "wrapped", "obstore memory", "obstore folder", "s3"])
def storage(request, tmp_path):
    if request.param == "s3":
        root = request.getfixturevalue("s3").storage()
    else:
        root = open_storage(
            {
                "folder": tmp_path,
                "memory": MemoryStore(),
                "wrapped": WrapperStore(LocalStore(tmp_path)),
                "obstore memory": ObjectStore(obstore.store.MemoryStore()),
                "obstore folder": ObjectStore(obstore.store.LocalStore(tmp_path)),
            }[request.param]
        )
    root.put("root2/neighbour", b"")
    storage = root.below("root")
    storage.prepare()
    return storage


def test_ranges(storage):
    storage.put_all({"a/digits": b"0123456789", "empty": b""})
    spans = {(): b"0123456789", (7,): b"789", (-2,): b"89", (2, 3): b"234", (8, 5): b"89", (10, 4): b"", (3, 0): b""}
    assert {span: storage.read("a/digits", *span) for span in spans} == spans
    assert storage.start_read("a/digits", 1, 2)() == b"12"
    assert storage.read("empty") == storage.read("empty", 0, 8) == b""
    for span in ((), (0, 4)):
        with pytest.raises(FileNotFoundError, match="root/absent"):
            storage.read("absent", *span)


def test_listing_and_deleting(storage):
    assert storage.children() == storage.children("a") == list(storage.walk("a")) == []
    storage.put_all(dict.fromkeys(["a/b/c", "a/d", "ab"], b"x"))
    assert (sorted(storage.children()), sorted(storage.children("a"))) == (["a", "ab"], ["b", "d"])
    assert (sorted(storage.walk("a")), len(list(storage.walk("")))) == (["a/b/c", "a/d"], 3)
    assert (storage.modified("ab") or time.time()) == pytest.approx(time.time(), abs=60)
    storage.delete("absent")
    storage.delete_all(["absent", "a/d", "ab"])
    assert list(storage.walk("")) == ["a/b/c"]


def test_one_of_racing_creators_wins(storage):
    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(lambda number: storage.create("v/1", bytes([number])), range(6)))
    assert sum(won) == 1
    assert storage.read("v/1") == bytes([won.index(True)])
    assert storage.children("v") == ["1"]
