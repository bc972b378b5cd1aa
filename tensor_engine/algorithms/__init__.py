"""The decompositions (SVD, PCA, CP and Tucker), their solvers, and the in-memory part of shortest paths."""
