"""Columns of labels or annotations: their types, and the conversion of their values between Arrow and pandas."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tensor_engine.labels.libraries import pa, pc, pd, pool

_OBJECT_WITH_NAN = "object[nan]"  # This dtype marks Python objects whose missing values are NaN, not None.
_UUID = "uuid"  # This dtype marks Python's UUID objects, which are held as their bytes.


@dataclass(frozen=True, eq=False)
class Column:
    """A column describes the name and type of some labels or annotations. Their values are in separate Arrow arrays.

    Categories are held as int32 codes, intervals as a struct of their ends, and periods as their ordinals.
    """

    name: str | None
    #: This is pandas' name for the type.
    dtype: str
    #: This is the Arrow type of the values as they are held.
    type: Any
    #: A categorical column also has a column that describes its categories, their values, and whether they are ordered.
    categories: "Column | None" = None
    category_values: Any = None
    is_ordered: bool = False

    @property
    def is_text(self) -> bool:
        return bool(self.type == pa.large_string())

    @property
    def label(self) -> str:
        """Return the name of the type as it is shown to users."""
        return "string" if self.is_text else self.dtype.replace(_OBJECT_WITH_NAN, "object")

    @cached_property
    def category_type(self) -> Any:
        assert self.categories
        return pd.CategoricalDtype(as_index([self.categories], [self.category_values]), self.is_ordered)

    def named(self, name: str | None) -> "Column":
        return replace(self, name=name)

    def nulls(self, count: int) -> Any:
        return pa.nulls(count, self.type, pool())

    def plain(self, array: Any) -> tuple["Column", Any]:
        """Return a column that is not categorical, and `array` with any category codes replaced by their values."""
        if self.categories is None:
            return self, array
        return self.categories.named(self.name), pc.take(self.category_values, array)

    def to_pandas(self, array: Any) -> Any:
        """Convert the column's values to a NumPy array or a pandas extension array.

        Integers and booleans become nullable if some are missing.
        """
        dtype = self.dtype
        if self.categories:
            return pd.Categorical.from_codes(numbers(array, -1), dtype=self.category_type)
        if dtype.startswith("interval"):
            ends = (pd.Index(_native(end)) for end in array.flatten())
            return pd.arrays.IntervalArray.from_arrays(*ends, closed=dtype.rpartition(" ")[2][:-1])
        if dtype.startswith("period"):
            ordinals = numbers(array, np.iinfo(np.int64).min)
            return pd.PeriodIndex.from_ordinals(ordinals, freq=pd.api.types.pandas_dtype(dtype).freq).array
        if dtype == _UUID:
            return np.array([each and uuid.UUID(bytes=each) for each in array.to_pylist()], object)
        if dtype.startswith("object"):
            is_direct = self.is_text or not len(array)
            items = array.to_numpy(zero_copy_only=False) if is_direct else array.to_pylist()
            objects = np.empty(len(array), object)
            objects[:] = items
            if dtype == _OBJECT_WITH_NAN and array.null_count:
                objects[missing(array)] = np.nan
            return objects
        if dtype == "arrow":
            return pd.arrays.ArrowExtensionArray(array)
        if dtype.startswith(("datetime64", "timedelta64")):
            return _native(array)
        if dtype == "str":
            try:
                return pd.StringDtype(na_value=np.nan).__from_arrow__(array)
            except TypeError:  # pandas 2.2 lacks this type.
                return replace(self, dtype=_OBJECT_WITH_NAN).to_pandas(array)
        kind = pd.api.types.pandas_dtype(dtype)
        if isinstance(kind, np.dtype) and kind.kind in "biu" and array.null_count:
            kind = pd.array(np.zeros(1, kind)).dtype
        return array.to_numpy(zero_copy_only=False) if isinstance(kind, np.dtype) else kind.__from_arrow__(array)

    def to_arrow(self, array: Any) -> Any:
        """Convert an array of this column from its internal form to the type that other Arrow readers expect."""
        if self.categories and not pa.types.is_struct(self.categories.type):
            values = self.categories.to_arrow(self.category_values)
            return pa.DictionaryArray.from_arrays(array, values, ordered=self.is_ordered, memory_pool=pool())
        column, array = self.plain(array)
        if column.dtype == _UUID:
            return pa.ExtensionArray.from_storage(pa.uuid(), pc.cast(array, pa.binary(16)))
        if not column.dtype.startswith(("interval", "period")):
            return array
        if self.categories and pa.types.is_struct(array.type) and pa.types.is_integer(array.type[0].type):
            # pandas needs floats as the ends of missing intervals.
            array = pc.cast(array, pa.struct({"left": "float64", "right": "float64"}))
        return pa.ExtensionArray.from_storage(pa.array(column.to_pandas(array[:0])).type, array)


def _native(array: Any) -> Any:
    """Convert Arrow numbers or times to a pandas array.

    A time zone is set again through pandas, because Arrow would represent it with another library's object.
    """
    values = array.to_pandas(date_as_object=False).array
    return values.tz_convert(zone) if (zone := getattr(array.type, "tz", None)) else values


def missing(array: Any) -> Any:
    """Return a NumPy mask of the nulls and NaNs in an Arrow array."""
    if not array.null_count and pa.types.is_floating(array.type):  # NumPy takes a fifth of the time.
        return np.isnan(array.to_numpy(zero_copy_only=False))
    return pc.is_null(array, nan_is_null=True).to_numpy(zero_copy_only=False)


def numbers(array: Any, absent: int) -> Any:
    """Convert Arrow integers to NumPy, with `absent` in place of nulls."""
    return (pc.coalesce(array, pa.scalar(absent, array.type)) if array.null_count else array).to_numpy()


def contiguous(array: Any) -> Any:
    return joined(array.chunks or [pa.nulls(0, array.type)]) if isinstance(array, pa.ChunkedArray) else array


def joined(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays, pool())


def is_string(kind: Any) -> bool:
    return any(test(kind) for test in (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view))


def column_of_type(name: str | None, kind: Any) -> Column:
    """Return a column for values of the Arrow type `kind`.

    Dates become times in pandas, so that they can be selected and compared as times.
    """
    if kind == pa.uuid():
        return Column(name, _UUID, pa.large_binary())
    if is_string(kind):
        return Column(name, from_pandas(name, pd.Index(["text"]))[0].dtype, pa.large_string())
    return Column(name, str(pa.nulls(0, kind).to_pandas(date_as_object=False).dtype), kind)


def _are_uuids(values: Any) -> bool:
    if isinstance(values.dtype, pd.ArrowDtype):
        return bool(values.dtype.pyarrow_dtype == pa.uuid())
    is_other = values.dtype != object or not len(values) or isinstance(values.array[0], str)
    return not is_other and values.notna().any() and all(isinstance(each, uuid.UUID) for each in values.dropna())


def from_pandas(name: str | None, values: Any) -> tuple[Column, Any]:
    """Copy an Index or a Series to Arrow, and return its column and array. Raise TypeError if Arrow cannot hold it."""
    dtype, array = values.dtype, values.array
    if isinstance(dtype, pd.CategoricalDtype):
        categories, items = from_pandas(None, dtype.categories)
        codes = pa.array(array.codes.astype(np.int32), mask=array.codes < 0)
        return Column(name, "category", codes.type, categories, items, bool(dtype.ordered)), codes
    if _are_uuids(values):
        items = [each.bytes if isinstance(each, uuid.UUID) else None for each in array]
        return column_of_type(name, pa.uuid()), pa.array(items, pa.large_binary(), memory_pool=pool())
    if isinstance(dtype, pd.IntervalDtype):
        ends = [from_pandas(None, end)[1] for end in (array.left, array.right)]
        held = pa.StructArray.from_arrays(ends, ["left", "right"], mask=pa.array(array.isna()))
    elif isinstance(dtype, pd.PeriodDtype):
        held = pa.array(array.asi8.copy(), mask=array.isna())
    else:
        try:
            held = contiguous(pa.array(values.copy(deep=True), from_pandas=True, memory_pool=pool()))
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            kinds = " and ".join(sorted({type(each).__name__ for each in values[:100_000]})[:4])
            raise TypeError(f"it holds {kinds}, which do not make one type of Arrow ({error})") from None
        if pa.types.is_nested(held.type) or pa.types.is_dictionary(held.type):
            raise TypeError(f"it holds {held.type}, and not single values")
        held = pc.cast(held, pa.large_string()) if is_string(held.type) else held
    spelled = "arrow" if isinstance(dtype, pd.ArrowDtype) else str(dtype)
    if spelled == "string":
        spelled = f"string[{dtype.storage}]"
    elif spelled == "object" and held.null_count and isinstance(array[int(missing(held).argmax())], float):
        spelled = _OBJECT_WITH_NAN
    return Column(name, spelled, held.type), held


def as_index(columns: Sequence[Column], arrays: Sequence[Any]) -> Any:
    """Return the columns' values as a pandas Index, or as a MultiIndex if there are several columns."""
    levels = []
    for column, array in zip(columns, arrays, strict=True):
        values = column.to_pandas(array)
        levels.append(pd.Index(values, object if values.dtype == object else None, name=column.name))
    return levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)


