"""The commands sort, join and gather."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import click

import tensor_engine as te
from tensor_engine.api import replacing
from tensor_engine.cli import options
from tensor_engine.formats import result_arrays
from tensor_engine.runtime import DriverShare, Output, kept_output
from tensor_engine.storage import as_file, whole_file, whole_folder


def _arrays(item: Any) -> list[Any]:
    members = item if isinstance(item, tuple) else [item]
    return [array for member in members for array in (member.values() if isinstance(member, dict) else [member])]


def _write(stream: te.Stream, output: str, overwrite: bool, group: bool, engine: te.Engine) -> None:
    with kept_output(engine, None if output == "-" else output, None, overwrite) as kept:
        _write_as_named(stream, output, kept, group, engine)


def _write_as_named(stream: te.Stream, output: str, kept: Output, group: bool, engine: te.Engine) -> None:
    form, overwrite = stream._form, kept.overwrite
    suffix = ".csv" if output == "-" else os.path.splitext(output.rstrip("/"))[1].lower()
    single = "values" if suffix == ".zarr" else "value"
    names = [result_arrays.COORDS] * bool(form.space) + list(form.names or [single] * len(form.schema.columns))

    def write(writer: Callable[..., None], target: Any) -> None:
        with stream:
            writer(target, names, form.arrays(form.schema.empty()), map(_arrays, stream), engine.memory)

    if suffix == ".zarr":
        with whole_folder(as_file(output), overwrite, partial(result_arrays.is_zarr_result, names=names)) as folder:
            write(partial(result_arrays.write_zarr, as_group=group), folder)
    elif suffix in (".parquet", ".pq"):
        table = stream._named_table(None)
        if overwrite and not kept.is_from_earlier_attempt:
            replacing.check_columns(as_file(output), table.schema.names)
        table._write_parquet(output, overwrite, None, DriverShare.BOOKKEEPING.of(engine.memory))
    elif suffix == ".csv":
        from tensor_engine.formats import result_tables  # pyarrow is slow to load.

        with nullcontext(sys.stdout.buffer) if output == "-" else whole_file(as_file(output), overwrite) as file:
            if output != "-" and not kept.is_from_earlier_attempt:
                written = result_tables.headings(names, form.arrays(form.schema.empty()))
                replacing.check_columns(as_file(output), written)
            write(result_tables.write_csv, file)
    else:
        raise click.BadParameter(f"{output} must end in .parquet, .zarr or .csv.", param_hint="-o")


def _job_command(command: Callable[..., None]) -> click.Command:
    """Make a command of a function, with the argument and the options that sort, join and gather share."""
    for decorate in (
        click.option("--group", is_flag=True, help="Write a zarr group even for a single array, as xarray needs."),
        options.with_engine,
        options.with_text_options,
        click.option("--overwrite", is_flag=True, help="Replace the output if it exists."),
        click.option(
            "--columns", metavar="A,B,...", callback=options.columns, help="The columns that hold the coordinates."
        ),
        click.option(
            "-o", "--output", default="-", help="The .parquet, .zarr or .csv path to write.  [default: CSV on stdout]"
        ),
        click.argument("coords"),
    ):
        command = decorate(command)
    return click.command()(command)


def _split_name(text: str) -> tuple[str | None, str]:
    """Split NAME=PATH into its name and path. The name is None if `text` has none or is an existing path."""
    found = None if os.path.exists(text) else re.fullmatch(r"(\w+)=(.+)", text)
    return (found[1], found[2]) if found else (None, text)


def _open_sources(sources: Sequence[str], decode: bool | None) -> Any:
    opened = {}
    for text in sources:
        given, path = _split_name(text)
        name = given or os.path.splitext(os.path.basename(path.rstrip("/")))[0]
        tensor = te.open_dense(path, decode=decode)
        if len(sources) == 1 and not given:
            return tensor
        if name in opened or name == result_arrays.COORDS:
            raise click.BadParameter(f"The name {name} is taken. Name each source, as in other={path}.")
        opened[name] = tensor
    return opened


def _source_command(
    name: str, function: Callable[..., te.Stream], description: str, outside: list[str]
) -> click.Command:
    """Return the subcommand `name`, which reads dense arrays at given points by calling `function`.

    `description` is its help text, and `outside` has the choices for --outside.
    """

    @click.option(
        "--axes",
        metavar="I,J,...",
        callback=options.integers,
        help="The axis of the source that each column of COORDS indexes.",
    )
    @click.option(
        "--decode/--no-decode", default=None, help="Whether to decode by the CF conventions.  [default: decode]"
    )
    def command(
        sources: Sequence[str], decode: bool | None, output: str, overwrite: bool, group: bool, **settings: Any
    ) -> None:
        if output != "-" and as_file(output.rstrip("/")) in [
            as_file(_split_name(text)[1].rstrip("/")) for text in sources
        ]:
            raise click.BadParameter(f"{output} is an input. Choose another name.", param_hint="-o")
        _write(function(_open_sources(sources, decode), **settings), output, overwrite, group, settings["engine"])

    made = _job_command(command)
    made.params.insert(0, click.Argument(["sources"], nargs=-1, required=True, metavar="[NAME=]SOURCE..."))
    made.params += [
        click.Option(
            ["--outside"],
            type=click.Choice(outside),
            default="raise",
            help="What to do with points outside the source.  [default: raise]",
        ),
        click.Option(
            ["--fill-value"],
            metavar="VALUE",
            type=options.number,
            help="The value for such points with --outside fill.  [default: NaN]",
        ),
    ]
    made.name, made.help = name, description
    return made


@_job_command
@click.option("--shape", required=True, metavar="N,M,...", callback=options.integers, help="The size of each axis.")
def sort(output: str, overwrite: bool, group: bool, **settings: Any) -> None:
    """Write the distinct points of COORDS in row-major order."""
    _write(te.sorted_coords(**settings), output, overwrite, group, settings["engine"])


join = _source_command(
    "join",
    te.sorted_values,
    "Write the distinct points of COORDS in order, with each SOURCE's values.",
    ["raise", "fill", "drop"],
)
gather = _source_command(
    "gather", te.gather, "Write each SOURCE's values at COORDS, in input order.", ["raise", "fill"]
)
gather.params.append(
    click.Option(
        ["--window"], metavar="N,M,...", callback=options.integers, help="Take a box of this shape at each point."
    )
)
