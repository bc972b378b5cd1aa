"""File systems whose hard links are missing or unreliable."""

import errno
import os

import pytest

import tensor_engine as te
from tests.support import entries_of


def test_without_links_only_a_single_writer_commits(tmp_path, monkeypatch):
    def link(source, target):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM), source)

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(OSError, match="single_writer"):
        te.from_coords([1], [2], 3, store=tmp_path)
    first = te.from_coords([1], [2], 3, store=tmp_path, storage_options={"single_writer": True})
    first.append([1], [5])
    with pytest.raises(te.ConflictError):
        first.append([1], [5], existing="replace")
    assert entries_of(te.open(tmp_path)) == {(1,): 7}
    assert first.append([1], [10]).version == 3  # A sum is the same in any order.
    with pytest.raises(OSError, match="single_writer"):
        te.open(tmp_path).append([1], [100])
    assert entries_of(te.open(tmp_path)) == {(1,): 17}


def test_a_link_that_is_refused_because_of_itself_counts(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    te.from_coords([1], [2], 3, store=tmp_path).append([1], [5])
    assert entries_of(te.open(tmp_path)) == {(1,): 7}
    te.verify(tmp_path)
