"""The commands that look after stored tensors."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import click
from dask.utils import parse_timedelta

import tensor_engine as te
from tensor_engine.cli import options
from tensor_engine.labels import Axis, describe, has_names


def _json_number(value: Any) -> Any:
    """Return a number in a form that JSON can hold. NaN, infinities and complex numbers are written as zarr does."""
    if isinstance(value, complex):
        return [_json_number(value.real), _json_number(value.imag)]
    return value if math.isfinite(value) else json.dumps(value)


def _axis_facts(dim: str, axis: Axis, size: int) -> dict[str, Any]:
    kinds = " x ".join(kind for _, kind in axis.labels.summary) if axis.labels else None
    return {
        "name": dim,
        "size": size,
        "labels": kinds,
        "annotations": dict(axis.annotations.summary if axis.annotations else ()),
    }


@click.command()
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--version", type=int, help="The version to describe.  [default: the newest]")
@options.with_engine
def info(store: str, as_json: bool, version: int | None, engine: te.Engine) -> None:
    """Describe a stored tensor."""
    tensor = te.open(store, version=version, engine=engine)
    snapshot = tensor._snapshot
    assert snapshot
    manifest = snapshot.manifest
    facts = {
        "shape": tensor.shape,
        "dtype": tensor.dtype.name,
        "fill_value": _json_number(tensor.fill_value.item()),
        "nnz": tensor.nnz,
        "version": tensor.version,
        "oldest_version": snapshot.store.versions()[0],
        "committed": datetime.fromtimestamp(manifest.time, UTC).isoformat(timespec="seconds"),
        "layers": len(manifest.layers),
        "orders": tensor.orders,
    }
    axes = list(zip(tensor.dims, tensor._axes, tensor.shape, strict=True)) if has_names(tensor._axes) else []
    if as_json:
        click.echo(json.dumps(facts | ({"axes": [_axis_facts(*each) for each in axes]} if axes else {})))
        return
    facts["orders"] = ", ".join(map(repr, tensor.orders)) or "none"
    lines = [f"{name:15} {fact}" for name, fact in facts.items()]
    for place, (dim, axis, size) in enumerate(axes):
        names = ", ".join(map(repr, axis.annotation_names))
        details = [f"{dim!r}: {size:,}", describe(Axis(dim, axis.labels)), names and f"annotations {names}"]
        lines.append(f"{f'axis {place}':15} {'; '.join(filter(None, details))}")
    click.echo("\n".join(lines))


@click.command()
@click.argument("store")
@options.with_engine
def verify(store: str, engine: te.Engine) -> None:
    """Check every file of a stored tensor."""
    te.verify(store, engine=engine)
    click.echo("ok")


@click.command()
@click.argument("store")
@click.option("--add", metavar="A[,B]", multiple=True, help="Also keep the entries sorted with these axes first.")
@click.option("--remove", metavar="A[,B]", multiple=True, help="Stop keeping this order.")
@options.with_engine
def orders(store: str, add: Sequence[str], remove: Sequence[str], engine: te.Engine) -> None:
    """Add and remove the further sort orders of a stored tensor, and list those that it then has."""
    tensor = te.open(store, engine=engine)
    for text in remove:
        tensor = tensor.remove_order(options.axes_of_order(text))
    for text in add:
        tensor = tensor.add_order(options.axes_of_order(text))
    for order in tensor.orders:
        click.echo(order if isinstance(order, str) else ",".join(order))


def _duration(context: click.Context, parameter: click.Parameter, text: str) -> timedelta:
    # A bare 7 could be meant as days, and would be taken as seconds. 7M could be months, and would be minutes.
    if re.fullmatch(r"0|[0-9.]+ ?(?!M$)[a-zA-Z]+", text):
        with suppress(KeyError, ValueError, OverflowError):
            return timedelta(seconds=parse_timedelta(text))
    raise click.BadParameter(f"{text!r} is not a time such as 7d, 12h or 0s.")


@click.command()
@click.argument("store")
@click.option(
    "--older-than",
    default="1d",
    show_default=True,
    callback=_duration,
    metavar="TIME",
    help="Delete only what was replaced or abandoned at least this long ago, such as 12h.",
)
def vacuum(store: str, older_than: timedelta) -> None:
    """Delete replaced versions and the remains of failed writes."""
    te.vacuum(store, older_than=older_than)
