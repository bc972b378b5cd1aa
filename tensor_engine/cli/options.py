"""Options that several commands share."""

import functools
import re
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import click

import tensor_engine as te
from tensor_engine.errors import import_extra


def integers(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    """Parse an option such as 100,200 or 100x200 into a tuple of integers."""
    try:
        return None if text is None else tuple(map(int, re.split(r"[,x\s]+", text.strip("()[], "))))
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is not a list of integers. Separate them with commas, as in 100,200."
        ) from None


def number(text: str) -> int | float | str:
    """Parse text as an int or a float. Other text, such as a date or a duration, is returned unchanged."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def column(text: str) -> str | int:
    """Parse text as a column's position if it is an integer, and else as a column's name."""
    return int(text) if re.fullmatch(r"-?\d+", text.strip()) else text.strip()


def columns(context: click.Context, parameter: click.Parameter, text: str | None) -> list[str | int] | None:
    return None if text is None else list(map(column, text.split(",")))


def axes_of_order(text: str) -> tuple[str | int, ...]:
    """Return the axes that come first in a stored order, from their names or numbers between commas."""
    return tuple(map(column, text.split(",")))


_TYPES = {"str": str, "int": int, "float": float, "bool": bool}
_TEXT_OPTIONS = [
    click.option(
        "--delimiter",
        type=lambda text: text.replace("\\t", "\t"),
        metavar="CHARACTERS",
        help="The characters between the cells of a table in text.",
    ),
    click.option("--encoding", metavar="NAME", help="The encoding of a text file, such as cp932."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option(
        "--header/--no-header", default=None, help="Whether a table's first row holds the names of its columns."
    ),
    click.option("--skip-rows", type=click.IntRange(0), help="The number of lines to skip above a table."),
]


def _types(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> dict[str, Any] | None:
    pairs = [text.partition("=") for text in texts]
    if not all(mark for _, mark, _ in pairs):
        raise click.BadParameter("Give a column with its type or format, such as user=str or day=%d/%m/%Y.")
    return {name: _TYPES.get(kind, kind) for name, _, kind in pairs} or None


def with_text_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that say how a table in text is laid out."""
    for decorate in reversed(_TEXT_OPTIONS):
        command = decorate(command)
    return command


def with_type_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a click command with --types and --timezone, which say how to read the values in a table's columns."""
    zone = click.option("--timezone", metavar="NAME", help="The time zone of a table's times, such as Asia/Tokyo.")
    types = click.option(
        "--types",
        metavar="A=TYPE",
        multiple=True,
        callback=_types,
        help="The type or date format of a column, as in user=str or day=%d/%m/%Y.",
    )
    return zone(types(command))


def _as_flag(flags: Collection[str], found: re.Match[str]) -> str:
    name, setting = found[1], found[2] or ""
    if name not in flags:
        return found[0]
    flag = "from" if name == "format" else name.replace("_", "-")
    if setting in ("True", "False"):
        return f"--{'no-' * (setting == 'False')}{flag}"
    if setting.startswith("{"):
        setting = shlex.quote(re.sub(r"""['"{}]|(?<=,) """, "", setting.replace(": None", "=").replace(": ", "=")))
    elif setting.startswith(("(", "[")):
        setting = shlex.quote(re.sub(r"""['"]|(?<=,) """, "", setting[1:-1]))
    elif setting.startswith(("'", '"')):
        setting = shlex.quote(setting[1:-1])
    return f"--{flag} {setting}".strip()


def in_flags(message: str) -> str:
    """Rewrite an error message for the command line, so that an argument such as ``fill_value=0`` reads --fill-value 0.

    Only the arguments that the running command has an option for are changed.
    """
    flags = {str(each.name) for each in click.get_current_context().command.params if isinstance(each, click.Option)}
    argument = r"""(?<=\s)(\w+)=(\{.*?\}|\[.*?\]|\([\w', ]+\)|'.*?'|".*?"|-?\w+)?"""
    return re.sub(argument, functools.partial(_as_flag, flags), message).replace('or "drop"', "or drop")


def with_engine(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a click command with the options that set up an engine, such as --memory and --workers.

    The command gets an open `engine` in their place. Its errors are reworded to name options, not Python arguments.
    """

    @click.option("--memory", metavar="SIZE", help="The memory budget, such as 512MiB.  [default: 1GiB]")
    @click.option(
        "--scratch", metavar="FOLDER", help="The folder for temporary files.  [default: the temporary folder]"
    )
    @click.option("--resume", is_flag=True, help="Keep finished work in --scratch, and skip it when run again.")
    @click.option("--workers", type=click.IntRange(1), help="The number of threads.  [default: up to all cores]")
    @click.option("--scheduler", metavar="ADDRESS", help="Run on the dask cluster whose scheduler has this address.")
    @click.option(
        "--progress/--no-progress", default=None, help="Show the progress of each phase.  [default: on a terminal]"
    )
    @functools.wraps(command)
    def run(memory: str | None, scheduler: str | None, progress: bool | None, **options: Any) -> None:
        settings = {name: options.pop(name) for name in ("scratch", "workers", "resume")}
        settings["progress"] = sys.stderr.isatty() if progress is None else progress
        if memory is not None:
            settings["memory"] = memory
        with ExitStack() as stack:
            if scheduler:
                settings["scheduler"] = stack.enter_context(
                    import_extra("distributed", "distributed").Client(scheduler)
                )
            try:
                command(engine=stack.enter_context(te.Engine(**settings)), **options)
            except (ValueError, TypeError, OverflowError, te.BudgetError) as error:
                if not isinstance(error, UnicodeError):
                    error.args = (in_flags(str(error)),)
                raise

    return run
