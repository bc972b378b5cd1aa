"""Opening HDF5 files, and finding the other files that one refers to."""

import gc
import math
import os
import posixpath
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from tensor_engine.errors import FormatError, import_extra
from tensor_engine.storage import File

_MAX_LINKS = 16  # The HDF5 library has the same limit.


class _CollectorPause:
    """A context manager that keeps the garbage collector off while any thread is inside it.

    h5py holds its one lock while it waits for the threads that fetch a remote file. If one of those collects an h5py
    object, it waits for that lock, and neither ever goes on. With h5py 3.16, one such collection hangs the process.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._was_on = threading.RLock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._was_on = gc.isenabled()
                gc.disable()
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside and self._was_on:
                gc.enable()


_PAUSE = _CollectorPause()


def waiting_for(file: File) -> AbstractContextManager[None]:
    """Return the context in which to call h5py to read `file`. For a remote file, it pauses the garbage collector."""
    return nullcontext() if file.path else _PAUSE


def open_local(path: str) -> Any:
    """Open a local HDF5 file for reading. It gets no chunk cache, as chunks are read whole and only once."""
    h5py = import_extra("h5py", "h5py")
    try:
        return h5py.File(path, "r", rdcc_nbytes=0)
    except BlockingIOError:  # Another process has the file open for writing.
        return h5py.File(path, "r", rdcc_nbytes=0, locking=False)


def uncached(group: Any, name: str) -> Any:
    """Open a dataset of a caller's open file without a chunk cache, unless it is already open with one."""
    h5py = import_extra("h5py", "h5py")
    settings = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    settings.set_chunk_cache(0, 0, 1)
    return h5py.Dataset(h5py.h5d.open(group.id, name.encode(), settings))


@contextmanager
def opened(file: File) -> Iterator[Any]:
    """Open a local or remote HDF5 file for reading, and yield it as an `h5py.File`."""
    with ExitStack() as stack:
        if file.path:
            yield stack.enter_context(open_local(file.path))
            return
        with _PAUSE:
            raw = stack.enter_context(file.open())
            root = stack.enter_context(import_extra("h5py", "h5py").File(raw, "r", rdcc_nbytes=0))
        yield root


def _beside(file: File, name: str) -> File:
    """Return the file that an external link to `name` in the remote `file` refers to.

    A relative name starts from the folder of `file`. Of an absolute path only the last part is used, as HDF5 does for a
    local file when that path does not exist.
    """
    scheme, _, rest = file.location.partition("://")
    path, mark, query = rest.partition("?") if scheme.lower() in ("http", "https") else (rest, "", "")
    host, slash, path = path.partition("/")
    path = posixpath.join("/", posixpath.dirname(path), posixpath.basename(name) if name.startswith("/") else name)
    return File(f"{scheme}://{host}{slash}{posixpath.normpath(path).lstrip('/')}{mark}{query}", file.options)


def _broken_link(file: File, name: str, target: str) -> FormatError:
    return FormatError(f"{file}/{name} is a link to {target}, which is missing. Restore it, or remove the link.")


def _follow(root: Any, file: File, name: str) -> tuple[File, str, str] | None:
    """Follow the first soft or external link on the path `name`, or return None if the path does not exist.

    The result is the file and the path that `name` then leads to, and the link's target for messages, which may be
    empty. A path without links leads to itself.
    """
    h5py, segments = import_extra("h5py", "h5py"), [segment for segment in name.split("/") if segment not in ("", ".")]
    group = root
    for depth, segment in enumerate(segments):
        link = group.get(segment, getlink=True) if isinstance(group, h5py.Group) else None
        if link is None:
            return None
        if isinstance(link, h5py.HardLink):
            group = group[segment]
            continue
        here, rest = "/".join(segments[: depth + 1]), segments[depth + 1 :]
        if isinstance(link, h5py.SoftLink):
            path = posixpath.join("/", *segments[:depth], link.path)
            return file, posixpath.join(path, *rest), "" if rest else path
        target = f"{link.path} in {link.filename}"
        if file.path:  # HDF5 looks for the file in several places, so it is left to follow this link.
            if (node := group.get(segment)) is None:
                raise _broken_link(file, here, target)
            return File(os.path.abspath(node.file.filename)), posixpath.join(node.name, *rest), ""
        if not (other := _beside(file, link.filename)).is_file():
            raise _broken_link(file, here, str(other))
        return other, posixpath.join(link.path, *rest), "" if rest else target
    return file, name, ""


