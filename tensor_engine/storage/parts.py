"""A caller's output that is one file, or a folder of numbered parts if it turns out to need several."""

import itertools
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tensor_engine.errors import ExistsError
from tensor_engine.storage.base import NoListingError
from tensor_engine.storage.files import File
from tensor_engine.storage.outputs import check_folder, keep_permissions, partial_output, replace, sync_path, taken
from tensor_engine.storage.temporary import temporary_folder


def _paths(folder: str, suffix: str) -> Iterator[str]:
    """The names are of one length, so that every reader takes them in order."""
    return (os.path.join(folder, f"part-{number:08}{suffix}") for number in itertools.count())


def _replaced(file: File, suffix: str, overwrite: bool) -> list[File]:
    """The files that are in the way. It raises unless they may be replaced."""
    if file.is_file():
        found, is_ours = [file], not file.path or os.path.isfile(file.path)
    else:
        if file.path:
            names = os.listdir(file.path) if os.path.isdir(file.path) else []
        else:
            names = []
            with suppress(NoListingError):
                names += ["/".join((*each.folders, each.name)) for each in file.expand()]
        found = list(map(file.child, names))
        is_ours = all(re.fullmatch(r"part-\d{8}" + re.escape(suffix), name) for name in names)
    if not is_ours:
        raise ExistsError(f"{file} is a folder or a device that holds something else. Choose another name.")
    if found and not overwrite:
        raise taken(file)
    return found


def _send(path: str, file: File, overwrite: bool) -> None:
    if found := file.in_bucket():
        with open(path, "rb") as content:
            if not found[0].send(found[1], content, overwrite):
                raise taken(file)
    else:
        system, name = file.remote()
        system.put_file(path, name)


def _upload(folder: str, file: File, old: list[File], overwrite: bool) -> None:
    """Object storage cannot rename, so parts appear one by one. If that fails, the new ones are removed."""
    names = sorted(os.listdir(folder))
    targets, sent = [file] if len(names) == 1 else list(map(file.child, names)), []
    try:
        for name, target in zip(names, targets, strict=True):
            _send(os.path.join(folder, name), target, overwrite)
            sent.append(target)
    except BaseException:
        for target in sent:
            target.delete()
        raise
    for each in old:
        if each not in targets:
            each.delete()


def check_replaceable(file: File, suffix: str, overwrite: bool) -> None:
    """Raise what `whole_parts` would at its start."""
    _replaced(file, suffix, overwrite)
    if file.path:
        check_folder(os.path.realpath(file.path))


@contextmanager
def whole_parts(file: File, suffix: str, overwrite: bool) -> Iterator[Iterator[str]]:
    """Local paths to write, as many as are needed. If the block ends without an error, they become `file`.

    With `overwrite`, they replace a file, or a folder that holds only such parts.
    """
    _replaced(file, suffix, overwrite)
    if file.path is None:
        with partial_output(os.path.join(temporary_folder(), "upload")) as folder:
            os.mkdir(folder)
            yield _paths(folder, suffix)
            _upload(folder, file, _replaced(file, suffix, overwrite), overwrite)
        return
    with partial_output(path := os.path.realpath(file.path)) as partial:
        os.mkdir(folder := f"{partial}-parts")
        yield _paths(folder, suffix)
        names = os.listdir(folder)
        os.rename(os.path.join(folder, names[0]) if len(names) == 1 else folder, partial)
        if os.path.isfile(path) == os.path.isfile(partial):
            keep_permissions(path, partial)
        elif os.path.isdir(partial) and not os.stat(path).st_mode & stat.S_IROTH:
            with suppress(OSError):  # What replaces something private is private too, where that can be set.
                os.chmod(partial, stat.S_IRWXU)
        sync_path(partial)
        _replaced(file, suffix, overwrite)
        replace(partial, path)
