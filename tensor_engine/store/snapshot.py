"""One version of a stored tensor."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from tensor_engine.labels import Axis, dims_of
from tensor_engine.model import Block, Field, KeySpace, Schema, batches, fits_a_tile, leading
from tensor_engine.runtime import Job, MinMemory, Task, partition_size
from tensor_engine.store import manifest as documents
from tensor_engine.store.axes import stored_axes
from tensor_engine.store.blocks.layout import PartLayout
from tensor_engine.store.blocks.lists import BlockList
from tensor_engine.store.blocks.parts import StoredPart
from tensor_engine.store.blocks.scan import Scan, cut
from tensor_engine.store.blocks.survey import surveyed
from tensor_engine.store.blocks.window import grown
from tensor_engine.store.data import LONGEST_SCAN, TensorData, count_entries, reading_need
from tensor_engine.store.history import History, VersionId
from tensor_engine.store.layers import Against, Layered
from tensor_engine.store.manifest import Layer, Manifest
from tensor_engine.store.versions import Store

#: These are added to `read_cost` if layers overlap, and if an entry's key was made for another shape.
_INTERLEAVING_COST, _REKEYING_COST = 1, 2


@dataclass(frozen=True, slots=True)
class _VersionPart(StoredPart):
    """A handle to the files of some entries of the stored version number `version`.

    If that version has been cleaned up by `vacuum`, a failed read says so, instead of reporting damage.
    """

    version: int = 0

    def _damage(self, file: str, state: str) -> OSError:
        store = Store(self.storage)
        return (
            store.vacuumed(self.version) if store.was_vacuumed(self.version) else StoredPart._damage(self, file, state)
        )


def describe_parts(parts: Sequence[Any]) -> Iterator[dict[str, Any]]:
    return (
        {
            "name": part.name.rpartition("/")[2],
            "entries": part.count,
            "first": part.first,
            "last": part.last,
            "block_length": part.block_length,
            "checksum": part.checksum,
        }
        for part in parts
    )


def _absent(below: Scan, task: Task, blocks: Iterator[Block]) -> Iterator[Block]:
    """Yield blocks whose lengths add up to the number of keys in `blocks` that the scan `below` lacks.

    They serve only for counting, and need not hold those keys.
    """
    for block in batches(blocks, task.batch(3 * below.schema.entry_bytes)):
        yield block[sum(map(len, below.find(task, block.keys))) :]


def order_name(first: Sequence[int], axes: Sequence[Axis]) -> str | tuple[str, ...]:
    """Return the name of a sort order whose leading axes are `first`: one axis name, or a tuple of several."""
    names = tuple(dims_of(axes)[axis] for axis in first)
    return names if len(names) > 1 else names[0]


def _read_cost(layers: Sequence[Layer], space: KeySpace) -> float:
    rekeyed = sum(layer.entries for layer in layers if tuple(layer.shape[1:]) != space.shape[1:])
    overlaps = any(after.first <= before.last for before, after in itertools.pairwise(layers))
    return 1 + _INTERLEAVING_COST * overlaps + _REKEYING_COST * rekeyed / max(1, sum(each.entries for each in layers))


class _StoredLayers(TensorData):
    """The entries of one version of a stored tensor, in its own axis order or in one of its extra sorted copies.

    They are read by merging `layers`, the sorted lists of entries that hold them.
    """

    def __init__(self, store: Store, manifest: Manifest, layers: Sequence[Layer], space: KeySpace) -> None:
        super().__init__(space, manifest.fill)
        self.store, self.manifest, self._layers = store, manifest, layers
        self.nnz, self.max_entries = manifest.entries, sum(layer.entries for layer in layers)
        self.need = sum((reading_need(self.schema, layer.block_length) for layer in layers), MinMemory())
        self.read_cost = _read_cost(layers, space)
        self.label = f"{store}, version {manifest.version}"
        self.history = History(manifest.duplicates, frozenset([VersionId.of(manifest)]))
        self._lists: dict[str, BlockList] = {}
        # These are the bytes of the manifest when it was last found to be this version's.
        self._checked: bytes | None = None

    def identity(self) -> str:
        return self.token

    def _space_of(self, layer: Layer) -> KeySpace:
        return self.space if tuple(layer.shape) == self.space.shape else KeySpace(layer.shape)

    def block_list(self, layer: Layer) -> BlockList:
        """Return the stored list of entries `layer`, with keys for the shape that it was written with."""
        if layer.file not in self._lists:
            storage = self.store.storage
            layout = PartLayout(Schema.of(KeySpace(layer.shape), Field(self.dtype)), layer.format)

            def part_of(part: dict[str, Any]) -> Any:
                if "block_length" not in part:  # This object belongs to a member that a later release added.
                    return None
                facts = [part[name] for name in ("entries", "first", "last", "block_length", "checksum")]
                return _VersionPart(
                    storage, f"layers/{layer.name}/{part['name']}", layout, *[*facts, 0, self.manifest.version]
                )

            try:
                parts = documents.load(storage, layer.file, layer.checksum, part_of)
            except OSError:
                self.store.check_kept(self.manifest)
                raise
            self._lists[layer.file] = BlockList(layout.schema, parts)
        entries, low = self._lists[layer.file], self._space_of(layer).offset(layer.first)
        return entries.narrow(low, None) if low > entries.first else entries

    def stack(self, layers: Sequence[Layer], space: KeySpace) -> list[tuple[str, Scan]]:
        return [(layer.existing, grown(self.block_list(layer), self._space_of(layer), space)) for layer in layers]

    def check_readable(self, job: Job) -> None:
        self._checked = self.store.check_kept(self.manifest, self._checked)
        job.require_visible(self.store.storage, documents.manifest_file(self.manifest.version), "store")

    def value_at(self, key: int) -> np.generic | None:
        """Return the value of the cell with this key by reading at most one block, or None if that is not possible.

        It is possible only if the version's sorted lists of entries follow each other in key order and their keys need
        no conversion to its shape. The keys must also fit 64 bits, the values must be of a plain real type, and the
        block must be intact and not compressed with blosc.
        """
        if self.read_cost > 1 or self.space.words > 1 or not fits_a_tile(self.dtype):
            return None
        self._checked = self.store.check_kept(self.manifest, self._checked)
        for layer in self._layers:
            entries = self.block_list(layer)
            if entries.parts and entries.first <= key <= entries.last:
                part: Any = entries.parts[bisect.bisect_left(entries.parts, key, key=attrgetter("last"))]
                return part.value_at(key, self.fill)  # type: ignore[no-any-return]
        return self.fill

    def scan(self, job: Job) -> Scan:
        self.check_readable(job)
        stack = self.stack(self._layers, self.space)
        return surveyed(job, stack[0][1] if len(stack) == 1 else Layered(self.schema, stack))


class Snapshot(_StoredLayers):
    """One version of a stored tensor, with its entries, axes and orders."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        super().__init__(store, manifest, manifest.layers, manifest.space)
        self.token, self.axes = manifest.token, stored_axes(store, manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.store, self.manifest)

    @cached_property
    def transposes(self) -> Mapping[tuple[int, ...], TensorData]:
        found = {}
        for order in self.manifest.orders:
            axes = tuple(leading(order.axes, self.space.ndim))
            space = KeySpace(self.space.shape[axis] for axis in axes)
            data = found[axes] = _StoredLayers(self.store, self.manifest, order.layers, space)
            data.token, data.label = (
                f"{self.token} {axes}",
                f"{self.label}, in the order {order_name(order.axes, self.axes)!r}",
            )
        return found

    def count(self, job: Job) -> int:
        """Count the entries of this version, where a key may be in several of its sorted lists (*layers*).

        Of the oldest layer, only the blocks in which other layers have keys are read.
        """
        self.check_readable(job)
        (_, base), *stack = self.stack(self.manifest.layers, self.space)
        new = Against(Layered(self.schema, stack), base, _absent)
        partitions = cut(surveyed(job, new), partition_size(job, new.count, LONGEST_SCAN))
        return self.manifest.layers[0].entries + count_entries(job, partitions)
