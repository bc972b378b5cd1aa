"""Computes contractions as a series of steps with two operands each."""

import itertools
import math
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensor_engine.execute import fill_array, scalar, write_array
from tensor_engine.ingest import check_value_type
from tensor_engine.model import PLUS_TIMES, Array, Semiring, Sum, checked_lengths, multiply_values
from tensor_engine.plan import (
    Empty,
    Factor,
    Masking,
    Node,
    Pair,
    RowProduct,
    SampledProduct,
    Unfold,
    Within,
    diagonal,
    reduction,
    reshape,
    transpose,
)
from tensor_engine.runtime import DriverShare, Engine, Watch
from tensor_engine.sources import ArraySource, Source, all_values, copied_if_small, guarded_operand, is_at_hand, views
from tensor_engine.tensor import elementwise
from tensor_engine.tensor.build import as_node
from tensor_engine.tensor.fill_values import check_fill_of_factor
from tensor_engine.tensor.masks import all_stored, fitted_mask

_LARGE_RESULT = 2**27  # A result with more cells stays sparse if most of its rows are sure to be empty.
_SMALL_BYTES = 2**20  # Dense intermediates up to this size are always allowed.


@dataclass(frozen=True)
class _Term:
    """An einsum operand with its subscript letters, `labels`. A scalar has none, and one axis of length 1."""

    data: Any  # This is a node or a source.
    labels: str

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.data, Node)


def _shared_axes(left: _Term, right: _Term) -> tuple[list[int], list[int]]:
    """Return the numbers of the axes that two einsum operands share, as a list for each, in the left one's order."""
    shared = [label for label in left.labels if label in right.labels]
    return list(map(left.labels.index, shared)), list(map(right.labels.index, shared))


