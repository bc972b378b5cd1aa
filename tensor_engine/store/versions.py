"""Finds a store's versions, and adds new ones."""

import bisect
import errno
import itertools
import json
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tensor_engine.errors import ConflictError, CorruptionError, ExistsError, FormatError, StorageError
from tensor_engine.storage import PENDING_PREFIX, LocalStorage, NoListingError, Storage
from tensor_engine.store import manifest as documents
from tensor_engine.store.manifest import FORMAT, Manifest, manifest_file, seal_file

MARKER_FILE = "zarr.json"
#: This holds the content of the marker file for each format. A store keeps the marker that it was made with. From
#: format 3 on it ends in a line break, so that damage to its number does not turn it into the marker of format 1 or 2.
MARKERS = {
    number: json.dumps(
        {"zarr_format": 3, "node_type": "group", "attributes": {"tensor_engine": {"format": number}}}
    ).encode()
    + (b"\n" if number >= 3 else b"")
    for number in range(1, FORMAT + 1)
}
_VERSION_FILE = re.compile(r"([1-9][0-9]*)\.(json|seal)")
_PROBED = 128  # Where versions cannot be listed, the oldest kept version is looked for among this many.


class Store:
    """A folder or URL that holds the versions of one tensor."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def __str__(self) -> str:
        return self.storage.describe()

    def versions(self) -> list[int]:
        """Return the numbers of the store's versions in ascending order.

        A version counts even if only its seal file is left, so that a lost manifest is noticed.
        """
        found = map(_VERSION_FILE.fullmatch, self.storage.children("versions"))
        return sorted({int(match[1]) for match in found if match})

    def newest(self) -> int:
        """Return the number of the newest version, or 0 if there is none."""
        return max(self.versions(), default=0)

    def _has(self, version: int) -> bool:
        for name in manifest_file(version), seal_file(version):
            with suppress(FileNotFoundError, NoListingError):
                self.storage.read(name, 0, 1)
                return True
        return False

    def _readable_versions(self, hint: int | None) -> Sequence[int]:
        """Return the version numbers, even from storage that may be read but not listed.

        Without a listing, they start at `hint` if that version exists, and else at the oldest. Kept versions are
        consecutive, so the newest is found by doubling a step and then halving it.
        """
        try:
            return self.versions()
        except NoListingError as error:
            first = next(filter(self._has, itertools.chain([hint] if hint else [], range(1, _PROBED + 1))), None)
            if first is None:
                raise NoListingError(
                    f"{self} has none of the versions 1 to {_PROBED}, and a later one cannot be found without listing "
                    f"the files. Give version= to te.open. {error}"
                ) from None
        step = 1
        while self._has(first + step):
            step *= 2
        count = bisect.bisect(range(step), False, step // 2, key=lambda offset: not self._has(first + offset))
        return range(first, first + count)

    def _is_marked(self) -> bool:
        try:
            number = json.loads(self.storage.read(MARKER_FILE, 0, 2**16))["attributes"]["tensor_engine"]["format"]
        except (FileNotFoundError, NoListingError, IsADirectoryError, KeyError, TypeError, ValueError):
            return False
        documents.check_format(number, self.storage.describe(MARKER_FILE))
        return True

    def _is_occupied(self) -> bool:
        if (
            isinstance(self.storage, LocalStorage)
            and os.path.lexists(root := self.storage.root)
            and not os.path.isdir(root)
        ):
            return True
        return any(not name.startswith(PENDING_PREFIX) for name in self.storage.children())

    def is_ours(self) -> bool:
        """Return whether this place holds a store of tensor_engine.

        It does if its marker file says so, or else if its newest version has a readable manifest.
        """
        if self._is_marked():
            return True
        try:
            return bool(newest := self.newest()) and bool(Manifest.load(self.storage, newest))
        except (CorruptionError, NoListingError):
            return False

    def require_ours(self) -> None:
        if self.is_ours():
            return
        if self._is_occupied():
            raise FormatError(f"{self} is not a stored tensor. For a file in another format, use te.read or convert.")
        raise FileNotFoundError(errno.ENOENT, "No stored tensor at", str(self))

    def open(self, version: int | None = None) -> Manifest:
        self.require_ours()
        while True:
            if not (versions := self._readable_versions(version)):
                raise FileNotFoundError(errno.ENOENT, "No version was ever committed to", str(self))
            if version is not None and not 1 <= version <= versions[-1]:
                raise ValueError(f"{self} has no version {version}. It has {versions[0]} to {versions[-1]}.")
            try:
                return self.load(version or versions[-1])
            except ConflictError:
                if version:
                    raise

    def load(self, version: int, data: bytes | None = None) -> Manifest:
        try:
            return Manifest.load(self.storage, version, data)
        except CorruptionError:
            if self.was_vacuumed(version):
                raise self.vacuumed(version) from None
            raise

    def was_vacuumed(self, version: int) -> bool:
        return version < min(self.versions(), default=0)

    def vacuumed(self, version: int) -> ConflictError:
        return ConflictError(f"Version {version} of {self} was removed by vacuum. Open the newest with te.open.")

    def check_kept(self, manifest: Manifest, checked: bytes | None = None) -> bytes | None:
        """Raise unless the version that `manifest` describes is still stored, and return its manifest file's bytes.

        Pass the result of an earlier call as `checked`, so that a file which has not changed is not parsed again.
        """
        try:
            data = self.storage.read(manifest_file(manifest.version))
        except FileNotFoundError:
            data = None
        if (data is None or data != checked) and self.load(manifest.version, data).token != manifest.token:
            raise ConflictError(f"{self} was removed and made anew after it was opened. Open it again with te.open.")
        return data

    def next_version(self, overwrite: bool) -> int:
        """Return the version number that a new tensor would get here. Nothing is written.

        Raise ExistsError if the place holds other files, or holds a tensor and `overwrite` is false.
        """
        self.storage.check_atomic()
        # In this order, another writer's marker is not mistaken for something foreign.
        if self._is_occupied() and not self.is_ours():
            raise ExistsError(f"{self} holds something that is not a stored tensor. Choose a new or empty folder.")
        if newest := self.newest():
            if not overwrite:
                raise ExistsError(
                    f"{self} already holds a tensor. Choose another path, append to it, or replace it with "
                    "tensor.save(path, overwrite=True) or convert's --overwrite."
                )
            with suppress(CorruptionError):
                Manifest.load(self.storage, newest)  # This raises an error for a newer format.
        return newest + 1

    def prepare(self) -> Storage:
        """Mark the folder or URL as a tensor store, and return its Storage.

        Call this before anything else is written, so that a retry does not take the files for someone else's.
        """
        self.storage.prepare()
        if not self._is_marked():
            self.storage.create(MARKER_FILE, MARKERS[FORMAT])
        return self.storage

    def conflict(self, version: int) -> ConflictError:
        return ConflictError(
            f"Another writer committed version {version} of {self} first, and nothing was changed. "
            "Open the newest version with te.open and try again."
        )

    def commit(self, manifest: Manifest) -> None:
        """Publish a version whose files are all durable. If this raises ConflictError, nothing was published."""
        # The number must be new, and not merely free: vacuum frees old ones.
        if self.newest() >= manifest.version or not self.storage.create(
            manifest_file(manifest.version), manifest.dump()
        ):
            raise self.conflict(manifest.version)
        self.add_seal(manifest)
        try:
            later = [version for version in self.versions() if version > manifest.version]
            successor = self.load(later[0]) if later and later[0] == manifest.version + 1 else None
        except OSError:  # The version is committed, and the caller must not add it again.
            return
        if not later:
            return
        # This writer was held up. Either others built on its version, or they took the number before it and
        # vacuum freed it again.
        if successor and successor.parent in (manifest.token, None):
            return
        self.remove(manifest.version)
        if successor:
            raise self.conflict(manifest.version)
        raise StorageError(
            f"Other writers changed {self} and vacuumed it during this commit, so it is unknown whether the commit "
            "took effect. Look at the newest version, or try again if the append has a commit_id."
        )

    def add_seal(self, manifest: Manifest) -> None:
        try:
            self.storage.create(seal_file(manifest.version), seal(manifest))
        except OSError as error:  # The version is committed, and the caller must not add it again.
            logging.getLogger("tensor_engine").warning(
                "Version %d of %s has no seal: %s", manifest.version, self, error
            )

    def remove(self, version: int) -> None:
        self.storage.delete(seal_file(version))  # The seal goes first, as a seal alone means a lost manifest.
        self.storage.delete(manifest_file(version))

    def intact(self, version: int) -> Manifest | None:
        """Return the manifest of a version, or None if there is no such version or it is damaged."""
        try:
            return Manifest.load(self.storage, version) if version else None
        except CorruptionError:
            return None

    def commit_ids(self, manifest: Manifest) -> list[Any]:
        older = manifest.older_commit_ids
        return [
            *(documents.load(self.storage, older["name"], older["checksum"]) if older else []),
            *manifest.commit_ids,
        ]


def seal(manifest: Manifest) -> bytes:
    """Return the content of a version's seal, a small file that shows that its manifest once existed."""
    return documents.dump({"version": manifest.version, "token": manifest.token})
