"""Publishing a caller's output as one file, or as a folder of numbered files if it turns out to need several."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from tensor_engine.errors import ExistsError
from tensor_engine.storage.base import NoListingError
from tensor_engine.storage.files import File
from tensor_engine.storage.outputs import UNFINISHED, check_folder, published, taken


def _paths(folder: str, suffix: str, old: list[File]) -> Iterator[str]:
    """Yield the paths part-00000000, part-00000001 and so on in `folder`, each with `suffix`, without end.

    The numbers start after those of the `old` files. The names have one length, so every reader sorts them correctly.
    """
    used = [int(found[1]) for each in old if (found := re.match(r"part-(\d{8})", each.name))]
    return (os.path.join(folder, f"part-{number:08}{suffix}") for number in itertools.count(max(used, default=-1) + 1))


def _files_to_replace(suffix: str, file: File, overwrite: bool) -> list[File]:
    """Return the existing files that an output at `file` would replace, and raise ExistsError if it may not.

    Replacing needs `overwrite`, and `file` must be a regular file or a folder that holds only files named like
    part-00000000 with `suffix`. If nothing is there, or an empty folder, the list is empty.
    """
    is_part = re.compile(rf"(part-\d{{8}}|{UNFINISHED}){re.escape(suffix)}").fullmatch
    if file.is_file():
        found, is_ours = [file], not file.path or os.path.isfile(file.path)
        if not file.path:  # A write that was cut off may have left a folder of the same name.
            with suppress(NoListingError):
                found += [file.child(each.name) for each in file.child("part-*").expand() if is_part(each.name)]
    else:
        if file.path:
            names = os.listdir(file.path) if os.path.isdir(file.path) else []
        else:
            names = []
            with suppress(NoListingError):
                names += ["/".join((*each.folders, each.name)) for each in file.expand()]
        found = list(map(file.child, names))
        is_ours = all(map(is_part, names))
    if not is_ours:
        raise ExistsError(f"{file} is a device, or a folder that holds something else. Choose another name.")
    if found and not overwrite:
        raise taken(file)
    return found


def check_replaceable(file: File, suffix: str, overwrite: bool) -> None:
    """Raise unless an output of one file, or of numbered files ending in `suffix`, may be written at `file`.

    This makes the checks that `whole_file_or_folder` starts with, and writes nothing.
    """
    _files_to_replace(suffix, file, overwrite)
    if file.path:
        check_folder(os.path.realpath(file.path))


@contextmanager
def whole_file_or_folder(file: File, suffix: str, overwrite: bool) -> Iterator[Iterator[str]]:
    """Yield an endless iterator of local paths to write to, and publish the written files as `file` at the end.

    One file is published as a file, and several as a folder. With `overwrite`, they replace a file, or a folder that
    holds only such numbered files. At a URL they are uploaded beside the old files, so they continue their numbers.
    """
    with published(file, overwrite, partial(_files_to_replace, suffix)) as draft:
        os.mkdir(folder := f"{draft}-files")
        yield _paths(folder, suffix, [] if file.path else _files_to_replace(suffix, file, overwrite))
        names = os.listdir(folder)
        os.rename(os.path.join(folder, names[0]) if len(names) == 1 else folder, draft)
