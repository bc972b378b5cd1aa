"""What differs from one operating system, or container, to the next."""

import errno
import fcntl
import os

import pytest

import tensor_engine as te
from tensor_engine.runtime.machine import memory_limit
from tensor_engine.storage.temporary import is_in_memory


@pytest.mark.parametrize(("high", "expected"), [("300", 300), ("900", 500), ("max", 500)])
def test_the_lower_of_a_cgroups_limits_counts(tmp_path, high, expected):
    name = b"caf\xe9 a:b\x0c"
    (group := tmp_path / os.fsdecode(name) / "job").mkdir(parents=True)
    (tmp_path / "self").write_bytes(b"0::/" + name + b"/job\n")
    (group / "memory.max").write_text("500\n")
    (group.parent / "memory.high").write_text(f"{high}\n")
    assert memory_limit(str(tmp_path / "self"), str(tmp_path)) == expected


def test_mount_points_with_any_name(tmp_path):
    points = {b"/caf\xe9": b"/caf\xe9", rb"/a\040b\134040": rb"/a b\040", b"/c\r\xc2\xa0d": b"/c\r\xc2\xa0d"}
    lines = [b"disk / ext4 rw 0 0", *(b"none " + point + b" tmpfs rw 0 0" for point in points)]
    (tmp_path / "mounts").write_bytes(b"\n".join(lines) + b"\n")
    assert all(is_in_memory(os.fsdecode(point + b"/x"), str(tmp_path / "mounts")) for point in points.values())
    assert not is_in_memory("/a", str(tmp_path / "mounts"))


@pytest.mark.parametrize("failure", [None, errno.ENOTSUP, errno.EIO])
def test_a_commit_on_macos_reaches_the_drive(tmp_path, monkeypatch, failure):
    fully, plainly, real = set(), set(), fcntl.fcntl

    def control(descriptor, command, *arguments):
        if command != 51:
            return real(descriptor, command, *arguments)
        if failure:
            raise OSError(failure, os.strerror(failure))
        fully.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: plainly.add(os.fstat(descriptor).st_ino))
    if failure == errno.EIO:
        with pytest.raises(OSError, match="Input/output"):
            te.from_coords([0], [1], 2, store=tmp_path / "t")
        return
    te.from_coords([0], [1], 2, store=tmp_path / "t")
    assert {path.stat().st_ino for path in (tmp_path / "t").rglob("*")} <= (plainly if failure else fully)
