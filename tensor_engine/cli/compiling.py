"""The command that compiles the kernels ahead of time."""

import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import click

import tensor_engine as te
from tensor_engine import notes
from tensor_engine.cli.rehearsals import BUDGETS, REHEARSALS, SHAPES, Case

_DTYPES = "float32", "float64", "int32", "int64"


@click.command("compile")
@click.argument("jobs", nargs=-1, type=click.Choice(list(REHEARSALS)))
@click.option(
    "--dtype",
    "dtypes",
    multiple=True,
    type=click.Choice([*_DTYPES, "int8", "int16", "uint8", "uint16", "uint32", "uint64"]),
    metavar="TYPE",
    help=f"A type of values to compile for. It may be given several times.  [default: {', '.join(_DTYPES)}]",
)
def compile_kernels(jobs: Sequence[str], dtypes: Sequence[str]) -> None:
    """Compile the inner loops of the usual jobs now, so that later runs do not wait for the compiler.

    Name some kinds of job to compile only those. Compiling all of them takes a minute or two.
    """
    from tensor_engine.kernels import cache

    if (folder := cache.writable_folder()) is None:
        raise click.ClickException("No folder for compiled code can be written. Set NUMBA_CACHE_DIR to one that can.")
    click.echo(f"Compiling into {folder}.")
    notes.skip(cache.NOTICE)
    with (
        tempfile.TemporaryDirectory(prefix="tensor-engine-") as scratch,
        te.Engine(memory=BUDGETS[0], scratch=scratch, progress=False) as engine,
        te.Engine(memory=BUDGETS[1], scratch=scratch, progress=False) as tight,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # The rehearsals stop their solvers early, for example.
        warnings.filterwarnings("error", cache.UNSAVED)
        cases = [
            Case(shape, dtype, Path(tempfile.mkdtemp(dir=scratch)), engine, tight)
            for dtype in dict.fromkeys(dtypes or _DTYPES)
            for shape in SHAPES
        ]
        for name in dict.fromkeys(jobs or REHEARSALS):
            start = time.perf_counter()
            for case in cases:
                REHEARSALS[name](case)
            click.echo(f"  {name:<12}{time.perf_counter() - start:5.0f} s")
    click.echo(
        f"The code is for the processor {cache.processor()}, and other processors compile their own. To share it "
        'between machines, set NUMBA_CPU_NAME and NUMBA_CPU_FEATURES as "Compiling" in the manual describes.'
    )
