"""Draw docs/performance.svg, which has a bar for each row of docs/performance.md that ends in a ratio to a peer."""

import re
from collections.abc import Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_TABLE = re.compile(r"^\| job \|.*\| peer \|.*\| ratio \|\n\|[-|]+\n((?:\|.*\n)+)", re.MULTILINE)
_FASTER, _SLOWER = "#1f6fb2", "#c9772b"


def ratios(page: str) -> Iterator[tuple[str, str, float]]:
    """Yield the job, the peer and the ratio of each row. A row without a job repeats that of the row above."""
    job = ""
    for line in "".join(_TABLE.findall(page)).replace("`", "").splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        job = cells[0] or job
        yield job, cells[3], float(cells[-1])


def draw(rows: list[tuple[str, str, float]]) -> Figure:
    figure = Figure((11, 0.22 * len(rows) + 0.9), layout="constrained")
    panel = figure.subplots()
    for place, (_, peer, ratio) in enumerate(rows):
        panel.barh(place, ratio - 1, left=1, color=_FASTER if ratio >= 1 else _SLOWER)
        panel.annotate(f" {ratio:g}  {peer}", (max(1, ratio), place), va="center", size=8)
    lowest, highest = min(row[2] for row in rows), max(row[2] for row in rows)
    panel.set(xscale="log", xlim=(lowest / 1.2, 12 * highest), ylim=(len(rows) - 0.4, -0.6))
    panel.set_xticks([0.1, 1, 10, 100], ["0.1", "1", "10", "100"], size=8)
    panel.set_yticks(range(len(rows)), [row[0] for row in rows], size=8)
    panel.set_title("The peer's time divided by the engine's. Right of 1, the engine is faster.", loc="left", size=10)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure = draw(list(ratios(PAGE.read_text())))
        figure.savefig(PAGE.with_suffix(".svg"), metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


if __name__ == "__main__":
    main()
