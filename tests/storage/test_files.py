"""A caller's local files and folders."""

import os
from pathlib import Path

import pytest

from tensor_engine.storage import as_file, local_path, whole_file, whole_file_or_folder, whole_folder


def test_paths_and_urls(tmp_path):
    assert local_path((tmp_path / "a b").as_uri()) == local_path(tmp_path / "a b") == f"{tmp_path}/a b"
    assert str(as_file("memory://user:secret@host/a?token=secret")) == "memory://host/a"
    with pytest.raises(ValueError, match="empty"):
        local_path("")


@pytest.mark.parametrize("kind", ["folder", "s3", "fsspec"])
def test_folders_and_patterns_expand_alike(request, tmp_path, kind):
    s3 = request.getfixturevalue("s3") if kind == "s3" else None
    root = as_file({"folder": tmp_path, "fsspec": f"memory://{tmp_path.name}"}.get(kind) or s3.url, s3 and s3.options)
    for name in ("d/b.tns", "d/a.tns", "d/x/c.tns", "d/_SUCCESS", "d/.hidden/e.tns", "d2/f.tns"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with whole_file(root.child(name), False) as stream:
            stream.write(name.encode())
    expected = {"d": "abc", "d/": "abc", "d/*.tns": "ab", "d/a.tns": "a", "*/[af].tns": "af", "absent": ""}
    assert {pattern: "".join(f.name[0] for f in root.child(pattern).expand()) for pattern in expected} == expected
    (file,) = root.child("d2").expand()
    with file.open() as stream:
        assert (stream.read(), file.size()) == (b"d2/f.tns", 8)
    file.delete()
    file.delete()
    assert not file.is_file()


def test_a_failed_output_leaves_the_old_one(tmp_path):
    (path := tmp_path / "out").write_text("old")
    with pytest.raises(FileExistsError), whole_file(as_file(path), False):
        pass
    with pytest.raises(KeyError), whole_file(as_file(path), True) as stream:
        stream.write(b"new")
        raise KeyError
    assert (os.listdir(tmp_path), path.read_text()) == (["out"], "old")


def test_a_writer_may_close_its_stream(tmp_path):
    with whole_file(as_file(tmp_path / "out"), False) as stream, stream:
        stream.write(b"new")
    assert (tmp_path / "out").read_text() == "new"


def test_a_folder_is_replaced_only_if_it_is_of_the_right_kind(tmp_path):
    (tmp_path / "out/old").mkdir(parents=True)
    with (
        pytest.raises(FileExistsError, match="another kind"),
        whole_folder(as_file(tmp_path / "out"), True, os.path.isfile),
    ):
        pass
    with whole_folder(as_file(tmp_path / "out"), True, os.path.isdir) as folder:
        Path(folder, "new").touch()
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "out")) == (["out"], ["new"])


def test_what_is_private_stays_so_when_it_is_replaced(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "folder").mkdir(0o700)
    with whole_file(as_file(tmp_path / "file"), True), whole_folder(as_file(tmp_path / "folder"), True, os.path.isdir):
        assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600, 0o700}
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("file", "folder")] == [0o600, 0o700]


@pytest.mark.parametrize(("old", "new"), [(1, 2), (2, 1)])
def test_a_private_output_stays_so_when_a_file_and_a_folder_replace_each_other(tmp_path, old, new):
    def write(count):
        with whole_file_or_folder(as_file(tmp_path / "out"), ".parquet", True) as paths:
            for _ in range(count):
                Path(next(paths)).touch()

    write(old)
    (tmp_path / "out").chmod(0o700)
    write(new)
    assert (tmp_path / "out").is_dir() == (new > 1) and not (tmp_path / "out").stat().st_mode & 0o077


def test_an_output_at_a_url_appears_whole_or_not_at_all(tmp_path):
    file = as_file(f"memory://{tmp_path.name}/out")
    with whole_file(file, False) as stream:
        stream.write(b"old")
        stream.flush()
        assert not file.is_file()
    with pytest.raises(FileExistsError), whole_file(file, False):
        pass
    with pytest.raises(KeyError), whole_file(file, True) as stream:
        stream.write(b"new")
        raise KeyError
    assert file.open().read() == b"old"
    file.delete()


def test_an_output_may_have_a_long_name(tmp_path):
    with whole_file(as_file(tmp_path / ("\u8868" * 80)), False):
        pass
    assert os.listdir(tmp_path) == ["\u8868" * 80]


def test_a_query_stays_at_the_end_of_a_web_address():
    assert as_file("http://127.0.0.1/t.tns?download=1").child("a").location == "http://127.0.0.1/t.tns/a?download=1"
    assert as_file("/data/what?").child("a").location == "/data/what?/a"
