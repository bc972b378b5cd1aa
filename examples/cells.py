"""From 10x Genomics counts to principal components, clusters, and each cluster's mean expression.

    python cells.py [SAMPLE ...]

A sample is a folder or an .h5 file of Cell Ranger. Without any, two are generated.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.cluster.vq import kmeans2

import tensor_engine as te


def generated(folder, seed, cells=1500, genes=1000):
    """Five kinds of cell, each with genes of its own."""
    rates, random = np.random.default_rng(0).lognormal(-2, 1, (5, genes)), np.random.default_rng(seed)
    counts = random.poisson(rates[random.integers(0, 5, cells)] * random.lognormal(0, 0.4, (cells, 1)))
    Path(folder).mkdir(exist_ok=True)
    te.write(te.asarray(counts.T), f"{folder}/matrix.mtx", overwrite=True)
    Path(folder, "barcodes.tsv").write_text("".join(f"cell-{n}\n" for n in range(cells)))
    Path(folder, "genes.tsv").write_text("".join(f"id-{n}\tgene-{n}\n" for n in range(genes)))
    return folder


paths = sys.argv[1:] or [generated("sample-1", 1), generated("sample-2", 2)]
with te.Engine(memory="1GiB") as engine:
    samples = [te.read(path, labels=True, var_names="gene_ids", engine=engine) for path in paths]
    counts = te.concatenate(samples, axis="obs", join="inner", keys=paths).save("counts.tensor", overwrite=True)

    # Scale each cell to 10,000 counts, take logarithms, and keep the 2,000 genes that vary most.
    logged = np.log1p(counts / counts.sum("var", keepdims=True).clip(min=1) * 1e4)
    variable = logged[:, np.sort(np.argsort(logged.var("obs").todense())[-2000:])]
    pca = te.pca(variable, min(20, *variable.shape), seed=0)

    _, clusters = kmeans2(pca.scores, 5, minit="++", rng=0)
    means = variable.groupby("obs", clusters).mean().to_xarray(dense=True)

# Each cluster's four markers are the genes that stand highest above their mean over the clusters.
markers = np.argsort(-(means - means.mean("obs")).values)[:, :4]
table = means.isel(var=markers.ravel())
figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained")
points = left.scatter(*pca.scores[:, :2].T, c=clusters, s=4, cmap="tab10", vmin=0, vmax=9)
left.set(xlabel="component 1", ylabel="component 2", title=f"{len(clusters):,} cells")
left.legend(*points.legend_elements(), title="cluster")
figure.colorbar(right.imshow(table, aspect="auto"), label="mean of log(1 + counts per 10,000)")
right.set_xticks(range(markers.size), table.gene_symbols.values, rotation=90)
right.set(yticks=range(len(table)), yticklabels=table.obs.values, ylabel="cluster", title="Marker genes")
figure.savefig("cells.png")
