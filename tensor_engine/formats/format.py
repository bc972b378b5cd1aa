"""The description of a file format, which is its entry in the registry."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tensor_engine.formats.entries import Entries, Request
from tensor_engine.runtime import Engine, ScratchDir
from tensor_engine.tensor import BaseTensor

#: These are the kinds of file that can hold a format. Each is opened and published in one way, whatever the format.
Container: TypeAlias = Literal["text", "binary", "parquet", "zip", "hdf5", "zarr", "folder"]

GENERAL_ADVICE = "Write .npz or binsparse, or use tensor.save"


@dataclass(frozen=True, kw_only=True)
class Format:
    """The description of a file format: its name and suffixes, what it can hold, and how to detect, read and write it.

    The functions take the opened file as their first argument. See "Adding a format" in docs/architecture.md.
    """

    #: The caller gives this name as `format=`.
    name: str
    #: The format is written in the first container, unless the suffix of the output names one of the others.
    containers: tuple[Container, ...]
    #: The suffixes are in lower case, and may be double, as ".binsparse.zarr" is.
    suffixes: tuple[str, ...] = ()

    #: A format in the "binary" container starts with these bytes, of which there may be up to eight.
    magic: bytes = b""
    #: This returns whether the content is certainly in this format, whatever the suffix says.
    recognises: Callable[[Any, Request], bool] | None = None
    #: This returns whether the content is probably in this format. It is asked only if the suffix says nothing.
    resembles: Callable[[Any, Request], bool] | None = None
    #: If this is true, text with the format's suffix is taken to be in this format without a look at the content.
    trusts_suffix: bool = False

    read: Callable[[Any, Request, Engine, ScratchDir], Entries]
    #: If this is true, a folder or a pattern of files is one tensor, and `read` gets a list.
    spans_files: bool = False
    #: If this is true, the format is only rows and columns with no header of its own, so it can serve as coordinates.
    is_table: bool = False

    #: This is None for a format that is only read.
    write: Callable[..., None] | None = None
    zarr_version: Literal[2, 3] = 3
    holds_fill_value: bool = False
    holds_complex: bool = True
    holds_labels: bool = False
    holds_only_matrices: bool = False
    #: The error for a tensor that is not a matrix gives this advice.
    rank_advice: str = GENERAL_ADVICE
    #: This limits the rows of a format that stores a pointer for every row, even an empty one.
    max_rows: int | None = None

    #: This names what a file holds besides its tensor, which would be lost if the file were replaced.
    extras: Callable[[Any], Iterable[str]] | None = None
    #: This names the extras that are written for a tensor, such as its labels. Replacing these loses nothing.
    extras_written: Callable[[BaseTensor], list[str]] | None = None
    #: This returns the names of a table's columns. Any that are not written again would be lost too.
    columns: Callable[[Any], list[str]] | None = None
