"""Tensors whose unstored cells follow broadcast operands.

In `t / t.sum(axis=0)`, the unstored cells come out as 0 or as NaN, depending on the column. They have a *background*: a
formula of the operands that were broadcast. The best plan for such a tensor depends on the values of those operands, so
it is made in two steps.

1. An elementwise operation that broadcasts makes a `Deferred` node, and so does any that has a deferred input. Nothing
   is read. A tensor keeps this node as `_lazy`. Only indexing, shapes, joining, elementwise steps, reductions and
   contractions build on `_lazy`.
2. All other code uses `_node`, which *settles* the node first and remembers the result. That is a plain node, whose
   unstored cells are all its fill value, so code that knows nothing of backgrounds gets the right values. A deferred
   node has no lowering, so it cannot be run by mistake.

Settling goes through the deferred nodes from the leaves up, and gives each its `Cells`: a plain node of the stored
entries, and a formula for all other cells. Operands are computed when their values are first needed, in one plan where
possible, and the entries then read them too. If a slice needs the operands whole, as a column needs all row totals, the
node that it is taken from keeps its `Cells` for later slices.

- `mapping` applies a function to the entries, in the steps that `map_stored` makes, and to the formula.
- `moving` selects, moves and joins the entries, and does the same to each operand of the formula.
- `operands` computes operands once. It turns each part of a formula whose operands have one shape into a single *term*,
  and each part that has only one value into a constant.
- `bounds` and `filling` sort the values of each term into classes, such as zero, positive and NaN. Interval arithmetic
  on those shows where the formula has one value, without a look at each cell. The commonest value becomes the fill
  value, and the cells that differ become entries.
- `reducing` and `moments` take the sum over the unstored cells as that of the background over all cells, less that over
  the stored ones. Variances go the same way. Infinities and NaN are counted apart.
- `extremes` orders an axis by the background. The best unstored cell of a fibre is then the first that it does not
  store.
- `separating` and `contracting` write a formula as a sum of products of terms, which are summed and contracted a factor
  at a time. `algorithms/backgrounds.py` does the same for the Gram matrix.

The general way for all of these is the `Tiled` node, which gives every cell in order. It computes the background a tile
at a time, and puts the entries in. It is also taken where a subtraction would lose digits, because a few values of the
background are far greater than the others.

To make a tensor from stored entries and a broadcast operand for all other cells, call `with_background` from `mapping`.
Both of its arguments are nodes of one type:

    ranks = t._like(with_background(ranks_of_entries, rank_of_the_fill_value_in_each_fibre))
"""
