"""The scripts in examples/, whose answers are checked against pandas and NumPy."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.io

import tensor_engine as te

FOLDER = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script in an empty folder, and gives its variables."""

    def run(name, *arguments):
        script = FOLDER / f"{name}.py"
        assert len(script.read_text().splitlines()) < 60
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        names = runpy.run_path(str(script), run_name="__main__")
        assert plt.imread(f"{name}.png").std() > 0
        return names

    monkeypatch.chdir(tmp_path)
    yield run
    plt.close("all")


def run_readme(number):
    """The README's short forms of the scripts read the files that those generate."""
    blocks = re.findall(r"^```py\n(.*?)^```", (FOLDER.parent / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    exec(blocks[number], names := {"te": te})
    return names


def check_cells(names, matrices):
    counts = np.vstack([scipy.io.mmread(path).toarray().T for path in matrices])
    logged = np.log1p(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1) * 1e4)
    assert np.allclose(names["means"], pd.DataFrame(logged).groupby(names["clusters"]).mean())
    assert names["table"].shape == (5, 20)
    assert np.allclose(names["pca"].explained_variance[:5], np.linalg.eigvalsh(np.cov(logged.T))[:-6:-1])


def test_cells(run):
    check_cells(run("cells"), ["sample-1/matrix.mtx", "sample-2/matrix.mtx"])
    assert run_readme(0)["scores"].shape == (1500, 20)


def test_cells_of_a_real_sample(run, samples):
    check_cells(run("cells", samples / "mtx/10x_v3"), [samples / "mtx/10x_v3/matrix.mtx.gz"])


def test_observations(run):
    names, rows = run("observations"), pd.read_parquet("observed.parquet")
    counts = np.histogram2d(rows.lat, rows.lon, list(names["bins"].values()))[0]
    assert np.array_equal(names["count"].fillna(0), counts) and np.array_equal(names["error"].isnull(), counts == 0)
    assert names["error"].sel(lat=29, lon=-59) == pytest.approx(3, abs=0.4)
    assert names["error"].sel(lat=1, lon=101) == pytest.approx(0, abs=0.4)
    run_readme(2)
    assert len(pd.read_parquet("both.parquet").temperature) == counts.sum()


def test_events(run):
    names = run("events")
    log = pd.concat(map(pd.read_parquet, ["history.parquet", "new-day.parquet"]))
    counts = log.value_counts(["user", "item"]).unstack(fill_value=0)[names["items"]].to_numpy()
    unit = counts / np.linalg.norm(counts, axis=0)
    assert np.allclose(names["cosines"], -np.sort(np.eye(unit.shape[1]) - unit.T @ unit)[:, :3])
    leading = names["items"][names["model"].factors[2].argmax(axis=0)]
    assert sorted(item.split("-")[0] for item in leading) == ["game", "garden", "office"]
    assert len(names["factors"].time) == 28
    assert run_readme(1)["neighbours"].shape == (len(names["items"]), 10)