def resolve(file: File, name: str, kept: Any = None) -> tuple[File, str] | None:
    """Follow all links, and return the file and the path of the object at `name`, or None if there is no such object.

    h5py cannot be left to follow links, because when it reads through a Python file object it takes every other file
    for the same one. If `file` is already open, pass its `h5py.File` as `kept`.
    """
    place, target = (file, name or "/"), ""
    for _ in range(_MAX_LINKS + 1):
        is_kept = kept is not None and place[0] == file
        with waiting_for(place[0]), nullcontext(kept) if is_kept else opened(place[0]) as root:
            step = _follow(root, *place)
        if step is None and target:
            raise _broken_link(file, name, target)
        if step is None or (step[:2] == place and not step[2]):
            return step and place
        place, target = step[:2], target or step[2]
    raise FormatError(f"The links at {file}/{name} lead in a circle. Remove one of them.")


def _virtual_file(dataset: Any, name: str) -> str | None:
    """Return the path at which HDF5 finds the source file `name` of a virtual dataset, or None if it is missing.

    This tries the same places as HDF5, in the same order.
    """
    own, short = os.path.abspath(dataset.file.filename), os.path.basename(name) if os.path.isabs(name) else name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(":")
    prefixes.append(os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()))
    folders = [*filter(None, prefixes), os.path.dirname(own), os.getcwd(), os.path.dirname(os.path.realpath(own))]
    paths = [name] * os.path.isabs(name) + [os.path.join(folder, short) for folder in folders]
    return next((os.path.abspath(path) for path in paths if os.path.isfile(path)), None)


def _mappings(dataset: Any) -> set[tuple[str, str]]:
    """Return the file name and the dataset name of each source of a virtual dataset.

    Names with %b are left out, because they are patterns that match any number of sources.
    """
    plist = dataset.id.get_create_plist()
    names = {(plist.get_virtual_filename(i), plist.get_virtual_dsetname(i)) for i in range(plist.get_virtual_count())}
    single = (pair for pair in names if not any("%b" in name.replace("%%", "") for name in pair))
    return {(file.replace("%%", "%"), name.replace("%%", "%")) for file, name in single}


def _raw_files(dataset: Any, label: str) -> Iterator[str]:
    """Yield the external files that hold a dataset's raw values, and raise if one is missing or too short."""
    prefix, left = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()), dataset.nbytes
    for name, offset, size in dataset.external or ():
        path, used = os.path.abspath(os.path.join(prefix, name)), min(size, left)
        if used and not (os.path.isfile(path) and os.path.getsize(path) >= offset + used):
            raise FormatError(
                f"{label} keeps its values in {path}, which is missing or cut short. Put the whole file there, or "
                "name its folder in the environment variable HDF5_EXTFILE_PREFIX."
            )
        left -= used
        yield from [path] * bool(used)


def linked_files(dataset: Any, label: str, is_local: bool, depth: int = 0) -> tuple[set[str], int]:
    """Return the paths of the files from which a virtual or externally stored HDF5 dataset takes its values.

    They come with the bytes of the largest chunk of any dataset that a virtual one draws on, or 0. This raises
    FormatError if a file is missing or cut short, because HDF5 would silently give fill values or zeros for it. It also
    raises if other files are needed and the dataset's own was not opened by a local path (`is_local`).
    """
    h5py = import_extra("h5py", "h5py")
    mappings = _mappings(dataset) if dataset.is_virtual else set()
    is_within = mappings and all(name == "." for name, _ in mappings)
    if not is_local and (dataset.external or (dataset.is_virtual and not is_within)):
        raise FormatError(
            f"{label} keeps its values in other files, which HDF5 finds only beside a file that it opens by a local "
            "path. Copy them all to a local folder, or give the path of a dataset in one of them."
        )
    if depth > _MAX_LINKS:
        raise FormatError(f"The sources of {label} lead in a circle. Write it again.")
    paths, largest = set(_raw_files(dataset, label)), 0
    for name, inner in sorted(mappings):
        with ExitStack() as stack:
            root = dataset.file if name == "." else None
            if name != "." and (path := _virtual_file(dataset, name)):
                # It is opened as the library will open it, since that takes any failure for a missing file.
                settings = dataset.file.id.get_intent(), dataset.file.id.get_access_plist()
                root = stack.enter_context(h5py.File(h5py.h5f.open(os.fsencode(path), *settings)))
            source = None if root is None else root.get(inner)
            if not isinstance(source, h5py.Dataset) or (not is_local and source.file != dataset.file):
                raise FormatError(
                    f"{label} is a virtual dataset, whose source {inner} in {name} is missing. Put that file beside it."
                )
            others, chunk = linked_files(source, label, is_local, depth + 1)
            paths |= others | ({os.path.abspath(source.file.filename)} if is_local else set())
            largest = max(largest, chunk, source.dtype.itemsize * math.prod(source.chunks or [0]))
    return paths, largest
