"""Finding the row of an AnnData file's obs or var that each position of a tensor's axis came from.

Rows are compared by 64-bit hashes of their values, so that no column of text has to be held in memory.
"""

from collections.abc import Sequence

import numpy as np

from tensor_engine import labels
from tensor_engine.labels import Axis, LabelTable, pd
from tensor_engine.model import Array
from tensor_engine.notes import warn

_ROW_BYTES = 48  # The hashes and positions take this much for each row of the tensor and of the file.
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def _combined_hashes(hashes: Array, more: Array) -> Array:
    """Mix the hashes of a further column, `more`, into the `hashes` of a table's rows, and return the new hashes."""
    return hashes * _MIXER + more


def _value_hashes(values: "pd.Index") -> Array:
    """Return a 64-bit hash of each value, which is 0 for a missing one.

    Numbers are hashed as float64 and all else as text, and a category as the value that it stands for. So a hash stays
    the same if a column's type changes when a tensor is stored or concatenated.
    """
    if isinstance(values.dtype, pd.CategoricalDtype):
        return np.append(_value_hashes(values.categories), np.uint64(0))[values.codes]
    is_number = values.dtype.kind in "biuf"
    plain = values.to_numpy(float, na_value=np.nan) if is_number else values.astype(str).to_numpy(object, na_value="")
    return np.where(values.isna(), np.uint64(0), pd.util.hash_array(plain, categorize=False) | np.uint64(1))


def _hashes(table: LabelTable, memory: int) -> Array:
    found = np.zeros(table.length, np.uint64)
    for start, arrays in table.stretches(memory):
        rows = slice(start, start + len(arrays[0]))
        for column, array in zip(table.columns, arrays, strict=True):
            found[rows] = _combined_hashes(found[rows], _value_hashes(labels.as_index([column], [array])))
    return found


def _find(wanted: Array, known: Array) -> tuple[Array, Array]:
    """Return the first index in `known` of each `wanted` hash, or -1, and whether it occurs there more than once."""
    if not len(known):
        return np.full(len(wanted), -1), np.zeros(len(wanted), bool)
    order = known.argsort(kind="stable")
    ordered = known[order]
    first = ordered.searchsorted(wanted).clip(max=len(known) - 1)
    is_found = ordered[first] == wanted
    is_repeated = is_found & np.append(ordered[1:] == ordered[:-1], False)[first]
    return np.where(is_found, order[first], -1), is_repeated


