"""The ``tensor-engine`` command."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import click

import tensor_engine as te
from tensor_engine.cli import compiling, convert, demo, jobs, sample, stores

COMMANDS = [jobs.sort, jobs.join, jobs.gather, sample.sample, stores.info, stores.verify, stores.vacuum, demo.demo]
COMMANDS += [compiling.compile_kernels, convert.convert, convert.plot, stores.orders]


@click.group(commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(te.__version__, prog_name="tensor-engine")
def group() -> None:
    """Sort, join and store sparse tensors that are larger than memory."""


def _terminate(number: int, frame: Any) -> NoReturn:
    raise SystemExit(128 + number)  # Unwinding the stack removes scratch space and unfinished output.


def _describe(error: Exception) -> str:
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f": {error.filename}" if error.filename else "")
    return str(error) or type(error).__name__


def _show_warning(message: Warning | str, *where: Any) -> None:
    click.echo(f"tensor-engine: warning: {' '.join(str(message).split())}", err=True)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status.

    A warning is printed as one line, and so is an error unless TENSOR_ENGINE_TRACEBACK is set.
    """
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            group.main(arguments, "tensor-engine", standalone_mode=False)
    except click.Abort:
        click.echo("tensor-engine: interrupted", err=True)
        return 128 + signal.SIGINT
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except Exception as error:
        if os.environ.get("TENSOR_ENGINE_TRACEBACK"):
            raise
        click.echo(f"tensor-engine: error: {' '.join(_describe(error).split())}", err=True)
        return getattr(error, "exit_code", 1)
    return 0


def main() -> NoReturn:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _terminate)
    sys.exit(run())
