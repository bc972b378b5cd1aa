"""Draw docs/performance.svg from the tables of docs/performance.md whose first figures are seconds."""

import re
from collections.abc import Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_TABLE = re.compile(r"^\| ([^|]+) \| s \|.*\n\|[-|]+\n((?:\|.*\n)+)", re.MULTILINE)
_ROW = re.compile(r"^\| ([^|]+) \| ([\d.]+)(?: \(([\d.]+)-([\d.]+)\))?", re.MULTILINE)
_OURS, _PEER, _FLOOR = "#1f6fb2", "#c9772b", "#9a9a9a"
#: Tables that compare the engine with itself are left out.
_PEERS = re.compile(
    "DuckDB|Polars|NumPy|pyttb|scipy|pyarrow|annbatch|DataLoader|scanpy|anndata|xarray|TensorStore|dask.dataframe"
)

Rows = list[tuple[str, float, float, float]]


def tables(page: str) -> Iterator[tuple[str, Rows]]:
    for title, body in _TABLE.findall(page):
        cells = _ROW.findall(body)  # A single run has no range.
        rows = [(name.replace("`", ""), float(s), float(low or s), float(high or s)) for name, s, low, high in cells]
        if any(_PEERS.search(row[0]) for row in rows):
            yield title.replace("`", ""), rows


def draw(found: list[tuple[str, Rows]]) -> Figure:
    columns = found[: (len(found) + 1) // 2], found[(len(found) + 1) // 2 :]
    height = max(sum(len(rows) + 1.6 for _, rows in column) for column in columns)
    figure = Figure((11, 0.24 * height + 0.4), layout="constrained")
    figure.suptitle("Seconds: median and range. Blue is tensor_engine, orange a peer, grey the floor.", size=10)
    for side, column in zip(figure.subfigures(1, 2), columns, strict=True):
        panels = side.subplots(len(column), squeeze=False, height_ratios=[len(rows) for _, rows in column])[:, 0]
        for panel, (title, rows) in zip(panels, column, strict=True):
            for place, (name, median, low, high) in enumerate(rows):
                colour = _FLOOR if name.startswith("floor") else _PEER if _PEERS.search(name) else _OURS
                panel.barh(place, median, color=colour)
                panel.plot([low, high], [place, place], color="black", linewidth=1)
                panel.annotate(f" {median:g}", (high, place), va="center", size=8)
            panel.set(xlim=(0, 1.15 * max(row[3] for row in rows)), ylim=(len(rows) - 0.5, -0.5), xticks=[])
            panel.set_yticks(range(len(rows)), [row[0] for row in rows], size=8)
            panel.set_title(title, loc="left", size=9, weight="bold")
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def main() -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure = draw(list(tables(PAGE.read_text())))
        figure.savefig(PAGE.with_suffix(".svg"), metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


if __name__ == "__main__":
    main()