def as_frame(columns: Sequence[Column], arrays: Sequence[Any], index: Any) -> Any:
    found = ((column.name, column.to_pandas(array)) for column, array in zip(columns, arrays, strict=True))
    frame = pd.DataFrame({name: pd.Series(values, dtype=values.dtype, copy=True) for name, values in found})
    return frame.set_axis(index) if columns else pd.DataFrame(index=index, columns=pd.Index([], object))


def common_column(given: Sequence[Column]) -> Column:
    """Return a column of the type to which all the given columns are promoted, or raise TypeError if there is none.

    It has the first column's name, and is categorical only if all are. The first column's categories then keep their
    codes, unless all are ordered and one column's categories include all the others in order. The values are not looked
    at, so the type may be one that rounds them.
    """
    columns = [column for column in given if column.type != pa.null()] or list(given)
    first = columns[0].named(given[0].name)
    if all(column.categories for column in columns):
        inner = common_column([column.categories for column in columns if column.categories])
        category_lists = [
            conformed(each.category_values, each.categories, inner) for each in columns if each.categories
        ]
        if all(category_list.equals(category_lists[0]) for category_list in category_lists):
            return replace(first, categories=inner, category_values=category_lists[0])
        longest = max(category_lists, key=len)
        if all(column.is_ordered for column in columns) and all(
            _is_within(category_list, longest, inner) for category_list in category_lists
        ):
            return replace(first, categories=inner, category_values=longest)
        values = joined(category_lists)
        values = pc.filter(values, ~as_index([inner], [values]).duplicated())
        return replace(first, categories=inner, category_values=values, is_ordered=False)
    columns = [column.categories or column for column in columns]
    kinds = [column.type for column in columns]
    if any(map(pa.types.is_timestamp, kinds)):
        kinds = [pa.timestamp("s") if pa.types.is_date(kind) else kind for kind in kinds]
        if zones := [kind.tz for kind in kinds if getattr(kind, "tz", None)]:
            kinds = [pa.timestamp(kind.unit, zones[0]) if getattr(kind, "tz", None) else kind for kind in kinds]
    try:
        kind = pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive").types[0]
    except pa.ArrowException:
        kind = None
    if kind is None or len({_family(column) for column in columns}) > 1:
        raise TypeError(f"they are {' and '.join(dict.fromkeys(column.label for column in columns))}")
    if found := next((column for column in columns if column.type == kind), None):
        return found.named(first.name)
    return replace(columns[0], name=first.name, type=kind) if _family(columns[0]) else column_of_type(first.name, kind)


