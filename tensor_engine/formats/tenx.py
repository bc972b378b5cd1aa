"""Reads the output of 10x Genomics' Cell Ranger: a matrix with lists of barcodes and features, or one HDF5 file."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tensor_engine import labels
from tensor_engine.errors import FormatError
from tensor_engine.formats import tree_columns
from tensor_engine.formats.entries import Entries, Request, declared_shape
from tensor_engine.formats.groups import Tree
from tensor_engine.ingest import Converted, compressed_matrix, permuted
from tensor_engine.labels import Axis
from tensor_engine.runtime import Engine, ScratchDir
from tensor_engine.storage import File

if TYPE_CHECKING:
    from tensor_engine.tables.text.lines import Text

_CODECS = "", ".gz", ".bz2", ".xz", ".zst"
_MATRIX = re.compile(r"(.*)matrix\.mtx(\.\w+)?")
_BARCODES, _FEATURES = ["barcodes.tsv"], ["features.tsv", "genes.tsv", "peaks.bed"]
_FEATURE_FILE = re.compile(rf"(.*)({'|'.join(map(re.escape, _FEATURES))})(\.\w+)?")
#: This matches Cell Ranger's types of features.
_TYPE = re.compile("Gene Expression|Peaks|Custom|.* Capture")
#: These are scanpy's names for the lists of an HDF5 file.
_FEATURE_LISTS = {"id": "gene_ids", "genes": "gene_ids", "feature_type": "feature_types"}


def _beside(matrix: File, names: Sequence[str], prefix: str | None = None) -> File | None:
    """Return the first of the files `names` that exists beside a matrix, or None.

    The file may be compressed. Its name starts with `prefix`, or by default with the prefix of the matrix's name.
    """
    if match := _MATRIX.fullmatch(matrix.name):
        folder = replace(matrix, location=matrix.location[: matrix.location.rindex(matrix.name)] or ".")
        prefix = match[1] if prefix is None else prefix
        candidates = (folder.child(f"{prefix}{name}{codec}") for name in names for codec in _CODECS)
        return next(filter(File.is_file, candidates), None)
    return None


def _feature_lists(matrix: File) -> list[File]:
    """Return the files that may name the features (genes) of a 10x Genomics matrix file, such as features.tsv.

    That is the one with the matrix's own name prefix, or else those in its folder that belong to no other matrix.
    """
    from tensor_engine.formats.name_lists import files_beside

    if own := _beside(matrix, _FEATURES):
        return [own]
    if matrix.location.lower().startswith("http"):  # There may be no listing.
        return list(filter(None, [_beside(matrix, _FEATURES, "")]))
    files = files_beside(matrix, "*.*")
    taken = {match[1] for file in files if (match := _MATRIX.fullmatch(file.name))}
    prefixes = {match[1] for file in files if (match := _FEATURE_FILE.fullmatch(file.name))} - taken
    prefixes = {prefix for prefix in prefixes if matrix.name.startswith(prefix)} or prefixes
    return list(filter(None, (_beside(matrix, _FEATURES, prefix) for prefix in sorted(prefixes))))


def has_lists(matrix: File) -> bool:
    return bool(_beside(matrix, _BARCODES) and _feature_lists(matrix))


def _matrix_in(found: list[File], key: str | None) -> File | None:
    """Return the 10x Genomics matrix among the files `found` in a folder, or None if there is none.

    If there are several, `key` must be part of the wanted one's path.
    """
    matrices = [file for file in found if _beside(file, _BARCODES)]
    paths = {"/".join((*file.folders, file.name)): file for file in matrices}
    chosen = [path for path in paths if key is None or key in path]
    chosen = [path for path in chosen if re.fullmatch(rf"{re.escape(key or '')}[/._-]?matrix\..*", path)] or chosen
    if paths and (len(chosen) != 1 or (key is None and len(paths) > 1)):
        raise FormatError(
            f"There are {len(paths)} matrices of 10x Genomics: {labels.listed(list(paths))}. Pick one with key=, and "
            "join several with te.concatenate."
        )
    return paths[chosen[0]] if paths else None


def axes_beside(matrix: File, shape: tuple[int, ...], var_names: str | None, engine: Engine) -> tuple[Axis, Axis]:
    """Read the gene and barcode files beside a 10x Genomics matrix, and return its axes: genes, then cells.

    `var_names` picks which names label the genes. Raise FormatError if the files' lengths do not match `shape`.
    """
    from tensor_engine.formats.name_lists import NameList

    found, cells = _feature_lists(matrix), _beside(matrix, _BARCODES)
    assert cells
    if len(found) != 1:
        problem = f"could be {found[0].name} or {found[1].name}" if found else "are not listed beside it"
        raise FormatError(
            f"The features of {matrix} {problem}. Copy the right list to "
            f"{matrix.name.rpartition('matrix.mtx')[0]}features.tsv, or read the matrix without labels."
        )
    listed = NameList.of(own := found[0])
    if re.search(r"\.bed(\.\w+)?$", own.name):
        features = listed.regions(engine)
    else:
        # Without a header, numbers before a symbol, or before a symbol and a type, are the ids of the genes.
        third = listed.top[0][2:3]
        has_numbers = listed.is_numbered and (listed.has_header or bool(third and not _TYPE.fullmatch(third[0])))
        features = listed.columns(int(has_numbers), ["gene_ids", None, "feature_types"], engine)
    listed = NameList.of(cells)
    barcodes = listed.columns(int(listed.is_numbered), [None], engine)
    if (features.length, barcodes.length) != shape:
        raise FormatError(
            f"{matrix} has the shape {shape}, but {own.name} has {features.length:,} names and {cells.name} has "
            f"{barcodes.length:,}. Give files that belong together and have no header, or read without labels."
        )
    if (width := len(features.columns)) == 1:
        return Axis("var", labels.PickedTable(features, [0], [None])), Axis("obs", barcodes)
    genes = Axis("var", labels.PickedTable(features, [1]), labels.PickedTable(features, [0, 2][: width - 1]))
    return tree_columns.indexed_by(genes, var_names, own), Axis("obs", barcodes)


def _matrices_of(tree: Tree) -> list[str]:
    """Return the groups that hold a 10x matrix: "matrix" since version 3, and before that one for each genome."""
    if "X" in tree or "obs" in tree:
        return []
    names = ["matrix"] if "matrix" in tree else tree.children("")[:100]
    return [name for name in names if all(f"{name}/{member}" in tree for member in ("barcodes", "indptr", "shape"))]


def _genes(tree: Tree, group: str, size: int, engine: Engine) -> Axis:
    if (folder := f"{group}/features") in tree:
        others = [name for name in tree.children(folder) if name not in ("_all_tag_keys", "name")]
        order = {"gene_id": 0, "id": 1, "feature_type": 2}
        index, lists = (
            "name",
            sorted((n for n in others if tree.is_array(f"{folder}/{n}")), key=lambda n: order.get(n, 3)),
        )
    else:
        folder, index, lists = group, "gene_names", ["genes"]
    names = _FEATURE_LISTS | ({"gene_id": "gene_ids", "id": "probe_ids"} if "gene_id" in lists else {})
    readers = [tree_columns.plain_reader(tree, f"{folder}/{each}", names.get(each, each)) for each in lists]
    tables = ([tree_columns.plain_reader(tree, f"{folder}/{index}", None)], readers)
    genes, annotations = (tree_columns.table_of(each, size, f"{tree.label}/{folder}", engine) for each in tables)
    return Axis("var", genes, annotations)


def _read_tree(tree: Tree, request: Request, engine: Engine) -> Entries:
    """Read the matrix of a 10x HDF5 file as cells by genes."""
    groups = _matrices_of(tree)
    if len(chosen := [name for name in groups if request.key is None or request.key.strip("/") == name]) != 1:
        raise FormatError(f"{tree.label} has these matrices of 10x Genomics: {groups}. Pick one with key=.")
    group = chosen[0]
    shape = declared_shape(tree.values(f"{group}/shape", slice(3)).tolist()[::-1], tree.label)
    reader = compressed_matrix(
        shape, False, *(tree.vector(f"{group}/{member}") for member in ("indptr", "indices", "data"))
    )
    if not request.labels:
        return Entries(reader, shape)
    flags = [name for name in ["filtered_barcodes"] if f"{group}/{name}" in tree]
    readers = [[tree_columns.plain_reader(tree, f"{group}/barcodes", None)]]
    readers.append([tree_columns.plain_reader(tree, f"{group}/{name}", name) for name in flags])
    barcodes, annotations = (tree_columns.table_of(each, shape[0], f"{tree.label}/{group}", engine) for each in readers)
    cells = Axis("obs", barcodes, annotations)
    genes = tree_columns.indexed_by(_genes(tree, group, shape[1], engine), request.var_names, tree.label)
    return Entries(reader, shape, axes=(cells, genes))


def _read_text(text: "Text", request: Request, engine: Engine, area: ScratchDir) -> Entries:
    """Read a 10x matrix.mtx as cells by genes, which is the transpose of the file's matrix."""
    from tensor_engine.formats import matrix_market

    shape = request.shape and request.shape[::-1]
    entries = matrix_market.read(text, replace(request, key=None, encoding=None, shape=shape), engine, area)
    axes = axes_beside(text.content.file, entries.shape, request.var_names, engine) if request.labels else ()
    reader = Converted(entries.reader, partial(permuted, (1, 0)), entries.reader.dtype)
    reader.max_magnitude = entries.reader.max_magnitude
    return Entries(reader, entries.shape[::-1], entries.fill, axes[::-1])


def recognises(opened: "Tree | Text | list[File]", request: Request) -> bool:
    """Return whether an HDF5 file or the files of a folder hold a 10x matrix.

    A matrix that is given by its own path counts as plain Matrix Market, and a key that is the path of an array reads
    just that array.
    """
    if isinstance(opened, Tree):
        return "/" not in (request.key or "").strip("/") and bool(_matrices_of(opened))
    return isinstance(opened, list) and _matrix_in(opened, request.key) is not None


def read(opened: "Tree | Text | list[File]", request: Request, engine: Engine, area: ScratchDir) -> Entries:
    if isinstance(opened, Tree):
        return _read_tree(opened, request, engine)
    from tensor_engine.tables.text.lines import Text

    found = opened if isinstance(opened, list) else [opened.content.file]
    if (matrix := _matrix_in(found, request.key)) is None:
        raise FormatError(
            f"{found[0]} is not a matrix.mtx with a barcodes.tsv beside it. Give the folder that Cell Ranger wrote, "
            "or leave format= out."
        )
    text = Text.of(matrix, request.encoding) if isinstance(opened, list) else opened
    return _read_text(text, request, engine, area)
