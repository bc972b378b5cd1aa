"""import-linter checks the layers and the absence of circles. This checks where the imports stand."""

import ast
import sys
from functools import cache
from pathlib import Path

import tensor_engine
from tests.support import run_python

ROOT = Path(tensor_engine.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py")
}


def imported_by(statement):
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        names = (f"{statement.module}.{alias.name}" for alias in statement.names)
        return [name if name in TREES else statement.module for name in names]
    return []


@cache
def libraries_of(module):
    """Return the libraries that are loaded along with a module."""
    if module not in TREES:
        return {module.partition(".")[0]} - sys.stdlib_module_names
    return {each for statement in TREES[module].body for name in imported_by(statement) for each in libraries_of(name)}


def test_a_function_imports_a_module_of_ours_only_to_put_off_loading_a_library():
    loaded_anyway = libraries_of("tensor_engine")
    needless = {
        f"{module}, line {statement.lineno}: {name}"
        for module, tree in TREES.items()
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef)
        for statement in ast.walk(function)
        for name in imported_by(statement)
        if name in TREES and libraries_of(name) <= loaded_anyway
    }
    assert sorted(needless) == []


def test_importing_the_package_loads_no_slow_library_and_offers_every_name():
    program = """
        import sys, tensor_engine as te
        slow = {"numba", "pandas", "pyarrow", "zarr", "scipy", "dask.array", "distributed", "tensor_engine.loaders"}
        print(sorted(slow & set(sys.modules)), set(te.__all__) <= set(dir(te)), hasattr(te, "absent"))
        from tensor_engine import *
    """
    assert run_python(program) == "[] True False"


def test_a_table_from_parquet_loads_nothing_for_text_grids_or_clusters(tmp_path):
    program = f"""
        import sys, dask, numba, pandas as pd
        pd.DataFrame({{"user": ["a", "b"], "item": [3, 4]}}).to_parquet(path := {str(tmp_path / "rows.parquet")!r})
        before = set(sys.modules)
        import tensor_engine as te
        te.from_table(path, ["user", "item"])
        unused = {{"tensor_engine.tables.text", "tensor_engine.grids", "asyncio"}}
        print(sorted(unused & set(sys.modules) - before))
    """
    assert run_python(program) == "[]"
