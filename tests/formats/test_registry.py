"""The registry of formats, and the format that docs/architecture.md adds to it."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine import cli, formats
from tensor_engine.formats import registry
from tensor_engine.tensor import build
from tests.support import run_python

DOCS = Path(__file__).parents[2] / "docs"
DENSE = np.random.default_rng(0).poisson(0.5, (600, 500)).astype(float)

TEXT_FORMAT = """
from tensor_engine.formats.entries import Entries
from tensor_engine.ingest import ColumnReader
from tensor_engine.runtime import Partition
import numpy as np

class Lines(ColumnReader):
    def __init__(self, text):
        self.text, self.dtype = text, np.dtype(np.int64)

    def partitions(self, length):
        yield Partition(self._read)

    def _read(self, batch):
        for line in self.text.lines():
            if "=" in line.text:
                yield [np.array([int(word)]) for word in line.text.split("=")]

def recognises(text, request):
    return next(text.lines()).text.startswith("vector ")

def read(text, request, engine, area):
    return Entries(Lines(text), (int(next(text.lines()).text.split()[1]),))

def write(stream, tensor, engine):
    stream.write(f"vector {tensor.shape[0]}\\n".encode())
    for coords, values in tensor.blocks(engine=engine):
        stream.write("".join(f"{i}={value}\\n" for i, value in zip(coords[:, 0], values)).encode())
"""
TEXT_ENTRY = """register(Format(
    name="toy", containers=("text",), suffixes=(".toy",),
    recognises=lazy("toy.recognises"), read=lazy("toy.read"), write=lazy("toy.write"),
))"""


@pytest.fixture
def add_format(tmp_path, monkeypatch):
    """Give a function that adds a module `toy` and its entry, for the length of one test."""

    def add(module, entry):
        (tmp_path / "toy.py").write_text(module)
        importlib.invalidate_caches()
        exec(entry, dict(vars(registry)))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    yield add
    del registry.FORMATS["toy"]
    build.FILE_SUFFIXES.remove(".toy")
    sys.modules.pop("tensor_engine.formats.toy", None)


@pytest.fixture
def documented(add_format):
    blocks = dict(re.findall(r"(?s)```py\n# (.*?)\n(.*?)```", (DOCS / "architecture.md").read_text()))
    add_format(blocks["tensor_engine/formats/toy.py"], blocks["tensor_engine/formats/registry.py"])


def test_the_documented_format_is_found_by_suffix_name_and_content(documented):
    with te.Engine(memory="16MiB") as engine:
        tensor = te.asarray(DENSE, engine=engine)
        te.write(tensor, "a.toy")
        te.write(tensor, "b.csv", format="toy")
        assert Path("a.toy").read_bytes() == Path("b.csv").read_bytes()
        for name, format in ("a.toy", None), ("b.csv", None), ("b.csv", "toy"):
            np.testing.assert_array_equal(te.read(name, format=format, engine=engine).todense(), DENSE)


def test_the_command_line_converts_to_the_documented_format_and_back(documented):
    np.save("a.npy", DENSE[:5])
    for source, output in ("a.npy", "b.toy"), ("b.toy", "c.mtx"):
        assert cli.run(["convert", source, output]) == 0
    assert Path("b.toy").read_bytes().startswith(b"TOY1")
    np.testing.assert_array_equal(te.read("c.mtx").todense(), DENSE[:5])


def test_the_entry_of_the_documented_format_says_what_is_refused(documented):
    tensor = te.asarray(np.eye(2))
    for unfit, problem in (tensor[0], "holds a matrix"), (tensor * 1j, "no complex"), (tensor + 1, "no fill value"):
        with pytest.raises(te.FormatError, match=f"The toy format .*{problem}"):
            te.write(unfit, "a.toy")
    with pytest.warns(UserWarning, match="use te.write"):
        tensor.save("stored.toy")
    te.write(tensor, "a.toy")
    te.write(tensor, "a.toy", overwrite=True)
    with open("a.toy", "r+b") as stream:
        stream.seek(20)
        stream.write(b"keep")
    with pytest.raises(FileExistsError, match="would lose what else it holds: a note"):
        te.write(tensor, "a.toy", format="mtx", overwrite=True)


def test_a_new_text_format_is_compressed_recognised_and_keeps_its_comments(add_format):
    add_format(TEXT_FORMAT, TEXT_ENTRY)
    tensor = te.asarray(np.array([0, 3, 0, 4, 0]))
    te.write(tensor, "a.toy.gz")
    assert Path("a.toy.gz").read_bytes().startswith(b"\x1f\x8b")
    assert te.read(Path("a.toy.gz").rename("a.csv")).todense().tolist() == [0, 3, 0, 4, 0]
    Path("b.toy").write_text("# precious\n")
    with pytest.raises(FileExistsError, match="precious"):
        te.write(tensor, "b.toy", overwrite=True)


def test_the_manual_lists_every_format():
    assert [name for name in registry.FORMATS if f"`{name}`" not in (DOCS / "files.md").read_text()] == []


def test_a_format_loads_only_the_libraries_that_it_needs(tmp_path):
    te.write(te.asarray(np.eye(2)), path := tmp_path / "a.npz")
    copy = f"te.write(te.read('{path}'), '{path}', overwrite=True)"
    program = f"import sys, tensor_engine as te; {copy}; print(*sys.modules)"
    assert not set(run_python(program).split()) & {"pyarrow", "h5py", "pandas"}
