import json
import re

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.cli import run


@pytest.fixture
def store(tmp_path, engine):
    path = str(tmp_path / "t.tensor")
    te.from_coords([[0, 1], [2, 2]], [1.0, 2.0], (3, 4), fill_value=np.nan, store=path, engine=engine).append(
        [[1, 1]], 3
    )
    return path


def test_info(store, capsys):
    assert run(["info", store, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts.items() >= {"shape": [3, 4], "dtype": "float64", "fill_value": "NaN", "nnz": 3, "version": 2}.items()
    assert run(["info", store, "--version", "1"]) == 0
    assert ["nnz", "2"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_verify(store, tmp_path, capsys):
    assert (run(["verify", store]), capsys.readouterr().out) == (0, "ok\n")
    (file := next(tmp_path.rglob("values/c.0"))).write_bytes(b"")
    assert run(["verify", store]) == 1
    assert str(file) in capsys.readouterr().err


def test_vacuum_says_what_it_freed(store, capsys):
    te.asarray([[1.0]]).save(store, overwrite=True)
    assert run(["vacuum", store]) == 0
    assert capsys.readouterr().out.startswith("Removed nothing.")
    assert run(["vacuum", store, "--older-than", "0s"]) == 0
    assert re.fullmatch(r"Removed 2 versions and \d+ data files, which freed .+B\.\n", capsys.readouterr().out)


def test_orders_checks_all_arguments_first(tmp_path, engine, capsys):
    t = te.asarray([[1, 0], [2, 3]], engine=engine).with_labels(dims=["user", "item"])
    t.save(plain := str(tmp_path / "plain"))
    t.save(ordered := str(tmp_path / "ordered"), orders=[("item", "user")])
    assert run(["orders", plain, "--add", "item", "--add", "nope"]) == 1
    assert run(["orders", ordered, "--remove", "item", "--add", "nope"]) == 1
    assert run(["orders", ordered, "--remove", "item", "--remove", "user"]) == 1
    assert capsys.readouterr().err.endswith("no further order user. Give item,user.\n")
    assert te.open(plain).version == te.open(ordered).version == 1


def test_vacuum(store):
    assert run(["vacuum", store]) == 0
    assert te.open(store, version=1).nnz == 2
    assert run(["vacuum", store, "--older-than", "0s"]) == 0
    with pytest.raises(te.ConflictError):
        te.open(store, version=1)


@pytest.mark.parametrize("age", ["soon", "7", "1M", "-1d", ""])
def test_vacuum_wants_a_time_with_a_unit(store, capsys, age):
    assert run(["vacuum", store, "--older-than", age]) == 2
    assert "such as 7d" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["info", "verify", "vacuum"])
def test_a_missing_store_is_one_line(tmp_path, capsys, command):
    assert run([command, str(tmp_path / "absent")]) == 1
    assert capsys.readouterr().err.count("\n") == 1
