"""The description of a file format, which is its entry in the registry."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tensor_engine.formats.entries import Entries, Request
from tensor_engine.runtime import Engine, ScratchDir
from tensor_engine.tensor import BaseTensor

#: The kinds of file that a format can be in. Each is opened and published in one way, whatever the format.
Container: TypeAlias = Literal["text", "binary", "parquet", "zip", "hdf5", "zarr", "folder"]

GENERAL_ADVICE = "Write .npz or binsparse, or use tensor.save"


@dataclass(frozen=True, kw_only=True)
class Format:
    """A file format. Its functions take the opened container first; see "Adding a format" in docs/architecture.md."""

    #: What the caller gives as `format=`.
    name: str
    #: It is written in the first, unless the suffix of the output names one of the others.
    containers: tuple[Container, ...]
    #: They are in lower case, and may be double, as ".binsparse.zarr" is.
    suffixes: tuple[str, ...] = ()

    #: The first bytes of a format in the "binary" container, of which there may be up to eight.
    magic: bytes = b""
    #: Returns whether the content is certainly in this format, whatever the suffix says.
    recognises: Callable[[Any, Request], bool] | None = None
    #: Returns whether the content is probably in this format. It is asked only if the suffix says nothing.
    resembles: Callable[[Any, Request], bool] | None = None
    #: Whether text with its suffix is in this format without a look at the content.
    trusts_suffix: bool = False

    read: Callable[[Any, Request, Engine, ScratchDir], Entries]
    #: Whether a folder or a pattern of files is one tensor. The reader then gets a list.
    spans_files: bool = False
    #: Whether it is only rows and columns, with no header of its own, so that it can also serve as coordinates.
    is_table: bool = False

    #: It is None for a format that is only read.
    write: Callable[..., None] | None = None
    zarr_version: Literal[2, 3] = 3
    holds_fill_value: bool = False
    holds_complex: bool = True
    holds_labels: bool = False
    holds_only_matrices: bool = False
    #: What to do with a tensor that is not a matrix.
    rank_advice: str = GENERAL_ADVICE
    #: The most rows of a format that takes a pointer for each, however empty.
    max_rows: int | None = None

    #: Names what a file holds besides its tensor, and so would be lost if the file were replaced.
    extras: Callable[[Any], Iterable[str]] | None = None
    #: Names the extras that are written for a tensor, as its labels may be. Those of an old file are then not lost.
    extras_written: Callable[[BaseTensor], list[str]] | None = None
    #: Returns the names of a table's columns. Those that are not written again would be lost too.
    columns: Callable[[Any], list[str]] | None = None
