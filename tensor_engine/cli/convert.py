"""The commands that read and write the files of other tools."""

import os
import re
import shlex
from collections.abc import Callable
from typing import Any

import click

import tensor_engine as te
from tensor_engine.api import formats, reading, writing
from tensor_engine.api.files import suffix_of
from tensor_engine.cli import options
from tensor_engine.errors import import_extra
from tensor_engine.storage import File, as_file, open_storage, whole_file
from tensor_engine.store import Store
from tensor_engine.tensor import BuildOptions, Destination
from tensor_engine.tensor.spy import spy

_STORED = "stored"
#: Suffixes that promise a file of some other tool, which a stored tensor must not be taken for.
_FOREIGN = (
    *(".txt", ".dat", ".zip", ".npy", ".json", ".mat", ".xlsx", ".nc", ".pt", ".pkl", ".feather", ".arrow"),
    *(".svm", ".libsvm", ".svmlight"),
)
_FLAGS = (
    "index_base|value_column|columns|key|delimiter|decimal|header|skip_rows|encoding|shape|dtype|duplicates|fill_value"
)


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
            click.argument("source", metavar="IN"),
            click.option("--from", "format", type=click.Choice(list(reading.READABLE)), help="The input's format."),
            click.option("--shape", metavar="N,M,...", callback=options.integers, help="The size of each axis."),
            click.option("--index-base", metavar="0|1", callback=_bases, help="The first index, or one per axis."),
            click.option("--columns", metavar="A,B,...", callback=options.columns, help="The coordinates' columns."),
            click.option("--value-column", type=options.column, metavar="NAME", help="[default: the last]"),
            click.option("--no-value-column", is_flag=True, help="No column is a value: each row counts 1."),
            click.option("--key", help="The matrix of AnnData or MATLAB, a group, or a file in an archive."),
            click.option("--delimiter", type=lambda text: text.replace("\\t", "\t"), metavar="CHARACTERS"),
            click.option("--encoding", metavar="NAME", help="That of text, such as cp932."),
            click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
            click.option("--header/--no-header", default=None, help="Whether a table's first row has names."),
            click.option("--skip-rows", type=click.IntRange(0), help="The lines above a table."),
            click.option("--duplicates", default="sum", show_default=True, help="Or min, max, mean, first, error..."),
            click.option("--dtype", help="The type to store, such as float32."),
            click.option("--fill-value", metavar="NUMBER", callback=_number, help="The value of all other cells."),
        ]
    ):
        command = decorate(command)
    return command


def _as_flag(found: re.Match[str]) -> str:
    name, setting = found[1], found[2] or ""
    flag = "from" if name == "format" else name.replace("_", "-")
    if setting in ("True", "False"):
        return f"--{'no-' * (setting == 'False')}{flag}"
    if setting.startswith(("(", "[")):
        setting = shlex.quote(re.sub(r"['\"]|(?<=,) ", "", setting[1:-1]))
    return f"--{flag} {setting}".strip()


def _in_flags(message: str) -> str:
    """A message of the library, with this command's flags in place of the function's arguments."""
    return re.sub(rf"(?<=\s)(format|{_FLAGS})=(\[.*?\]|\([\d, ]+\)|'.*?'|\".*?\"|-?\w+)?", _as_flag, message)


def _read(source: str, place: Destination | None, engine: te.Engine, settings: dict[str, Any]) -> te.SparseTensor:
    if settings.pop("no_value_column"):
        if settings["value_column"] is not None:
            raise click.UsageError("Give --value-column or --no-value-column, but not both.")
        settings["value_column"] = False
    try:
        if place is None or formats.is_stored(source, None):
            tensor = te.read(source, engine=engine, **settings)
            return tensor if place is None else tensor._keep(place)
        building = BuildOptions(*map(settings.pop, ("duplicates", "dtype", "fill_value")))
        format = settings.pop("format")
        return formats.read_into(place, source, None, format, formats.make_request(building, **settings), building)
    except (ValueError, OverflowError) as error:
        raise click.ClickException(_in_flags(str(error))) from error


def _output_format(file: File) -> str:
    suffix, codec = suffix_of(file)
    format = writing.format_by_name(file)
    if format is None and (codec or suffix in _FOREIGN):
        raise click.BadParameter(f"The name {file.name} says no format that is written. Give --to.", param_hint="OUT")
    is_plain_zarr = suffix == ".zarr" and format == "anndata" and not file.name.lower().endswith(".anndata.zarr")
    return _STORED if format is None or is_plain_zarr else format


@click.command()
@_with_input
@click.argument("output", metavar="OUT")
@click.option("--to", type=click.Choice([_STORED, *reading.FORMATS]), help="The output's format.")
@click.option("--transpose", metavar="I,J,...", callback=options.integers, help="Put the axes in this order.")
@click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
@options.with_engine
def convert(
    source: str, output: str, to: str | None, transpose: Any, overwrite: bool, engine: te.Engine, **settings: Any
) -> None:
    """Convert between sparse files and stored tensors.

    OUT is written in the format of its suffix: .tns, .sptensor, .mtx, .ttx, .csv or .tsv (each also with .gz, .bz2,
    .xz or .zst), .parquet, .npz, .h5ad or .anndata.zarr (AnnData), .h5 or .binsparse.zarr (binsparse). With any other
    name, such as x.tensor or x.zarr, it is a stored tensor.
    """
    file = as_file(output)
    to = to or _output_format(file)
    place = Destination(engine, Store(open_storage(output)), overwrite) if to == _STORED else None
    if not place and not overwrite and file.is_file():  # before the input is read
        raise FileExistsError(f"{file} already exists. Choose another name, or give --overwrite.")
    tensor = _read(source, None if transpose else place, engine, settings)
    if transpose:
        tensor = tensor.transpose(transpose)
        tensor = tensor._keep(place) if place else tensor
    if not place:
        te.write(tensor, output, format=to, overwrite=overwrite)


@click.command()
@_with_input
@click.argument("picture", required=False)
@click.option("-o", "--output", metavar="PICTURE", help="A .png, .svg or .pdf path.  [default: IN's name with .png]")
@click.option("--axes", metavar="I,J", callback=options.integers, help="Down and across.  [default: 0,1]")
@click.option("--bins", default=256, show_default=True, help="The most ranges that an axis is cut into.")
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
    """Draw the density of a file or stored tensor over two axes."""
    figure = import_extra("matplotlib.figure", "plot").Figure(layout="constrained")
    file = as_file(output or picture or as_file(source).name.partition(".")[0] + ".png")
    if (kind := os.path.splitext(file.name)[1][1:].lower()) not in figure.canvas.get_supported_filetypes():
        raise click.BadParameter(f"{file.name} must end in .png, .svg or .pdf.", param_hint="-o")
    with whole_file(file, overwrite) as stream:
        spy(_read(source, None, engine, settings), axes=axes, bins=bins, ax=figure.subplots())
        figure.savefig(stream, format=kind, dpi=150)
    click.echo(str(file))
