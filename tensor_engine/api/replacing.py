"""Refusing to replace a file that holds more than is written in its place."""

import csv
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from tensor_engine.api import files
from tensor_engine.errors import ExistsError, FormatError
from tensor_engine.formats import binsparse, groups, hdf5
from tensor_engine.storage import File, Location, StorageOptions, zarr_store
from tensor_engine.storage.damage import UnsupportedError, decoding

_LISTED = 20
_SAMPLE = 2**10  # the names at each end of an axis that tell whether they are only its numbers
_ENCODING = ("encoding-type", "encoding-version")
_OWN_COLUMN = re.compile(r"dim_\d+|value(_real|_imag)?(_\d+)*")
_BINSPARSE_ARRAY = re.compile(r"(indices|pointers_to)_\d+|values|fill_value|binsparse")
_NPZ_ARRAY = re.compile("format|shape|_is_array|fill_value|data|row|col|coords|indices|indptr|offsets|compressed_axes")


def _advice(lost: Sequence[str]) -> str:
    folders = {re.split("[/_]", name)[0] for name in lost}
    if folders & {"layers", "obsm", "varm", "obsp", "varp"}:
        return "To keep layers, obsm, varm, obsp and varp, read with labels=True and give the file as carry=. "
    return "To keep names and annotations, read with labels=True. " if folders & {"obs", "var"} else ""


def _check(label: object, find: Callable[[], Iterable[str]], kept: Collection[str] = ()) -> None:
    """Raise if `find` names anything but what is `kept`, which is written again. A damaged file can be replaced."""
    lost: list[str] = []
    with suppress(FormatError):
        try:
            with decoding(label):
                lost.extend(itertools.islice((name for name in find() if name not in kept), _LISTED + 1))
        except UnsupportedError:
            lost.append("parts that cannot be read here")
    if lost:
        listing = ", ".join(lost[:_LISTED]) + ", and more" * (len(lost) > _LISTED)
        raise ExistsError(
            f"Replacing {label} would lose what else it holds: {listing}. {_advice(lost)}To keep the whole file, write "
            "to another name. If you mean to lose these parts, remove the file first, or move the new file over it."
        )


def _of_frame(tree: groups.Tree, frame: str) -> Iterator[str]:
    """The names and the columns of AnnData's obs or var."""
    index = tree.attributes(frame).get("_index", "_index")
    if f"{frame}/{index}" in tree and not _is_numbering(tree, f"{frame}/{index}"):
        yield f"{frame}_names"
    yield from (f"{frame}/{name}" for name in tree.children(frame) if name != index)


def _is_numbering(tree: groups.Tree, name: str) -> bool:
    if not tree.is_array(name):  # text that may be missing is a group
        name = f"{name}/values"
    length = tree.length(name)
    spans = range(length)[:_SAMPLE], range(length)[-_SAMPLE:]
    return all(tree.items(name, slice(span.start, span.stop)) == list(map(str, span)) for span in spans)


def _of_tree(tree: groups.Tree) -> Iterator[str]:
    attributes, names = tree.attributes(""), tree.children("")
    if binsparse.NAME in attributes:
        names = [name for name in names if not _BINSPARSE_ARRAY.fullmatch(name)]
    elif "X" not in names and len(names) == 1 and tree.is_array(names[0]):
        names = []  # the one array is the tensor
    for name in (name for name in names if name != "X"):
        try:
            is_array = tree.is_array(name)
        except FormatError:  # a link that leads nowhere
            yield name
            continue
        if is_array:
            yield from [name] * (tree.attributes(name).get("encoding-type") != "null")  # that is how None is kept
        elif name in ("obs", "var"):
            yield from _of_frame(tree, name)
        else:
            yield from (f"{name}/{each}" for each in tree.children(name))
    yield from (f"the attribute {name}" for name in attributes if name not in (*_ENCODING, binsparse.NAME))


def _of_archive(file: File) -> list[str]:
    archive = groups.Archive(file)
    own = _BINSPARSE_ARRAY if binsparse.NAME in archive else _NPZ_ARRAY
    return [name for member in archive.names if not own.fullmatch(name := member.removesuffix(".npy"))]


def _top(file: File) -> tuple[list[str], list[str]]:
    """The comments above a text's first row, and the cells of that row."""
    from tensor_engine.tables.text.lines import Text

    comments = []
    for line in itertools.islice(Text.of(file).lines(), 1000):
        text = line.text.strip()
        if text.startswith(("%", "#")):
            comments += [text.lstrip("%# ")] * (not text.lower().startswith("%%matrixmarket"))
        elif text:
            delimiter = max(",;\t", key=text.count)
            cells = next(csv.reader([text], delimiter=delimiter)) if delimiter in text else text.split()
            return list(filter(None, comments)), cells
    return list(filter(None, comments)), []


def _parquet_columns(file: File) -> list[str]:
    """With an index that pandas keeps only as a range, if it has a name."""
    import pyarrow.parquet as pq

    with file.open() as stream:
        schema = pq.read_schema(stream)
    ranges = [each for each in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(each, dict)]
    stored = [name for name in schema.names if not name.startswith(("__index_level_", "__null_dask_index__"))]
    return [str(each["name"]) for each in ranges if each.get("name") is not None] + stored


def _of_file(file: File, are_lost: Callable[[list[str]], list[str]]) -> Iterator[str]:
    """`are_lost` picks from the columns of a table."""
    kind, comments, columns = files.container_of(file), list[str](), list[str]()
    if kind == "hdf5":
        yield from _of_tree(hdf5.Hdf5Tree(file))
    elif kind == "zip":
        yield from _of_archive(file)
    elif kind == "parquet":
        columns = _parquet_columns(file)
    elif kind == "text":
        comments, columns = _top(file)
    if comments:
        yield f"the comment {comments[0][:60]!r}" + f" and {len(comments) - 1} more" * (len(comments) > 1)
    # The other texts are written without a header, so more columns may be a tensor of ours with more axes.
    if kind == "parquet" or files.suffix_of(file)[0] in (".csv", ".tsv"):
        yield from are_lost(columns)


def check_contents(file: File, width: int, kept: Collection[str] = ()) -> None:
    """For a file that a tensor replaces. As a table, that tensor has `width` columns."""

    def are_lost(columns: list[str]) -> list[str]:
        others = [name for name in columns if not _OWN_COLUMN.fullmatch(name)]
        if "dim_0" in columns:
            return [f"the column {name}" for name in others]
        # Which of another writer's columns were read is not known.
        return [_beyond(columns, width)] if len(columns) > width else []

    if file.is_file():
        _check(file, lambda: _of_file(file, are_lost), kept)


def _beyond(columns: Sequence[str], width: int) -> str:
    listing = ", ".join(columns[:_LISTED]) + ", ..." * (len(columns) > _LISTED)
    return f"{len(columns) - width} of its {len(columns)} columns ({listing})"


def check_columns(file: File, written: Sequence[str]) -> None:
    """For a file that a table with these columns replaces."""

    def are_lost(columns: list[str]) -> list[str]:
        return [f"the column {name}" for name in columns if name not in written and not _OWN_COLUMN.fullmatch(name)]

    if file.is_file():
        _check(file, lambda: _of_file(file, are_lost))


def check_members(location: Location, options: StorageOptions, label: str, kept: Collection[str] = ()) -> None:
    """For a zarr group."""
    _check(label, lambda: _of_tree(groups.ZarrTree(*zarr_store(location, options), label)), kept)
