"""The functions `read` and `write`, which exchange tensors with other tools through files."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from tensor_engine.api import reading, tables, writing
from tensor_engine.api.anndata_members import GivenMembers
from tensor_engine.api.sparse import asarray, build, open
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.errors import CoordinateError, FileCoordinateError, FormatError
from tensor_engine.execute import tensor_output
from tensor_engine.formats import registry, signatures
from tensor_engine.formats.entries import Request
from tensor_engine.ingest import ReaderIntake
from tensor_engine.labels import distinct, unnamed
from tensor_engine.model import KeySpace, checked_shape, differs
from tensor_engine.runtime import Engine, ScratchDir, note_input, resolve_engine
from tensor_engine.storage import Location, StorageOptions, as_file, open_storage
from tensor_engine.store import Store
from tensor_engine.tensor import BuildOptions, Destination, destination
from tensor_engine.tensor.by_columns import by_columns


def is_stored(location: Location, options: StorageOptions) -> bool:
    """Return whether `location` holds a stored tensor."""
    if isinstance(location, str | os.PathLike) and not signatures.is_zarr(as_file(location, options)):
        return False
    return Store(open_storage(location, options, to_read=True)).is_ours()


def make_request(
    building: BuildOptions, shape: Any = None, index_base: Any = None, columns: Any = None, **options: Any
) -> Request:
    """Gather the options of `read` into a `Request`, which tells a file format's reader how to parse a file.

    The reader is told the type to store only if values are stored as they come or are added up. For counts and means,
    that type says nothing about how to parse them.
    """
    as_given = building.dtype is not None and building.duplicates not in ("count", "mean")
    return Request(
        None if shape is None else checked_shape(shape),
        tuple(index_base) if np.iterable(index_base) else index_base,
        tables.column_list(columns),
        dtype=np.dtype(building.dtype) if as_given else None,
        fill_value=building.fill_value,
        **options,
    )


def read_into(
    place: Destination,
    path: Location,
    options: StorageOptions,
    format: str | None,
    request: Request,
    building: BuildOptions,
) -> SparseTensor:
    """Read a file with the options in `request`, and build its tensor in the store or the memory that `place` names.

    The fill value in `building` may be None, to use the file's.
    """
    place.engine._check_open()
    # The default says nothing of what a file's values mean, so only a rule that the caller chose is remembered.
    place.duplicates = None if building.duplicates == "sum" else building.duplicates
    note_input(place.engine, path)
    with closing(ScratchDir(place.engine._scratch)) as area:
        entries = reading.entries_at(path, options, registry.named(format), request, place.engine, area)
        request.check_rank(len(entries.shape), as_file(path) if isinstance(path, str | os.PathLike) else "The store")
        fills = [fill for fill in (entries.fill, building.fill_value) if fill is not None] or [0]
        if differs(np.asarray(fills[0]), fills[-1]):
            raise ValueError(f"The file's fill value is {fills[0]}, not {fills[-1]}. Leave fill_value out.")
        intake = ReaderIntake(entries.reader, KeySpace(request.shape or entries.shape))
        for axis, size, asked in zip(entries.axes, entries.shape, intake.space.shape, strict=False):
            if axis.has_tables and size != asked:
                raise FormatError(
                    f"The file names {size:,} positions on {axis.name!r}, not {asked:,}. Leave shape= out."
                )
        if request.var_names is not None and not any(axis.name == "var" for axis in entries.axes):
            raise ValueError("var_names= is for the genes of AnnData and 10x Genomics files. Leave it out.")
        building, axes = BuildOptions(building.duplicates, building.dtype, fills[0]), distinct(entries.axes)
        if not place.is_stored and intake.space.shape == entries.shape:
            name = str(as_file(path)) if isinstance(path, str | os.PathLike) else "the zarr store"
            if node := by_columns(entries.reader, intake.space, building, name, place.engine):
                return SparseTensor(node, place.engine, axes)
        try:
            return build(intake, building, place, axes)
        except CoordinateError as error:
            raise FileCoordinateError(str(error)) from None


def read(
    path: Location,
    *,
    format: str | None = None,
    shape: Sequence[int] | int | None = None,
    index_base: int | Sequence[int] | None = None,
    columns: Sequence[str | int] | None = None,
    value_column: str | int | Literal[False] | None = None,
    key: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    encoding: str | None = None,
    labels: bool = False,
    var_names: str | None = None,
    duplicates: str = "sum",
    dtype: DTypeLike | None = None,
    fill_value: Any = None,
    store: Location | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
) -> SparseTensor:
    r"""Read a sparse file of any size as a tensor, within the memory budget.

    Parameters
    ----------
    path
        A path, a URL or a zarr store, but not a pipe. A table may be a folder of files, or a pattern such as
        ``parts/*.parquet``. Text may be compressed with gzip, bz2, xz or zstd, and may be in a tar or zip archive. A
        zarr array or a stored tensor can be read too.
    format
        ``"tns"``, ``"sptensor"``, ``"mtx"``, ``"ttx"``, ``"csv"``, ``"tsv"``, ``"parquet"``, ``"npz"`` (also
        ``"scipy"`` or ``"pydata"``), ``"anndata"``, ``"binsparse"``, ``"libsvm"``, ``"10x"``, ``"matlab"``, ``"npy"``,
        or ``"dense"`` for a dense matrix in text. By default the file is recognised by its content, or else by its
        suffix in any letter case.
    shape
        The size of each axis. The default is the shape that the file declares, or else what its largest indices need.
    index_base
        The first index: 0, 1, or one of those for each axis. The default is 0 in a table and 1 in Matrix Market and
        libsvm. In .tns and sptensor text it is 1, unless the file says otherwise or holds a 0. You must give it if one
        axis there holds a 0 while another starts at 1 or reaches its declared size.
    columns, value_column
        The columns of a table that hold the coordinates and the value, by name or position. By default the last column
        is the value. With ``value_column=False`` there is none, and each row counts 1. With ``format="dense"``,
        `columns` picks the columns to read.
    key
        The matrix to read, if the file holds several. In AnnData this is ``"X"`` by default, a path such as
        ``"layers/counts"`` or ``"raw/X"``, or a name that only one matrix has. It is a sample or genome in 10x
        Genomics, a group in binsparse, a variable such as ``"Problem.A"`` in MATLAB, and a file in an archive.
    delimiter
        The characters between the cells of text, taken literally. ``" "`` stands for any run of spaces and tabs.
    decimal
        The decimal mark, ``"."`` or ``","``. The other mark may then group thousands.
    header
        Whether the first row has names. Without names, the columns are called 0, 1 and so on. With True, a header that
        is one cell short means that each row starts with its name.
    skip_rows
        The number of lines above the table. It is needed only if they look like rows.
    encoding
        The encoding of text, such as ``"cp932"``. UTF-8, UTF-16, UTF-32 and Windows-1252 are recognised without it. A
        byte that cannot be decoded is an error, and is never replaced.
    labels
        Whether to read the file's names and annotations as labels. A stored tensor always comes with its own.
    var_names
        For 10x Genomics and AnnData, the column of ``var`` that labels the genes, such as ``"gene_ids"`` or
        ``"gene_symbols"``. Their old labels become an annotation.
    duplicates, dtype, fill_value, store, storage_options, engine
        See `from_coords`. If the file declares no type, values are int64 if all are written as integers (uint64 if they
        need it), and otherwise float64. A Matrix Market pattern gives float64 ones.

    Raises
    ------
    FormatError
        If the file is broken or ambiguous, as with a short row, text in a number, an index out of range, a cut-off
        archive or a count that disagrees with the header. The message names the file and the line, and nothing is
        stored. Sizes in a header are checked against the file's length before memory is allocated. For R's files,
        spreadsheets, pickles and older MATLAB files, the message says how to get at their matrix.

    Notes
    -----
    **Formats.** Where a format stores dense cells, as arrays, BSR and DIA do, the zeros are left out. A dense array is
    decoded by its CF attributes; see `open_dense`.

    - Matrix Market is read in every field and symmetry, and also as an array or a vector. Without a banner, it needs
      the suffix .mtx or ``format="mtx"``, and is then a general matrix whose first line is its size. If a banner says
      ``integer`` above fractions, give ``dtype="float64"``.
    - sptensor is the text of Tensor Toolbox, pyttb and GenTen, under any suffix. Their dense forms are refused.
    - An .npz file may hold scipy's CSR, CSC, COO, BSR or DIA, or pydata/sparse's COO or GCXS. One task reads it.
    - binsparse 0.1 is read in every format, structure and type.
    - AnnData may be CSR, CSC or dense, in HDF5, zarr or a local file of zipped zarr. Attributes may be written as R and
      Julia write them. The notes on HDF5 in `open_dense` apply.
    - 10x Genomics is a folder or .h5 file of Cell Ranger 2 or 3, and is read as cells by genes. The path of
      ``matrix.mtx`` itself gives genes by cells, unless you give ``format="10x"``. Samples in one folder may share a
      list of features. The lines of ``peaks.bed`` become names such as ``chr1:100-200``. If R or pandas has rewritten
      the lists, their quotes, row numbers and made-up headers are left out.
    - From a MATLAB 7.3 file, the default is its only sparse matrix, or else its only array. Complex ones are not read.
    - In libsvm each line is a row, and the rows of several files follow each other. As in scikit-learn, a line with
      only a target is an empty row, and a blank line is no row. Features start at 0 if scikit-learn's comment says so.
    - With ``format="dense"``, each line is a row. Leading columns of text are the rows' names. So is a first column of
      numbers whose own name is missing, ends in a word such as ``id``, ``index`` or ``name``, or is the only word in
      the header. A row or last column named ``Total``, ``Sum`` or ``All`` is refused unless you give `shape`. GloVe's
      word vectors have this format, and so do those of word2vec and fastText with ``skip_rows=1``.
    - Edges in an edge list are never mirrored, and the shape is square only if the indices or `shape` make it so. The
      columns of a KONECT file are ``source``, ``target``, ``weight`` and ``timestamp``, and it needs ``index_base=1``.
    - From a SuiteSparse archive, ``name/name.mtx`` is read. A tar archive is decompressed twice, first to list it.

    **Labels.** With ``labels=True``, each format gives these:

    - AnnData gives both frames, as the axes ``obs`` and ``var``, also for a layer, ``raw/X``, ``obsm`` or ``obsp``.
    - 10x Genomics gives barcodes and gene symbols, with ``gene_ids``, ``feature_types`` and the other lists of features
      as annotations.
    - A dense matrix in text has the axes ``row``, or the first name in its header, and ``column``. Their labels are
      text, and further columns of text annotate the rows.
    - libsvm has the axes ``sample`` and ``feature``, and the annotations ``target`` and ``qid`` if it has one.
      ``target`` is text if a row has several.
    - FROSTT takes names and labels from files beside it such as ``mode-1-users.map``, which have a line for each index.
    - A table of positions gives only the names of its columns. For columns of labels, use `from_table`.

    **Matrices that are stored by columns.** A CSC matrix of more than about 260,000 entries is not sorted when it is
    read, unless you give `store`, or a `shape`, `dtype` or `duplicates` that change it. Columns, reductions and
    transposes use the file's own order. The first operation that needs rows sorts them into scratch space, where they
    stay for later ones, and ``explain()`` says which of the two is read. Until then, a matrix in HDF5 or zarr stays in
    its file, and using the tensor after that file has changed is an error; call ``persist()`` first. The columns of an
    .npz file, which can be checked only as a whole, are copied once, and so is binsparse without a pointer for each
    column. 10x Genomics files are stored by cells, so save them with a further sort order to read genes quickly.

    **Tables of positions.** The row numbers that pandas and R write are left out, and NaN is stored as a value. You are
    asked for `value_column`, where -1 confirms the last column, in these cases:

    - The header names the last column like a time, the last two like coordinates or statistics, or an earlier one like
      the value. Only usual English names are known. Names in a comment count, as SNAP and ``np.savetxt`` write them.
    - The last column of text looks like Unix times, or the first row looks like the size line of Matrix Market.
    - The table may be a dense matrix, because its columns are numbered as in ``V1``, ``V2``, or because its rows have
      names and its header names no value or coordinate.

    The named levels of a pandas or dask index are the first coordinates, unless the other columns are already as many
    as the axes. Positions in `columns` count them last, as Parquet stores them. dask may write the levels of a
    ``groupby`` in another order than it was given, so name them in `columns`.

    The key of folders such as ``day=1/`` comes after the files' own columns, and you are asked for `columns` if it may
    belong elsewhere. A key that is the same for all files is used only if `columns` names it or the axes need it. If
    the files already have a column for each axis, the key is left out with a warning. See also `from_table`.

    **Text.** The layout is found from the first 200 rows, and all of these are accepted:

    - a byte-order mark, and any line ends
    - commas, semicolons, tabs, bars, runs of spaces, or marks such as ``::`` between the cells
    - padded or quoted cells, line breaks within quotes, and row names as pandas and R write them
    - a title or Excel's ``sep=`` line above the header, a header in a comment, and a row of units below it
    - blank lines, rows of empty cells, and comments that start with ``#``, ``%`` or ``//``
    - numbers such as ``1,5``, ``1,250.5``, ``+1.5`` and ``1.5D+02``, and positions such as ``3.0``

    A line such as ``#travel,5`` is a row if the first column holds text and the line has the cells of a row. In a file
    of one column with a header, a blank line between rows is a missing cell, because Polars writes a null that way.

    A line may hold 256 KiB, and a quoted cell that spans lines 4 MiB. In libsvm a line may take a 512th of the memory
    budget if that is more, and a row of a dense matrix may take a 16th. Text is parsed once, in parallel, into scratch
    space, where it takes up to 8 bytes a number until the tensor is built. One thread decompresses it.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("tiny.tns").write_text("1 1 2\n2 3 5\n1 1 2\n")
    >>> te.read("tiny.tns").todense()
    array([[4, 0, 0],
           [0, 0, 5]])
    """
    building = BuildOptions(duplicates, dtype, fill_value)
    text = {"delimiter": delimiter, "decimal": decimal, "header": header, "skip_rows": skip_rows, "encoding": encoding}
    naming = {"labels": labels, "var_names": var_names}
    request = make_request(building, shape, index_base, columns, value_column=value_column, key=key, **text, **naming)
    if is_stored(path, storage_options):
        request.allow("a stored tensor")
        tensor = open(path, storage_options=storage_options, engine=engine)
        if format is not None or request.shape not in (None, tensor.shape):
            raise FormatError(f"This is a stored tensor of shape {tensor.shape}. Leave format= and shape= out.")
        return asarray(tensor, dtype=dtype, fill_value=fill_value, store=store, storage_options=storage_options)
    return read_into(destination(store, storage_options, engine), path, storage_options, format, request, building)


def write(
    tensor: SparseTensor,
    path: Location,
    *,
    format: str | None = None,
    overwrite: bool = False,
    labels: bool = True,
    layers: Mapping[str, Any] | None = None,
    obsm: Mapping[str, Any] | None = None,
    varm: Mapping[str, Any] | None = None,
    obsp: Mapping[str, Any] | None = None,
    uns: Mapping[str, Any] | None = None,
    carry: Location | None = None,
    storage_options: StorageOptions = None,
    engine: Engine | None = None,
) -> None:
    """Write a tensor to a file for other tools, within the memory budget. The file appears only when it is complete.

    Parameters
    ----------
    tensor, path
        The tensor, and the path, URL or zarr store to write it to.
    format
        Any format of `read` except ``"libsvm"``, ``"10x"``, ``"matlab"``, ``"npy"`` and ``"dense"``. By default the
        suffix decides: .tns, .sptensor, .mtx, .ttx, .csv and .tsv, each of which may be followed by .gz, .bz2, .xz or
        .zst; .parquet; .npz; .h5ad and .anndata.zarr for AnnData; and .h5, .binsparse.zarr and .binsparse.npz for
        binsparse. A plain .zarr gives AnnData with a warning.
    overwrite
        Whether to replace an existing file, which keeps its permissions. A file that holds more than is written in its
        place, such as layers, other columns or comments, is never replaced. FileExistsError then lists what would be
        lost; remove the file first if you mean to lose it.
    labels
        Whether to write labels and annotations. Only AnnData has a place for them. Other formats write the positions,
        and warn unless this is False.
    layers, obsm, varm, obsp
        Further matrices for AnnData, by name. Each is a tensor, a sparse matrix or a dense array, and in `obsm` and
        `varm` may be a DataFrame. They are streamed. If one has labels, they must equal the tensor's, in the same
        order.
    uns
        A dict for AnnData that holds tensors, further dicts, and whatever else anndata can write. Those other values
        need anndata to be installed. The result of `rank_test` is written as a dict of its arrays and its groups.
    carry
        The AnnData file that the tensor's cells and genes were selected from, which may be `path` itself. Its
        ``layers``, ``obsm``, ``varm``, ``obsp``, ``varp``, ``uns`` and ``raw`` are written too, for those cells and
        genes; ``raw`` keeps all its genes. A member that you give replaces the file's own. One that cannot be read is
        left out with a warning, and is then a reason not to replace its file.
    storage_options
        Settings for URLs; see `Engine`.
    engine
        The engine to run under. The default is the tensor's.

    Raises
    ------
    FormatError
        If the format cannot hold the tensor's fill value, number of axes or type. Nothing is written then.

    Notes
    -----
    **Formats.** Coordinates and integers keep all 64 bits, and floats read back exactly. Unless this list says
    otherwise, a format keeps the shape, takes any number of axes, and needs a fill value of zero. Text does not keep
    the width of a type. scipy, AnnData and binsparse keep the type, except that float16 becomes float32.

    - tns loses the shape, and cannot hold complex values.
    - sptensor starts at 1, as pyttb reads it, and cannot hold complex values.
    - csv and tsv lose the shape. Their columns are ``dim_0``, ``dim_1``, ... and ``value``, or ``value_real`` and
      ``value_imag`` for complex values.
    - parquet has the same columns, keeps the type, and has the shape in its metadata. If one footer would not fit the
      budget, the path becomes a folder of files.
    - mtx is a general coordinate matrix, and ttx is the same for any number of axes.
    - npz, also called pydata, is COO that pydata/sparse and scipy both load; scipy needs 1.17 unless it is a matrix. It
      keeps the type and any fill value, but scipy ignores the fill value. ``format="scipy"`` gives a smaller file for
      scipy alone.
    - binsparse is COO with any fill value.
    - anndata is a CSR matrix of up to 2**34 rows.

    **AnnData.** The first axis becomes ``obs`` and the second ``var``. Labels that are not text, and annotations of
    times or intervals, are written as text with a warning, as AnnData has no type for them. A further tensor is written
    as CSR if it is a matrix with a fill value of zero, and otherwise dense. In `obsm` and `varm` it is also written
    dense if it stores more than half of its cells, as an embedding does.

    `carry` finds each cell and gene in the file by its label. Where labels repeat, as the barcodes of several samples
    do, it also uses the annotations that the tensor and the file share. If those do not settle which row is meant, or
    point to other rows than the labels do, it raises ValueError. So it does for cells from several concatenated samples
    that have barcodes in common. Once such cells have been saved, only their annotations can tell that, and it warns if
    they do. Matching takes about 100 bytes for each cell. Each text, number or table in the file's ``uns`` is held in
    memory while it is copied.

    **Unfinished files.** A local file is made in a hidden ``.partial`` folder beside its place. If the writer is
    killed, your next write to that folder on the same host removes it. A file for a URL is made in the local temporary
    folder and then uploaded. A Parquet folder is uploaded beside the old files, which are deleted last. If the writer
    is cut off, the folder is unreadable, and its ``part-unfinished.parquet`` says in plain text which files to delete.
    zarr at a URL or in a store is not replaced in one step, and is unreadable until it is complete.

    Examples
    --------
    >>> te.write(te.from_coords([[0, 1]], [2.5], (2, 2)), "tiny.mtx")
    >>> te.read("tiny.mtx").todense().tolist()
    [[0.0, 2.5], [0.0, 0.0]]
    """
    if not isinstance(tensor, SparseTensor):
        raise TypeError(f"write takes a SparseTensor and then a path; got {type(tensor).__name__}. See te.asarray.")
    engine = tensor._engine if engine is None else resolve_engine(engine)
    asked = registry.named(format, to_write=True)
    folders = {"layers": layers, "obsm": obsm, "varm": varm, "obsp": obsp, "uns": uns}
    members = GivenMembers(tensor, {name: each for name, each in folders.items() if each is not None}, labels, engine)
    if overwrite:
        members.check_apart_from(path, storage_options)
    if not labels:
        tensor = tensor._like(tensor._lazy, unnamed(tensor.ndim))
    content = [tensor._lazy, *members.nodes], tensor._axes, (asked and asked.name, members.contents)
    with tensor_output(engine, path, storage_options, overwrite, content if carry is None else None) as output:
        if not output.is_written:
            writing.write_to(tensor, path, storage_options, asked, output, engine, carry, members.writers)