class _Contraction:
    """Plans one einsum, by multiplying and summing two operands at a time until only the result is left."""

    def __init__(
        self,
        sizes: dict[str, int],
        output: str,
        dtype: np.dtype[Any],
        engine: Engine,
        is_lazy: bool,
        semiring: Semiring,
    ) -> None:
        self._sizes, self._output, self._dtype, self._engine = sizes, output, dtype, engine
        self._is_lazy, self._semiring = is_lazy, semiring

    def _shape(self, labels: str) -> list[int]:
        return [self._sizes[label] for label in labels] or [1]

    def _is_small(self, labels: str) -> bool:
        share = DriverShare.SMALL_BLOCK.of(self._engine.memory)
        return math.prod(self._shape(labels)) * self._dtype.itemsize <= max(_SMALL_BYTES, share)

    def simplify(self, term: _Term, wanted: str) -> _Term:
        """Return an einsum operand reduced to the subscripts in `wanted`, each of which it then has at most once.

        Repeated subscripts become diagonals, broadcast axes are dropped, and unwanted axes are summed over.
        """
        data, labels = term.data, term.labels
        stretched = [axis for axis, label in enumerate(labels) if data.shape[axis] != self._sizes[label]]
        rest = "".join(label for axis, label in enumerate(labels) if axis not in stretched)
        kept = "".join(dict.fromkeys(label for label in rest if label in wanted))
        if kept == labels:
            return term
        if not term.is_sparse and kept == rest:
            return _Term(views.reshaped(data, tuple(self._shape(rest))), rest)
        if is_at_hand(data) and self._is_small(kept):
            array = all_values(data).squeeze(tuple(stretched))
            return self._dense([(array, rest)], kept)
        node = data if term.is_sparse else as_node(data, self._engine)
        node, labels = reshape(node, self._shape(rest)), rest
        while repeated := [label for label in labels if labels.count(label) > 1]:
            first = labels.index(repeated[0])
            node = diagonal(node, 0, first, labels.index(repeated[0], first + 1))
            labels = labels.replace(repeated[0], "", 2) + repeated[0]
        if len(axes := [axis for axis, label in enumerate(labels) if label in wanted]) < len(labels):
            node = reduction(node, axes, partial(Sum, self._dtype), "sum")
        return _Term(node, "".join(labels[axis] for axis in axes))

    def _dense(self, arrays: Sequence[tuple[Array, str]], kept: str) -> _Term:
        numbers = {label: i for i, label in enumerate(dict.fromkeys("".join(labels for _, labels in arrays)))}
        operands: list[Any] = []
        for array, labels in arrays:
            operands += [array if labels else array.reshape(()), [numbers[label] for label in labels]]
        with np.errstate(all="ignore"):
            result = np.einsum(*operands, [numbers[label] for label in kept], dtype=self._dtype, casting="unsafe")
        return _Term(ArraySource(np.reshape(result, self._shape(kept))), kept)

    def _kept(self, pair: Sequence[_Term], others: Sequence[_Term]) -> str:
        wanted = self._output + "".join(term.labels for term in others)
        return "".join(dict.fromkeys(label for term in pair for label in term.labels if label in wanted))

    def _choose(self, terms: Sequence[_Term]) -> tuple[int, int]:
        """Choose the two einsum operands to contract next, and return their positions in `terms`.

        opt_einsum chooses, unless two dense operands would give a large array.
        """
        if len(terms) == 2:
            return 0, 1
        import opt_einsum

        equation = f"{','.join(term.labels for term in terms)}->{self._output}"
        sizes = [tuple(self._sizes[label] for label in term.labels) for term in terms]
        first, second = opt_einsum.contract_path(equation, *sizes, shapes=True)[0][0][:2]
        pair = terms[first], terms[second]
        others = [term for i, term in enumerate(terms) if i not in (first, second)]
        in_memory = all(is_at_hand(term.data) for term in pair)
        if any(term.is_sparse for term in pair) or (in_memory and self._is_small(self._kept(pair, others))):
            return first, second
        sparse = [i for i, term in enumerate(terms) if term.is_sparse]
        pairs = [(i, j) for i in sparse for j in (first, second)]
        return max(pairs, key=lambda pair: len(set(terms[pair[0]].labels) & set(terms[pair[1]].labels)))

    def _guarded(self, source: Source) -> tuple[Source, list[Watch]]:
        """Protect a dense operand against changes that the caller makes before a lazy result is computed.

        Return the operand, or a copy if it is small, and a list of checks that raise if it has changed. If the result
        is computed at once, the operand is returned as it is, with no checks.
        """
        return guarded_operand(source) if self._is_lazy else (source, [])

    def _by_rows(self, sparse: _Term, dense: _Term, kept: str, semiring: Semiring) -> _Term:
        own, theirs = _shared_axes(sparse, dense)
        axes = [axis for axis, label in enumerate(sparse.labels) if label in kept]
        labels = "".join(
            [*(sparse.labels[axis] for axis in axes), *(x for x in dense.labels if x not in sparse.labels)]
        )
        source, watches = self._guarded(dense.data)
        rows = RowProduct(sparse.data, own, axes, source, theirs, self._dtype, semiring)
        rows.watches = watches
        return _Term(reshape(Unfold(rows), self._shape(labels)), labels)

    def _by_pairs(self, left: _Term, right: _Term, kept: str, semiring: Semiring, mask: _Term | None = None) -> _Term:
        # The labels are put in the order of the output, which saves the last step a sort.
        kept = "".join(sorted(kept, key=(self._output + kept).index))
        places = [
            (0, left.labels.index(each)) if each in left.labels else (1, right.labels.index(each)) for each in kept
        ]
        node = Pair(
            (left.data, right.data),
            _shared_axes(left, right),
            places,
            partial(multiply_values, semiring, self._dtype),
            semiring.identity_of(self._dtype),
            f"multiply pairs{semiring.remark}",
            any(label not in kept for label in left.labels if label in right.labels),
            semiring=semiring,
        )
        return _Term(node.masked(mask.data, Masking(list(map(mask.labels.index, kept)))) if mask else node, kept)

    def _contract(self, left: _Term, right: _Term, kept: str) -> _Term:
        semiring = self._semiring
        if right.is_sparse and not left.is_sparse:
            left, right, semiring = right, left, semiring.swapped
        if not left.is_sparse:
            return self._dense([(all_values(left.data), left.labels), (all_values(right.data), right.labels)], kept)
        if not right.is_sparse:
            if set(left.labels) & set(right.labels) or self._is_small(right.labels):
                return self._by_rows(left, right, kept, semiring)
            right = _Term(as_node(right.data, self._engine), right.labels)
        return self._by_pairs(left, right, kept, semiring)

    def _sampled(self, left: _Term, right: _Term, mask: _Term) -> _Term:
        factors, watches = [], []
        for term in left, right:
            source, own = self._guarded(term.data)
            factors.append(Factor(source, *_shared_axes(mask, term)))
            watches += own
        node = SampledProduct(mask.data, factors, self._dtype, self._semiring)
        node.watches = watches
        return _Term(node, mask.labels)

    def _contract_within(self, mask: _Term, left: _Term, right: _Term) -> _Term:
        """Return the contraction of `left` and `right`, computed only at the cells that `mask` stores.

        The mask has all the subscripts of the result.
        """
        dense = [term for term in (left, right) if not term.is_sparse]
        if len(dense) == 2:
            return self._sampled(left, right, mask)
        if dense and set(dense[0].labels) <= set(left.labels) & set(right.labels):  # The dense term is a vector.
            whole = self._contract(left, right, mask.labels)
            cells = transpose(mask.data, list(map(mask.labels.index, whole.labels)))
            return _Term(Within([whole.data, cells]), whole.labels)
        left, right = (
            term if term.is_sparse else _Term(all_stored(term.data, self._engine), term.labels)
            for term in (left, right)
        )
        return self._by_pairs(left, right, mask.labels, self._semiring, mask)

    def _masked_step(self, terms: Sequence[_Term]) -> tuple[int, int, int] | None:
        """Find two einsum operands whose product is needed only at the entries of a third, sparse one.

        The two must be both sparse or both dense, and be summed over one subscript. Their product must have the
        subscripts of the third, and each must add one to it. Return the positions in `terms` of the two and the third,
        or None.
        """
        found = []
        for (i, left), (j, right), (k, mask) in itertools.permutations(enumerate(terms), 3):
            summed = set(left.labels + right.labels) - set(mask.labels)
            if not (mask.is_sparse and left.is_sparse == right.is_sparse and len(summed) == 1):
                continue
            kept = self._kept([left, right], [term for place, term in enumerate(terms) if place not in (i, j)])
            is_spread = all(set(kept) - set(term.labels) for term in (left, right))  # Each adds an axis.
            if set(kept) == set(mask.labels) and is_spread:
                transposes = (left.labels[-1] not in summed) + (right.labels[0] not in summed) + (kept != mask.labels)
                found.append((transposes, (i, j, k)))
        return min(found)[1] if found else None

    def run(self, terms: list[_Term], mask: Node | None = None) -> _Term:
        """Contract all the einsum operands `terms`, two at a time, and return the one that remains.

        With a `mask`, which has the axes of the output, there must be two operands, and only its stored cells are
        computed.
        """
        for _ in range(2):  # Once broadcast axes are gone, a label may be left with only one operand.
            for i, term in enumerate(terms):
                terms[i] = self.simplify(term, self._kept([term], terms[:i] + terms[i + 1 :]))
        if mask:
            return self._contract_within(_Term(mask, self._output), *terms)
        while len(terms) > 1:
            step = self._masked_step(terms)
            chosen, within = (step[:2], terms[step[2]]) if step else (self._choose(terms), None)
            (left, right), terms = [terms[i] for i in chosen], [term for i, term in enumerate(terms) if i not in chosen]
            kept = self._kept([left, right], terms)
            terms.append(self._contract_within(within, left, right) if within else self._contract(left, right, kept))
        return terms[0]


