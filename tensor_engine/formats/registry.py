"""The formats that `te.read` and `te.write` know, and how the format of a file is detected."""

import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from tensor_engine.formats import signatures
from tensor_engine.formats.entries import Request
from tensor_engine.formats.format import Container, Format
from tensor_engine.storage import File
from tensor_engine.tensor.build import FILE_SUFFIXES

#: This holds the formats by name. If several could recognise a file, they are asked in this order.
FORMATS: dict[str, Format] = {}
#: A container is taken to hold this format if no other is found.
_DEFAULTS = {"text": "csv", "parquet": "parquet", "zip": "npz", "hdf5": "anndata", "zarr": "anndata"}


def register(format: Format) -> None:
    FORMATS[format.name] = format
    if format.write or format.magic:
        FILE_SUFFIXES.update(suffix for suffix in format.suffixes if not suffix.endswith(".zarr"))


def lazy(name: str, *leading: Any) -> Callable[..., Any]:
    """Return the function "module.function" of this package, with its `leading` arguments bound.

    The module is imported at the first call, because many formats need pyarrow, which is slow to load.
    """
    module, _, function = f"{__package__}.{name}".rpartition(".")
    return lambda *arguments, **options: getattr(importlib.import_module(module), function)(
        *leading, *arguments, **options
    )


register(
    Format(
        name="tns",
        containers=("text",),
        suffixes=(".tns",),
        read=lazy("delimited.read", "tns"),
        spans_files=True,
        is_table=True,
        write=lazy("delimited.write_tns"),
        holds_complex=False,
    )
)
register(
    Format(
        name="mtx",
        containers=("text",),
        suffixes=(".mtx", ".mm"),
        recognises=lazy("matrix_market.recognises"),
        read=lazy("matrix_market.read"),
        write=lazy("matrix_market.write", "matrix"),
        holds_only_matrices=True,
        rank_advice="Write .ttx or .tns",
    )
)
register(
    Format(
        name="ttx",
        containers=("text",),
        suffixes=(".ttx",),
        read=lazy("matrix_market.read"),
        write=lazy("matrix_market.write", "tensor"),
    )
)
register(
    Format(
        name="sptensor",
        containers=("text",),
        suffixes=(".sptensor",),
        recognises=lazy("sptensor.recognises"),
        read=lazy("sptensor.read"),
        write=lazy("sptensor.write"),
        holds_complex=False,
    )
)
for _name, _delimiter in ("csv", ","), ("tsv", "\t"):
    register(
        Format(
            name=_name,
            containers=("text",),
            suffixes=(f".{_name}",),
            read=lazy("delimited.read", _name),
            spans_files=True,
            is_table=True,
            write=lazy("delimited.write_table", _delimiter),
            extras=lazy("text.top.comments"),
            columns=lazy("text.top.columns"),
        )
    )
register(Format(name="dense", containers=("text",), read=lazy("dense_text.read")))
register(
    Format(
        name="libsvm",
        containers=("text",),
        suffixes=(".svm", ".libsvm", ".svmlight"),
        resembles=lazy("libsvm.resembles"),
        trusts_suffix=True,  # Its lines may be longer than those that the other formats can look at.
        read=lazy("libsvm.read"),
        spans_files=True,
    )
)
register(
    Format(
        name="parquet",
        containers=("parquet",),
        suffixes=(".parquet", ".pq"),
        read=lazy("parquet.read"),
        spans_files=True,
        is_table=True,
        write=lazy("parquet.write"),
        columns=lazy("parquet.columns_of"),
    )
)
register(Format(name="npy", containers=("binary",), suffixes=(".npy",), magic=signatures.NPY, read=lazy("npy.read")))
register(
    Format(
        name="npz",
        containers=("zip",),
        suffixes=(".npz",),
        read=lazy("npz.read"),
        write=lazy("npz.write", False),
        holds_fill_value=True,
        extras=lazy("npz.extras"),
    )
)
register(Format(name="scipy", containers=("zip",), read=lazy("npz.read"), write=lazy("npz.write", True)))
register(
    Format(
        name="pydata", containers=("zip",), read=lazy("npz.read"), write=lazy("npz.write", False), holds_fill_value=True
    )
)
register(Format(name="matlab", containers=("hdf5",), recognises=lazy("matlab.recognises"), read=lazy("matlab.read")))
register(
    Format(
        name="anndata",
        containers=("zarr", "hdf5"),
        suffixes=(".h5ad", ".anndata.zarr", ".zarr"),
        read=lazy("anndata.read"),
        write=lazy("anndata.write"),
        zarr_version=2,  # Every release of anndata reads that one.
        holds_labels=True,
        holds_only_matrices=True,
        rank_advice="Give format='binsparse', or use tensor.save",
        max_rows=2**34,
        extras=lazy("anndata.extras"),
        extras_written=lazy("anndata.extras_written"),
    )
)
register(
    Format(
        name="binsparse",
        containers=("zarr", "hdf5", "zip"),
        suffixes=(".h5", ".hdf5", ".binsparse.zarr", ".bsp.zarr", ".binsparse.npz", ".bsp.npz"),
        recognises=lazy("binsparse.recognises"),
        read=lazy("binsparse.read"),
        write=lazy("binsparse.write"),
        holds_fill_value=True,
        extras=lazy("binsparse.extras"),
    )
)
register(
    Format(
        name="10x", containers=("folder", "text", "hdf5"), recognises=lazy("tenx.recognises"), read=lazy("tenx.read")
    )
)


