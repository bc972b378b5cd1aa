"""The decompositions (SVD, PCA, CP and Tucker), their solvers, and the in-memory part of shortest paths.

An iteration reads one computed tensor many times, so `algorithms` opens its scan once and runs its own tasks on it.
Every sum over all the entries is a call of `fold` in `passes.py`. It sends an operand, such as the factors, to each
process once. Each task then returns an array for its partition, and the driver adds those in the order of the
partitions, so the sum does not depend on which task ends first. Its callers differ only in the partitions that they
give it:

- `Passes` in `passes.py` gives it stretches of one scan. What the first pass decodes stays in memory while there is
  room. It serves SVD, PCA, and CP with short axes.
- `Slices` in `slice_sums.py` gives it whole slices of a copy that is sorted by one axis. It serves Tucker.
- `mttkrp` gives it the entries in any order, as they are computed, since they are read only once. It serves
  `te.mttkrp`.

For a new solver, make a `Passes` with a function that decodes blocks, and call its `total` in each iteration, as
`gram.py` does. Where a result with a row for each position is too large for every task to hold, `Slices.rows` streams
those rows in order and adds nothing up. Tucker, and CP with long axes, get their factors in that way.

`eigen.py` is a block Lanczos solver with thick restarts, on any product that it is given. `singular.py` gives it the
product with `A.T @ A`, which takes one pass over `A`. `factors.py` keeps factors in one array or in files. The kernels
hold a row of a factor in vector registers (`kernels/lanes.py`), so rows are padded. All that one iteration hands to the
next is one value: `eigen.Lanczos` or `als.State`.
"""
