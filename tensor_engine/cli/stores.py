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
from tensor_engine.model import leading
from tensor_engine.runtime import format_size
from tensor_engine.storage import open_storage
from tensor_engine.store import Store, upkeep
from tensor_engine.tensor.ordering import order_axes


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


def _order_texts(tensor: te.SparseTensor) -> list[str]:
    """Return each further sort order that a stored tensor keeps, as the names of its leading axes joined by commas."""
    return [order if isinstance(order, str) else ",".join(order) for order in tensor.orders]


def _sort_axes(tensor: te.SparseTensor, order: Any) -> tuple[int, ...]:
    """Return the numbers of all the tensor's axes, starting with those that the sort order `order` names.

    The others follow in their usual order, so two ways to write one sort order give equal results.
    """
    return tuple(leading(order_axes(tensor, order), tensor.ndim))


@click.command()
@click.argument("store")
@click.option("--add", metavar="A[,B]", multiple=True, help="Also keep the entries sorted with these axes first.")
@click.option("--remove", metavar="A[,B]", multiple=True, help="Stop keeping this order.")
@options.with_engine
def orders(store: str, add: Sequence[str], remove: Sequence[str], engine: te.Engine) -> None:
    """Add and remove the further sort orders of a stored tensor, and list those that it then has."""
    tensor = te.open(store, engine=engine)
    # Each change is a commit of its own, so all are checked before the first is made.
    added = [order_axes(tensor, options.axes_of_order(text)) for text in add]
    removed = {_sort_axes(tensor, options.axes_of_order(text)): text for text in remove}
    for axes, text in removed.items():
        if axes not in [_sort_axes(tensor, order) for order in tensor.orders]:
            advice = f"Give {' or '.join(_order_texts(tensor))}" if tensor.orders else "It has none to remove"
            raise ValueError(f"The stored tensor has no further order {text}. {advice}.")
    for axes in removed:
        tensor = tensor.remove_order(axes)
    for axes in added:
        tensor = tensor.add_order(axes)
    for text in _order_texts(tensor):
        click.echo(text)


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
    """Delete replaced versions and the remains of failed writes, and say how much that freed."""
    freed = upkeep.vacuum(Store(open_storage(store, None)), older_than.total_seconds(), measures=True)
    if freed.versions or freed.files:
        counts = {"version": freed.versions, "data file": freed.files}
        removed = " and ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
        click.echo(f"Removed {removed}" + f", which freed {format_size(freed.nbytes)}" * bool(freed.nbytes) + ".")
    else:
        click.echo("Removed nothing. What was replaced or abandoned more recently than --older-than is kept.")
