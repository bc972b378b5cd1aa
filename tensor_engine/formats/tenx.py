"""What 10x Genomics' Cell Ranger writes: a matrix with lists of barcodes and features, or all three in HDF5."""

import re
from dataclasses import replace

from tensor_engine import labels
from tensor_engine.errors import FormatError
from tensor_engine.formats import frames
from tensor_engine.formats.entries import Entries, Request, declared_shape
from tensor_engine.formats.groups import Tree
from tensor_engine.ingest import compressed_matrix
from tensor_engine.labels import Axis
from tensor_engine.runtime import Engine
from tensor_engine.storage import File

_CODECS = "", ".gz", ".bz2", ".xz", ".zst"
_MATRIX = re.compile(r"(.*)matrix\.mtx(\.\w+)?")
#: scanpy's names for the lists of an HDF5 file.
_FEATURE_LISTS = {"id": "gene_ids", "genes": "gene_ids", "feature_type": "feature_types"}


def _beside(matrix: File, *names: str) -> File | None:
    if match := _MATRIX.fullmatch(matrix.name):
        folder = replace(matrix, location=matrix.location[: matrix.location.rindex(matrix.name)] or ".")
        candidates = (folder.child(f"{match[1]}{name}.tsv{codec}") for name in names for codec in _CODECS)
        return next(filter(File.is_file, candidates), None)
    return None


def has_lists(matrix: File) -> bool:
    return bool(_beside(matrix, "barcodes") and _beside(matrix, "features", "genes"))


def matrix_in(found: list[File], key: str | None) -> File | None:
    """The matrix among the files of a folder. Of several samples' files, `key` is part of the wanted one's path."""
    matrices = [file for file in found if _MATRIX.fullmatch(file.name) and has_lists(file)]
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
    """Those of the matrix as it is written: genes, then cells."""
    from tensor_engine.formats.name_lists import read_lines

    files = _beside(matrix, "features", "genes"), _beside(matrix, "barcodes")
    assert files[0] and files[1]
    features = read_lines(files[0], ["gene_ids", None, "feature_types"], engine, has_tabs=True)
    barcodes = read_lines(files[1], [None], engine, has_tabs=True)
    if (features.length, barcodes.length) != shape:
        raise FormatError(
            f"{matrix} has the shape {shape}, but {files[0].name} has {features.length:,} lines and {files[1].name} "
            f"has {barcodes.length:,}. Give files that belong together, or read the matrix without labels."
        )
    if (width := len(features.columns)) == 1:
        return Axis("var", labels.Picked(features, [0], [None])), Axis("obs", barcodes)
    genes = Axis("var", labels.Picked(features, [1]), labels.Picked(features, [0, 2][: width - 1]))
    return frames.indexed_by(genes, var_names, files[0]), Axis("obs", barcodes)


def matrices_of(tree: Tree) -> list[str]:
    """The group "matrix" since version 3, and before that one for each genome."""
    if "X" in tree or "obs" in tree:
        return []
    names = ["matrix"] if "matrix" in tree else tree.children("")[:100]
    return [name for name in names if all(f"{name}/{part}" in tree for part in ("barcodes", "indptr", "shape"))]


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
    readers = [frames.plain_reader(tree, f"{folder}/{each}", names.get(each, each)) for each in lists]
    tables = ([frames.plain_reader(tree, f"{folder}/{index}", None)], readers)
    genes, annotations = (frames.table_of(each, size, f"{tree.label}/{folder}", engine) for each in tables)
    return Axis("var", genes, annotations)


def read_tree(tree: Tree, request: Request, engine: Engine) -> Entries:
    """Cells by genes."""
    groups = matrices_of(tree)
    if len(chosen := [name for name in groups if request.key is None or request.key.strip("/") == name]) != 1:
        raise FormatError(f"{tree.label} has these matrices of 10x Genomics: {groups}. Pick one with key=.")
    group = chosen[0]
    shape = declared_shape(tree.values(f"{group}/shape", slice(3)).tolist()[::-1], tree.label)
    table = compressed_matrix(shape, False, *(tree.vector(f"{group}/{part}") for part in ("indptr", "indices", "data")))
    if not request.labels:
        return Entries(table, shape)
    flags = [name for name in ["filtered_barcodes"] if f"{group}/{name}" in tree]
    readers = [[frames.plain_reader(tree, f"{group}/barcodes", None)]]
    readers.append([frames.plain_reader(tree, f"{group}/{name}", name) for name in flags])
    barcodes, annotations = (frames.table_of(each, shape[0], f"{tree.label}/{group}", engine) for each in readers)
    cells = Axis("obs", barcodes, annotations)
    genes = frames.indexed_by(_genes(tree, group, shape[1], engine), request.var_names, tree.label)
    return Entries(table, shape, axes=(cells, genes))