class _Matching:
    """Matches the positions of a tensor's axis, `ours`, to the rows of an AnnData file's obs or var, `theirs`."""

    def __init__(self, ours: Axis, theirs: Axis, where: str, memory: int) -> None:
        self._ours, self._theirs, self._where, self._memory = ours, theirs, where, memory
        self._shared = [name for name in ours.annotation_names if name in theirs.annotation_names]

    def _column(self, name: str) -> tuple[Array, Array]:
        """Return a hash of each row of the annotation column `name`, as arrays for the tensor and the file."""
        ours, theirs = (_hashes(axis.annotation([name], ""), self._memory) for axis in (self._ours, self._theirs))
        return ours, theirs

    def _text_columns(self) -> list[str]:
        columns = self._theirs.annotations.columns if self._theirs.annotations else ()
        return [str(column.name) for column in columns if (column.categories or column).is_text]

    def _label_keys(self, own: LabelTable, known: LabelTable) -> tuple[Array, Array]:
        """Return hashes of the tensor's labels `own`, and of the AnnData file's first column that has them all.

        The file's index, `known`, is tried first, and then its columns of text, as the tensor may have been read with
        ``var_names=``. Raise KeyError if no column has all the labels.
        """
        wanted, absent = _hashes(own, self._memory), []
        for table in known, *(self._theirs.annotation([name], "") for name in self._text_columns()):
            places = _find(wanted, keys := _hashes(table, self._memory))[0]
            if places.min(initial=0) >= 0:
                return wanted, keys
            absent.append((int((places < 0).sum()), int(places.argmin())))
        _, position = min(absent, key=lambda each: each[0])  # Report the column that lacks the fewest.
        raise KeyError(
            f"{own.at(position)!r} is not in {self._where}, so nothing is carried. carry= takes the one file that has "
            "all the rows under these labels, and so not one of several samples that were concatenated."
        )

    def _find_with_annotations(self, wanted: Array, keys: Array) -> tuple[Array, Array]:
        """Match the tensor's positions to the file's rows by their labels and shared annotations together.

        `wanted` and `keys` are the hashes of the tensor's labels and of the file's. Return each position's first
        matching row, or -1, and whether there are more. An annotation that was given new values is ignored.
        """
        all_wanted, all_keys = wanted, keys
        for ours, theirs in map(self._column, self._shared):
            if np.isin(_combined_hashes(wanted, ours), _combined_hashes(keys, theirs)).all():
                all_wanted, all_keys = _combined_hashes(all_wanted, ours), _combined_hashes(all_keys, theirs)
        return _find(all_wanted, all_keys)

    def _conflicting_annotations(self, places: Array) -> Sequence[str]:
        """Return the names of the tensor's annotations that suggest other rows of the file than its labels do.

        `places` has the file's row for each of the tensor's labels. A column that differs from the file's at those rows
        counts if it holds the file's distinct ids, or if the shared columns hold the same rows in another order. One
        that has merely been given new values does not count.
        """
        differing, texts = [], self._text_columns()
        our_rows = their_rows = np.zeros(len(places), np.uint64)
        for name in self._shared:
            ours, theirs = self._column(name)
            our_rows, their_rows = _combined_hashes(our_rows, ours), _combined_hashes(their_rows, theirs[places])
            if not np.array_equal(ours, theirs[places]):
                differing.append(name)
                # A column of ids names the rows by itself.
                if name in texts and len(np.unique(theirs)) == len(theirs) and np.isin(ours, theirs).all():
                    return [name]
        return differing if np.array_equal(np.sort(our_rows), np.sort(their_rows)) else []

    def _mixes_samples(self, own: LabelTable, keys: Array) -> bool:
        """Return whether the labels `own` come from concatenated tensors that cannot all be parts of the file.

        That is so if those tensors together have a label more often than the file, whose labels have the hashes `keys`.
        """
        whole, positions = labels.origin(own)
        if not isinstance(whole, labels.ChainedTable):
            return False
        ends = np.cumsum([member.length for member in whole.members])
        if len(used := [whole.members[i] for i in np.unique(ends.searchsorted(positions, "right"))]) < 2:
            return False
        nbytes = _ROW_BYTES * (sum(member.length for member in used) + len(keys))
        labels.check_room(nbytes, self._memory, f"Matching the rows of {self._where}")
        ours, counts = np.unique(np.concatenate([_hashes(member, self._memory) for member in used]), return_counts=True)
        theirs = np.sort(keys)
        return bool((counts > np.maximum(1, theirs.searchsorted(ours, "right") - theirs.searchsorted(ours))).any())

    def _sign_of_other_samples(self) -> str | None:
        """Return what suggests that some positions come from another file with the same labels, or None.

        Neither sign is proof, as parts of one file can be concatenated with keys, and a sample can be renamed.
        """
        if "source" in self._ours.annotation_names and "source" not in self._shared:
            keys = _hashes(self._ours.annotation(["source"], ""), self._memory)
            if (keys != keys[:1]).any():
                return "Their annotation 'source' names several samples"
        for name in (name for name in self._text_columns() if name in self._shared):
            ours, theirs = self._column(name)
            if len(theirs) > 1 and (theirs == theirs[0]).all() and (ours != theirs[0]).any():
                return f"The annotation {name!r} has one value throughout the file, and some of them have another"
        return None

    def places(self) -> Array:
        """Return the file's row for each position of the tensor's axis, or raise if one is uncertain."""
        own, known, where = self._ours.labels, self._theirs.labels, self._where
        if not (own and known):
            raise ValueError(
                f"carry= finds positions by their labels, and the tensor or {where} has none. Read with labels=True."
            )
        labels.check_room(_ROW_BYTES * (own.length + known.length), self._memory, f"Matching the rows of {where}")
        wanted, keys = self._label_keys(own, known)
        places, is_repeated = _find(wanted, keys)
        if is_repeated.any():
            places, is_repeated = self._find_with_annotations(wanted, keys)
        if (is_unknown := is_repeated | (places < 0)).any():
            raise ValueError(
                f"carry= cannot tell which row of {where} the label {own.at(int(is_unknown.argmax()))!r} stands for, "
                "as labels repeat there and the annotations do not settle it. Keep an annotation that tells the rows "
                "apart, or make the file's names distinct, as with anndata's obs_names_make_unique() and "
                "var_names_make_unique(), and read it again."
            )
        # Indexing may repeat a row. Any other rows with one label may come from samples with equal barcodes.
        if len(np.unique(places)) < len(np.unique(labels.origin(own)[1])) or self._mixes_samples(own, keys):
            raise ValueError(
                f"The positions of {self._ours.name!r} were joined from rows that have equal labels, so some of them "
                f"may come from another file than {where}. Select those that come from this one."
            )
        if names := self._conflicting_annotations(places):
            raise ValueError(
                f"The labels of {self._ours.name!r} and its annotations {labels.listed(names)} point to different rows "
                f"of {where}, so carry= cannot tell which to take. Keep the labels that the rows were read with, or, "
                "if the labels are right, give those annotations other names with with_labels."
            )
        if sign := self._sign_of_other_samples():
            warn(
                f"Some positions of {self._ours.name!r} may not come from {where}. {sign}. carry= goes by the labels, "
                "so a cell of another sample gets the layers and embeddings of the cell with its barcode in this file. "
                "If that is so, select the cells that come from this file, or leave out carry=."
            )
        return places


def origins(ours: Axis, theirs: Axis, where: str, memory: int) -> Array:
    """Return the row of an AnnData file's obs or var that each position of a tensor's axis came from.

    `ours` is the tensor's axis and `theirs` the file's, which `where` names. Raise if a row is missing or ambiguous.
    """
    return _Matching(ours, theirs, where, memory).places()
