"""Holding the variables of a kernel in as little LLVM code as possible.

numba gives most variables a place on the stack, and counts a reference each time that an array is given a name. LLVM
then removes nearly all of that again. Here a variable that is assigned once is simply its value, and references are
counted only for the *owners*: the variables that may be what keeps an array alive.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from numba.core import analysis, cgutils, ir, lowering, postproc, types

SCALARS = (types.Integer, types.Float, types.Boolean)
# The results of these operations refer to no memory but that of their operands.
_REFERRING = {"build_tuple", "cast", "exhaust_iter", "getiter", "iternext", "pair_first"}


def is_plain(kind: Any, leaves: Any = (*SCALARS, types.Array, types.CPointer, types.SliceType)) -> bool:
    """Return whether a numba type is one of `leaves`, or a tuple of such."""
    if isinstance(kind, types.BaseTuple):
        return all(is_plain(each, leaves) for each in kind.types)  # type: ignore[attr-defined]
    return isinstance(kind, leaves)


def _assignments(function: Any) -> Iterator[Any]:
    for block in function.blocks.values():
        yield from block.find_insts(ir.Assign)


def _viewed_variables(value: Any, kinds: Any) -> set[str] | None:
    """Return the variables whose memory an assigned value refers to, or None if it may have memory of its own."""
    if isinstance(value, ir.Var):
        return {value.name}
    if not isinstance(value, ir.Expr):
        return None
    if value.op in _REFERRING:
        return {each.name for each in value.list_vars()}
    if value.op in ("getitem", "static_getitem"):
        index = value.index if value.op == "getitem" else value.index_var  # Unpacking a tuple has no such variable.
        if index is None or is_plain(kinds[index.name], (types.Integer, types.SliceType)):
            return {value.value.name}
    return None


class VariableLowering(lowering.Lower):
    """numba's translation of a function to LLVM code, with cheaper variables. It does not support generators.

    It takes the function in static single assignment form, where a variable that is assigned once is assigned before
    every use. It works out when variables die only if there are owners.
    """

    builder: Any

    def __init__(self, context: Any, library: Any, fndesc: Any, func_ir: Any, metadata: Any = None) -> None:
        models = context.data_model_manager
        #: Whether the caller's references to the arguments are enough, as no array outlives the call.
        self.only_borrows = all(map(is_plain, fndesc.argtypes)) and not models[fndesc.restype].contains_nrt_meminfo()
        self._owners = self._find_owners(func_ir, fndesc.typemap, models)
        if self._owners:
            postproc.PostProcessor(func_ir).run(emit_dels=True)
        self._assigned = Counter(statement.target.name for statement in _assignments(func_ir))
        self._values: dict[str, Any] = {}
        self._is_counting = True
        super().__init__(context, library, fndesc, func_ir, metadata)

    def _find_owners(self, function: Any, kinds: Any, models: Any) -> set[str]:
        """Return the variables that may hold a counted reference. Others hold at most views of borrowed arguments."""
        counted = {kind for kind in set(kinds.values()) if models[kind].contains_nrt_meminfo()}
        owners, views = set(), []
        for statement in _assignments(function):
            name, value = statement.target.name, statement.value
            if kinds[name] not in counted or (isinstance(value, ir.Arg) and self.only_borrows):
                continue
            if (sources := _viewed_variables(value, kinds)) is None:
                owners.add(name)
            else:
                views.append((name, sources))
        while more := {name for name, sources in views if name not in owners and sources & owners}:
            owners |= more
        return owners

    def _find_singly_assigned_variable(self) -> None:
        self._singly_assigned_vars: set[str] = set()
        self._blk_local_varmap: dict[str, Any] = {}

    def extract_function_arguments(self) -> Any:
        super().extract_function_arguments()
        if self.only_borrows:
            self.fnargs: Any = tuple(map(self._borrowed, self.fnargs, self.fndesc.argtypes))
        return self.fnargs

    def _borrowed(self, value: Any, kind: Any) -> Any:
        """Return an argument without its arrays' counters, so that counting a reference to them does nothing."""
        if isinstance(kind, types.Array):
            place = self.context.data_model_manager[kind].get_field_position("meminfo")
            return self.builder.insert_value(value, value.type.elements[place](None), place)
        for place, own in enumerate(getattr(kind, "types", ())):  # Only tuples have types.
            if not is_plain(own, SCALARS):
                part = self._borrowed(self.builder.extract_value(value, place), own)
                value = self.builder.insert_value(value, part, place)
        return value

    def lower_function_body(self) -> Any:
        """Translate the blocks in an order in which each value is made before it is used."""
        order = analysis.compute_cfg_from_blocks(self.func_ir.blocks).topo_order()
        self.blkmap.update({label: self.function.append_basic_block(f"B{label}") for label in sorted(order)})
        self.pre_lower()
        entry = self.builder.basic_block
        for label in order:
            self.builder.position_at_end(self.blkmap[label])
            self.lower_block(self.blocks[label])
        self.post_lower()
        return entry

    def lower_block(self, block: Any) -> None:
        self.pre_block(block)
        for statement in block.body:
            self.loc = statement.loc
            if isinstance(statement, ir.Assign) and (name := statement.target.name) not in self._owners:
                self.debuginfo.mark_location(self.builder, self.loc.line)
                self._is_counting = False
                self.storevar(self.lower_assign(self.typeof(name), statement), name)
                self._is_counting = True
            elif not isinstance(statement, ir.Del) or statement.value in self._owners:
                self.lower_inst(statement)
        self.post_block(block)

    def _alloca_var(self, name: str, kind: Any) -> None:
        if name not in self.varmap:
            self.varmap[name] = cgutils.alloca_once(self.builder, self.context.get_value_type(kind))

    def loadvar(self, name: str) -> Any:
        return self._values[name] if name in self._values else self.builder.load(self.getvar(name))

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        if name in self._owners:
            super().storevar(value, name, argidx)
        elif self._assigned[name] == 1:
            self._values[name] = value
        else:
            self.builder.store(value, self.getvar(name))

    def incref(self, kind: Any, value: Any) -> None:
        if self._is_counting:
            super().incref(kind, value)