def _sizes(inputs: Sequence[str], operands: Sequence[Any]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for number, (labels, operand) in enumerate(zip(inputs, operands, strict=True)):
        if len(labels) != len(operand.shape):
            raise ValueError(f"Operand {number} has {len(operand.shape)} axes, but {len(labels)} subscripts.")
        for axis, (label, size) in enumerate(zip(labels, operand.shape, strict=True)):
            known = sizes.get(label, 1)
            if (1 not in (size, known) and size != known) or size != operand.shape[labels.index(label)]:
                raise ValueError(
                    f"Axis {axis} of operand {number} has size {size}, but the axis it goes with has {known}."
                )
            sizes[label] = size if known == 1 else known
    return sizes


def _is_dense_by_nature(inputs: Sequence[str], operands: Sequence[Any], output: str, sizes: dict[str, int]) -> bool:
    """Return whether the result of an einsum should be a NumPy array instead of a tensor.

    That is so if a dense operand gives the result an axis, or the result is a vector made with a dense operand, unless
    it is very large and most of its rows are sure to be empty.
    """
    nodes = [(labels, each) for labels, each in zip(inputs, operands, strict=True) if isinstance(each, Node)]
    sparse = [label for label in output if any(label in labels for labels, _ in nodes)]
    if not any(isinstance(each, Source) for each in operands) or len(output) == len(sparse) > 1:
        return False
    rows, cells = (math.prod(sizes[label] for label in labels) for labels in (sparse, output))
    return cells <= _LARGE_RESULT or rows <= 16 * math.prod(node.max_entries for _, node in nodes)


def result_shape(inputs: Sequence[str], output: str, operands: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(_sizes(inputs, operands).__getitem__, output))


def result_type(operands: Sequence[Any], wanted: Any, semiring: Semiring = PLUS_TIMES) -> np.dtype[Any]:
    """Return the type of the result of an einsum or matrix product of `operands`.

    That is `wanted`, or else what the sum and product of `semiring` give. Raises TypeError if an operand would have to
    change its kind, as from float to integer, to become `wanted`.
    """
    for operand in operands:
        check_value_type(operand.dtype)
    dtype = semiring.result_type(*(operand.dtype for operand in operands))
    if wanted is not None:
        if not all(np.can_cast(operand.dtype, wanted, "same_kind") for operand in operands):
            raise TypeError(f"The operands are {dtype}, which dtype={np.dtype(wanted)} cannot hold. Use astype first.")
        check_value_type(dtype := np.dtype(wanted))
    return dtype


def check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any], operands: Sequence[Any]) -> None:
    if not hasattr(out, "__setitem__") or tuple(out.shape) != shape:
        raise ValueError(f"out must be a writable array of shape {shape}, such as a NumPy, zarr or h5py one.")
    if not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(f"The result is {dtype}, which an out of {out.dtype} cannot hold.")
    if isinstance(out, np.ndarray) and any(np.may_share_memory(out, getattr(each, "array", ())) for each in operands):
        raise ValueError("out shares memory with an operand. Give another array.")


