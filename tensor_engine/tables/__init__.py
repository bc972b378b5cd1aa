"""Rows as Arrow record batches: making them, keeping them between tasks, and writing them as Parquet.

The modules load pyarrow, which is slow, so each is imported where it is first needed.

A path or an object becomes a `TableSource`, which has a schema and gives partitions of Arrow record batches. There are
subclasses for text, Parquet, tables in memory, streams of batches and dask. A `Reading` says which columns are wanted
and what each has to hold, and so decides their types (`tables/text/cell_types.py`).

The layout of a text file is found once, in `tables/text/detection.py`, and `tables/text/rows.py` splits its chunks into
cells. Positions and values take a shorter way from those cells to NumPy (`tables/text/parser.py`), where a compiled
parser takes the chunks of plain numbers. Positions in NumPy, zarr or pandas do not go through Arrow.

A table enters a plan through `ScanTable`. These nodes are in `plan/nodes/tables.py`:

- `ScanTable` gives the rows, as Arrow record batches. Tasks read the table. If they cannot reach it, or it can be read
  only once, a stage copies it first.
- `Locate` gives the values of a grid at each row's point. It is lowered to a stage that routes the points, as in the
  join.
- `AttachColumns` gives the rows with those values, which is the result of `sample`. It is lowered to a second reading
  of the table.
- `EncodeLabels` gives the rows with codes for their labels, and the labels of each axis. It is lowered to a stage that
  codes and numbers the labels.
- `PlaceRows` gives the rows as entries, if all labels are known beforehand. It is lowered to a step as the table is
  read.
- `Tally` gives one tensor of `from_table`. It is lowered to an accumulator if the cells are few, else a sort. The
  tallies of a plan share one pass.

`from_table` reads its table once, after a first pass over text to find the columns' types. It usually runs two plans,
because the shape is known only when the labels have been counted (`tensor/from_rows.py`). The first is `EncodeLabels`.
Each task codes labels in dictionaries, puts the coded rows aside, and writes the dictionaries as sorted runs when they
are full. The runs are cut into ranges of labels that fit, and each range is ranked by a task (`labels/numbering.py`).
The second plan has a `Tally` for each tensor, and reads the coded rows as positions. Tensors with values in the same
rows share a sort.

If all labels are known beforehand, as with given bins, the tallies are first planned over `PlaceRows`. That plan runs
if it needs no sort, and then nothing is put aside.
"""
