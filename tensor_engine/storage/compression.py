"""Reading and writing compressed files, and reading the members of archives, as streams of plain bytes."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from tensor_engine.errors import FormatError
from tensor_engine.storage import File, unsupported
from tensor_engine.storage.damage import decoding

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "tar": rb"(?s).{257}ustar(\x0000|  \x00)",
    "zip": rb"PK\x03\x04",
}
_ARCHIVES = ("tar", "zip")
_MAX_LAYERS = 4
#: These patterns match the members that may hold a matrix, with the likeliest first. SuiteSparse puts name_b.mtx and
#: other files beside name.mtx.
_MATRICES = r"\.(mtx|mm|ttx|tns|sptensor|svm|libsvm)(\.\w+)?$", r"\.(csv|tsv)(\.\w+)?$|(^|/)out\.[^/]+$", r""
_IGNORED_MEMBERS = re.compile(r"(^|/)(\.[^/]+$|__MACOSX/|readme|licen[cs]e)", re.IGNORECASE)


def _window(codec: str, head: bytes) -> int:
    """Return the bytes of memory that decompressing a stream takes, judging by its codec and its first bytes."""
    if codec == "xz" and (found := re.search(rb"\x21\x01([\x00-\x28])", head[14:64])):
        return (2 | found[1][0] & 1) << (found[1][0] // 2 + 11)
    if codec == "zstd":
        return 2**21 + (2**23 if len(head) < 6 or head[4] & 0x20 else 1 << min(27, 10 + (head[5] >> 3)))
    return 2**22 if codec == "bz2" else 0


def _tar_files(archive: tarfile.TarFile) -> Iterator[tuple[str, tarfile.TarInfo]]:
    return ((posixpath.normpath(member.name), member) for member in archive if member.isfile())


def _open_layer(layer: str, stream: Any, member: str) -> Any:
    """Return a stream of the content of `stream`, whose format `layer` is "tar", "zip" or a compression codec.

    `member` names the file to read from an archive. The caller has to close `stream` too.
    """
    if layer == "tar":
        archive = tarfile.open(fileobj=stream, mode="r|")  # noqa: SIM115
        return archive.extractfile(next(found for name, found in _tar_files(archive) if name == member))
    if layer == "zip":
        return zipfile.ZipFile(stream).open(member)
    if layer == "zstd":
        import pyarrow as pa

        return pa.CompressedInputStream(stream, "zstd")
    return {"gzip": gzip, "bz2": bz2, "xz": lzma}[layer].open(stream)


def _pick_member(names: list[str], key: str | None, label: str) -> str:
    """Return the one of an archive's member `names` that `key` names, or without a key the likeliest to hold a matrix.

    Matrix formats are preferred to tables, and those to other files. Hidden files, readmes and licences are ignored.
    This raises FormatError, naming the archive as `label`, unless exactly one member fits.
    """
    found = names = [name for name in names if not _IGNORED_MEMBERS.search(name)]
    if key is not None:
        found = [name for name in names if name == key] or [name for name in names if name.endswith(f"/{key}")]
    elif names:
        found = next(filter(None, ([name for name in names if re.search(kind, name, re.I)] for kind in _MATRICES)))
        folder = posixpath.dirname(found[0])
        stem = f"{folder}/{posixpath.basename(folder)}"
        if f"{stem}.mtx" in found and all(name.startswith((f"{stem}.", f"{stem}_")) for name in found):
            return f"{stem}.mtx"
    if len(found) != 1:
        problem = f"{len(found)} files that may hold a matrix" if key is None else f"no single file named {key!r}"
        listing = ", ".join((found or names)[:20]) or "none"
        raise FormatError(f"{label} is an archive with {problem}. Unpack it, or pick one with key= from: {listing}.")
    return found[0]


@dataclass(frozen=True)
class Content:
    """The decompressed content of a file, or of one member if the file is an archive. It can be sent to a worker."""

    file: File
    size: int  # This is the size of the file before it is decompressed.
    layers: tuple[str, ...] = ()  # These are the codecs and kinds of archive, with the outermost first.
    member: str = ""
    window: int = 0  # Decompressing takes this many bytes of memory.

    @classmethod
    def of(cls, file: File, key: str | None = None) -> "Content":
        """Detect how a file is compressed or archived, and return a Content that can open its decompressed bytes.

        `key` picks the member of an archive. This raises FormatError if the bytes are in a known format that is not
        text.
        """
        with file.open() as raw:
            content = cls(file, raw.seek(0, os.SEEK_END))
        while True:
            head = content.head()
            layer = next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, head)), "")
            is_nested = (layer == "zip" and content.layers) or (layer == "tar" and content.member)
            if not layer or is_nested or len(content.layers) == _MAX_LAYERS:
                unsupported.refuse(str(content), head)
                return content
            member = _pick_member(content._names(layer), key, str(file)) if layer in _ARCHIVES else content.member
            # A short file fills only part of the codec's window, and untouched pages take no memory.
            window = content.window + min(_window(layer, head), 100 * content.size)
            content = replace(content, layers=(*content.layers, layer), member=member, window=window)

    def __str__(self) -> str:
        return f"{self.file} ({self.member})" if self.member else str(self.file)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with ExitStack() as stack:
            stream = stack.enter_context(self.file.open())
            with decoding(self):
                for layer in self.layers:
                    stream = stack.enter_context(_open_layer(layer, stream, self.member))
            yield stream

    def head(self) -> bytes:
        with self.open() as stream, decoding(self):
            return stream.read(512)

    def _names(self, layer: str) -> list[str]:
        with self.open() as stream, decoding(self):
            if layer == "zip":
                names = [name for name in zipfile.ZipFile(stream).namelist() if not name.endswith("/")]
                unsupported.refuse_zip(str(self), names)
                return names
            with tarfile.open(fileobj=stream, mode="r|" if self.layers else "r:", bufsize=2**16) as archive:
                names = list(dict(_tar_files(archive)))
            while stream.read(2**16):  # A codec checks its checksum only at the end.
                pass
            return names


class _KeptOpen(io.RawIOBase):
    """A wrapper that keeps a stream open, because Arrow closes the stream that it compresses into."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._stream.write(data)


def compressed(stream: BinaryIO, codec: str, memory: int) -> Any:
    """Return a context manager for a stream that compresses into `stream`. An unknown `codec` means no compression.

    It uses fast compression levels, whose tables fit a budget of `memory` bytes.
    """
    is_roomy = memory >= 2**27
    if codec == "gzip":
        return gzip.GzipFile("", "wb", 3, stream, mtime=0)
    if codec == "bz2":
        return bz2.BZ2File(stream, "wb", compresslevel=9 if is_roomy else 1)
    if codec == "xz":
        return lzma.LZMAFile(stream, "wb", preset=int(is_roomy))
    if codec == "zstd":
        import pyarrow as pa

        return pa.CompressedOutputStream(_KeptOpen(stream), "zstd")
    return nullcontext(stream)