def _is_within(some: Any, others: Any, column: Column) -> bool:
    """Return whether all the categories in `some` are among `others`, in the same order."""
    places = as_index([column], [others]).get_indexer(as_index([column], [some]))
    return bool((np.diff(places, prepend=-1) > 0).all())


def _family(column: Column) -> str:
    """Return what two columns must share besides their Arrow type: the closed side of intervals, or a period's type."""
    if column.dtype.startswith("interval"):
        return column.dtype.rpartition(" ")[2]
    return column.dtype if column.dtype.startswith("period") else ""


def keeps_values(old: Column, new: Column) -> bool:
    """Return whether an array of the column `old` means the same in the column `new`, and so needs no conversion."""
    if old.categories is None or new.categories is None:
        return old.categories is new.categories and bool(old.type == new.type)
    count = len(old.category_values)
    return old.categories.type == new.categories.type and new.category_values[:count].equals(old.category_values)


def conformed(array: Any, old: Column, new: Column) -> Any:
    """Convert an array of the column `old` to the column `new`, which usually comes from `common_column`.

    If `new` has categories, a value that is not among them becomes missing.
    """
    if old is new or keeps_values(old, new):
        return array
    if new.categories and old.categories:
        values = as_index([new.categories], [conformed(old.category_values, old.categories, new.categories)])
        codes = new.category_type.categories.get_indexer(values).astype(np.int32)
        return pc.take(pa.array(codes, mask=codes < 0), array)
    if new.categories and old.type != pa.null():
        return pc.index_in(conformed(array, old, new.categories), new.category_values)
    return pc.cast(old.plain(array)[1], new.type)


def _quantity(column: Column) -> str | None:
    """Return "number", "time", "instant" (a time with a zone) or "duration", for the values that a column holds.

    Return None for anything else, including categories, intervals and periods.
    """
    kind = column.type
    if _family(column) or column.categories:
        return None
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return "number"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "instant" if getattr(kind, "tz", None) else "time"
    return "duration" if pa.types.is_duration(kind) else None


def are_convertible(old: Column, new: Column) -> bool:
    """Return whether two columns hold the same kind of quantity, such as numbers or times, in different types."""
    return bool(old.type != new.type and _quantity(old) and _quantity(old) == _quantity(new))


def as_printed(values: Any, dtype: np.dtype[Any]) -> Any:
    """Round floats to the narrower `dtype` where they print the same in it, as 0.1 does in float32. Keep the others."""
    if dtype.itemsize >= values.dtype.itemsize:
        return values
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype)
    return np.where(narrow.astype(str).astype(values.dtype) == values, narrow, values)


def converted(array: Any, kind: Any) -> tuple[Any, Any]:
    """Convert numbers or times to another type. Also return a mask of the values that it cannot hold exactly."""
    result = pc.cast(array, kind, safe=False)
    is_same = pc.coalesce(pc.equal(pc.cast(result, array.type, safe=False), array), False)
    is_lost = ~is_same.to_numpy(zero_copy_only=False) & ~missing(array)
    if pa.types.is_integer(kind) and pa.types.is_integer(array.type):  # -1 wraps around to 2**64 - 1, and back.
        is_lost |= (numbers(array, 0) < 0) != (numbers(result, 0) < 0)
    return result, is_lost
