"""Take 10x Genomics samples through quality control, PCA and marker genes, into one .h5ad file for scanpy."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.cluster.vq import kmeans2

import tensor_engine as te


def generate(sample, cells=1000, genes=2000):
    """Write a sample with five types of cell, some nearly empty droplets and some dying cells."""
    random = np.random.default_rng(0)
    rates = random.lognormal(-1.5, 1, genes) * np.where(random.random((5, genes)) < 0.04, 6, 1)
    rates[:, :10] = 4
    random = np.random.default_rng(sample)
    depths = random.lognormal(0, 0.3, cells) * np.where(random.random(cells) < 0.08, 0.1, 1)
    expected = rates[random.integers(0, 5, cells)] * depths[:, None]
    expected[:, :10] *= np.where(random.random((cells, 1)) < 0.06, random.uniform(3, 15, (cells, 1)), 1)
    symbols = [f"MT-{n}" if n < 10 else f"GENE{n}" for n in range(genes)]
    (folder := Path(f"sample-{sample}")).mkdir(exist_ok=True)
    te.write(te.asarray(random.poisson(expected).T), folder / "matrix.mtx", overwrite=True)
    (folder / "barcodes.tsv").write_text("".join(f"CELL{n}-{sample}\n" for n in range(cells)))
    (folder / "genes.tsv").write_text("".join(f"ID{n}\t{symbol}\n" for n, symbol in enumerate(symbols)))
    return str(folder)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("samples", nargs="*", help="folders or .h5 files of Cell Ranger; by default, three are generated")
parser.add_argument("--min-genes", type=int, default=200, help="drop the cells that have fewer genes")
parser.add_argument("--variable-genes", type=int, default=500, help="the number of genes that go into the PCA")
args = parser.parse_args()
paths = args.samples or [generate(sample) for sample in (1, 2, 3)]

# --8<-- [start:read]
engine = te.Engine(memory="1GiB")
samples = [te.read(path, labels=True, var_names="gene_ids", engine=engine) for path in paths]
raw = te.concatenate(samples, axis="obs", join="inner", keys=paths, index_unique="-").save(
    "counts.tensor", overwrite=True
)
# --8<-- [end:read]

# --8<-- [start:filter]
is_mito = raw.annotations["var"].gene_symbols.str.upper().str.startswith("MT-")
qc = {"n_genes": raw.count_nonzero("var"), "pct_mito": 100 * raw.sel(var=is_mito).sum("var") / raw.sum("var")}
raw = raw.with_labels(annotations={"obs": qc})
counts = raw.sel(obs=(qc["n_genes"] >= args.min_genes) & (qc["pct_mito"] < 15))
counts = counts.sel(var=counts.count_nonzero("obs") >= 3)
# --8<-- [end:filter]

# --8<-- [start:normalise]
normalised = counts / counts.sum("var", keepdims=True) * 1e4
logged = np.log1p(normalised)

mean, variance = normalised.mean("obs").to_pandas(), normalised.var("obs", ddof=1).to_pandas()
dispersion = np.log(variance / mean)
similar = dispersion.groupby(pd.cut(np.log1p(mean), 20), observed=True)
excess = (dispersion - similar.transform("mean")) / similar.transform("std")
is_variable = excess.fillna(1).rank(method="min", ascending=False) <= args.variable_genes
# --8<-- [end:normalise]

# --8<-- [start:pca]
variable = logged.sel(var=is_variable)
scaled = ((variable - variable.mean("obs")) / variable.std("obs", ddof=1)).clip(-10, 10)
pca = te.pca(scaled, 20, seed=0)
clusters = pd.Categorical(kmeans2(pca.scores[:, :5], 5, minit="++", rng=0)[1].astype(str))
logged = logged.with_labels(annotations={"obs": {"cluster": clusters}, "var": {"highly_variable": is_variable}})
# --8<-- [end:pca]

# --8<-- [start:markers]
tests = te.rank_test(logged, "obs", "cluster").to_pandas()
ranked = tests.sort_values(["group", "statistic"], ascending=[True, False])
markers = ranked.groupby("group", observed=True).head(4).reset_index()
# --8<-- [end:markers]

# --8<-- [start:write]
results = {"layers": {"counts": counts}, "obsm": {"X_pca": pca.scores}, "uns": {"markers": markers}}
te.write(logged.astype("float32"), "cells.h5ad", **results, overwrite=True)
# --8<-- [end:write]

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4), width_ratios=[2, 2, 3], layout="constrained")
droplets = raw.annotations["obs"]
left.scatter(droplets.n_genes, droplets.pct_mito, s=4, color="slategrey", linewidths=0)
left.axvline(args.min_genes, color="crimson", linestyle="--")
left.axhline(15, color="crimson", linestyle="--")
left.set(xlabel="genes detected", ylabel="mitochondrial counts, %", title=f"{len(counts):,} of {len(raw):,} cells pass")

points = middle.scatter(*pca.scores[:, :2].T, c=clusters.codes, s=4, cmap="tab10", vmin=0, vmax=9, linewidths=0)
middle.legend(points.legend_elements()[0], clusters.categories, title="cluster", fontsize="small")
middle.set(xlabel="component 1", ylabel="component 2", title="Principal components")

means = logged.sel(var=markers["var"]).groupby("obs", "cluster").mean().to_xarray(dense=True)
figure.colorbar(right.imshow(means, aspect="auto", cmap="Blues"), label="mean of log(1 + counts per 10,000)")
right.set_xticks(range(len(markers)), means.gene_symbols.values, rotation=90)
right.set(yticks=range(len(means)), yticklabels=means.obs.values, ylabel="cluster", title="Marker genes")
figure.savefig("cells.png")
