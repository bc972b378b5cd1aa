"""Options that several commands share."""

import functools
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import click

import tensor_engine as te
from tensor_engine.errors import import_extra


def integers(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    """A callback for a list such as 100,200 or 100x200."""
    try:
        return None if text is None else tuple(map(int, re.split(r"[,x\s]+", text.strip("()[], "))))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not integers between commas, such as 100,200.") from None


def number(text: str) -> int | float | str:
    """Text that is no number stays as it is, such as a date or a duration."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def column(text: str) -> str | int:
    """A column's name, or else its position."""
    return int(text) if re.fullmatch(r"-?\d+", text.strip()) else text.strip()


def columns(context: click.Context, parameter: click.Parameter, text: str | None) -> list[str | int] | None:
    return None if text is None else list(map(column, text.split(",")))


def _in_options(message: str) -> str:
    """A message of the library, with the options in place of the arguments that it names."""
    return re.sub(r"(?<= )(columns|axes|memory)=(?:'(.*?)')?", lambda m: f"--{m[1]} {m[2] or ''}".strip(), message)


def with_engine(command: Callable[..., None]) -> Callable[..., None]:
    """Add the engine's options. The command gets an open `engine` in their place."""

    @click.option("--memory", metavar="SIZE", help="The memory budget, such as 512MiB.  [default: 1GiB]")
    @click.option("--scratch", metavar="FOLDER", help="Where spills go.  [default: the temporary folder]")
    @click.option("--resume", is_flag=True, help="Keep finished work in --scratch, and skip it when run again.")
    @click.option("--workers", type=click.IntRange(1), help="Threads.  [default: the usable cores]")
    @click.option("--scheduler", metavar="ADDRESS", help="Run on the dask cluster whose scheduler is here.")
    @click.option("--progress/--no-progress", default=None, help="Show each phase.  [default: on a terminal]")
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
            except (te.CoordinateError, te.BudgetError) as error:
                error.args = (_in_options(str(error)),)
                raise

    return run