def writable() -> list[Format]:
    return [format for format in FORMATS.values() if format.write]


def held_by(container: Container) -> list[Format]:
    return [format for format in FORMATS.values() if container in format.containers]


def named(name: Any, *, to_write: bool = False) -> Format | None:
    """Return the format that the caller gave as `format=`, or None if they gave none."""
    if name is None:
        return None
    format = FORMATS.get(str(name).lower().lstrip("."))
    choices = ", ".join(each.name for each in (writable() if to_write else FORMATS.values()))
    if format is None:
        raise ValueError(f"format must be one of {choices}; got {name!r}.")
    if to_write and not format.write:
        raise ValueError(f"The {format.name} format is read but not written. Give one of {choices}.")
    return format


def by_suffix(file: File, among: Sequence[Format]) -> Format | None:
    """Return the first format in `among` that has a file's suffix, or None.

    A double suffix such as .binsparse.zarr wins over its last half. A compression suffix such as .gz is ignored.
    """
    last = signatures.suffix_of(file)[0]
    double = os.path.splitext(file.name.lower().removesuffix(last))[1] + last
    return next((format for suffix in (double, last) for format in among if suffix in format.suffixes), None)


def recognised(opened: Any, request: Request, among: Sequence[Format]) -> Format | None:
    """Return the first format `among` these that recognises the content of an opened file as its own, or None."""
    return next((format for format in among if format.recognises and format.recognises(opened, request)), None)


def container_of(file: File) -> Container:
    """Return the kind of a file, such as "text", "hdf5" or "zip", by its first bytes or else by its suffix."""
    magic, binary = signatures.magic_of(file), held_by("binary")
    for container, start in signatures.CONTAINER_MAGIC.items():
        if magic.startswith(start):
            return container
    if any(format.magic and magic.startswith(format.magic) for format in binary):
        return "binary"
    suffix, codec = signatures.suffix_of(file)
    if codec:
        return "text"
    return "binary" if by_suffix(file, binary) else signatures.CONTAINER_SUFFIXES.get(suffix, "text")


def identify(container: Container, opened: Any, request: Request, among: Sequence[Format] | None = None) -> Format:
    """Detect the format of the file `opened`, whose general kind, such as "text" or "hdf5", is `container`.

    The candidates are `among`, or else all formats of that kind. Content that is certain decides first, then the
    suffix, then a guess from the content, and last the kind's default. Only text and binary files go by their suffix,
    as a name such as x.h5 is given to many formats. A format with `trusts_suffix` is chosen by its suffix alone.
    """
    among, suggested = held_by(container) if among is None else among, None
    if container == "binary":
        magic = signatures.magic_of(opened)
        among = [format for format in among if format.magic and magic.startswith(format.magic)] or among
        return by_suffix(opened, among) or among[0]
    if container == "text":
        suggested = by_suffix(File(opened.content.member) if opened.content.member else opened.content.file, among)
    if suggested and suggested.trusts_suffix:
        return suggested
    guesses = (format for format in among if format.resembles and format.resembles(opened, request))
    return recognised(opened, request, among) or suggested or next(guesses, FORMATS[_DEFAULTS[container]])
