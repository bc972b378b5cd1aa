"""Released programs depend on every line of public_api.txt. To add lines, run this file."""

import inspect
from pathlib import Path

import tensor_engine as te
from tensor_engine.cli import group
from tests.support import run_python

PINNED = Path(__file__).with_name("public_api.txt")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


def surface():
    for name in te.__all__:
        public = getattr(te, name)
        if inspect.ismodule(public):
            yield from (f"{name}.{member}{signature(getattr(public, member))}" for member in public.__all__)
        elif not inspect.isclass(public):
            yield name + signature(public)
        elif issubclass(public, Exception):
            bases = sorted(base.__name__ for base in public.__bases__)
            yield f"{name} is {', '.join(bases)}"
        else:
            yield name + (signature(public) if name in ("Engine", "JointLoader") else "")
            for member in (member for member in dir(public) if not member.startswith("_")):
                value = getattr(public, member)
                yield f"{name}.{member}{signature(value) if callable(value) else ''}"
    for name, command in sorted(group.commands.items()):
        options = [each for parameter in command.params for each in (*parameter.opts, *parameter.secondary_opts)]
        yield f"tensor-engine {name} {' '.join(options)}"


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_importing_loads_no_heavy_or_optional_package():
    loaded = set(run_python("import sys, tensor_engine; print(*sys.modules)").split())
    assert not loaded & {"numba", "dask.array", "distributed", "pandas", "pyarrow", "scipy", "h5py", "torch"}


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