def contract(
    inputs: Sequence[str],
    output: str,
    operands: Sequence[Any],
    engine: Engine,
    out: Any = None,
    wanted: Any = None,
    semiring: Semiring = PLUS_TIMES,
    mask: Node | None = None,
) -> Any:
    """Compute an einsum of `operands`, whose subscript letters are `inputs`. Those of the result are `output`.

    The operands are sparse nodes, dense sources or 0-d arrays. Return a lazy node, a NumPy array, a scalar, or `out`
    once it has been filled. `wanted` is the type of the result. `semiring` replaces the sum and the product, and `mask`
    limits the result to the cells that it stores. Only a product of two matrices, or of stacks of them, may use those
    two.
    """
    for operand in operands:
        if isinstance(operand, Node) and semiring == PLUS_TIMES:
            check_fill_of_factor(operand, is_masked=bool(mask))
    sizes, dtype = _sizes(inputs, operands), result_type(operands, wanted, semiring)
    shape = tuple(sizes[label] for label in output)
    mask = mask and fitted_mask(mask, shape)
    is_lazy = bool(output) and out is None and (bool(mask) or not _is_dense_by_nature(inputs, operands, output, sizes))
    if out is not None:
        operands = [copied_if_small(each) if isinstance(each, Source) else each for each in operands]
        check_out(out, shape, dtype, operands)
    if all(sizes.values()):
        terms = [
            _Term(ArraySource(each.reshape(1)) if isinstance(each, np.ndarray) else each, labels)
            for each, labels in zip(operands, inputs, strict=True)
        ]
        result = _Contraction(sizes, output, semiring.working_type(dtype), engine, is_lazy, semiring).run(terms, mask)
        if semiring.times == "plus" and dtype.kind in "iu" and any(each.dtype.itemsize == 8 for each in operands):
            result = _Term(elementwise.map_stored(result.data, checked_lengths, []), result.labels)
    else:
        result = _Term(Empty(shape or [1], semiring.identity_of(dtype)), output)
    order = [result.labels.index(label) for label in output]
    if not output:
        value = scalar(elementwise.cast(result.data, dtype), engine)
        if out is not None:
            out[()] = value
        return value if out is None else out
    if is_lazy:
        return elementwise.cast(transpose(result.data, order), dtype)
    fill = semiring.identity_of(dtype)
    target = out if out is not None else np.full(shape, fill) if fill else np.zeros(shape, dtype)
    if math.prod(shape):
        # Integers wrap, and booleans saturate, in the result's own type before they take that of `out`.
        node = result.data if target.dtype == dtype or dtype.kind in "fc" else elementwise.cast(result.data, dtype)
        (fill_array if out is None else write_array)(node, order, target, engine)
    return target


