"""A caller's input files, on this machine or at a URL."""

import glob
import io
import os
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from tensor_engine.storage import s3
from tensor_engine.storage.base import NoListingError, Storage
from tensor_engine.storage.locations import StorageOptions, fsspec_options, local_path, open_storage, public_url
from tensor_engine.storage.reader import RangeReader


@dataclass(frozen=True)
class File:
    """A file or folder at a local path or a URL. It can be sent to a worker, and prints without credentials."""

    location: str
    options: StorageOptions = field(default=None, repr=False)
    #: For a file that `expand` found, these are the names of the folders that lead to it, starting below the folder
    #: that was given, or at the first wildcard of a pattern.
    folders: tuple[str, ...] = field(default=(), compare=False)

    @property
    def path(self) -> str | None:
        """Return the absolute path of a local file, or None for a remote one."""
        return local_path(self.location)

    @property
    def name(self) -> str:
        return posixpath.basename(str(self).rstrip("/"))

    def __str__(self) -> str:
        return self.path or public_url(self.location)

    __repr__ = __str__

    def in_bucket(self) -> tuple[Any, str] | None:
        """Return the ObjectStorage of the file's S3 bucket and its key there, or None if the file is not on S3."""
        if not s3.is_s3(self.location):
            return None
        bucket, key = s3.split(self.location)
        return open_storage(f"s3://{bucket}", self.options), key

    def remote(self) -> tuple[Any, str]:
        """Return the fsspec file system and the path in it, for a URL that is not on S3."""
        from fsspec.core import url_to_fs

        return url_to_fs(self.location, **fsspec_options(self.options))

    def open(self) -> BinaryIO:
        if self.path:
            return open(self.path, "rb")
        if found := self.in_bucket():
            storage, key = found
            return io.BufferedReader(RangeReader(storage, key, storage.size(key)), 2**16)
        system, path = self.remote()
        return system.open(path, "rb", block_size=2**20)

    def size(self) -> int:
        if self.path:
            return os.path.getsize(self.path)
        system, path = self.in_bucket() or self.remote()
        return int(system.size(path))

    def stamp(self, *, trusts_time: bool = False) -> tuple[Any, ...] | None:
        """Return metadata that changes whenever the file's content does, or None if the storage has none.

        At a URL that is the ETag. A modification time can be copied along with a file, so it is enough by itself only
        with `trusts_time`.
        """
        with suppress(FileNotFoundError):
            if self.path:
                storage, name = self.in_storage()
                return storage.stamp(name) if os.path.isfile(self.path) else None
            if found := self.in_bucket():
                return found[0].stamp(found[1])
            system, path = self.remote()
            info = {str(name).lower(): value for name, value in system.info(path).items()}
            marks = [str(info[name]) for name in ("etag", "mtime", "last-modified") if info.get(name)]
            # The full location is included, because the query of a web address may select the content.
            return (info.get("size"), *marks, self.location) if info.get("etag") or (marks and trusts_time) else None
        return None

    def delete(self) -> None:
        """Remove the file if it is there."""
        with suppress(FileNotFoundError):
            if self.path:
                os.unlink(self.path)
            else:
                system, path = self.in_bucket() or self.remote()
                system.delete(path)

    def in_storage(self) -> tuple[Storage, str]:
        """Return the storage of the folder that holds the file, and the file's name in it."""
        folder, name = posixpath.split(self.path or self.location)
        return open_storage(folder, self.options, to_read=True), name

    def is_file(self) -> bool:
        """Return whether a file exists here. In a bucket that may not be listed, a forbidden file counts as missing."""
        if self.path:
            return os.path.exists(self.path) and not os.path.isdir(self.path)
        if found := self.in_bucket():
            try:
                return bool(found[1]) and self.size() >= 0
            except (FileNotFoundError, NoListingError):
                return False
        system, path = self.remote()
        return bool(system.isfile(path))

    def child(self, name: str) -> "File":
        is_web = self.location.lower().startswith(("http://", "https://"))
        folder, mark, query = self.location.partition("?") if is_web else (self.location, "", "")
        return File(f"{folder.rstrip('/')}/{name}{mark}{query}", self.options)

    def expand(self) -> list["File"]:
        """Return the files that this location names: itself, all the files below a folder, or the matches of a pattern.

        They are sorted by name, with 2 before 10. Within a folder, files and subfolders whose names start with a dot or
        an underscore are left out.
        """
        if self.is_file():
            return [self]
        if root := self.path:
            pattern = os.path.join(glob.escape(root), "**") if os.path.isdir(root) else root
            names = [name for name in glob.glob(pattern, recursive=True) if os.path.isfile(name)]
            locations = names
        elif found := self.in_bucket():
            storage, root = found
            names = _keys(storage, root)
            locations = [storage.describe(name) for name in names]
        else:
            system, root = self.remote()
            names = (
                [name for name in system.glob(root) if system.isfile(name)]
                if glob.has_magic(root)
                else system.find(root)
            )
            locations = [system.unstrip_protocol(name) for name in names]
        inside = f"{root}/" if root else ""
        top = inside if all(name.startswith(inside) for name in names) else re.split(r"[*?[]", root)[0]
        return [
            File(location, self.options, tuple(name.split("/")[top.count("/") : -1]))
            for name, location in sorted(
                zip(names, locations, strict=True), key=lambda pair: _natural_sort_key(pair[0])
            )
            if not (name.startswith(inside) and any(segment[:1] in "._" for segment in name[len(inside) :].split("/")))
        ]


def _natural_sort_key(name: str) -> tuple[str, str]:
    """Return a sort key that puts 2 before 10. dask and Arrow number the files of a table without leading zeros."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name), name


def _keys(bucket: Any, root: str) -> list[str]:
    """Return the keys in a bucket that lie below the folder `root`, or else those that match `root` as a pattern."""
    from fsspec.utils import glob_translate

    def below(folder: str) -> list[str]:
        sizes = dict(bucket.sizes(folder))
        folders = set(map(posixpath.dirname, sizes))  # Some tools mark a folder with an empty object.
        return [key for key, size in sizes.items() if size or key not in folders]

    if (keys := below(root)) or not glob.has_magic(root):
        return keys
    matches = re.compile(glob_translate(root)).match
    return list(filter(matches, below(posixpath.dirname(re.split(r"[*?[]", root)[0]))))


def as_file(location: Any, options: StorageOptions = None) -> File:
    return File(local_path(location) or location, options)
