"""Compute PageRank, connected components and triangles from a list of edges with string ids."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import tensor_engine as te


def generate():
    """Write the links within one large web site and many small ones. Pages link to their neighbours and to hubs."""
    random, parts = np.random.default_rng(0), []
    for site, pages in enumerate([4000, *(2 + random.pareto(1.2, 200) * 3).astype(int)]):
        src = random.integers(0, pages, 5 * pages)
        hubs, neighbours = (pages * random.random(len(src)) ** 5).astype(int), src + random.geometric(0.4, len(src))
        dst = np.where(random.random(len(src)) < 0.5, hubs, neighbours % pages)
        parts.append(f"site-{site}/page-" + pd.DataFrame({"src": src, "dst": dst}).astype(str))
    pd.concat(parts).to_csv("edges.csv", index=False)
    return "edges.csv"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("edges", nargs="?", help="Parquet or CSV with the columns src and dst; by default it is generated")
parser.add_argument("--undirected", action="store_true", help="let PageRank follow each edge both ways")
args = parser.parse_args()
path = args.edges or generate()

# --8<-- [start:build]
engine = te.Engine(memory="1GiB")
links = te.from_table(path, ["src", "dst"], shared=("src", "dst"), engine=engine)
# --8<-- [end:build]

# --8<-- [start:measure]
nodes = pd.DataFrame({"links_in": links.sum("src").to_pandas()}).rename_axis("node")
nodes["pagerank"] = te.graph.pagerank(links, directed=not args.undirected)
nodes["component"] = te.graph.connected_components(links)
nodes["triangles"] = te.graph.triangles(links)
nodes.sort_values("pagerank", ascending=False).to_parquet("nodes.parquet")
# --8<-- [end:measure]

# --8<-- [start:subgraph]
sizes = nodes.component.value_counts()
inside = nodes.index[nodes.component == sizes.idxmax()]
links.sel(src=inside, dst=inside).to_table().to_parquet("largest.parquet", overwrite=True)
# --8<-- [end:subgraph]

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
nodes.pagerank.nlargest(10)[::-1].plot.barh(ax=left, xlabel="PageRank", ylabel="", title="The ten leading nodes")
middle.loglog(np.arange(len(sizes)) + 1, sizes, ".")
middle.set(xlabel="component, from the largest", ylabel="nodes", title=f"{len(sizes):,} components")
right.loglog(nodes.links_in, nodes.triangles, ".", alpha=0.3, markeredgewidth=0)
right.set(xlabel="links to a node", ylabel="its triangles", title=f"{nodes.triangles.sum() // 3:,} triangles")
figure.savefig("graph.png")
