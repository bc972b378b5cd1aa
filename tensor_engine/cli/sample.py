"""The command that samples gridded data."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import click

import tensor_engine as te
from tensor_engine.api import replacing
from tensor_engine.cli import options
from tensor_engine.runtime import is_unfinished_output, kept_output
from tensor_engine.storage import as_file, whole_file


def _items(texts: Sequence[str]) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",")]


def _by_dimension(convert: Callable[[str], Any], context: click.Context, parameter: Any, texts: Sequence[str]) -> Any:
    """Parse a repeated option that is one value for all dimensions, or DIM=VALUE for some of them.

    Return the value or a dict by dimension, with each value passed through `convert`, or None if nothing was given.
    """
    pairs = [item.partition("=") for item in _items(texts)]
    if len(pairs) == 1 and not pairs[0][1]:
        return convert(pairs[0][0])
    if not all(mark for _, mark, _ in pairs):
        raise click.BadParameter("Give one value, or DIM=VALUE for each dimension.")
    return {dim: convert(value) for dim, _, value in pairs} or None


def _on(context: click.Context, parameter: Any, texts: Sequence[str]) -> dict[str, str | None] | list[str] | None:
    """Parse --on into the argument `on` of `te.sample`.

    Names alone give a list of the only dimensions to match. With any DIM=COLUMN, the result is a dict that adds to the
    matches by name. In it, DIM= without a column takes that dimension whole.
    """
    items = [item.partition("=") for item in _items(texts)]
    if not any(mark for _, mark, _ in items):
        return [dim for dim, _, _ in items] or None
    return {dim: (column or None) if mark else dim for dim, mark, column in items}


def _write(table: te.TableStream, output: str, overwrite: bool) -> None:
    from tensor_engine.formats import result_tables  # pyarrow is slow to load.

    is_csv = output == "-" or output.lower().endswith(".csv")
    if overwrite and output != "-" and not is_unfinished_output(table._engine, as_file(output)):
        replacing.check_columns(
            as_file(output), result_tables.table_headings(table.schema) if is_csv else table.schema.names
        )
    if not is_csv:
        table.to_parquet(output, overwrite=overwrite)
        return
    with (
        table,
        kept_output(table._engine, None if output == "-" else output, None, overwrite) as kept,
        nullcontext(sys.stdout.buffer) if output == "-" else whole_file(as_file(output), kept.overwrite) as file,
    ):
        result_tables.write_table_csv(file, table.schema, table)


_amounts = partial(
    click.option, multiple=True, metavar="[DIM=]AMOUNT,...", callback=partial(_by_dimension, options.number)
)


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.argument("points")
@click.option("-o", "--output", default="-", help="The .parquet or .csv path to write.  [default: CSV on stdout]")
@click.option(
    "--on",
    multiple=True,
    metavar="DIM=COLUMN,...",
    callback=_on,
    help="The column of POINTS for each dimension.  [default: by name]",
)
@click.option(
    "--method",
    multiple=True,
    metavar="[DIM=]NAME,...",
    callback=partial(_by_dimension, str),
    help="How to match points to the grid: nearest, linear or exact.  [default: nearest]",
)
@_amounts("--tolerance", help="How far a point may be from the grid, as in time=30min,lat=0.5 or distance=25 in km.")
@_amounts("--period", help="The length after which an axis repeats, as in lon=360.")
@click.option(
    "--outside",
    type=click.Choice(["raise", "fill", "drop"]),
    default="raise",
    help="What to do with rows outside the grid.  [default: raise]",
)
@click.option("--decode/--no-decode", default=True, help="Whether to decode by the CF conventions.  [default: decode]")
@click.option("--variables", multiple=True, metavar="A,B,...", help="The variables to sample.  [default: all]")
@options.with_text_options
@options.with_type_options
@click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
@options.with_engine
def sample(
    sources: Sequence[str],
    points: str,
    output: str,
    overwrite: bool,
    method: Any,
    variables: Sequence[str],
    **settings: Any,
) -> None:
    """Write the rows of POINTS with the values of the gridded SOURCE at their times and places.

    SOURCE is a zarr group or a netCDF file, several of those, or a glob pattern. POINTS is a Parquet or CSV file.
    """
    if output != "-" and os.path.splitext(output.rstrip("/"))[1].lower() not in (".parquet", ".pq", ".csv"):
        raise click.BadParameter(f"{output} must end in .parquet or .csv.", param_hint="-o")
    if output != "-" and as_file(output.rstrip("/")) in [as_file(path.rstrip("/")) for path in sources]:
        raise click.BadParameter(f"{output} is an input. Choose another name.", param_hint="-o")
    table = te.sample(sources, points, method=method or "nearest", variables=_items(variables) or None, **settings)
    _write(table, output, overwrite)
