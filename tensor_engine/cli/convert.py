"""The commands that read and write the files of other tools."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

import tensor_engine as te
from tensor_engine.api import formats, writing
from tensor_engine.cli import options
from tensor_engine.errors import import_extra
from tensor_engine.formats import registry
from tensor_engine.formats.signatures import suffix_of
from tensor_engine.labels import JOINS, unnamed
from tensor_engine.runtime import is_unfinished_output
from tensor_engine.storage import File, as_file, open_storage, whole_file
from tensor_engine.store import Store
from tensor_engine.tables.options import TextKeywords
from tensor_engine.tensor import BuildOptions, Destination
from tensor_engine.tensor.ordering import orders_to_save

_STORED = "stored"
_SUFFIXES = ", ".join(suffix for each in registry.writable() for suffix in each.suffixes if suffix != ".zarr")
#: These suffixes belong to the files of other tools, so a stored tensor must not be given such a name.
_FOREIGN = ".txt", ".dat", ".zip", ".json", ".mat", ".xlsx", ".nc", ".pt", ".pkl", ".feather", ".arrow"
_TABLE_OPTIONS = "dims", "bins", "unknown", "period", "shared", "skipna", "timezone", "types"


def _bases(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    bases = options.integers(context, parameter, text)
    return bases[0] if bases and len(bases) == 1 else bases


def _number(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    for kind in int, float, complex:
        try:
            return None if text is None else kind(text)
        except ValueError:
            continue
    raise click.BadParameter(f"{text!r} is not a number.")


def _with_input(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in reversed(
        [
            click.option(
                "--from",
                "format",
                type=click.Choice(list(registry.FORMATS)),
                help="The input's format.  [default: detected]",
            ),
            click.option("--shape", metavar="N,M,...", callback=options.integers, help="The size of each axis."),
            click.option(
                "--index-base",
                metavar="0|1",
                callback=_bases,
                help="The number that indices start at, for all axes or for each.",
            ),
            click.option(
                "--columns", metavar="A,B,...", callback=options.columns, help="The columns that hold the coordinates."
            ),
            click.option(
                "--value-column",
                type=options.column,
                metavar="NAME",
                help="The column that holds the values.  [default: the last]",
            ),
            click.option("--no-value-column", is_flag=True, help="Read no values, and count each row as 1."),
            click.option(
                "--key",
                help="What to read from the input: a matrix of AnnData or MATLAB, a group, or a file in an archive.",
            ),
            click.option(
                "--duplicates",
                default="sum",
                show_default=True,
                help="How to combine values for the same cell, such as sum, min, max, mean, first or error.",
            ),
            click.option("--dtype", help="The type to store, such as float32."),
            click.option(
                "--fill-value", metavar="NUMBER", callback=_number, help="The value of the cells that are not stored."
            ),
        ]
    ):
        command = decorate(command)
    return options.with_text_options(command)


def _names(context: click.Context, parameter: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def _order(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    has_names = re.search(r"[^\d\s,x()\[\]-]", text or "")
    return (options.columns if has_names else options.integers)(context, parameter, text)


def _bins(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> dict[str, Any]:
    bins: dict[str, Any] = {}
    for dim, mark, text in (each.partition("=") for each in texts):
        if not mark:
            raise click.BadParameter(
                f"{dim!r} has no bins. Give a column with its bins, such as day=1D or age=0,18,65."
            )
        try:
            bins[dim] = [_number(context, parameter, edge) for edge in text.split(",")] if "," in text else text
        except click.BadParameter:
            bins[dim] = text.split(",")
    return bins


def _periods(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> dict[str, Any]:
    return {dim: _number(context, parameter, text) for dim, _, text in (each.partition("=") for each in texts)}


def _read(source: str, place: Destination | None, engine: te.Engine, settings: dict[str, Any]) -> te.SparseTensor:
    if settings.pop("no_value_column"):
        if settings["value_column"] is not None:
            raise click.UsageError("Give --value-column or --no-value-column, but not both.")
        settings["value_column"] = False
    if place is None or formats.is_stored(source, None):
        tensor = te.read(source, engine=engine, **settings)
        tensor = tensor if settings.get("labels", True) else tensor._like(tensor._node, unnamed(tensor.ndim))
        return tensor if place is None else tensor._keep(place)
    building = BuildOptions(*map(settings.pop, ("duplicates", "dtype", "fill_value")))
    format = settings.pop("format")
    return formats.read_into(place, source, None, format, formats.make_request(building, **settings), building)


def _from_table(
    sources: Sequence[str], table: dict[str, Any], store: str | None, engine: te.Engine, settings: dict[str, Any]
) -> te.SparseTensor:
    building = {
        name: value for name in ("duplicates", "dtype", "fill_value") if (value := settings.pop(name)) is not None
    }
    building |= {name: settings.pop(name) for name in TextKeywords.__annotations__}
    values, _ = settings.pop("value_column"), settings.pop("no_value_column")
    if given := [name for name, value in settings.items() if value is not None and name != "labels"]:
        raise click.UsageError(
            options.in_flags(f"With --dims the table is read by its header, so leave {given[0]}= out.")
        )
    return te.from_table(list(sources), values=values, **table, **building, store=store, engine=engine)


def _concatenate_inputs(
    sources: Sequence[str], tensors: Sequence[te.SparseTensor], axis: Any, join: str | None, keys: Any
) -> te.SparseTensor:
    """Concatenate `tensors`, which were read from the files `sources`, along `axis`, which is the first by default.

    An annotation "source" records which of `keys` each position came from. Without `keys`, the files' names serve, but
    only if they differ, and if in each tensor that axis has labels or annotations but none called "source".
    """
    axis = 0 if axis is None else axis
    own = [tensor._axes[tensor._axis(axis)] for tensor in tensors]
    if keys is None and all(each.has_tables and "source" not in each.annotation_names for each in own):
        stems = [as_file(source).name.partition(".")[0] for source in sources]
        keys = next((names for names in (stems, list(sources)) if len(set(names)) == len(names)), None)
    # Labels are always read if the files have any, so files without them can only be matched by position.
    return te.concatenate(tensors, axis, join=join if any(t.labels for t in tensors) else None, keys=keys)


def _output_format(file: File) -> str:
    suffix, codec = suffix_of(file)
    if format := registry.by_suffix(file, registry.writable()):
        return _STORED if writing.is_plain_zarr(file) else format.name
    if codec or suffix in _FOREIGN or registry.by_suffix(file, list(registry.FORMATS.values())):
        raise click.BadParameter(
            f"The suffix of {file.name} does not name a format that can be written. Choose one with --to.",
            param_hint="OUT",
        )
    return _STORED


@click.command()
@click.argument("source", metavar="IN...", nargs=-1, required=True)
@_with_input
@click.argument("output", metavar="OUT")
@click.option(
    "--to",
    type=click.Choice([_STORED, *(each.name for each in registry.writable())]),
    help=f"The output's format. By default the suffix decides: {_SUFFIXES}.",
)
@click.option("--transpose", metavar="I,J,...", callback=_order, help="Put the axes in this order.")
@click.option("--order", metavar="A[,B]", multiple=True, help="Also store the entries sorted with these axes first.")
@click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
@click.option("--labels/--no-labels", default=True, help="Keep the names and annotations that the input has.")
@click.option("--var-names", metavar="COLUMN", help="The column that labels the genes, such as gene_ids.")
@click.option(
    "--carry", is_flag=True, help="When converting AnnData to AnnData, also copy members such as layers and obsm."
)
@click.option(
    "--axis",
    type=options.column,
    metavar="NAME",
    help="The axis along which several inputs are concatenated.  [default: 0]",
)
@click.option(
    "--join", type=click.Choice(JOINS), help="How to match the other axes of several inputs if their labels differ."
)
@click.option(
    "--keys",
    metavar="A,B,...",
    callback=_names,
    help="The name of each input in the annotation 'source'.  [default: the file names]",
)
@click.option("--dims", metavar="A,B,...", callback=_names, help="Build from a table, with these columns as axes.")
@click.option(
    "--bins",
    metavar="A=BINS",
    multiple=True,
    callback=_bins,
    help="With --dims, cut a column into bins, as in day=1D or age=0,18,65.",
)
@click.option(
    "--unknown", type=click.Choice(["raise", "drop"]), help="With --dims, what to do with rows outside the bins."
)
@click.option(
    "--period",
    metavar="A=LENGTH",
    multiple=True,
    callback=_periods,
    help="With --dims, the length after which a column repeats, as in lon=360.",
)
@click.option(
    "--shared", metavar="A,B,...", callback=_names, help="With --dims, the columns that share one set of labels."
)
@click.option("--skipna", is_flag=True, help="With --dims, leave out rows that lack a label or their value.")
@options.with_type_options
@options.with_engine
def convert(
    source: Sequence[str],
    output: str,
    to: str | None,
    transpose: Any,
    order: Sequence[str],
    overwrite: bool,
    engine: te.Engine,
    **settings: Any,
) -> None:
    """Convert between sparse files and stored tensors.

    OUT is written in the format that its suffix or --to names. The name of a text file may also end in .gz, .bz2, .xz
    or .zst. A suffix of another tool's files, such as .txt or .mat, is refused without --to. With any other name, such
    as x.tensor or x.zarr, OUT becomes a stored tensor.

    Several inputs are concatenated, with their other axes matched by label. With --dims, the inputs are one table whose
    columns hold labels, and each row counts 1 unless --value-column is given.
    """
    file = as_file(output)
    to = to or _output_format(file)
    place = Destination(engine, Store(open_storage(output)), overwrite) if to == _STORED else None
    # This is checked before the input is read, which may take long.
    if not (place or overwrite or is_unfinished_output(engine, file)) and file.is_file():
        raise FileExistsError(f"{file} already exists. Choose another name, or give --overwrite.")
    table = {name: given for name in _TABLE_OPTIONS if (given := settings.pop(name))}
    axis, join, keys, carry = map(settings.pop, ("axis", "join", "keys", "carry"))
    if table and "dims" not in table:
        raise click.UsageError(f"--{next(iter(table))} is for building from a table. Give its axes with --dims.")
    if carry and (to != "anndata" or len(source) > 1):
        raise click.UsageError("--carry needs one AnnData input and an AnnData output. Leave it out.")
    if order and not place:
        raise click.UsageError("--order is for an output that is a stored tensor. Leave it out.")
    is_direct = place is not None and not (transpose or order)  # The entries are stored as they are sorted.
    if table:
        is_direct &= not overwrite
        tensor = _from_table(source, table, output if is_direct else None, engine, settings)
    else:
        is_direct &= len(source) == 1 and keys is None
        tensors = [_read(each, place if is_direct else None, engine, dict(settings)) for each in source]
        tensor = (
            tensors[0] if len(source) == 1 and keys is None else _concatenate_inputs(source, tensors, axis, join, keys)
        )
    tensor = tensor.transpose(transpose) if transpose else tensor
    if not place:
        te.write(tensor, output, format=to, overwrite=overwrite, carry=source[0] if carry else None)
    elif not is_direct:
        place.orders = orders_to_save(tensor, list(map(options.axes_of_order, order)) or None)
        tensor._keep(place)


@click.command()
@click.argument("source", metavar="IN")
@_with_input
@click.argument("picture", required=False)
@click.option(
    "-o", "--output", metavar="PICTURE", help="The .png, .svg or .pdf file to write.  [default: IN's name with .png]"
)
@click.option(
    "--axes", metavar="I,J", callback=_order, help="The axes that run down and across the picture.  [default: 0,1]"
)
@click.option("--bins", default=256, show_default=True, help="The maximum number of bins on each axis.")
@click.option("--overwrite", is_flag=True, help="Replace the picture if it exists.")
@options.with_engine
def plot(
    source: str,
    picture: str | None,
    output: str | None,
    axes: Any,
    bins: int,
    overwrite: bool,
    engine: te.Engine,
    **settings: Any,
) -> None:
    """Draw where the entries of a file or stored tensor lie, as their density over two axes."""
    figure = import_extra("matplotlib.figure", "plot").Figure(layout="constrained")
    file = as_file(output or picture or as_file(source).name.partition(".")[0] + ".png")
    if (kind := os.path.splitext(file.name)[1][1:].lower()) not in figure.canvas.get_supported_filetypes():
        raise click.BadParameter(f"{file.name} must end in .png, .svg or .pdf.", param_hint="-o")
    with whole_file(file, overwrite) as stream:
        _read(source, None, engine, settings).spy(axes=axes, bins=bins, ax=figure.subplots())
        figure.savefig(stream, format=kind, dpi=150)
    click.echo(str(file))