def _labels(count: int, start: int = 0) -> str:
    return "".join(chr(0x100 + number) for number in range(start, start + count))


def parse(subscripts: str, sizes: Sequence[Sequence[int]]) -> tuple[list[str], str]:
    """Parse an einsum equation into the labels of each operand and those of the output."""
    from opt_einsum.parser import parse_einsum_input

    if unknown := set(subscripts) - set(string.ascii_letters + ",.-> "):
        raise ValueError(f"The subscripts {subscripts!r} hold {min(unknown)!r}. Use letters.")
    inputs, output, _ = parse_einsum_input([subscripts, *sizes], shapes=True)
    if len(set(output)) < len(output):
        raise ValueError(f"The output of {subscripts!r} repeats a subscript.")
    return inputs.split(","), output


def tensordot_labels(left: Sequence[int], right: Sequence[int], axes: Any) -> tuple[list[str], str]:
    if not np.iterable(axes):
        if axes > min(len(left), len(right)):
            raise ValueError(f"Shapes {left} and {right} do not both have {axes} axes to contract. Give fewer.")
        axes = range(len(left) - axes, len(left)), range(axes)
    own, theirs = (normalize_axis_tuple(each, len(shape)) for each, shape in zip(axes, (left, right), strict=True))
    if [left[axis] for axis in own] != [right[axis] for axis in theirs]:
        raise ValueError(f"Axes {own} of shape {left} do not match axes {theirs} of shape {right}.")
    first, second = _labels(len(left)), list(_labels(len(right), len(left)))
    for axis, other in zip(own, theirs, strict=True):
        second[other] = first[axis]
    both = first + "".join(second)
    return [first, "".join(second)], "".join(label for label in both if both.count(label) == 1)


def matmul_labels(left: Sequence[int], right: Sequence[int]) -> tuple[list[str], str]:
    if not (left and right) or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(f"Shapes {left} and {right} cannot be multiplied as matrices.")
    batch = _labels(max(len(left), len(right), 2) - 2)
    first, second = (batch + "ik")[-len(left) :], (batch + "kj")[-len(right) :] if len(right) > 1 else "k"
    return [first, second], batch + "i" * (len(left) > 1) + "j" * (len(right) > 1)
